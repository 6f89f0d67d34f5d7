//! End-to-end scenarios: the real chart on a real control plane, kubelet and containerd, with simulated GPUs.
//!
//! A scenario starts on a node with the GPUs that it names and no workloads. When it ends, the runner checks that
//! everything agrees, removes the workloads, and checks that nothing is left.

mod allocation;
mod answers;
mod cli;
mod contention;
mod crashes;
mod differential;
mod filters;
mod gangs;
mod health;
mod lifecycle;
mod machines;
mod metrics;
mod mig;
mod multi_node;
mod nodes;
mod old_manifests;
mod one_line;
mod outages;
mod priorities;
mod real_pods;
mod recovery;
mod shares;
mod teams;
mod whole;

use std::time::Instant;

use anyhow::ensure;
use tessera_simulator::Spec;

use crate::cluster::{self, Cluster, Options};
use crate::machine::{Machine, eventually};
use crate::workloads::volumes;
use crate::{agreement, hollow};

/// The gates that are on by default from Kubernetes 1.36.
const BETA_GATES: &str = "DRAPartitionableDevices=true,DRADeviceTaints=true,DRAConsumableCapacity=true,DRADeviceBindingConditions=true,ResourceHealthStatus=true,DRAExtendedResource=true";
/// Shorter waits than a real cluster wants.
const VALUES: [&str; 6] = [
    "--set",
    "health.quietSeconds=2,health.hangSeconds=5",
    "--set",
    "controller.saveAfterSeconds=5,controller.minimumRunSeconds=2,budgets.graceSeconds=4",
    "--set",
    "controller.gateSeconds=10",
];

#[derive(Clone, Copy)]
pub struct Scenario {
    name: &'static str,
    gpus: &'static str,
    /// Whether it runs in the other cluster: with `BETA_GATES`, restricted pods by default, and another kubelet folder.
    beta: bool,
    /// Whether it reaches into the processes of a local cluster.
    local_only: bool,
    /// Whether it needs both of kind's workers.
    multi_node: bool,
    run: fn(&Cluster) -> anyhow::Result<()>,
}

/// A scenario named after its function.
macro_rules! scenario {
    ($run:path, $gpus:expr $(, $field:ident)*) => {
        $crate::scenarios::Scenario { $($field: true,)* ..$crate::scenarios::Scenario::new(stringify!($run), $gpus, $run) }
    };
}
pub(crate) use scenario;

impl Scenario {
    fn new(name: &'static str, gpus: &'static str, run: fn(&Cluster) -> anyhow::Result<()>) -> Scenario {
        Scenario { name, gpus, beta: false, local_only: false, multi_node: false, run }
    }

    fn title(&self) -> String {
        format!("{}{}", self.name, if self.beta { " (with the gates of 1.36)" } else { "" })
    }
}

fn all() -> Vec<Scenario> {
    let lists = [
        whole::all,
        allocation::all,
        filters::all,
        real_pods::all,
        contention::all,
        priorities::all,
        gangs::all,
        teams::all,
        answers::all,
        outages::all,
        one_line::all,
        mig::all,
        shares::all,
        differential::all,
        recovery::all,
        health::all,
        old_manifests::all,
        cli::all,
        metrics::all,
        nodes::all,
        machines::all,
        crashes::all,
        lifecycle::all,
        multi_node::all,
    ];
    lists.into_iter().flat_map(|list| list()).collect()
}

/// What the runner compares to see whether a scenario left the node or the release changed.
fn fingerprint(cluster: &Cluster) -> anyhow::Result<(String, String)> {
    let state = cluster.gpus()?;
    let spec = &cluster.api.get(&format!("/apis/tessera.dev/v1alpha1/gpunodes/{}", cluster.node()))?["spec"];
    let failing = state.failures.values().any(|&times| times > 0);
    let node = format!(
        "{:?} {spec}",
        (
            state
                .gpus
                .iter()
                .map(|it| (it.mig_enabled, it.instances.len(), it.busy, it.ecc_errors, it.virtualization))
                .collect::<Vec<_>>(),
            state.driver_version,
            state.boots,
            failing
        )
    );
    let releases = cluster
        .api
        .list(&format!("/api/v1/namespaces/{}/secrets?labelSelector=owner=helm,status=deployed", cluster::NAMESPACE))?;
    Ok((node, releases.iter().map(|it| it["metadata"]["uid"].to_string()).collect()))
}

