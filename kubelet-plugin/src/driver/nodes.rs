//! Device nodes.
//!
//! A spec gives each node's numbers, so the runtime makes it in the container whether or not the node's `/dev` has
//! it. Numbers change when modules reload, so they are read from the kernel each time.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use anyhow::{Context, anyhow};

use super::Root;

/// A character device for a container.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceNode {
    pub path: String,
    pub major: u32,
    pub minor: u32,
}

/// The kernel's device numbers at one moment.
pub struct Nodes<'a> {
    root: &'a Root,
    devices: String,
}

/// The major of the first of `names` that `/proc/devices` lists among character devices.
fn major(devices: &str, names: &[&str]) -> Option<u32> {
    let lines =
        || devices.lines().take_while(|line| !line.starts_with("Block")).filter_map(|it| it.trim().split_once(' '));
    names.iter().find_map(|name| lines().find(|(_, listed)| listed == name)?.0.parse().ok())
}

impl<'a> Nodes<'a> {
    pub fn read(root: &'a Root) -> anyhow::Result<Self> {
        Ok(Nodes { root, devices: Self::proc_file(root, "proc/devices")? })
    }

    fn proc_file(root: &Root, path: &str) -> anyhow::Result<String> {
        let file = root.kernel_file(path).with_context(|| format!("the node has no /{path}"))?;
        fs::read_to_string(root.visible(&file)).with_context(|| format!("reading {}", file.display()))
    }

    fn numbered(&self, name: &str, drivers: &[&str], minor: u32) -> anyhow::Result<DeviceNode> {
        let module = drivers[0];
        let missing =
            || anyhow!("/dev/{name} cannot be made: the kernel has no {module}; run `modprobe {module}` on the node");
        Ok(DeviceNode {
            path: format!("/dev/{name}"),
            major: major(&self.devices, drivers).ok_or_else(missing)?,
            minor,
        })
    }

    fn existing(&self, name: &str) -> Option<DeviceNode> {
        let number = fs::metadata(self.root.visible(&self.root.kernel_file(format!("dev/{name}"))?)).ok()?.rdev();
        Some(DeviceNode {
            path: format!("/dev/{name}"),
            major: rustix::fs::major(number),
            minor: rustix::fs::minor(number),
        })
    }

    /// The nodes that every GPU program needs.
    pub fn common(&self) -> anyhow::Result<Vec<DeviceNode>> {
        let mut nodes = vec![
            self.numbered("nvidiactl", &["nvidia", "nvidiactl", "nvidia-frontend"], 255)?,
            self.numbered("nvidia-uvm", &["nvidia-uvm"], 0)?,
            self.numbered("nvidia-uvm-tools", &["nvidia-uvm"], 1)?,
        ];
        nodes.extend(self.existing("nvidia-modeset"));
        Ok(nodes)
    }

    /// The node of the GPU with this minor.
    pub fn gpu(&self, minor: u32) -> anyhow::Result<DeviceNode> {
        self.numbered(&format!("nvidia{minor}"), &["nvidia", "nvidia-frontend"], minor)
    }

    /// The DRM nodes of the GPU at a PCI address, if it has any.
    pub fn graphics(&self, address: &str) -> Vec<DeviceNode> {
        let folder = self.root.kernel_file(format!("sys/bus/pci/devices/{address}/drm"));
        let names = folder.map(|folder| self.root.names_in(&folder)).unwrap_or_default();
        names.iter().filter_map(|name| self.existing(&format!("dri/{name}"))).collect()
    }

    /// Makes the links in `/dev/char` that udev does not make for NVIDIA's nodes. Older runtimes allow a device to
    /// systemd by that link, and without it a container loses its GPU when systemd reloads.
    pub fn link_by_number(&self, nodes: &[DeviceNode]) {
        let Some(folder) = self.root.node_file("/dev/char").map(|it| self.root.visible(&it)) else { return };
        for node in nodes.iter().filter(|node| self.root.node_file(&node.path).is_some()) {
            // It is usually there already.
            let _ = symlink(node.path.replacen("/dev", "..", 1), folder.join(format!("{}:{}", node.major, node.minor)));
        }
    }

    /// The two capability nodes that open one MIG device.
    pub fn mig(&self, gpu_minor: u32, instance: u32, compute: u32) -> anyhow::Result<Vec<DeviceNode>> {
        let minors = Self::proc_file(self.root, "proc/driver/nvidia-caps/mig-minors")?;
        let node = |key: String| {
            let minor = minors.lines().find_map(|line| line.strip_prefix(&key)?.trim().parse().ok());
            let minor = minor.with_context(|| format!("/proc/driver/nvidia-caps/mig-minors does not list {key}"))?;
            self.numbered(&format!("nvidia-caps/nvidia-cap{minor}"), &["nvidia-caps"], minor)
        };
        let instance = format!("gpu{gpu_minor}/gi{instance}");
        [format!("{instance}/access"), format!("{instance}/ci{compute}/access")].into_iter().map(node).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn majors_come_from_character_devices_by_exact_name() {
        let devices = "Character devices:\n195 nvidia-frontend\n239 nvidia-uvm\n\nBlock devices:\n  8 nvidia-caps\n";
        assert_eq!(super::major(devices, &["nvidia", "nvidia-frontend"]), Some(195));
        assert_eq!(super::major(devices, &["nvidia-caps"]), None);
    }
}
