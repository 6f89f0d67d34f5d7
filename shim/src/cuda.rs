//! The functions of CUDA's driver API that report, take or free GPU memory.
//!
//! A call that takes memory reserves it in the share first, and fails with CUDA's own error if it does not fit. A call
//! that frees memory keeps it reserved until it has returned. Calls about a GPU that has no share pass through.

mod allocations;
mod contexts;
mod graphs;
mod pools;
mod virtual_memory;

use core::ffi::c_void;

use crate::driver::{Device, OUT_OF_MEMORY, SUCCESS, Status};
use crate::holdings::{Holding, Key, ShareIndex};
use crate::lock::with_state;
use crate::queries::query;
use crate::state::State;

/// A `CUmemLocation`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Location {
    kind: u32,
    id: i32,
}

/// How a `CUmemAllocationProp` and a `CUmemPoolProps` start.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
}

impl Properties {
    /// `None` for memory of the host.
    fn device(&self) -> Option<Device> {
        (self.location.kind == 1).then_some(self.location.id)
    }
}

declare! { CUDA:
    fn cuDeviceGetUuid(uuid: *mut [u8; 16], device: Device);
}

fn share_on(state: &mut State, device: Device) -> Option<ShareIndex> {
    if let Some(known) = state.devices.get(&device) {
        return *known;
    }
    // SAFETY: the driver checks the device.
    let uuid = query(|uuid| unsafe { cuDeviceGetUuid(uuid, device) })?;
    let share = state.share_with_uuid(u128::from_be_bytes(uuid));
    state.devices.insert(device, share);
    share
}

/// Makes a call that takes `bytes`, if they fit. After a success, `made` says what to enter.
fn take(share: ShareIndex, bytes: u64, call: impl FnOnce() -> Status, made: impl FnOnce() -> (Key, Holding)) -> Status {
    if !with_state(|state| state.reserve(share, bytes)) {
        return OUT_OF_MEMORY;
    }
    let status = call();
    let result = (status == SUCCESS).then(made);
    with_state(|state| state.settle(share, bytes, result));
    status
}

/// Makes a call that drops a reference to the first of `keys` that is held.
///
/// The holding goes before the call does its work, because another thread may get the same address at once.
fn give_back(keys: &[Key], call: impl FnOnce() -> Status) -> Status {
    let found = with_state(|state| {
        let key = *keys.iter().find(|key| state.holdings.get(**key).is_some())?;
        let last = state.holdings.release(key);
        if let Some(holding) = last {
            state.holdings.reserve(holding.share, holding.bytes);
        }
        Some((key, last))
    });
    let status = call();
    match found {
        Some((key, Some(holding))) => {
            let kept = (status != SUCCESS).then_some((key, holding));
            with_state(|state| state.settle(holding.share, holding.bytes, kept));
        }
        Some((key, None)) if status != SUCCESS => drop(with_state(|state| state.holdings.retain(key))),
        _ => {}
    }
    status
}

/// The function that overrides the driver's function at this address, if one does.
pub fn override_of(address: *mut c_void) -> Option<*mut c_void> {
    let for_shares = [
        replacement,
        allocations::replacement,
        contexts::replacement,
        graphs::replacement,
        pools::replacement,
        virtual_memory::replacement,
    ];
    for_shares.into_iter().find_map(|replacement| replacement(address))
}

overrides! { CUDA:
    fn cuDeviceTotalMem_v2(total: *mut u64, device: Device) = |call| {
        let status = call();
        let size = |state: &mut State| share_on(state, device).map(|share| state.shares[share].size());
        if status == SUCCESS && let Some(size) = with_state(size) {
            *total = size;
        }
        status
    };

    fn cuMemGetInfo_v2(free: *mut u64, total: *mut u64) = |call| {
        let status = call();
        let figures = |state: &mut State| {
            let (share, _) = contexts::current(state)?;
            state.measure(share);
            state.publish(share);
            Some(state.total_and_free(share))
        };
        if status == SUCCESS && let Some((size, free_in_share)) = with_state(figures) {
            if let Some(total) = total.as_mut() {
                *total = size;
            }
            // The GPU has less only while a neighbour overruns, or under a lower limit of MPS.
            if let Some(free) = free.as_mut() {
                *free = free_in_share.min(*free);
            }
        }
        status
    };
}
