//! Works out the status of each GpuBudget, and has it written where it differs.

use std::time::Instant;

use tessera_api::gpubudget::{
    CONDITION_OVERCOMMITTED, CONDITION_OVERLAPPING, CONDITION_READY, Condition, GpuBudgetStatus,
};

use crate::cache::budgets::{Budget, in_gpus};
use crate::cluster::Cluster;
use crate::effect::Effect;
use crate::leader::LeaderState;
use crate::snapshot::Accounts;

/// A namespace that two teams select for one model.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Overlap<'a> {
    namespace: &'a str,
    older: u32,
    newer: u32,
}

/// Of the team's overlaps, the first by namespace.
fn first_overlap(team: u32, accounts: &Accounts) -> Option<Overlap<'_>> {
    let overlaps = accounts.teams.namespaces_of(team).filter_map(|namespace| {
        let mut selecting = accounts.teams.selecting(namespace).iter().copied();
        let other = selecting.find(|other| *other != team && accounts.count_same_model(team, *other))?;
        Some(Overlap { namespace, older: team.min(other), newer: team.max(other) })
    });
    overlaps.min()
}

fn conditions(team: u32, accounts: &Accounts) -> Vec<Condition> {
    let ready = if accounts.counts_any_model(team) {
        Condition::new(CONDITION_READY, true, "Counting", String::new())
    } else {
        let message =
            "No GPU of the cluster has one of spec.models in its name. `kubectl gpu status` lists the models.";
        Condition::new(CONDITION_READY, false, "NoSuchModel", message.into())
    };
    let overlapping = match first_overlap(team, accounts) {
        Some(Overlap { namespace, older, newer }) => {
            let older = &accounts.team(older).name;
            let newer = &accounts.team(newer).name;
            let message = format!(
                "Budgets {older} and {newer} both select namespace {namespace}. Its GPUs count against the older one, \
                 {older}. Change a selector or the namespace's labels."
            );
            Condition::new(CONDITION_OVERLAPPING, true, "NamespaceSelectedTwice", message)
        }
        None => Condition::new(CONDITION_OVERLAPPING, false, "NoOverlap", String::new()),
    };
    let overcommitted = match accounts.overcommitment(team) {
        Some((guaranteed, capacity)) => {
            let message = format!(
                "The budgets guarantee {} GPUs where {} can be used, so some team may wait within its guarantee. Lower \
                 a guarantee, or add nodes.",
                in_gpus(guaranteed),
                in_gpus(capacity)
            );
            Condition::new(CONDITION_OVERCOMMITTED, true, "TooFewGpus", message)
        }
        None => Condition::new(CONDITION_OVERCOMMITTED, false, "EnoughGpus", String::new()),
    };
    vec![ready, overlapping, overcommitted]
}

/// `waiting` has the number of waiting pods of each team.
fn status(name: &str, budget: &Budget, accounts: &Accounts, waiting: &[u32]) -> GpuBudgetStatus {
    let mut status = GpuBudgetStatus::default();
    status.observed_generation = budget.generation;
    let not_ready = |reason, message| vec![Condition::new(CONDITION_READY, false, reason, message)];
    match (&budget.team, accounts.all_teams().find(|team| accounts.team(*team).name == name)) {
        (Err(problem), _) => status.conditions = not_ready("Invalid", format!("The budget has no effect: {problem}.")),
        (Ok(_), None) => {
            let message = "spec.namespaceSelector selects no namespace, so the budget has no effect. Label one.";
            status.conditions = not_ready("NoNamespace", message.into());
        }
        (Ok(_), Some(team)) => {
            status.used = in_gpus(accounts.used_by(team));
            status.borrowed = in_gpus(accounts.borrowed_by(team).max(0));
            status.waiting = waiting[team as usize];
            status.conditions = conditions(team, accounts);
        }
    }
    let amiss = status.conditions.iter().find(|condition| condition.is_amiss());
    status.summary = amiss.map_or(CONDITION_READY, |condition| &condition.reason).into();
    status
}

/// Each budget's name, the budget, and the status that it should have.
pub fn statuses<'a>(cluster: &'a Cluster, leader: &LeaderState) -> Vec<(&'a String, &'a Budget, GpuBudgetStatus)> {
    if cluster.cache.budgets.is_empty() {
        return Vec::new();
    }
    let accounts = &cluster.snapshot.pods.accounts;
    let mut waiting = vec![0; accounts.all_teams().len()];
    for workload in leader.queue.workloads().filter(|workload| workload.waits_for.is_some()) {
        let selecting = accounts.teams.selecting(workload.order.key.namespace());
        for (position, team) in selecting.iter().enumerate() {
            if !selecting[..position].iter().any(|older| accounts.count_same_model(*older, *team)) {
                waiting[*team as usize] += 1;
            }
        }
    }
    let budgets = cluster.cache.budgets.iter();
    budgets.map(|(name, budget)| (name, budget, status(name, budget, accounts, &waiting))).collect()
}

pub fn write_statuses(cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
    for (name, budget, status) in statuses(cluster, leader) {
        if budget.status.as_ref() != Some(&status) && leader.budget_writes.is_over(name, now) {
            leader.budget_writes.start(name, now);
            leader.effects.push(Effect::WriteBudgetStatus(name.clone(), status));
        }
    }
}
