//! What the processes that no gate holds back may take next. They could take the room of a restore that is under way.

use std::time::Duration;

/// Less is no growth, so that a slow leak does not keep an owner away.
const LEAST_BYTES: u64 = 64 << 20;
const SETTLING_TIME: Duration = Duration::from_secs(3);
/// For so long, a program that has freed memory is expected to take it again.
const PEAK_LASTS: Duration = Duration::from_secs(60);

/// Times are from any fixed moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Growth {
    bytes: u64,
    peak_bytes: u64,
    peak_seen_at: Duration,
    settled_at: Duration,
}

impl Growth {
    /// Takes in what such processes hold now. Once they have left, the next ones start from nothing.
    pub fn note(&mut self, bytes: u64, now: Duration) {
        self.bytes = bytes;
        if bytes < LEAST_BYTES {
            *self = Growth::default();
        } else if bytes >= self.peak_bytes + LEAST_BYTES {
            self.peak_bytes = bytes;
            self.peak_seen_at = now;
            self.settled_at = now + SETTLING_TIME;
        } else if bytes + LEAST_BYTES > self.peak_bytes {
            self.peak_seen_at = now;
        } else if now - self.peak_seen_at > PEAK_LASTS {
            self.peak_bytes = bytes;
            self.peak_seen_at = now;
        }
    }

    /// Whether they have just reached a new peak.
    pub fn is_going_on(&self, now: Duration) -> bool {
        now < self.settled_at
    }

    /// The part of the free memory that stays free if they go back to their recent peak.
    pub fn room_in(&self, free_bytes: u64) -> u64 {
        free_bytes.saturating_sub(self.peak_bytes.saturating_sub(self.bytes))
    }
}
