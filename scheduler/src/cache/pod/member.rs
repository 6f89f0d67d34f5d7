//! What a pod's labels and annotations say of its gang.

use kube::core::ObjectMeta;
use tessera_api::gang::{Membership, Source, controller_of};
use tessera_api::names::{ANNOTATION_GANG_EVICTED, ANNOTATION_GANG_STARTED};

use crate::object::Key;
use crate::settings::GangKeys;

/// What one pod says of its gang.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Member {
    pub gang: Key,
    pub membership: Membership,
    /// The UID of the pod's controller.
    pub owner: Option<String>,
    /// Whether Tessera has let the pod start with its gang.
    pub was_started: bool,
    /// Whether a leader has begun to evict the gang. Only the member that goes last says so.
    pub marks_eviction: bool,
}

pub fn gang_key(namespace: &str, source: Source, id: &str) -> Key {
    Key::new(namespace, &format!("{source:?}:{id}"))
}

impl Member {
    /// Admission refuses a bad value. A pod that got past it is in no gang.
    pub fn of(pod: &ObjectMeta, keys: GangKeys) -> Option<Member> {
        if keys == GangKeys::None {
            return None;
        }
        let membership = Membership::of(pod, keys == GangKeys::AlsoLeaderWorkerSet).ok()??;
        // A copy of a pod has its annotations, but another UID.
        let is_marked = |key| {
            pod.annotations.as_ref().and_then(|all| all.get(key)).is_some_and(|uid| Some(uid) == pod.uid.as_ref())
        };
        Some(Member {
            gang: gang_key(pod.namespace.as_deref().unwrap_or_default(), membership.source, &membership.id),
            owner: controller_of(pod).map(|owner| owner.uid.clone()),
            was_started: is_marked(ANNOTATION_GANG_STARTED),
            marks_eviction: is_marked(ANNOTATION_GANG_EVICTED),
            membership,
        })
    }
}
