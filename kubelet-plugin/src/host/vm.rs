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
        if let Some(node) = sysfs.names(&own).pop().filter(|_| vm.iommufd).and_then(named) {
            return [Ok(node)]
                .into_iter()
                .chain(vm.api_device.then(|| sysfs.node(IOMMUFD, "/dev/iommu".into())))
                .collect();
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
    (gpu.pci_device_id, gpu.iommufd) = (sysfs.read(Sysfs::device(&gpu.pci_bus_id).join("device")), sysfs.has(IOMMUFD));
    let functions = if gpu.vgpu_types.is_empty() { 0 } else { vgpu::functions(sysfs, &gpu.pci_bus_id).len() as u32 };
    gpu.vgpu_types
        .iter_mut()
        .filter(|_| functions > 0)
        .for_each(|it| it.max_instances = it.max_instances.min(functions));
    let foreign = (!gpu.vgpu_types.is_empty()).then(|| vgpu::foreign(sysfs, &gpu.pci_bus_id, own_vgpus)).flatten();
    let of_passthrough = passthrough::obstacle(sysfs, &gpu.pci_bus_id, driver_version).or(foreign.clone());
    let of_vgpus = vgpu::obstacle(sysfs, gpu).or(foreign);
    observed.obstacles = [(Use::Vfio, of_passthrough), (Use::Vgpu, of_vgpus)]
        .into_iter()
        .filter_map(|(it, why)| Some((it, why?)))
        .collect();
}
