//! Fault events, and the driver's word on whether a GPU has recovered.

use std::mem::zeroed;
use std::ptr::null_mut;

use anyhow::Context;
use nvml_wrapper_sys::bindings as sys;

use super::{Gpu, Nvml, optional};

const XID: u64 = sys::nvmlEventTypeXidCriticalError as u64;
const DOUBLE_BIT_ECC: u64 = sys::nvmlEventTypeDoubleBitEccError as u64;
const MOST_AT_ONCE: usize = 64;

/// Something that the driver reported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Xid(u64),
    DoubleBitEcc,
}

/// A subscription to one GPU's faults. It keeps the GPU open, so it must be dropped before a MIG mode switch.
pub struct EventSet {
    session: Nvml,
    set: sys::nvmlEventSet_t,
}

// SAFETY: NVML is thread-safe, and the set is used only through its one owner.
unsafe impl Send for EventSet {}

impl EventSet {
    /// The faults since the last call.
    pub fn drain(&mut self) -> Vec<Fault> {
        let next = || {
            // SAFETY: zero is a value of the structure, and the set lives until `self` is dropped.
            let event = unsafe {
                let mut event: sys::nvmlEventData_t = zeroed();
                raw!(self.session.0, nvmlEventSetWait_v2(self.set, &mut event, 0)).ok()?;
                event
            };
            Some(if event.eventType & XID != 0 { Fault::Xid(event.eventData) } else { Fault::DoubleBitEcc })
        };
        std::iter::from_fn(next).take(MOST_AT_ONCE).collect()
    }
}

impl Drop for EventSet {
    fn drop(&mut self) {
        // SAFETY: the set is live and is not used again. Nothing can be done about a failure.
        let _ = unsafe { raw!(self.session.0, nvmlEventSetFree(self.set)) };
    }
}

impl Gpu<'_> {
    /// Subscribes to the faults that this GPU can report, which may be none.
    pub fn subscribe(&self) -> anyhow::Result<EventSet> {
        let mut set = null_mut();
        let mut supported = 0;
        // SAFETY: the handles are valid, and each pointer is to a value that outlives the call.
        unsafe {
            optional(raw!(self.nvml(), nvmlDeviceGetSupportedEventTypes(self.handle(), &mut supported)))?;
            raw!(self.nvml(), nvmlEventSetCreate(&mut set)).context("creating an event set")?;
            let events = EventSet { session: self.session.clone(), set };
            let wanted = supported & (XID | DOUBLE_BIT_ECC);
            optional(raw!(self.nvml(), nvmlDeviceRegisterEvents(self.handle(), wanted, set)))
                .context("subscribing to faults")?;
            Ok(events)
        }
    }

    /// Whether the GPU needs a reset or a repair. Drivers before 570 cannot say that it does not.
    pub fn needs_recovery(&self) -> anyhow::Result<Option<bool>> {
        let mut corrected = 0;
        let mut uncorrected = 0;
        let mut pending = 0;
        let mut failed = 0;
        // SAFETY: the handle is valid, each pointer is to a value that outlives the call, zero is a value of the
        // structure, and this field's value is an unsigned int.
        unsafe {
            let rows = raw!(
                self.nvml(),
                nvmlDeviceGetRemappedRows(self.handle(), &mut corrected, &mut uncorrected, &mut pending, &mut failed)
            );
            if optional(rows)?.is_some() && (pending != 0 || failed != 0) {
                return Ok(Some(true));
            }
            let mut field: sys::nvmlFieldValue_t = zeroed();
            field.fieldId = sys::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
            let read = optional(raw!(self.nvml(), nvmlDeviceGetFieldValues(self.handle(), 1, &mut field)))?;
            if read.is_none() || field.nvmlReturn != 0 {
                return Ok(None);
            }
            Ok(Some(field.value.uiVal != 0))
        }
    }
}
