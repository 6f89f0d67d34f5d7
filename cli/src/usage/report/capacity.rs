//! Says how many GPU hours the whole cluster had, and what part of them was allocated.

use serde::Serialize;

use super::figures::{held_seconds, rounded};
use crate::usage::coverage::{self, COMPLETE_PERCENT};
use crate::usage::queries::LONGEST_BRIDGED_GAP;
use crate::usage::read::PeriodData;
use crate::usage::window::HOUR;

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Capacity {
    /// The length of the periods that it covers, in seconds.
    pub measured_seconds: i64,
    pub hours: f64,
    pub allocated_hours: f64,
    /// For how much of the nodes' time in those periods there is data. What the other nodes held is not in
    /// `allocated_hours`.
    pub coverage_percent: f64,
}

/// The nodes go on counting through an outage and the controller does not, so the two agree only away from outages. This
/// leaves out each period with one, and those after it in which nodes come back and catch up.
fn away_from_outages(data: &[PeriodData]) -> Vec<&PeriodData> {
    let mut measured = Vec::new();
    // The end of the last outage, while a node may still report what it counted in that.
    let mut unsettled_since = None;
    for period in data {
        if coverage::has_outage(&period.slots) {
            unsettled_since = Some(period.time.until);
        } else if let Some(outage_end) = unsettled_since {
            let are_nodes_back = coverage::percent(&period.slots) >= COMPLETE_PERCENT;
            if are_nodes_back || period.time.until - outage_end >= LONGEST_BRIDGED_GAP {
                unsettled_since = None;
            }
        } else {
            measured.push(period);
        }
    }
    measured
}

impl Capacity {
    /// `None` if outages leave no period to measure.
    pub fn of(data: &[PeriodData]) -> Option<Capacity> {
        let measured = away_from_outages(data);
        let seconds: f64 = measured.iter().map(|period| period.capacity_seconds).sum();
        if seconds == 0.0 {
            return None;
        }
        let hours = |seconds| rounded(seconds / HOUR as f64, 6);
        let slots = Vec::from_iter(measured.iter().flat_map(|period| period.slots.iter().copied()));
        Some(Capacity {
            measured_seconds: measured.iter().map(|period| period.time.seconds()).sum(),
            hours: hours(seconds),
            allocated_hours: hours(measured.iter().flat_map(|period| period.tenants.values()).map(held_seconds).sum()),
            coverage_percent: coverage::percent(&slots),
        })
    }
}
