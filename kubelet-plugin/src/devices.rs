//! The node's hardware as preparing sees it: a state that can be read, and steps that change it.
//!
//! [`Node`] has them over NVML, MPS and sysfs. Tests have them over a model.

mod containers;
mod machines;
mod node;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

pub use self::node::Node;
use crate::host::nvml::Slice;
use crate::record::{ClaimUid, GpuSettings, Record};

pub trait Devices {
    /// Reads what bears on the record's devices.
    fn observe(&mut self, record: &Record) -> anyhow::Result<NodeState>;

    /// Makes one change for the record. One that has been made already does no harm.
    fn perform(&mut self, record: &Record, step: &Step) -> anyhow::Result<()>;
}

/// A GPU that has left the node is in neither map.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeState {
    /// The GPUs of a claim for containers, by name.
    pub gpus: BTreeMap<String, GpuState>,
    /// Those of the record's MPS daemons that run as it wants them.
    pub daemons: BTreeSet<String>,
    /// The devices of a claim for a virtual machine, by their position in the record.
    pub machines: BTreeMap<usize, MachineState>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuState {
    pub uuid: String,
    pub product_name: String,
    pub minor: u32,
    /// The time slice cannot be read, and is absent.
    pub settings: GpuSettings,
    /// All of its MIG instances, if the record has a MIG device on it.
    pub slices: Vec<Slice>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MachineState {
    OnNvidia {
        is_persistent: bool,
    },
    OnVfio,
    /// On the way from one driver to the other.
    Between,
    Vgpu {
        exists: bool,
    },
    /// The place of a vGPU has a mediated device of someone else's.
    Taken,
}

/// One change. GPUs are named, and devices for virtual machines are positions in the record.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    SetMig { gpu: String, enabled: bool },
    SetComputeMode { gpu: String, mode: u32 },
    SetTimeSlice { gpu: String, interval: u32 },
    CreateSlice { gpu: String, profile: u32, start: u32 },
    DestroySlice { gpu: String, profile: u32, start: u32 },
    StartMps { daemon: String },
    StopMps { daemon: String },
    SetPersistence { device: usize, enabled: bool },
    BindToVfio { device: usize },
    BindToNvidia { device: usize },
    CreateVgpu { device: usize },
    RemoveVgpu { device: usize },
}

/// A claim that will not become usable here by trying again. Its pods are evicted so that they can go elsewhere.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub message: String,
    pub blocked_by: Option<ClaimUid>,
}

impl Refusal {
    pub fn new(message: String) -> Refusal {
        Refusal { message, blocked_by: None }
    }
}

impl GpuState {
    pub fn slice_at(&self, profile: u32, start: u32) -> Option<&Slice> {
        self.slices.iter().find(|slice| slice.profile == profile && slice.start == start)
    }
}

impl Step {
    /// Whether `hardware.readOnly` forbids it.
    pub fn changes_gpu(&self) -> bool {
        !matches!(self, Step::StartMps { .. } | Step::StopMps { .. })
    }

    /// Whether a part of the GPU stays taken for as long as it fails.
    pub fn frees_device(&self) -> bool {
        matches!(self, Step::DestroySlice { .. } | Step::BindToNvidia { .. } | Step::RemoveVgpu { .. })
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = |enabled: &bool| if *enabled { "on" } else { "off" };
        match self {
            Step::SetMig { gpu, enabled } => write!(f, "switching MIG {} on {gpu}", state(enabled)),
            Step::SetComputeMode { gpu, mode } => write!(f, "setting compute mode {mode} on {gpu}"),
            Step::SetTimeSlice { gpu, interval } => write!(f, "setting time slice {interval} on {gpu}"),
            Step::CreateSlice { gpu, start, .. } => write!(f, "making the MIG slice at {start} of {gpu}"),
            Step::DestroySlice { gpu, start, .. } => write!(f, "destroying the MIG slice at {start} of {gpu}"),
            Step::StartMps { .. } => f.write_str("starting MPS"),
            Step::StopMps { .. } => f.write_str("stopping MPS"),
            Step::SetPersistence { enabled, .. } => write!(f, "switching persistence mode {}", state(enabled)),
            Step::BindToVfio { .. } => f.write_str("moving the GPU to vfio-pci"),
            Step::BindToNvidia { .. } => f.write_str("giving the GPU back to NVIDIA's driver"),
            Step::CreateVgpu { .. } => f.write_str("making the vGPU"),
            Step::RemoveVgpu { .. } => f.write_str("removing the vGPU"),
        }
    }
}
