//! Where a node's GPU capacity is, in GPUs: slices count by compute, shares and vGPUs by memory.

use std::ops::AddAssign;

use serde::{Serialize, Serializer};
use tessera_api::device_id::Part;
use tessera_api::gpunode::{Gpu, Use};
use tessera_api::mig::{Footprint, Mig};
use tessera_api::usage::{MAX_SHARES, Usage};

use crate::Node;
use crate::pod::Resources;

/// A share smaller than this holds little beside a CUDA context.
const LEAST_SHARE_MIB: u32 = 1024;
/// What a node must have left for its free GPUs to be of any use.
const LEAST_POD: Resources = Resources { cpu_millis: 100, memory_bytes: 256 << 20, pods: 1 };

/// Writes a number of GPUs to four places.
pub fn rounded<S: Serializer>(gpus: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64((gpus * 1e4).round() / 1e4 + 0.0)
}

/// The first five add up to `total`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Capacity {
    #[serde(serialize_with = "rounded")]
    pub allocated: f64,
    /// Whole GPUs that nothing uses.
    #[serde(serialize_with = "rounded")]
    pub free: f64,
    /// Room on GPUs that are partly in use, which only a slice, a share or a vGPU can take.
    #[serde(serialize_with = "rounded")]
    pub fragmented: f64,
    /// Room that no request can take: nothing fits in it, or its node has no CPU, memory or pod to spare.
    #[serde(serialize_with = "rounded")]
    pub stranded: f64,
    /// Room on GPUs that are unhealthy, cordoned, excluded or on a node that is out of service.
    #[serde(serialize_with = "rounded")]
    pub unavailable: f64,
    pub total: f64,
}

impl Capacity {
    /// The parts, with their names.
    pub fn parts(&self) -> [(&'static str, f64); 5] {
        let Capacity { allocated, free, fragmented, stranded, unavailable, .. } = *self;
        [
            ("allocated", allocated),
            ("free", free),
            ("fragmented", fragmented),
            ("stranded", stranded),
            ("unavailable", unavailable),
        ]
    }
}

impl AddAssign for Capacity {
    fn add_assign(&mut self, other: Capacity) {
        self.allocated += other.allocated;
        self.free += other.free;
        self.fragmented += other.fragmented;
        self.stranded += other.stranded;
        self.unavailable += other.unavailable;
        self.total += other.total;
    }
}

/// How many compute slices new instances could use beside what is `taken`.
fn free_compute_slices(mig: &Mig, mut taken: Footprint) -> u32 {
    // The smallest profiles reach every compute slice that any can.
    let mut profiles = Vec::from_iter(&mig.profiles);
    profiles.sort_by_key(|profile| (profile.memory_slices, std::cmp::Reverse(profile.compute_slices)));
    let mut free = 0;
    for profile in profiles {
        for &start in &profile.starts {
            let footprint = mig.footprint(profile, start);
            if taken & footprint == 0 {
                taken |= footprint;
                free += profile.compute_slices;
            }
        }
    }
    free
}

/// For a GPU with MIG instances: how much of it is allocated, and how much could still be.
fn sliced(gpu: &Gpu, usage: &Usage) -> Option<(f64, f64)> {
    let mig = gpu.mig.as_ref().filter(|mig| usage.slices != 0 || !mig.instances.is_empty())?;
    let mut allocated = u32::from(usage.compute_slices);
    let mut usable = 0;
    for instance in &mig.instances {
        for device in &instance.devices {
            let part = Part::Static { profile: instance.profile_id, start: instance.start, compute: device.id };
            if !usage.admits(gpu, part) {
                allocated += device.compute_slices;
            } else if gpu.offers_instances {
                usable += device.compute_slices;
            }
        }
    }
    if gpu.uses.contains(&Use::Mig) {
        usable += free_compute_slices(mig, usage.slices | mig.static_footprint());
    }
    let all = f64::from(mig.compute_slices());
    Some((f64::from(allocated) / all, f64::from(usable) / all))
}

impl Node {
    /// Whether a DeviceTaintRule keeps requests without a toleration off all of the GPU at this position.
    pub fn is_tainted(&self, position: usize) -> bool {
        self.taints.iter().any(|taint| taint.bars(position, Part::Whole, &[]))
    }

