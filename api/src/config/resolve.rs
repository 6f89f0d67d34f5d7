//! Works out which config a request gets.
//!
//! As in NVIDIA's driver, the claim's entries beat the class's and a later entry beats an earlier one. Unlike there,
//! the class's limits stay in force as ceilings.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{DeviceAllocationConfiguration, OpaqueDeviceConfiguration};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::Value;

use super::fields::Field;
use super::parse::{parse_with_view, share_memory};
use super::{Config, ConfigError, GpuShare, Iommu, Memory, MpsLimits, Sharing};
use crate::device_id::{Part, Share, Strategy};
use crate::devices::in_words;
use crate::names::DRIVER;

#[derive(Clone, Debug)]
struct Entry {
    path: String,
    from_class: bool,
    requests: Vec<String>,
    config: Config,
    view: Option<bool>,
}

/// The entries for this driver that bear on one claim.
#[derive(Clone, Debug, Default)]
pub struct Configs(Vec<Entry>);

/// What a request asks of a GPU as a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShareRequest {
    pub memory: Memory,
    pub compute: Option<u32>,
    pub strategy: Strategy,
    memory_ceiling: Option<Memory>,
}

/// The positions of the entries that count for one request: the last of the class's, and the last of the claim's.
#[derive(Default)]
struct Winners {
    class: Option<usize>,
    claim: Option<usize>,
}

fn error(field: &str, problem: String) -> ConfigError {
    ConfigError { field: field.to_owned(), problem }
}

impl ShareRequest {
    /// The share on a GPU with `usable_mib`, unless the DeviceClass forbids one so large.
    pub fn on(&self, usable_mib: u32) -> Result<Share, ConfigError> {
        let memory_mib = self.memory.on(usable_mib);
        match self.memory_ceiling.map(|ceiling| ceiling.on(usable_mib)) {
            Some(most) if memory_mib > most => {
                let asked = in_words(memory_mib);
                let most = in_words(most);
                Err(error(
                    "GpuShare.memory",
                    format!("{asked} is over the DeviceClass's limit; ask for at most {most}"),
                ))
            }
            _ => Ok(Share { strategy: self.strategy, memory_mib, compute: self.compute.unwrap_or(0) }),
        }
    }
}

impl Entry {
    /// `request` is a name, or `name/alternative`.
    fn applies_to(&self, request: &str) -> bool {
        let parent = request.split('/').next().unwrap_or(request);
        self.requests.is_empty() || self.requests.iter().any(|named| named == request || named == parent)
    }

    fn suits(&self, part: Part) -> bool {
        matches!(
            (&self.config, part),
            (Config::Gpu(_), Part::Whole)
                | (Config::Mig(_), Part::Slice { .. } | Part::Static { .. })
                | (Config::Share(_), Part::Share(_))
                | (Config::Vfio(_), Part::Vfio | Part::Vgpu { .. })
        )
    }
}

impl Configs {
    /// Adds the entry at `path`, unless it is another driver's.
    pub fn add(
        &mut self,
        path: String,
        from_class: bool,
        requests: &[String],
        opaque: Option<&OpaqueDeviceConfiguration>,
    ) -> Result<(), ConfigError> {
        if let Some(opaque) = opaque.filter(|opaque| opaque.driver == DRIVER) {
            let (config, view) = parse_with_view(&format!("{path}.opaque.parameters"), &opaque.parameters.0)?;
            self.0.push(Entry { path, from_class, requests: requests.to_vec(), config, view });
        }
        Ok(())
    }

    /// The entries of an allocation.
    pub fn allocated(entries: &[DeviceAllocationConfiguration]) -> Result<Configs, ConfigError> {
        let mut configs = Configs::default();
        for entry in entries {
            let from_class = entry.source == "FromClass";
            let path = if from_class { "DeviceClass config[]" } else { "spec.devices.config[]" };
            configs.add(
                path.into(),
                from_class,
                entry.requests.as_deref().unwrap_or_default(),
                entry.opaque.as_ref(),
            )?;
        }
        Ok(configs)
    }

    /// Whether the claim itself has a `GpuShare`.
    pub fn asks_for_share(&self) -> bool {
        self.0.iter().any(|entry| !entry.from_class && matches!(entry.config, Config::Share(_)))
    }

