//! How long a plain pod takes to be bound on a real control plane, alone and beside pods that are costly to refuse.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tessera_allocator::requests::share;
use tessera_api::names::LABEL_CHECK;

use super::costly;
use crate::bench::bindings::Bindings;
use crate::bench::mix::{KINDS, Kind, Replica};
use crate::bench::{Target, quantile};
use crate::cluster::{self, Cluster, NAMESPACE, Options, hollow};
use crate::machine::{Machine, eventually};
use crate::workloads::{self, collection};

const NODES: u32 = 16;
const COSTLY_PODS: usize = 1000;
const PROBES: usize = 15;
const BETWEEN_PROBES: Duration = Duration::from_millis(300);
/// A probe that takes longer counts as having taken this long.
const PROBE_LIMIT: Duration = Duration::from_secs(8);
/// The probes alone keep the leader planning for less than this part of the time.
const IDLE_SHARE: f64 = 0.02;
/// The smallest slice.
const PLAIN: Kind = KINDS[0];

/// Creates a claim and a pod for it. Admission does not check the claim.
async fn submit(cluster: &Cluster, name: &str, devices: Value, nodes: Value) -> Result<()> {
    let mut pod = workloads::pod(name, json!([{"name": "gpu"}]));
    let own_name = pod["metadata"]["name"].clone();
    pod["spec"]["resourceClaims"][0]["resourceClaimName"] = own_name.clone();
    pod["spec"]["nodeSelector"] = nodes;
    let claim = json!({"metadata": {"name": own_name, "labels": {LABEL_CHECK: "false"}}, "spec": {"devices": devices}});
    cluster.api.send("POST", &collection("resourceclaims", name), &claim).await?;
    cluster.api.send("POST", &collection("pods", name), &pod).await?;
    Ok(())
}

/// Puts another share on each node, so that no node's answer holds for the next.
fn make_nodes_differ(cluster: &Cluster) -> Result<()> {
    for number in 0..NODES {
        let name = format!("other/share-{number}");
        let devices = share(json!({"memory": format!("{}Gi", number + 1)}), &[]);
        let node = json!({"kubernetes.io/hostname": format!("hollow-{number}")});
        cluster.api.runtime.block_on(submit(cluster, &name, devices, node))?;
    }
    for number in 0..NODES {
        cluster.bound(&format!("other/share-{number}"))?;
    }
    Ok(())
}

/// Returns once the controller has seen them all. It serves pods in order, so a plain pod after them shows that.
fn add_costly_pods(cluster: &Cluster) -> Result<()> {
    let creations = (0..COSTLY_PODS).map(|number| async move {
        submit(cluster, &format!("other/costly-{number}"), costly::devices(number), hollow::selector()).await
    });
    cluster.api.runtime.block_on(futures::stream::iter(creations).buffered(2).try_collect::<()>())?;
    cluster.api.runtime.block_on(submit(cluster, "other/last", PLAIN.devices(), hollow::selector()))?;
    eventually("the controller to reach the last pod", || {
        holds!(workloads::by_controller(&cluster.claim_of("other/last")?))
    })
}

struct Prober<'a> {
    cluster: &'a Cluster,
    bindings: Bindings,
    created: usize,
}

impl Prober<'_> {
    /// The milliseconds from the request that creates a pod to its binding.
    fn probe(&mut self) -> Result<f64> {
        std::thread::sleep(BETWEEN_PROBES);
        let pod = Replica::bare(self.created, PLAIN);
        self.created += 1;
        let start = Instant::now();
        self.cluster.api.create(&collection("pods", ""), &pod.pod())?;
        let took = loop {
            match self.bindings.next(PROBE_LIMIT.saturating_sub(start.elapsed()))? {
                Some(binding) if binding.pod == pod.number => break binding.at - start,
                Some(_) => {}
                None => break PROBE_LIMIT,
            }
        };
        Ok(took.as_secs_f64() * 1e3)
    }

    /// Prints the times of several probes, and returns their median.
    fn median(&mut self, situation: &str) -> Result<f64> {
        let times = (0..PROBES).map(|_| self.probe()).collect::<Result<Vec<_>>>()?;
        let median = quantile(&times, 0.5);
        println!("  {situation:32} {median:6.1} {times:.0?}");
        Ok(median)
    }
}

