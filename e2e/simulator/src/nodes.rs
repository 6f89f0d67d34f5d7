//! Device numbers and nodes, and which devices the calling process may use.
//!
//! The majors come from the range that Linux leaves for local use, and no driver is behind them. Opening such a node
//! gives `ENXIO` once the device cgroup has allowed it, and `EPERM` if not. The kernel folder has a node for every
//! device, so any process can ask the real kernel which simulated devices its container was given.

use std::fmt::Write;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::state::{ComputeInstance, GpuState, Instance, State};

/// The real driver numbers capabilities for this many GPUs, GPU instances on each, and compute instances in those.
const GPU_MINORS: u32 = 32;
pub(crate) const INSTANCE_IDS: u32 = 15;
const COMPUTE_IDS: u32 = 8;

/// Makes the nodes that a host has in `/dev`.
pub(crate) fn make_nodes(dev: &Path, state: &State) -> anyhow::Result<()> {
    let majors = state.majors;
    make_node(&dev.join("nvidiactl"), majors.gpu, 255)?;
    make_node(&dev.join("nvidia-uvm"), majors.uvm, 0)?;
    make_node(&dev.join("nvidia-uvm-tools"), majors.uvm, 1)?;
    for gpu in &state.gpus {
        make_node(&dev.join(gpu_node(gpu)), majors.gpu, gpu.minor)?;
    }
    Ok(())
}

/// Makes the nodes of every instance that could come to exist, so that creating one needs no `mknod`.
pub(crate) fn make_capability_nodes(dev: &Path, state: &State) -> anyhow::Result<()> {
    for gpu in state.gpus.iter().filter(|gpu| gpu.sheet().has_mig()) {
        for minor in capability(gpu.minor, 0, None)..capability(gpu.minor + 1, 0, None) {
            make_node(&dev.join(capability_node(minor)), state.majors.caps, minor)?;
        }
    }
    Ok(())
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
}
