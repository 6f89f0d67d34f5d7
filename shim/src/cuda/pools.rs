//! Memory pools, from which `cudaMallocAsync` takes.
//!
//! A pool counts with all that it has reserved, in use or not. It grows in an allocation, and shrinks when it is trimmed
//! or when the program waits for the GPU. So the calls that wait pass through here too.

use core::sync::atomic::{AtomicBool, Ordering};

use super::{Location, Properties, allocations, contexts, share_on};
use crate::driver::{Device, OUT_OF_MEMORY, SUCCESS, Status};
use crate::holdings::{Handle, Key, NO_CONTEXT, ShareIndex, measured};
use crate::lock::with_state;
use crate::queries::{outside_capture, query};
use crate::shortcut::{self, Copies};
use crate::state::State;
use crate::state::pools::{RESERVED, USED, attribute, read};

/// A request up to this size is passed on with no look at the accounts, and taken back if it turns out not to fit.
const SMALL_REQUEST: u64 = 64 << 20;

/// Whether the process has used a pool, or a graph that allocates. Until then a wait has nothing to look at.
pub static IN_USE: AtomicBool = AtomicBool::new(false);

declare! { CUDA:
    fn cuDeviceGetMemPool(pool: *mut Handle, device: Device);
    fn cuStreamGetCtx(stream: Handle, context: *mut Handle);
    fn cuStreamIsCapturing(stream: Handle, capture: *mut u32);
    fn cuStreamIsCapturing_ptsz(stream: Handle, capture: *mut u32);
}

/// Which of the two default streams a null stream stands for.
#[derive(Clone, Copy)]
enum DefaultStream {
    Legacy,
    PerThread,
}

#[derive(Clone, Copy)]
struct Request {
    made: *mut u64,
    bytes: u64,
    /// `None` for the current pool of the stream's device.
    pool: Option<Handle>,
    stream: Handle,
    default_stream: DefaultStream,
}

/// A request that has been let through to the driver.
#[derive(Clone, Copy)]
struct Admission {
    pool: Handle,
    /// What the pool was counted with.
    counted_before: u64,
    /// What has been set aside for it in the share.
    reserved: u64,
}

fn enter(state: &mut State, pool: Handle, share: ShareIndex) {
    IN_USE.store(true, Ordering::Relaxed);
    state.holdings.set(Key::Pool(pool), measured(share, 0, NO_CONTEXT));
}

fn device_of(state: &mut State, stream: Handle) -> Option<Device> {
    if state.devices.len() == 1 {
        return state.devices.keys().next().copied();
    }
    // SAFETY: the program is about to hand the same stream to the driver.
    let of_stream = query(|context| unsafe { cuStreamGetCtx(stream, context) });
    match of_stream.and_then(|handle| state.contexts.get(&handle)) {
        Some(known) => Some(known.device),
        None => Some(contexts::of_thread(state)?.1.device),
    }
}

/// The pool that the device's streams take from, if the device has a share.
fn current_pool(state: &mut State, device: Device) -> Option<Handle> {
    if let Some(known) = state.current_pools.get(&device) {
        return Some(*known);
    }
    let share = share_on(state, device)?;
    // SAFETY: the driver checks the device.
    let pool = outside_capture(|| query(|pool| unsafe { cuDeviceGetMemPool(pool, device) }))?;
    if state.holdings.get(Key::Pool(pool)).is_none() {
        enter(state, pool, share);
    }
    state.current_pools.insert(device, pool);
    Some(pool)
}

/// Follows a call after which a device's streams may take from another pool.
fn forget_current_pools(status: Status) -> Status {
    with_state(|state| state.current_pools.clear());
    status
}

/// The pool that the request takes from and its share, if it is on one.
fn source(state: &mut State, request: Request) -> Option<(Handle, ShareIndex)> {
    let held = |state: &State, pool| Some((pool, state.holdings.get(Key::Pool(pool))?.share));
    if let Some(known) = request.pool.and_then(|pool| held(state, pool)) {
        return Some(known);
    }
    let device = device_of(state, request.stream)?;
    let current = current_pool(state, device)?;
    // Any other pool of a share was entered when it was made or asked for.
    held(state, request.pool.unwrap_or(current))
}

fn counted(state: &State, pool: Handle) -> u64 {
    state.holdings.get(Key::Pool(pool)).map_or(0, |holding| holding.bytes)
}

