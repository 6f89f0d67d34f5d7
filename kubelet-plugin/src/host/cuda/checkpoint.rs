//! The driver's calls that move another process's state between the GPU and its RAM. They can block for good.

use std::mem::ManuallyDrop;

use anyhow::Context;
use libloading::Library;
use tessera_lending::{Call, State};

use super::check;

pub const OUT_OF_MEMORY: u32 = 2;
/// The process has not started CUDA.
pub const NOT_INITIALIZED: u32 = 3;
/// A lock has waited for kernels that are still running.
pub const NOT_READY: u32 = 600;
pub const NOT_SUPPORTED: u32 = 801;
const LOCK_MILLIS: u32 = 2000;

/// The 64 bytes of a call's options. The first word is a lock's time limit, or where the state is put.
#[repr(C, align(8))]
struct Arguments([u32; 16]);

pub struct Checkpoints(ManuallyDrop<Library>);

impl Checkpoints {
    pub fn open() -> anyhow::Result<Checkpoints> {
        // SAFETY: it is NVIDIA's driver, and the function has this signature.
        unsafe {
            let library = ManuallyDrop::new(Library::new("libcuda.so.1")?);
            check("cuInit", library.get::<unsafe extern "C" fn(u32) -> u32>(b"cuInit")?(0))?;
            Ok(Checkpoints(library))
        }
    }

    /// The state in which the call leaves the process, or the driver's error.
    pub fn call(&self, call: Call, pid: u32) -> anyhow::Result<Result<State, u32>> {
        let name = format!("cuCheckpointProcess{call:?}");
        let mut arguments = Arguments([0; 16]);
        if call == Call::Lock {
            arguments.0[0] = LOCK_MILLIS;
        }
        // SAFETY: all five take a process's ID and a pointer to at most 64 bytes, in which zero means the default.
        let status = unsafe {
            let function = self.0.get::<unsafe extern "C" fn(u32, *mut Arguments) -> u32>(name.as_bytes());
            function.context("the driver lacks the call")?(pid, &raw mut arguments)
        };
        if status != 0 {
            return Ok(Err(status));
        }
        let state = match (call, arguments.0[0]) {
            (Call::GetState, 0) => State::Running,
            (Call::GetState, 1) => State::Locked,
            (Call::GetState, 2) => State::Checkpointed,
            (Call::GetState, 3) => State::Failed,
            _ => call.result(),
        };
        Ok(Ok(state))
    }
}
