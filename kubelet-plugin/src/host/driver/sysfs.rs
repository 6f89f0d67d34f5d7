//! PCI devices in sysfs. Its links are relative, so they hold under the plugin's mount of the node's root.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::Root;
use crate::host::cdi::DeviceNode;
use crate::storage::names_in;

pub struct Sysfs(PathBuf);

impl Sysfs {
    pub fn of(root: &Root) -> Sysfs {
        let folder = root.kernel_file("sys/bus/pci").and_then(|pci| Some(pci.parent()?.parent()?.to_owned()));
        Sysfs(root.visible(&folder.unwrap_or("/sys".into())))
    }

    /// The folder of the device at a PCI address.
    pub fn device(address: &str) -> PathBuf {
        Path::new("bus/pci/devices").join(address)
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.0.join(path).exists()
    }

    /// An attribute, without its line end.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(fs::read_to_string(self.0.join(path)).ok()?.trim().to_owned())
    }

    /// The kernel acts on each write by itself, so a value goes in one.
    pub fn write(&self, path: impl AsRef<Path>, value: &str) -> anyhow::Result<()> {
        let file = OpenOptions::new().write(true).open(self.0.join(&path));
        let written = file.and_then(|mut file| file.write_all(format!("{value}\n").as_bytes()));
        written.with_context(|| format!("writing {value:?} to /sys/{}", path.as_ref().display()))
    }

    pub fn names(&self, folder: impl AsRef<Path>) -> Vec<String> {
        names_in(&self.0.join(folder))
    }

    /// The name of what a link leads to, such as a driver, an IOMMU group or a virtual function.
    pub fn target(&self, link: impl AsRef<Path>) -> Option<String> {
        Some(fs::read_link(self.0.join(link)).ok()?.file_name()?.to_str()?.into())
    }

    /// The device node `path`, whose numbers are in the `dev` of `folder`.
    pub fn node(&self, folder: impl AsRef<Path>, path: String) -> anyhow::Result<DeviceNode> {
        let numbers = self.read(folder.as_ref().join("dev")).and_then(|text| {
            let (major, minor) = text.split_once(':')?;
            major.parse().ok().zip(minor.parse().ok())
        });
        let (major, minor) = numbers.with_context(|| format!("the kernel has no {path}"))?;
        Ok(DeviceNode { path, major, minor })
    }

    /// The PCIe root and NUMA node of the device at a PCI address.
    pub fn position(&self, address: &str) -> (Option<String>, Option<u32>) {
        let path = fs::read_link(self.0.join(Sysfs::device(address))).unwrap_or_default();
        let root =
            path.iter().filter_map(|part| part.to_str()).find(|part| part.starts_with("pci") && part.contains(':'));
        (root.map(String::from), self.read(Sysfs::device(address).join("numa_node")).and_then(|text| text.parse().ok()))
    }
}
