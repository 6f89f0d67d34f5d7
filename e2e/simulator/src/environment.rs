//! How CUDA reads its environment: which devices to use, and MPS limits.

use anyhow::{Context, ensure};

use crate::cuda_error::Failure;
use crate::{Machine, nodes};

/// The UUIDs of the devices that this process may open and `CUDA_VISIBLE_DEVICES` selects. There is at least one.
pub fn devices(machine: &Machine) -> anyhow::Result<Vec<String>> {
    let mut devices = nodes::cuda_devices(machine.kernel(), &*machine.snapshot()?);
    if let Ok(selection) = std::env::var("CUDA_VISIBLE_DEVICES") {
        // CUDA stops at the first entry that names no device.
        devices = selection.split(',').map_while(|name| find_device(&devices, name.trim())).cloned().collect();
    }
    ensure!(!devices.is_empty(), Failure::NoDevice);
    Ok(devices)
}

/// Finds a device by its position or its UUID.
pub fn find_device<'a>(devices: &'a [String], name: &str) -> Option<&'a String> {
    name.parse().map_or_else(|_| devices.iter().find(|uuid| *uuid == name), |position: usize| devices.get(position))
}

/// Reads a size such as `3Gi`, `4096M` or `512MB`. As in MPS, all units are powers of 1024.
pub fn parse_size(text: &str) -> anyhow::Result<u64> {
    let end_of_digits = text.find(|character: char| !character.is_ascii_digit()).unwrap_or(text.len());
    let (digits, unit) = text.split_at(end_of_digits);
    let unit = unit.to_ascii_uppercase();
    let unit = unit.trim_end_matches('B').trim_end_matches('I');
    let power = ["", "K", "M", "G", "T"].iter().position(|known| *known == unit);
    let size = digits.parse::<u64>().ok().zip(power).and_then(|(count, power)| count.checked_mul(1 << (10 * power)));
    size.with_context(|| format!("{text:?} is not a size such as 512M or 3Gi"))
}

pub fn parse_percentage(text: &str) -> anyhow::Result<f64> {
    let percentage = text.parse().ok().filter(|value| *value > 0.0 && *value <= 100.0);
    percentage.with_context(|| format!("{text:?} is not a percentage above 0 and up to 100"))
}

/// The limit for the first of `devices` in a list such as `0=4096M,1=1G`.
pub fn memory_limit(list: &str, devices: &[String]) -> anyhow::Result<Option<u64>> {
    for entry in list.split(',').filter(|entry| !entry.is_empty()) {
        let (device, size) = entry.split_once('=').with_context(|| format!("{entry:?} is not of the form 0=4096M"))?;
        if find_device(devices, device.trim()) == devices.first() {
            return parse_size(size).map(Some);
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_in_every_spelling() {
        for text in ["3Gi", "3G", "3GiB", "3072M", "3072MB", "3221225472"] {
            assert_eq!(parse_size(text).unwrap(), 3 << 30, "{text}");
        }
        for text in ["", "Gi", "3X", "-1G", "1.5G", "99999999999T"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_limit_names_its_device_by_position_or_uuid() {
        let devices = ["GPU-a".to_owned(), "GPU-b".to_owned()];
        assert_eq!(memory_limit("1=1G,0=2G", &devices).unwrap(), Some(2 << 30));
        assert_eq!(memory_limit("GPU-a=1M", &devices).unwrap(), Some(1 << 20));
        assert_eq!(memory_limit("1=1G", &devices).unwrap(), None);
        assert!(memory_limit("4096M", &devices).is_err());
    }
}
