//! Tells the placement policy what kind of pods come.

use tessera_allocator::pod::ZONE_LABEL;
use tessera_api::device_id::Part;

use super::Cluster;
use crate::cache::claims::Tenure;
use crate::cache::nodes::NodeInfo;
use crate::cache::pod::{Pending, PodInfo};
use crate::cache::storage::{Binding, Storage, VolumeAffinity};
use crate::snapshot::Placed;

/// The labels that the pod's bound volumes require of a node, each with the values that will do.
fn labels_for_volumes<'a>(pod: &'a PodInfo, storage: &'a Storage) -> impl Iterator<Item = (&'a str, Vec<&'a str>)> {
    let affinities = pod.volume_claims().filter_map(|claim| {
        let Binding::Bound(name) = &storage.claims.get(claim)?.binding else { return None };
        storage.volumes.get(name)?.affinity.as_deref()
    });
    let labels = affinities.flat_map(VolumeAffinity::required_labels);
    labels.map(|(key, values)| (key, values.iter().map(String::as_str).collect()))
}

/// The labels that the pod's required affinity for other pods goes by, each with the node's value.
fn labels_for_affinity<'a>(pod: &'a PodInfo, node: &'a NodeInfo) -> impl Iterator<Item = (&'a str, Vec<&'a str>)> {
    let terms = pod.affinity.iter().flat_map(|affinity| &affinity.required);
    terms.filter_map(|term| Some((term.topology_key.as_str(), vec![node.label(&term.topology_key)?])))
}

fn names_its_zone(pending: &Pending) -> bool {
    pending.rules.requires_one_value_of(ZONE_LABEL)
        || pending.spread.iter().any(|spread| spread.is_hard && spread.topology_key == ZONE_LABEL)
}

impl Cluster {
    /// Whether the pod had little or no choice of zone. Of a bound pod only the volumes and the affinity are known.
    fn is_tied_to_its_zone(&mut self, pod: &PodInfo, node: &str) -> bool {
        let nodes = &self.cache.nodes;
        let Some(node) = nodes.get(node) else { return false };
        let mut labels = labels_for_volumes(pod, &self.cache.storage).chain(labels_for_affinity(pod, node));
        pod.pending.as_deref().is_some_and(names_its_zone)
            || labels.any(|(key, values)| self.snapshot.domains.zones_of(nodes, key, values).len() == 1)
    }

    /// `parts` are what the pod got on the node, each with its GPU's position.
    pub fn learn(&mut self, pod: &PodInfo, node: &str, parts: &[(usize, Part)]) {
        self.snapshot.allocator.learn(node, parts, pod.requests.resources);
        if self.is_tied_to_its_zone(pod, node) {
            self.snapshot.allocator.learn_tie(node);
        }
    }

    /// Learns from the pods that this controller did not place: kube-scheduler's, and all of them after a restart.
    pub fn learn_from_bound_pods(&mut self) {
        for key in std::mem::take(&mut self.unlearned) {
            let Some(Placed { pod, node }) = self.snapshot.pods.get(&key).cloned() else { continue };
            let uids = pod.claims.iter().filter_map(|claim| Some(&self.cache.claims.get(claim)?.version.uid));
            let held = &self.snapshot.pods.on(&node).held;
            let own =
                uids.flat_map(|uid| held.iter().filter(move |held| held.claim == *uid && held.tenure == Tenure::Own));
            let parts = Vec::from_iter(own.map(|held| (held.gpu, held.part)));
            if !parts.is_empty() {
                self.learn(&pod, &node, &parts);
            }
        }
    }
}
