//! Everything about the simulated hardware that can change, as plain data.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::majors::Majors;
use crate::model::{Memory, Model, Sheet};
use crate::pci_function::{AUDIO_DRIVER, BRIDGE_DRIVER, Function, NVIDIA};
use crate::spec::{Spec, Virtualization};
use crate::topology::Slot;
use crate::{vfio, vgpu_types};

/// Older events are dropped, as from a driver's ring buffer.
const EVENTS_KEPT: usize = 256;

/// The machine at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    /// In PCI order.
    pub gpus: Vec<GpuState>,
    /// How many calls and sysfs writes have tried to change a GPU since installation, whether or not they succeeded.
    /// Faults and reboots do not count.
    pub changes: u64,
    pub driver_version: String,
    pub cuda_version: i32,
    pub boots: usize,
    pub latency_millis: u64,
    pub mps_fails: bool,
    /// How many more times each NVML function fails.
    pub failures: BTreeMap<String, u32>,
    /// The NVLink clique that the node shares with others.
    #[serde(default)]
    pub(crate) clique: Option<u32>,
    #[serde(default)]
    pub(crate) conditions: Conditions,
    pub(crate) events: Vec<Event>,
    pub(crate) majors: Majors,
    pub(crate) vfio: vfio::Numbers,
}

/// One GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuState {
    pub model: Model,
    pub uuid: String,
    pub minor: u32,
    pub mig_enabled: bool,
    /// The mode that a reset would bring, which equals `mig_enabled` unless a switch is waiting.
    pub mig_pending: bool,
    /// An `nvmlComputeMode_t`: 0 is the default and 3 exclusive-process.
    pub compute_mode: u32,
    /// 0 is the default; 1 to 3 are short, medium and long.
    pub time_slice: u32,
    /// Whether persistence mode is on, as it is after a boot.
    pub persistence: bool,
    /// `persistence` as an `nvmlEnableState_t`.
    pub persistence_mode: u32,
    /// The kernel driver that it is bound to. Only on `nvidia` do NVML and CUDA know it.
    pub driver: Option<String>,
    pub driver_override: Option<String>,
    /// Function 1 of the card, in the GPU's IOMMU group.
    pub audio: Option<Function>,
    /// A PCI bridge in the GPU's IOMMU group.
    pub bridge: Option<Function>,
    /// The enabled virtual functions, by index.
    pub functions: Vec<Function>,
    /// Oldest first.
    pub vgpus: Vec<Vgpu>,
    pub virtualization: Virtualization,
    /// In order of id.
    pub instances: Vec<Instance>,
    pub lost: bool,
    pub hung: bool,
    pub busy: bool,
    /// Double-bit errors so far. Each costs a memory row, which the next reset remaps.
    pub ecc_errors: u32,
    pub remap_pending: bool,
    /// The driver's recovery action for this GPU is a reset.
    pub needs_reset: bool,
    /// The last serial number given to an instance. Ids are reused; serial numbers are not.
    pub(crate) serial: u32,
    pub(crate) slot: Slot,
    /// Whether an RTX PRO 6000 has taken the place of `model`.
    #[serde(default)]
    pub(crate) is_blackwell: bool,
}

/// A MIG GPU instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    pub id: u32,
    /// Such as `1g.10gb`.
    pub profile: String,
    /// The first memory slice.
    pub start: u32,
    /// The number of memory slices.
    pub size: u32,
    pub compute_slices: u32,
    pub memory_mib: u64,
    /// In order of id.
    pub compute: Vec<ComputeInstance>,
    pub(crate) serial: u32,
}

/// A MIG compute instance, which programs see as a MIG device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ComputeInstance {
    pub id: u32,
    /// Never repeated, so a test can tell an instance that was kept from one that was made again.
    pub uuid: String,
    /// The first compute slice, counted within the GPU instance.
    pub start: u32,
    pub slices: u32,
    pub(crate) serial: u32,
}

/// A vGPU on a host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vgpu {
    /// Such as `T4-4Q`, without the `GRID ` or `NVIDIA ` that the driver puts first.
    pub type_name: String,
    /// The mediated device's name. A vGPU of the vendor-specific framework has none.
    pub uuid: Option<String>,
    /// The index of its virtual function, unless it sits on the physical one.
    pub function: Option<u32>,
}