fn unused(pool: Handle, reserved: u64) -> u64 {
    reserved.saturating_sub(attribute(pool, USED).unwrap_or(0))
}

/// How much to reserve before the request is passed on. `None` if it cannot fit.
fn admit(state: &mut State, pool: Handle, share: ShareIndex, bytes: u64) -> Option<u64> {
    // Most requests are met from what the pool has, and must not cost a look at the accounts.
    if bytes <= SMALL_REQUEST.min(state.last_free(share)) {
        return Some(0);
    }
    let growth = |state: &mut State| {
        read(state, pool);
        // What a refused allocation frees must leave the pool, and not go to the next thread.
        if state.refusals > 0 { bytes } else { bytes.saturating_sub(unused(pool, counted(state, pool))) }
    };
    let least = growth(state);
    if least > 0 && !state.has_room(share, least) {
        state.publish(share);
        return None;
    }
    // Looking for room may have trimmed this pool.
    let least = growth(state);
    (least == 0 || state.reserve(share, least)).then_some(least)
}

/// # Safety
/// The request's allocation must have succeeded, and the program must not get it.
unsafe fn take_back(request: Request, pool: Handle, keep: u64) {
    // SAFETY: the caller vouches for it. What cannot be freed stays counted.
    unsafe {
        match request.default_stream {
            DefaultStream::Legacy => {
                real::cuMemFreeAsync(*request.made, request.stream);
                real::cuStreamSynchronize(request.stream);
            }
            DefaultStream::PerThread => {
                real::cuMemFreeAsync_ptsz(*request.made, request.stream);
                real::cuStreamSynchronize_ptsz(request.stream);
            }
        }
        cuMemPoolTrimTo(pool, keep);
    }
}

/// An allocation in a graph that is being captured takes nothing yet.
fn is_captured(request: Request) -> bool {
    let ask = match request.default_stream {
        DefaultStream::Legacy => cuStreamIsCapturing,
        DefaultStream::PerThread => cuStreamIsCapturing_ptsz,
    };
    // SAFETY: the program is about to hand the same stream to the driver.
    query(|capture| unsafe { ask(request.stream, capture) }).is_some_and(|capture| capture != 0)
}

/// Enters what the pool has after an allocation. Returns whether it has grown out of its share, which starts a refusal.
fn enter_growth(state: &mut State, Admission { pool, counted_before, reserved }: Admission) -> bool {
    let Some(share) = state.holdings.get(Key::Pool(pool)).map(|holding| holding.share) else { return false };
    state.holdings.unreserve(share, reserved);
    read(state, pool);
    // Another thread may have entered the growth already, whether or not it fits.
    if counted(state, pool) > counted_before && (!state.has_room(share, 0) || state.is_overdrawn(share)) {
        state.refusals += 1;
        return true;
    }
    state.publish(share);
    shortcut::open(Copies {
        pool,
        is_implied: state.devices.len() == 1 && state.current_pools.values().eq([&pool]),
        pool_bytes: counted(state, pool),
        free_bytes: state.last_free(share),
        plain: state.holdings.addresses(),
    });
    false
}

/// # Safety
/// `request` must have the arguments of `call`.
unsafe fn allocate(request: Request, call: impl FnOnce() -> Status) -> Status {
    if let Some((pool, counted_before)) = shortcut::pool_for(request.pool, request.bytes)
        && (request.bytes <= SMALL_REQUEST || request.bytes <= unused(pool, counted_before))
    {
        let status = call();
        if attribute(pool, RESERVED) == Some(counted_before) {
            return status;
        }
        // SAFETY: the call has been made.
        return unsafe { finish(request, Admission { pool, counted_before, reserved: 0 }, status) };
    }
    let admitted = with_state(|state| {
        let (pool, share) = source(state, request)?;
        let reserved = admit(state, pool, share, request.bytes);
        Some(reserved.map(|reserved| Admission { pool, counted_before: counted(state, pool), reserved }))
    });
    match admitted {
        // SAFETY: the call has been made.
        Some(Some(admission)) => unsafe { finish(request, admission, call()) },
        Some(None) if !is_captured(request) => OUT_OF_MEMORY,
        _ => call(),
    }
}

