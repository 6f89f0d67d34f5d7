//! Reads the old resource names of one container.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Container;

use super::{Ask, CORES, GPU, Kind, MAX_COUNT, MEMORY, MIG, PERCENTAGE, REPLICA, is_translated};
use crate::config::{ConfigError, Memory};
use crate::quantity::Quantity;

/// More than any GPU has. A larger number was meant as bytes.
pub const MAX_MIB: u32 = 1 << 20;

/// Whether `text` looks like `1g.10gb`, `1c.3g.40gb` or `1g.10gb.me`.
pub fn is_profile(text: &str) -> bool {
    let legal = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'.' || byte == b'-';
    let whole_words = text.split(['.', '-']).all(|word| !word.is_empty());
    text.len() <= 32 && text.bytes().all(legal) && whole_words && text.contains("g.") && text.contains("gb")
}

fn whole_number(text: &str) -> Option<u32> {
    let quantity = text.parse::<Quantity>().ok().filter(|quantity| quantity.millis() % 1000 == 0)?;
    u32::try_from(quantity.units()).ok()
}

/// What the container at `path` asks for. The device plugin makes `replicas` of a GPU for `nvidia.com/gpu.shared`.
pub fn asks(path: &str, container: &Container, replicas: u32) -> Result<Vec<Ask>, ConfigError> {
    let lists = container.resources.iter().flat_map(|resources| [&resources.requests, &resources.limits]).flatten();
    let amounts: BTreeMap<&str, &str> = lists
        .flatten()
        .filter(|(name, _)| is_translated(name))
        .map(|(name, amount)| (name.as_str(), amount.0.as_str()))
        .collect();
    let error =
        |name: &str, problem: String| ConfigError { field: format!("{path}.resources.limits[{name}]"), problem };
    // As in HAMi, a zero is the same as no entry.
    let number = |name: &str, most: u32, unit: &str| {
        let Some(text) = amounts.get(name) else { return Ok(None) };
        match whole_number(text) {
            Some(0) => Ok(None),
            Some(number) if number <= most => Ok(Some(number)),
            _ => Err(error(name, format!("{text:.20} is not allowed; use a whole number of {unit}, up to {most}"))),
        }
    };

    let mut asks = Vec::new();
    let count = number(GPU, MAX_COUNT, "GPUs")?;
    let percentage = number(PERCENTAGE, 100, "percent")?.map(|percent| Memory::BasisPoints(percent * 100));
    let memory = number(MEMORY, MAX_MIB, "MiB")?.map(Memory::Mib).or(percentage);
    let cores = number(CORES, 100, "percent")?;
    if memory.is_none() && cores.is_none() {
        asks.extend(count.map(|count| Ask { kind: Kind::Whole, count }));
    } else if count.is_some() || !amounts.contains_key(GPU) {
        let kind = Kind::Share(memory.unwrap_or(Memory::BasisPoints(10_000)), cores.unwrap_or(0));
        asks.push(Ask { kind, count: count.unwrap_or(1) });
    }
    asks.extend(number(REPLICA, MAX_COUNT, "replicas")?.map(|count| Ask { kind: Kind::Replica(replicas), count }));
    for name in amounts.keys() {
        let Some(profile) = name.strip_prefix(MIG).map(str::to_ascii_lowercase) else { continue };
        // A replica of a slice becomes a slice of its own.
        let profile = profile.strip_suffix(".shared").unwrap_or(&profile).to_owned();
        if !is_profile(&profile) {
            return Err(error(name, format!("not a MIG profile; use a name such as {MIG}1g.10gb")));
        }
        asks.extend(number(name, MAX_COUNT, "slices")?.map(|count| Ask { kind: Kind::Slice(profile), count }));
    }
    Ok(asks)
}
