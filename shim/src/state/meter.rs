//! What NVML says that this process holds on a GPU.

use alloc::collections::BTreeMap;
use alloc::vec;
use core::ffi::c_char;

use crate::driver::{NvmlDevice, SUCCESS, Status};
use crate::system;

const INSUFFICIENT_SIZE: Status = 7;
const USUAL_PROCESSES: u32 = 64;
/// What stands for a process's memory where the driver does not tell it.
const NOT_AVAILABLE: u64 = u64::MAX;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Process {
    pid: u32,
    bytes: u64,
    gpu_instance: u32,
    compute_instance: u32,
}

declare! { NVML:
    fn nvmlInit_v2();
    fn nvmlDeviceGetHandleByUUID(text: *const c_char, device: *mut NvmlDevice);
    fn nvmlDeviceGetComputeRunningProcesses_v3(device: NvmlDevice, count: *mut u32, processes: *mut Process);
}

/// Reads this process's memory from NVML, in a session that it opens when it is first needed.
#[derive(Default)]
pub struct Meter {
    devices: BTreeMap<u128, NvmlDevice>,
}

fn open(uuid: u128) -> Option<NvmlDevice> {
    let hex = alloc::format!("{uuid:032x}");
    let text = alloc::format!("GPU-{}\0", [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"));
    let mut device = 0;
    // SAFETY: the text is terminated, and the pointer is to a value that outlives the call.
    let is_open =
        unsafe { nvmlInit_v2() == SUCCESS && nvmlDeviceGetHandleByUUID(text.as_ptr().cast(), &mut device) == SUCCESS };
    is_open.then_some(device)
}

impl Meter {
    /// `None` if the process has no context, or if the driver does not know it by its PID in the container.
    pub fn own_memory(&mut self, uuid: u128) -> Option<u64> {
        // A handle that fails is not kept: the program may have shut NVML down once too often.
        let device = self.devices.remove(&uuid).or_else(|| open(uuid))?;
        let mut count = USUAL_PROCESSES;
        let mut processes;
        loop {
            processes = vec![Process::default(); count as usize];
            // SAFETY: the array has room for `count` entries.
            match unsafe { nvmlDeviceGetComputeRunningProcesses_v3(device, &mut count, processes.as_mut_ptr()) } {
                SUCCESS => break,
                INSUFFICIENT_SIZE if count as usize > processes.len() => {}
                _ => return None,
            }
        }
        self.devices.insert(uuid, device);
        let pid = system::pid();
        let own = processes.iter().take(count as usize).find(|process| process.pid == pid)?;
        (own.bytes != NOT_AVAILABLE).then_some(own.bytes)
    }
}
