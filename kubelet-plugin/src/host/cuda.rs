//! The CUDA adapter: makes a context as a user's program would, for `kubectl gpu doctor --smoke`, and the calls that
//! suspend other processes.
#![allow(unsafe_code)]

pub mod checkpoint;

use std::ffi::c_void;
use std::ptr::null_mut;

use anyhow::{Context, bail};
use libloading::Library;

fn check(call: &str, status: u32) -> anyhow::Result<()> {
    let fix = match status {
        0 => return Ok(()),
        2 | 46 => "stop what else uses the GPU, and see its compute mode in nvidia-smi",
        100 => "turn CDI on in the container runtime, and restart it",
        802 => "start nvidia-fabricmanager on the node, in the driver's version",
        803 => "reload the kernel module, whose version is not that of the driver's libraries",
        _ => "run a CUDA program on the node, and see its kernel log",
    };
    bail!("{call} gave error {status}; {fix}")
}

/// The error ends with the fix, after a semicolon.
pub fn make_context() -> anyhow::Result<()> {
    // SAFETY: it is NVIDIA's driver, the two functions have these signatures, and the pointer outlives the call.
    unsafe {
        let library = match Library::new("libcuda.so.1") {
            Ok(library) => std::mem::ManuallyDrop::new(library),
            Err(error) => bail!("{error}; turn CDI on in the container runtime, and restart it"),
        };
        let incomplete = "libcuda.so.1 lacks a function; reinstall the driver";
        let init = library.get::<unsafe extern "C" fn(u32) -> u32>(b"cuInit").ok().context(incomplete)?;
        let retain = library.get::<unsafe extern "C" fn(*mut *mut c_void, i32) -> u32>(b"cuDevicePrimaryCtxRetain");
        check("cuInit", init(0))?;
        check("cuDevicePrimaryCtxRetain", retain.ok().context(incomplete)?(&mut null_mut(), 0))
    }
}
