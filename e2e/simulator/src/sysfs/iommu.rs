//! IOMMU groups and VFIO devices in sysfs, for PCI functions and mediated devices alike.

use std::path::{Path, PathBuf};

use super::Tree;
use crate::state::State;

/// Puts the device at `path` in its IOMMU group, and gives it its VFIO device if it has one.
pub(super) fn join_group(tree: &mut Tree, state: &State, path: &Path, name: &str, group: u32) {
    let group = PathBuf::from(format!("kernel/iommu_groups/{group}"));
    tree.link(group.join("devices").join(name), path);
    tree.link(path.join("iommu_group"), group);
    if let Some(minor) = state.vfio.devices.get(name) {
        let device = path.join(format!("vfio-dev/vfio{minor}"));
        tree.show(device.join("dev"), format!("{}:{minor}", state.majors.vfio_device));
        tree.link(format!("class/vfio-dev/vfio{minor}"), device);
    }
}
