//! The description of a node to simulate.

use anyhow::{Context, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::model::Model;
use crate::vgpu_types;

const MAX_GPUS: usize = 16;

/// A node's part in NVIDIA vGPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Virtualization {
    /// The ordinary driver
    #[default]
    None,
    /// The vGPU manager, with virtual functions enabled at every boot
    Host,
    /// A virtual machine, each of whose GPUs is a vGPU that fills a card
    Guest,
}

/// A node's GPUs and driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    /// The node's name, from which the UUIDs derive.
    pub node: String,
    pub gpus: Vec<Model>,
    pub driver_version: String,
    /// As NVML gives it: 13000 is CUDA 13.0.
    pub cuda_version: i32,
    /// Bridge GPUs 0 and 1, 2 and 3 and so on, in place of an NVSwitch.
    pub nvlink_pairs: bool,
    pub virtualization: Virtualization,
}

impl Spec {
    /// Reads a list such as `h100:8,t4:2`, in which a bare name means one GPU.
    pub fn parse(node: &str, gpus: &str) -> anyhow::Result<Self> {
        let mut models = Vec::new();
        for group in gpus.split(',') {
            let (name, count) = group.split_once(':').unwrap_or((group, "1"));
            let model: Model = name.trim().parse()?;
            let count = count.trim().parse().ok().filter(|count| (1..=MAX_GPUS).contains(count));
            let count = count.with_context(|| format!("the count in {group:?} must be from 1 to {MAX_GPUS}"))?;
            models.extend(std::iter::repeat_n(model, count));
        }
        let spec = Self {
            node: node.to_owned(),
            gpus: models,
            driver_version: "580.178.04".to_owned(),
            cuda_version: 13000,
            nvlink_pairs: false,
            virtualization: Virtualization::None,
        };
        spec.validate()?;
        Ok(spec)
    }

    pub(crate) fn validate(&self) -> anyhow::Result<()> {
        let Self { gpus, driver_version, .. } = self;
        ensure!(gpus.len() <= MAX_GPUS, "a node has at most {MAX_GPUS} GPUs, not {}", gpus.len());
        ensure!(
            driver_version.contains('.') && driver_version.split('.').all(|part| part.parse::<u32>().is_ok()),
            "driver version {driver_version:?} is not of the form 580.178.04"
        );
        if self.virtualization == Virtualization::Guest {
            for model in gpus {
                ensure!(
                    vgpu_types::Type::all(*model).next().is_some(),
                    "the {model} has no vGPU types, so no guest has one"
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_counts_bare_names_and_any_case() {
        let spec = Spec::parse("n", "H100:2, t4,A10G:1").unwrap();
        assert_eq!(spec.gpus, [Model::H100, Model::H100, Model::T4, Model::A10g]);
    }

    #[test]
    fn an_unknown_model_lists_the_known_ones() {
        let error = Spec::parse("n", "v100:2").unwrap_err().to_string();
        assert!(error.ends_with("h100, h200, a100, a10g, l4, t4"), "{error}");
    }

    #[test]
    fn refuses_bad_counts() {
        for gpus in ["", "h100,", "h100:", "h100:0", "h100:-1", "h100:x", "h100:17", "h100:16,t4", "t4:99999999999"] {
            assert!(Spec::parse("n", gpus).is_err(), "{gpus}");
        }
        assert!(Spec::parse("n", "h100:8,t4:8").is_ok());
    }
}
