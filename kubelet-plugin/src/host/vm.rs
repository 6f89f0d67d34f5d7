//! GPUs for virtual machines, through sysfs: a whole GPU on vfio-pci, or a vGPU.

pub mod metadata;
pub mod passthrough;
pub mod vgpu;

use std::path::{Path, PathBuf};

use anyhow::Context;
use tessera_api::gpunode::Use;

use crate::host::cdi::DeviceNode;
use crate::host::driver::Sysfs;
use crate::host::nvml::Observed;
use crate::record::Vm;

const IOMMUFD: &str = "class/misc/iommu";

/// What the virtual machine's monitor opens.
#[derive(Clone, Debug, PartialEq)]
pub enum Handover {
    /// The PCI function at this address: the GPU, or one of its virtual functions.
    Function(String),
    /// The mediated device with this UUID.
    Mediated(String),
}

impl Handover {
    fn folder(&self) -> PathBuf {
        match self {
            Handover::Function(address) => Sysfs::device(address),
            Handover::Mediated(uuid) => Path::new("bus/mdev/devices").join(uuid),
        }
    }

    /// A group's node is of no use without `/dev/vfio/vfio`, which by itself opens nothing.
    pub fn nodes(&self, sysfs: &Sysfs, vm: &Vm) -> anyhow::Result<Vec<DeviceNode>> {
        let own = self.folder().join("vfio-dev");
        let named = |name: String| sysfs.node(own.join(&name), format!("/dev/vfio/devices/{name}")).ok();
        // A kernel can have iommufd and still give devices no node of their own.
        if vm.iommufd
            && let Some(node) = sysfs.names(&own).pop().and_then(named)
        {
            let mut nodes = vec![node];
            if vm.api_device {
                nodes.push(sysfs.node(IOMMUFD, "/dev/iommu".into())?);
            }
            return Ok(nodes);
        }
        let group = sysfs.target(self.folder().join("iommu_group")).context("the device has no IOMMU group")?;
        Ok(vec![
            sysfs.node(format!("class/vfio/{group}"), format!("/dev/vfio/{group}"))?,
            sysfs.node("class/misc/vfio", "/dev/vfio/vfio".into())?,
        ])
    }
}

/// Adds what sysfs says of the GPU's fitness for virtual machines. Tessera has made `own_vgpus` on it.
pub fn observe(sysfs: &Sysfs, observed: &mut Observed, own_vgpus: usize, driver_version: &str) {
    let gpu = &mut observed.gpu;
    gpu.pci_device_id = sysfs.read(Sysfs::device(&gpu.pci_bus_id).join("device"));
    gpu.iommufd = sysfs.has(IOMMUFD);
    let mut foreign = None;
    if !gpu.vgpu_types.is_empty() {
        // With SR-IOV each vGPU takes a virtual function.
        let functions = vgpu::functions(sysfs, &gpu.pci_bus_id).len() as u32;
        if functions > 0 {
            for vgpu_type in &mut gpu.vgpu_types {
                vgpu_type.max_instances = vgpu_type.max_instances.min(functions);
            }
        }
        foreign = vgpu::foreign(sysfs, &gpu.pci_bus_id, own_vgpus);
    }
    let of_passthrough = passthrough::obstacle(sysfs, &gpu.pci_bus_id, driver_version).or(foreign.clone());
    let of_vgpus = vgpu::obstacle(sysfs, gpu).or(foreign);
    observed.obstacles.clear();
    observed.obstacles.extend(of_passthrough.map(|check| (Use::Vfio, check)));
    observed.obstacles.extend(of_vgpus.map(|check| (Use::Vgpu, check)));
}
