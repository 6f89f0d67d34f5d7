//! The resource names from before DRA: the device plugin's and HAMi's.
//!
//! [`plan`] turns what a pod's containers ask for into claims. Each claim comes from a template whose name says what
//! it asks for, so the pod's spec, which cannot change, is enough to make the template and to charge a quota.

mod limit_ranges;
mod plan;
mod read;
mod rewrite;

use std::collections::BTreeMap;

pub use limit_ranges::check_limit_ranges;
pub use plan::{Plan, plan};
pub(crate) use read::{MAX_MIB, is_profile};

use crate::config::Memory;

/// What the names of all these resources start with.
pub const PREFIX: &str = "nvidia.com/";
/// The name of whole GPUs, and the key of the taint that GPU nodes usually have.
pub const GPU: &str = "nvidia.com/gpu";
pub const REPLICA: &str = "nvidia.com/gpu.shared";
const MIG: &str = "nvidia.com/mig-";
pub const MEMORY: &str = "nvidia.com/gpumem";
pub const PERCENTAGE: &str = "nvidia.com/gpumem-percentage";
pub const CORES: &str = "nvidia.com/gpucores";
pub const PRIORITY: &str = "nvidia.com/priority";
/// The translated names that do not hold a profile.
pub const NAMES: [&str; 6] = [GPU, REPLICA, MEMORY, PERCENTAGE, CORES, PRIORITY];
/// What the names of the templates start with.
pub(crate) const TEMPLATE: &str = "tessera-translated.";
/// The API server's limit for the devices of one claim.
pub(crate) const MAX_COUNT: u32 = 32;

/// A kind of device.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Whole,
    /// With the profile as its resource name has it: `1g.10gb.me` for `1g.10gb+me`.
    Slice(String),
    /// One of the device plugin's time-sliced replicas, of which a GPU has this many.
    Replica(u32),
    /// HAMi's share, with a percentage of compute, or 0 for no limit.
    Share(Memory, u32),
}

/// Some devices of one kind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ask {
    pub kind: Kind,
    pub count: u32,
}

/// Amounts by resource name.
pub type Amounts = BTreeMap<String, i64>;

/// Whether a device plugin hands out GPUs under this name.
pub fn is_device(name: &str) -> bool {
    name == GPU || name == REPLICA || name.starts_with(MIG)
}

/// Whether translation takes this name out of a container's resources.
pub fn is_translated(name: &str) -> bool {
    is_device(name) || [MEMORY, PERCENTAGE, CORES, PRIORITY].contains(&name)
}

/// Whether an amount above zero of this name asks for a GPU or a part of one.
pub fn asks_for_gpu(name: &str) -> bool {
    is_translated(name) && name != PRIORITY
}

/// How much of `resource` is in `amounts`. A percentage of memory counts as that much of a GPU with `gpu_mib`.
pub fn amount_of(amounts: &Amounts, resource: &str, gpu_mib: impl Fn() -> u32) -> i64 {
    let mut amount = amounts.get(resource).copied().unwrap_or(0);
    if resource == MEMORY
        && let Some(percent) = amounts.get(PERCENTAGE)
    {
        amount += percent * i64::from(gpu_mib()) / 100;
    }
    amount
}

impl Ask {
    /// The name of the template of such claims.
    pub fn template_name(&self) -> String {
        let kind = match &self.kind {
            Kind::Whole => "gpu".into(),
            Kind::Slice(profile) => format!("mig-{profile}"),
            Kind::Replica(of) => format!("replica-{of}"),
            Kind::Share(Memory::Mib(mib), compute) => format!("share-{mib}mi-{compute}"),
            Kind::Share(Memory::BasisPoints(points), compute) => format!("share-{}percent-{compute}", points / 100),
        };
        format!("{TEMPLATE}{kind}.x{}", self.count)
    }

    /// The reverse of [`Ask::template_name`].
    pub fn of_template(name: &str) -> Option<Ask> {
        let (kind, count) = name.strip_prefix(TEMPLATE)?.rsplit_once(".x")?;
        let within = |text: &str, range: std::ops::RangeInclusive<u32>| {
            text.parse().ok().filter(|number| range.contains(number))
        };
        let kind = match kind.split_once('-') {
            None => Kind::Whole,
            Some(("mig", profile)) if read::is_profile(profile) => Kind::Slice(profile.into()),
            Some(("replica", of)) => Kind::Replica(within(of, 1..=crate::usage::MAX_SHARES.into())?),
            Some(("share", size)) => {
                let (memory, compute) = size.split_once('-')?;
                let memory = match memory.strip_suffix("mi") {
                    Some(mib) => Memory::Mib(within(mib, 1..=read::MAX_MIB)?),
                    None => Memory::BasisPoints(within(memory.strip_suffix("percent")?, 1..=100)? * 100),
                };
                Kind::Share(memory, within(compute, 0..=100)?)
            }
            _ => return None,
        };
        let ask = Ask { kind, count: within(count, 1..=MAX_COUNT)? };
        (ask.template_name() == name).then_some(ask)
    }

    /// Adds what a quota on the old names is charged for this. As in HAMi, memory and cores count once for each GPU.
    pub fn charge(&self, amounts: &mut Amounts) {
        let mut add =
            |name: &str, each: u32| *amounts.entry(name.into()).or_default() += i64::from(each) * i64::from(self.count);
        match &self.kind {
            Kind::Whole => add(GPU, 1),
            Kind::Slice(profile) => add(&format!("{MIG}{profile}"), 1),
            Kind::Replica(_) => add(REPLICA, 1),
            Kind::Share(memory, compute) => {
                add(GPU, 1);
                add(CORES, *compute);
                match *memory {
                    Memory::Mib(mib) => add(MEMORY, mib),
                    Memory::BasisPoints(points) => add(PERCENTAGE, points / 100),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests;
