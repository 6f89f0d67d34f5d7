//! Completes the list of a pod's claims in its status where Kubernetes cannot.
//!
//! Once that list is partial, kube-controller-manager replaces the entries that are there with those that are missing,
//! for good, and the pod is never scheduled (kubernetes/kubernetes#138407). Entries that another manager owns too stay.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use tessera_api::names::ANNOTATION_POD_CLAIM;

use super::pods::Waiter;
use super::{Action, Key, World};

const MEND_AFTER: Duration = Duration::from_secs(3);

/// The claims that were made from templates and that no pod has reserved yet.
#[derive(Default)]
pub struct Statuses {
    /// By pod UID: each claim, and its name in the pod.
    by_pod: HashMap<Arc<str>, BTreeMap<Key, String>>,
    owners: HashMap<Key, Arc<str>>,
}

impl Statuses {
    pub fn set(&mut self, key: &Key, unreserved: Option<&ResourceClaim>) {
        if let Some(pod) = self.owners.remove(key)
            && self.by_pod.get_mut(&pod).is_some_and(|claims| claims.remove(key).is_some() && claims.is_empty())
        {
            self.by_pod.remove(&pod);
        }
        let Some(claim) = unreserved.filter(|claim| claim.metadata.deletion_timestamp.is_none()) else { return };
        if let Some((owner, entry)) =
            claim.owner_references().first().zip(claim.annotations().get(ANNOTATION_POD_CLAIM))
        {
            let pod: Arc<str> = owner.uid.as_str().into();
            self.by_pod.entry(pod.clone()).or_default().insert(key.clone(), entry.clone());
            self.owners.insert(key.clone(), pod);
        }
    }
}

impl World {
    /// For a pod whose status has lacked a claim for a while, although each of its templates has given one.
    pub(super) fn mend_status(&mut self, waiter: &mut Waiter, now: Instant) {
        let Some(pod) = self
            .pods
            .get(&waiter.key)
            .filter(|_| !waiter.wishes.named && now - waiter.mended.unwrap_or(waiter.since) >= MEND_AFTER)
        else {
            return;
        };
        let made = self.statuses.by_pod.get(&pod.version.uid).into_iter().flatten();
        let claims: BTreeMap<String, String> = made
            .filter(|(key, _)| key.namespace() == waiter.key.namespace())
            .map(|(key, entry)| (entry.clone(), key.name().into()))
            .collect();
        if claims.len() == waiter.wishes.templates && claims.len() > 1 {
            waiter.mended = Some(now);
            self.actions.push(Action::ListClaims(pod.version.clone(), claims));
        }
    }
}
