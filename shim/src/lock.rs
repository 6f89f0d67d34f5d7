//! The one lock around the process's [`State`].
//!
//! It is never held across a call that allocates, frees or waits for the GPU. The child of a `fork` starts with a fresh
//! lock and no state: another thread may have held the old one, and what the parent holds is not the child's.

use core::cell::UnsafeCell;
use core::ffi::{c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicBool, Ordering};

use crate::gate_state;
use crate::shortcut;
use crate::state::State;

unsafe extern "C" {
    /// `pthread_atfork` is a static wrapper around this, and this library links nothing statically.
    fn __register_atfork(
        prepare: Option<extern "C" fn()>,
        parent: Option<extern "C" fn()>,
        child: Option<extern "C" fn()>,
        library: *mut c_void,
    ) -> c_int;
}

struct Shared {
    once: UnsafeCell<libc::pthread_once_t>,
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    state: UnsafeCell<Option<State>>,
}

// SAFETY: the state is only reached under the mutex, and the other fields are made for threads to share.
unsafe impl Sync for Shared {}

static SHARED: Shared = Shared {
    once: UnsafeCell::new(libc::PTHREAD_ONCE_INIT),
    mutex: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
    state: UnsafeCell::new(None),
};

/// Spares each call a call of `pthread_once`.
static WATCHES_FORKS: AtomicBool = AtomicBool::new(false);

extern "C" fn start_afresh() {
    // SAFETY: the child has one thread. The old state may be half changed, so it is not dropped.
    unsafe {
        SHARED.mutex.get().write(libc::PTHREAD_MUTEX_INITIALIZER);
        SHARED.state.get().write(None);
    }
    gate_state::start_afresh();
}

extern "C" fn register_handler() {
    // SAFETY: the library is linked so that it is never unloaded.
    if unsafe { __register_atfork(None, None, Some(start_afresh), null_mut()) } != 0 {
        crate::system::warn(format_args!("forks cannot be watched, so a child must not use CUDA or NVML"));
    }
}

/// Has the child of each later `fork` start afresh.
#[inline]
pub fn watch_forks() {
    if !WATCHES_FORKS.load(Ordering::Acquire) {
        // SAFETY: the pointer is to a static that is made for threads to share.
        unsafe { libc::pthread_once(SHARED.once.get(), register_handler) };
        WATCHES_FORKS.store(true, Ordering::Release);
    }
}

/// `work` must not call this again.
pub fn with_state<T>(work: impl FnOnce(&mut State) -> T) -> T {
    watch_forks();
    // SAFETY: the mutex makes this the only reference to the state.
    unsafe {
        libc::pthread_mutex_lock(SHARED.mutex.get());
        shortcut::close();
        let result = work((*SHARED.state.get()).get_or_insert_with(State::read));
        libc::pthread_mutex_unlock(SHARED.mutex.get());
        result
    }
}
