//! The vGPU types of a GPU on a host with NVIDIA's vGPU manager.
//!
//! In the manager's default mode, all vGPUs of one GPU have the same amount of memory, whatever their series.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The most vGPUs on one GPU that Tessera makes.
pub const MAX_SLOTS: u32 = 64;

/// A kind of vGPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct VgpuType {
    /// NVML's type ID.
    pub id: u32,
    /// Such as `A10-4Q`, without the maker's prefix.
    pub name: String,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
    pub max_instances: u32,
}

/// A type's name without the `GRID` or `NVIDIA` before it.
pub fn short_name(name: &str) -> &str {
    let name = name.trim();
    ["GRID ", "NVIDIA "].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
}
