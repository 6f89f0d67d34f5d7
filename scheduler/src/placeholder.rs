//! Placeholder pods, which show autoscalers a demand that they cannot see.
//!
//! An autoscaler knows only published devices, so it finds that no node would help a pod that waits for a share. A
//! placeholder asks for a whole GPU that could hold the share, under the pod's own node rules. The ledger never lets it
//! have one, so the node that it brings up is left to the pod. Nor does an autoscaler see a gated pod, so a waiting
//! gang has a placeholder for each node that it lacks.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use tessera_allocator::pod::{NodeRules, Resources};
use tessera_allocator::{PodRequest, Reason};

use crate::explanation::{Explanation, Obstacle};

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
    pub(crate) fn new(pod_request: &PodRequest, models: BTreeSet<String>) -> Placeholder {
        let mut hasher = DefaultHasher::new();
        (&pod_request.rules, &models, pod_request.resources).hash(&mut hasher);
        let name = format!("tessera-placeholder-{:08x}", hasher.finish() as u32);
        let PodRequest { rules, resources, .. } = pod_request.clone();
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