fn play(cluster: &Cluster, scenario: &Scenario) -> anyhow::Result<()> {
    (scenario.run)(cluster)?;
    agreement::settle(cluster)?;
    cluster.clear()?;
    volumes::remove_all(cluster)?;
    agreement::settle(cluster)?;
    eventually("the holders to go", || holds!(cluster.holders()?.is_empty(), "{:?}", cluster.holders()))
}

/// Returns how many scenarios ran, and the title of the last if that failed.
fn play_until_failure(cluster: &Cluster, scenarios: &[Scenario]) -> anyhow::Result<(usize, Option<String>)> {
    cluster.clear()?;
    let (mut gpus, mut clean) = (cluster.options.gpus.as_str(), fingerprint(cluster)?);
    for (index, scenario) in scenarios.iter().enumerate() {
        let (start, now) = (Instant::now(), fingerprint(cluster)?);
        if now.1 != clean.1 {
            cluster.install(&[])?;
        }
        if scenario.gpus != gpus || now.0 != clean.0 {
            cluster.set_gpus(&Spec::parse(cluster.node(), scenario.gpus)?)?;
        }
        (gpus, clean) = (scenario.gpus, fingerprint(cluster)?);
        if let Err(error) = play(cluster, scenario) {
            println!("FAILED  {}\n{error:?}", scenario.title());
            cluster::keep_logs(&cluster.machine);
            return Ok((index + 1, Some(scenario.title())));
        }
        hollow::remove_all(cluster)?;
        println!("ok      {} ({} s)", scenario.title(), start.elapsed().as_secs());
    }
    Ok((scenarios.len(), None))
}

/// The cluster that a scenario runs in. With `kind` that is on kind even if one node would do.
fn options_for(scenario: &Scenario, kind: bool) -> Options {
    let gates = if scenario.beta { BETA_GATES } else { "" };
    let mut flags = [&["--gpus", scenario.gpus, "--feature-gates", gates][..], &VALUES].concat();
    if scenario.beta && !kind {
        flags.extend(["--pod-security=restricted", "--kubelet-dir=/var/lib/k0s/kubelet"]);
    }
    if scenario.multi_node {
        flags.extend(["--set", "controller.silentSeconds=20"]);
    }
    Options { kind: kind || scenario.multi_node, watchful: scenario.multi_node, ..Options::of(&flags) }
}

/// Runs the scenarios whose names contain one of `only`, or all. After a failure the rest get a new cluster.
pub fn run(machine: &Machine, only: &[String], kind: bool) -> anyhow::Result<()> {
    let mut chosen = all();
    chosen.retain(|it| {
        (only.is_empty() || only.iter().any(|word| it.title().contains(word))) && !(kind && it.local_only)
    });
    ensure!(!chosen.is_empty(), "no scenario has such a name");
    machine.fetch("scenarios")?;
    let mut failed = Vec::new();
    for group in [(false, false), (false, true), (true, false), (true, true)] {
        let mut left: Vec<Scenario> = chosen.iter().filter(|it| (it.multi_node, it.beta) == group).copied().collect();
        while let Some(first) = left.first() {
            let (played, failure) =
                cluster::with(machine, &options_for(first, kind), |cluster| play_until_failure(cluster, &left))?;
            left.drain(..played);
            failed.extend(failure);
        }
    }
    println!("scenarios: {} passed, {} failed", chosen.len() - failed.len(), failed.len());
    ensure!(failed.is_empty(), "these scenarios failed: {}", failed.join(", "));
    Ok(())
}
