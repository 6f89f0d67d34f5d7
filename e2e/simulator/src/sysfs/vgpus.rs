//! A host's vGPUs in sysfs: mediated devices, or NVIDIA's own files on each virtual function.

use std::fmt::Write;

use super::action::{Action, Control};
use super::{Tree, iommu};
use crate::pci::Part;
use crate::state::{GpuState, State};
use crate::vgpu;
use crate::vgpu_types::Framework;

pub(super) fn describe(tree: &mut Tree, state: &State, index: usize) {
    let gpu = &state.gpus[index];
    for parent in vgpu::parents(gpu) {
        match (vgpu::framework(gpu), parent) {
            (Some(Framework::VendorVfio), Some(function)) => vendor_files(tree, gpu, index, function),
            _ => mdev_parent(tree, state, index, parent),
        }
    }
}

fn vendor_files(tree: &mut Tree, gpu: &GpuState, index: usize, function: u32) {
    let folder = Part::Virtual(function).path(gpu).join("nvidia");
    let mut creatable = "ID    : vGPU Name".to_owned();
    for kind in vgpu::supported(gpu).filter(|kind| vgpu::available(gpu, Some(function), *kind) > 0) {
        let _ = write!(creatable, "\n{:<5} : {}", kind.id, kind.name());
    }
    tree.show(folder.join("creatable_vgpu_types"), creatable);
    let current = vgpu::on_function(gpu, function).and_then(|made| vgpu::named(gpu, &made.type_name));
    let control = Control(Action::CurrentType(index, function));
    tree.setting(folder.join("current_vgpu_type"), current.map_or(0, |kind| kind.id), control);
}

fn mdev_parent(tree: &mut Tree, state: &State, index: usize, parent: Option<u32>) {
    let gpu = &state.gpus[index];
    let part = parent.map_or(Part::Gpu, Part::Virtual);
    let path = part.path(gpu);
    tree.link(format!("class/mdev_bus/{}", part.address(gpu)), &path);
    tree.folder("bus/mdev/devices");
    for kind in vgpu::supported(gpu) {
        let folder = path.join(format!("mdev_supported_types/nvidia-{}", kind.id));
        tree.show(folder.join("name"), kind.name());
        tree.show(folder.join("description"), kind.description());
        tree.show(folder.join("available_instances"), vgpu::available(gpu, parent, kind));
        tree.show(folder.join("device_api"), "vfio-pci");
        tree.store(folder.join("create"), Control(Action::Create { gpu: index, parent, id: kind.id }));
        tree.folder(folder.join("devices"));

        let made = gpu.vgpus.iter().filter(|made| made.function == parent && made.type_name == kind.short_name());
        for uuid in made.filter_map(|made| made.uuid.as_ref()) {
            let device = path.join(uuid);
            tree.store(device.join("remove"), Control(Action::Remove(index, uuid.clone())));
            tree.link(device.join("mdev_type"), &folder);
            tree.link(folder.join("devices").join(uuid), &device);
            tree.link(format!("bus/mdev/devices/{uuid}"), &device);
            if let Some(group) = state.vfio.mdev_group(uuid) {
                iommu::join_group(tree, state, &device, uuid, group);
            }
        }
    }
}
