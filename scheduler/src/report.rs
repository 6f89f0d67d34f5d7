//! The state of the fleet and the queue, for metrics.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tessera_allocator::capacity::Capacity;
use tessera_allocator::{Node, Reason};
use tessera_api::gpubudget::GpuBudgetStatus;

use crate::Scheduler;
use crate::cache::budgets::in_gpus;
use crate::explanation::Obstacle;
use crate::reconcile::budgets;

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

/// One GpuBudget, in GPUs.
#[derive(Clone)]
#[non_exhaustive]
pub struct BudgetReport {
    pub name: String,
    pub guaranteed: f64,
    pub limit: Option<f64>,
    pub status: GpuBudgetStatus,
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

    /// The valid budgets. A standby reports none.
    pub fn budget_reports(&self) -> Vec<BudgetReport> {
        let statuses = self.leader.iter().flat_map(|leader| budgets::statuses(&self.cluster, leader));
        let reports = statuses.filter_map(|(name, budget, status)| {
            let team = budget.team.as_ref().ok()?;
            let (guaranteed, limit) = (in_gpus(team.guaranteed), team.limit.map(in_gpus));
            Some(BudgetReport { name: name.clone(), guaranteed, limit, status })
        });
        reports.collect()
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
