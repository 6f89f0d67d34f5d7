//! Completes the list of claims in the status of a pod that waits. `reconcile::statuses` says why that can be needed,
//! and does the same for bound pods.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::cache::ClusterCache;
use crate::cache::pod::{Pending, PodInfo};
use crate::object::Key;

/// How long the list may be partial.
pub const REPAIR_AFTER: Duration = Duration::from_secs(3);

/// The whole list, if the pod's status lacks a claim although each of its templates has given one.
pub fn full_list(pod: &PodInfo, pending: &Pending, cache: &ClusterCache) -> Option<BTreeMap<String, String>> {
    if pending.claims_named || pending.templated_claims < 2 {
        return None;
    }
    let mut made = Vec::from_iter(cache.claims.made_for.get(&pod.version.uid));
    made.sort();
    let own = made.into_iter().filter(|key| key.namespace() == pod.key().namespace());
    let entries =
        own.filter_map(|key| Some((cache.claims.get(key)?.made_for.as_ref()?.entry.clone(), key.name().into())));
    // The cache does not keep for which entry a claim was made once that is reserved.
    let mut list = pending.named_claims.clone();
    list.retain(|_, name| {
        cache.claims.get(&Key::new(pod.key().namespace(), name)).is_some_and(|claim| !claim.deleting)
    });
    for (entry, name) in entries {
        list.entry(entry).or_insert(name);
    }
    (list.len() == pending.templated_claims).then_some(list)
}
