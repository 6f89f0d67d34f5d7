//! Which pods may be evicted for another, which of them go only together, and what protects the rest.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::cheapest::{Candidate, Candidates, MAX_CANDIDATES};
use super::rules::{EvictionRules, is_leaving};
use crate::actions::{Inputs, Subject};
use crate::cache::disruption_budgets::Guard;
use crate::cache::pod::{Gate, PodInfo};
use crate::cluster::Cluster;
use crate::cluster::lookup::{charges_of, is_guest, members_of, parts_of};
use crate::object::Key;
use crate::reservations::Grounds;
use crate::snapshot::Account;

/// What keeps a pod from being evicted, although the grounds cover it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protection {
    /// It has run for too short a time, until then.
    MinimumRun(Instant),
    /// The API server has refused its eviction, which is not tried again until then.
    Refusal(Instant),
    DisruptionBudget,
}

/// One pod, or all started members of a gang.
pub type Unit = Vec<Arc<PodInfo>>;

/// The gang of a possible victim.
struct RunningGang {
    key: Key,
    /// The members that are past their gate and stay.
    unit: Unit,
    /// How many of those it can do without.
    spare: usize,
}

/// Something that allows only so many evictions.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Limit {
    DisruptionBudget(Key),
    /// What a team has borrowed.
    Team(u32),
    /// The members that a gang has beyond its size.
    Gang(Key),
}

/// The pods of some nodes that stay unless they are evicted.
#[derive(Default)]
pub struct Victims {
    /// Those that may be evicted, as far as the limits allow, in the order of `candidates`.
    pub units: Vec<Unit>,
    pub candidates: Candidates,
    pub protected: Vec<(Unit, Protection)>,
    /// The position of each among the allowances.
    limits: FxHashMap<Limit, usize>,
    /// The gangs that go whole, with their positions unless they are ruled out.
    gangs: FxHashMap<Key, Option<usize>>,
}

/// What is read to decide whether a pod may be a victim.
#[derive(Clone, Copy)]
pub struct VictimContext<'a> {
    pub rules: &'a EvictionRules,
    pub cluster: &'a Cluster,
    pub subject: Subject<'a>,
    pub inputs: Inputs<'a>,
}

impl Protection {
    pub fn until(self) -> Option<Instant> {
        match self {
            Protection::MinimumRun(until) | Protection::Refusal(until) => Some(until),
            Protection::DisruptionBudget => None,
        }
    }
}

impl VictimContext<'_> {
    fn candidate(&self, unit: &Unit, node: &str) -> Candidate {
        let snapshot = &self.cluster.snapshot;
        let priority_of = |pod: &Arc<PodInfo>| if is_guest(pod, self.cluster) { i32::MIN } else { pod.priority };
        let highest = unit.iter().map(priority_of).max().unwrap_or(0);
        let mut candidate = Candidate {
            priority: if matches!(self.rules.grounds, Grounds::Move | Grounds::Starving) { 0 } else { highest },
            bound_at: unit.iter().map(|pod| pod.bound_at).min().unwrap_or(0),
            pods: unit.len(),
            ..Default::default()
        };
        let Some(gpu_node) = snapshot.allocator.fleet.node(node) else { return candidate };
        for pod in unit.iter().filter(|pod| pod.node.as_deref() == Some(node)) {
            candidate.size.cpu_millis += pod.requests.resources.cpu_millis;
            for held in parts_of(pod, self.cluster) {
                candidate.gpus |= 1 << held.gpu;
                candidate.size.gpu_millis += (1e3 * gpu_node.size_of(held.gpu, held.part)) as u32;
            }
        }
        candidate
    }

    /// How many evictions are under way that a budget's status may not count yet.
    fn under_way(&self, budget: &Key) -> usize {
        let cache = &self.cluster.cache;
        let victims = self.inputs.leader.reservations.plans().flat_map(|plan| &plan.victims);
        let pods = victims.filter(|victim| victim.key.namespace() == budget.namespace());
        let guards = pods.filter_map(|victim| cache.pod_at(victim)).map(|pod| cache.disruption_budgets.guard_of(pod));
        guards.filter(|guard| matches!(guard, Guard::One(name, _) if *name == budget.name())).count()
    }

    fn protection_by_time(&self, pod: &PodInfo) -> Option<Protection> {
        let Inputs { leader, now, .. } = self.inputs;
        let young = self.cluster.settings.minimum_run.and_then(|minimum| minimum.end_for(pod.bound_at, now));
        let refused = leader.refused_evictions.until(&pod.version.uid, now);
        young.map(Protection::MinimumRun).or(refused.map(Protection::Refusal))
    }

    fn gang_of(&self, pod: &PodInfo) -> Option<RunningGang> {
        let gangs = &self.cluster.cache.gangs;
        let member = gangs.membership_of(pod)?;
        let gang = gangs.get(&member.gang)?;
        let has_started = |pod: &&Arc<PodInfo>| pod.pending.as_ref().is_none_or(|pending| pending.gate == Gate::Open);
        let started = members_of(gang, self.cluster).filter(has_started);
        let unit = Unit::from_iter(started.filter(|pod| !is_leaving(pod, self.cluster, self.inputs)).cloned());
        let bound = unit.iter().filter(|pod| pod.node.is_some()).count();
        let spare = (bound + gang.succeeded_beside(member)).saturating_sub(gangs.size_for(member)?);
        Some(RunningGang { key: member.gang.clone(), unit, spare })
    }
}

