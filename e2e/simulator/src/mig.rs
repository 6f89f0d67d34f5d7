//! The hardware's rules for MIG mode and instances, as pure functions on one GPU.
//!
//! A GPU instance occupies a run of memory slices and some of the GPU's compute slices. Compute instances divide its
//! compute slices. A refused call leaves the GPU as it was.

use crate::error::{Error, Result};
use crate::model::{Placement, Profile};
use crate::state::{ComputeInstance, GpuState, Instance, uuid};

/// The compute slices of each compute instance profile. A profile's id equals its index.
const COMPUTE_PROFILES: [u32; 5] = [1, 2, 3, 4, 7];
/// Indexes beyond [`COMPUTE_PROFILES`] and below this one exist in NVML, but not on these cards.
const COMPUTE_PROFILE_INDEXES: u32 = 8;

/// Asks for a MIG mode. `held` says that a program is using the GPU.
///
/// The inner result is NVML's activation status: after an error there, the mode is only pending.
pub(crate) fn set_mode(gpu: &mut GpuState, on: bool, held: bool) -> Result<Result<()>> {
    let sheet = gpu.sheet();
    if !sheet.has_mig() {
        return Err(Error::NotSupported);
    }
    gpu.mig_pending = on;
    Ok(if on == gpu.mig_enabled {
        Ok(())
    } else if !sheet.mig_mode_is_volatile() {
        Err(Error::ResetRequired)
    } else if held || gpu.busy || !gpu.instances.is_empty() {
        Err(Error::InUse)
    } else {
        gpu.reset_into(on);
        Ok(())
    })
}

pub(crate) fn require_enabled(gpu: &GpuState) -> Result<()> {
    if gpu.mig_enabled { Ok(()) } else { Err(Error::NotSupported) }
}

/// `+me.all` takes every media engine, so only `-me` profiles can stand beside it.
fn contend_for_engines(first: &str, second: &str) -> bool {
    let starves = |taker: &str, other: &str| taker.ends_with("+me.all") && !other.ends_with("-me");
    starves(first, second) || starves(second, first)
}

pub(crate) fn create_instance<'a>(
    gpu: &'a mut GpuState,
    profile: &Profile,
    placement: Placement,
) -> Result<&'a Instance> {
    require_enabled(gpu)?;
    if !profile.placements.contains(&placement) {
        return Err(Error::InvalidArgument);
    }
    let others = &gpu.instances;
    let overlaps = others
        .iter()
        .any(|other| other.start < placement.start + placement.size && placement.start < other.start + other.size);
    let slices = profile.slice_count + others.iter().map(|other| other.compute_slices).sum::<u32>();
    let alike = others.iter().filter(|other| other.profile == profile.short_name()).count() as u32;
    let lacks_engines = others.iter().any(|other| contend_for_engines(&other.profile, profile.short_name()));
    if overlaps || lacks_engines || slices > gpu.sheet().compute_slices() || alike >= profile.instance_count {
        return Err(Error::InsufficientResources);
    }

    // Smaller instances have higher ids, as on real cards. An id never equals the start, so that a caller that
    // confuses the two fails.
    let lowest = match placement.size {
        1 => 7,
        2 => 3,
        _ => 1,
    };
    let id = (lowest..).find(|id| *id != placement.start && others.iter().all(|other| other.id != *id));
    let id = id.ok_or(Error::InsufficientResources)?;
    let position = others.partition_point(|other| other.id < id);
    gpu.serial += 1;
    let instance = Instance {
        id,
        profile: profile.short_name().to_owned(),
        start: placement.start,
        size: placement.size,
        compute_slices: profile.slice_count,
        memory_mib: profile.memory_mib,
        compute: Vec::new(),
        serial: gpu.serial,
    };
    gpu.instances.insert(position, instance);
    Ok(&gpu.instances[position])
}

/// The compute slices of the compute instance profile `id` within `instance`.
pub(crate) fn compute_profile(instance: &Instance, id: u32) -> Result<u32> {
    match COMPUTE_PROFILES.get(id as usize) {
        Some(slices) if *slices <= instance.compute_slices => Ok(*slices),
        _ if id < COMPUTE_PROFILE_INDEXES => Err(Error::NotSupported),
        _ => Err(Error::InvalidArgument),
    }
}

