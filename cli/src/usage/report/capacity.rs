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
}

impl Capacity {
    /// The nodes go on counting through a gap and the controller does not, so the two agree only away from gaps. This
    /// leaves out each period with a gap, and the one after it, in which the nodes catch up. `None` if none is left.
    pub fn of(data: &[PeriodData]) -> Option<Capacity> {
        let mut measured_seconds = 0;
        let mut seconds = 0.0;
        let mut allocated_seconds = 0.0;
        let mut follows_a_gap = false;
        for period in data {
            let is_complete = coverage::is_complete(&period.slots);
            if is_complete && !follows_a_gap {
                measured_seconds += period.time.seconds();
                seconds += period.capacity_seconds;
                allocated_seconds += period.tenants.values().map(held_seconds).sum::<f64>();
            }
            follows_a_gap = !is_complete;
        }
        if seconds == 0.0 {
            return None;
        }
        let hours = |seconds| rounded(seconds / HOUR as f64, 6);
        Some(Capacity { measured_seconds, hours: hours(seconds), allocated_hours: hours(allocated_seconds) })
    }
}
