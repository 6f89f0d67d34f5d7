//! Made-up nodes for tests, benchmarks and offline checks. The programs take geometry from NVML, never from here.

use crate::device_id::gpu_name;
use crate::gpunode::{Driver, Gpu, GpuNodeStatus, Use};
use crate::mig::{Capacity, Mig, MigDevice, Profile, StaticInstance};
use crate::vgpu::VgpuType;

fn h100_profiles() -> Vec<Profile> {
    let profile = |id, name: &str, compute_slices, memory_slices, starts: &[u32], max_instances, memory_mib| Profile {
        id,
        name: name.into(),
        compute_slices,
        memory_slices,
        starts: starts.to_vec(),
        max_instances,
        capacity: Capacity { memory_mib, ofa_engines: if id == 20 || id == 0 { 1 } else { 0 }, ..Default::default() },
    };
    vec![
        profile(19, "1g.10gb", 1, 1, &[0, 1, 2, 3, 4, 5, 6], 7, 9984),
        profile(20, "1g.10gb+me", 1, 1, &[0, 1, 2, 3, 4, 5, 6], 1, 9984),
        profile(15, "1g.20gb", 1, 2, &[0, 2, 4, 6], 4, 20096),
        profile(14, "2g.20gb", 2, 2, &[0, 2, 4], 3, 20096),
        profile(9, "3g.40gb", 3, 4, &[0, 4], 2, 40448),
        profile(5, "4g.40gb", 4, 4, &[0], 1, 40448),
        profile(0, "7g.80gb", 7, 8, &[0], 1, 81152),
    ]
}

/// A node of H100s on one NVSwitch, two to a PCIe root and four to a NUMA node, open to every use by containers.
pub fn h100_node(node: &str, gpus: u32) -> GpuNodeStatus {
    let gpu = |index: u32| {
        let pci_bus_id = format!("0000:{:02x}:00.0", 0x10 + index);
        Gpu {
            name: gpu_name(&pci_bus_id),
            uuid: format!("GPU-{node}-{index}"),
            product_name: "NVIDIA H100 80GB HBM3".into(),
            brand: "Nvidia".into(),
            architecture: "Hopper".into(),
            compute_capability: "9.0".into(),
            memory_mib: 81559,
            usable_mib: 81079,
            pci_bus_id,
            pcie_root: Some(format!("pci0000:{:02x}", index / 2)),
            numa_node: Some(index / 4),
            nvlink_group: Some(0),
            mig: Some(Mig { profiles: h100_profiles(), ..Default::default() }),
            uses: Use::CONTAINERS.to_vec(),
            offers_instances: true,
            ..Default::default()
        }
    };
    let driver = Driver { version: "580.178.04".into(), cuda_version: "13.0".into() };
    GpuNodeStatus { driver, gpus: (0..gpus).map(gpu).collect(), ..Default::default() }
}

/// A node whose one GPU offers every kind of device, each with every attribute that it can have.
pub fn every_kind() -> GpuNodeStatus {
    let mut node = h100_node("sample", 1);
    let vgpu = |(id, name, memory_mib, max_instances): (u32, &str, u32, u32)| VgpuType {
        id,
        name: name.into(),
        memory_mib,
        max_instances,
    };
    let gpu = &mut node.gpus[0];
    gpu.uses = Use::ALL.to_vec();
    gpu.addressing_mode = Some("HMM".into());
    gpu.pci_device_id = Some("0x2330".into());
    gpu.vgpu_types = [(1, "H100-20C", 20480, 4), (2, "H100-20Q", 20480, 4), (3, "H100-40C", 40960, 2)].map(vgpu).into();
    let devices = vec![MigDevice { id: 0, uuid: "MIG-sample".into(), compute_slices: 1, multiprocessors: 16 }];
    gpu.mig.get_or_insert_default().instances.push(StaticInstance { profile_id: 19, start: 6, devices });
    node
}
