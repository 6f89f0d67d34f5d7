//! What can happen to the hardware behind the product's back: failures, and an administrator's own changes.

use anyhow::{Context, ensure};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Subcommand};
use nvml_wrapper_sys::bindings::{nvmlEventTypeDoubleBitEccError, nvmlEventTypeXidCriticalError};

use crate::machine::Machine;
use crate::state::{Event, GpuState, State};
use crate::{mig, nvml, pci, vgpu, vgpu_types};

const XIDS_THAT_NEED_A_RESET: [u64; 15] = [48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 155, 156, 158];

/// One thing that happens to the machine. GPUs are named by index.
#[derive(Clone, Debug, PartialEq, Eq, Subcommand)]
pub enum Fault {
    /// Raise a critical XID error on a whole GPU
    Xid { gpu: usize, code: u64 },
    /// Raise a critical XID error on the GPU instance with this id
    InstanceXid { gpu: usize, instance: u32, code: u64 },
    /// Raise a double-bit ECC error, which leaves a row remapping pending until `recover`
    Ecc { gpu: usize },
    /// Make a GPU fall off the bus
    Lose { gpu: usize },
    /// Undo `xid`, `ecc`, `lose`, `hang` and `busy`, as a reset does
    Recover { gpu: usize },
    /// Make calls on a GPU block until `recover`
    Hang { gpu: usize },
    /// Have another program hold a GPU, so that its MIG mode cannot change
    Busy { gpu: usize },
    /// Make the next calls of an NVML function, such as nvmlGpuInstanceDestroy, fail with an unknown error
    Fail { call: String, times: u32 },
    /// Add a delay to each call that changes a GPU; calls on different GPUs overlap
    Latency { millis: u64 },
    /// Make MPS control daemons exit with an error (on or off)
    MpsFails {
        #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
        on: bool,
    },
    /// As an administrator, set a GPU's MIG mode (on or off) and reset it
    Mig {
        gpu: usize,
        #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
        on: bool,
    },
    /// As an administrator, make a GPU instance, such as 1g.10gb, with one compute instance that fills it
    Instance { gpu: usize, profile: String, start: u32 },
    /// As an administrator, destroy all of a GPU's instances
    ClearInstances { gpu: usize },
    /// As an administrator, set a GPU's persistence mode (on or off)
    Persistence {
        gpu: usize,
        #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
        on: bool,
    },
    /// As an administrator, make a vGPU of a type such as T4-4Q
    Vgpu { gpu: usize, name: String },
    /// As an administrator, remove all of a GPU's vGPUs
    ClearVgpus { gpu: usize },
}

impl Machine {
    pub fn apply(&self, fault: &Fault) -> anyhow::Result<()> {
        self.update(|state| fault.apply(state))?
    }
}

impl Fault {
    /// After an error the state is as it was.
    pub(crate) fn apply(&self, state: &mut State) -> anyhow::Result<()> {
        let sequence = state.next_sequence();
        let event =
            |gpu, kind: u32, data| Event { sequence, gpu, kind: kind.into(), data, instance: None, compute: None };
        match *self {
            Self::Xid { gpu, code } => {
                state.gpu_mut(gpu)?.needs_reset |= XIDS_THAT_NEED_A_RESET.contains(&code);
                state.raise(event(gpu, nvmlEventTypeXidCriticalError, code));
            }
            Self::InstanceXid { gpu, instance, code } => {
                let found = state.gpu_mut(gpu)?.instances.iter().find(|candidate| candidate.id == instance);
                let found = found.with_context(|| format!("GPU {gpu} has no GPU instance with id {instance}"))?;
                let compute = found.compute.first().map(|compute| compute.id);
                state.raise(Event {
                    instance: Some(instance),
                    compute,
                    ..event(gpu, nvmlEventTypeXidCriticalError, code)
                });
            }
            Self::Ecc { gpu } => {
                let found = state.gpu_mut(gpu)?;
                found.ecc_errors += 1;
                found.remap_pending = true;
                state.raise(event(gpu, nvmlEventTypeDoubleBitEccError, 0));
            }
            Self::Lose { gpu } => state.gpu_mut(gpu)?.lost = true,
            Self::Recover { gpu } => state.gpu_mut(gpu)?.recover(),
            Self::Hang { gpu } => state.gpu_mut(gpu)?.hung = true,
            Self::Busy { gpu } => state.gpu_mut(gpu)?.busy = true,
            Self::Fail { ref call, times } => {
                ensure!(nvml::can_fail(call), "{call} is not an NVML function that the simulator can make fail");
                state.failures.insert(nvml::family(call).to_owned(), times);
            }
            Self::Latency { millis } => state.latency_millis = millis,
            Self::MpsFails { on } => state.mps_fails = on,
            Self::Mig { gpu, on } => {
                let found = state.gpu_mut(gpu)?;
                ensure!(found.sheet().has_mig(), "GPU {gpu} ({}) has no MIG", found.model);
                found.reset_into(on);
                found.compute_mode = 0;
            }
            Self::Instance { gpu, ref profile, start } => make_instance(state.gpu_mut(gpu)?, profile, start)
                .with_context(|| format!("make {profile} at {start} on GPU {gpu}"))?,
            Self::ClearInstances { gpu } => state.gpu_mut(gpu)?.instances.clear(),
            Self::Persistence { gpu, on } => {
                let found = state.gpu_mut(gpu)?;
                ensure!(found.is_on_nvidia(), "GPU {gpu} is not bound to nvidia");
                found.set_persistence(on);
            }
            Self::Vgpu { gpu, ref name } => {
                make_vgpu(state.gpu_mut(gpu)?, name).with_context(|| format!("make {name} on GPU {gpu}"))?
            }
            Self::ClearVgpus { gpu } => state.gpu_mut(gpu)?.vgpus.clear(),
        }
        pci::update_vfio(state);
        Ok(())
    }
}

fn make_vgpu(gpu: &mut GpuState, name: &str) -> anyhow::Result<()> {
    let names: Vec<_> = vgpu::supported(gpu).map(vgpu_types::Type::short_name).collect();
    ensure!(!names.is_empty(), "it offers no vGPUs");
    let kind = vgpu::named(gpu, name).with_context(|| format!("the types are {}", names.join(", ")))?;
    vgpu::create_anywhere(gpu, kind).ok().context("it is full, has vGPUs of another size, or is not bound to nvidia")
}

fn make_instance(gpu: &mut GpuState, name: &str, start: u32) -> anyhow::Result<()> {
    ensure!(gpu.mig_enabled, "MIG mode is off");
    let sheet = gpu.sheet();
    let profile = sheet.profile_named(name).ok().with_context(|| {
        let names: Vec<_> = sheet.profiles().map(|profile| profile.short_name()).collect();
        format!("the profiles are {}", names.join(", "))
    })?;
    let placement = profile
        .placements
        .iter()
        .find(|placement| placement.start == start)
        .context("the profile cannot start there")?;
    let serial = mig::create_instance(gpu, profile, *placement)?.serial;
    mig::create_compute(gpu, serial, profile.slice_count)?;
    Ok(())
}
