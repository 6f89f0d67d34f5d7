//! Plays scenarios, and gives each the cluster that it asks for.

use std::time::Instant;

use anyhow::{anyhow, ensure};
use serde_json::json;
use tessera_simulator::Spec;

use super::leftovers::Inventory;
use super::order::Order;
use super::{Scenario, all};
use crate::agreement;
use crate::cluster::{self, Cluster, Options, hollow};
use crate::machine::{Machine, eventually};
use crate::workloads::volumes;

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

/// What the runner compares to see whether a scenario left the node or the release changed.
struct Fingerprint {
    node: String,
    release: String,
}

fn fingerprint(cluster: &Cluster) -> anyhow::Result<Fingerprint> {
    let state = cluster.gpus()?;
    let spec = &cluster.api.get(&format!("/apis/tessera.dev/v1alpha1/gpunodes/{}", cluster.node()))?["spec"];
    let failing = state.failures.values().any(|&times| times > 0);
    let loans = cluster.loans()?;
    let gpus = Vec::from_iter(
        state
            .gpus
            .iter()
            .map(|gpu| (gpu.mig_enabled, gpu.instances.len(), gpu.busy, gpu.ecc_errors, gpu.virtualization)),
    );
    let hardware = (gpus, state.has_conditions(), state.driver_version, state.boots, failing);
    let node = format!("{hardware:?} {spec} {loans}");
    let releases = cluster
        .api
        .list(&format!("/api/v1/namespaces/{}/secrets?labelSelector=owner=helm,status=deployed", cluster::NAMESPACE))?;
    let release = releases.iter().map(|secret| secret["metadata"]["uid"].to_string()).collect();
    Ok(Fingerprint { node, release })
}

fn play(cluster: &Cluster, scenario: &Scenario) -> anyhow::Result<()> {
    (scenario.run)(cluster)?;
    agreement::settle(cluster)?;
    cluster.clear()?;
    volumes::remove_all(cluster)?;
    agreement::settle(cluster)?;
    eventually("the holders to go", || holds!(cluster.holders()?.is_empty(), "{:?}", cluster.holders()))
}

/// A scenario for one node counts on the GPUs that it names, but the examples and some of its pods name no node.
fn keep_pods_on_the_first_node(cluster: &Cluster) -> anyhow::Result<()> {
    let taint = json!({"spec": {"taints": [{"key": "example.com/spare", "effect": "NoSchedule"}]}});
    for node in cluster.nodes().iter().skip(1) {
        cluster.api.patch(&format!("/api/v1/nodes/{node}"), &taint)?;
    }
    Ok(())
}

/// Plays `first`, and then takes from `waiting` the others that are for the same kind of cluster, until none is left or one
/// fails. It returns that one.
fn play_until_failure(
    cluster: &Cluster,
    first: Scenario,
    waiting: &mut Vec<Scenario>,
) -> anyhow::Result<Option<Scenario>> {
    cluster.clear()?;
    if !first.multi_node {
        keep_pods_on_the_first_node(cluster)?;
    }
    let mut gpus = first.gpus;
    let mut clean = fingerprint(cluster)?;
    let inventory = Inventory::of(cluster)?;
    let is_alike = |other: &Scenario| {
        other.multi_node == first.multi_node && other.beta == first.beta && other.strict == first.strict
    };
    let take_next = || waiting.iter().position(is_alike).map(|position| waiting.remove(position));
    let place = cluster.machine.state.file_name().unwrap_or_default().display();
    for scenario in std::iter::once(first).chain(std::iter::from_fn(take_next)) {
        let start = Instant::now();
        let now = fingerprint(cluster)?;
        if now.release != clean.release {
            cluster.install(&[])?;
        }
        if scenario.gpus != gpus || now.node != clean.node {
            cluster.set_gpus(&Spec::parse(cluster.node(), scenario.gpus)?)?;
        }
        gpus = scenario.gpus;
        clean = fingerprint(cluster)?;
        if let Err(error) = play(cluster, &scenario) {
            println!("FAILED  {} in {place}\n{error:?}", scenario.title());
            cluster::keep_logs(&cluster.machine);
            return Ok(Some(scenario));
        }
        hollow::remove_all(cluster)?;
        inventory.remove_what_is_new(cluster)?;
        println!("ok      {} ({} s in {place})", scenario.title(), start.elapsed().as_secs());
    }
    Ok(None)
}

/// The cluster that a scenario runs in. With `kind` that is on kind even if one node would do.
fn options_for(scenario: &Scenario, kind: bool) -> Options {
    let gates = if scenario.beta { BETA_GATES } else { "" };
    let mut flags = [&["--gpus", scenario.gpus, "--feature-gates", gates][..], &VALUES].concat();
    if scenario.beta && !kind {
        flags.extend(["--pod-security=restricted", "--kubelet-dir=/var/lib/k0s/kubelet"]);
    }
    if scenario.strict && !kind {
        flags.push("--strict");
    }
    if scenario.multi_node {
        flags.extend(["--set", "controller.silentSeconds=20"]);
    }
    Options { kind: kind || scenario.multi_node, watchful: scenario.multi_node, ..Options::of(&flags) }
}

/// Plays scenarios in one cluster at a time, and returns those that failed. After a failure the rest get a new cluster.
fn play_all(machine: &Machine, mut waiting: Vec<Scenario>, kind: bool) -> anyhow::Result<Vec<Scenario>> {
    let mut failed = Vec::new();
    while !waiting.is_empty() {
        let first = waiting.remove(0);
        let options = options_for(&first, kind);
        let failure = cluster::with(machine, &options, |cluster| play_until_failure(cluster, first, &mut waiting))
            .inspect_err(|error| println!("FAILED  the cluster in {}: {error:#}", machine.state.display()))?;
        failed.extend(failure);
    }
    Ok(failed)
}

/// A scenario spends most of its time waiting, so two local clusters run side by side.
fn play_local(machine: &Machine, [first, second]: [Vec<Scenario>; 2]) -> anyhow::Result<Vec<Scenario>> {
    let mut other_machine = machine.clone();
    other_machine.state.as_mut_os_string().push("-2");
    std::thread::scope(|scope| {
        let beside = scope.spawn(|| play_all(&other_machine, second, false));
        let failed = play_all(machine, first, false);
        let failed_beside = beside.join().map_err(|panic| anyhow!("a scenario panicked: {panic:?}"))?;
        Ok([failed?, failed_beside?].concat())
    })
}

/// Runs the scenarios whose names contain one of `only`, or all. With a `seed` their order is shuffled.
pub fn run(machine: &Machine, only: &[String], kind: bool, seed: Option<u64>) -> anyhow::Result<()> {
    let mut chosen = all();
    chosen.retain(|scenario| only.is_empty() || only.iter().any(|word| scenario.title().contains(word)));
    if kind {
        chosen.retain(|scenario| !scenario.local_only);
    }
    let count = chosen.len();
    ensure!(count > 0, "no scenario has such a name");
    machine.fetch("cluster")?;
    machine.fetch("scenarios")?;
    machine.fetch("linters")?;
    let order = Order::of(chosen, kind, seed);
    let mut failed = play_local(machine, order.local)?;
    failed.extend(play_all(machine, order.kind, kind)?);
    let titles: Vec<String> = failed.iter().map(Scenario::title).collect();
    println!("scenarios: {} passed, {} failed", count - failed.len(), failed.len());
    ensure!(failed.is_empty(), "these scenarios failed: {}", titles.join(", "));
    Ok(())
}
