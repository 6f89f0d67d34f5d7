//! The gate at which a process's calls wait while its claim may not use the GPU.
//!
//! It is a file of one byte beside this library, which only the plugin writes. So it stays as it is while the plugin is
//! down. In return each process has a [`Meter`], which the plugin reads from the process's memory. The process tells
//! the meter's address by a lock on the gate, in the way in which it would tell an amount in an account.
//!
//! A call counts itself as inside and then looks at the gate. The plugin closes the gate and then looks at the count. So
//! one of them always sees the other. A container may outlive many versions of the plugin, so none of this may change.

use core::ffi::{c_int, c_void};
use core::mem::zeroed;
use core::ptr::{from_ref, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicI32, AtomicU8};

use crate::account::Account;
use crate::driver::{OUT_OF_MEMORY, SUCCESS, Status};
use crate::gate_state::{GATE, IS_JOINING, METER, Meter};
use crate::{lock, system};

const OPEN: u8 = b'o';
/// Another pod still has memory on the GPU. New processes wait, and so does a call that runs out of memory.
const CROWDED: u8 = b'w';
const CLOSED: u8 = b'c';

/// The marks of a process: it has called `cuInit`, has used managed memory, has shared memory with another process or
/// device, or has got a function that passes no gate.
pub const STARTED: u32 = 1;
pub const MANAGED: u32 = 2;
pub const SHARED: u32 = 4;
pub const UNGUARDED: u32 = 8;

const LOOK_EVERY_MICROS: u32 = 5_000;

static FILE: AtomicI32 = AtomicI32::new(-1);

/// Stands in for a gate that is missing. The plugin never suspends a process that it has not seen there.
static ALWAYS_OPEN: AtomicU8 = AtomicU8::new(OPEN);

unsafe extern "C" {
    /// `atexit` is a static wrapper around this, and this library links nothing statically.
    fn __cxa_atexit(handler: extern "C" fn(*mut c_void), argument: *mut c_void, library: *mut c_void) -> c_int;
}

/// The file is never closed, since that would drop the lock.
fn map() -> Option<*mut AtomicU8> {
    let path = system::beside_this_library("gate")?;
    // SAFETY: the path is a terminated string, and a new mapping changes no memory that is in use.
    let byte = unsafe {
        let file = libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
        FILE.store(file, Relaxed);
        libc::mmap(null_mut(), 1, libc::PROT_READ, libc::MAP_SHARED, file, 0)
    };
    if byte == libc::MAP_FAILED {
        return None;
    }
    Account::open(&path, 0).hold((from_ref(&METER).addr() / align_of::<Meter>()) as u64);
    Some(byte.cast())
}

#[cold]
fn join() {
    lock::watch_forks();
    if IS_JOINING.swap(true, Acquire) {
        return system::sleep_micros(100);
    }
    let byte = map().unwrap_or_else(|| {
        system::warn(format_args!("the GPU's gate cannot be read, so this process cannot be suspended"));
        from_ref(&ALWAYS_OPEN).cast_mut()
    });
    GATE.store(byte, Release);
}

#[inline]
fn gate() -> &'static AtomicU8 {
    loop {
        // SAFETY: the byte is a static or is never unmapped, and it is only read.
        match unsafe { GATE.load(Acquire).as_ref() } {
            Some(byte) => return byte,
            None => join(),
        }
    }
}

/// Whether the gate's file has been removed from the node, so that nobody can open it any more.
fn is_abandoned() -> bool {
    // SAFETY: zero is a value of the structure, which outlives the call. glibc 2.17 has `fstat` only as a macro.
    unsafe {
        let mut status: libc::stat = zeroed();
        libc::syscall(libc::SYS_fstat, FILE.load(Relaxed), &raw mut status) == 0 && status.st_nlink == 0
    }
}

#[cold]
fn wait_while(state: u8) {
    METER.waiting.fetch_add(1, SeqCst);
    while gate().load(SeqCst) == state {
        system::sleep_micros(LOOK_EVERY_MICROS);
        if is_abandoned() {
            GATE.store(from_ref(&ALWAYS_OPEN).cast_mut(), Release);
        }
    }
    METER.waiting.fetch_sub(1, SeqCst);
}

fn has_started() -> bool {
    METER.marks.load(Relaxed) & STARTED != 0
}

/// The driver tidies up as the process ends, with no call that would wait.
extern "C" fn stay_inside(_argument: *mut c_void) {
    if has_started() {
        pass(0, || {
            METER.inside.fetch_add(1, SeqCst);
            SUCCESS
        });
    }
}

#[cold]
pub fn mark(marks: u32) {
    let is_first_start = marks & !METER.marks.fetch_or(marks, SeqCst) & STARTED != 0;
    // SAFETY: this library is never unloaded.
    if is_first_start && unsafe { __cxa_atexit(stay_inside, null_mut(), null_mut()) } != 0 {
        METER.marks.fetch_or(UNGUARDED, SeqCst);
    }
}

#[inline]
pub fn is_closed() -> bool {
    gate().load(SeqCst) == CLOSED
}

#[inline]
pub fn calls() -> u32 {
    METER.calls.load(SeqCst)
}

/// Whether no call is inside, and none has ended since the count was this.
pub fn is_still_at(count: u32) -> bool {
    METER.inside.load(SeqCst) == 0 && calls() == count
}

/// Makes a call once the gate lets it. After a success the process has these marks.
#[inline]
pub fn pass(marks: u32, call: impl Fn() -> Status) -> Status {
    loop {
        let gate = gate();
        METER.inside.fetch_add(1, SeqCst);
        let state = gate.load(SeqCst);
        let status = (state == OPEN || (state == CROWDED && has_started())).then(&call);
        if marks != 0 && status == Some(SUCCESS) {
            mark(marks);
        }
        METER.inside.fetch_sub(1, Release);
        match status {
            Some(status) if status != OUT_OF_MEMORY || state == OPEN => return status,
            _ => wait_while(state),
        }
    }
}
