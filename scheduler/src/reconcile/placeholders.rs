//! Placeholder pods, which show autoscalers a demand that they cannot see.
//!
//! An autoscaler knows only published devices, so it finds that no node would help a pod that waits for a share. A
//! placeholder asks for a whole GPU that could hold the share, under the pod's own node rules. The ledger never lets it
//! have one, so the node that it brings up is left to the pod. Nor does an autoscaler see a gated pod, so a waiting gang
//! has a placeholder for each node that it lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Instant;

use tessera_allocator::pod::{NodeRules, Resources};
use tessera_allocator::{PodRequest, Reason};

use crate::cluster::Cluster;
use crate::effect::Effect;
use crate::explanation::{Explanation, Obstacle};
use crate::leader::LeaderState;

/// Each stands for all pods with the same rules, models, CPU and memory, and brings up one node at a time.
const MAX_PLACEHOLDERS: usize = 8;
/// For all gangs together.
const MAX_FOR_GANGS: usize = 256;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Placeholder {
    pub name: String,
    pub rules: Arc<NodeRules>,
    pub resources: Resources,
    /// Any model if empty.
    pub models: BTreeSet<String>,
    /// A selector that its GPUs must pass too.
    pub selector: Option<String>,
    pub gpus: usize,
    /// The hostnames of the nodes whose room the gang counts on already.
    pub avoided: Arc<[String]>,
    /// A label and the value that its node must have.
    pub domain: Option<(String, String)>,
}

impl Placeholder {
    pub(crate) fn new(demand: &PodRequest, models: BTreeSet<String>) -> Placeholder {
        let mut hasher = DefaultHasher::new();
        (&demand.rules, &models, demand.resources).hash(&mut hasher);
        let name = format!("tessera-placeholder-{:08x}", hasher.finish() as u32);
        let PodRequest { rules, resources, .. } = demand.clone();
        Placeholder { name, rules, resources, models, selector: None, gpus: 1, avoided: Arc::default(), domain: None }
    }
}

/// Whether any new node that has the right GPUs and suits the pod's node rules would help.
pub fn would_a_node_help(explanation: &Explanation) -> bool {
    match explanation.obstacle {
        Obstacle::Gpus(Reason::Unhealthy | Reason::NodeOffline | Reason::NoDevices | Reason::NodeExcluded) => true,
        Obstacle::RolloutStuck => true,
        Obstacle::Gpus(_)
        | Obstacle::HostPort
        | Obstacle::PodAntiAffinity
        | Obstacle::TopologySpread
        | Obstacle::NoResource
        | Obstacle::OtherDevices => explanation.waiting_helps,
        Obstacle::PodAffinity
        | Obstacle::Volume
        | Obstacle::WriteRefused
        | Obstacle::RefusedByScheduler
        | Obstacle::ClaimMoving
        | Obstacle::Preempting
        | Obstacle::GangIncomplete
        | Obstacle::Budget => false,
        Obstacle::Gang => true,
    }
}

pub fn sync(cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
    let existing = &cluster.cache.placeholders;
    if !cluster.settings.placeholders && existing.is_empty() && leader.gangs.is_empty() {
        return;
    }
    let reports = leader.queue.workloads().filter_map(|workload| Some((&workload.order, workload.refusal.as_ref()?)));
    let mut asked =
        Vec::from_iter(reports.filter_map(|(order, refusal)| Some((order, refusal.report.placeholder.as_ref()?))));
    asked.sort_by_key(|(order, _)| *order);
    let mut wanted: BTreeMap<&String, &Placeholder> = BTreeMap::new();
    for (_, placeholder) in asked {
        if wanted.len() < MAX_PLACEHOLDERS {
            wanted.entry(&placeholder.name).or_insert(placeholder);
        }
    }
    let for_gangs = leader.gangs.values().flat_map(|gang| &gang.placeholders).take(MAX_FOR_GANGS);
    wanted.extend(for_gangs.map(|placeholder| (&placeholder.name, placeholder)));
    for (name, placeholder) in wanted.iter().filter(|(name, _)| !existing.contains(**name)) {
        if leader.own_objects.start(name, now) {
            leader.effects.push(Effect::CreatePlaceholder((*placeholder).clone()));
        }
    }
    for name in existing.iter().filter(|name| !wanted.contains_key(name)) {
        if leader.own_objects.start(name, now) {
            leader.effects.push(Effect::DeletePlaceholder(name.clone()));
        }
    }
}