    /// A claim's entry that names the request must suit the device.
    fn winners(&self, request: &str, part: Part) -> Result<Winners, ConfigError> {
        let mut winners = Winners::default();
        for (index, entry) in self.0.iter().enumerate().filter(|(_, entry)| entry.applies_to(request)) {
            if entry.suits(part) {
                if entry.from_class {
                    winners.class = Some(index);
                } else {
                    winners.claim = Some(index);
                }
            } else if !entry.from_class && entry.requests.iter().any(|named| named == request) {
                let (device, kind) = match part {
                    Part::Whole => ("a whole GPU", "GpuConfig"),
                    Part::Share(_) => ("a share", "GpuShare"),
                    Part::Slice { .. } | Part::Static { .. } => ("a MIG slice", "MigDeviceConfig"),
                    Part::Vfio | Part::Vgpu { .. } => ("a device for a virtual machine", "VfioDeviceConfig"),
                };
                let problem = format!("request {request} selects {device}; use {kind} or another deviceClassName");
                return Err(error(&format!("{}.opaque.parameters.kind", entry.path), problem));
            }
        }
        Ok(winners)
    }

    /// How the containers that use `request` share `part`, with a number that is the same for all devices under the
    /// same entry.
    pub fn sharing(&self, request: &str, part: Part) -> Result<Option<(usize, Sharing)>, ConfigError> {
        let sharing = |index: usize| match &self.0[index].config {
            Config::Gpu(sharing) | Config::Mig(sharing) => sharing.clone().map(|sharing| (index, sharing)),
            Config::Share(_) | Config::Vfio(_) => None,
        };
        let Winners { class, claim } = self.winners(request, part)?;
        Ok(match (class.and_then(sharing), claim.map(sharing)) {
            (Some((_, Sharing::Mps(ceiling))), Some(Some((index, Sharing::Mps(own))))) => {
                Some((index, Sharing::Mps(MpsLimits { ceiling: Some(Box::new(ceiling)), ..own })))
            }
            (Some((index, Sharing::Mps(limits))), _) if limits != MpsLimits::default() => {
                Some((index, Sharing::Mps(limits)))
            }
            (_, Some(own)) => own,
            (class, None) => class,
        })
    }

    /// How a virtual machine reaches `part`.
    pub fn iommu(&self, request: &str, part: Part) -> Result<Iommu, ConfigError> {
        let Winners { class, claim } = self.winners(request, part)?;
        Ok(match claim.or(class).map(|index| &self.0[index].config) {
            Some(Config::Vfio(iommu)) => *iommu,
            _ => Iommu::default(),
        })
    }

    /// Whether the containers that use `request` see their share as the whole GPU, if the claim or its class says.
    pub fn view(&self, request: &str) -> Result<Option<bool>, ConfigError> {
        let Winners { class, claim } = self.winners(request, crate::devices::ANY_SHARE)?;
        Ok([claim, class].into_iter().flatten().find_map(|index| self.0[index].view))
    }

    /// The share that `request` asks for, by `GpuShare` or by its `capacity.requests`.
    pub fn share(&self, request: &str, capacity: &BTreeMap<String, Quantity>) -> Result<ShareRequest, ConfigError> {
        let share = |index: Option<usize>| match index.map(|index| &self.0[index].config) {
            Some(Config::Share(share)) => *share,
            _ => GpuShare::default(),
        };
        let winners = self.winners(request, crate::devices::ANY_SHARE)?;
        let class = share(winners.class);
        let mut own = share(winners.claim);
        for (name, amount) in capacity {
            let value = Value::from(amount.0.as_str());
            let field = Field { path: format!("capacity.requests.{name}"), value: &value };
            match name.strip_prefix("gpu.nvidia.com/").unwrap_or(name) {
                "memory" => own.memory = Some(share_memory(&field)?),
                "compute" => own.compute = Some(field.percent(1)?),
                _ => return Err(field.error("a share has no such capacity; use memory or compute")),
            }
        }
        let Some(memory) = own.memory.or(class.memory) else {
            let fix = "missing; give the claim a config of kind GpuShare with, for example, memory: 10Gi";
            return Err(error("GpuShare.memory", fix.into()));
        };
        let compute = own.compute.or(class.compute);
        if let Some(asked) = compute
            && let Some(most) = class.compute
            && asked > most
        {
            let problem = format!("{asked} is over the DeviceClass's limit; ask for at most {most}");
            return Err(error("GpuShare.compute", problem));
        }
        let strategy = own.strategy.or(class.strategy).unwrap_or_default();
        if strategy == Strategy::TimeSlicing && compute.is_some() {
            let problem = "time-slicing cannot hold the compute limit that the claim or its DeviceClass sets; use MPS";
            return Err(error("GpuShare.strategy", problem.into()));
        }
        Ok(ShareRequest { memory, compute, strategy, memory_ceiling: class.memory })
    }
}
