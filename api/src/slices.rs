//! The ResourceSlices of one node's pool.
//!
//! With partitionable devices each MIG GPU gets a counter set with one counter for each bit of a footprint. Slices
//! are filled with whole GPUs in order, because before 1.36 kube-scheduler keeps to an order only within a slice.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{
    Counter, CounterSet, Device, DeviceCounterConsumption, DeviceTaint, ResourcePool, ResourceSlice, ResourceSliceSpec,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::Resource;
use kube::core::ObjectMeta;

use crate::device_id::{DeviceId, Part};
use crate::devices::{device, is_published};
use crate::gpunode::{Gpu, GpuNodeStatus};
use crate::mig::{Footprint, Mig};
use crate::names::{DRIVER, LABEL_PUBLISHED, TAINT_UNHEALTHY, object_name};

const MAX_DEVICES: usize = 64;
/// Kubernetes 1.34 allows this many counters in a slice.
const MAX_INLINE_COUNTERS: usize = 32;
/// Later versions allow this many counter sets in a slice.
const MAX_COUNTER_SETS: usize = 8;

/// How a server wants partitionable devices. No layout suits both 1.34 and later versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The server drops counters, so placements are not published.
    Plain,
    /// Kubernetes 1.34: counters in the slice of the devices that consume them.
    Inline,
    /// Kubernetes 1.35 and later: counters in slices of their own.
    Split,
}

impl Layout {
    /// The layout for Kubernetes `1.<minor>`, if it keeps counters.
    pub fn partitionable(minor: u32) -> Layout {
        if minor <= 34 { Layout::Inline } else { Layout::Split }
    }
}

#[derive(Default)]
struct Content {
    devices: Vec<Device>,
    sets: Vec<CounterSet>,
}

impl Content {
    fn has_room_for(&self, other: &Content) -> bool {
        let counters: usize = self.sets.iter().chain(&other.sets).map(|set| set.counters.len()).sum();
        let fits = self.devices.len() + other.devices.len() <= MAX_DEVICES && counters <= MAX_INLINE_COUNTERS;
        fits || self.devices.is_empty()
    }
}

fn counters(mig: &Mig, footprint: Footprint) -> BTreeMap<String, Counter> {
    let bits = (0..Footprint::BITS as usize).filter(|bit| footprint & 1 << bit != 0);
    bits.map(|bit| (mig.name_of_bit(bit), Counter { value: Quantity("1".into()) })).collect()
}

/// The taint on the devices of an unhealthy GPU.
pub fn unhealthy_taint() -> DeviceTaint {
    DeviceTaint { key: TAINT_UNHEALTHY.into(), effect: "NoSchedule".into(), ..Default::default() }
}

fn content(status: &GpuNodeStatus, gpu: &Gpu, layout: Layout, taints: bool, prepared: &BTreeSet<DeviceId>) -> Content {
    let partitionable = layout != Layout::Plain;
    let mut parts = if gpu.unhealthy.is_none() || taints { gpu.offered_parts() } else { Vec::new() };
    if !parts.is_empty() {
        // kube-scheduler charges counters only for listed devices, so one in use stays while its neighbours do.
        let in_use = prepared.iter().filter(|id| id.gpu == gpu.name && !parts.contains(&id.part));
        let kept: Vec<Part> = in_use.map(|id| id.part).collect();
        parts.extend(kept);
    }
    parts.retain(|&part| is_published(part, partitionable));
    let has_slices = parts.iter().any(|part| matches!(part, Part::Slice { .. }));
    let mig = if has_slices { gpu.mig.as_ref() } else { None };
    let devices = parts.iter().map(|&part| {
        let footprint = match part {
            Part::Whole => mig.map(|mig| mig.extent()),
            Part::Slice { start, .. } => {
                mig.zip(gpu.profile_of(part)).map(|(mig, profile)| mig.footprint(profile, start))
            }
            _ => None,
        };
        let consumes_counters = mig.zip(footprint).map(|(mig, footprint)| {
            let counter_set = gpu.name.clone();
            vec![DeviceCounterConsumption { counter_set, counters: counters(mig, footprint), ..Default::default() }]
        });
        let taints = if gpu.unhealthy.is_some() { Some(vec![unhealthy_taint()]) } else { None };
        Device { consumes_counters, taints, ..device(&status.driver, gpu, part) }
    });
    let set = mig.map(|mig| CounterSet { name: gpu.name.clone(), counters: counters(mig, mig.extent()) });
    Content { devices: devices.collect(), sets: set.into_iter().collect() }
}

