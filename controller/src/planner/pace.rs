//! When the planner takes its next turn. Long searches get a third of a core at most.

use std::time::{Duration, Instant};

use tessera_scheduler::Turn;

/// The scheduler's timers need a look this often.
const TICK: Duration = Duration::from_millis(250);
/// How many times as long as a costly turn the rest after it is.
const REST_FACTOR: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    Idle,
    Busy,
    /// Until then, or until a message comes, which may bring an ordinary pod.
    Resting(Instant),
    /// Until then, since the last rest was cut short only for another costly turn. Messages are still handled.
    Repaying(Instant),
}

impl Pace {
    /// How long to wait for a message.
    pub fn patience(self, now: Instant) -> Duration {
        match self {
            Pace::Idle => TICK,
            Pace::Busy => Duration::ZERO,
            Pace::Resting(until) | Pace::Repaying(until) => until.saturating_duration_since(now).min(TICK),
        }
    }

    pub fn allows_turn(self, now: Instant) -> bool {
        !matches!(self, Pace::Repaying(until) if now < until)
    }

    /// The pace after a turn that lasted from `start` to `end`.
    pub fn after(self, turn: Turn, start: Instant, end: Instant) -> Pace {
        let rest = (end - start) * REST_FACTOR;
        match (turn, self) {
            (Turn::Idle, _) => Pace::Idle,
            (Turn::Costly, Pace::Resting(until)) if start < until => Pace::Repaying(end + rest + (until - start)),
            (Turn::Costly, _) => Pace::Resting(end + rest),
            _ => Pace::Busy,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(1);

    #[test]
    fn a_stream_of_messages_does_not_give_a_long_search_more_than_a_third() {
        let mut now = Instant::now();
        let end = now + 600 * STEP;
        let mut pace = Pace::Idle;
        let mut searched = Duration::ZERO;
        while now < end {
            if pace.allows_turn(now) {
                pace = pace.after(Turn::Costly, now, now + 5 * STEP);
                now += 5 * STEP;
                searched += 5 * STEP;
            } else {
                now += STEP;
            }
        }
        assert_eq!(searched, 200 * STEP);
    }

    #[test]
    fn an_ordinary_pod_ends_a_rest() {
        let start = Instant::now();
        let end = start + 5 * STEP;
        let resting = Pace::Busy.after(Turn::Costly, start, end);
        assert_eq!(resting.patience(end), 10 * STEP);
        assert!(resting.allows_turn(end));
        assert_eq!(resting.after(Turn::Ordinary, end, end + STEP).patience(end + STEP), Duration::ZERO);
    }
}
