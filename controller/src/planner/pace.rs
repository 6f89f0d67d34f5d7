//! When the planner takes its next turn. Long searches get a third of a core at most.

use std::time::{Duration, Instant};

use tessera_scheduler::Turn;

/// The scheduler's timers need a look this often.
const TICK: Duration = Duration::from_millis(250);
/// How many times as long as a costly turn the backoff after it is.
const BACKOFF_FACTOR: u32 = 2;

#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// Whether some pod has just had a turn, so that an ordinary one may be waiting.
    is_busy: bool,
    /// The end of the backoff after a costly turn, in which only ordinary pods have turns.
    backoff_until: Option<Instant>,
}

impl Pace {
    /// How long to wait for a message.
    pub fn timeout(self, now: Instant) -> Duration {
        if self.is_busy {
            return Duration::ZERO;
        }
        self.backoff_until.map_or(TICK, |until| until.saturating_duration_since(now).min(TICK))
    }

    pub fn is_backing_off(self, now: Instant) -> bool {
        self.backoff_until.is_some_and(|until| now < until)
    }

    /// The pace after a turn that lasted from `start` to `end`.
    pub fn after(self, turn: Turn, start: Instant, end: Instant) -> Pace {
        let backoff_until = if turn == Turn::Costly {
            Some(end + (end - start) * BACKOFF_FACTOR)
        } else {
            self.backoff_until.filter(|until| start < *until)
        };
        Pace { is_busy: turn != Turn::Idle, backoff_until }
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
            if pace.is_backing_off(now) {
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
    fn ordinary_pods_neither_wait_for_a_backoff_nor_end_it() {
        let start = Instant::now();
        let now = start + 5 * STEP;
        let backing_off = Pace::default().after(Turn::Costly, start, now);
        assert_eq!(backing_off.timeout(now), Duration::ZERO);
        let busy = backing_off.after(Turn::Ordinary, now, now);
        assert_eq!((busy.timeout(now), busy.is_backing_off(now)), (Duration::ZERO, true));
        assert_eq!(busy.after(Turn::Idle, now, now).timeout(now), 10 * STEP);
    }

    #[test]
    fn a_long_search_goes_on_as_soon_as_the_backoff_is_over() {
        let start = Instant::now();
        let over = start + 3 * STEP;
        let backing_off =
            Pace::default().after(Turn::Costly, start, start + STEP).after(Turn::Idle, start + STEP, over);
        assert_eq!(backing_off.timeout(over), Duration::ZERO);
        assert_eq!(backing_off.after(Turn::Idle, over, over).timeout(over), TICK);
    }
}
