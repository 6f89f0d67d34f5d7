//! Which devices VFIO has, and the numbers that it gives them.
//!
//! As in the kernel, a newcomer gets the lowest free number, so a number says nothing about the device behind it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// A mediated device's IOMMU group is this plus its minor.
const FIRST_MDEV_GROUP: u32 = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Numbers {
    /// Minors by PCI address or mdev UUID.
    pub devices: BTreeMap<String, u32>,
    /// Minors by IOMMU group.
    pub groups: BTreeMap<u32, u32>,
}

impl Numbers {
    /// Numbers the devices that have come, and forgets those that have gone.
    ///
    /// `functions` are IOMMU groups by PCI address, and `mdevs` are UUIDs.
    pub fn renumber(&mut self, functions: BTreeMap<String, u32>, mdevs: BTreeSet<String>) {
        number(&mut self.devices, functions.keys().chain(&mdevs).cloned().collect());
        let groups = functions.into_values().chain(mdevs.iter().filter_map(|uuid| self.mdev_group(uuid))).collect();
        number(&mut self.groups, groups);
    }

    pub fn mdev_group(&self, uuid: &str) -> Option<u32> {
        self.devices.get(uuid).map(|minor| FIRST_MDEV_GROUP + minor)
    }
}

fn number<K: Ord>(numbers: &mut BTreeMap<K, u32>, present: BTreeSet<K>) {
    numbers.retain(|key, _| present.contains(key));
    let taken: BTreeSet<u32> = numbers.values().copied().collect();
    let new: Vec<K> = present.into_iter().filter(|key| !numbers.contains_key(key)).collect();
    numbers.extend(new.into_iter().zip((0..).filter(|number| !taken.contains(number))));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_kept_while_present_and_then_reused() {
        let mut numbers = BTreeMap::new();
        number(&mut numbers, ['a', 'b'].into());
        number(&mut numbers, ['b', 'c', 'd'].into());
        assert_eq!(numbers, [('b', 1), ('c', 0), ('d', 2)].into());
    }
}