pub(crate) fn compute_profile_id(slices: u32) -> u32 {
    COMPUTE_PROFILES.partition_point(|smaller| *smaller < slices) as u32
}

/// Such as `3g.40gb`, or `1c.3g.40gb` for a part of the GPU instance.
pub(crate) fn device_name(instance: &Instance, slices: u32) -> String {
    if slices == instance.compute_slices { instance.profile.clone() } else { format!("{slices}c.{}", instance.profile) }
}

/// Makes a compute instance of `slices` in the GPU instance whose serial number is `parent`.
pub(crate) fn create_compute(gpu: &mut GpuState, parent: u32, slices: u32) -> Result<&ComputeInstance> {
    let instance = gpu.instances.iter_mut().find(|instance| instance.serial == parent).ok_or(Error::InvalidArgument)?;
    let others = &instance.compute;
    let free = |start: &u32| {
        start + slices <= instance.compute_slices
            && others.iter().all(|other| other.start >= start + slices || *start >= other.start + other.slices)
    };
    let start = (0..instance.compute_slices).find(free).ok_or(Error::InsufficientResources)?;
    let id = others.iter().zip(0..).take_while(|(other, id)| other.id == *id).count();
    gpu.serial += 1;
    let uuid = uuid("MIG", &format!("{}/{}", gpu.uuid, gpu.serial));
    instance.compute.insert(id, ComputeInstance { id: id as u32, uuid, start, slices, serial: gpu.serial });
    Ok(&instance.compute[id])
}

pub(crate) fn destroy_instance(gpu: &mut GpuState, serial: u32) -> Result<()> {
    let position = gpu.instances.iter().position(|instance| instance.serial == serial).ok_or(Error::InvalidArgument)?;
    if !gpu.instances[position].compute.is_empty() {
        return Err(Error::InUse);
    }
    gpu.instances.remove(position);
    Ok(())
}

