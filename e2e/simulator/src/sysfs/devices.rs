//! The PCI bus, IOMMU groups and VFIO in sysfs.

use std::path::{Path, PathBuf};

use super::action::{Action, Control};
use super::{Tree, iommu, vgpus};
use crate::pci::Part;
use crate::pci_function::DRIVERS;
use crate::spec::Virtualization;
use crate::state::{GpuState, State};

/// What says where the GPUs are, which nothing changes.
pub(crate) fn describe_fixed(state: &State) -> Tree {
    let mut tree = Tree::default();
    for gpu in &state.gpus {
        identity(&mut tree, gpu, Part::Gpu);
    }
    tree
}

/// All of `/sys`.
pub fn describe(state: &State) -> Tree {
    let mut tree = Tree::default();
    tree.store("bus/pci/drivers_probe", Control(Action::Probe));
    for driver in DRIVERS {
        tree.store(driver_folder(driver).join("bind"), Control(Action::Bind(driver)));
        tree.store(driver_folder(driver).join("unbind"), Control(Action::Unbind(driver)));
    }
    for (index, gpu) in state.gpus.iter().enumerate() {
        for part in Part::all(gpu) {
            identity(&mut tree, gpu, part);
            binding(&mut tree, gpu, index, part);
            iommu::join_group(&mut tree, state, &part.path(gpu), &part.address(gpu), part.group(index));
        }
        virtual_functions(&mut tree, gpu, index);
        vgpus::describe(&mut tree, state, index);
    }

    tree.show("module/nvidia_drm/parameters/modeset", if state.conditions.drm_modeset { "Y" } else { "N" });
    tree.folder("class/vfio");
    for (group, minor) in &state.vfio.groups {
        virtual_device(&mut tree, "vfio", &group.to_string(), state.majors.vfio_group, *minor);
    }
    virtual_device(&mut tree, "misc", "vfio", state.majors.misc, 196);
    virtual_device(&mut tree, "misc", "iommu", state.majors.misc, 122);
    tree
}

fn driver_folder(driver: &str) -> PathBuf {
    Path::new("bus/pci/drivers").join(driver)
}

fn identity(tree: &mut Tree, gpu: &GpuState, part: Part) {
    let path = part.path(gpu);
    let [vendor, device, class] = part.ids(gpu);
    tree.show(path.join("numa_node"), gpu.slot.numa_node);
    tree.show(path.join("vendor"), format!("{vendor:#06x}"));
    tree.show(path.join("device"), format!("{device:#06x}"));
    tree.show(path.join("class"), format!("{class:#08x}"));
    tree.link(format!("bus/pci/devices/{}", part.address(gpu)), path);
}

fn binding(tree: &mut Tree, gpu: &GpuState, index: usize, part: Part) {
    let path = part.path(gpu);
    let binding = part.binding(gpu);
    let forced = binding.driver_override.as_deref().unwrap_or("(null)");
    tree.setting(path.join("driver_override"), forced, Control(Action::Override(index, part)));
    if let Some(driver) = binding.driver.as_deref().map(driver_folder) {
        tree.link(path.join("driver"), &driver);
        tree.link(driver.join(part.address(gpu)), path);
    }
}

fn virtual_functions(tree: &mut Tree, gpu: &GpuState, index: usize) {
    let path = Part::Gpu.path(gpu);
    let count = gpu.functions.len() as u32;
    if gpu.virtualization != Virtualization::Guest {
        tree.setting(path.join("sriov_numvfs"), count, Control(Action::Functions(index)));
    }
    for function in 0..count {
        let own = Part::Virtual(function).path(gpu);
        tree.link(own.join("physfn"), &path);
        tree.link(path.join(format!("virtfn{function}")), own);
    }
}

fn virtual_device(tree: &mut Tree, class: &str, name: &str, major: u32, minor: u32) {
    let path = format!("devices/virtual/{class}/{name}");
    tree.show(format!("{path}/dev"), format!("{major}:{minor}"));
    tree.link(format!("class/{class}/{name}"), path);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sysfs::Node;
    use crate::{Fault, Spec};

    fn host(gpus: &str) -> State {
        State::new(&Spec { virtualization: Virtualization::Host, ..Spec::parse("n", gpus).unwrap() })
    }

    #[test]
    fn the_whole_tree_holds_the_fixed_one_and_every_link_reaches_a_folder() {
        for gpus in ["a10g", "a10g,t4,l4,h100"] {
            let mut state = host(gpus);
            Fault::Vgpu { gpu: 0, name: "A10-4Q".to_owned() }.apply(&mut state).unwrap();
            let tree = describe(&state);
            assert!(describe_fixed(&state).nodes().all(|(path, node)| tree.get(path) == Some(node)));
            for (path, node) in tree.nodes() {
                let Node::Link(target) = node else { continue };
                let ups = target.iter().take_while(|step| *step == "..").count();
                let end = path.ancestors().nth(ups + 1).unwrap().join(target.iter().skip(ups).collect::<PathBuf>());
                assert_eq!(tree.get(&end), Some(&Node::Folder), "{}", path.display());
            }
        }
    }

    #[test]
    fn the_a10g_shares_its_group_with_audio_and_a_bridge() {
        let tree = describe(&host("a10g,t4"));
        let members =
            |group: &str| tree.children(&Path::new("kernel/iommu_groups").join(group).join("devices")).count();
        assert_eq!(["10", "11", "100"].map(members), [3, 1, 1]);
    }
}
