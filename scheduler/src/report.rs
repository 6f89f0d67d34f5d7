//! The state of the fleet and the queue, for metrics.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tessera_allocator::capacity::Capacity;
use tessera_allocator::{Node, Reason};

use crate::Scheduler;
use crate::explanation::Obstacle;

#[derive(Clone)]
#[non_exhaustive]
pub struct NodeReport {
    pub name: String,
    pub online: bool,
    /// By product name.
    pub models: BTreeMap<String, Capacity>,
}

/// The claims that wait for one obstacle.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Waiting {
    pub claims: usize,
    pub longest: Duration,
}

fn report(node: &Node) -> NodeReport {
    let mut models: BTreeMap<String, Capacity> = BTreeMap::new();
    for (position, gpu) in node.gpus().iter().enumerate() {
        *models.entry(gpu.product_name.clone()).or_default() += node.capacity_of(position);
    }
    NodeReport { name: node.name.clone(), online: node.offline.is_none(), models }
}

impl Scheduler {
    pub fn node_reports(&self) -> Vec<NodeReport> {
        self.cluster.snapshot.allocator.fleet.nodes().map(report).collect()
    }

    /// What waits, by obstacle. The usual obstacle is always listed.
    pub fn waiting(&self, now: Instant) -> BTreeMap<Obstacle, Waiting> {
        let mut all = BTreeMap::from([(Obstacle::Gpus(Reason::Busy), Waiting::default())]);
        for workload in self.leader.iter().flat_map(|leader| leader.queue.workloads()) {
            if let Some((obstacle, claims)) = workload.waits_for {
                let waiting = all.entry(obstacle).or_default();
                waiting.claims += claims;
                waiting.longest = waiting.longest.max(now - workload.since);
            }
        }
        all
    }

    /// How often kube-scheduler has refused a node that this replica chose.
    pub fn scheduler_refusals(&self) -> u64 {
        self.cluster.scheduler_refusals
    }
}
