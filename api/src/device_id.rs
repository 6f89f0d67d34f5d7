//! Device names.
//!
//! A name starts with the GPU's PCI address, so it stays put when another GPU vanishes or minors change. It also
//! says which part of the GPU is meant, so an allocation alone is enough to rebuild the ledger or prepare a claim.
//!
//! | Part | Name |
//! |---|---|
//! | Whole GPU | `gpu-0000-65-00-0` |
//! | MIG slice: profile, its ID, first memory slice | `gpu-0000-65-00-0-mig-1g10gb-19-3` |
//! | Administrator's instance: the same, and the compute instance | `gpu-0000-65-00-0-static-1g10gb-19-3-0` |
//! | Share: strategy, MiB, percent of compute (0 for no limit) | `gpu-0000-65-00-0-mps-10240-25` |
//! | Passed through | `gpu-0000-65-00-0-vfio` |
//! | vGPU: type, its ID, slot | `gpu-0000-65-00-0-vgpu-a10-4q-592-0` |

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A GPU, or a part of one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DeviceId {
    /// The name of the whole GPU.
    pub gpu: String,
    pub part: Part,
    /// The slug of the MIG profile or vGPU type, for people. Empty for other parts.
    pub label: String,
}

/// Which part of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    Whole,
    /// A MIG instance made on demand.
    Slice {
        profile: u32,
        start: u32,
    },
    /// A MIG device that an administrator made.
    Static {
        profile: u32,
        start: u32,
        compute: u32,
    },
    Share(Share),
    /// The whole GPU, bound to vfio-pci.
    Vfio,
    /// A vGPU made on demand. On a GPU with virtual functions, the slot is the function's index.
    Vgpu {
        kind: u32,
        slot: u32,
    },
}

impl Part {
    /// The `type` attribute of such a device.
    pub fn kind(self) -> &'static str {
        match self {
            Part::Whole => "gpu",
            Part::Slice { .. } | Part::Static { .. } => "mig",
            Part::Share(_) => "share",
            Part::Vfio => "vfio",
            Part::Vgpu { .. } => "vgpu",
        }
    }

    /// Whether a virtual machine uses it, through VFIO.
    pub fn is_for_vm(self) -> bool {
        matches!(self, Part::Vfio | Part::Vgpu { .. })
    }
}

/// A granted share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Share {
    pub strategy: Strategy,
    pub memory_mib: u32,
    /// Percent of the multiprocessors, or 0 for no limit.
    pub compute: u32,
}

/// How processes share a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Strategy {
    #[default]
    Mps,
    TimeSlicing,
}

/// A name that Tessera would not have given.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not the name of a Tessera device; if another driver allocated the claim, recreate its pod")]
pub struct BadDeviceName(pub String);

/// The device name of the GPU at a PCI address such as `0000:65:00.0`.
pub fn gpu_name(pci_bus_id: &str) -> String {
    format!("gpu-{}", pci_bus_id.to_ascii_lowercase().replace([':', '.'], "-"))
}

/// A profile's or type's name in the characters that a device name allows: `1g10gb-me` for `1g.10gb+me`.
pub fn slug(name: &str) -> String {
    let legal = |character: char| if character.is_ascii_alphanumeric() { character.to_ascii_lowercase() } else { '-' };
    name.chars().filter(|&character| character != '.').map(legal).take(20).collect()
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Strategy::Mps => "MPS",
            Strategy::TimeSlicing => "TimeSlicing",
        })
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { gpu, label, .. } = self;
        match self.part {
            Part::Whole => f.write_str(gpu),
            Part::Slice { profile, start } => write!(f, "{gpu}-mig-{label}-{profile}-{start}"),
            Part::Static { profile, start, compute } => write!(f, "{gpu}-static-{label}-{profile}-{start}-{compute}"),
            Part::Share(Share { strategy, memory_mib, compute }) => {
                let kind = if strategy == Strategy::Mps { "mps" } else { "timeslice" };
                write!(f, "{gpu}-{kind}-{memory_mib}-{compute}")
            }
            Part::Vfio => write!(f, "{gpu}-vfio"),
            Part::Vgpu { kind, slot } => write!(f, "{gpu}-vgpu-{label}-{kind}-{slot}"),
        }
    }
}

