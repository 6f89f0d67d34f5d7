//! The part of `./dev test` that needs no cluster.

mod links;
mod module_rings;
mod oldest_libc;

use std::path::PathBuf;
use std::process::Command;

use anyhow::ensure;
use kube::CustomResourceExt;
use tessera_api::gpubudget::GpuBudget;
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
        (
            machine.repo.join("deploy/helm/tessera/files/gpubudgets.json"),
            format!("{:#}\n", serde_json::json!(GpuBudget::crd())),
        ),
        (machine.repo.join("docs/values.md"), reference::values_page(machine)?),
        (machine.repo.join("docs/other-stacks.md"), reference::other_stacks::page()),
        (
            machine.repo.join("deploy/helm/tessera/files/other-stacks.json"),
            format!("{:#}\n", reference::other_stacks::patterns()),
        ),
    ])
}

/// NVIDIA's own binding must read from the simulator what it read from the real GPUs.
fn check_abi(machine: &Machine, model: &str) -> anyhow::Result<()> {
    std::fs::create_dir_all(machine.repo.join(".dev"))?;
    let folder = tempfile::tempdir_in(machine.repo.join(".dev"))?;
    let kernel = folder.path().join("kernel");
    let root = folder.path().join("root");
    let programs = &machine.programs;
    std::fs::create_dir(&kernel)?;
    std::fs::create_dir(&root)?;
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

/// Shows a command line and runs it in the checkout. Its words are split at white space.
fn step(machine: &Machine, line: &str) -> anyhow::Result<()> {
    let words: Vec<&str> = line.split_whitespace().collect();
    println!("== {}", words.join(" "));
    machine.command(words[0]).args(&words[1..]).current_dir(&machine.repo).shown()
}

/// The files that match and that git does not ignore, one on each line.
fn files(machine: &Machine, patterns: &[&str]) -> anyhow::Result<String> {
    Command::new("git")
        .args(["ls-files", "-co", "--exclude-standard"])
        .args(patterns)
        .current_dir(&machine.repo)
        .output_of()
}

fn lint_chart(machine: &Machine) -> anyhow::Result<()> {
    let extras = "metrics.prometheusOperator=true,metrics.dashboard=true,autoscaler.placeholders=true";
    for helm in ["helm", "helm3"] {
        // Only the administrator knows the API server's addresses.
        let lint = format!(
            "{helm} lint --strict --kube-version 1.34.0 deploy/helm/tessera --set networkPolicy.apiServer[0].ipBlock.cidr=192.0.2.0/28"
        );
        step(machine, &format!("{lint} --set {extras} --values deploy/values/hardened.yaml"))?;
        for file in files(machine, &[":(glob)deploy/values/*.yaml"])?.lines() {
            step(machine, &format!("{lint} --values {file}"))?;
        }
    }
    for (value, words) in [
        ("kubeletPlugin.updateStrategy.rollingUpdate.maxSurge=1", "cannot have two plugins"),
        ("networkPolicy.enabled=true", "networkPolicy.apiServer is empty"),
        ("controller.webhookPort=9400", "choose another"),
    ] {
        let mut helm = machine.command("helm");
        helm.args(["template", "--kube-version=1.34.0", "deploy/helm/tessera", "--set", value])
            .current_dir(&machine.repo);
        ensure!(helm.output_of().is_err_and(|error| format!("{error:#}").contains(words)), "the chart takes {value}");
    }
    Ok(())
}

/// `./dev test --quick`: formats, lints and unit tests, with the fastest first. It needs no root.
pub fn quick(machine: &Machine) -> anyhow::Result<()> {
    machine.fetch("cluster")?;
    machine.fetch("linters")?;
    step(machine, "cargo fmt --all --check")?;
    println!("== modules that need each other");
    module_rings::check(machine)?;
    println!("== the generated files and the reference pages against the code");
    for (path, content) in generated(machine)? {
        ensure!(std::fs::read_to_string(&path)? == content, "{} is out of date; run ./dev generate", path.display());
    }
    reference::check(machine)?;
    links::check(&machine.repo, &files(machine, &["*.md"])?)?;
    lint_chart(machine)?;
    step(machine, &format!("shellcheck {}", files(machine, &["*.sh", "dev", ".ci/run"])?))?;
    step(machine, &format!("mypy --strict --ignore-missing-imports {}", files(machine, &["*.py"])?))?;
    step(machine, "cargo-deny --locked check licenses sources")?;
    step(machine, "cargo clippy --workspace --all-targets --features tessera-fuzz/program --locked -- -D warnings")?;
    step(machine, "cargo clippy --profile container -p tessera-shim --locked -- -D warnings")?;
    step(machine, "cargo test --workspace --locked")
}

/// The quick checks, and those that need root or the scenarios' tools.
pub fn all(machine: &Machine) -> anyhow::Result<()> {
    ensure!(
        is_root(),
        "the scenarios need root: run `sudo -E env PATH=\"$PATH\" ./dev test`, or `./dev test --quick` without them"
    );
    quick(machine)?;
    machine.fetch("scenarios")?;
    step(machine, "promtool test rules e2e/alerts.test.yaml")?;
    println!("== a share's libraries on glibc 2.17");
    oldest_libc::check(machine)?;
    println!("== nvidia-ml-py against the simulator");
    for model in ["h100", "h200"] {
        check_abi(machine, model)?;
    }
    Ok(())
}
