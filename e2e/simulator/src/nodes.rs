//! Device numbers and nodes, and which devices the calling process may use.
//!
//! The majors come from the range that Linux leaves for local use, and no driver is behind them. Opening such a node
//! gives `ENXIO` once the device cgroup has allowed it, and `EPERM` if not. The kernel folder has a node for every
//! device, so any process can ask the real kernel which simulated devices its container was given.

use std::fmt::Write;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, ensure};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use serde::{Deserialize, Serialize};

use crate::state::{ComputeInstance, GpuState, Instance, State};

const LOCAL_MAJORS: [u32; 12] = [120, 121, 122, 123, 124, 125, 126, 127, 60, 61, 62, 63];

/// The real driver numbers capabilities for this many GPUs, GPU instances on each, and compute instances in those.
const GPU_MINORS: u32 = 32;
pub(crate) const INSTANCE_IDS: u32 = 15;
const COMPUTE_IDS: u32 = 8;

/// The character majors of one boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Majors {
    gpu: u32,
    uvm: u32,
    caps: u32,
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

    /// Makes the nodes that a host has in `/dev`.
    pub fn make_nodes(self, dev: &Path, state: &State) -> anyhow::Result<()> {
        make_node(&dev.join("nvidiactl"), self.gpu, 255)?;
        make_node(&dev.join("nvidia-uvm"), self.uvm, 0)?;
        make_node(&dev.join("nvidia-uvm-tools"), self.uvm, 1)?;
        state.gpus.iter().try_for_each(|gpu| make_node(&dev.join(gpu_node(gpu)), self.gpu, gpu.minor))
    }

    /// Makes the nodes of every instance that could come to exist, so that creating one needs no `mknod`.
    pub fn make_capability_nodes(self, dev: &Path, state: &State) -> anyhow::Result<()> {
        for gpu in state.gpus.iter().filter(|gpu| gpu.sheet().has_mig()) {
            for minor in capability(gpu.minor, 0, None)..capability(gpu.minor + 1, 0, None) {
                make_node(&dev.join(capability_node(minor)), self.caps, minor)?;
            }
        }
        Ok(())
    }
}

fn make_node(path: &Path, major: u32, minor: u32) -> anyhow::Result<()> {
    mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))
        .with_context(|| format!("make the device node {}, which needs root", path.display()))?;
    fs::set_permissions(path, Permissions::from_mode(0o666)).with_context(|| format!("chmod {}", path.display()))
}

/// The minor that grants access to a GPU instance, or to one of its compute instances.
fn capability(gpu_minor: u32, instance: u32, compute: Option<u32>) -> u32 {
    3 + (gpu_minor * INSTANCE_IDS + instance) * (1 + COMPUTE_IDS) + compute.map_or(0, |id| id + 1)
}

fn gpu_node(gpu: &GpuState) -> String {
    format!("nvidia{}", gpu.minor)
}

fn capability_node(minor: u32) -> String {
    format!("nvidia-caps/nvidia-cap{minor}")
}

/// The text of `/proc/driver/nvidia-caps/mig-minors`.
pub(crate) fn mig_minors() -> String {
    let mut text = "config 1\nmonitor 2\n".to_owned();
    for gpu in 0..GPU_MINORS {
        for instance in 0..INSTANCE_IDS {
            let _ = writeln!(text, "gpu{gpu}/gi{instance}/access {}", capability(gpu, instance, None));
            for id in 0..COMPUTE_IDS {
                let _ = writeln!(text, "gpu{gpu}/gi{instance}/ci{id}/access {}", capability(gpu, instance, Some(id)));
            }
        }
    }
    text
}

pub(crate) fn may_open(kernel: &Path, node: &str) -> bool {
    File::open(kernel.join("dev").join(node)).is_err_and(|error| error.raw_os_error() == Some(libc::ENXIO))
}

/// The indexes of the GPUs that this process may use.
pub(crate) fn visible_gpus(kernel: &Path, state: &State) -> Vec<usize> {
    let visible = |gpu: &GpuState| gpu.is_on_nvidia() && may_open(kernel, &gpu_node(gpu));
    (0..state.gpus.len()).filter(|index| visible(&state.gpus[*index])).collect()
}

/// The MIG devices on a visible GPU that this process may use.
pub(crate) fn visible_mig_devices<'a>(
    kernel: &Path,
    gpu: &'a GpuState,
) -> impl Iterator<Item = (&'a Instance, &'a ComputeInstance)> {
    gpu.mig_devices().filter(move |(instance, compute)| {
        let minors = [None, Some(compute.id)].map(|id| capability(gpu.minor, instance.id, id));
        minors.into_iter().all(|minor| may_open(kernel, &capability_node(minor)))
    })
}

/// The UUIDs of what CUDA could run on in this process: whole GPUs with MIG off, and MIG devices.
pub fn cuda_devices(kernel: &Path, state: &State) -> Vec<String> {
    let mut uuids = Vec::new();
    for gpu in visible_gpus(kernel, state).into_iter().map(|index| &state.gpus[index]) {
        if gpu.mig_enabled {
            uuids.extend(visible_mig_devices(kernel, gpu).map(|(_, compute)| compute.uuid.clone()));
        } else {
            uuids.push(gpu.uuid.clone());
        }
    }
    uuids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capability_minors_match_the_real_driver() {
        let text = mig_minors();
        let lines: Vec<_> = text.lines().collect();
        assert_eq!(lines.len(), 4322);
        assert_eq!(lines[10..13], ["gpu0/gi0/ci7/access 11", "gpu0/gi1/access 12", "gpu0/gi1/ci0/access 13"]);
    }

    #[test]
    fn majors_avoid_the_hosts_drivers_and_change_with_each_boot() {
        let host = "Character devices:\n120 lab\n\nBlock devices:\n121 disk\n";
        let [first, second] = [0, 1].map(|boots| Majors::choose(host, boots).unwrap());
        assert_eq!([first.gpu, first.uvm, first.caps, first.imex, first.misc], [121, 122, 123, 124, 127]);
        assert_eq!([second.gpu, second.uvm, second.caps, second.imex, second.misc], [125, 126, 127, 60, 63]);
    }
}
