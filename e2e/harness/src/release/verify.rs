//! Installs a release as a user would: from copies of its files, with no value set.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;
use tessera_api::names::ANNOTATION_GPU;

use super::{Files, archive, host};
use crate::cluster::local::Local;
use crate::cluster::{self, Cluster, NAMESPACE, Options};
use crate::demo::run_examples_in;
use crate::machine::{Machine, Run};
use crate::workloads::{collection, pod};

/// The README's pod. Only the libraries that the image carries make it see a small GPU.
fn run_a_share(cluster: &Cluster) -> Result<()> {
    let mut notebook = pod("notebook", Value::Null);
    notebook["metadata"]["annotations"][ANNOTATION_GPU] = "10Gi".into();
    cluster.api.create(&collection("pods", "notebook"), &notebook)?;
    cluster.running("notebook")?;
    let script = "nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits; gpu-load --memory 11Gi --seconds 0 2>&1 || true";
    let seen = cluster.exec("notebook", "", script)?;
    holds!(seen.starts_with("10240\n") && seen.contains("out of memory"), "the share says: {seen}")
}

/// Installs with `program` and `words` into a new cluster, runs the examples, and asks `plugin` about them.
fn try_out(machine: &Machine, files: &Files, plugin: &Path, program: &str, words: &[&OsStr]) -> Result<()> {
    cluster::with(machine, &Options::of(&["--bare"]), |cluster| {
        let local = Local::find(&cluster.machine)?;
        local.mount_as_gpu_operator()?;
        local.import(&files.image().with_extension(""))?;
        cluster.command(program).args(words).current_dir(&files.0).output_of()?;
        cluster.wait_until_serving()?;
        let pods = run_examples_in(cluster, &files.0.join("examples"))?;
        let ask = |command| cluster.command(&plugin.to_string_lossy()).arg(command).output_of();
        let status = ask("status")?;
        ensure!(pods.iter().all(|pod| status.contains(pod)) && ask("doctor")?.contains("0 errors"), "{status}");
        cluster.clear()?;
        run_a_share(cluster)?;
        println!(
            "ok      {program} installed it, {} pods of the examples ran, {} saw them, and a share had its view",
            pods.len(),
            plugin.display()
        );
        Ok(())
    })
}

pub fn run(machine: &Machine, built: &Files) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let files = Files(folder.path().into());
    Command::new("cp")
        .arg("-r")
        .args([built.0.join("."), machine.repo.join("deploy/examples"), files.0.clone()])
        .output_of()?;
    Command::new("gunzip").arg("-k").arg(files.image()).output_of()?;
    Command::new("tar").args(["-xf", &archive(&host())?]).current_dir(&files.0).output_of()?;
    let helm = ["install", "tessera", "--create-namespace", "-n", NAMESPACE].map(OsStr::new);
    try_out(
        machine,
        &files,
        &files.0.join("kubectl-gpu"),
        "helm",
        &[&helm[..], &[files.chart().as_os_str()]].concat(),
    )?;

    println!("Installing kubectl-gpu from the last commit");
    let mut cargo = Command::new("cargo");
    cargo.args([
        "install",
        "--quiet",
        "--git",
        &format!("file://{}", machine.repo.display()),
        "kubectl-gpu",
        "--root",
        ".",
    ]);
    cargo.env_remove("CARGO_TARGET_DIR").current_dir(&files.0).shown()?;
    ensure!(fs::exists(files.0.join("bin/kubectl-gpu"))?);
    try_out(
        machine,
        &files,
        &files.0.join("bin/kubectl-gpu"),
        "kubectl",
        &["apply".as_ref(), "-f".as_ref(), files.manifests().as_os_str()],
    )
}
