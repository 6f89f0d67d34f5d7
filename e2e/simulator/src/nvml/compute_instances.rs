//! Compute instance profiles and compute instances.
//!
//! No recording covers these profiles. A compute instance has its share of the GPU instance's multiprocessors, and
//! all of its other engines in common with its siblings.

use nvml_wrapper_sys::bindings::{
    NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED, nvmlComputeInstanceInfo_t, nvmlComputeInstancePlacement_t,
    nvmlComputeInstanceProfileInfo_t, nvmlComputeInstanceProfileInfo_v2_t,
};

use super::handle::{Handle, Kind, Target};
use super::pointers::{Out, Versioned, chars};
use crate::error::{Error, Result};
use crate::state::Instance;
use crate::{mig, processes};

/// Describes a compute instance of `slices` within `instance`.
pub(super) fn describe(target: &Target, instance: &Instance, slices: u32) -> Result<nvmlComputeInstanceProfileInfo_t> {
    let outer = target.sheet().profile_named(&instance.profile)?;
    Ok(nvmlComputeInstanceProfileInfo_t {
        id: mig::compute_profile_id(slices),
        sliceCount: slices,
        instanceCount: outer.slice_count / slices,
        multiprocessorCount: outer.multiprocessor_count * slices / outer.slice_count,
        sharedCopyEngineCount: outer.copy_engine_count,
        sharedDecoderCount: outer.decoder_count,
        sharedEncoderCount: outer.encoder_count,
        sharedJpegCount: outer.jpeg_count,
        sharedOfaCount: outer.ofa_count,
    })
}

fn profile(target: &Target, index: u32, engines: u32) -> Result<nvmlComputeInstanceProfileInfo_t> {
    if engines != NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED {
        return Err(Error::InvalidArgument);
    }
    let instance = target.instance()?;
    describe(target, instance, mig::compute_profile(instance, index)?)
}

export!(
    fn nvmlGpuInstanceGetComputeInstanceProfileInfo(
        instance: Handle,
        index: u32,
        engines: u32,
        out: Out<nvmlComputeInstanceProfileInfo_t>,
    ) {
        out.put(profile(&instance.open(Kind::GpuInstance)?, index, engines)?)
    }

    fn nvmlGpuInstanceGetComputeInstanceProfileInfoV(
        instance: Handle,
        index: u32,
        engines: u32,
        out: Versioned<nvmlComputeInstanceProfileInfo_v2_t>,
    ) {
        let target = instance.open(Kind::GpuInstance)?;
        let info = profile(&target, index, engines)?;
        let name = chars(&format!("MIG {}", mig::device_name(target.instance()?, info.sliceCount)));
        out.put(2, |version| nvmlComputeInstanceProfileInfo_v2_t {
            version,
            id: info.id,
            sliceCount: info.sliceCount,
            instanceCount: info.instanceCount,
            multiprocessorCount: info.multiprocessorCount,
            sharedCopyEngineCount: info.sharedCopyEngineCount,
            sharedDecoderCount: info.sharedDecoderCount,
            sharedEncoderCount: info.sharedEncoderCount,
            sharedJpegCount: info.sharedJpegCount,
            sharedOfaCount: info.sharedOfaCount,
            name,
        })
    }

    fn nvmlGpuInstanceCreateComputeInstance(instance: Handle, profile_id: u32, out: Out<Handle>) {
        let target = instance.open(Kind::GpuInstance)?;
        let slices = mig::compute_profile(target.instance()?, profile_id)?;
        if out.is_null() {
            return Err(Error::InvalidArgument);
        }
        let serial = target.change(|gpu| Ok(mig::create_compute(gpu, target.serial, slices)?.serial))?;
        out.put(target.handle(Kind::ComputeInstance, serial))
    }

    fn nvmlGpuInstanceGetComputeInstances(instance: Handle, profile_id: u32, out: Out<Handle>, count: Out<u32>) {
        let target = instance.open(Kind::GpuInstance)?;
        let instance = target.instance()?;
        let slices = mig::compute_profile(instance, profile_id)?;
        let alike = instance.compute.iter().filter(|compute| compute.slices == slices);
        let handles: Vec<_> = alike.map(|compute| target.handle(Kind::ComputeInstance, compute.serial)).collect();
        count.put(handles.len() as u32)?;
        out.put_all(&handles)
    }

    fn nvmlGpuInstanceGetComputeInstanceById(instance: Handle, id: u32, out: Out<Handle>) {
        let target = instance.open(Kind::GpuInstance)?;
        let compute = target.instance()?.compute.iter().find(|compute| compute.id == id).ok_or(Error::NotFound)?;
        out.put(target.handle(Kind::ComputeInstance, compute.serial))
    }

    fn nvmlComputeInstanceGetInfo_v2(compute: Handle, out: Out<nvmlComputeInstanceInfo_t>) {
        let target = compute.open(Kind::ComputeInstance)?;
        let (instance, compute) = target.compute()?;
        out.put(nvmlComputeInstanceInfo_t {
            device: Handle::of_gpu(target.index).pointer(),
            gpuInstance: target.handle(Kind::GpuInstance, instance.serial).pointer(),
            id: compute.id,
            profileId: mig::compute_profile_id(compute.slices),
            placement: nvmlComputeInstancePlacement_t { start: compute.start, size: compute.slices },
        })
    }

    fn nvmlComputeInstanceDestroy(compute: Handle) {
        let target = compute.open(Kind::ComputeInstance)?;
        target.change(|gpu| {
            let running = processes::list(target.machine.kernel())?;
            mig::destroy_compute(gpu, target.serial, |uuid| running.iter().any(|process| process.context.uses(uuid)))
        })
    }
);