impl Victims {
    pub fn on(node: &str, context: VictimContext) -> Victims {
        let mut victims = Victims::default();
        victims.add_node(node, context);
        victims
    }

    /// Has a candidate draw on a limit. Returns whether the limit allows all that the candidate draws on it.
    fn draw(&mut self, candidate: &mut Candidate, limit: Limit, amount: i64, allowance: impl FnOnce() -> i64) -> bool {
        let allowances = &mut self.candidates.allowances;
        let position = *self.limits.entry(limit).or_insert_with(|| {
            allowances.push(allowance());
            allowances.len() - 1
        });
        let index = candidate.draws.iter().position(|(other, _)| *other == position).unwrap_or_else(|| {
            candidate.draws.push((position, 0));
            candidate.draws.len() - 1
        });
        candidate.draws[index].1 += amount;
        candidate.draws[index].1 <= allowances[position]
    }

    /// Whether the teams of the unit's pods have that much to give.
    fn draw_on_teams(&mut self, candidate: &mut Candidate, unit: &Unit, context: VictimContext) -> bool {
        for charge in unit.iter().flat_map(|pod| charges_of(pod, context.cluster)) {
            let Account::Team(team) = charge.account else { continue };
            let Some(allowance) = context.rules.allowance(team) else { continue };
            let is_allowed = self.draw(candidate, Limit::Team(team), charge.amount, || allowance);
            if !is_allowed {
                return false;
            }
        }
        true
    }

    /// Whether the disruption budgets of the unit's pods let all of them go.
    fn draw_on_disruption_budgets(&mut self, candidate: &mut Candidate, unit: &Unit, context: VictimContext) -> bool {
        for pod in unit {
            let is_allowed = match context.cluster.cache.disruption_budgets.guard_of(pod) {
                Guard::None => true,
                Guard::Several => false,
                Guard::One(name, budget) => {
                    let key = Key::new(pod.key().namespace(), name);
                    let allowance = || budget.allowed.saturating_sub(context.under_way(&key)) as i64;
                    self.draw(candidate, Limit::DisruptionBudget(key.clone()), 1, allowance)
                }
            };
            if !is_allowed {
                return false;
            }
        }
        true
    }

    fn protection_of(&mut self, candidate: &mut Candidate, unit: &Unit, context: VictimContext) -> Option<Protection> {
        if context.rules.grounds == Grounds::Starving {
            return None;
        }
        // A guest has agreed to go at any time.
        if let [pod] = unit.as_slice()
            && is_guest(pod, context.cluster)
        {
            let Inputs { leader, now, .. } = context.inputs;
            return leader.refused_evictions.until(&pod.version.uid, now).map(Protection::Refusal);
        }
        if !context.rules.grounds.overrides_budgets() {
            let is_allowed = self.draw_on_disruption_budgets(candidate, unit, context);
            if !is_allowed {
                return Some(Protection::DisruptionBudget);
            }
        }
        unit.iter().filter_map(|pod| context.protection_by_time(pod)).max()
    }

