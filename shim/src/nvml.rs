//! NVML's memory figures for a GPU that has a share, and what NVML says that this process holds.

use alloc::collections::BTreeMap;
use alloc::vec;
use core::ffi::{CStr, c_char};

use crate::driver::{SUCCESS, Status};
use crate::lock::with_state;
use crate::share::parse_uuid;
use crate::system;

/// An `nvmlDevice_t`.
type Device = usize;

const INSUFFICIENT_SIZE: Status = 7;
const USUAL_PROCESSES: u32 = 64;
/// What stands for a process's memory where the driver does not tell it.
const NOT_AVAILABLE: u64 = u64::MAX;

#[repr(C)]
pub struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
pub struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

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
    fn nvmlDeviceGetUUID(device: Device, text: *mut c_char, capacity: u32);
    fn nvmlDeviceGetHandleByUUID(text: *const c_char, device: *mut Device);
    fn nvmlDeviceGetComputeRunningProcesses_v3(device: Device, count: *mut u32, processes: *mut Process);
}

/// Passes the total and the free bytes of the device's share to `show`, if the call succeeded and there is one.
fn show_share(status: Status, device: Device, show: impl FnOnce(u64, u64)) -> Status {
    let mut text = [0u8; 96];
    if status == SUCCESS
        // SAFETY: the driver has just accepted the handle, and the buffer is as large as stated.
        && unsafe { nvmlDeviceGetUUID(device, text.as_mut_ptr().cast(), text.len() as u32) } == SUCCESS
        && let Some(uuid) = CStr::from_bytes_until_nul(&text).ok().and_then(|text| parse_uuid(text.to_str().ok()?))
        && let Some((total, free)) = with_state(|state| Some(state.total_and_free(state.share_with_uuid(uuid)?)))
    {
        show(total, free);
    }
    status
}

overrides! { NVML:
    fn nvmlDeviceGetMemoryInfo(device: Device, memory: *mut Memory) = |call| {
        show_share(call(), device, |total, free| *memory = Memory { total, free, used: total - free })
    };

    fn nvmlDeviceGetMemoryInfo_v2(device: Device, memory: *mut MemoryV2) = |call| {
        show_share(call(), device, |total, free| {
            *memory = MemoryV2 { version: (*memory).version, total, reserved: 0, free, used: total - free };
        })
    };
}

/// Reads this process's memory from NVML, in a session that it opens when it is first needed.
#[derive(Default)]
pub struct Meter {
    devices: BTreeMap<u128, Device>,
}

fn open(uuid: u128) -> Option<Device> {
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
