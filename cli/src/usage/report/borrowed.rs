//! Sets what the controller says that a team borrowed against what the nodes say that it held.

use std::collections::{BTreeMap, VecDeque};

use super::figures::held_seconds;
use crate::usage::coverage;
use crate::usage::queries::LONGEST_BRIDGED_GAP;
use crate::usage::read::{Budgets, PeriodData};

/// GPU time that a team borrowed in one period.
struct Borrowed {
    period_end: i64,
    seconds: f64,
    /// The most that a later period can report, since what the nodes count in a gap is kept only for its last hour.
    late_seconds: f64,
}

impl Borrowed {
    fn during(period: &PeriodData, seconds: f64) -> Borrowed {
        let gap_seconds = coverage::seconds_lacking_nodes(&period.slots).max(LONGEST_BRIDGED_GAP);
        let late_part = LONGEST_BRIDGED_GAP as f64 / gap_seconds as f64;
        Borrowed { period_end: period.time.until, seconds, late_seconds: late_part * seconds }
    }
}

/// By budget, the borrowed time that no node has reported yet, oldest first.
///
/// What a node counts while it is not scraped shows up in a later period, so the borrowed time waits for it.
#[derive(Default)]
pub struct Unreported(BTreeMap<String, VecDeque<Borrowed>>);

/// Takes up to `held` seconds from the front, and returns how many it took.
fn take(queue: &mut VecDeque<Borrowed>, held: f64) -> f64 {
    let mut taken = 0.0;
    for borrowed in queue {
        let seconds = borrowed.seconds.min(held - taken);
        borrowed.seconds -= seconds;
        taken += seconds;
    }
    taken
}

impl Unreported {
    /// For each budget, the part of its team's GPU time in the period that was beyond the guarantee. All its tenants have
    /// that part. Call it for the periods in order.
    pub fn parts<'a>(&mut self, period: &PeriodData, budgets: &'a Budgets) -> BTreeMap<&'a String, f64> {
        for queue in self.0.values_mut() {
            queue.retain(|borrowed| period.time.since - borrowed.period_end < LONGEST_BRIDGED_GAP);
            for borrowed in queue {
                borrowed.seconds = borrowed.seconds.min(borrowed.late_seconds);
            }
        }
        for (budget, &seconds) in &budgets.borrowed_seconds {
            self.0.entry(budget.clone()).or_default().push_back(Borrowed::during(period, seconds));
        }
        let mut held: BTreeMap<&String, f64> = BTreeMap::new();
        for (tenant, used) in &period.tenants {
            if let Some(budget) = budgets.of(tenant) {
                *held.entry(budget).or_default() += held_seconds(used);
            }
        }
        let mut parts = BTreeMap::new();
        for (budget, held) in held.into_iter().filter(|(_, held)| *held > 0.0) {
            let borrowed = self.0.get_mut(budget).map_or(0.0, |queue| take(queue, held));
            parts.insert(budget, borrowed / held);
        }
        parts
    }
}
