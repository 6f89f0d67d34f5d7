//! MIG mode, geometry and instances. No instance handle outlives the call that fetched it.

use std::ffi::CStr;
use std::mem::zeroed;
use std::ptr::null_mut;

use anyhow::{Context, ensure};
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper_sys::bindings as sys;
use tessera_api::mig::{Capacity, MigDevice, Profile};

use super::{Gpu, optional};

/// More than any GPU has of placements, instances of one profile, or compute instances in an instance.
const ROOM: usize = 32;
/// Drivers keep gaining profiles that the bindings do not know, so more indexes are tried than those have.
const PROFILE_INDEXES: u32 = 2 * sys::NVML_GPU_INSTANCE_PROFILE_COUNT;
const SHARED_ENGINES: u32 = 0;

/// A GPU instance as a prepare needs it, which is quicker to read than an [`Instance`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Slice {
    pub id: u32,
    pub profile: u32,
    pub start: u32,
    /// The IDs of its compute instances. They are read only for the places that are asked about.
    pub compute: Vec<u32>,
}

/// A GPU instance with its MIG devices.
#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub id: u32,
    pub profile: u32,
    pub start: u32,
    pub devices: Vec<MigDevice>,
}

/// Profile indexes that a GPU or driver does not know give one of two errors.
fn known<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    if matches!(result, Err(NvmlError::InvalidArg)) { Ok(None) } else { optional(result) }
}

