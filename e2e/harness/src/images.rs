//! Builds image archives with no container engine.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::machine::{Machine, Run};

pub const TESSERA: &str = "localhost/tessera";
pub const WORKLOAD: &str = "localhost/workload:dev";
/// The examples name this image. The workload image stands in for it, so that nothing is pulled.
const EXAMPLES: &str = "docker.io/library/ubuntu:24.04";
/// Waits for good, and ends at once when asked to.
pub const IDLE: &str = "trap exit TERM; sleep 86400 & wait";

/// Writes an archive of an image whose one layer is `work/layer.tar`.
pub fn pack(work: &Path, tags: &[&str], config: Value, archive: &Path) -> anyhow::Result<()> {
    let mut digest = Sha256::new();
    std::io::copy(&mut File::open(work.join("layer.tar"))?, &mut digest)?;
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let rootfs = json!({"type": "layers", "diff_ids": [format!("sha256:{:x}", digest.finalize())]});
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

fn build(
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

/// Writes Tessera's image, laid out as the Dockerfile does it, and the workload image into `folder`.
pub fn write_all(machine: &Machine, folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    let programs = ["tessera-controller", "tessera-kubelet-plugin"].map(|name| machine.programs.join(name));
    // The second tag lets a scenario upgrade to another image.
    let tags = [format!("{TESSERA}:dev"), format!("{TESSERA}:next")];
    let config = json!({"Env": ["PATH=/usr/bin"], "User": "65532:65532"});
    build(machine, &programs, &[&tags[0], &tags[1]], config, &folder.join("tessera.tar"), |_| Ok(()))?;

    let busybox = machine.tools.join("bin/busybox");
    let config = json!({"Env": ["PATH=/usr/bin"], "Cmd": ["sh", "-c", IDLE]});
    build(
        machine,
        &[machine.programs.join("gpusim"), busybox.clone()],
        &[WORKLOAD, EXAMPLES],
        config,
        &folder.join("workload.tar"),
        |root| {
            fs::rename(root.join("usr/bin/gpusim"), root.join("usr/bin/gpu-load"))?;
            let applets = Command::new(&busybox).arg("--list").output_of()?;
            Ok(applets
                .lines()
                .filter(|name| *name != "busybox")
                .try_for_each(|name| symlink("busybox", root.join("usr/bin").join(name)))?)
        },
    )
}
