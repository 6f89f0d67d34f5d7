//! Finds the fewest and least important pods without which another pod fits.
//!
//! All that it knows of fitting is a test, which is costly. It takes victims in a few promising orders, and drops those
//! that turn out not to be needed. Then it tries the cheaper sets one by one, which is exact where the pods are few.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use itertools::Itertools;
use tessera_allocator::GpuSet;
use tessera_allocator::budget::Unfinished;

/// Candidates by position, one bit each.
pub type Set = u128;

pub const MAX_CANDIDATES: usize = Set::BITS as usize;
/// How many sets are looked at one by one, and how many of those are tested.
const SETS_CONSIDERED: usize = 1_024;
const SETS_TESTED: usize = 256;

/// What a candidate takes, in thousandths of a GPU and of a CPU. Fields are compared in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size {
    pub gpu_millis: u32,
    pub cpu_millis: i64,
}

/// A pod that may be evicted, or a gang.
#[derive(Clone, Debug, Default)]
pub struct Candidate {
    pub pods: usize,
    pub priority: i32,
    /// In seconds.
    pub bound_at: i64,
    /// The GPUs that it has a part of.
    pub gpus: GpuSet,
    pub size: Size,
    /// The positions of the allowances that its eviction counts against, each with how much.
    pub draws: Vec<(usize, i64)>,
}

/// What evicting some pods costs. Fields are compared in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    /// `None` for no pods.
    pub highest_priority: Option<i32>,
    pub pods: usize,
    pub priority_sum: i64,
    /// Pods that came later have less work to lose.
    pub bound_at_sum: Reverse<i64>,
}

/// Whether the pod fits without these candidates.
pub type Test<'a> = &'a mut dyn FnMut(Set) -> Result<bool, Unfinished>;

#[derive(Default)]
pub struct Candidates {
    pub all: Vec<Candidate>,
    /// What disruption budgets and the like allow.
    pub allowances: Vec<i64>,
}

pub fn members(set: Set) -> impl Iterator<Item = usize> + Clone {
    (0..MAX_CANDIDATES - set.leading_zeros() as usize).filter(move |position| set & 1 << position != 0)
}

pub fn set_of(positions: &[usize]) -> Set {
    positions.iter().fold(0, |set, position| set | 1 << position)
}

/// A set from which no pod can be spared, taken from as early in `order` as can be. `None` if all together are too few.
fn trim(mut order: &[usize], fits: Test) -> Result<Option<Set>, Unfinished> {
    if !fits(set_of(order))? {
        return Ok(None);
    }
    let mut needed = 0;
    // It fits without `needed` and all of `order`. The last pod of the shortest start of `order` that will do is
    // needed.
    while !fits(needed)? {
        let mut too_short = 0;
        let mut enough = order.len();
        while enough - too_short > 1 {
            let middle = too_short.midpoint(enough);
            if fits(needed | set_of(&order[..middle]))? {
                enough = middle;
            } else {
                too_short = middle;
            }
        }
        let Some((last, before)) = order[..enough].split_last() else { return Ok(None) };
        needed |= 1 << last;
        order = before;
    }
    Ok(Some(needed))
}

impl Candidates {
    pub fn cost_of(&self, positions: impl IntoIterator<Item = usize>) -> Cost {
        positions.into_iter().map(|position| &self.all[position]).fold(Cost::default(), |cost, candidate| Cost {
            highest_priority: cost.highest_priority.max(Some(candidate.priority)),
            pods: cost.pods + candidate.pods,
            priority_sum: cost.priority_sum + candidate.pods as i64 * i64::from(candidate.priority),
            bound_at_sum: Reverse(cost.bound_at_sum.0 + candidate.pods as i64 * candidate.bound_at),
        })
    }

    pub fn cost(&self, set: Set) -> Cost {
        self.cost_of(members(set))
    }

    /// Takes what a candidate draws off the allowances in `left`, if they all have that much. Returns whether they do.
    pub fn draw(&self, position: usize, left: &mut [i64]) -> bool {
        let draws = &self.all[position].draws;
        let is_allowed = draws.iter().all(|(allowance, amount)| *amount <= left[*allowance]);
        if is_allowed {
            for (allowance, amount) in draws {
                left[*allowance] -= amount;
            }
        }
        is_allowed
    }

