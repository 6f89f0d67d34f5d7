//! Leads each call of CUDA through the [`gate`], in the containers of a pod that lends or borrows a GPU.
//!
//! The driver holds only some of a suspended process's calls. Others, such as `cuCtxSynchronize`, crash it. So here the
//! plugin writes a `libcuda.so.1` in which every function is a stub: it puts the address of its [`Entry`] in `r11`, and
//! jumps to `tessera_relay`. What `cuGetProcAddress` gives has a stub in this library.
//!
//! The driver suspends processes only on x86-64, so there are no stubs for other processors.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

mod gate;
mod polls;

use core::ffi::{CStr, c_void};
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use self::polls::Poll;
use super::in_place_of;
use crate::driver::{CUDA, Status};
use crate::gate_state::count_call;

/// The driver has about 700 functions.
const STUBS: usize = 2048;
const STUB_BYTES: usize = 16;
/// Among an entry's marks: the function does not touch the process's state, so it need not wait.
const HARMLESS: u32 = 1 << 31;
/// The marks of a [`Poll`] are its number, shifted by this.
const POLL_SHIFT: u32 = 16;

/// One function. The plugin writes these too.
#[repr(C)]
struct Entry {
    /// Null until the function is first called.
    target: AtomicPtr<c_void>,
    /// What a successful call says about the process.
    marks: AtomicU32,
    /// How far from this entry the function's name starts.
    name: i32,
}

/// The arguments that the caller has put in registers. No function of the driver takes more than two floats.
#[repr(C)]
struct Registers {
    integers: [u64; 6],
    floats: [f64; 2],
}

/// The arguments that it has put on the stack, and whatever follows them. No function has more than ten there.
#[derive(Clone, Copy)]
#[repr(C)]
struct Stack([u64; 12]);

type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, f64, f64, Stack) -> Status;

static IS_IN_USE: AtomicBool = AtomicBool::new(false);
static ENTRIES: [Entry; STUBS] =
    [const { Entry { target: AtomicPtr::new(null_mut()), marks: AtomicU32::new(0), name: 0 } }; STUBS];

/// Whether the program's calls come through here.
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

fn marks_of(name: &[u8]) -> u32 {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()));
    let sharing = [
        "cuIpc",
        "cuMemExport",
        "cuMemImport",
        "cuMemPoolExport",
        "cuMemPoolImport",
        "cuMemGetHandleForAddressRange",
        "cuMulticastBind",
        "cuImportExternal",
        "cuGraphics",
    ];
    if name == b"cuInit" {
        gate::STARTED
    } else if starts(&["cuMemAllocManaged"]) {
        gate::MANAGED
    } else if starts(&sharing) {
        gate::SHARED
    } else if starts(&["cuDriverGetVersion", "cuGetError", "cuGetProcAddress"]) {
        HARMLESS
    } else {
        Poll::named(name).map_or(0, |poll| (poll as u32) << POLL_SHIFT)
    }
}

/// # Safety
/// The entry must be one that the plugin wrote.
#[cold]
unsafe fn resolve(entry: &Entry) -> Option<*mut c_void> {
    IS_IN_USE.store(true, Relaxed);
    // SAFETY: a terminated name stands there, in the same library.
    let name = unsafe { CStr::from_ptr(core::ptr::from_ref(entry).byte_offset(entry.name as isize).cast()) };
    let target = in_place_of(CUDA.symbol(name)?);
    entry.marks.store(marks_of(name.to_bytes()), Relaxed);
    entry.target.store(target, Release);
    Some(target)
}

/// # Safety
/// The arguments must be those of a call of the entry's function.
unsafe extern "C" fn forward(entry: &Entry, registers: &Registers, stack: &Stack) -> Status {
    let mut target = entry.target.load(Acquire);
    if target.is_null() {
        // SAFETY: this library's own entries have their target from the start.
        let Some(resolved) = (unsafe { resolve(entry) }) else { return CUDA.not_found };
        target = resolved;
    }
    let Registers { integers: [rdi, rsi, rdx, rcx, r8, r9], floats: [xmm0, xmm1] } = *registers;
    // SAFETY: each argument gets the place that it had, and a function leaves alone those that it does not take.
    let call = || unsafe {
        core::mem::transmute::<*mut c_void, Function>(target)(rdi, rsi, rdx, rcx, r8, r9, xmm0, xmm1, *stack)
    };
    let marks = entry.marks.load(Relaxed);
    if marks == HARMLESS {
        return call();
    }
    if let Some(poll) = Poll::numbered(marks >> POLL_SHIFT) {
        // SAFETY: the caller vouches for the arguments.
        return unsafe { polls::ask(poll, target, [rdi, rsi], call) };
    }
    gate::pass(marks, || {
        let status = call();
        count_call();
        status
    })
}