/// How far the GPUs on an NVSwitch have got in registering with Fabric Manager.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[non_exhaustive]
pub enum Fabric {
    #[default]
    Up,
    InProgress,
    Failed,
}

/// Which of the [`Condition`](crate::Condition)s of the whole node are in force.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Conditions {
    pub fabric: Fabric,
    pub drm_modeset: bool,
    pub unsupported: BTreeSet<String>,
    pub no_multiuser_mps: bool,
    pub mps_stays_faulted: bool,
    pub counts_calls: bool,
}

/// Something that NVML reports to event sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Event {
    pub sequence: u64,
    pub gpu: usize,
    /// One `nvmlEventType` bit.
    pub kind: u64,
    pub data: u64,
    pub instance: Option<u32>,
    pub compute: Option<u32>,
}

impl State {
    pub(crate) fn new(spec: &Spec) -> Self {
        Self {
            gpus: (0..spec.gpus.len()).map(|index| GpuState::new(spec, index)).collect(),
            driver_version: spec.driver_version.clone(),
            cuda_version: spec.cuda_version,
            ..Self::default()
        }
    }

    /// The driver's release, such as `[580, 178]`.
    pub fn driver_release(&self) -> Vec<u32> {
        self.driver_version.split('.').take(2).filter_map(|part| part.parse().ok()).collect()
    }

    /// Whether a [`Condition`](crate::Condition) is in force.
    pub fn has_conditions(&self) -> bool {
        self.conditions != Conditions::default() || self.gpus.iter().any(|gpu| gpu.is_blackwell)
    }

    pub(crate) fn gpu_mut(&mut self, index: usize) -> anyhow::Result<&mut GpuState> {
        let count = self.gpus.len();
        self.gpus
            .get_mut(index)
            .with_context(|| format!("there is no GPU {index}: the node has {count}, counted from 0"))
    }

    /// The sequence number that the next event gets.
    pub(crate) fn next_sequence(&self) -> u64 {
        self.events.last().map_or(0, |event| event.sequence + 1)
    }

    pub(crate) fn raise(&mut self, event: Event) {
        self.events.push(event);
        self.events.drain(..self.events.len().saturating_sub(EVENTS_KEPT));
    }

    pub(crate) fn reboot(&mut self) {
        self.boots += 1;
        self.latency_millis = 0;
        self.mps_fails = false;
        self.failures.clear();
        self.vfio = vfio::Numbers::default();
        let count = self.gpus.len() as u32;
        for gpu in &mut self.gpus {
            gpu.boot();
            gpu.minor = count - 1 - gpu.minor;
        }
    }
}

impl GpuState {
    fn new(spec: &Spec, index: usize) -> Self {
        let model = spec.gpus[index];
        let mut gpu = Self {
            model,
            uuid: uuid("GPU", &format!("{}/{index}", spec.node)),
            minor: index as u32,
            mig_enabled: false,
            mig_pending: false,
            compute_mode: 0,
            time_slice: 0,
            persistence: false,
            persistence_mode: 0,
            driver: None,
            driver_override: None,
            audio: None,
            bridge: None,
            functions: Vec::new(),
            vgpus: Vec::new(),
            virtualization: spec.virtualization,
            instances: Vec::new(),
            lost: false,
            hung: false,
            busy: false,
            ecc_errors: 0,
            remap_pending: false,
            needs_reset: false,
            serial: 0,
            slot: Slot::new(spec, index),
            is_blackwell: false,
        };
        gpu.boot();
        gpu
    }

