//! When a claim's processes have called CUDA.

use std::time::{Duration, Instant};

/// The GPU's work is sampled, so a call this soon after it may belong to it.
const AFTER_WORK: Duration = Duration::from_secs(5);
/// Calls that lie this far apart are not those of one short piece of work.
const LEAST_SPAN: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Calls {
    last: Option<Instant>,
    /// The first of the calls that have since kept the claim from being idle, though the GPU did no work for it.
    first_without_work: Option<Instant>,
}

impl Calls {
    /// Takes in a call. The GPU has done no work for `unloaded_for`, and the claim may be suspended after `idle_time`.
    pub fn note(&mut self, now: Instant, unloaded_for: Duration, idle_time: Duration) {
        if unloaded_for < AFTER_WORK {
            self.first_without_work = None;
        } else if self.first_without_work.is_none() || self.quiet_for(now) >= idle_time {
            self.first_without_work = Some(now);
        }
        self.last = Some(now);
    }

    pub fn quiet_for(&self, now: Instant) -> Duration {
        self.last.map_or(Duration::MAX, |last| now.saturating_duration_since(last))
    }

    /// Whether they come again and again with no work, and so often that the claim is never idle.
    pub fn are_periodic(&self, now: Instant, idle_time: Duration) -> bool {
        let (Some(first), Some(last)) = (self.first_without_work, self.last) else { return false };
        last - first >= LEAST_SPAN && self.quiet_for(now) < idle_time
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE_TIME: Duration = Duration::from_secs(300);

    /// For calls at these seconds after the GPU's last work.
    fn are_periodic(calls_at: &[u64], asked_at: u64) -> bool {
        let start = Instant::now();
        let mut calls = Calls::default();
        for seconds in calls_at {
            let since_work = Duration::from_secs(*seconds);
            calls.note(start + since_work, since_work, IDLE_TIME);
        }
        calls.are_periodic(start + Duration::from_secs(asked_at), IDLE_TIME)
    }

    #[test]
    fn a_monitors_calls_are_periodic_until_they_stop() {
        let every_minute = [0, 60, 120, 180, 240, 300, 360];
        assert!(are_periodic(&every_minute, 400));
        assert!(!are_periodic(&every_minute, 660));
    }

    #[test]
    fn a_cell_that_is_too_short_to_be_sampled_is_not_periodic() {
        assert!(!are_periodic(&[0, 240], 340));
        assert!(!are_periodic(&[0, 400, 401], 410));
        assert!(!are_periodic(&[0, 400, 800], 810));
    }
}
