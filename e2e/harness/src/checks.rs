//! The part of `./dev test` that needs no cluster.

use std::path::PathBuf;
use std::process::Command;

use anyhow::ensure;
use kube::CustomResourceExt;
use tessera_api::gpunode::GpuNode;
use tessera_simulator::Spec;

use crate::machine::{Machine, Run, is_root};
use crate::reference;

/// The files that are generated from the code, with what they should hold.
pub fn generated(machine: &Machine) -> anyhow::Result<Vec<(PathBuf, String)>> {
    Ok(vec![
        (
            machine.repo.join("deploy/helm/tessera/files/gpunodes.json"),
            format!("{:#}\n", serde_json::json!(GpuNode::crd())),
        ),
        (machine.repo.join("docs/values.md"), reference::values_page(machine)?),
    ])
}

/// NVIDIA's own binding must read from the simulator what it read from the real GPUs.
fn check_abi(machine: &Machine, model: &str) -> anyhow::Result<()> {
    std::fs::create_dir_all(machine.repo.join(".dev"))?;
    let folder = tempfile::tempdir_in(machine.repo.join(".dev"))?;
    let (kernel, root, programs) = (folder.path().join("kernel"), folder.path().join("root"), &machine.programs);
    [&kernel, &root].into_iter().try_for_each(std::fs::create_dir)?;
    tessera_simulator::install(
        &Spec::parse("abi", model)?,
        &kernel,
        &root,
        &programs.join("libtessera_simulator.so"),
        &programs.join("gpusim"),
    )?;
    let simulator = machine.repo.join("e2e/simulator");
    let mut python = machine.command("tessera-python");
    python
        .arg(simulator.join("check_abi.py"))
        .arg(root)
        .arg(simulator.join(format!("models/{model}.json")))
        .env("GPUSIM_DIR", kernel)
        .shown()
}

pub fn run(machine: &Machine) -> anyhow::Result<()> {
    ensure!(is_root(), "the scenarios need root: run `sudo -E env PATH=\"$PATH\" ./dev test`");
    ["cluster", "linters", "scenarios"].into_iter().try_for_each(|part| machine.fetch(part))?;
    let tracked = |patterns: &[&str]| {
        Command::new("git")
            .args(["ls-files", "-co", "--exclude-standard"])
            .args(patterns)
            .current_dir(&machine.repo)
            .output_of()
    };
    let lint = "helm lint --strict --kube-version 1.34.0 deploy/helm/tessera";
    let mut lines = vec![
        "cargo fmt --all --check".into(),
        "cargo clippy --workspace --all-targets --locked -- -D warnings".into(),
        "cargo check --workspace --all-targets --locked".into(),
        format!("shellcheck {}", tracked(&["*.sh", "dev", ".ci/run"])?),
        format!("mypy --strict --ignore-missing-imports {}", tracked(&["*.py"])?),
        format!("{lint} --set metrics.prometheusOperator=true,metrics.dashboard=true,autoscaler.placeholders=true"),
        "promtool test rules e2e/alerts.test.yaml".into(),
        String::from("cargo test --workspace --locked"),
    ];
    lines.extend(tracked(&[":(glob)deploy/values/*.yaml"])?.lines().map(|file| format!("{lint} --values {file}")));
    for line in &lines {
        let words: Vec<&str> = line.split_whitespace().collect();
        println!("== {}", words.join(" "));
        machine.command(words[0]).args(&words[1..]).current_dir(&machine.repo).shown()?;
    }
    for (path, content) in generated(machine)? {
        ensure!(std::fs::read_to_string(&path)? == content, "{} is out of date; run ./dev generate", path.display());
    }
    println!("== the reference pages against the code");
    reference::check(machine)?;
    println!("== nvidia-ml-py against the simulator");
    ["h100", "h200"].into_iter().try_for_each(|model| check_abi(machine, model))
}
