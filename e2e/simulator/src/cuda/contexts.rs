//! Devices, contexts, modules and kernels.
//!
//! A kernel named `stray` makes an illegal access. One named `busy` keeps the device busy for as many percent of the time
//! as its grid is wide, less one. One named `endless` never ends. Any other does nothing.

use std::ffi::c_char;

use anyhow::{Context as _, Result, bail, ensure};
use nvml_wrapper_sys::bindings::nvmlEventTypeXidCriticalError;

use super::driver::{CURRENT, Driver, Handle, Kind, Object, in_blocks};
use super::{Failure, pools};
use crate::mps;
use crate::nvml::pointers::{In, Out};
use crate::processes::{self, Role};
use crate::state::Event;

const MODULE_BYTES: u64 = 24 << 20;
const XID_PAGE_FAULT: u64 = 31;
/// Values of `CUdevice_attribute`.
const MULTIPROCESSOR_COUNT: u32 = 16;
const MAX_THREADS_PER_MULTIPROCESSOR: u32 = 39;
/// A kernel's handle is its position here plus one.
const KERNELS: [&str; 3] = ["stray", "busy", "endless"];

fn create(driver: &mut Driver, device: usize, kind: Kind) -> Result<Handle> {
    let (sheet, memory) = driver.describe(device)?;
    // A context grows with the GPU's cores, and one on a slice is smaller.
    let of_card = (120 << 20) + u64::from(sheet.num_gpu_cores) * (24 << 10);
    let bytes = in_blocks(of_card / (sheet.memory_info.total / memory).max(1))?;
    driver.make(Object { kind, device, context: None, bytes }, 0)
}

fn primary(driver: &Driver, ordinal: i32) -> Result<Option<Handle>> {
    Ok(driver.find(driver.device(ordinal)?, |kind| matches!(kind, Kind::PrimaryContext { .. })))
}

/// Does what an illegal access does: spoils the context, and those of the same MPS server, and raises an XID.
fn illegal_access(driver: &mut Driver, device: usize) -> Result<()> {
    let presence = driver.presences.get_mut(&device).context(Failure::InvalidContext)?;
    presence.has_faulted = true;
    if let Role::MpsClient(server) = &presence.registration.context().role {
        mps::harm_clients(driver.machine.kernel(), server)?;
    }
    driver.machine.update(|state| {
        let uuid = processes::locate(state, &driver.devices[device]).map(|(gpu, _)| gpu.uuid.clone());
        let gpu = state.gpus.iter().position(|gpu| Some(&gpu.uuid) == uuid.as_ref()).context(Failure::NoDevice)?;
        let kind = nvmlEventTypeXidCriticalError.into();
        state.raise(Event {
            sequence: state.next_sequence(),
            gpu,
            kind,
            data: XID_PAGE_FAULT,
            instance: None,
            compute: None,
        });
        Ok(())
    })?
}

fn wait(driver: &mut Driver) -> Result<()> {
    let (_, device) = driver.current()?;
    let presence = driver.presences.get(&device).context(Failure::InvalidContext)?;
    ensure!(!presence.has_faulted, Failure::IllegalAddress);
    presence.registration.step(&driver.machine)?;
    pools::release_beyond_thresholds(driver)
}

