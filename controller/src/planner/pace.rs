//! When the planner takes its next turn. Long searches get a third of a core at most.

use std::time::{Duration, Instant};

use tessera_scheduler::Turn;

/// The scheduler's timers need a look this often.
const TICK: Duration = Duration::from_millis(250);
/// How many times as long as a costly turn the rest after it is.
const REST_FACTOR: u32 = 2;

#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// Whether some pod has just had a turn, so that an ordinary one may be waiting.
    is_busy: bool,
    /// The end of the *rest* after a costly turn, in which only ordinary pods have turns.
    rest_until: Option<Instant>,
}

impl Pace {
    /// How long to wait for a message.
    pub fn patience(self, now: Instant) -> Duration {
        if self.is_busy {
            return Duration::ZERO;
        }
        self.rest_until.map_or(TICK, |until| until.saturating_duration_since(now).min(TICK))
    }

    pub fn is_resting(self, now: Instant) -> bool {
        self.rest_until.is_some_and(|until| now < until)
    }

    /// The pace after a turn that lasted from `start` to `end`.
    pub fn after(self, turn: Turn, start: Instant, end: Instant) -> Pace {
        let rest_until = if turn == Turn::Costly {
            Some(end + (end - start) * REST_FACTOR)
        } else {
            self.rest_until.filter(|until| start < *until)
        };
        Pace { is_busy: turn != Turn::Idle, rest_until }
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
        let mut pace = Pace::default();
        let mut searched = Duration::ZERO;
        while now < end {
            if pace.is_resting(now) {
                pace = pace.after(Turn::Idle, now, now);
                now += STEP;
            } else {
                pace = pace.after(Turn::Costly, now, now + 5 * STEP);
                now += 5 * STEP;
                searched += 5 * STEP;
            }
        }
        assert_eq!(searched, 200 * STEP);
    }

    #[test]
    fn ordinary_pods_neither_wait_for_a_rest_nor_end_it() {
        let start = Instant::now();
        let now = start + 5 * STEP;
        let resting = Pace::default().after(Turn::Costly, start, now);
        assert_eq!(resting.patience(now), Duration::ZERO);
        let busy = resting.after(Turn::Ordinary, now, now);
        assert_eq!((busy.patience(now), busy.is_resting(now)), (Duration::ZERO, true));
        assert_eq!(busy.after(Turn::Idle, now, now).patience(now), 10 * STEP);
    }

    #[test]
    fn a_long_search_goes_on_as_soon_as_the_rest_is_over() {
        let start = Instant::now();
        let over = start + 3 * STEP;
        let resting = Pace::default().after(Turn::Costly, start, start + STEP).after(Turn::Idle, start + STEP, over);
        assert_eq!(resting.patience(over), Duration::ZERO);
        assert_eq!(resting.after(Turn::Idle, over, over).patience(over), TICK);
    }
}