impl Gpu<'_> {
    /// The current MIG mode, if the GPU has MIG.
    pub fn mig_enabled(&self) -> anyhow::Result<Option<bool>> {
        Ok(optional(self.device.mig_mode()).context("reading the MIG mode")?.map(|mode| mode.current != 0))
    }

    /// Switches MIG mode. If the switch does not take effect, no pending mode is left behind.
    pub fn set_mig(&self, enabled: bool) -> anyhow::Result<()> {
        let switched = self.device.set_mig_mode(enabled).and_then(nvml_try);
        let mode = self.device.mig_mode()?;
        if mode.current != mode.pending {
            self.device.set_mig_mode(mode.current != 0).context("undoing the pending MIG mode")?;
        }
        switched?;
        ensure!((mode.current != 0) == enabled, "the GPU needs a reset for that");
        Ok(())
    }

    pub(super) fn profiles(&self) -> anyhow::Result<Vec<Profile>> {
        let mut profiles = Vec::new();
        for index in 0..PROFILE_INDEXES {
            // SAFETY: the structure is plain numbers and arrays, for which zero is a value.
            let mut info: sys::nvmlGpuInstanceProfileInfo_v2_t = unsafe { zeroed() };
            let mut placements = [sys::nvmlGpuInstancePlacement_t { start: 0, size: 0 }; ROOM];
            info.version = size_of_val(&info) as u32 | 2 << 24;
            // SAFETY: `info` is the structure that its version field announces.
            let read =
                unsafe { raw!(self.nvml(), nvmlDeviceGetGpuInstanceProfileInfoV(self.handle(), index, &mut info)) };
            if known(read).context("reading a MIG profile")?.is_none() {
                continue;
            }
            let mut count = ROOM as u32;
            let room = placements.as_mut_ptr();
            // SAFETY: `room` has space for `count` placements.
            let read = unsafe {
                raw!(
                    self.nvml(),
                    nvmlDeviceGetGpuInstancePossiblePlacements_v2(self.handle(), info.id, room, &mut count)
                )
            };
            if known(read).context("reading MIG placements")?.is_none() || count == 0 {
                continue;
            }
            let name = info.name.map(|character| character as u8);
            let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy();
            profiles.push(Profile {
                id: info.id,
                name: name.trim_start_matches("MIG ").into(),
                compute_slices: info.sliceCount,
                memory_slices: placements[0].size,
                starts: placements.iter().take(count as usize).map(|placement| placement.start).collect(),
                max_instances: info.instanceCount,
                capacity: Capacity {
                    memory_mib: info.memorySizeMB as u32,
                    multiprocessors: info.multiprocessorCount,
                    copy_engines: info.copyEngineCount,
                    decoders: info.decoderCount,
                    encoders: info.encoderCount,
                    jpeg_engines: info.jpegCount,
                    ofa_engines: info.ofaCount,
                },
            });
        }
        Ok(profiles)
    }

    /// The instances of one profile, each with its handle. MIG mode must be on.
    fn instances_of(&self, profile: u32) -> Result<Vec<(sys::nvmlGpuInstance_t, Instance)>, NvmlError> {
        let mut handles = [null_mut(); ROOM];
        let mut count = 0;
        // SAFETY: the array has room for the profile's most instances.
        unsafe {
            raw!(self.nvml(), nvmlDeviceGetGpuInstances(self.handle(), profile, handles.as_mut_ptr(), &mut count))
        }?;
        let describe = |&handle: &sys::nvmlGpuInstance_t| {
            // SAFETY: zero is a value of the structure, and NVML has just given the handle.
            unsafe {
                let mut info: sys::nvmlGpuInstanceInfo_t = zeroed();
                raw!(self.nvml(), nvmlGpuInstanceGetInfo(handle, &mut info))?;
                Ok((handle, Instance { id: info.id, profile, start: info.placement.start, devices: Vec::new() }))
            }
        };
        handles.iter().take(count as usize).map(describe).collect()
    }

    fn compute_profiles(
        &self,
        instance: sys::nvmlGpuInstance_t,
    ) -> Result<Vec<sys::nvmlComputeInstanceProfileInfo_t>, NvmlError> {
        let read = |index| {
            // SAFETY: zero is a value of the structure, and the caller's handle is live.
            unsafe {
                let mut info = zeroed();
                let read = raw!(
                    self.nvml(),
                    nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, index, SHARED_ENGINES, &mut info)
                );
                known(read.map(|()| info)).transpose()
            }
        };
        (0..sys::NVML_COMPUTE_INSTANCE_PROFILE_COUNT).filter_map(read).collect()
    }

    fn compute_instances(
        &self,
        instance: sys::nvmlGpuInstance_t,
    ) -> Result<Vec<sys::nvmlComputeInstance_t>, NvmlError> {
        let mut all = Vec::new();
        for profile in self.compute_profiles(instance)? {
            let mut handles = [null_mut(); ROOM];
            let mut count = 0;
            // SAFETY: the array has room for the profile's most instances, and the caller's handle is live.
            unsafe {
                raw!(
                    self.nvml(),
                    nvmlGpuInstanceGetComputeInstances(instance, profile.id, handles.as_mut_ptr(), &mut count)
                )
            }?;
            all.extend(handles.iter().take(count as usize));
        }
        Ok(all)
    }

    /// Every MIG device, with the ID of its GPU instance.
    fn mig_devices(&self) -> Result<Vec<(u32, MigDevice)>, NvmlError> {
        let mut devices = Vec::new();
        for index in 0..self.device.mig_device_count()? {
            let device = match self.device.mig_device_by_index(index) {
                Err(NvmlError::NotFound) => continue,
                other => other?,
            };
            let mut instance = 0;
            let mut id = 0;
            // SAFETY: NVML has just given the handle, and each pointer is to a number that outlives the call.
            unsafe {
                raw!(self.nvml(), nvmlDeviceGetGpuInstanceId(device.handle(), &mut instance))?;
                raw!(self.nvml(), nvmlDeviceGetComputeInstanceId(device.handle(), &mut id))?;
            }
            let attributes = device.attributes()?;
            let compute_slices = attributes.compute_instance_slice_count;
            let multiprocessors = attributes.multiprocessor_count;
            devices.push((instance, MigDevice { id, uuid: device.uuid()?, compute_slices, multiprocessors }));
        }
        Ok(devices)
    }

    /// Every GPU instance, those without a compute instance too.
    pub fn instances(&self, profiles: &[Profile]) -> anyhow::Result<Vec<Instance>> {
        if self.mig_enabled()? != Some(true) {
            return Ok(Vec::new());
        }
        let devices = self.mig_devices().context("listing MIG devices")?;
        let mut instances = Vec::new();
        for profile in profiles {
            for (_, mut instance) in self.instances_of(profile.id).context("listing MIG instances")? {
                let own = devices.iter().filter(|(parent, _)| *parent == instance.id);
                instance.devices = own.map(|(_, device)| device.clone()).collect();
                instances.push(instance);
            }
        }
        Ok(instances)
    }

    fn compute_id(&self, compute: sys::nvmlComputeInstance_t) -> Result<u32, NvmlError> {
        // SAFETY: zero is a value of the structure, and the caller's handle is live.
        unsafe {
            let mut info: sys::nvmlComputeInstanceInfo_t = zeroed();
            raw!(self.nvml(), nvmlComputeInstanceGetInfo_v2(compute, &mut info)).map(|()| info.id)
        }
    }

    /// Every GPU instance, with the compute instances of those at `places`. Unlike [`Gpu::instances`] this walks no MIG
    /// devices, which takes seconds on a busy GPU. MIG mode must be on.
    pub fn slices(&self, profiles: &[Profile], places: &[(u32, u32)]) -> anyhow::Result<Vec<Slice>> {
        let mut slices = Vec::new();
        for profile in profiles {
            for (handle, instance) in self.instances_of(profile.id).context("listing MIG instances")? {
                let mut slice =
                    Slice { id: instance.id, profile: profile.id, start: instance.start, compute: Vec::new() };
                if places.contains(&(profile.id, instance.start)) {
                    for compute in self.compute_instances(handle).context("listing compute instances")? {
                        slice.compute.push(self.compute_id(compute).context("reading a compute instance")?);
                    }
                }
                slices.push(slice);
            }
        }
        Ok(slices)
    }

    fn instance_at(&self, profile: u32, start: u32) -> Result<Option<sys::nvmlGpuInstance_t>, NvmlError> {
        Ok(self
            .instances_of(profile)?
            .into_iter()
            .find(|(_, instance)| instance.start == start)
            .map(|(handle, _)| handle))
    }

    /// Makes whatever is missing of a GPU instance at `start` and of a compute instance that fills it.
    pub fn ensure_instance(&self, profile: &Profile, start: u32) -> anyhow::Result<()> {
        let mut instance = self.instance_at(profile.id, start)?.unwrap_or(null_mut());
        if instance.is_null() {
            let placement = sys::nvmlGpuInstancePlacement_t { start, size: profile.memory_slices };
            // SAFETY: both pointers are to values that outlive the call.
            unsafe {
                raw!(
                    self.nvml(),
                    nvmlDeviceCreateGpuInstanceWithPlacement(self.handle(), profile.id, &placement, &mut instance)
                )
            }
            .context("creating the GPU instance")?;
        }
        if self.compute_instances(instance)?.is_empty() {
            let fullest = self
                .compute_profiles(instance)?
                .into_iter()
                .max_by_key(|profile| (profile.sliceCount, profile.multiprocessorCount));
            let id = fullest.context("the GPU instance offers no compute instance")?.id;
            // SAFETY: the instance is live, and the pointer is to a value that outlives the call.
            unsafe { raw!(self.nvml(), nvmlGpuInstanceCreateComputeInstance(instance, id, &mut null_mut())) }
                .context("creating the compute instance")?;
        }
        Ok(())
    }

    /// Destroys the instance of `profile` at `start`, if there is one.
    pub fn destroy_instance(&self, profile: u32, start: u32) -> anyhow::Result<()> {
        if self.mig_enabled()? != Some(true) {
            return Ok(());
        }
        let Some(instance) = self.instance_at(profile, start)? else { return Ok(()) };
        for compute in self.compute_instances(instance)? {
            // SAFETY: NVML has just given the handle, and it is not used again.
            unsafe { raw!(self.nvml(), nvmlComputeInstanceDestroy(compute)) }
                .context("destroying the compute instance")?;
        }
        // SAFETY: NVML has just given the handle, and it is not used again.
        unsafe { raw!(self.nvml(), nvmlGpuInstanceDestroy(instance)) }.context("destroying the GPU instance")
    }
}
