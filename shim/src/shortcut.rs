//! Lets a pool hand out and take back what it already has without the lock, which would slow such a call noticeably.
//!
//! These are copies from the [`State`](crate::state::State). They are made under the lock after an allocation from a pool,
//! and hold until somebody takes the lock again. A thread that reads a mix of old and new copies misses the growth of one
//! allocation at most, which the next one then sees.

use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64};

use crate::holdings::Handle;

static IS_OPEN: AtomicBool = AtomicBool::new(false);
static POOL: AtomicU64 = AtomicU64::new(0);
/// The same, if an allocation that names no pool takes from it. Otherwise 0.
static IMPLIED_POOL: AtomicU64 = AtomicU64::new(0);
static POOL_BYTES: AtomicU64 = AtomicU64::new(0);
static FREE_BYTES: AtomicU64 = AtomicU64::new(0);
static LOWEST_PLAIN: AtomicU64 = AtomicU64::new(0);
static END_OF_PLAIN: AtomicU64 = AtomicU64::new(0);

pub struct Copies {
    pub pool: Handle,
    pub is_implied: bool,
    /// What the pool is counted with.
    pub pool_bytes: u64,
    /// What its share has left.
    pub free_bytes: u64,
    /// Covers the addresses of all that is counted and not from a pool.
    pub plain: Range<u64>,
}

pub fn open(copies: Copies) {
    POOL.store(copies.pool, Relaxed);
    IMPLIED_POOL.store(if copies.is_implied { copies.pool } else { 0 }, Relaxed);
    POOL_BYTES.store(copies.pool_bytes, Relaxed);
    FREE_BYTES.store(copies.free_bytes, Relaxed);
    LOWEST_PLAIN.store(copies.plain.start, Relaxed);
    END_OF_PLAIN.store(copies.plain.end, Relaxed);
    IS_OPEN.store(true, Release);
}

pub fn close() {
    IS_OPEN.store(false, Relaxed);
}

/// The pool of an allocation that would fit even if the pool had to grow, and what that pool is counted with.
pub fn pool_for(named: Option<Handle>, bytes: u64) -> Option<(Handle, u64)> {
    if !IS_OPEN.load(Acquire) || bytes > FREE_BYTES.load(Relaxed) {
        return None;
    }
    let pool = named.unwrap_or(IMPLIED_POOL.load(Relaxed));
    if pool == POOL.load(Relaxed) { Some((pool, POOL_BYTES.load(Relaxed))) } else { None }
}

/// Whether it is sure that nothing is counted under this address.
pub fn is_uncounted(address: u64) -> bool {
    IS_OPEN.load(Acquire) && !(LOWEST_PLAIN.load(Relaxed)..END_OF_PLAIN.load(Relaxed)).contains(&address)
}
