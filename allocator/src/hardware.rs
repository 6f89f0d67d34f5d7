//! What nodes of one kind have in common: their GPUs, less the UUIDs.
//!
//! A fleet has few kinds of node, so selectors are evaluated once for each kind and not once for each GPU.

use std::sync::OnceLock;

use k8s_openapi::api::resource::v1::Device;
use tessera_api::device_id::{Part, Strategy};
use tessera_api::devices::{ANY_SHARE, device};
use tessera_api::gpunode::{CHECK_MIG, CHECK_MPS, Gpu, GpuNodeStatus, MAX_GPUS};
use tessera_api::names::DRIVER;
use tessera_api::usage::Usage;

use crate::selector::DeviceView;

/// One bit for each GPU of a node.
pub type GpuSet = u64;

/// The positions of the GPUs in a set.
pub fn members(mut set: GpuSet) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        if set == 0 {
            return None;
        }
        let lowest = set.trailing_zeros() as usize;
        set &= set - 1;
        Some(lowest)
    })
}

/// The set of the GPUs at these positions.
pub fn set_of(positions: impl Iterator<Item = usize>) -> GpuSet {
    positions.fold(0, |set, position| set | 1 << position)
}

/// The GPUs of which nothing is taken.
pub fn free_gpus(usage: &[Usage]) -> GpuSet {
    set_of((0..usage.len()).filter(|&gpu| usage[gpu].is_free()))
}

/// Parts of one GPU that selectors cannot tell apart, such as the placements of a profile.
pub struct Listing {
    pub gpu: usize,
    pub parts: Vec<Part>,
    pub device: Device,
    pub view: DeviceView,
}

pub struct Hardware {
    pub id: u64,
    pub status: GpuNodeStatus,
    pub healthy: GpuSet,
    /// For each GPU, the others that it shares NVLink, a PCIe root and a NUMA node with.
    pub links: Vec<[GpuSet; 3]>,
    /// For each GPU, the first one that can stand in for it in any placement.
    pub twins: Vec<usize>,
    /// For each GPU, those of its model, itself included.
    pub same_model: Vec<GpuSet>,
    compute_slices: Vec<u32>,
    listings: OnceLock<Vec<Listing>>,
}

fn uuids(status: &mut GpuNodeStatus) -> impl Iterator<Item = &mut String> {
    status.gpus.iter_mut().flat_map(|gpu| {
        let devices = gpu.mig.iter_mut().flat_map(|mig| &mut mig.instances).flat_map(|instance| &mut instance.devices);
        std::iter::once(&mut gpu.uuid).chain(devices.map(|device| &mut device.uuid))
    })
}

/// Splits a node's status into what its kind has in common, and its UUIDs.
pub fn split(status: &GpuNodeStatus) -> (GpuNodeStatus, Vec<String>) {
    let gpus = status.gpus.iter().take(MAX_GPUS).cloned().collect();
    let mut common = GpuNodeStatus {
        driver: status.driver.clone(),
        partitionable: status.partitionable,
        gpus,
        checks: status
            .checks
            .iter()
            .filter(|check| [CHECK_MIG, CHECK_MPS].contains(&check.name.as_str()))
            .cloned()
            .collect(),
        ..Default::default()
    };
    // What can be offered is in `uses`, and the mode changes with every first and last slice.
    for mig in common.gpus.iter_mut().flat_map(|gpu| &mut gpu.mig) {
        mig.enabled = false;
    }
    let mut own = Vec::new();
    for (index, uuid) in uuids(&mut common).enumerate() {
        own.push(std::mem::replace(uuid, format!("GPU-{index}")));
    }
    (common, own)
}

/// The set of those of `gpus` that pass `test`.
fn gpus_where(gpus: &[Gpu], test: impl Fn(&Gpu) -> bool) -> GpuSet {
    set_of((0..gpus.len()).filter(|&position| test(&gpus[position])))
}

/// The other GPUs with which the one at `position` shares NVLink, a PCIe root and a NUMA node.
fn links_of(gpus: &[Gpu], position: usize) -> [GpuSet; 3] {
    let own = &gpus[position];
    let sets = [
        gpus_where(gpus, |other| own.nvlink_group.is_some() && own.nvlink_group == other.nvlink_group),
        gpus_where(gpus, |other| own.pcie_root.is_some() && own.pcie_root == other.pcie_root),
        gpus_where(gpus, |other| own.numa_node.is_some() && own.numa_node == other.numa_node),
    ];
    sets.map(|set| set & !(1 << position))
}