/// The node's slices at generation 1. An unhealthy GPU is tainted where the server keeps `taints`, and left out
/// elsewhere. `prepared` holds the devices that are in use on the node. There is always at least one slice.
pub fn pool(
    node: &Node,
    status: &GpuNodeStatus,
    layout: Layout,
    taints: bool,
    prepared: &BTreeSet<DeviceId>,
) -> Vec<ResourceSlice> {
    let mut contents = vec![Content::default()];
    let mut split_sets = Vec::new();
    for gpu in &status.gpus {
        let mut next = content(status, gpu, layout, taints, prepared);
        if layout == Layout::Split {
            split_sets.append(&mut next.sets);
        }
        match contents.last_mut().filter(|last| last.has_room_for(&next)) {
            Some(last) => {
                last.devices.append(&mut next.devices);
                last.sets.append(&mut next.sets);
            }
            None => contents.push(next),
        }
    }
    contents.extend(split_sets.chunks(MAX_COUNTER_SETS).map(|sets| Content { devices: vec![], sets: sets.to_vec() }));

    let name = node.metadata.name.clone().unwrap_or_default();
    let uid: String = node.metadata.uid.iter().flat_map(|uid| uid.chars()).take(8).collect();
    let resource_slice_count = contents.len() as i64;
    let slice = |(index, content): (usize, Content)| ResourceSlice {
        metadata: ObjectMeta {
            name: Some(object_name(&name, &format!("tessera-{uid}-{index:02}"))),
            labels: Some([(LABEL_PUBLISHED.into(), "true".into())].into()),
            owner_references: node.owner_ref(&()).map(|owner| vec![owner]),
            ..Default::default()
        },
        spec: ResourceSliceSpec {
            driver: DRIVER.into(),
            node_name: Some(name.clone()),
            pool: ResourcePool { name: name.clone(), generation: 1, resource_slice_count },
            devices: Some(content.devices).filter(|devices| !devices.is_empty()),
            shared_counters: Some(content.sets).filter(|sets| !sets.is_empty()),
            ..Default::default()
        },
    };
    contents.into_iter().enumerate().map(slice).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures;
    use crate::gpunode::Use;

    /// Devices and counter sets in each slice.
    fn sizes(status: &GpuNodeStatus, layout: Layout, prepared: &[DeviceId]) -> Vec<(usize, usize)> {
        let slices = pool(&Node::default(), status, layout, false, &prepared.iter().cloned().collect());
        assert!(slices.iter().all(|slice| slice.spec.pool.resource_slice_count == slices.len() as i64));
        let size = |spec: &ResourceSliceSpec| {
            (spec.devices.as_ref().map_or(0, Vec::len), spec.shared_counters.as_ref().map_or(0, Vec::len))
        };
        slices.iter().map(|slice| size(&slice.spec)).collect()
    }

    #[test]
    fn each_layout_keeps_to_its_servers_limits() {
        let status = fixtures::h100_node("n", 8);
        assert_eq!(sizes(&status, Layout::Plain, &[]), [(8, 0)]);
        assert_eq!(sizes(&status, Layout::Inline, &[]), [(52, 2); 4]);
        assert_eq!(sizes(&status, Layout::Split, &[]), [(52, 0), (52, 0), (52, 0), (52, 0), (0, 8)]);
    }

    #[test]
    fn a_placement_in_use_stays_listed_until_its_gpu_is_withdrawn() {
        let mut status = fixtures::h100_node("n", 1);
        let in_use = [status.gpus[0].device_id(Part::Slice { profile: 19, start: 6 })];
        status.gpus[0].uses = vec![Use::Whole];
        assert_eq!(sizes(&status, Layout::Inline, &in_use), [(2, 1)]);
        assert_eq!(sizes(&status, Layout::Inline, &[]), [(1, 0)]);
        status.gpus[0].unhealthy = Some("lost".into());
        assert_eq!(sizes(&status, Layout::Inline, &in_use), [(0, 0)]);
    }
}
