//! Where each GPU sits: PCI address, NUMA node and NVLink peers.
//!
//! Two GPUs share a PCIe switch under one root, and four share a NUMA node. A node's only GPU sits directly on bus 0,
//! where the recorded ones did.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::spec::Spec;

/// Function 0 of a device in PCI domain 0. It displays as sysfs names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Address {
    pub bus: u32,
    pub device: u32,
}

impl Address {
    /// Reads `domain:bus:device.function`, with a domain of any width and digits of either case.
    pub fn parse(text: &str) -> Option<Self> {
        let fields: Option<Vec<_>> = text.split([':', '.']).map(|hex| u32::from_str_radix(hex, 16).ok()).collect();
        match fields?[..] {
            [0, bus, device, 0] => Some(Self { bus, device }),
            _ => None,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0000:{:02x}:{:02x}.0", self.bus, self.device)
    }
}

/// The far end of all of a GPU's NVLinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Peer {
    Switch,
    Gpu(usize),
}

pub(crate) const NVSWITCH: Address = Address { bus: 0x05, device: 0 };

/// One GPU's position in the machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Slot {
    pub root_bus: u32,
    /// From the root port down to the GPU's own port.
    bridges: Vec<Address>,
    pub address: Address,
    pub numa_node: u32,
    pub nvlink: Option<Peer>,
}

impl Slot {
    pub fn new(spec: &Spec, index: usize) -> Self {
        let at = |bus, device| Address { bus, device };
        if spec.gpus.len() == 1 {
            return Self { root_bus: 0, bridges: Vec::new(), address: at(0, 6), numa_node: 0, nvlink: None };
        }
        let pair = index as u32 / 2;
        let port = index as u32 % 2;
        let root_bus = 0x17 + 0x20 * pair;
        Self {
            root_bus,
            bridges: vec![at(root_bus, 1), at(root_bus + 1, 0), at(root_bus + 2, port)],
            address: at(root_bus + 3 + port, 0),
            numa_node: pair / 2,
            nvlink: peer(spec, index),
        }
    }

    /// The port above the GPU, or for a GPU on the root bus, one beside it.
    pub fn bridge(&self) -> Address {
        self.bridges.last().copied().unwrap_or(Address { bus: self.root_bus, device: 1 })
    }

    /// The GPU's folder, relative to `/sys`.
    pub fn sysfs_path(&self) -> PathBuf {
        let mut path = PathBuf::from(format!("devices/pci0000:{:02x}", self.root_bus));
        path.extend(self.bridges.iter().chain([&self.address]).map(Address::to_string));
        path
    }
}

fn peer(spec: &Spec, index: usize) -> Option<Peer> {
    let linked = |index: usize| spec.gpus.get(index).is_some_and(|model| model.nvlinks() > 0);
    if !linked(index) {
        None
    } else if spec.nvlink_pairs {
        linked(index ^ 1).then_some(Peer::Gpu(index ^ 1))
    } else {
        (0..spec.gpus.len()).any(|other| other != index && linked(other)).then_some(Peer::Switch)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_full_node_has_distinct_valid_addresses() {
        let spec = Spec::parse("n", "h100:16").unwrap();
        let buses: BTreeSet<_> = (0..16).map(|index| Slot::new(&spec, index).address.bus).collect();
        assert_eq!(buses.len(), 16);
        assert!(buses.iter().all(|bus| *bus <= 0xff));
    }

    #[test]
    fn links_need_a_capable_gpu_at_both_ends() {
        let mut spec = Spec::parse("n", "h100:3,t4").unwrap();
        let switch = Some(Peer::Switch);
        assert_eq!([0, 1, 2, 3].map(|index| peer(&spec, index)), [switch, switch, switch, None]);
        spec.nvlink_pairs = true;
        assert_eq!([0, 1, 2, 3].map(|index| peer(&spec, index)), [Some(Peer::Gpu(1)), Some(Peer::Gpu(0)), None, None]);
    }
}