export!(driver;
    fn cuDeviceGetCount(out: Out<i32>) {
        Ok(out.put(driver.devices.len() as i32)?)
    }

    fn cuDeviceGetUuid(out: Out<[u8; 16]>, ordinal: i32) {
        let hex = driver.devices[driver.device(ordinal)?][4..].replace('-', "");
        Ok(out.put(u128::from_str_radix(&hex, 16)?.to_be_bytes())?)
    }

    fn cuDeviceTotalMem_v2(out: Out<u64>, ordinal: i32) {
        let (_, memory) = driver.describe(driver.device(ordinal)?)?;
        Ok(out.put(memory)?)
    }

    fn cuDeviceGetAttribute(out: Out<u32>, attribute: u32, ordinal: i32) {
        let (sheet, _) = driver.describe(driver.device(ordinal)?)?;
        // The cores and the threads of a multiprocessor.
        let (cores, threads) = match sheet.cuda_compute_capability {
            (7, 5) => (64, 1024),
            (8, 0) => (64, 2048),
            (9, 0) => (128, 2048),
            _ => (128, 1536),
        };
        match attribute {
            MULTIPROCESSOR_COUNT => Ok(out.put(sheet.num_gpu_cores / cores)?),
            MAX_THREADS_PER_MULTIPROCESSOR => Ok(out.put(threads)?),
            _ => bail!(Failure::InvalidValue),
        }
    }

    fn cuDevicePrimaryCtxRetain(out: Out<Handle>, ordinal: i32) {
        let context = match primary(driver, ordinal)? {
            Some(context) => context,
            None => create(driver, driver.device(ordinal)?, Kind::PrimaryContext { references: 0 })?,
        };
        if let Kind::PrimaryContext { references } = &mut driver.get(context)?.kind {
            *references += 1;
        }
        Ok(out.put(context)?)
    }

    fn cuDevicePrimaryCtxRelease_v2(ordinal: i32) {
        let context = primary(driver, ordinal)?.context(Failure::InvalidContext)?;
        if let Kind::PrimaryContext { references: references @ 2.. } = &mut driver.get(context)?.kind {
            *references -= 1;
            return Ok(());
        }
        driver.destroy(context)
    }

    fn cuDevicePrimaryCtxReset_v2(ordinal: i32) {
        match primary(driver, ordinal)? {
            Some(context) => driver.destroy(context),
            None => Ok(()),
        }
    }

    fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: Out<u32>, is_active: Out<i32>) {
        flags.put(0)?;
        Ok(is_active.put(primary(driver, ordinal)?.is_some().into())?)
    }

    fn cuCtxCreate_v2(out: Out<Handle>, _flags: u32, ordinal: i32) {
        let context = create(driver, driver.device(ordinal)?, Kind::Context)?;
        CURRENT.set(context);
        Ok(out.put(context)?)
    }

    fn cuCtxDestroy_v2(context: Handle) {
        ensure!(driver.get(context)?.kind == Kind::Context, Failure::InvalidContext);
        driver.destroy(context)
    }

    fn cuCtxSetCurrent(context: Handle) {
        CURRENT.set(context);
        Ok(())
    }

    fn cuCtxGetCurrent(out: Out<Handle>) {
        Ok(out.put(CURRENT.get())?)
    }

    fn cuCtxGetDevice(out: Out<i32>) {
        let (_, device) = driver.current()?;
        Ok(out.put(device as i32)?)
    }

    fn cuStreamCreate(out: Out<Handle>, _flags: u32) {
        let (context, device) = driver.current()?;
        Ok(out.put(driver.make(Object { kind: Kind::Plain, device, context: Some(context), bytes: 0 }, 0)?)?)
    }

    fn cuStreamGetCtx(stream: Handle, out: Out<Handle>) {
        let context = match driver.objects.get(&stream).and_then(|stream| stream.context) {
            Some(context) => context,
            None => driver.current()?.0,
        };
        Ok(out.put(context)?)
    }

    fn cuCtxSynchronize() {
        wait(driver)
    }

    fn cuStreamQuery(_stream: Handle) {
        driver.current()?;
        ensure!(!driver.has_endless_kernel, Failure::NotReady);
        Ok(())
    }

    fn cuStreamSynchronize(_stream: Handle) {
        wait(driver)
    }

    fn cuStreamSynchronize_ptsz(_stream: Handle) {
        wait(driver)
    }

    fn cuModuleLoadData(out: Out<Handle>, _image: usize) {
        let (context, device) = driver.current()?;
        let module = Object { kind: Kind::Plain, device, context: Some(context), bytes: MODULE_BYTES };
        Ok(out.put(driver.make(module, 0)?)?)
    }

    fn cuModuleGetFunction(out: Out<usize>, _module: Handle, name: In<c_char>) {
        let name = name.text()?;
        Ok(out.put(KERNELS.iter().position(|known| *known == name).unwrap_or(KERNELS.len()) + 1)?)
    }

    // The arguments after these are left unread.
    fn cuLaunchKernel(kernel: usize, grid_width: u32) {
        let (_, device) = driver.current()?;
        match KERNELS.get(kernel.wrapping_sub(1)) {
            Some(&"stray") => illegal_access(driver, device),
            Some(&"endless") => {
                driver.has_endless_kernel = true;
                Ok(())
            }
            Some(_) => {
                driver.utilization = grid_width.saturating_sub(1).min(100);
                let registration = &mut driver.presences.get_mut(&device).context(Failure::InvalidContext)?.registration;
                registration.change(&driver.machine, registration.context().memory, driver.utilization)
            }
            None => Ok(()),
        }
    }

    // The simulator's own: the context's device, and how the process reaches it.
    fn gpusimDescribeContext(out: Out<u8>, capacity: u32, held: Out<u64>) {
        let (_, device) = driver.current()?;
        let threads = driver.presences.get(&device).and_then(|presence| presence.threads);
        let how = threads.map_or("no MPS".to_owned(), |threads| format!("MPS, {threads}% of threads"));
        held.put(driver.held(device))?;
        Ok(out.put_text(capacity, &format!("{} ({how})", driver.devices[device]))?)
    }
);
