//! This process's variables of the gate in `dispatch::relay`. The child of a `fork` resets them, as it does the lock.
//!
//! The plugin reads the [`Meter`] from the process's memory, so its layout must not change.

use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32};

#[repr(C, align(64))]
pub struct Meter {
    /// The threads that are in a call.
    pub inside: AtomicU32,
    /// The threads that wait at the gate.
    pub waiting: AtomicU32,
    /// Changes as each call ends, but for those that only ask how things stand.
    pub calls: AtomicU32,
    pub marks: AtomicU32,
}

pub static METER: Meter =
    Meter { inside: AtomicU32::new(0), waiting: AtomicU32::new(0), calls: AtomicU32::new(0), marks: AtomicU32::new(0) };
/// The gate's byte. Null until the process has shown itself to the plugin.
pub static GATE: AtomicPtr<AtomicU8> = AtomicPtr::new(null_mut());
pub static IS_JOINING: AtomicBool = AtomicBool::new(false);

/// For the child of a `fork`, which has neither its parent's lock nor its use of CUDA.
pub fn start_afresh() {
    for field in [&METER.inside, &METER.waiting, &METER.marks] {
        field.store(0, Relaxed);
    }
    count_call();
    GATE.store(null_mut(), Relaxed);
    IS_JOINING.store(false, Relaxed);
}

/// For a call that has done its work, while it is still inside.
#[inline]
pub fn count_call() {
    METER.calls.fetch_add(1, SeqCst);
}
