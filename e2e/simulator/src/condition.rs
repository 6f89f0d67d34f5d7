//! Lasting ways in which a node differs from the usual one. Unlike a fault, a condition outlasts a reboot.

use anyhow::ensure;
use clap::Subcommand;

use crate::machine::Machine;
use crate::state::{Fabric, State};
use crate::{Model, nvml};

/// GPUs are named by index.
#[derive(Clone, Debug, PartialEq, Eq, Subcommand)]
#[non_exhaustive]
pub enum Condition {
    /// Set how far the GPUs have got with Fabric Manager; CUDA works only when that is up
    Fabric { state: Fabric },
    /// Load nvidia-drm with modeset=1, which holds the GPUs on drivers before 580.105
    DrmModeset,
    /// Have an NVML function, or nvidia-smi's compute-policy, answer that it is not supported
    Unsupported { call: String },
    /// Put an RTX PRO 6000 Blackwell in the place of an H100
    Blackwell { gpu: usize },
    /// Make MPS control daemons refuse -multiuser-server, as those of driver 550 do
    NoMultiuserMps,
    /// Keep an MPS server that has had a fault from recovering
    MpsStaysFaulted,
    /// Add a line to the file `calls` of the kernel folder for each call of NVML
    CountCalls,
}

impl Machine {
    pub fn impose(&self, condition: &Condition) -> anyhow::Result<()> {
        self.update(|state| condition.apply(state))?
    }
}

impl Condition {
    fn apply(&self, state: &mut State) -> anyhow::Result<()> {
        let conditions = &mut state.conditions;
        match self {
            Self::Fabric { state } => conditions.fabric = *state,
            Self::DrmModeset => conditions.drm_modeset = true,
            Self::Unsupported { call } => {
                ensure!(call == "compute-policy" || nvml::can_fail(call), "the simulator has no call {call}");
                conditions.unsupported.insert(nvml::family(call).to_owned());
            }
            Self::Blackwell { gpu } => {
                let found = state.gpu_mut(*gpu)?;
                ensure!(found.model == Model::H100 && found.instances.is_empty(), "GPU {gpu} is no empty H100");
                found.is_blackwell = true;
                found.slot.nvlink = None;
            }
            Self::NoMultiuserMps => conditions.no_multiuser_mps = true,
            Self::MpsStaysFaulted => conditions.mps_stays_faulted = true,
            Self::CountCalls => conditions.counts_calls = true,
        }
        Ok(())
    }
}
