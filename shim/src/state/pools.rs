//! Asks the driver what the process's memory pools have, and has them free what they do not use.

use super::State;
use crate::holdings::{Handle, Key, NO_CONTEXT, ShareIndex, measured};
use crate::queries::{outside_capture, query};

/// Attributes of a pool: the bytes that it has reserved, and those of them that are in use.
pub const RESERVED: u32 = 5;
pub const USED: u32 = 7;

declare! { CUDA:
    fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: *mut u64);
    fn cuMemPoolTrimTo(pool: Handle, keep: u64);
}

pub fn attribute(pool: Handle, name: u32) -> Option<u64> {
    // SAFETY: a pool leaves the holdings before it is destroyed, and both attributes are 64-bit numbers.
    outside_capture(|| query(|value| unsafe { cuMemPoolGetAttribute(pool, name, value) }))
}

/// Enters what the pool has now.
pub fn read(state: &mut State, pool: Handle) {
    let Some(&before) = state.holdings.get(Key::Pool(pool)) else { return };
    let now = attribute(pool, RESERVED).unwrap_or(0);
    if now != before.bytes {
        state.holdings.set(Key::Pool(pool), measured(before.share, now, NO_CONTEXT));
    }
}

pub fn read_all(state: &mut State) {
    let mut last = 0;
    while let Some((pool, _)) = state.holdings.next_pool(last) {
        read(state, pool);
        last = pool;
    }
}

/// Has the share's pools free what they do not use.
pub fn trim(state: &mut State, share: ShareIndex) {
    let mut last = 0;
    while let Some((pool, holding)) = state.holdings.next_pool(last) {
        if holding.share == share {
            // SAFETY: a pool leaves the holdings before it is destroyed. One that cannot be trimmed stays counted.
            outside_capture(|| unsafe { cuMemPoolTrimTo(pool, 0) });
        }
        last = pool;
    }
}
