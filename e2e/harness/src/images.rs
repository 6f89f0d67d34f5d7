//! Builds image archives with no container engine.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::machine::{CONTAINER_FILES, Machine, Run};

pub const TESSERA: &str = "localhost/tessera";
pub const WORKLOAD: &str = "localhost/workload:dev";
/// The examples name these images. The workload image stands in for them, so that nothing is pulled.
const EXAMPLES: [&str; 2] = ["docker.io/library/ubuntu:24.04", "docker.io/nvidia/cuda:12.4.1-base-ubuntu22.04"];
/// Waits for good, and ends at once when asked to.
pub const IDLE: &str = "trap exit TERM; sleep 86400 & wait";

pub fn sha256(file: &Path) -> anyhow::Result<String> {
    let mut digest = Sha256::new();
    std::io::copy(&mut File::open(file)?, &mut digest)?;
    Ok(format!("{:x}", digest.finalize()))
}

/// Writes an archive of an image whose one layer is `work/layer.tar`.
pub fn pack(work: &Path, tags: &[&str], config: Value, archive: &Path) -> anyhow::Result<()> {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let rootfs = json!({"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&work.join("layer.tar"))?)]});
    fs::write(
        work.join("config.json"),
        json!({"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}).to_string(),
    )?;
    fs::write(
        work.join("manifest.json"),
        json!([{"Config": "config.json", "RepoTags": tags, "Layers": ["layer.tar"]}]).to_string(),
    )?;
    Command::new("tar")
        .arg("-C")
        .arg(work)
        .arg("-cf")
        .arg(archive)
        .args(["manifest.json", "config.json", "layer.tar"])
        .output_of()?;
    Ok(())
}

/// Writes an image of `programs` and this machine's C library, after `finish` has changed its root folder.
pub fn build(
    machine: &Machine,
    programs: &[PathBuf],
    tags: &[&str],
    config: Value,
    archive: &Path,
    finish: impl FnOnce(&Path) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let work = tempfile::tempdir()?;
    let root = work.path().join("root");
    Command::new(machine.repo.join("deploy/image-root.sh")).arg(&root).args(programs).output_of()?;
    finish(&root)?;
    Command::new("tar")
        .args(["--owner=0", "--group=0", "-C"])
        .arg(&root)
        .arg("-cf")
        .arg(work.path().join("layer.tar"))
        .arg(".")
        .output_of()?;
    pack(work.path(), tags, config, archive)
}

/// Writes Tessera's image, laid out as the Dockerfile does it.
pub fn write_tessera(machine: &Machine, tags: &[&str], archive: &Path) -> anyhow::Result<()> {
    let programs = ["tessera-controller", "tessera-kubelet-plugin"].map(|name| machine.programs.join(name));
    build(machine, &programs, tags, json!({"Env": ["PATH=/usr/bin"], "User": "65532:65532"}), archive, |root| {
        // An earlier release's tree has no such files.
        if machine.repo.join("deploy/container-files.sh").exists() {
            let folder = root.join("usr/lib/tessera");
            fs::create_dir_all(&folder)?;
            for name in CONTAINER_FILES {
                fs::copy(machine.container_files().join(name), folder.join(name))?;
            }
        }
        Ok(())
    })
}

/// Writes Tessera's image and the workload image into `folder`.
pub fn write_all(machine: &Machine, folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    // The second tag lets a scenario upgrade to another image.
    write_tessera(machine, &[&format!("{TESSERA}:dev"), &format!("{TESSERA}:next")], &folder.join("tessera.tar"))?;
    write_workload(machine, &[WORKLOAD, EXAMPLES[0], EXAMPLES[1]], &folder.join("workload.tar"), |_| Ok(()))
}

/// Writes an image with a shell and the stand-ins for CUDA programs, after `finish` has changed its root folder.
pub fn write_workload(
    machine: &Machine,
    tags: &[&str],
    archive: &Path,
    finish: impl FnOnce(&Path) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let busybox = machine.tools.join("bin/busybox");
    // CUDA's images ask NVIDIA's runtime for every GPU.
    let config = json!({"Env": ["PATH=/usr/bin", "NVIDIA_VISIBLE_DEVICES=all"], "Cmd": ["sh", "-c", IDLE]});
    build(machine, &[machine.programs.join("gpusim"), busybox.clone()], tags, config, archive, |root| {
        let programs = root.join("usr/bin");
        fs::rename(programs.join("gpusim"), programs.join("gpu-load"))?;
        symlink("gpu-load", programs.join("cuda-probe"))?;
        for name in Command::new(&busybox).arg("--list").output_of()?.lines().filter(|name| *name != "busybox") {
            symlink("busybox", programs.join(name))?;
        }
        finish(root)
    })
}
