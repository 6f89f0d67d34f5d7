//! Event sets, which live in the calling process and follow the event log in the state.
//!
//! A set receives each matching event that is raised after the GPU was registered with it, once and in order.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use nvml_wrapper_sys::bindings::nvmlEventData_t;

use super::event_sets::{Subscription, sets};
use super::handle::{Handle, NO_INSTANCE};
use super::pointers::Out;
use super::session::machine;
use crate::error::{Error, Result};
use crate::machine::POLL;
use crate::state::Event;

fn take_next(set: usize) -> Result<Option<Event>> {
    let state = machine()?.snapshot()?;
    let mut sets = sets();
    let set = sets.get_mut(&set).ok_or(Error::InvalidArgument)?;
    let wanted = |event: &&Event| {
        set.iter().any(|subscription| {
            subscription.gpu == event.gpu && subscription.kinds & event.kind != 0 && subscription.next <= event.sequence
        })
    };
    let Some(event) = state.events.iter().find(wanted) else { return Ok(None) };
    for subscription in set {
        subscription.next = subscription.next.max(event.sequence + 1);
    }
    Ok(Some(*event))
}

export!(
    fn nvmlDeviceGetSupportedEventTypes(device: Handle, out: Out<u64>) {
        out.put(device.physical()?.sheet().supported_event_types)
    }

    fn nvmlEventSetCreate(out: Out<usize>) {
        static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(1);
        let set = NEXT_HANDLE.fetch_add(1, Ordering::Relaxed);
        out.put(set)?;
        sets().insert(set, Vec::new());
        Ok(())
    }

    fn nvmlDeviceRegisterEvents(device: Handle, kinds: u64, set: usize) {
        let target = device.physical()?;
        if kinds & !target.sheet().supported_event_types != 0 {
            return Err(Error::NotSupported);
        }
        let subscription = Subscription { gpu: target.index, kinds, next: target.state.next_sequence() };
        sets().get_mut(&set).ok_or(Error::InvalidArgument)?.push(subscription);
        Ok(())
    }

    fn nvmlEventSetWait_v2(set: usize, out: Out<nvmlEventData_t>, timeout_millis: u32) {
        let deadline = Instant::now() + Duration::from_millis(timeout_millis.into());
        let event = loop {
            if let Some(event) = take_next(set)? {
                break event;
            }
            let time_left = deadline.checked_duration_since(Instant::now()).ok_or(Error::Timeout)?;
            std::thread::sleep(time_left.min(POLL));
        };
        out.put(nvmlEventData_t {
            device: Handle::of_gpu(event.gpu).pointer(),
            eventType: event.kind,
            eventData: event.data,
            gpuInstanceId: event.instance.unwrap_or(NO_INSTANCE),
            computeInstanceId: event.compute.unwrap_or(NO_INSTANCE),
        })
    }

    fn nvmlEventSetFree(set: usize) {
        sets().remove(&set).ok_or(Error::InvalidArgument)?;
        Ok(())
    }
);
