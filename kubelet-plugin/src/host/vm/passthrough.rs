//! Moves a GPU and the rest of its IOMMU group between their own drivers and vfio-pci.
//!
//! The way back needs no memory of the old drivers: with the override cleared, the kernel probes for them.

use std::os::unix::fs::symlink;

use anyhow::ensure;
use tessera_api::gpunode::Check;

use crate::host::driver::{Root, Sysfs, release_of};
use crate::settings::Host;
use crate::storage;

const VFIO: &str = "vfio-pci";
const NVIDIA: &str = "nvidia";
/// The PCI class of bridges, which stay on their driver.
const BRIDGE: &str = "0x0604";
/// The first driver that takes a GPU from nvidia-drm when it is unbound. Earlier ones wait for good.
const DETACHES_DRM: [u32; 2] = [580, 105];

fn driver(sysfs: &Sysfs, address: &str) -> Option<String> {
    sysfs.target(Sysfs::device(address).join("driver"))
}

/// The devices that must be on vfio-pci before the group can be opened.
fn members(sysfs: &Sysfs, address: &str) -> Vec<String> {
    let is_bridge = |member: &String| {
        sysfs.read(Sysfs::device(member).join("class")).is_some_and(|class| class.starts_with(BRIDGE))
    };
    sysfs
        .names(Sysfs::device(address).join("iommu_group/devices"))
        .into_iter()
        .filter(|member| !is_bridge(member))
        .collect()
}

pub fn is_on_nvidia(sysfs: &Sysfs, address: &str) -> bool {
    driver(sysfs, address).as_deref() == Some(NVIDIA)
}

pub fn is_bound(sysfs: &Sysfs, address: &str) -> bool {
    let members = members(sysfs, address);
    !members.is_empty() && members.iter().all(|member| driver(sysfs, member).as_deref() == Some(VFIO))
}

/// What keeps the GPU from being passed through.
pub fn obstacle(sysfs: &Sysfs, address: &str, driver_version: &str) -> Option<Check> {
    let warning = |message: String, fix: &str| Some(Check::warning("passthrough", message, fix));
    let card = |address: &str| address.split('.').next().map(String::from);
    let members = members(sysfs, address);
    if members.is_empty() {
        warning(
            "the node has no IOMMU".into(),
            "turn it on in the firmware, and boot with intel_iommu=on or amd_iommu=on",
        )
    } else if !sysfs.has(format!("bus/pci/drivers/{VFIO}")) {
        warning("the kernel has no vfio-pci".into(), "run `modprobe vfio-pci`, and list it in /etc/modules-load.d")
    } else if let Some(other) = members.iter().find(|member| card(member) != card(address)) {
        warning(
            format!("{address} shares its IOMMU group with {other}"),
            "turn on ACS in the firmware, or move the card",
        )
    } else if sysfs.read(Sysfs::device(address).join("sriov_numvfs")).is_some_and(|count| count != "0") {
        warning(
            format!("{address} has virtual functions"),
            "turn them off with `sriov-manage -d`, or use the GPU for vGPUs",
        )
    } else if release_of(driver_version) < DETACHES_DRM
        && sysfs.read("module/nvidia_drm/parameters/modeset").as_deref() == Some("Y")
    {
        warning(
            "nvidia-drm runs with modeset=1, and this driver then never lets go of a GPU".into(),
            "load nvidia-drm with modeset=0, or upgrade the driver to 580.105 or later",
        )
    } else {
        None
    }
}

/// The override comes first, so that the old driver cannot take the device back.
pub fn bind(sysfs: &Sysfs, address: &str) -> anyhow::Result<()> {
    for member in members(sysfs, address).iter().filter(|member| driver(sysfs, member).as_deref() != Some(VFIO)) {
        sysfs.write(Sysfs::device(member).join("driver_override"), VFIO)?;
        if driver(sysfs, member).is_some() {
            sysfs.write(Sysfs::device(member).join("driver/unbind"), member)?;
        }
        sysfs.write(format!("bus/pci/drivers/{VFIO}/bind"), member)?;
    }
    Ok(())
}

pub fn unbind(sysfs: &Sysfs, address: &str) -> anyhow::Result<()> {
    let members = members(sysfs, address);
    for member in &members {
        sysfs.write(Sysfs::device(member).join("driver_override"), "")?;
        if driver(sysfs, member).as_deref() == Some(VFIO) {
            sysfs.write(Sysfs::device(member).join("driver/unbind"), member)?;
        }
    }
    for member in &members {
        if driver(sysfs, member).is_none() {
            sysfs.write("bus/pci/drivers_probe", member)?;
        }
    }
    // A probe that finds no driver is no error.
    ensure!(
        members.is_empty() || is_on_nvidia(sysfs, address),
        "NVIDIA's driver did not take {address} back; is its module loaded?"
    );
    Ok(())
}

/// Where nvidia-persistenced runs, NVML asks it to change the mode. In the plugin's image, the daemon's folder is a
/// link to the link that is made here.
pub fn reach_persistence_daemon(root: &Root, host: &Host) -> anyhow::Result<()> {
    let link = host.run_dir.join("persistenced");
    storage::remove(&link)?;
    if let Some(folder) = root.kernel_file("run/nvidia-persistenced") {
        symlink(root.visible(&folder), link)?;
    }
    Ok(())
}
