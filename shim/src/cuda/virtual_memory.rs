//! Memory from `cuMemCreate`. It lives until its handle has been released and all of its mappings are gone.

use alloc::vec::Vec;
use core::ffi::c_void;

use super::{Properties, give_back, share_on, take};
use crate::driver::{SUCCESS, Status};
use crate::holdings::{Handle, Key, NO_CONTEXT, measured};
use crate::lock::with_state;

fn unmap(address: u64, bytes: u64, call: impl FnOnce() -> Status) -> Status {
    // The program's other threads cannot map the range again before this call has returned to it.
    let status = call();
    if status == SUCCESS {
        with_state(|state| {
            let range = address..address.saturating_add(bytes);
            for (_, memory) in Vec::from_iter(state.mappings.extract_if(range, |_, _| true)) {
                if let Some(freed) = state.holdings.release(Key::Physical(memory)) {
                    state.publish(freed.share);
                }
            }
        });
    }
    status
}

overrides! { CUDA:
    fn cuMemCreate(made: *mut Handle, bytes: u64, properties: *const Properties, flags: u64) = |call| {
        let device = properties.as_ref().and_then(Properties::device);
        match device.and_then(|device| with_state(|state| share_on(state, device))) {
            Some(share) => take(share, bytes, call, || (Key::Physical(*made), measured(share, bytes, NO_CONTEXT))),
            None => call(),
        }
    };

    fn cuMemRelease(memory: Handle) = |call| give_back(&[Key::Physical(memory)], call);

    fn cuMemRetainAllocationHandle(found: *mut Handle, address: *mut c_void) = |call| {
        let status = call();
        if status == SUCCESS {
            with_state(|state| state.holdings.retain(Key::Physical(*found)));
        }
        status
    };

    fn cuMemMap(address: u64, bytes: u64, offset: u64, memory: Handle, flags: u64) = |call| {
        let status = call();
        if status == SUCCESS {
            with_state(|state| {
                if state.holdings.retain(Key::Physical(memory)) {
                    state.mappings.insert(address, memory);
                }
            });
        }
        status
    };

    fn cuMemUnmap(address: u64, bytes: u64) = |call| unmap(address, bytes, call);
}
