//! Spaces out a request to the API server that keeps getting the same answer, and keeps nodes from sending it in step.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Each wait is twice the one before, and jitter makes it up to twice as long again.
const FIRST_WAIT: Duration = Duration::from_secs(4);

pub struct Backoff {
    waits: ExponentialBackoff,
    due: Option<Instant>,
}

impl Backoff {
    /// It is due at once. `longest` is the longest wait without its jitter.
    pub fn new(longest: Duration) -> Backoff {
        Backoff::between(FIRST_WAIT, longest)
    }

    /// Every wait is `wait` plus jitter, and the first begins now.
    pub fn steady(wait: Duration, now: Instant) -> Backoff {
        let mut backoff = Backoff::between(wait, wait);
        backoff.take_turn(now);
        backoff
    }

    fn between(first: Duration, longest: Duration) -> Backoff {
        let waits = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest);
        Backoff { waits: waits.with_jitter().without_max_times().build(), due: None }
    }

    /// Whether the request is due. If so, the next wait begins.
    pub fn take_turn(&mut self, now: Instant) -> bool {
        let is_due = self.due.is_none_or(|due| due <= now);
        if is_due {
            self.due = self.waits.next().map(|wait| now + wait);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn turns_grow_rare_never_stop_and_differ_between_nodes() {
        let start = Instant::now();
        let turns = || {
            let mut backoff = Backoff::new(Duration::from_secs(60));
            Vec::from_iter((0..3600).filter(|second| backoff.take_turn(start + Duration::from_secs(*second))))
        };
        let own = turns();
        let waits = Vec::from_iter(own.windows(2).map(|pair| pair[1] - pair[0]));
        assert!(own[0] == 0 && waits[0] <= 8 && waits[4..].iter().all(|wait| (60..=121).contains(wait)), "{own:?}");
        assert!(BTreeSet::from_iter((0..5).map(|_| turns())).len() > 1);
    }
}