    /// What never changes about the card.
    pub fn sheet(&self) -> &'static Sheet {
        if self.is_blackwell { Sheet::of_blackwell() } else { self.model.sheet() }
    }

    fn boot(&mut self) {
        self.recover();
        self.forget_settings();
        self.set_persistence(self.sheet().persistence_mode != 0);
        self.driver = Some(NVIDIA.to_owned());
        self.driver_override = None;
        // The A10G shares its IOMMU group with other functions for the sake of coverage. This is not a fact about that card.
        if self.model == Model::A10g && self.virtualization != Virtualization::Guest {
            self.audio = Some(Function::bound_to(AUDIO_DRIVER));
            self.bridge = Some(Function::bound_to(BRIDGE_DRIVER));
        } else {
            self.audio = None;
            self.bridge = None;
        }
        self.vgpus.clear();
        self.enable_functions(self.total_functions());
    }

    /// Drops what lasts only while the driver has the GPU.
    pub(crate) fn forget_settings(&mut self) {
        self.reset_into(self.mig_pending && !self.sheet().mig_mode_is_volatile());
        self.time_slice = 0;
        self.compute_mode = 0;
    }

    pub(crate) fn set_persistence(&mut self, on: bool) {
        self.persistence = on;
        self.persistence_mode = on.into();
    }

    /// Its model, if the driver is a vGPU host's.
    pub(crate) fn hosted_model(&self) -> Option<Model> {
        (self.virtualization == Virtualization::Host).then_some(self.model)
    }

    /// The vGPU type that it is, if the node is a guest.
    pub(crate) fn guest_type(&self) -> Option<vgpu_types::Type> {
        if self.virtualization == Virtualization::Guest { vgpu_types::Type::of_guest(self.model) } else { None }
    }

    /// How many virtual functions the driver can enable.
    pub(crate) fn total_functions(&self) -> u32 {
        self.hosted_model().map_or(0, vgpu_types::total_functions)
    }

    pub(crate) fn enable_functions(&mut self, count: u32) {
        self.functions = vec![Function::bound_to(NVIDIA); count as usize];
    }

    pub(crate) fn is_on_nvidia(&self) -> bool {
        self.driver.as_deref() == Some(NVIDIA)
    }

    pub(crate) fn recover(&mut self) {
        self.lost = false;
        self.hung = false;
        self.busy = false;
        self.remap_pending = false;
        self.needs_reset = false;
    }

    /// Puts a MIG mode into effect, with no instances. The compute mode stays as it is.
    pub(crate) fn reset_into(&mut self, mig: bool) {
        self.mig_enabled = mig;
        self.mig_pending = mig;
        self.instances.clear();
    }

    pub(crate) fn mig_devices(&self) -> impl Iterator<Item = (&Instance, &ComputeInstance)> {
        self.instances.iter().flat_map(|instance| instance.compute.iter().map(move |compute| (instance, compute)))
    }

    /// The memory of one instance, or of the whole GPU.
    pub(crate) fn memory(&self, instance: Option<&Instance>) -> Memory {
        let card = self.sheet().memory_info;
        let whole = self.guest_type().map_or(card, |kind| Memory { total: kind.bytes(), ..card });
        instance.map_or(whole, |part| Memory { total: part.memory_mib << 20, reserved: 0 })
    }
}

/// A UUID that depends on `seed` alone: 128-bit FNV-1a, stirred so that similar seeds share no digits.
pub(crate) fn uuid(prefix: &str, seed: &str) -> String {
    const BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;
    let hash = seed.bytes().fold(BASIS, |hash, byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME));
    let hash = (0..2).fold(hash, |hash, _| (hash ^ (hash >> 64)).wrapping_mul(BASIS));
    let hex = format!("{hash:032x}");
    format!("{prefix}-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(node: &str, gpus: &str) -> State {
        State::new(&Spec::parse(node, gpus).unwrap())
    }

    #[test]
    fn uuids_are_repeatable_and_distinct_across_nodes() {
        assert_eq!(state("a", "h100:2"), state("a", "h100:2"));
        let gpus = (0..64).flat_map(|node| state(&format!("node-{node}"), "t4:16").gpus);
        assert_eq!(gpus.map(|gpu| gpu.uuid).collect::<BTreeSet<_>>().len(), 64 * 16);
    }

    #[test]
    fn a_reboot_reverses_minors_and_keeps_mig_mode_only_on_ampere() {
        let mut state = state("n", "h100,a100");
        state.gpus[0].reset_into(true);
        state.gpus[1].mig_pending = true;
        state.reboot();
        let after: Vec<_> = state.gpus.iter().map(|gpu| (gpu.minor, gpu.mig_enabled)).collect();
        assert_eq!(after, [(1, false), (0, true)]);
    }
}
