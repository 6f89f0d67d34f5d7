//! InterPodAffinity: the pod's own terms, and those of other pods that match it.

use rustc_hash::FxHashMap;
use tessera_allocator::pod::{PREFERENCE, ZONE_LABEL};

use super::{Block, Context};
use crate::cache::nodes::NodeInfo;
use crate::cache::pod::{PodInfo, Term};
use crate::snapshot::Placed;

/// kube-scheduler's weight for this score.
const WEIGHT: i64 = 2;
/// What another pod's required affinity for this one adds to its domain's score.
const WEIGHT_OF_REQUIRED: i32 = 1;

/// A number for each value of some node labels.
#[derive(Default)]
struct Tally<'a>(FxHashMap<&'a str, FxHashMap<&'a str, i64>>);

impl<'a> Tally<'a> {
    fn add(&mut self, context: Context<'a>, term: &'a Term, placed: &Placed, amount: i32) {
        if let Some(value) = context.cache.nodes.get(&placed.node).and_then(|node| node.label(&term.topology_key)) {
            *self.0.entry(&term.topology_key).or_default().entry(value).or_default() += i64::from(amount);
        }
    }

    /// Each label's number for this node.
    fn at(&self, node: &NodeInfo) -> impl Iterator<Item = (&'a str, i64)> {
        self.0.iter().filter_map(|(key, values)| Some((*key, *values.get(node.label(key)?)?)))
    }

    fn in_zone(&self, zone: &str) -> Option<i64> {
        self.0.get(ZONE_LABEL)?.get(zone).copied()
    }

    /// The highest number of any zone, and at least 0.
    fn in_best_zone(&self) -> i64 {
        self.0.get(ZONE_LABEL).into_iter().flat_map(|zones| zones.values().copied()).fold(0, i64::max)
    }

    /// The highest or lowest sum that a node could have.
    fn bound(&self, pick: fn(i64, i64) -> i64) -> i64 {
        self.0.values().map(|values| values.values().copied().fold(0, pick)).sum()
    }
}

pub struct AffinityCounts<'a> {
    context: Context<'a>,
    required: &'a [Term],
    required_anti: &'a [Term],
    /// The pods that match all of the required terms.
    wanted: Tally<'a>,
    /// The pods that match a term of required anti-affinity.
    unwanted: Tally<'a>,
    /// The pods whose required anti-affinity matches this pod.
    unwelcome: Tally<'a>,
    scores: Tally<'a>,
    best_score: i64,
    worst_score: i64,
}

fn matching<'a>(context: Context<'a>, term: &'a Term) -> impl Iterator<Item = &'a Placed> {
    let all = &context.cache.namespaces;
    let namespaces: Vec<&String> = match term.namespaces.selector {
        Some(_) => all.keys().filter(|name| term.namespaces.contain(name, all)).collect(),
        None => term.namespaces.named.iter().collect(),
    };
    let within = move |namespace: &'a String| {
        term.selector.iter().flat_map(move |selector| context.pods.matching(namespace, selector))
    };
    namespaces.into_iter().flat_map(within)
}

