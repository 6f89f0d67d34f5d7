//! MIG device handles, which present a compute instance as a device.

use nvml_wrapper_sys::bindings::nvmlDeviceAttributes_t;

use super::compute_instances::describe;
use super::handle::{Handle, Kind, Target};
use super::pointers::Out;
use crate::error::{Error, Result};
use crate::mig;
use crate::nodes::visible_mig_devices;

/// Looks up a handle for a query that whole GPUs do not support.
fn mig_only(device: Handle) -> Result<Target> {
    let target = device.device()?;
    if device.is(Kind::MigDevice) { Ok(target) } else { Err(Error::NotSupported) }
}

export!(
    fn nvmlDeviceGetMaxMigDeviceCount(device: Handle, out: Out<u32>) {
        let target = device.gpu()?;
        out.put(if target.gpu().mig_enabled { target.sheet().compute_slices() } else { 0 })
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(device: Handle, index: u32, out: Out<Handle>) {
        let target = device.gpu()?;
        mig::require_enabled(target.gpu())?;
        if index >= target.sheet().compute_slices() {
            return Err(Error::InvalidArgument);
        }
        let mut visible = visible_mig_devices(target.machine.kernel(), target.gpu());
        let (_, compute) = visible.nth(index as usize).ok_or(Error::NotFound)?;
        out.put(target.handle(Kind::MigDevice, compute.serial))
    }

    fn nvmlDeviceIsMigDeviceHandle(device: Handle, out: Out<u32>) {
        out.put(device.device()?.mig_device()?.is_some().into())
    }

    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device: Handle, out: Out<Handle>) {
        out.put(Handle::of_gpu(device.open(Kind::MigDevice)?.index))
    }

    fn nvmlDeviceGetGpuInstanceId(device: Handle, out: Out<u32>) {
        let target = mig_only(device)?;
        let (instance, _) = target.compute()?;
        out.put(instance.id)
    }

    fn nvmlDeviceGetComputeInstanceId(device: Handle, out: Out<u32>) {
        let target = mig_only(device)?;
        let (_, compute) = target.compute()?;
        out.put(compute.id)
    }

    fn nvmlDeviceGetAttributes_v2(device: Handle, out: Out<nvmlDeviceAttributes_t>) {
        let target = mig_only(device)?;
        let (instance, compute) = target.compute()?;
        let info = describe(&target, instance, compute.slices)?;
        out.put(nvmlDeviceAttributes_t {
            multiprocessorCount: info.multiprocessorCount,
            sharedCopyEngineCount: info.sharedCopyEngineCount,
            sharedDecoderCount: info.sharedDecoderCount,
            sharedEncoderCount: info.sharedEncoderCount,
            sharedJpegCount: info.sharedJpegCount,
            sharedOfaCount: info.sharedOfaCount,
            gpuInstanceSliceCount: instance.compute_slices,
            computeInstanceSliceCount: compute.slices,
            memorySizeMB: instance.memory_mib,
        })
    }
);
