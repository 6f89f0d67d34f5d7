//! The `GpuNode` resource: one for each node, named after it.
//!
//! The administrator's wishes are in the spec. The plugin writes the status, which is all that the controller knows
//! about the node's hardware.
//!
//! Reading leaves out a use that this version does not know. So a spec is only ever patched, never written back whole.

mod state;
mod tolerant;

use std::str::FromStr;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::state::{
    CHECK_DRIVER_RELEASED, CHECK_MIG, CHECK_MPS, CHECK_NO_DRIVER, CHECK_PAUSED, CHECK_SLICES_REFUSED, CHECK_UNCLAIMED,
    CHECK_UNDESCRIBED, PAUSE_AFTER_DRAIN,
};
use crate::mig::Mig;
use crate::vgpu::VgpuType;

/// The most GPUs of one node that Tessera serves.
pub const MAX_GPUS: usize = 64;

/// What an administrator wants of one node's GPUs.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "tessera.dev", version = "v1alpha1", kind = "GpuNode", status = "GpuNodeStatus", derive = "PartialEq")]
#[kube(doc = "The GPUs of one node: what they may be used for, and what the node's plugin found.")]
#[kube(printcolumn = r#"{"name":"Model","type":"string","jsonPath":".status.gpus[0].productName"}"#)]
#[kube(printcolumn = r#"{"name":"Driver","type":"string","jsonPath":".status.driver.version"}"#)]
#[kube(printcolumn = r#"{"name":"Status","type":"string","jsonPath":".status.summary"}"#)]
#[serde(rename_all = "camelCase")]
pub struct GpuNodeSpec {
    /// What this node's GPUs may be used for. Replaces the Helm value `gpus.uses`.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "tolerant::optional_uses")]
    pub uses: Option<Vec<Use>>,
    /// Wishes for single GPUs. The last one that names a GPU wins.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub gpus: Vec<GpuWish>,
    /// The device names of GPUs that take no new work, as `kubectl gpu cordon` sets them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub cordoned: Vec<String>,
}

/// What one GPU may be used for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuWish {
    /// The GPU's device name, UUID or PCI address, as the status gives them.
    #[schemars(length(max = 64))]
    pub gpu: String,
    /// Replaces the node's `uses` for this GPU.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "tolerant::optional_uses")]
    pub uses: Option<Vec<Use>>,
    /// Offers nothing of this GPU. Pods that have it keep it.
    #[serde(default)]
    pub exclude: bool,
}

/// A way to hand out a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Use {
    Whole,
    #[serde(rename = "MIG")]
    Mig,
    #[serde(rename = "MPS")]
    Mps,
    TimeSlicing,
    #[serde(rename = "VFIO")]
    Vfio,
    #[serde(rename = "VGPU")]
    Vgpu,
}

impl Use {
    /// The uses by containers, which are the default.
    pub const CONTAINERS: [Use; 4] = [Use::Whole, Use::Mig, Use::Mps, Use::TimeSlicing];
    /// Every use.
    pub const ALL: [Use; 6] = [Use::Whole, Use::Mig, Use::Mps, Use::TimeSlicing, Use::Vfio, Use::Vgpu];
}

impl FromStr for Use {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = |known: &Use| format!("{known:?}").eq_ignore_ascii_case(text.trim());
        Use::ALL
            .into_iter()
            .find(named)
            .ok_or_else(|| format!("{text:?} is not one of Whole, MIG, MPS, TimeSlicing, VFIO, VGPU"))
    }
}

/// What the node's plugin found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuNodeStatus {
    /// One line for people: how many GPUs are offered, or why none is.
    pub summary: String,
    pub driver: Driver,
    /// Whether MIG placements are published as partitionable devices.
    pub partitionable: bool,
    /// In the order of their PCI addresses.
    pub gpus: Vec<Gpu>,
    /// Claims whose pods cannot run here. The controller evicts those pods.
    pub evictions: Vec<Eviction>,
    /// The outcome of each of the plugin's checks of the node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<Check>,
}

/// How much a finding matters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Level {
    #[default]
    Ok,
    Warning,
    Error,
}

/// The outcome of one check. While a check of a node is at `Error`, the node offers nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Check {
    /// What was checked, such as `cdi`.
    pub name: String,
    #[serde(deserialize_with = "tolerant::level")]
    pub level: Level,
    pub message: String,
    /// What to do about it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fix: String,
}

impl Check {
    pub fn ok(name: &str, message: impl Into<String>) -> Check {
        Check { name: name.into(), message: message.into(), ..Default::default() }
    }

    pub fn warning(name: &str, message: impl Into<String>, fix: impl Into<String>) -> Check {
        Check { level: Level::Warning, fix: fix.into(), ..Check::ok(name, message) }
    }

    pub fn error(name: &str, message: impl Into<String>, fix: impl Into<String>) -> Check {
        Check { level: Level::Error, ..Check::warning(name, message, fix) }
    }
}

/// How a `summary` starts if the node's ResourceSlices could not be published. Version 0.1 goes by these words.
pub const SLICES_REFUSED: &str = "the API server refused the ResourceSlices";
/// The `summary` of a node whose driver can be replaced. Version 0.1 goes by these words.
pub const DRIVER_RELEASED: &str =
    "the node is cordoned and no GPU is in use, so the plugin has let go of the GPU driver";