    /// The capacity of the GPU at this position.
    pub fn capacity_of(&self, position: usize) -> Capacity {
        let gpu = &self.gpus()[position];
        let usage = &self.usage[position];
        let share_fits = usage.share_mib + LEAST_SHARE_MIB <= gpu.usable_mib
            && usage.share_compute < 100
            && usage.shares < MAX_SHARES;
        let usable_unsliced = if usage.shares == 0 || share_fits { 1.0 } else { 0.0 };
        let (allocated, usable) = sliced(gpu, usage).unwrap_or((1.0 - self.free_of(position), usable_unsliced));
        let left = (1.0 - allocated).max(0.0);
        let usable = match self.free().lacks(LEAST_POD) {
            Some(_) => 0.0,
            None if usable + 1e-9 >= left => left,
            None => usable,
        };
        let all = Capacity { allocated: allocated.min(1.0), total: 1.0, ..Default::default() };
        if self.offline.is_some() || gpu.unhealthy.is_some() || gpu.is_excluded() || self.is_tainted(position) {
            Capacity { unavailable: left, ..all }
        } else if usage.is_free() && usable >= 1.0 {
            Capacity { free: 1.0, ..all }
        } else {
            Capacity { fragmented: usable, stranded: left - usable, ..all }
        }
    }

    /// The capacity of all of the node's GPUs.
    pub fn capacity(&self) -> Capacity {
        let mut sum = Capacity::default();
        for position in 0..self.usage.len() {
            sum += self.capacity_of(position);
        }
        sum
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::resource::v1::DeviceTaint;
    use tessera_api::device_id::{Share, Strategy};
    use tessera_api::fixtures::h100_node;

    use super::*;
    use crate::Fleet;
    use crate::taints::GpuTaint;

    /// Allocated, free, fragmented, stranded and unavailable, in sevenths.
    fn sevenths(parts: &[Part], cpus: i64) -> [u32; 5] {
        let mut fleet = Fleet::default();
        fleet.set_gpus("n", &h100_node("n", 1));
        fleet.update("n", |node| {
            node.facts.allocatable = Resources { cpu_millis: cpus * 1000, memory_bytes: 1 << 40, pods: 9 };
            for &part in parts {
                node.take(0, part);
            }
        });
        fleet.node("n").unwrap().capacity().parts().map(|(_, gpus)| (gpus * 7.0).round() as u32)
    }

    #[test]
    fn room_that_nothing_can_take_is_stranded() {
        let share = |memory_mib, compute| Part::Share(Share { strategy: Strategy::Mps, memory_mib, compute });
        let three = |start| Part::Slice { profile: 9, start };
        assert_eq!(sevenths(&[], 8), [0, 7, 0, 0, 0]);
        assert_eq!(sevenths(&[], 0), [0, 0, 0, 7, 0]);
        assert_eq!(sevenths(&[three(4)], 8), [3, 0, 4, 0, 0]);
        assert_eq!(sevenths(&[three(0)], 8), [3, 0, 3, 1, 0]);
        assert_eq!(sevenths(&[share(11_600, 50)], 8), [1, 0, 6, 0, 0]);
        assert_eq!(sevenths(&[share(11_600, 100)], 8), [1, 0, 0, 6, 0]);
    }

    #[test]
    fn a_gpu_that_a_taint_keeps_requests_off_is_unavailable() {
        for (effect, free) in [("NoSchedule", 1.0), ("None", 2.0)] {
            let taint = DeviceTaint { key: "repair".into(), effect: effect.into(), ..Default::default() };
            let mut fleet = Fleet::default();
            fleet.set_gpus("n", &h100_node("n", 2));
            fleet.update("n", |node| {
                node.facts.allocatable = Resources { cpu_millis: 8000, memory_bytes: 1 << 40, pods: 9 };
                node.set_taints(vec![GpuTaint::new(0, Part::Whole, taint)]);
            });
            let capacity = fleet.node("n").unwrap().capacity();
            assert_eq!((capacity.free, capacity.unavailable), (free, 2.0 - free));
        }
    }
}