/// `in_use` says whether a process runs on the MIG device with a given UUID.
pub(crate) fn destroy_compute(gpu: &mut GpuState, serial: u32, in_use: impl Fn(&str) -> bool) -> Result<()> {
    let (_, compute) = gpu.mig_devices().find(|(_, compute)| compute.serial == serial).ok_or(Error::InvalidArgument)?;
    if in_use(&compute.uuid) {
        return Err(Error::InUse);
    }
    for instance in &mut gpu.instances {
        instance.compute.retain(|compute| compute.serial != serial);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Spec, State};

    fn gpu(model: &str) -> GpuState {
        State::new(&Spec::parse("n", model).unwrap()).gpus.remove(0)
    }

    fn h100_with_mig() -> GpuState {
        let mut gpu = gpu("h100");
        assert_eq!(set_mode(&mut gpu, true, false), Ok(Ok(())));
        gpu
    }

    /// Returns the new instance's serial number.
    fn create(gpu: &mut GpuState, name: &str, start: u32) -> Result<u32> {
        let profile = gpu.sheet().profile_named(name)?;
        create_instance(gpu, profile, Placement { start, size: profile.placements[0].size }).map(|made| made.serial)
    }

    #[test]
    fn instances_need_mig_mode_and_a_listed_placement() {
        assert_eq!(create(&mut gpu("h100"), "1g.10gb", 0), Err(Error::NotSupported));
        assert_eq!(create(&mut h100_with_mig(), "2g.20gb", 1), Err(Error::InvalidArgument));
        assert_eq!(create(&mut h100_with_mig(), "1g.10gb", 7), Err(Error::InvalidArgument));
    }

    #[test]
    fn placements_may_touch_but_not_overlap() {
        let mut gpu = h100_with_mig();
        create(&mut gpu, "3g.40gb", 0).unwrap();
        assert_eq!(create(&mut gpu, "1g.10gb", 3), Err(Error::InsufficientResources));
        create(&mut gpu, "1g.10gb", 4).unwrap();
        assert_eq!(create(&mut gpu, "3g.40gb", 4), Err(Error::InsufficientResources));
    }

    #[test]
    fn a_profile_is_held_to_its_count() {
        let mut gpu = h100_with_mig();
        create(&mut gpu, "1g.10gb+me", 0).unwrap();
        assert_eq!(create(&mut gpu, "1g.10gb+me", 1), Err(Error::InsufficientResources));
    }

    #[test]
    fn only_a_profile_without_media_engines_fits_beside_one_with_all() {
        let mut gpu = GpuState { is_blackwell: true, ..h100_with_mig() };
        create(&mut gpu, "1g.24gb+me.all", 0).unwrap();
        assert_eq!(create(&mut gpu, "1g.24gb", 3), Err(Error::InsufficientResources));
        create(&mut gpu, "1g.24gb-me", 3).unwrap();
    }

    #[test]
    fn ids_are_distinct_have_capability_nodes_and_differ_from_starts() {
        for profile in gpu("h100").sheet().profiles() {
            let mut gpu = h100_with_mig();
            for placement in profile.placements.iter().rev().take(profile.instance_count as usize) {
                create_instance(&mut gpu, profile, *placement).unwrap();
            }
            assert!(gpu.instances.is_sorted_by(|left, right| left.id < right.id));
            assert!(gpu.instances.iter().all(|made| made.id != made.start && made.id < crate::nodes::INSTANCE_IDS));
        }
    }

    #[test]
    fn compute_instances_divide_their_gpu_instance() {
        let mut gpu = h100_with_mig();
        let parent = create(&mut gpu, "3g.40gb", 4).unwrap();
        let first = create_compute(&mut gpu, parent, 2).unwrap().clone();
        assert_eq!(create_compute(&mut gpu, parent, 2), Err(Error::InsufficientResources));
        assert_eq!(create_compute(&mut gpu, parent, 1).unwrap().id, 1);
        destroy_compute(&mut gpu, first.serial, |_| false).unwrap();
        let again = create_compute(&mut gpu, parent, 2).unwrap();
        assert_eq!(again.id, first.id);
        assert_ne!(again.uuid, first.uuid);
    }

    #[test]
    fn instances_come_apart_from_the_inside() {
        let mut gpu = h100_with_mig();
        let parent = create(&mut gpu, "1g.10gb", 2).unwrap();
        let child = create_compute(&mut gpu, parent, 1).unwrap().serial;
        assert_eq!(destroy_instance(&mut gpu, parent), Err(Error::InUse));
        assert_eq!(destroy_compute(&mut gpu, child, |_| true), Err(Error::InUse));
        assert_eq!(set_mode(&mut gpu, false, false), Ok(Err(Error::InUse)));
        destroy_compute(&mut gpu, child, |_| false).unwrap();
        destroy_instance(&mut gpu, parent).unwrap();
        assert_eq!(destroy_instance(&mut gpu, parent), Err(Error::InvalidArgument));
        assert_eq!(set_mode(&mut gpu, false, false), Ok(Ok(())));
    }

    #[test]
    fn a_held_or_busy_gpu_keeps_the_switch_pending_until_it_is_undone() {
        for busy in [false, true] {
            let mut gpu = GpuState { busy, ..gpu("h200") };
            assert_eq!(set_mode(&mut gpu, true, !busy), Ok(Err(Error::InUse)));
            assert_eq!((gpu.mig_enabled, gpu.mig_pending), (false, true));
            assert_eq!(set_mode(&mut gpu, false, !busy), Ok(Ok(())));
            assert!(!gpu.mig_pending);
        }
    }

    #[test]
    fn older_cards_need_a_reset_or_have_no_mig() {
        let mut a100 = gpu("a100");
        assert_eq!(set_mode(&mut a100, true, false), Ok(Err(Error::ResetRequired)));
        assert_eq!((a100.mig_enabled, a100.mig_pending), (false, true));
        for model in ["t4", "l4", "a10g"] {
            assert_eq!(set_mode(&mut gpu(model), true, false), Err(Error::NotSupported));
        }
    }
}
