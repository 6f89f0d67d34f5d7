//! NVML's memory figures for a GPU that has a share.

use core::ffi::{CStr, c_char};

use crate::driver::{NvmlDevice, SUCCESS, Status};
use crate::lock::with_state;
use crate::share::parse_uuid;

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

declare! { NVML:
    fn nvmlDeviceGetUUID(device: NvmlDevice, text: *mut c_char, capacity: u32);
}

/// Passes the total and the free bytes of the device's share to `show`, if the call succeeded and there is one.
fn show_share(status: Status, device: NvmlDevice, show: impl FnOnce(u64, u64)) -> Status {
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
    fn nvmlDeviceGetMemoryInfo(device: NvmlDevice, memory: *mut Memory) = |call| {
        show_share(call(), device, |total, free| *memory = Memory { total, free, used: total - free })
    };

    fn nvmlDeviceGetMemoryInfo_v2(device: NvmlDevice, memory: *mut MemoryV2) = |call| {
        show_share(call(), device, |total, free| {
            *memory = MemoryV2 { version: (*memory).version, total, reserved: 0, free, used: total - free };
        })
    };
}
