//! PodDisruptionBudgets, and what the API server would say to an eviction under them.

use std::collections::BTreeMap;

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use rustc_hash::FxHashMap;

use super::pod::{Phase, PodInfo};
use super::selector::Selector;
use crate::object::Key;

#[derive(PartialEq)]
pub struct DisruptionBudget {
    selector: Option<Selector>,
    /// How many more of its pods may be evicted.
    pub allowed: usize,
    /// Whether a pod that is not ready may go without counting.
    lets_unready_go: bool,
}

/// What the eviction of one pod depends on.
#[derive(Clone, Copy)]
pub enum Guard<'a> {
    None,
    /// It counts against the budget of this name.
    One(&'a str, &'a DisruptionBudget),
    /// The API server evicts no pod that two budgets select.
    Several,
}

/// By namespace and then by name.
#[derive(Default)]
pub struct DisruptionBudgets(FxHashMap<String, BTreeMap<String, DisruptionBudget>>);

impl DisruptionBudget {
    pub fn of(budget: &PodDisruptionBudget) -> DisruptionBudget {
        let spec = budget.spec.clone().unwrap_or_default();
        let status = budget.status.clone().unwrap_or_default();
        let is_current = status.observed_generation >= budget.metadata.generation;
        let has_enough_pods = status.desired_healthy > Some(0) && status.current_healthy >= status.desired_healthy;
        DisruptionBudget {
            selector: Selector::of(spec.selector.as_ref()),
            allowed: if is_current { status.disruptions_allowed.unwrap_or(0).max(0) as usize } else { 0 },
            lets_unready_go: has_enough_pods || spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow"),
        }
    }
}

impl DisruptionBudgets {
    /// Stores or removes a budget. Returns whether that changes anything.
    pub fn set(&mut self, key: &Key, budget: Option<DisruptionBudget>) -> bool {
        let in_namespace = self.0.entry(key.namespace().into()).or_default();
        let has_changed = in_namespace.remove(key.name()) != budget;
        in_namespace.extend(budget.map(|budget| (key.name().into(), budget)));
        if in_namespace.is_empty() {
            self.0.remove(key.namespace());
        }
        has_changed
    }

    /// Whether the API server would evict all of these pods, one after another.
    pub fn allow_evicting<'a>(&self, pods: impl IntoIterator<Item = &'a PodInfo>) -> bool {
        let mut counts: FxHashMap<(&str, &str), usize> = FxHashMap::default();
        pods.into_iter().all(|pod| match self.guard_of(pod) {
            Guard::None => true,
            Guard::Several => false,
            Guard::One(name, budget) => {
                let count = counts.entry((pod.key().namespace(), name)).or_default();
                *count += 1;
                *count <= budget.allowed
            }
        })
    }

    pub fn guard_of(&self, pod: &PodInfo) -> Guard<'_> {
        if pod.phase == Phase::Pending || pod.deleting {
            return Guard::None;
        }
        let all = self.0.get(pod.key().namespace()).into_iter().flatten();
        let mut selecting =
            all.filter(|(_, budget)| budget.selector.as_ref().is_some_and(|selector| selector.matches(&*pod.labels)));
        match (selecting.next(), selecting.next()) {
            (None, _) => Guard::None,
            (Some(_), Some(_)) => Guard::Several,
            (Some((_, budget)), None) if pod.phase == Phase::Unready && budget.lets_unready_go => Guard::None,
            (Some((name, budget)), None) => Guard::One(name, budget),
        }
    }
}
