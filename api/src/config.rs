//! The opaque config of claims and DeviceClasses: `GpuShare`, and NVIDIA's kinds.
//!
//! [`parse`] reads one entry. [`Configs`] holds all that apply to a claim and works out what a request gets.

mod fields;
mod parse;
mod resolve;

use std::collections::BTreeMap;

pub use parse::{FIELDS, parse};
pub use resolve::{Configs, ShareRequest};

/// One config entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Config {
    Share(GpuShare),
    /// `GpuConfig`.
    Gpu(Option<Sharing>),
    /// `MigDeviceConfig`.
    Mig(Option<Sharing>),
    /// `VfioDeviceConfig`.
    Vfio(Iommu),
}

/// Through which of the kernel's interfaces a virtual machine gets its device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Iommu {
    /// Use iommufd where the kernel has it.
    pub prefer_iommufd: bool,
    /// With iommufd, also hand over `/dev/iommu`.
    pub api_device: bool,
}

/// A request for part of a GPU. A field that is left out comes from the DeviceClass or `capacity.requests`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuShare {
    pub memory: Option<Memory>,
    pub compute: Option<u32>,
    pub strategy: Option<crate::device_id::Strategy>,
}

/// An amount of GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Memory {
    Mib(u32),
    /// Hundredths of a percent of the GPU's usable memory.
    BasisPoints(u32),
}

/// How the containers of one claim share its devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// With nvidia-smi's number for the interval; 0 is the default.
    TimeSlicing(u32),
    Mps(MpsLimits),
}

/// The limits of each MPS client.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MpsLimits {
    pub threads: Option<u32>,
    pub memory_mib: Option<u32>,
    /// By UUID, or by index among the devices that the config applies to.
    pub device_memory_mib: BTreeMap<String, u32>,
    /// The DeviceClass's limits, which the others cannot lift.
    pub ceiling: Option<Box<MpsLimits>>,
}

/// A config that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct ConfigError {
    /// The path of the field.
    pub field: String,
    /// What is wrong, and the fix.
    pub problem: String,
}

impl ConfigError {
    /// The error for the value of an object's own annotation.
    pub fn of_annotation(key: &str, problem: impl Into<String>) -> ConfigError {
        ConfigError { field: format!("metadata.annotations[{key}]"), problem: problem.into() }
    }
}

/// A user's text in quotes, cut short and with control characters escaped, so that it is fit for a message.
pub fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(40)];
    if shown.len() < text.len() { format!("{shown:?}...") } else { format!("{shown:?}") }
}

/// As `GpuShare.memory` takes it: `10Gi` or `12.5%`.
impl std::fmt::Display for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Memory::Mib(mib) => f.write_str(&crate::devices::in_words(mib)),
            Memory::BasisPoints(points) => write!(f, "{}%", f64::from(points) / 100.0),
        }
    }
}

impl Memory {
    /// The amount on a GPU with `usable_mib`.
    pub fn on(self, usable_mib: u32) -> u32 {
        match self {
            Memory::Mib(mib) => mib,
            Memory::BasisPoints(points) => ((u64::from(usable_mib) * u64::from(points) / 10_000) as u32).max(1),
        }
    }
}

fn lower(left: Option<u32>, right: Option<u32>) -> Option<u32> {
    left.into_iter().chain(right).min()
}

impl MpsLimits {
    /// The percentage of threads that a client may use.
    pub fn thread_limit(&self) -> Option<u32> {
        lower(self.threads, self.ceiling.as_ref().and_then(|ceiling| ceiling.threads))
    }

    /// The memory that a client may use on the device with this index and UUID.
    pub fn memory_limit(&self, index: usize, uuid: &str) -> Option<u32> {
        let by_device = &self.device_memory_mib;
        let own = by_device.get(uuid).or(by_device.get(&index.to_string())).copied().or(self.memory_mib);
        lower(own, self.ceiling.as_ref().and_then(|ceiling| ceiling.memory_limit(index, uuid)))
    }
}

#[cfg(test)]
mod tests;
