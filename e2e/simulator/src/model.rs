//! The kinds of GPU, and what never changes about each.
//!
//! A [`Sheet`] comes from `models/<name>.json`, keyed by NVML query. The H100's and H200's files are recordings of
//! what `nvidia-ml-py` returned on real cards, errors included. The others hold published figures in the same form.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;

use anyhow::Context;
use nvml_wrapper_sys::bindings::NVML_DEVICE_ARCH_HOPPER;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A kind of GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Model {
    H100,
    H200,
    A100,
    A10g,
    L4,
    T4,
}

impl Model {
    pub const ALL: [Self; 6] = [Self::H100, Self::H200, Self::A100, Self::A10g, Self::L4, Self::T4];

    pub fn name(self) -> &'static str {
        self.file().0
    }

    pub fn sheet(self) -> &'static Sheet {
        static SHEETS: [OnceLock<Sheet>; Model::ALL.len()] = [const { OnceLock::new() }; _];
        SHEETS[self as usize].get_or_init(|| Sheet::parse(self.file().1))
    }

    pub(crate) fn nvlinks(self) -> u32 {
        match self {
            Self::H100 | Self::H200 => 18,
            Self::A100 => 12,
            Self::A10g | Self::L4 | Self::T4 => 0,
        }
    }

    fn file(self) -> (&'static str, &'static str) {
        match self {
            Self::H100 => ("h100", include_str!("../models/h100.json")),
            Self::H200 => ("h200", include_str!("../models/h200.json")),
            Self::A100 => ("a100", include_str!("../models/a100.json")),
            Self::A10g => ("a10g", include_str!("../models/a10g.json")),
            Self::L4 => ("l4", include_str!("../models/l4.json")),
            Self::T4 => ("t4", include_str!("../models/t4.json")),
        }
    }
}

impl FromStr for Model {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        Self::ALL.into_iter().find(|model| model.name().eq_ignore_ascii_case(name)).with_context(|| {
            format!("unknown GPU model {name:?}; the models are {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What an idle card of one model answers.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Sheet {
    pub(crate) name: String,
    pub(crate) brand: u32,
    pub(crate) architecture: u32,
    pub(crate) cuda_compute_capability: (i32, i32),
    pub(crate) memory_info: Memory,
    pub(crate) pci_info: PciIds,
    pub(crate) persistence_mode: u32,
    pub(crate) virtualization_mode: u32,
    pub(crate) numa_node_id: Answer<u32>,
    pub(crate) num_gpu_cores: u32,
    pub(crate) max_pcie_link_generation: u32,
    pub(crate) max_pcie_link_width: u32,
    pub(crate) power_management_limit: u32,
    pub(crate) power_usage: u32,
    pub(crate) ecc_mode: (u32, u32),
    pub(crate) remapped_rows: Answer<[u32; 4]>,
    pub(crate) supported_event_types: u64,
    pub(crate) vbios_version: String,
    pub(crate) addressing_mode: u32,
    gpu_instance_profiles: BTreeMap<u32, Answer<Profile>>,
}

/// The number of GPU instance profile indexes that the recorded driver knows.
const PROFILE_INDEXES: u32 = 17;

impl Sheet {
    fn parse(text: &str) -> Sheet {
        #[derive(Deserialize)]
        struct File {
            gpus: (Sheet,),
        }
        serde_json::from_str::<File>(text).expect("built-in model files parse").gpus.0
    }

    /// That of the one card which is no [`Model`].
    pub(crate) fn of_blackwell() -> &'static Sheet {
        static SHEET: OnceLock<Sheet> = OnceLock::new();
        SHEET.get_or_init(|| Sheet::parse(include_str!("../models/rtx-pro-6000.json")))
    }

    /// The GPU instance profiles; none on a card without MIG.
    pub fn profiles(&self) -> impl Iterator<Item = &Profile> {
        self.gpu_instance_profiles.values().filter_map(|answer| answer.get().ok())
    }

    pub(crate) fn has_mig(&self) -> bool {
        self.profiles().next().is_some()
    }

    /// From Hopper on, MIG mode changes without a reset and does not outlast a reboot.
    pub(crate) fn mig_mode_is_volatile(&self) -> bool {
        self.architecture >= NVML_DEVICE_ARCH_HOPPER
    }

    pub(crate) fn compute_slices(&self) -> u32 {
        self.profiles().map(|profile| profile.slice_count).max().unwrap_or(0)
    }

    pub(crate) fn profile_at(&self, index: u32) -> Result<&Profile> {
        match self.gpu_instance_profiles.get(&index) {
            Some(answer) => answer.get(),
            None if index < PROFILE_INDEXES => Err(Error::NotSupported),
            None => Err(Error::InvalidArgument),
        }
    }

    pub(crate) fn profile_with_id(&self, id: u32) -> Result<&Profile> {
        let missing = if self.has_mig() { Error::InvalidArgument } else { Error::NotSupported };
        self.profiles().find(|profile| profile.id == id).ok_or(missing)
    }

    pub(crate) fn profile_named(&self, name: &str) -> Result<&Profile> {
        self.profiles().find(|profile| profile.short_name() == name).ok_or(Error::InvalidArgument)
    }
}

/// A value, or the error that the card gives in its place.
#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub(crate) enum Answer<T> {
    Value(T),
    Refusal { error: Error },
}

impl<T> Answer<T> {
    pub(crate) fn get(&self) -> Result<&T> {
        match self {
            Self::Value(value) => Ok(value),
            Self::Refusal { error } => Err(*error),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct Memory {
    pub total: u64,
    /// What the driver keeps for itself, which version 1 of the query reports as used.
    #[serde(rename = "used")]
    pub reserved: u64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct PciIds {
    #[serde(rename = "pciDeviceId")]
    pub device: u32,
    #[serde(rename = "pciSubSystemId")]
    pub subsystem: u32,
}

/// A GPU instance profile.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    pub id: u32,
    pub name: String,
    pub slice_count: u32,
    pub instance_count: u32,
    pub multiprocessor_count: u32,
    pub copy_engine_count: u32,
    pub decoder_count: u32,
    pub encoder_count: u32,
    pub jpeg_count: u32,
    pub ofa_count: u32,
    #[serde(rename = "memorySizeMB")]
    pub memory_mib: u64,
    pub placements: Vec<Placement>,
}

impl Profile {
    /// The name without "MIG ", such as `1g.10gb`.
    pub fn short_name(&self) -> &str {
        self.name.trim_start_matches("MIG ")
    }
}

/// A run of memory slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Placement {
    pub start: u32,
    pub size: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_model_file_parses() {
        assert_eq!(Model::ALL.map(|model| model.sheet().profiles().count()), [7, 7, 7, 0, 0, 0]);
    }

    #[test]
    fn profile_index_and_id_differ() {
        let sheet = Model::H100.sheet();
        assert_eq!(sheet.profile_at(0).unwrap().short_name(), "1g.10gb");
        assert_eq!(sheet.profile_with_id(0).unwrap().short_name(), "7g.80gb");
    }
}