    /// Leaves out each candidate whose allowance those before it have used up.
    fn within_allowances(&self, order: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut left = self.allowances.clone();
        let mut allowed = Vec::new();
        for position in order {
            let is_allowed = self.draw(position, &mut left);
            if is_allowed {
                allowed.push(position);
            }
        }
        allowed
    }

    /// Whether the allowances cover all of these together.
    pub fn is_allowed(&self, positions: impl IntoIterator<Item = usize>) -> bool {
        let mut left = self.allowances.clone();
        positions.into_iter().all(|position| self.draw(position, &mut left))
    }

    /// The cheapest pods first; the largest first; and GPU by GPU, the least crowded first, from each GPU in turn.
    fn orders(&self, eligible: Set) -> Vec<Vec<usize>> {
        let by_cost = Vec::from_iter(members(eligible).sorted_by_key(|position| self.cost(1 << position)));
        let by_size =
            Vec::from_iter(by_cost.iter().copied().sorted_by_key(|position| Reverse(self.all[*position].size)));
        let crowd = |gpus: GpuSet| members(eligible).filter(|other| self.all[*other].gpus & gpus != 0).count();
        let by_gpu = Vec::from_iter(by_size.iter().copied().sorted_by_cached_key(|position| {
            let gpus = self.all[*position].gpus;
            (gpus == 0, crowd(gpus), Reverse(gpus.count_ones()), gpus)
        }));
        let mut from_each = Vec::new();
        for gpus in BTreeSet::from_iter(members(eligible).map(|position| self.all[position].gpus)) {
            if crowd(gpus) > 1 {
                let mut these_first = by_gpu.clone();
                these_first.sort_by_key(|position| self.all[*position].gpus & gpus == 0);
                from_each.push(these_first);
            }
        }
        let orders = [by_cost, by_size, by_gpu].into_iter().chain(from_each);
        orders.map(|order| self.within_allowances(order)).unique().collect()
    }

    /// The cheapest set among `eligible` that costs less than `to_beat`.
    fn among(&self, eligible: Set, mut to_beat: Option<Cost>, fits: Test) -> Result<Option<Set>, Unfinished> {
        let is_cheaper = |set: Set, to_beat: Option<Cost>| to_beat.is_none_or(|cost| self.cost(set) < cost);
        // First a good answer: spare as many pods as can be spared, in each of several orders.
        let mut best = None;
        let mut in_every_set = eligible;
        for order in self.orders(eligible) {
            let Some(set) = trim(&order, fits)? else { continue };
            in_every_set &= set;
            if is_cheaper(set, to_beat) {
                best = Some(set);
                to_beat = Some(self.cost(set));
            }
        }
        // Then the pods that must go whoever else does.
        let mut unavoidable: Set = 0;
        for position in members(in_every_set) {
            if !fits(eligible & !(1 << position))? {
                unavoidable |= 1 << position;
            }
        }
        // Last, those together with sets of the others, as far as they could beat that answer.
        let sets = members(eligible & !unavoidable).powerset().map(|others| unavoidable | set_of(&others));
        let promising =
            sets.take(SETS_CONSIDERED).filter(|set| is_cheaper(*set, to_beat) && self.is_allowed(members(*set)));
        for set in promising.sorted_by_cached_key(|set| self.cost(*set)).take(SETS_TESTED) {
            if fits(set)? {
                return Ok(Some(set));
            }
        }
        Ok(best)
    }

    /// The cheapest set that the allowances cover and without which the pod fits, if it costs less than `to_beat`.
    /// The same sets are tested again and again, so `fits` should remember its answers.
    pub fn cheapest(&self, to_beat: Option<Cost>, fits: Test) -> Result<Option<Set>, Unfinished> {
        let priorities = BTreeSet::from_iter(self.all.iter().map(|pod| pod.priority));
        for highest in priorities {
            let eligible = set_of(&Vec::from_iter(self.all.iter().positions(|pod| pod.priority <= highest)));
            // Each set that is still to be found has one of this priority.
            let mut of_this_priority = members(eligible).filter(|position| self.all[*position].priority == highest);
            if to_beat.is_some_and(|cost| of_this_priority.all(|position| self.cost(1 << position) >= cost)) {
                break;
            }
            if fits(eligible)?
                && let Some(set) = self.among(eligible, to_beat, fits)?
            {
                return Ok(Some(set));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests;