impl<'a> AffinityCounts<'a> {
    pub fn new(context: Context<'a>) -> AffinityCounts<'a> {
        let own = context.pod.affinity.as_deref();
        let mut counts = AffinityCounts {
            context,
            required: own.map_or(&[], |own| &own.required),
            required_anti: own.map_or(&[], |own| &own.required_anti),
            wanted: Tally::default(),
            unwanted: Tally::default(),
            unwelcome: Tally::default(),
            scores: Tally::default(),
            best_score: 0,
            worst_score: 0,
        };
        counts.count_own_terms();
        counts.count_others_terms();
        counts.best_score = counts.scores.bound(i64::max);
        counts.worst_score = counts.scores.bound(i64::min);
        counts
    }

    fn matches_all_required(&self, pod: &PodInfo) -> bool {
        self.required.iter().all(|term| term.matches(pod, &self.context.cache.namespaces))
    }

    fn count_own_terms(&mut self) {
        let context = self.context;
        for placed in self.required.first().into_iter().flat_map(|first| matching(context, first)) {
            if self.matches_all_required(&placed.pod) {
                for term in self.required {
                    self.wanted.add(context, term, placed, 1);
                }
            }
        }
        for term in self.required_anti {
            for placed in matching(context, term) {
                self.unwanted.add(context, term, placed, 1);
            }
        }
        for (weight, term) in context.pod.affinity.iter().flat_map(|own| &own.preferred) {
            for placed in matching(context, term) {
                self.scores.add(context, term, placed, *weight);
            }
        }
    }

    fn count_others_terms(&mut self) {
        let context = self.context;
        let matches = |term: &Term| term.matches(context.pod, &context.cache.namespaces);
        for placed in context.pods.with_terms_about(context.pod) {
            let Some(others) = &placed.pod.affinity else { continue };
            for term in others.required_anti.iter().filter(|term| matches(term)) {
                self.unwelcome.add(context, term, placed, 1);
            }
            for term in others.required.iter().filter(|term| matches(term)) {
                self.scores.add(context, term, placed, WEIGHT_OF_REQUIRED);
            }
            for (weight, term) in others.preferred.iter().filter(|(_, term)| matches(term)) {
                self.scores.add(context, term, placed, *weight);
            }
        }
    }

    /// Labels that the pod's node must have, each with the values that will do.
    pub fn required_labels(&self) -> impl Iterator<Item = (&'a str, Vec<&'a str>)> {
        self.wanted.0.iter().map(|(key, values)| (*key, values.keys().copied().collect()))
    }

    pub fn check_labels(&self, node: &NodeInfo) -> Result<(), Block<'a>> {
        match self.required.iter().find(|term| node.label(&term.topology_key).is_none()) {
            Some(term) => Err(Block::NoAffinityLabel(&term.topology_key)),
            None => Ok(()),
        }
    }

    pub fn check_required(&self, node: &NodeInfo) -> Result<(), Block<'a>> {
        if self.wanted.0.is_empty() {
            // The first pod of a group that wants to be together may go anywhere.
            return if self.matches_all_required(self.context.pod) { Ok(()) } else { Err(Block::NoPodToJoin) };
        }
        let is_met = |term: &Term| self.wanted.at(node).any(|(key, _)| key == term.topology_key);
        match self.required.iter().find(|term| !is_met(term)) {
            Some(term) => Err(Block::FarFromPods(&term.topology_key)),
            None => Ok(()),
        }
    }

    pub fn check_anti(&self, node: &NodeInfo) -> Result<(), Block<'a>> {
        if let Some((key, _)) = self.unwanted.at(node).next() {
            return Err(Block::NearUnwantedPod(key));
        }
        if let Some((key, _)) = self.unwelcome.at(node).next() {
            return Err(Block::Unwelcome(key));
        }
        let Context { cache, pod, .. } = self.context;
        let applies =
            |term: &Term, to: &PodInfo| node.label(&term.topology_key).is_some() && term.matches(to, &cache.namespaces);
        for other in self.context.nominated(node) {
            if let Some(term) = self.required_anti.iter().find(|term| applies(term, other)) {
                return Err(Block::NearUnwantedPod(&term.topology_key));
            }
            if let Some(term) =
                other.affinity.iter().flat_map(|others| &others.required_anti).find(|term| applies(term, pod))
            {
                return Err(Block::Unwelcome(&term.topology_key));
            }
        }
        Ok(())
    }

    pub fn penalty(&self, node: &NodeInfo) -> i32 {
        self.penalty_for(self.best_score - self.scores.at(node).map(|(_, score)| score).sum::<i64>())
    }

    /// What the terms about zones cost on every node of this one, or `None` if an anti-affinity rules it out.
    pub fn least_penalty_in(&self, zone: &str) -> Option<i32> {
        if self.unwanted.in_zone(zone).is_some() || self.unwelcome.in_zone(zone).is_some() {
            return None;
        }
        Some(self.penalty_for(self.scores.in_best_zone() - self.scores.in_zone(zone).unwrap_or(0)))
    }

    /// `missed` is how far a score is below the best.
    fn penalty_for(&self, missed: i64) -> i32 {
        let range = (self.best_score - self.worst_score).max(1);
        // Rounding up keeps the least preference ahead of packing.
        ((WEIGHT * i64::from(PREFERENCE) * missed + range - 1) / range) as i32
    }
}