/// # Safety
/// `status` must be the driver's answer to `request`.
unsafe fn finish(request: Request, admission: Admission, status: Status) -> Status {
    if !with_state(|state| enter_growth(state, admission)) {
        return status;
    }
    let status = if status == SUCCESS && !is_captured(request) {
        // SAFETY: it has succeeded.
        unsafe { take_back(request, admission.pool, admission.counted_before) };
        OUT_OF_MEMORY
    } else {
        recount(status)
    };
    with_state(|state| state.refusals -= 1);
    status
}

/// `cuMemFreeAsync` also frees what `cuMemAlloc` gave.
fn free(address: u64, call: impl FnOnce() -> Status) -> Status {
    if shortcut::is_uncounted(address) { call() } else { allocations::free(address, call) }
}

/// Follows a call after which pools and graphs may have less.
pub fn recount(status: Status) -> Status {
    if IN_USE.load(Ordering::Relaxed) {
        with_state(|state| {
            state.read_pools_and_graphs();
            (0..state.shares.len()).for_each(|share| state.publish(share));
        });
    }
    status
}

/// # Safety
/// After a success, `pool` must point to the pool.
unsafe fn after_creation(status: Status, pool: *mut Handle, device: Option<Device>) -> Status {
    if status == SUCCESS
        && let Some(device) = device
    {
        // SAFETY: the caller vouches for it.
        let pool = unsafe { *pool };
        with_state(|state| {
            if state.holdings.get(Key::Pool(pool)).is_none()
                && let Some(share) = share_on(state, device)
            {
                enter(state, pool, share);
            }
        });
    }
    status
}

overrides! { CUDA:
    fn cuMemAllocAsync(made: *mut u64, bytes: u64, stream: Handle) = |call| {
        allocate(Request { made, bytes, pool: None, stream, default_stream: DefaultStream::Legacy }, call)
    };

    fn cuMemAllocAsync_ptsz(made: *mut u64, bytes: u64, stream: Handle) = |call| {
        allocate(Request { made, bytes, pool: None, stream, default_stream: DefaultStream::PerThread }, call)
    };

    fn cuMemAllocFromPoolAsync(made: *mut u64, bytes: u64, pool: Handle, stream: Handle) = |call| {
        allocate(Request { made, bytes, pool: Some(pool), stream, default_stream: DefaultStream::Legacy }, call)
    };

    fn cuMemAllocFromPoolAsync_ptsz(made: *mut u64, bytes: u64, pool: Handle, stream: Handle) = |call| {
        allocate(Request { made, bytes, pool: Some(pool), stream, default_stream: DefaultStream::PerThread }, call)
    };

    fn cuMemFreeAsync(address: u64, stream: Handle) = |call| free(address, call);
    fn cuMemFreeAsync_ptsz(address: u64, stream: Handle) = |call| free(address, call);

    fn cuMemPoolCreate(made: *mut Handle, properties: *const Properties) = |call| {
        after_creation(call(), made, properties.as_ref().and_then(Properties::device))
    };

    fn cuDeviceGetDefaultMemPool(found: *mut Handle, device: Device) = |call| {
        after_creation(call(), found, Some(device))
    };

    fn cuDeviceSetMemPool(device: Device, pool: Handle) = |call| forget_current_pools(call());
    fn cuMemSetMemPool(location: *mut Location, kind: u32, pool: Handle) = |call| forget_current_pools(call());

    fn cuMemPoolDestroy(pool: Handle) = |call| {
        let held = with_state(|state| state.holdings.remove(Key::Pool(pool)));
        let status = forget_current_pools(call());
        if let Some(holding) = held {
            with_state(|state| {
                if status != SUCCESS {
                    state.holdings.set(Key::Pool(pool), holding);
                }
                // Allocations that are still in use outlive their pool.
                state.measure(holding.share);
                state.publish(holding.share);
            });
        }
        status
    };

    fn cuMemPoolTrimTo(pool: Handle, keep: u64) = |call| recount(call());
    fn cuStreamSynchronize(stream: Handle) = |call| recount(call());
    fn cuStreamSynchronize_ptsz(stream: Handle) = |call| recount(call());
    fn cuEventSynchronize(event: Handle) = |call| recount(call());
    fn cuCtxSynchronize() = |call| recount(call());
    fn cuCtxSynchronize_v2(context: Handle) = |call| recount(call());
}
