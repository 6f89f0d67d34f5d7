//! Contexts. Each costs hundreds of MiB by itself, and takes its allocations with it when it goes.

use alloc::vec::Vec;
use core::ffi::c_void;

use super::share_on;
use crate::driver::{Device, OUT_OF_MEMORY, SUCCESS, Status};
use crate::holdings::{Handle, Key, NO_CONTEXT, ShareIndex, measured};
use crate::lock::with_state;
use crate::queries::query;
use crate::sizes;
use crate::state::{Context, Origin, State};

const MULTIPROCESSORS: u32 = 16;
const THREADS_PER_MULTIPROCESSOR: u32 = 39;

declare! { CUDA:
    fn cuCtxGetCurrent(context: *mut Handle);
    fn cuCtxGetDevice(device: *mut Device);
    fn cuDeviceGetAttribute(value: *mut u32, attribute: u32, device: Device);
    fn cuDevicePrimaryCtxGetState(device: Device, flags: *mut u32, is_active: *mut i32);
}

fn estimate(device: Device) -> u64 {
    // SAFETY: the driver checks the attribute and the device.
    let attribute = |name| query(|value| unsafe { cuDeviceGetAttribute(value, name, device) }).map_or(0, u64::from);
    sizes::context(attribute(MULTIPROCESSORS), attribute(THREADS_PER_MULTIPROCESSOR))
}

fn has_primary(state: &State, device: Device) -> bool {
    state.contexts.values().any(|context| context.device == device && context.origin == Origin::Primary)
}

fn is_primary_active(device: Device) -> bool {
    let mut flags = 0;
    // SAFETY: the driver checks the device, and the pointers are to values that outlive the call.
    query(|is_active| unsafe { cuDevicePrimaryCtxGetState(device, &mut flags, is_active) })
        .is_some_and(|active| active != 0)
}

fn enter(state: &mut State, handle: Handle, device: Device, origin: Origin) -> Context {
    let is_derived = origin == Origin::Primary && has_primary(state, device);
    let context = Context { device, share: share_on(state, device), origin };
    if state.contexts.insert(handle, context).is_none()
        && !is_derived
        && let Some(share) = context.share
    {
        state.holdings.set(Key::Context(handle), measured(share, estimate(device), handle));
        state.measure(share);
    }
    context
}

/// The calling thread's context. One that was made out of this library's sight is entered now.
pub fn of_thread(state: &mut State) -> Option<(Handle, Context)> {
    // SAFETY: it has no precondition.
    let handle = query(|handle| unsafe { cuCtxGetCurrent(handle) }).filter(|handle| *handle != NO_CONTEXT)?;
    if let Some(known) = state.contexts.get(&handle) {
        return Some((handle, *known));
    }
    // SAFETY: it has no precondition.
    let device = query(|device| unsafe { cuCtxGetDevice(device) })?;
    Some((handle, enter(state, handle, device, Origin::Primary)))
}

/// The share on which the calling thread works, and its context.
pub fn current(state: &mut State) -> Option<(ShareIndex, Handle)> {
    let (handle, context) = of_thread(state)?;
    Some((context.share?, handle))
}

fn forget(state: &mut State, handle: Handle) {
    if let Some(Context { share: Some(share), .. }) = state.contexts.remove(&handle) {
        state.holdings.remove_context(handle);
        state.current_pools.clear();
        state.graphs.retain(|_, graph| graph.context != handle);
        state.measure(share);
        state.publish(share);
    }
}

/// What a context costs is known only once it exists. So `reserved` must fit before, and the truth afterwards.
///
/// # Safety
/// After a success, `made` must point to the context.
unsafe fn start(
    made: *mut Handle,
    device: Device,
    origin: Origin,
    reserved: u64,
    call: impl FnOnce() -> Status,
) -> Status {
    let Some(share) = with_state(|state| share_on(state, device)) else { return call() };
    if !with_state(|state| state.reserve(share, reserved)) {
        return OUT_OF_MEMORY;
    }
    let status = call();
    if status != SUCCESS {
        with_state(|state| state.settle(share, reserved, None));
        return status;
    }
    // SAFETY: the caller vouches for it.
    let handle = unsafe { *made };
    let fits = with_state(|state| {
        state.holdings.unreserve(share, reserved);
        enter(state, handle, device, origin);
        state.has_room(share, 0)
    });
    if fits {
        return SUCCESS;
    }
    // SAFETY: the context is live, and the program does not get it. If it cannot be ended it stays counted.
    unsafe {
        match origin {
            Origin::Created => cuCtxDestroy_v2(handle),
            Origin::Primary => cuDevicePrimaryCtxRelease_v2(device),
        }
    };
    OUT_OF_MEMORY
}

/// # Safety
/// After a success, `made` must point to the context.
unsafe fn create(made: *mut Handle, device: Device, call: impl FnOnce() -> Status) -> Status {
    // SAFETY: the caller vouches for it.
    unsafe { start(made, device, Origin::Created, estimate(device) / 2, call) }
}

/// Threads that ask at the same moment all get one context, so only the first reserves for it.
///
/// # Safety
/// After a success, `made` must point to the context.
unsafe fn create_primary(made: *mut Handle, device: Device, call: impl FnOnce() -> Status) -> Status {
    let is_first = with_state(|state| state.starting.insert(device));
    let reserved = if is_first { estimate(device) / 2 } else { 0 };
    // SAFETY: the caller vouches for it.
    let status = unsafe { start(made, device, Origin::Primary, reserved, call) };
    if is_first {
        with_state(|state| state.starting.remove(&device));
    }
    status
}

fn after_destroy(status: Status, handle: Handle) -> Status {
    if status == SUCCESS {
        with_state(|state| forget(state, handle));
    }
    status
}

fn after_release(status: Status, device: Device) -> Status {
    if status == SUCCESS && !is_primary_active(device) {
        with_state(|state| {
            let own = state
                .contexts
                .iter()
                .filter(|(_, context)| context.device == device && context.origin == Origin::Primary);
            for handle in Vec::from_iter(own.map(|(handle, _)| *handle)) {
                forget(state, handle);
            }
        });
    }
    status
}

overrides! { CUDA:
    fn cuDevicePrimaryCtxRetain(made: *mut Handle, device: Device) = |call| {
        if is_primary_active(device) { call() } else { create_primary(made, device, call) }
    };

    fn cuCtxCreate_v2(made: *mut Handle, flags: u32, device: Device) = |call| {
        create(made, device, call)
    };

    fn cuCtxCreate_v3(made: *mut Handle, affinities: *mut c_void, count: i32, flags: u32, device: Device) = |call| {
        create(made, device, call)
    };

    fn cuCtxCreate_v4(made: *mut Handle, parameters: *mut c_void, flags: u32, device: Device) = |call| {
        create(made, device, call)
    };

    fn cuCtxDestroy(context: Handle) = |call| after_destroy(call(), context);
    fn cuCtxDestroy_v2(context: Handle) = |call| after_destroy(call(), context);
    fn cuDevicePrimaryCtxRelease(device: Device) = |call| after_release(call(), device);
    fn cuDevicePrimaryCtxRelease_v2(device: Device) = |call| after_release(call(), device);
    fn cuDevicePrimaryCtxReset(device: Device) = |call| after_release(call(), device);
    fn cuDevicePrimaryCtxReset_v2(device: Device) = |call| after_release(call(), device);
}