/// What the leader's metrics say at one moment.
struct Progress {
    at: Instant,
    planning_seconds: f64,
    /// The claims for which it has found the obstacle. `GaveUp` is none: a pod has that while its search goes on, too.
    refused: f64,
}

impl Progress {
    fn read(cluster: &Cluster, leader: &str) -> Result<Progress> {
        let path = format!("/api/v1/namespaces/{NAMESPACE}/pods/{leader}:9400/proxy/metrics");
        let metrics = cluster.api.get_text(&path)?;
        let sum = |name: &str| -> Result<f64> {
            let samples = Vec::from_iter(metrics.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' ')));
            ensure!(!samples.is_empty(), "{leader} has no metric {name}");
            let counted = samples.iter().filter(|(labels, _)| !labels.contains("GaveUp"));
            counted.map(|(_, value)| value.parse::<f64>().with_context(|| format!("reading {name}"))).sum()
        };
        Ok(Progress {
            at: Instant::now(),
            planning_seconds: sum("tessera_planning_seconds_sum")?,
            refused: sum("tessera_waiting_claims")?,
        })
    }

    fn report_since(&self, start: &Progress) {
        let share = (self.planning_seconds - start.planning_seconds) / (self.at - start.at).as_secs_f64();
        println!(
            "  Searches {} during the probes: the leader planned for {:.1}% of the time, \
             and knew the obstacle of {} pods at their start and of {} at their end",
            if share > IDLE_SHARE { "were going on" } else { "were not going on" },
            100.0 * share,
            start.refused,
            self.refused
        );
    }
}

/// What changes in the Lease when another replica takes it, even if the first one takes it back.
fn term_of_office(cluster: &Cluster) -> Result<[Value; 3]> {
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/tessera-controller");
    let lease = cluster.api.get(&path)?;
    Ok(["holderIdentity", "acquireTime", "leaseTransitions"].map(|field| lease["spec"][field].clone()))
}

fn measure(cluster: &Cluster) -> Result<Vec<Target>> {
    cluster.clear()?;
    cluster.template(PLAIN.name, &PLAIN.devices())?;
    make_nodes_differ(cluster)?;
    let term = term_of_office(cluster)?;
    let mut prober = Prober { cluster, bindings: Bindings::watch(cluster), created: 0 };
    // The first pod of a kind finds cold caches.
    prober.probe()?;
    println!("{NODES} nodes: milliseconds from a plain pod's creation to its binding, as the median of {PROBES}");
    let alone = prober.median("With no waiting pods")?;
    ensure!(alone < PROBE_LIMIT.as_secs_f64() * 1e3, "plain pods are not bound");

    add_costly_pods(cluster)?;
    let before = Progress::read(cluster, &cluster.leader()?)?;
    let beside = prober.median(&format!("With {COSTLY_PODS} costly ones"))?;
    println!("  ratio {:.2}", beside / alone);
    let has_kept_lease = term_of_office(cluster)? == term;
    println!("  The Lease {}", if has_kept_lease { "did not change hands" } else { "changed hands" });
    if has_kept_lease {
        Progress::read(cluster, &cluster.leader()?)?.report_since(&before);
    }

    let unbound = cluster.api.list(&format!("{}?fieldSelector=spec.nodeName=", collection("pods", "other/")))?;
    ensure!(unbound.len() >= COSTLY_PODS, "only {} of the costly pods still wait", unbound.len());
    let gated = unbound.iter().filter(|pod| !pod["spec"]["schedulingGates"].is_null()).count();
    println!("  {gated} of the costly pods have their gate, and kube-scheduler sees the others");
    Ok(vec![
        (beside <= 2.0 * alone, "beside costly pods a plain pod is bound within twice its usual time"),
        (has_kept_lease, "the leader stays the leader"),
    ])
}

pub fn run(machine: &Machine) -> Result<Vec<Target>> {
    cluster::with(machine, &Options::of(&[&format!("--hollow-nodes={NODES}")]), measure)
}
