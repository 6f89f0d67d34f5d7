//! Whether processes that no gate holds back are still taking memory. They could take the room of a restore under way.

use std::time::Duration;

/// Less is no growth, so that a slow leak does not keep an owner away.
const LEAST_BYTES: u64 = 64 << 20;
const SETTLING_TIME: Duration = Duration::from_secs(3);

/// Only a new peak counts, so memory that comes and goes keeps no owner away either. Times are from any fixed moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Growth {
    peak_bytes: u64,
    settled_at: Duration,
}

impl Growth {
    /// Takes in what such processes hold now. Once they have left, the next ones start from nothing.
    pub fn note(&mut self, bytes: u64, now: Duration) {
        if bytes < LEAST_BYTES {
            *self = Growth::default();
        } else if bytes >= self.peak_bytes + LEAST_BYTES {
            *self = Growth { peak_bytes: bytes, settled_at: now + SETTLING_TIME };
        }
    }

    pub fn is_going_on(&self, now: Duration) -> bool {
        now < self.settled_at
    }
}
