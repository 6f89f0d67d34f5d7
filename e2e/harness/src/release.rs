//! `./dev release`: everything that is handed to users.

mod verify;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::{Value, json};

use crate::cluster::NAMESPACE;
use crate::images;
use crate::machine::{Machine, Run};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAX_IMAGE_MIB: f64 = 30.0;

#[derive(Args)]
pub struct Options {
    /// The repository that the image will be pushed to. The chart and the manifests name it.
    #[arg(long, default_value = "localhost/tessera", value_name = "REPOSITORY")]
    image: String,
    /// The folder to write into. By default `dist` of the checkout.
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// The address under which the files will be published, for the krew manifest. By default the folder's own.
    #[arg(long, value_name = "URL")]
    url: Option<String>,
    /// Also build kubectl-gpu for this Rust target, whose toolchain must be installed.
    #[arg(long, value_name = "TRIPLE")]
    target: Vec<String>,
    /// Then install the files into new clusters, away from the checkout. Needs root.
    #[arg(long)]
    verify: bool,
}

/// The files of a release, in one folder.
struct Files(PathBuf);

impl Files {
    fn image(&self) -> PathBuf {
        self.0.join(format!("tessera-image-{VERSION}.tar.gz"))
    }

    fn chart(&self) -> PathBuf {
        self.0.join(format!("tessera-{VERSION}.tgz"))
    }

    fn manifests(&self) -> PathBuf {
        self.0.join(format!("tessera-{VERSION}.yaml"))
    }
}

fn image(machine: &Machine, repository: &str, files: &Files) -> Result<()> {
    let archive = files.image().with_extension("");
    images::write_tessera(machine, &[&format!("{repository}:{VERSION}")], &archive)?;
    Command::new("gzip").arg("-9nf").arg(archive).output_of()?;
    let mib = fs::metadata(files.image())?.len() as f64 / f64::from(1 << 20);
    holds!(mib < MAX_IMAGE_MIB, "the image has {mib:.1} MiB, and must stay under {MAX_IMAGE_MIB}")
}

fn chart(machine: &Machine, repository: &str, files: &Files) -> Result<()> {
    let work = tempfile::tempdir()?;
    Command::new("cp").arg("-r").arg(machine.repo.join("deploy/helm/tessera")).arg(work.path()).output_of()?;
    let chart = work.path().join("tessera");
    let default = "\n  repository: tessera\n";
    let values = fs::read_to_string(chart.join("values.yaml"))?;
    ensure!(values.contains(default), "values.yaml has another image.repository");
    fs::write(chart.join("values.yaml"), values.replace(default, &format!("\n  repository: {}\n", json!(repository))))?;
    machine
        .command("helm")
        .args(["package", "--version", VERSION, "--app-version", VERSION, "-d"])
        .args([&files.0, &chart])
        .output_of()?;

    // The uninstall hook is left out, since kubectl would run it at once.
    let flags = ["template", "tessera", "--no-hooks", "--kube-version=1.34.0", "-n", NAMESPACE];
    let objects = machine.command("helm").args(flags).arg(files.chart()).output_of()?;
    let namespace = format!(
        "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: {NAMESPACE}\n  labels: {{pod-security.kubernetes.io/enforce: privileged}}\n"
    );
    Ok(fs::write(files.manifests(), namespace + &objects)?)
}

/// A Rust target's system and architecture, by krew's names.
fn platform(target: &str) -> Result<(&'static str, &'static str)> {
    let os = ["linux", "darwin", "windows"].into_iter().find(|os| target.contains(os));
    let architectures = [("x86_64-", "amd64"), ("aarch64-", "arm64")];
    let arch = architectures.into_iter().find(|(start, _)| target.starts_with(start)).map(|(_, arch)| arch);
    os.zip(arch).context("--target: use one for Linux, macOS or Windows, on x86_64 or aarch64")
}

fn host() -> String {
    format!("{}-linux", std::env::consts::ARCH)
}

fn archive(target: &str) -> Result<String> {
    platform(target).map(|(os, arch)| format!("kubectl-gpu-{VERSION}-{os}-{arch}.tar.gz"))
}

/// Packs the program for one target, and returns its entry for the krew manifest.
fn plugin(machine: &Machine, program: &Path, target: &str, url: &str, files: &Files) -> Result<Value> {
    let (os, arch) = platform(target)?;
    let name = archive(target)?;
    let bin = if os == "windows" { "kubectl-gpu.exe" } else { "kubectl-gpu" };
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "-czf"])
        .arg(files.0.join(&name))
        .arg("-C")
        .arg(program)
        .args([bin, "-C"])
        .arg(&machine.repo)
        .arg("LICENSE")
        .output_of()?;
    let sha256 = images::sha256(&files.0.join(&name))?;
    let uri = format!("{}/{name}", url.trim_end_matches('/'));
    Ok(json!({"selector": {"matchLabels": {"os": os, "arch": arch}}, "uri": uri, "sha256": sha256, "bin": bin}))
}

fn krew(machine: &Machine, options: &Options, files: &Files) -> Result<()> {
    let url = options.url.clone().unwrap_or(format!("file://{}", files.0.display()));
    let mut platforms = vec![plugin(machine, &machine.programs, &host(), &url, files)?];
    for target in &options.target {
        Command::new("cargo")
            .args(["build", "--release", "--locked", "-p", "kubectl-gpu", "--target", target])
            .current_dir(&machine.repo)
            .shown()?;
        platforms.push(plugin(machine, &machine.programs.with_file_name(target).join("release"), target, &url, files)?);
    }
    let spec = json!({
        "version": format!("v{VERSION}"),
        "shortDescription": "Show and explain GPU use under Tessera",
        "description": "Shows who has which GPUs, what is free, why a pod waits and what is wasted.",
        "platforms": platforms,
    });
    let manifest = json!({"apiVersion": "krew.googlecontainertools.github.com/v1alpha2", "kind": "Plugin", "metadata": {"name": "gpu"}, "spec": spec});
    Ok(fs::write(files.0.join("gpu.yaml"), serde_saphyr::to_string(&manifest)?)?)
}

pub fn run(machine: &Machine, options: &Options) -> Result<()> {
    let name = options.image.rsplit('/').next().unwrap_or_default();
    ensure!(
        !name.is_empty() && !name.contains([':', '@']),
        "--image: give a repository with no tag; the tag is {VERSION}"
    );
    let mut platforms = vec![platform(&host())?];
    for target in &options.target {
        ensure!(
            !platforms.contains(&platform(target)?),
            "--target: {target} is for a platform that is built already; leave it out"
        );
        platforms.push(platform(target)?);
    }
    if !crate::machine::has_program("helm") {
        machine.fetch("cluster")?;
    }
    let files = Files(std::path::absolute(options.out.clone().unwrap_or(machine.repo.join("dist")))?);
    fs::create_dir_all(&files.0)?;
    image(machine, &options.image, &files)?;
    chart(machine, &options.image, &files)?;
    krew(machine, options, &files)?;
    let mut written = fs::read_dir(&files.0)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    written.sort();
    for path in written {
        println!("{:>8.2} MiB  {}", fs::metadata(&path)?.len() as f64 / f64::from(1 << 20), path.display());
    }
    if options.verify {
        verify::run(machine, &files)?;
    }
    Ok(())
}
