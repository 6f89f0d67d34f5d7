//! How much of its device each pod uses. The plugin serves this as JSON, and `kubectl gpu top` reads it.

use serde::{Deserialize, Serialize};

use crate::device_id::DeviceId;

/// The path under which the plugin serves a list of [`Activity`], on its metrics port.
pub const PATH: &str = "/activity";
/// A pod that keeps the GPU busy for less than this percentage of the time is idle.
pub const IDLE_BELOW: u32 = 5;

/// One pod's use of one device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Activity {
    pub namespace: String,
    pub pod: String,
    pub claim: String,
    pub device: DeviceId,
    /// The ID of the MIG instance, if the device is in one.
    pub instance: Option<u32>,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
    #[serde(rename = "peakMemoryMiB")]
    pub peak_memory_mib: u32,
    /// The percentage of the time in which its work ran on the device. Absent where the driver does not say.
    pub utilization: Option<u32>,
    pub peak_utilization: Option<u32>,
    /// For how long it has been idle. Absent while it is busy.
    pub idle_seconds: Option<u64>,
    /// The time over which the peaks were taken.
    pub watched_seconds: u64,
}
