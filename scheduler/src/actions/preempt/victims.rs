//! Which pods of a node may be evicted for another, and what protects the rest.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use super::cheapest::{Candidate, Candidates, MAX_CANDIDATES, set_of};
use super::prospect::Prospect;
use crate::actions::Inputs;
use crate::cache::disruption_budgets::Guard;
use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;

/// What keeps a pod of a lower priority from being evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protection {
    /// It has run for too short a time, until then.
    MinimumRun(Instant),
    /// The API server has refused its eviction, which is not tried again until then.
    Refusal(Instant),
    DisruptionBudget,
}

/// The pods of one node that are of a lower priority and that stay unless they are evicted.
#[derive(Default)]
pub struct Victims {
    /// Those that may be evicted, as far as their budgets allow, in the order of `candidates`.
    pub pods: Vec<Arc<PodInfo>>,
    pub candidates: Candidates,
    pub protected: Vec<(Arc<PodInfo>, Protection)>,
}

impl Protection {
    pub fn until(self) -> Option<Instant> {
        match self {
            Protection::MinimumRun(until) | Protection::Refusal(until) => Some(until),
            Protection::DisruptionBudget => None,
        }
    }
}

/// The bound pods of a node that are less important than `pod`, and that it does not need beside it.
pub fn below<'a>(
    pod: &'a PodInfo,
    node: &str,
    cluster: &'a Cluster,
) -> impl Iterator<Item = &'a Arc<PodInfo>> + use<'a> {
    let is_needed = |other: &PodInfo| {
        let mut terms = pod.affinity.iter().flat_map(|affinity| &affinity.required);
        terms.any(|term| term.matches(other, &cluster.cache.namespaces))
            || other.claims.iter().any(|claim| pod.claims.contains(claim))
    };
    let pods = cluster.snapshot.pods.on(node).pods.iter();
    pods.filter(move |other| other.priority < pod.priority && other.node.is_some() && !is_needed(other))
}

fn candidate(pod: &PodInfo, node: &str, cluster: &Cluster) -> Candidate {
    let mut candidate = Candidate { priority: pod.priority, bound_at: pod.bound_at, ..Default::default() };
    candidate.size.1 = pod.requests.resources.cpu_millis;
    let Some(gpu_node) = cluster.snapshot.allocator.fleet.node(node) else { return candidate };
    for claim in pod.claims.iter().filter_map(|key| cluster.cache.claims.get(key)) {
        for held in cluster.snapshot.pods.on(node).held.iter().filter(|held| held.claim == claim.version.uid) {
            candidate.gpus |= 1 << held.gpu;
            candidate.size.0 += (1e3 * gpu_node.size_of(held.gpu, held.part)) as u32;
        }
    }
    candidate
}

/// How many evictions are under way that a budget's status may not count yet.
fn under_way(namespace: &str, budget: &str, cluster: &Cluster, inputs: Inputs) -> usize {
    let victims = inputs.leader.reservations.plans().flat_map(|plan| &plan.victims);
    let pods =
        victims.filter(|victim| victim.key.namespace() == namespace).filter_map(|victim| cluster.cache.pod_at(victim));
    pods.filter(|pod| matches!(cluster.cache.disruption_budgets.guard_of(pod), Guard::One(name, _) if name == budget))
        .count()
}

fn protection_by_time(pod: &PodInfo, cluster: &Cluster, inputs: Inputs) -> Option<Protection> {
    let young = cluster.settings.minimum_run.and_then(|minimum| minimum.end_for(pod.bound_at, inputs.now));
    let refused = inputs.leader.refused_evictions.until(&pod.version.uid, inputs.now);
    young.map(Protection::MinimumRun).or(refused.map(Protection::Refusal))
}

impl Victims {
    pub fn on(prospect: &Prospect, cluster: &Cluster, inputs: Inputs) -> Victims {
        let lower = below(inputs.pod, &prospect.node, cluster);
        // One that is being deleted and is not leaving is stuck, which an eviction would not change.
        let mut lower = Vec::from_iter(lower.filter(|pod| !pod.deleting && !prospect.is_leaving(pod)));
        lower.sort_by_key(|pod| (pod.claims.is_empty(), pod.priority, Reverse(pod.bound_at), pod.key()));
        let mut victims = Victims::default();
        let mut budgets: Vec<(&str, &str)> = Vec::new();
        for pod in lower.into_iter().take(MAX_CANDIDATES) {
            let budget =
                match (cluster.cache.disruption_budgets.guard_of(pod), protection_by_time(pod, cluster, inputs)) {
                    (Guard::Several, _) => Err(Protection::DisruptionBudget),
                    (Guard::One(_, budget), _) if budget.allowed == 0 => Err(Protection::DisruptionBudget),
                    (_, Some(protection)) => Err(protection),
                    (Guard::None, None) => Ok(None),
                    (Guard::One(name, budget), None) => {
                        let namespace = pod.key().namespace();
                        if !budgets.contains(&(namespace, name)) {
                            budgets.push((namespace, name));
                            let allowed = budget.allowed.saturating_sub(under_way(namespace, name, cluster, inputs));
                            victims.candidates.allowances.push(allowed);
                        }
                        Ok(budgets.iter().position(|known| *known == (namespace, name)))
                    }
                };
            match budget {
                Ok(budget) => {
                    victims.pods.push(pod.clone());
                    victims.candidates.all.push(Candidate { budget, ..candidate(pod, &prospect.node, cluster) });
                }
                Err(protection) => victims.protected.push((pod.clone(), protection)),
            }
        }
        victims
    }

    /// These pods as they are now, if all of them may still be evicted together.
    pub fn allowing(&self, chosen: &[Arc<PodInfo>]) -> Option<Vec<Arc<PodInfo>>> {
        let position_of =
            |victim: &Arc<PodInfo>| self.pods.iter().position(|pod| pod.version.uid == victim.version.uid);
        let positions: Vec<usize> = chosen.iter().map(position_of).collect::<Option<_>>()?;
        let pods = positions.iter().map(|position| self.pods[*position].clone()).collect();
        self.candidates.is_allowed(set_of(&positions)).then_some(pods)
    }

    /// What is to be named if the pod fits without all of them, but without no set that may go. It is the first to end.
    pub fn protection(&self) -> Option<Protection> {
        let by_budget = self.candidates.all.iter().any(|candidate| candidate.budget.is_some());
        let all = self.protected.iter().map(|(_, protection)| *protection);
        all.chain(by_budget.then_some(Protection::DisruptionBudget)).min()
    }
}
