//! Says how many GPU hours the whole cluster had, and what part of them was allocated.

use serde::Serialize;

use super::figures::{held_seconds, rounded};
use crate::usage::coverage;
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

impl Capacity {
    /// The nodes go on counting through an outage and the controller does not, so the two agree only away from outages.
    /// This leaves out each period with one, and the period after it, in which the nodes catch up. `None` if none is left.
    pub fn of(data: &[PeriodData]) -> Option<Capacity> {
        let mut measured = Vec::new();
        let mut follows_an_outage = false;
        for period in data {
            let has_outage = coverage::has_outage(&period.slots);
            if !has_outage && !follows_an_outage {
                measured.push(period);
            }
            follows_an_outage = has_outage;
        }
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
