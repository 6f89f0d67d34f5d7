//! MIG mode, GPU instance profiles and GPU instances.
//!
//! Profiles and placements can be read with MIG off. Profile information is asked for by index; every other call takes
//! the id that it returns.

use nvml_wrapper_sys::bindings::{
    nvmlGpuInstanceInfo_t, nvmlGpuInstancePlacement_t, nvmlGpuInstanceProfileInfo_t, nvmlGpuInstanceProfileInfo_v2_t,
};

use super::event_sets;
use super::handle::{Handle, Kind};
use super::pointers::{In, Out, Versioned, chars};
use crate::error::{self, Error};
use crate::model::Placement;
use crate::{mig, processes};

export!(
    fn nvmlDeviceGetMigMode(device: Handle, current: Out<u32>, pending: Out<u32>) {
        let target = device.gpu()?;
        if !target.sheet().has_mig() {
            return Err(Error::NotSupported);
        }
        current.put(target.gpu().mig_enabled.into())?;
        pending.put(target.gpu().mig_pending.into())
    }

    fn nvmlDeviceSetMigMode(device: Handle, mode: u32, activation: Out<u32>) {
        let target = device.gpu()?;
        if mode > 1 || activation.is_null() {
            return Err(Error::InvalidArgument);
        }
        let status = target.change(|gpu| {
            let running = processes::list(target.machine.kernel())?;
            let held =
                event_sets::is_watched(target.index) || running.iter().any(|process| process.context.is_on(gpu, None));
            mig::set_mode(gpu, mode == 1, held)
        })?;
        activation.put(error::code(status))
    }

    fn nvmlDeviceGetGpuInstanceProfileInfo(device: Handle, index: u32, out: Out<nvmlGpuInstanceProfileInfo_t>) {
        let profile = device.sheet()?.profile_at(index)?;
        out.put(nvmlGpuInstanceProfileInfo_t {
            id: profile.id,
            isP2pSupported: 0,
            sliceCount: profile.slice_count,
            instanceCount: profile.instance_count,
            multiprocessorCount: profile.multiprocessor_count,
            copyEngineCount: profile.copy_engine_count,
            decoderCount: profile.decoder_count,
            encoderCount: profile.encoder_count,
            jpegCount: profile.jpeg_count,
            ofaCount: profile.ofa_count,
            memorySizeMB: profile.memory_mib,
        })
    }

    fn nvmlDeviceGetGpuInstanceProfileInfoV(
        device: Handle,
        index: u32,
        out: Versioned<nvmlGpuInstanceProfileInfo_v2_t>,
    ) {
        let profile = device.sheet()?.profile_at(index)?;
        // The real driver clears the version field in its answer.
        out.put(2, |_| nvmlGpuInstanceProfileInfo_v2_t {
            version: 0,
            id: profile.id,
            isP2pSupported: 0,
            sliceCount: profile.slice_count,
            instanceCount: profile.instance_count,
            multiprocessorCount: profile.multiprocessor_count,
            copyEngineCount: profile.copy_engine_count,
            decoderCount: profile.decoder_count,
            encoderCount: profile.encoder_count,
            jpegCount: profile.jpeg_count,
            ofaCount: profile.ofa_count,
            memorySizeMB: profile.memory_mib,
            name: chars(&profile.name),
        })
    }

    fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(
        device: Handle,
        profile_id: u32,
        out: Out<nvmlGpuInstancePlacement_t>,
        count: Out<u32>,
    ) {
        let placements = device.sheet()?.profile_with_id(profile_id)?.placements.iter();
        let all: Vec<_> = placements
            .map(|placement| nvmlGpuInstancePlacement_t { start: placement.start, size: placement.size })
            .collect();
        count.put(all.len() as u32)?;
        if out.is_null() { Ok(()) } else { out.put_all(&all) }
    }

    fn nvmlDeviceCreateGpuInstanceWithPlacement(
        device: Handle,
        profile_id: u32,
        placement: In<nvmlGpuInstancePlacement_t>,
        out: Out<Handle>,
    ) {
        let target = device.gpu()?;
        let nvmlGpuInstancePlacement_t { start, size } = placement.get()?;
        if out.is_null() {
            return Err(Error::InvalidArgument);
        }
        let serial = target.change(|gpu| {
            let profile = target.sheet().profile_with_id(profile_id)?;
            Ok(mig::create_instance(gpu, profile, Placement { start, size })?.serial)
        })?;
        out.put(target.handle(Kind::GpuInstance, serial))
    }

    fn nvmlDeviceGetGpuInstances(device: Handle, profile_id: u32, out: Out<Handle>, count: Out<u32>) {
        let target = device.gpu()?;
        mig::require_enabled(target.gpu())?;
        let name = target.sheet().profile_with_id(profile_id)?.short_name();
        let alike = target.gpu().instances.iter().filter(|instance| instance.profile == name);
        let handles: Vec<_> = alike.map(|instance| target.handle(Kind::GpuInstance, instance.serial)).collect();
        count.put(handles.len() as u32)?;
        out.put_all(&handles)
    }

    fn nvmlDeviceGetGpuInstanceById(device: Handle, id: u32, out: Out<Handle>) {
        let target = device.gpu()?;
        mig::require_enabled(target.gpu())?;
        let instance = target.gpu().instances.iter().find(|instance| instance.id == id).ok_or(Error::NotFound)?;
        out.put(target.handle(Kind::GpuInstance, instance.serial))
    }

    fn nvmlGpuInstanceGetInfo(instance: Handle, out: Out<nvmlGpuInstanceInfo_t>) {
        let target = instance.open(Kind::GpuInstance)?;
        let instance = target.instance()?;
        out.put(nvmlGpuInstanceInfo_t {
            device: Handle::of_gpu(target.index).pointer(),
            id: instance.id,
            profileId: target.sheet().profile_named(&instance.profile)?.id,
            placement: nvmlGpuInstancePlacement_t { start: instance.start, size: instance.size },
        })
    }

    fn nvmlGpuInstanceDestroy(instance: Handle) {
        let target = instance.open(Kind::GpuInstance)?;
        target.change(|gpu| mig::destroy_instance(gpu, target.serial))
    }
);
