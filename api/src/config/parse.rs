//! Parses one config entry. The API server limits an entry to 10 KiB, and the JSON reader its depth to 128.

use serde_json::Value;

use super::fields::Field;
use super::{Config, ConfigError, GpuShare, Iommu, Memory, MpsLimits, Sharing};
use crate::device_id::Strategy;

const NVIDIA_API: &str = "resource.nvidia.com/v1beta1";
const TESSERA_API: &str = "tessera.dev/v1alpha1";
const STRATEGIES: [(&str, Strategy); 2] = [("MPS", Strategy::Mps), ("TimeSlicing", Strategy::TimeSlicing)];
const QUANTITY: &str = "a quantity of at least 1Mi, such as 10Gi";

const KINDS: [&str; 4] = ["GpuShare", "GpuConfig", "MigDeviceConfig", "VfioDeviceConfig"];
const SHARE: [&str; 6] = ["apiVersion", "kind", "memory", "compute", "strategy", "view"];
const SHARED: [&str; 3] = ["apiVersion", "kind", "sharing"];
const SHARING: [&str; 3] = ["strategy", "timeSlicingConfig", "mpsConfig"];
const TIME_SLICING: [&str; 1] = ["interval"];
const MPS: [&str; 4] = [
    "defaultActiveThreadPercentage",
    "defaultPinnedDeviceMemoryLimit",
    "defaultPerDevicePinnedMemoryLimit",
    "multiUser",
];
const VFIO: [&str; 3] = ["apiVersion", "kind", "iommu"];
const IOMMU: [&str; 2] = ["backendPolicy", "enableAPIDevice"];

/// The name of every kind and field that is read.
pub const FIELDS: [&[&str]; 8] = [&KINDS, &SHARE, &SHARED, &SHARING, &TIME_SLICING, &MPS, &VFIO, &IOMMU];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Share,
    Gpu,
    Mig,
    Vfio,
}

/// Parses the `parameters` of an opaque config. Errors name their field below `path`.
pub fn parse(path: &str, parameters: &Value) -> Result<Config, ConfigError> {
    parse_with_view(path, parameters).map(|(config, _)| config)
}

/// As [`parse`], with the `view` of a `GpuShare`.
pub(super) fn parse_with_view(path: &str, parameters: &Value) -> Result<(Config, Option<bool>), ConfigError> {
    let root = Field { path: path.to_owned(), value: parameters };
    let members = root.members()?;
    let member = |name: &str, fix: &str| {
        let found = members.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
        found.map(|(_, field)| field).ok_or_else(|| root.missing(name, fix))
    };
    let kinds = Vec::from_iter(KINDS.into_iter().zip([Kind::Share, Kind::Gpu, Kind::Mig, Kind::Vfio]));
    let kind = member("kind", &format!("one of {}", KINDS.join(", ")))?.choice(&kinds)?;
    let version = if kind == Kind::Share { TESSERA_API } else { NVIDIA_API };
    member("apiVersion", version)?.choice(&[(version, ())])?;

    if kind == Kind::Share {
        let [_, _, memory, compute, strategy, view] = root.fields(SHARE)?;
        let share = GpuShare {
            memory: memory.as_ref().map(share_memory).transpose()?,
            compute: compute.map(|field| field.percent(1)).transpose()?,
            strategy: strategy.map(|field| field.choice(&STRATEGIES)).transpose()?,
        };
        return Ok((Config::Share(share), view.map(|field| field.flag()).transpose()?));
    }
    if kind == Kind::Vfio {
        let [_, _, field] = root.fields(VFIO)?;
        return Ok((Config::Vfio(field.as_ref().map(iommu).transpose()?.unwrap_or_default()), None));
    }
    let [_, _, field] = root.fields(SHARED)?;
    let sharing = field.map(|field| sharing(&field, kind)).transpose()?;
    Ok((if kind == Kind::Gpu { Config::Gpu(sharing) } else { Config::Mig(sharing) }, None))
}

pub(super) fn share_memory(field: &Field) -> Result<Memory, ConfigError> {
    let wanted = format!("{QUANTITY}, or a percentage such as \"25%\"");
    match field.text().strip_suffix('%') {
        None => field.mebibytes(&wanted).map(Memory::Mib),
        Some(number) => match number.trim_end().parse::<f64>() {
            Ok(percent) if (0.01..=100.0).contains(&percent) => {
                Ok(Memory::BasisPoints((percent * 100.0).round() as u32))
            }
            _ => Err(field.expected(&wanted)),
        },
    }
}

fn iommu(field: &Field) -> Result<Iommu, ConfigError> {
    let [policy, api_device] = field.fields(IOMMU)?;
    Ok(Iommu {
        prefer_iommufd: policy
            .map_or(Ok(false), |field| field.choice(&[("LegacyOnly", false), ("PreferIommuFD", true)]))?,
        api_device: api_device.map_or(Ok(false), |field| field.flag())?,
    })
}

fn sharing(field: &Field, kind: Kind) -> Result<Sharing, ConfigError> {
    let [strategy, time_slicing, mps] = field.fields(SHARING)?;
    let strategy = strategy.ok_or_else(|| field.missing("strategy", "MPS or TimeSlicing"))?.choice(&STRATEGIES)?;
    match (strategy, time_slicing, mps) {
        (Strategy::Mps, Some(other), _) | (Strategy::TimeSlicing, _, Some(other)) => {
            Err(other.error(format!("does not go with strategy {strategy}; remove it or change the strategy")))
        }
        (Strategy::Mps, None, mps) => Ok(Sharing::Mps(mps.as_ref().map(mps_limits).transpose()?.unwrap_or_default())),
        (Strategy::TimeSlicing, Some(config), None) if kind == Kind::Mig => {
            Err(config.error("a MIG slice has no interval of its own; remove this field"))
        }
        (Strategy::TimeSlicing, Some(config), None) => {
            let [interval] = config.fields(TIME_SLICING)?;
            let intervals = [("Default", 0), ("Short", 1), ("Medium", 2), ("Long", 3)];
            Ok(Sharing::TimeSlicing(interval.map_or(Ok(0), |field| field.choice(&intervals))?))
        }
        (Strategy::TimeSlicing, None, None) => Ok(Sharing::TimeSlicing(0)),
    }
}

fn mps_limits(field: &Field) -> Result<MpsLimits, ConfigError> {
    let [threads, memory, by_device, multi_user] = field.fields(MPS)?;
    // Every server is multi-user, so the field is only checked.
    if let Some(field) = multi_user {
        field.flag()?;
    }
    let mut limits = MpsLimits {
        threads: threads.map(|field| field.percent(0)).transpose()?.filter(|&percent| percent > 0),
        memory_mib: memory.map(|field| field.mebibytes(QUANTITY)).transpose()?,
        ..Default::default()
    };
    for (key, limit) in by_device.map(|field| field.members()).transpose()?.unwrap_or_default() {
        if key.parse::<u8>().is_err() && !key.starts_with("GPU-") && !key.starts_with("MIG-") {
            return Err(limit.error("not a device; use an index such as \"0\", or a UUID"));
        }
        limits.device_memory_mib.insert(key.to_owned(), limit.mebibytes(QUANTITY)?);
    }
    Ok(limits)
}
