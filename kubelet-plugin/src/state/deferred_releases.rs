//! The claims whose release waits for a container to end.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use crate::record::ClaimUid;

/// The claims that the kubelet has unprepared, and that still have their devices. They get no CDI spec.
///
/// After a restart of the plugin, the sweep finds them as claims that no pod uses.
#[derive(Default)]
pub struct DeferredReleases(Mutex<BTreeSet<ClaimUid>>);

impl DeferredReleases {
    pub fn insert(&self, uid: &ClaimUid) {
        self.0.lock().insert(uid.clone());
    }

    pub fn contains(&self, uid: &ClaimUid) -> bool {
        self.0.lock().contains(uid)
    }

    /// For a claim that has been released, or is prepared again.
    pub fn remove(&self, uid: &ClaimUid) {
        self.0.lock().remove(uid);
    }
}
