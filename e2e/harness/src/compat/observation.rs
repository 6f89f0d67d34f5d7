//! Runs a tree's programs in a short-lived cluster, and notes their JSON and metrics.
//!
//! The release and the checkout go through the same steps. These lead to a value for each key that can be null, and to
//! a series for each metric. Only the outside of the programs is used.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use tessera_simulator::Fault;

use super::metrics::{self, Metrics};
use super::output::{Shapes, shape_of};
use super::tree::ReleasedTree;
use crate::cluster::{self, Cluster, NAMESPACE, Options, items, text};
use crate::machine::{Machine, Run, eventually};

const GPUS: usize = 4;

pub struct Observation {
    pub output: Shapes,
    pub metrics: Metrics,
}

/// Collects the JSON of `kubectl gpu`.
struct Answers<'a> {
    cluster: &'a Cluster,
    /// The folder that it runs in.
    inputs: &'a Path,
    by_command: BTreeMap<String, Vec<Value>>,
}

impl Answers<'_> {
    /// `command` may end in a word for its argument, as in `why POD`, where that gives the answer another shape.
    fn note(&mut self, command: &str, arguments: &[&str]) -> Result<()> {
        let subcommand = command.split_once(' ').map_or(command, |(subcommand, _)| subcommand);
        let mut program = self.cluster.command("kubectl-gpu");
        program.arg(subcommand).args(arguments).args(["-o", "json"]).current_dir(self.inputs);
        // The exit status is no guide, since `doctor` and `lint` fail when they have something to report.
        let output = program.output().context("starting kubectl-gpu")?;
        let answer = serde_json::from_slice(&output.stdout).with_context(|| {
            format!("`kubectl gpu {command} -o json` printed no JSON: {}", String::from_utf8_lossy(&output.stderr))
        })?;
        self.by_command.entry(command.to_owned()).or_default().push(answer);
        Ok(())
    }
}

fn start_workloads(cluster: &Cluster, inputs: &Path) -> Result<()> {
    cluster.clear()?;
    cluster.command("kubectl").args(["create", "-f"]).arg(inputs.join("workloads.yaml")).output_of()?;
    for pod in ["idle", "slice", "share"] {
        cluster.running(pod)?;
    }
    cluster.told("waiting", &["GpuPending"])?;
    cluster.told("old-style", &["FailedScheduling"])?;
    eventually("each pod's load to be measured", || {
        let table = cluster.kubectl(&["gpu", "top"])?;
        holds!(["6Gi/", "3Gi/", "8Gi/", "90%", "45%", "idle "].iter().all(|words| table.contains(words)), "{table}")
    })
}

fn scrape(cluster: &Cluster) -> Result<Metrics> {
    let mut served = Metrics::new();
    for program in ["tessera-controller", "tessera-kubelet-plugin"] {
        let mut pages = String::new();
        for pod in cluster.own_pods(program)? {
            let name = text(&pod["metadata"]["name"]);
            pages +=
                &cluster.api.get_text(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{name}:9400/proxy/metrics"))?;
        }
        served.insert(program.to_owned(), metrics::parse(&pages)?);
    }
    Ok(served)
}

fn ask_without_cluster(answers: &mut Answers, tree: &ReleasedTree) -> Result<()> {
    answers.note("lint", &[&tree.source.join("e2e/golden/mistakes.yaml").to_string_lossy()])?;
    // The help does not show the last two spellings, so only their use can tell that they are still accepted.
    for policy in ["tessera", "firstfit", "bestfit"] {
        answers.note("simulate", &["--nodes=nodes.csv", "--pods=pods.csv", "--policy", policy])?;
    }
    Ok(())
}

fn ask_while_healthy(answers: &mut Answers) -> Result<()> {
    for command in ["status", "top", "why", "doctor"] {
        answers.note(command, &[])?;
    }
    // This gives a list too, of a running pod, whose answer has every null.
    answers.note("why", &["-A", "idle"])?;
    for pod in ["idle", "waiting", "old-style"] {
        answers.note("why POD", &[pod])?;
    }
    for size in ["1g.10gb", "8"] {
        answers.note("fit", &[size])?;
    }
    Ok(())
}

fn ask_during_faults(answers: &mut Answers) -> Result<()> {
    let cluster = answers.cluster;
    for gpu in 0..GPUS {
        cluster.fault(Fault::Xid { gpu, code: 79 })?;
    }
    eventually("every GPU to be unhealthy", || {
        let status = cluster.gpu_node(cluster.node())?;
        holds!(items(&status["gpus"]).iter().all(|gpu| gpu["unhealthy"].is_string()), "{}", status["summary"])
    })?;
    for command in ["status", "top", "doctor"] {
        answers.note(command, &[])?;
    }
    // With no plugin, the node goes offline.
    cluster.kubectl(&["delete", "daemonset", "tessera-kubelet-plugin", "-n", NAMESPACE])?;
    eventually("the plugin to stop", || holds!(cluster.own_pods("tessera-kubelet-plugin")?.is_empty()))?;
    answers.note("status", &[])
}

/// `inputs` is the folder of the workloads and of the tables for `simulate`.
pub fn make(machine: &Machine, inputs: &Path, tree: &ReleasedTree) -> Result<Observation> {
    let options = Options::of(&["--gpus", &format!("h100:{GPUS}")]);
    cluster::with(machine, &options, |cluster| {
        let mut answers = Answers { cluster, inputs, by_command: BTreeMap::new() };
        ask_without_cluster(&mut answers, tree)?;
        start_workloads(cluster, inputs)?;
        ask_while_healthy(&mut answers)?;
        let metrics = scrape(cluster)?;
        ask_during_faults(&mut answers)?;
        let output = answers.by_command.into_iter().map(|(command, all)| (command, shape_of(&all))).collect();
        Ok(Observation { output, metrics })
    })
}
