//! `./dev demo`: runs the examples in a cluster of its own, and shows who got what.

mod lending;
pub mod one_line;

use std::path::Path;

use crate::cluster::{self, Cluster, Options, items, kind, text};
use crate::machine::{Machine, Run, is_root};

/// Applies the shipped examples, waits until their pods run, and returns the pods' names.
pub fn run_examples(cluster: &Cluster) -> anyhow::Result<Vec<String>> {
    run_examples_in(cluster, &cluster.machine.repo.join("deploy/examples"))
}

pub fn run_examples_in(cluster: &Cluster, examples: &Path) -> anyhow::Result<Vec<String>> {
    cluster.translate("default", true)?;
    let applied = cluster.kubectl(&["apply", "-o", "name", "-f", &examples.to_string_lossy()])?;
    let pods: Vec<String> = applied.lines().filter_map(|line| line.strip_prefix("pod/")).map(String::from).collect();
    for pod in &pods {
        cluster.running(pod)?;
    }
    Ok(pods)
}

fn show(cluster: &Cluster) -> anyhow::Result<()> {
    println!("Running the examples in deploy/examples. Each container lists the GPUs that it can open:\n");
    for name in run_examples(cluster)? {
        let pod = cluster.pod(&name)?;
        for container in items(&pod["spec"]["containers"]) {
            let container = text(&container["name"]);
            println!("{name} ({container})\n    {}", cluster.sees_in(&name, container)?.join("\n    "));
        }
    }
    println!("\nRunning a Deployment and a Job from {}. Each asks in one line:\n", one_line::FOLDER);
    for pod in one_line::run(cluster)? {
        println!(
            "{} (tessera.dev/gpu: {}) went to {}\n    {}",
            pod.name,
            pod.request,
            pod.node,
            pod.gpus.join("\n    ")
        );
    }
    println!("\nWho got what, by `kubectl gpu status`:\n");
    cluster.command("kubectl").args(["gpu", "status"]).shown()?;
    lending::show(cluster)
}

pub fn run(machine: &Machine) -> anyhow::Result<()> {
    let kind = !is_root() && kind::has_docker();
    let (description, flag) = if kind {
        ("kind with eight simulated H100s on one worker and two T4s on another", " --kind")
    } else {
        ("Kubernetes with eight simulated H100s", "")
    };
    println!("Starting {description}, and installing Tessera");
    cluster::with(machine, &Options { kind, ..Options::of(&[]) }, show)?;
    println!("\nThe cluster is gone again. To get one that stays: ./dev up{flag}");
    Ok(())
}