/// Calls [`forward`] for the entry in `r11`.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "C" fn enter() {
    core::arch::naked_asm!(
        ".cfi_startproc",
        "sub rsp, 72",
        ".cfi_adjust_cfa_offset 72",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx",
        "mov [rsp + 32], r8",
        "mov [rsp + 40], r9",
        "movsd [rsp + 48], xmm0",
        "movsd [rsp + 56], xmm1",
        "mov rdi, r11",
        "mov rsi, rsp",
        "lea rdx, [rsp + 80]",
        "call {forward}",
        "add rsp, 72",
        ".cfi_adjust_cfa_offset -72",
        "ret",
        ".cfi_endproc",
        forward = sym forward,
    )
}

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn tessera_relay() {
    core::arch::naked_asm!("jmp {enter}", enter = sym enter)
}

/// One stub for each of [`ENTRIES`].
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "C" fn stubs() {
    core::arch::naked_asm!(
        ".set .Lentry, 0",
        ".rept {count}",
        ".balign {bytes}",
        "leaq {entries}+.Lentry(%rip), %r11",
        "jmp {enter}",
        ".set .Lentry, .Lentry + {entry_bytes}",
        ".endr",
        count = const STUBS,
        bytes = const STUB_BYTES,
        entry_bytes = const size_of::<Entry>(),
        entries = sym ENTRIES,
        enter = sym enter,
        options(att_syntax),
    )
}

#[cfg(not(target_arch = "x86_64"))]
unsafe extern "C" fn stubs() {}

/// A function that does what `target` does, once it has passed the gate. `name` may lack the suffix of its version.
pub fn stub_for(name: &CStr, target: *mut c_void) -> *mut c_void {
    let takes_it = |entry: &Entry| match entry.target.load(Acquire) {
        other if !other.is_null() => other == target,
        _ => entry.target.compare_exchange(null_mut(), target, Release, Acquire).err().is_none_or(|won| won == target),
    };
    let Some(position) = ENTRIES.iter().position(takes_it) else {
        gate::mark(gate::UNGUARDED);
        return target;
    };
    ENTRIES[position].marks.store(marks_of(name.to_bytes()), Relaxed);
    (stubs as *mut c_void).map_addr(|start| start.next_multiple_of(STUB_BYTES) + position * STUB_BYTES)
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Handle([u8; 64]);

    type Wide = unsafe extern "C" fn(u32, f32, u64, u64, f32, u64, u64, u64, Handle, u64, u32) -> Status;

    #[allow(clippy::too_many_arguments)]
    extern "C" fn check(
        first: u32,
        first_float: f32,
        second: u64,
        third: u64,
        second_float: f32,
        fourth: u64,
        fifth: u64,
        sixth: u64,
        handle: Handle,
        seventh: u64,
        eighth: u32,
    ) -> Status {
        let is_intact = (first, second, third, fourth, fifth, sixth, seventh, eighth) == (1, 2, 3, 4, 5, 6, 7, 8)
            && (first_float, second_float) == (0.5, -2.0);
        if is_intact && handle.0 == [9; 64] { 77 } else { 1 }
    }

    extern "C" fn other() -> Status {
        0
    }

    #[test]
    fn a_stub_hands_on_every_kind_of_argument_and_the_result() {
        let before = stub_for(c"cuOther", other as *mut c_void);
        let stub = stub_for(c"cuCheck", check as *mut c_void);
        assert_ne!(stub, before);
        assert_eq!(stub, stub_for(c"cuCheck", check as *mut c_void));
        // SAFETY: the stub stands for a function of this type.
        let status = unsafe {
            core::mem::transmute::<*mut c_void, Wide>(stub)(1, 0.5, 2, 3, -2.0, 4, 5, 6, Handle([9; 64]), 7, 8)
        };
        assert_eq!(status, 77);
    }

    #[test]
    fn calls_that_rule_out_a_suspension_are_known_by_name() {
        assert_eq!(marks_of(b"cuMemAllocManaged"), gate::MANAGED);
        assert_eq!(marks_of(b"cuIpcOpenMemHandle_v2"), gate::SHARED);
        assert_eq!(marks_of(b"cuMemExportToShareableHandle"), gate::SHARED);
        assert_eq!(marks_of(b"cuGraphLaunch"), 0);
        assert_eq!(marks_of(b"cuGetExportTable"), 0);
    }
}