/// Why a node takes no new claims, in words that follow its name. `withdrawn` is the summary of one that offers nothing.
pub fn why_offline(
    in_cluster: bool,
    withdrawn: Option<&str>,
    heartbeat_expired: bool,
    has_slices: bool,
) -> Option<String> {
    match withdrawn {
        _ if !in_cluster => Some("is not in the cluster".into()),
        Some(summary) => Some(format!("says: {summary}")),
        None if heartbeat_expired => Some("has a plugin that stopped reporting".into()),
        None if !has_slices => Some("has no complete set of ResourceSlices".into()),
        None => None,
    }
}

/// The node's GPU driver.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Driver {
    /// As NVIDIA writes it, such as `580.65.06`.
    pub version: String,
    /// The newest CUDA that it runs, such as `13.0`.
    pub cuda_version: String,
}

/// One physical GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Gpu {
    /// The device name, made from the PCI address.
    pub name: String,
    pub uuid: String,
    pub product_name: String,
    pub brand: String,
    pub architecture: String,
    pub compute_capability: String,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
    /// The memory less what the driver reserves. Shares add up to at most this.
    #[serde(rename = "usableMiB")]
    pub usable_mib: u32,
    #[serde(rename = "pciBusID")]
    pub pci_bus_id: String,
    /// Such as `0x2330`.
    #[serde(rename = "pciDeviceID", skip_serializing_if = "Option::is_none")]
    pub pci_device_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie_root: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub numa_node: Option<u32>,
    /// GPUs of a node that reach each other over NVLink have the same group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nvlink_group: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub addressing_mode: Option<String>,
    /// Absent if the GPU has no MIG.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig: Option<Mig>,
    /// Empty unless the host has NVIDIA's vGPU manager.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub vgpu_types: Vec<VgpuType>,
    /// Whether the node's kernel has iommufd.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub iommufd: bool,
    /// The uses that are both allowed and possible. `MIG` stands for slices made on demand.
    #[serde(deserialize_with = "tolerant::uses")]
    pub uses: Vec<Use>,
    /// Whether the administrator's own MIG instances are offered.
    pub offers_instances: bool,
    /// Why the GPU is not offered although it is allowed: a fault, or else `cordoned` or `occupied by a process with no claim`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unhealthy: Option<String>,
}

/// What [`Gpu::unhealthy`] says of a working GPU that is cordoned. It is a value of the stored format, which is
/// compared as a whole, and must not be reworded.
pub const CORDONED: &str = "cordoned";
/// What it says of a working GPU on which a process with no claim holds memory. The same holds for these words.
pub const OCCUPIED: &str = "occupied by a process with no claim";
/// What it says of a GPU on which CUDA cannot start. The same holds for these words.
pub const NO_FABRIC: &str = "not registered with Fabric Manager";

impl Gpu {
    /// What is wrong with the GPU itself, if anything.
    pub fn fault(&self) -> Option<&str> {
        self.unhealthy.as_deref().filter(|why| ![CORDONED, OCCUPIED].contains(why))
    }

    /// Whether `id` is the GPU's device name, UUID or PCI address.
    pub fn answers_to(&self, id: &str) -> bool {
        [&self.name, &self.uuid, &self.pci_bus_id].iter().any(|own| own.eq_ignore_ascii_case(id.trim()))
    }

    /// Looks a vGPU type up by NVML's ID.
    pub fn vgpu_type(&self, id: u32) -> Option<&VgpuType> {
        self.vgpu_types.iter().find(|vgpu| vgpu.id == id)
    }
}

/// A request to evict the pods of a claim.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Eviction {
    pub namespace: String,
    #[serde(rename = "claimUID")]
    pub claim_uid: String,
    pub pods: Vec<PodRef>,
    pub message: String,
    /// The claim that holds the device. If that one is on its way out, waiting is enough.
    #[serde(rename = "blockedByUID", skip_serializing_if = "Option::is_none")]
    pub blocked_by_uid: Option<String>,
}

/// A pod in a namespace that the context gives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PodRef {
    pub name: String,
    pub uid: String,
}

impl GpuWish {
    /// Whether this wish is about `gpu`.
    pub fn names(&self, gpu: &Gpu) -> bool {
        gpu.answers_to(&self.gpu)
    }
}

impl GpuNodeSpec {
    /// What `gpu` may be used for, given what the fleet's GPUs may.
    pub fn allowed<'a>(&'a self, gpu: &Gpu, fleet: &'a [Use]) -> &'a [Use] {
        let node = self.uses.as_deref().unwrap_or(fleet);
        match self.gpus.iter().rfind(|wish| wish.names(gpu)) {
            Some(wish) if wish.exclude => &[],
            Some(wish) => wish.uses.as_deref().unwrap_or(node),
            None => node,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures;

    #[test]
    fn the_narrowest_wish_wins() {
        let gpus = fixtures::h100_node("n", 3).gpus;
        let spec = GpuNodeSpec {
            uses: Some(vec![Use::Mig]),
            gpus: vec![
                GpuWish { gpu: gpus[0].uuid.to_lowercase(), uses: Some(vec![Use::Mps]), exclude: false },
                GpuWish { gpu: gpus[1].pci_bus_id.clone(), uses: None, exclude: true },
            ],
            cordoned: Vec::new(),
        };
        let allowed: Vec<_> = gpus.iter().map(|gpu| spec.allowed(gpu, &Use::ALL)).collect();
        assert_eq!(allowed, [&[Use::Mps][..], &[], &[Use::Mig]]);
        assert_eq!(GpuNodeSpec::default().allowed(&gpus[0], &Use::ALL), Use::ALL);
    }
}