/// The words of the GPU's own name, and those that follow.
fn split_address<'a>(words: &'a [&'a str]) -> Option<(&'a [&'a str], &'a [&'a str])> {
    let (address, rest) = words.split_at_checked(5)?;
    let is_hex = |word: &&str| !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    (address[0] == "gpu" && address[1..].iter().all(is_hex)).then_some((address, rest))
}

impl DeviceId {
    /// What an allocation of this name takes. A part that this version does not know, as after a downgrade, counts as
    /// the whole GPU, so that nothing else is put beside it.
    pub fn of_allocation(name: &str) -> Option<DeviceId> {
        parse(name).or_else(|| {
            let words = Vec::from_iter(name.split('-'));
            let (address, _) = split_address(&words)?;
            parse(&address.join("-"))
        })
    }
}

fn parse(name: &str) -> Option<DeviceId> {
    if name.len() > 63 || !name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-') {
        return None;
    }
    let words: Vec<&str> = name.split('-').collect();
    let (address, rest) = split_address(&words)?;
    let number = |word: &str| word.parse::<u32>().ok();
    let share = |strategy, memory, compute| {
        let share = Share { strategy, memory_mib: number(memory)?, compute: number(compute)? };
        (share.memory_mib > 0 && share.compute <= 100).then_some(Part::Share(share))
    };
    let (part, label) = match rest {
        [] => (Part::Whole, &[][..]),
        ["mig", label @ .., profile, start] => {
            (Part::Slice { profile: number(profile)?, start: number(start)? }, label)
        }
        ["static", label @ .., profile, start, compute] => {
            (Part::Static { profile: number(profile)?, start: number(start)?, compute: number(compute)? }, label)
        }
        ["mps", memory, compute] => (share(Strategy::Mps, memory, compute)?, &[][..]),
        ["timeslice", memory, compute] => (share(Strategy::TimeSlicing, memory, compute)?, &[][..]),
        ["vfio"] => (Part::Vfio, &[][..]),
        ["vgpu", label @ .., kind, slot] => (Part::Vgpu { kind: number(kind)?, slot: number(slot)? }, label),
        _ => return None,
    };
    let id = DeviceId { gpu: address.join("-"), part, label: label.join("-") };
    (id.to_string() == name).then_some(id)
}

impl FromStr for DeviceId {
    type Err = BadDeviceName;

    fn from_str(name: &str) -> Result<Self, BadDeviceName> {
        parse(name).ok_or_else(|| BadDeviceName(name.chars().take(80).collect()))
    }
}

impl TryFrom<String> for DeviceId {
    type Error = BadDeviceName;

    fn try_from(name: String) -> Result<Self, BadDeviceName> {
        name.parse()
    }
}

impl From<DeviceId> for String {
    fn from(id: DeviceId) -> String {
        id.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::{ProptestConfig, prop_assert_eq, proptest};
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn names_say_what_they_are() {
        let part = |name: &str| format!("gpu-0000-65-00-0{name}").parse::<DeviceId>().map(|id| id.part).ok();
        assert_eq!(gpu_name("0000:6A:00.0"), "gpu-0000-6a-00-0");
        assert_eq!(part(""), Some(Part::Whole));
        assert_eq!(part("-mig-1g10gb-me-20-3"), Some(Part::Slice { profile: 20, start: 3 }));
        assert_eq!(part("-static-3g40gb-9-4-1"), Some(Part::Static { profile: 9, start: 4, compute: 1 }));
        let share = Share { strategy: Strategy::Mps, memory_mib: 10240, compute: 25 };
        assert_eq!(part("-mps-10240-25"), Some(Part::Share(share)));
        assert_eq!(part("-vfio"), Some(Part::Vfio));
        assert_eq!(part("-vgpu-a10-4q-592-3"), Some(Part::Vgpu { kind: 592, slot: 3 }));
        for bad in ["-mps-0-0", "-mps-1-101", "-mig-19", "-mps-01-0", "/../x", "-vfio-0"] {
            assert_eq!(part(bad), None, "{bad}");
        }
        assert!("gpu-0".parse::<DeviceId>().is_err());
    }

    #[test]
    fn an_unknown_part_takes_the_whole_gpu() {
        let read = |name: &str| DeviceId::of_allocation(name).map(|id| id.to_string());
        for name in ["gpu-0000-65-00-0-lent-3", "gpu-0000-65-00-0-mps-1024-0-7"] {
            assert_eq!(read(name).as_deref(), Some("gpu-0000-65-00-0"));
        }
        assert_eq!(read("gpu-0000-65-00-0-mps-1024-0").as_deref(), Some("gpu-0000-65-00-0-mps-1024-0"));
        assert_eq!(["gpu-0", "gpu-0-mig-1g5gb-19-0", "nic-0000-65-00-0"].map(read), [None, None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn a_name_has_one_spelling(name in "gpu(-[0-9a-g]{0,4}){3,4}(-(mig|static|mps|timeslice|vfio|vgpu))?(-[0-9g]{0,3}){0,5}") {
            if let Ok(id) = name.parse::<DeviceId>() {
                prop_assert_eq!(id.to_string(), name);
            }
        }
    }
}
