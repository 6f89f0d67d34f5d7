//! Sets up the kernel folder and the driver root, and reboots the machine in them.
//!
//! Either folder may be bind-mounted elsewhere, so they are emptied and never replaced.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};

use crate::driver_files::{self, link, make_folder, set_mode, write};
use crate::machine::Machine;
use crate::majors::Majors;
use crate::spec::Spec;
use crate::state::State;
use crate::sysfs::{self, Node};
use crate::{nodes, processes};

/// Replaces the contents of `kernel` and `root` with a new machine. This needs root, and `cc`.
///
/// `library` is this crate built as a shared library, and `program` is `gpusim`.
pub fn install(spec: &Spec, kernel: &Path, root: &Path, library: &Path, program: &Path) -> anyhow::Result<()> {
    spec.validate()?;
    for input in [library, program] {
        ensure!(input.is_file(), "{} is missing; build the package tessera-simulator", input.display());
    }
    let mut state = State::new(spec);
    empty(kernel)?;
    empty(root)?;
    set_mode(kernel, 0o777)?;
    set_mode(root, 0o755)?;
    driver_files::install(root, &spec.driver_version, library, program)?;
    // A program that has no driver mounted finds this one, as if it ran on the host.
    driver_files::copy_as_cuda(library, &kernel.join("libcuda.so.1"))?;
    write_sysfs(&root.join("sys"), &state)?;
    boot(kernel, root, &mut state)?;
    Machine::open(kernel).create(&state)
}

/// Does to the GPUs what a reboot does.
///
/// Instances, vGPUs, settings, contexts and faults vanish, every function returns to its own driver, and MIG mode goes
/// off on Hopper. The minors are reversed and the majors change, so that device numbers remembered from before are
/// wrong.
pub fn reboot(kernel: &Path, root: &Path) -> anyhow::Result<()> {
    Machine::open(kernel).update(|state| {
        state.reboot();
        boot(kernel, root, state)
    })?
}

/// Writes what lasts for one boot.
fn boot(kernel: &Path, root: &Path, state: &mut State) -> anyhow::Result<()> {
    let host_devices = fs::read_to_string("/proc/devices").context("read /proc/devices")?;
    let majors = Majors::choose(&host_devices, state.boots)?;
    state.majors = majors;
    for dev in [kernel.join("dev"), root.join("dev")] {
        empty(&dev)?;
        nodes::make_nodes(&dev, state)?;
    }
    ensure!(
        nodes::may_open(kernel, "nvidiactl"),
        "device nodes in {} cannot be opened; is its file system mounted nodev?",
        kernel.display()
    );
    make_folder(&kernel.join("dev/nvidia-caps"))?;
    nodes::make_capability_nodes(&kernel.join("dev"), state)?;

    write(&root.join("proc/devices"), majors.proc_devices())?;
    write(&root.join("proc/driver/nvidia-caps/mig-minors"), nodes::mig_minors())?;

    let processes = kernel.join(processes::FOLDER);
    empty(&processes)?;
    set_mode(&processes, 0o777)
}

fn write_sysfs(sys: &Path, state: &State) -> anyhow::Result<()> {
    for (path, node) in sysfs::describe_fixed(state).nodes() {
        let path = sys.join(path);
        match node {
            Node::Folder => make_folder(&path)?,
            Node::Link(target) => link(&path, target)?,
            Node::File { text, .. } => write(&path, text.as_deref().unwrap_or_default())?,
        }
    }
    Ok(())
}

/// Leaves `folder` existing and empty.
fn empty(folder: &Path) -> anyhow::Result<()> {
    make_folder(folder)?;
    for entry in fs::read_dir(folder).with_context(|| format!("list {}", folder.display()))? {
        let entry = entry?;
        let path = entry.path();
        let removed = if entry.file_type()?.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
        removed.with_context(|| format!("remove {}", path.display()))?;
    }
    Ok(())
}
