//! Tells the placement policy what kind of pods come.

use tessera_allocator::pod::ZONE_LABEL;
use tessera_api::device_id::Part;

use crate::cache::pod::PodInfo;
use crate::cache::storage::{Binding, Storage};
use crate::cluster::Cluster;
use crate::object::Key;
use crate::snapshot::Placed;

/// Whether the pod has little or no choice of zone. Of a bound pod only the volumes and the affinity are known.
fn is_tied_to_a_zone(pod: &PodInfo, storage: &Storage) -> bool {
    let has_local_volume = |claim: &Key| match storage.claims.get(claim).map(|claim| &claim.binding) {
        Some(Binding::Bound(name)) => storage.volumes.get(name).is_some_and(|volume| volume.affinity.is_some()),
        _ => false,
    };
    pod.volume_claims().any(has_local_volume)
        || pod.affinity.as_ref().is_some_and(|affinity| !affinity.required.is_empty())
        || pod.pending.as_ref().is_some_and(|pending| {
            pending.rules.requires_label(ZONE_LABEL)
                || pending.spread.iter().any(|spread| spread.is_hard && spread.topology_key == ZONE_LABEL)
        })
}

impl Cluster {
    /// `parts` are what the pod got on the node, each with its GPU's position.
    pub fn learn(&mut self, pod: &PodInfo, node: &str, parts: &[(usize, Part)]) {
        self.snapshot.allocator.learn(node, parts, pod.requests.resources);
        if is_tied_to_a_zone(pod, &self.cache.storage) {
            self.snapshot.allocator.learn_tie(node);
        }
    }

    /// Learns from the pods that this controller did not place: kube-scheduler's, and all of them after a restart.
    pub fn learn_from_bound_pods(&mut self) {
        for key in std::mem::take(&mut self.unlearned) {
            let Some(Placed { pod, node }) = self.snapshot.pods.get(&key).cloned() else { continue };
            let uids = pod.claims.iter().filter_map(|claim| Some(&self.cache.claims.get(claim)?.version.uid));
            let held = &self.snapshot.pods.on(&node).held;
            let own = uids.flat_map(|uid| held.iter().filter(move |held| held.claim == *uid));
            let parts = Vec::from_iter(own.map(|held| (held.gpu, held.part)));
            if !parts.is_empty() {
                self.learn(&pod, &node, &parts);
            }
        }
    }
}
