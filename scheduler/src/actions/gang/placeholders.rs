//! Works out which nodes a gang lacks, as one placeholder for each.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use tessera_allocator::pod::Resources;

use super::batch::{Assignment, Batch, UnplacedMember};
use crate::cluster::Cluster;
use crate::placeholder::Placeholder;

const MAX_FOR_ONE_GANG: usize = 128;
const HOSTNAME: &str = "kubernetes.io/hostname";
/// The most devices of one claim.
const MAX_GPUS: usize = 32;

/// How many members like this one a new node is expected to hold. That is one if no node shows it.
fn per_node(member: &UnplacedMember) -> usize {
    let most = member.request.footprints.iter().map(|footprint| footprint.per_node).max();
    if member.pod.is_one_per_node() { 1 } else { most.unwrap_or(1).max(1) }
}

/// The placeholder for `count` members like this one, on one node.
fn standing_for(member: &UnplacedMember, count: usize, avoided: &Arc<[String]>, name: String) -> Placeholder {
    let request = &member.request;
    let each = request.footprints.iter().map(|footprint| footprint.gpus).min_by(f64::total_cmp);
    let gpus = each.map_or(request.pod_request.fewest_devices(), |each| (each * count as f64 - 1e-6).ceil() as usize);
    // The GPUs alone make it take a node. The sum of the members' CPUs might not fit beside the node's DaemonSets.
    let resources = Resources { pods: 1, ..request.pod_request.resources };
    Placeholder {
        name,
        rules: request.pod_request.rules.clone(),
        resources,
        models: request.footprints.iter().map(|footprint| footprint.model.clone()).collect(),
        selector: member.pending.models.as_ref().map(|models| models.selector()),
        gpus: gpus.min(MAX_GPUS),
        avoided: avoided.clone(),
        domain: None,
    }
}

/// For the first member that has no assignment, and all that are like it. Others get theirs once these have nodes.
pub fn for_the_rest(batch: &Batch, assignments: &[Assignment], cluster: &Cluster) -> Vec<Placeholder> {
    let rest = &batch.unplaced[assignments.len()..];
    let Some(next) = rest.first() else { return Vec::new() };
    let lacking = rest.iter().filter(|other| other.request.pod_request == next.request.pod_request).count();
    // A placeholder that fitted in the room of the other members would bring up no node.
    let nodes = assignments.iter().filter_map(|assignment| cluster.cache.nodes.get(assignment.node.as_ref()?));
    let hostnames = BTreeSet::from_iter(nodes.filter_map(|node| node.label(HOSTNAME)));
    let avoided: Arc<[String]> = hostnames.into_iter().map(String::from).collect();
    let value_of = |label: &String| cluster.cache.nodes.get(assignments.first()?.node.as_ref()?)?.label(label);
    let domain = batch.roster.same.as_ref().and_then(|label| Some((label.clone(), value_of(label)?.to_owned())));
    let per_node = per_node(next);
    let gang = &batch.roster.member.gang;
    let pod_request = &next.request.pod_request;
    let mut placeholders = Vec::new();
    for first in (0..lacking).step_by(per_node).take(MAX_FOR_ONE_GANG) {
        let count = per_node.min(lacking - first);
        let mut hasher = DefaultHasher::new();
        (gang, &pod_request.rules, pod_request.resources, &avoided, first, count).hash(&mut hasher);
        let name = format!("tessera-placeholder-{:016x}", hasher.finish());
        placeholders.push(Placeholder { domain: domain.clone(), ..standing_for(next, count, &avoided, name) });
    }
    placeholders
}
