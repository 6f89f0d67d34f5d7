//! Device nodes.
//!
//! A spec gives each node's numbers, so the runtime makes it in the container whether or not the node's `/dev` has
//! it. Numbers change when modules reload, so they are read from the kernel each time.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, anyhow};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::{Root, Sysfs};
use crate::host::cdi::DeviceNode;
use crate::settings::Extra;

/// The kernel's device numbers at one moment.
pub struct Nodes<'a> {
    root: &'a Root,
    devices: String,
}

/// The major of the first of `names` that `/proc/devices` lists among character devices.
fn major(devices: &str, names: &[&str]) -> Option<u32> {
    let lines =
        || devices.lines().take_while(|line| !line.starts_with("Block")).filter_map(|line| line.trim().split_once(' '));
    names.iter().find_map(|name| lines().find(|(_, listed)| listed == name)?.0.parse().ok())
}

/// Makes the node unless it is there with its numbers, and the link in `/dev/char` that udev does not make for NVIDIA's.
/// Older runtimes allow a device to systemd by that link, and without it a container loses its GPU when systemd reloads.
fn make_in(dev: &Path, node: &DeviceNode) -> io::Result<()> {
    let name = node.path.trim_start_matches("/dev/");
    let path = dev.join(name);
    let number = makedev(node.major, node.minor);
    if !fs::metadata(&path).is_ok_and(|found| found.rdev() == number) {
        fs::create_dir_all(path.parent().unwrap_or(dev))?;
        let draft = path.with_extension("tessera");
        crate::storage::remove(&draft)?;
        mknodat(CWD, &draft, FileType::CharacterDevice, Mode::empty(), number)?;
        // These are the modes that NVIDIA's own tools give.
        fs::set_permissions(
            &draft,
            fs::Permissions::from_mode(if name.starts_with("nvidia-caps/") { 0o444 } else { 0o666 }),
        )?;
        fs::rename(draft, path)?;
    }
    match symlink(Path::new("..").join(name), dev.join(format!("char/{}:{}", node.major, node.minor))) {
        // A node with no such folder has no systemd.
        Err(error) if matches!(error.kind(), io::ErrorKind::AlreadyExists | io::ErrorKind::NotFound) => Ok(()),
        other => other,
    }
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
        let names = Sysfs::of(self.root).names(Sysfs::device(address).join("drm"));
        names.iter().filter_map(|name| self.existing(&format!("dri/{name}"))).collect()
    }

    /// The nodes of another kernel module, as far as the node has them.
    pub fn extra(&self, kind: Extra) -> Vec<DeviceNode> {
        kind.names(self.root).iter().filter_map(|name| self.existing(name)).collect()
    }

    /// Makes those of `nodes` that the node's own `/dev` lacks. For a pod with a user namespace the runtime cannot make
    /// a device node, and mounts the node's.
    pub fn make_on_node<'n>(&self, nodes: impl Iterator<Item = &'n DeviceNode>) {
        let dev = self.root.visible(Path::new("/dev"));
        for node in nodes {
            if let Err(error) = make_in(&dev, node) {
                tracing::debug!("pods with hostUsers: false will lack {}: {error}", node.path);
            }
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
