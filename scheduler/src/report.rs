//! The state of the fleet and the queue, for metrics and for the controller's own upkeep.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tessera_allocator::capacity::Capacity;
use tessera_allocator::{Node, Reason};
use tessera_api::gpubudget::GpuBudgetStatus;

use crate::Scheduler;
use crate::cache::budgets::in_gpus;
use crate::explanation::Obstacle;
use crate::object::Key;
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

/// The GpuBudget that counts one namespace's GPUs of one model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Membership {
    pub namespace: String,
    pub model: String,
    pub budget: String,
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
            let guaranteed = in_gpus(team.guaranteed);
            let limit = team.limit.map(in_gpus);
            Some(BudgetReport { name: name.clone(), guaranteed, limit, status })
        });
        reports.collect()
    }

    /// Which budget counts what. A standby knows this too.
    pub fn memberships(&self) -> Vec<Membership> {
        let teams = self.cluster.snapshot.pods.accounts.counting_teams();
        let memberships = teams.into_iter().map(|(namespace, model, team)| Membership {
            namespace: namespace.into(),
            model: model.into(),
            budget: team.name.clone(),
        });
        memberships.collect()
    }

    /// By budget, the GPUs that its team holds beyond its guarantee. A standby knows this too.
    pub fn borrowed_gpus(&self) -> BTreeMap<String, f64> {
        let accounts = &self.cluster.snapshot.pods.accounts;
        let borrowed = |team| (accounts.team(team).name.clone(), in_gpus(accounts.borrowed_by(team).max(0)));
        accounts.all_teams().map(borrowed).collect()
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

    pub fn has_node(&self, name: &str) -> bool {
        self.cluster.cache.nodes.get(name).is_some()
    }

    /// Whether any claim has a device of the node, or is about to get one.
    pub fn has_claims_on(&self, node: &str) -> bool {
        self.cluster.admission.lock().ledger.on(node).next().is_some()
    }

    /// How many GPUs have a guest.
    pub fn lent_gpus(&self) -> u32 {
        self.cluster.snapshot.loans.lent.values().map(|gpus| gpus.count_ones()).sum()
    }

    /// The members of gangs that have no node yet.
    pub fn waiting_members(&self) -> Vec<Key> {
        let cache = &self.cluster.cache;
        let members = cache.gangs.unsettled.iter().filter_map(|key| cache.gangs.get(key)).flat_map(|gang| &gang.pods);
        let waits = |key: &&Key| {
            cache.pods.get(*key).is_some_and(|pod| pod.node.is_none() && cache.gangs.membership_of(pod).is_some())
        };
        members.filter(waits).cloned().collect()
    }

    /// How often kube-scheduler has refused a node that this replica chose.
    pub fn scheduler_refusals(&self) -> u64 {
        self.cluster.scheduler_refusals
    }
}
