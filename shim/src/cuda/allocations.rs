//! Memory that belongs to a context: plain, pitched and managed allocations, and arrays.

use super::{contexts, give_back, take};
use crate::driver::{OUT_OF_MEMORY, SUCCESS, Status};
use crate::holdings::{Handle, Holding, Key, Residence, measured};
use crate::lock::with_state;
use crate::sizes::{self, Array, BLOCK, SMALL};
use crate::state::State;

/// A `CUDA_ARRAY_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct FlatArray {
    width: u64,
    height: u64,
    format: u32,
    channels: u32,
}

/// Enters a small allocation that has been made. Returns whether it fits.
fn enter_small(state: &mut State, address: u64, residence: Residence) -> bool {
    let key = Key::Block(address / BLOCK);
    if state.holdings.retain(key) {
        return true;
    }
    let Some((share, context)) = contexts::current(state) else { return true };
    state.holdings.set(key, Holding { share, bytes: BLOCK, context, residence });
    state.has_room(share, 0)
}

/// A small allocation costs nothing unless it opens a block, which shows only in its address. So it is made first.
///
/// # Safety
/// After a success, `made` must point to the address.
unsafe fn allocate(made: *mut u64, bytes: u64, residence: Residence, call: impl FnOnce() -> Status) -> Status {
    // SAFETY: it is only called after a success.
    let address = || unsafe { *made };
    if bytes > SMALL {
        let Some((share, context)) = with_state(contexts::current) else { return call() };
        let bytes = sizes::in_blocks(bytes);
        return take(share, bytes, call, || (Key::Address(address()), Holding { share, bytes, context, residence }));
    }
    let status = call();
    if status != SUCCESS || with_state(|state| enter_small(state, address(), residence)) {
        return status;
    }
    // SAFETY: the program does not get the address. If it cannot be freed it stays counted.
    unsafe { cuMemFree_v2(address()) };
    OUT_OF_MEMORY
}

pub fn free(address: u64, call: impl FnOnce() -> Status) -> Status {
    give_back(&[Key::Address(address), Key::Block(address / BLOCK)], call)
}

/// # Safety
/// After a success, `made` must point to the array's handle.
unsafe fn create_array(made: *mut Handle, shape: Option<Array>, levels: u32, call: impl FnOnce() -> Status) -> Status {
    let Some((shape, (share, context))) = shape.zip(with_state(contexts::current)) else { return call() };
    let bytes = sizes::array(shape, levels);
    // SAFETY: it is only read after a success.
    take(share, bytes, call, || (Key::Array(unsafe { *made }), measured(share, bytes, context)))
}

overrides! { CUDA:
    fn cuMemAlloc_v2(made: *mut u64, bytes: u64) = |call| allocate(made, bytes, Residence::Measured, call);

    fn cuMemAllocPitch_v2(made: *mut u64, pitch: *mut u64, row_bytes: u64, rows: u64, element_bytes: u32) = |call| {
        allocate(made, sizes::pitched(row_bytes, rows), Residence::Measured, call)
    };

    // All of it counts, since all of it can move to the GPU with no further call.
    fn cuMemAllocManaged(made: *mut u64, bytes: u64, flags: u32) = |call| {
        allocate(made, bytes, Residence::Unmeasured, call)
    };

    fn cuMemFree_v2(address: u64) = |call| free(address, call);

    fn cuArrayCreate_v2(made: *mut Handle, shape: *const FlatArray) = |call| {
        let deepened = |&FlatArray { width, height, format, channels }| {
            Array { width, height, format, channels, ..Array::default() }
        };
        create_array(made, shape.as_ref().map(deepened), 1, call)
    };

    fn cuArray3DCreate_v2(made: *mut Handle, shape: *const Array) = |call| {
        create_array(made, shape.as_ref().copied(), 1, call)
    };

    fn cuMipmappedArrayCreate(made: *mut Handle, shape: *const Array, levels: u32) = |call| {
        create_array(made, shape.as_ref().copied(), levels, call)
    };

    fn cuArrayDestroy(array: Handle) = |call| give_back(&[Key::Array(array)], call);
    fn cuMipmappedArrayDestroy(array: Handle) = |call| give_back(&[Key::Array(array)], call);
}
