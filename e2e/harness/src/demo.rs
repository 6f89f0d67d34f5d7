//! `./dev demo`.

use crate::cluster::{self, Cluster, Options, items, kind, text};
use crate::machine::{Machine, is_root};
use crate::workloads::devices;

/// Applies the shipped examples, waits until their pods run, and returns the pods' names.
pub fn run_examples(cluster: &Cluster) -> anyhow::Result<Vec<String>> {
    let examples = cluster.machine.repo.join("deploy/examples");
    let applied = cluster.kubectl(&["apply", "-o", "name", "-f", &examples.to_string_lossy()])?;
    let pods: Vec<String> = applied.lines().filter_map(|line| line.strip_prefix("pod/")).map(String::from).collect();
    pods.iter().try_for_each(|pod| cluster.running(pod).map(drop))?;
    Ok(pods)
}

fn show(cluster: &Cluster) -> anyhow::Result<()> {
    println!("Running the examples in deploy/examples. Each container lists the GPUs that it can open:\n");
    let mut rows = vec![["POD".to_owned(), "NODE".into(), "CLASS".into(), "DEVICES".into()]];
    for name in run_examples(cluster)? {
        let (pod, claim) = (cluster.pod(&name)?, cluster.claim_of(&name)?);
        for container in items(&pod["spec"]["containers"]).iter().map(|it| text(&it["name"])) {
            println!("{name} ({container})\n    {}", cluster.sees_in(&name, container)?.join("\n    "));
        }
        let class = text(&claim["spec"]["devices"]["requests"][0]["exactly"]["deviceClassName"]);
        rows.push([name, text(&pod["spec"]["nodeName"]).into(), class.into(), devices(&claim).join(", ")]);
    }
    println!("\nWho got what:\n");
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for [pod, node, class, devices] in &rows {
        println!("{pod:0$}   {node:1$}   {class:2$}   {devices}", width(0), width(1), width(2));
    }
    Ok(())
}

pub fn run(machine: &Machine) -> anyhow::Result<()> {
    let kind = !is_root() && kind::has_docker();
    let (cluster, flag) = if kind {
        ("kind with eight simulated H100s on one worker and two T4s on another", " --kind")
    } else {
        ("Kubernetes with eight simulated H100s", "")
    };
    println!("Starting {cluster}, and installing Tessera");
    cluster::with(machine, &Options { kind, ..Options::of(&[]) }, show)?;
    println!("\nThe cluster is gone again. To get one that stays: ./dev up{flag}");
    Ok(())
}
