//! Chooses the major numbers of the simulated devices, from the range that Linux leaves for local use.

use anyhow::ensure;
use serde::{Deserialize, Serialize};

const LOCAL_MAJORS: [u32; 12] = [120, 121, 122, 123, 124, 125, 126, 127, 60, 61, 62, 63];

/// The character majors of one boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Majors {
    pub gpu: u32,
    pub uvm: u32,
    pub caps: u32,
    imex: u32,
    pub vfio_group: u32,
    pub vfio_device: u32,
    /// Stands for major 10, where a node would reach the host's own VFIO.
    pub misc: u32,
}

impl Majors {
    /// Picks majors that the host's `/proc/devices` does not list, and different ones for successive boots.
    pub fn choose(host_devices: &str, boots: usize) -> anyhow::Result<Self> {
        let characters = host_devices.lines().take_while(|line| !line.starts_with("Block"));
        let taken: Vec<u32> = characters.filter_map(|line| line.split_whitespace().next()?.parse().ok()).collect();
        let free: Vec<u32> = LOCAL_MAJORS.into_iter().filter(|major| !taken.contains(major)).collect();
        ensure!(free.len() >= 7, "this host's drivers use too many of the character majors 60-63 and 120-127");
        let [gpu, uvm, caps, imex, vfio_group, vfio_device, misc] =
            std::array::from_fn(|offset| free[(boots * 4 + offset) % free.len()]);
        Ok(Self { gpu, uvm, caps, imex, vfio_group, vfio_device, misc })
    }

    /// The text of `/proc/devices`.
    pub fn proc_devices(self) -> String {
        let Self { gpu, uvm, caps, imex, .. } = self;
        format!(
            "Character devices:\n  1 mem\n 10 misc\n{gpu:3} nvidia\n{gpu:3} nvidiactl\n{uvm:3} nvidia-uvm\n\
             {caps:3} nvidia-caps\n{imex:3} nvidia-caps-imex-channels\n\nBlock devices:\n  7 loop\n259 blkext\n"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn majors_avoid_the_hosts_drivers_and_change_with_each_boot() {
        let host = "Character devices:\n120 lab\n\nBlock devices:\n121 disk\n";
        let [first, second] = [0, 1].map(|boots| Majors::choose(host, boots).unwrap());
        assert_eq!([first.gpu, first.uvm, first.caps, first.imex, first.misc], [121, 122, 123, 124, 127]);
        assert_eq!([second.gpu, second.uvm, second.caps, second.imex, second.misc], [125, 126, 127, 60, 63]);
    }
}
