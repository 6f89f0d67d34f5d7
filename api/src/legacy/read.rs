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
    let legal = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'.' || b == b'-';
    let whole_words = text.split(['.', '-']).all(|word| !word.is_empty());
    text.len() <= 32 && text.bytes().all(legal) && whole_words && text.contains("g.") && text.contains("gb")
}

/// What the container at `path` asks for. The device plugin makes `replicas` of a GPU for `nvidia.com/gpu.shared`.
pub fn asks(path: &str, container: &Container, replicas: u32) -> Result<Vec<Ask>, ConfigError> {
    let lists = container.resources.iter().flat_map(|it| [&it.requests, &it.limits]).flatten();
    let amounts: BTreeMap<&str, &str> = lists
        .flatten()
        .filter(|(name, _)| is_translated(name))
        .map(|(name, it)| (name.as_str(), it.0.as_str()))
        .collect();
    let error =
        |name: &str, problem: String| ConfigError { field: format!("{path}.resources.limits[{name}]"), problem };
    // As in HAMi, a zero is the same as no entry.
    let number = |name: &str, most: u32, unit: &str| {
        let Some(text) = amounts.get(name) else { return Ok(None) };
        let whole = text.parse::<Quantity>().ok().filter(|it| it.millis() % 1000 == 0);
        let number = whole.and_then(|it| u32::try_from(it.units()).ok()).filter(|&it| it <= most);
        let bad = || error(name, format!("{text:.20} is not allowed; use a whole number of {unit}, up to {most}"));
        number.map(|it| Some(it).filter(|&it| it > 0)).ok_or_else(bad)
    };

    let mut asks = Vec::new();
    let count = number(GPU, MAX_COUNT, "GPUs")?;
    let percentage = number(PERCENTAGE, 100, "percent")?.map(|percent| Memory::BasisPoints(percent * 100));
    let (memory, cores) =
        (number(MEMORY, MAX_MIB, "MiB")?.map(Memory::Mib).or(percentage), number(CORES, 100, "percent")?);
    if memory.is_none() && cores.is_none() {
        asks.extend(count.map(|count| Ask { kind: Kind::Whole, count }));
    } else if count.is_some() || !amounts.contains_key(GPU) {
        let kind = Kind::Share(memory.unwrap_or(Memory::BasisPoints(10_000)), cores.unwrap_or(0));
        asks.push(Ask { kind, count: count.unwrap_or(1) });
    }
    asks.extend(number(REPLICA, MAX_COUNT, "replicas")?.map(|count| Ask { kind: Kind::Replica(replicas), count }));
    for (name, profile) in amounts.keys().filter_map(|name| Some((name, name.strip_prefix(MIG)?.to_ascii_lowercase())))
    {
        // A replica of a slice becomes a slice of its own.
        let profile = profile.strip_suffix(".shared").unwrap_or(&profile).to_owned();
        if !is_profile(&profile) {
            return Err(error(name, format!("not a MIG profile; use a name such as {MIG}1g.10gb")));
        }
        asks.extend(number(name, MAX_COUNT, "slices")?.map(|count| Ask { kind: Kind::Slice(profile), count }));
    }
    Ok(asks)
}