    /// Returns the unit's position, if it may be evicted.
    fn add(&mut self, unit: Unit, mut candidate: Candidate, context: VictimContext) -> Option<usize> {
        if !unit.iter().all(|pod| context.rules.allows_evicting(pod, context.cluster, context.subject)) {
            return None;
        }
        let teams_can_spare_it = self.draw_on_teams(&mut candidate, &unit, context);
        if !teams_can_spare_it {
            return None;
        }
        if let Some(protection) = self.protection_of(&mut candidate, &unit, context) {
            self.protected.push((unit, protection));
            return None;
        }
        self.units.push(unit);
        self.candidates.all.push(candidate);
        Some(self.units.len() - 1)
    }

    /// `beside` is how many of the gang's members are on the node. A gang that can spare them loses them one by one.
    fn add_pod(&mut self, pod: &Arc<PodInfo>, node: &str, beside: usize, context: VictimContext) -> Option<usize> {
        if let Some(known) = pod.gang.as_ref().and_then(|member| self.gangs.get(&member.gang)) {
            return *known;
        }
        let alone = vec![pod.clone()];
        let mut candidate = context.candidate(&alone, node);
        match context.gang_of(pod) {
            _ if context.rules.grounds == Grounds::Starving => {}
            None => {}
            Some(RunningGang { key, spare, .. }) if beside <= spare => {
                self.draw(&mut candidate, Limit::Gang(key), 1, || spare as i64);
            }
            Some(RunningGang { key, unit, .. }) => {
                let candidate = context.candidate(&unit, node);
                let position = self.add(unit, candidate, context);
                self.gangs.insert(key, position);
                return position;
            }
        }
        self.add(alone, candidate, context)
    }

    /// Returns the positions of the units that have a pod on the node.
    pub fn add_node(&mut self, node: &str, context: VictimContext) -> Vec<usize> {
        let VictimContext { rules, cluster, subject, inputs } = context;
        // One that is being deleted and is not leaving is stuck, which an eviction would not change.
        let staying =
            rules.covered(node, cluster, subject).filter(|pod| !pod.deleting && !is_leaving(pod, cluster, inputs));
        let pods = staying.sorted_by_key(|pod| (pod.claims.is_empty(), pod.priority, Reverse(pod.bound_at), pod.key()));
        let pods = Vec::from_iter(pods.take(MAX_CANDIDATES));
        let by_gang = pods.iter().filter_map(|pod| Some(&pod.gang.as_ref()?.gang)).counts();
        let beside = |pod: &PodInfo| pod.gang.as_ref().map_or(0, |member| by_gang[&member.gang]);
        let mut positions = Vec::new();
        for pod in &pods {
            positions.extend(self.add_pod(pod, node, beside(pod), context));
        }
        positions.into_iter().unique().collect()
    }

    pub fn pods_of(&self, positions: impl IntoIterator<Item = usize>) -> Vec<Arc<PodInfo>> {
        positions.into_iter().flat_map(|position| &self.units[position]).cloned().collect()
    }

    /// These pods as they are now, with all that must go with them, if they may still be evicted together.
    pub fn allowing(&self, chosen: &[Arc<PodInfo>]) -> Option<Vec<Arc<PodInfo>>> {
        let mut position_of = FxHashMap::default();
        for (position, unit) in self.units.iter().enumerate() {
            position_of.extend(unit.iter().map(|pod| (&pod.version.uid, position)));
        }
        let positions: Vec<usize> =
            chosen.iter().map(|pod| position_of.get(&pod.version.uid).copied()).collect::<Option<_>>()?;
        let positions = Vec::from_iter(positions.into_iter().unique());
        self.candidates.is_allowed(positions.iter().copied()).then(|| self.pods_of(positions))
    }

    /// All pods that the grounds cover, protected or not.
    pub fn everyone(&self) -> Vec<Arc<PodInfo>> {
        self.units.iter().chain(self.protected.iter().map(|(unit, _)| unit)).flatten().cloned().collect()
    }

    /// The protection that ends first. It is named if the pod would fit without all of these pods, but no set that may
    /// go is enough.
    pub fn protection(&self) -> Option<Protection> {
        let by_budget = self.limits.keys().any(|limit| matches!(limit, Limit::DisruptionBudget(_)));
        let first = self.protected.iter().map(|(_, protection)| *protection).min();
        // A disruption budget is the last in the order, so it counts only where nothing else protects.
        if first.is_none() && by_budget { Some(Protection::DisruptionBudget) } else { first }
    }
}
