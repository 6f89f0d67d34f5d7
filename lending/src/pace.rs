//! How long the driver takes to move a process's memory.

use std::time::Duration;

use crate::Call;

const GIB: f64 = (1u64 << 30) as f64;
/// What a call takes for a process that has only a context.
const FIXED: f64 = 0.3;

/// In seconds for each GiB.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    pub checkpoint: f64,
    pub restore: f64,
}

impl Default for Pace {
    /// An H100's.
    fn default() -> Pace {
        Pace { checkpoint: 0.72, restore: 0.25 }
    }
}

impl Pace {
    pub fn time_for(self, call: Call, bytes: u64) -> Duration {
        let rate = match call {
            Call::Checkpoint => self.checkpoint,
            Call::Restore => self.restore,
            Call::GetState | Call::Lock | Call::Unlock => return Duration::ZERO,
        };
        Duration::from_secs_f64(FIXED + rate * bytes as f64 / GIB)
    }

    /// Takes in the time of a call. It believes a slower pace at once, and a faster one by halves.
    pub fn learn(&mut self, call: Call, bytes: u64, took: Duration) {
        let rate = match call {
            Call::Checkpoint => &mut self.checkpoint,
            Call::Restore => &mut self.restore,
            Call::GetState | Call::Lock | Call::Unlock => return,
        };
        // The time of a small move says little about the pace.
        if bytes as f64 >= 4.0 * GIB {
            let seen = (took.as_secs_f64() - FIXED).max(0.0) / (bytes as f64 / GIB);
            *rate = seen.max((*rate + seen) / 2.0);
        }
    }
}
