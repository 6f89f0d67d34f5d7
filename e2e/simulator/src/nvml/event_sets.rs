//! The calling process's event sets, each with the GPUs that are registered with it.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(super) struct Subscription {
    pub gpu: usize,
    pub kinds: u64,
    /// The first sequence number that has not been delivered.
    pub next: u64,
}

/// The sets by handle.
pub(super) fn sets() -> MutexGuard<'static, BTreeMap<usize, Vec<Subscription>>> {
    static SETS: Mutex<BTreeMap<usize, Vec<Subscription>>> = Mutex::new(BTreeMap::new());
    SETS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether one of this process's sets holds the GPU open.
pub(super) fn is_watched(gpu: usize) -> bool {
    sets().values().flatten().any(|subscription| subscription.gpu == gpu)
}

pub(super) fn free_all() {
    sets().clear();
}
