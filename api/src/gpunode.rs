//! The `GpuNode` resource: one for each node, named after it.
//!
//! The administrator's wishes are in the spec. The plugin writes the status, which is all that the controller knows
//! about the node's hardware.

use std::str::FromStr;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::mig::Mig;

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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uses: Option<Vec<Use>>,
    /// Wishes for single GPUs. The last one that names a GPU wins.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub gpus: Vec<GpuWish>,
}

/// What one GPU may be used for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuWish {
    /// The GPU's device name, UUID or PCI address, as the status gives them.
    #[schemars(length(max = 64))]
    pub gpu: String,
    /// Replaces the node's `uses` for this GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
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
}

impl Use {
    /// Every use.
    pub const ALL: [Use; 4] = [Use::Whole, Use::Mig, Use::Mps, Use::TimeSlicing];
}

impl FromStr for Use {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = |it: &Use| format!("{it:?}").eq_ignore_ascii_case(text.trim());
        Use::ALL.into_iter().find(named).ok_or_else(|| format!("{text:?} is not one of Whole, MIG, MPS, TimeSlicing"))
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
    /// The uses that are both allowed and possible. `MIG` stands for slices made on demand.
    pub uses: Vec<Use>,
    /// Whether the administrator's own MIG instances are offered.
    pub offers_instances: bool,
    /// Why the GPU is not offered although it is allowed. Absent while it is healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unhealthy: Option<String>,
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
        [&gpu.name, &gpu.uuid, &gpu.pci_bus_id].iter().any(|id| id.eq_ignore_ascii_case(self.gpu.trim()))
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
        };
        let allowed: Vec<_> = gpus.iter().map(|gpu| spec.allowed(gpu, &Use::ALL)).collect();
        assert_eq!(allowed, [&[Use::Mps][..], &[], &[Use::Mig]]);
        assert_eq!(GpuNodeSpec::default().allowed(&gpus[0], &Use::ALL), Use::ALL);
    }
}