/// A GPU with these links, less everything that tells it from its twins.
fn anonymized(gpu: &Gpu, links: &[GpuSet; 3]) -> Gpu {
    let [_, on_same_root, _] = *links;
    // A PCIe root that a GPU has to itself is as much its own as its address.
    let pcie_root = gpu.pcie_root.clone().map(|root| if on_same_root == 0 { String::new() } else { root });
    Gpu { name: String::new(), uuid: String::new(), pci_bus_id: String::new(), pcie_root, ..gpu.clone() }
}

/// Whether two parts of a GPU are placements of one MIG profile, or slots of one vGPU type.
fn look_alike(left: &Part, right: &Part) -> bool {
    match (left, right) {
        (Part::Slice { profile: left, .. }, Part::Slice { profile: right, .. })
        | (Part::Vgpu { kind: left, .. }, Part::Vgpu { kind: right, .. }) => left == right,
        _ => false,
    }
}

impl Hardware {
    pub fn new(id: u64, status: GpuNodeStatus) -> Hardware {
        let gpus = &status.gpus;
        let links: Vec<_> = (0..gpus.len()).map(|position| links_of(gpus, position)).collect();
        let anonymous: Vec<Gpu> = gpus.iter().zip(&links).map(|(gpu, links)| anonymized(gpu, links)).collect();
        Hardware {
            id,
            healthy: gpus_where(gpus, |gpu| gpu.unhealthy.is_none()),
            twins: anonymous.iter().filter_map(|gpu| anonymous.iter().position(|other| other == gpu)).collect(),
            same_model: gpus
                .iter()
                .map(|own| gpus_where(gpus, |other| other.product_name == own.product_name))
                .collect(),
            compute_slices: gpus.iter().map(|gpu| gpu.mig.as_ref().map_or(1, |mig| mig.compute_slices())).collect(),
            links,
            status,
            listings: OnceLock::new(),
        }
    }

    pub fn gpus(&self) -> &[Gpu] {
        &self.status.gpus
    }

    /// The status with one node's UUIDs put back.
    pub fn identified(&self, own: &[String]) -> GpuNodeStatus {
        let mut status = self.status.clone();
        for (uuid, own) in uuids(&mut status).zip(own) {
            uuid.clone_from(own);
        }
        status
    }

    /// Everything that is offered, unhealthy GPUs included.
    pub fn listings(&self) -> &[Listing] {
        self.listings.get_or_init(|| {
            let mut listings = Vec::new();
            for (index, gpu) in self.gpus().iter().enumerate() {
                let mut parts = gpu.offered_parts();
                if gpu.offers_shares(Strategy::Mps) || gpu.offers_shares(Strategy::TimeSlicing) {
                    parts.push(ANY_SHARE);
                }
                for parts in parts.chunk_by(look_alike) {
                    let device = device(&self.status.driver, gpu, parts[0]);
                    listings.push(Listing {
                        gpu: index,
                        parts: parts.to_vec(),
                        view: DeviceView::new(DRIVER, &device),
                        device,
                    });
                }
            }
            listings
        })
    }

    /// How much of a GPU `part` is: by compute slices for MIG, by memory for a share or a vGPU.
    pub fn size(&self, gpu: usize, part: Part) -> f64 {
        self.gpus()[gpu].size_of(part)
    }

    /// How much of a GPU is free, in the same terms.
    pub fn free(&self, gpu: usize, usage: &Usage) -> f64 {
        if usage.whole || usage.statics != 0 {
            return 0.0;
        }
        if usage.vgpus != 0 {
            return (1.0 - f64::from(usage.vgpus.count_ones()) * self.gpus()[gpu].size_of_vgpu(usage.vgpu_mib))
                .max(0.0);
        }
        let sliced = f64::from(usage.compute_slices) / f64::from(self.compute_slices[gpu]);
        (1.0 - sliced - f64::from(usage.share_mib) / f64::from(self.gpus()[gpu].usable_mib.max(1))).max(0.0)
    }

    /// How much of the healthy GPUs is free, in GPUs.
    pub fn total_free(&self, usage: &[Usage]) -> f64 {
        members(self.healthy).map(|gpu| self.free(gpu, &usage[gpu])).sum()
    }
}
