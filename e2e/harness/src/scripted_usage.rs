//! A workload whose GPU time is known, for the scenario and the benchmark of `kubectl gpu usage`. It needs four H100s.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tessera_allocator::requests::{share, slice, whole};

use crate::cluster::{Cluster, items, text};
use crate::machine::{Run, eventually};
use crate::prometheus::Prometheus;
use crate::workloads::loans::NOTEBOOK;
use crate::workloads::{GPU_BUDGETS, foreign_gate, set_script};

const BUSY: &str = "gpu-load --memory 2Gi";
/// Long enough that a second at each end does not matter.
const LOAN_SECONDS: i64 = 75;
const OUTAGE: Duration = Duration::from_secs(10);
const GATED_FOR: Duration = Duration::from_secs(3);
const SLICE_GPUS: f64 = 3.0 / 7.0;
const SHARE_GPUS: f64 = 0.25;

/// One figure of a report.
pub struct Comparison {
    pub what: String,
    pub known: f64,
    pub reported: f64,
}

impl Comparison {
    pub fn error_percent(&self) -> f64 {
        100.0 * (self.reported / self.known - 1.0).abs()
    }
}

fn now() -> i64 {
    Timestamp::now().as_second()
}

/// A second from now on just before which the plugin was scraped. A busy machine then adds no error at a report's ends.
fn moment_after_a_scrape(prometheus: &Prometheus) -> Result<i64> {
    eventually("a scrape of the plugin", || {
        let second = now() + 2;
        sleep(Duration::from_secs(3));
        let scrapes = prometheus.numbers(&format!("count_over_time(tessera_usage_counting[2s] @ {second})"))?;
        ensure!(!scrapes.is_empty(), "there was none");
        Ok(second)
    })
}

/// `kubectl gpu usage` with these flags, in JSON.
pub fn report(cluster: &Cluster, prometheus: &Prometheus, flags: &[&str]) -> Result<Value> {
    let mut command = cluster.command("kubectl");
    Ok(command.args(["gpu", "usage", "-o=json", "--prometheus", &prometheus.url()]).args(flags).output_of()?.parse()?)
}

pub fn row<'a>(report: &'a Value, name: &str) -> Result<&'a Value> {
    items(&report["rows"])
        .iter()
        .find(|row| row["name"] == name)
        .with_context(|| format!("no row {name} in {report:#}"))
}

/// The budget `research` has `default`, where it borrows one GPU. A guest runs on the GPU of `notebook`.
fn start(cluster: &Cluster, prometheus: &Prometheus) -> Result<()> {
    cluster.label_namespace("other", json!({"project": "speech"}))?;
    cluster.allow_guests("other", true)?;
    let spec =
        json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}}, "guaranteed": 1});
    let budget = json!({"apiVersion": "tessera.dev/v1alpha1", "kind": "GpuBudget", "metadata": {"name": "research"}, "spec": spec});
    cluster.api.create(GPU_BUDGETS, &budget)?;

    cluster.submit_with("train", &whole(1), |pod| {
        set_script(pod, BUSY);
        pod["metadata"]["labels"] = json!({"project": "vision"});
        pod["spec"]["schedulingGates"] = foreign_gate();
    })?;
    cluster.submit_owner("notebook", &whole(1), NOTEBOOK)?;
    cluster.submit_running("other/ranker", &slice("3g.40gb"), BUSY)?;
    cluster.submit("other/embed", &share(json!({"memory": "25%"}), &[]))?;
    sleep(GATED_FOR);
    cluster.lift_foreign_gate("train")?;
    for pod in ["train", "notebook", "other/ranker", "other/embed"] {
        cluster.running(pod)?;
    }
    cluster.submit_guest("other/guest", "evict", "8Gi")?;
    cluster.stands("notebook", "suspended")?;
    cluster.stands("guest", "running")?;
    for state in ["lent", "guest"] {
        prometheus.gives(
            &format!("count(rate(tessera_usage_gpu_seconds_total{{job='tessera', state='{state}'}}[5s]) > 0)"),
            Some(1.0),
        )?;
    }
    prometheus.gives("count(tessera_pod_idle_seconds{job='tessera', pod=~'train|ranker'} == 0)", Some(2.0))
}

fn wait_of(pod: &Value) -> Result<f64> {
    let scheduled = items(&pod["status"]["conditions"]).iter().find(|condition| condition["type"] == "PodScheduled");
    let scheduled: Timestamp = text(&scheduled.context("the pod has no node")?["lastTransitionTime"]).parse()?;
    let created: Timestamp = text(&pod["metadata"]["creationTimestamp"]).parse()?;
    Ok(scheduled.duration_since(created).as_secs_f64())
}

/// Compares the report of a time in which each row's figure grew steadily by so many GPUs.
fn compare(
    cluster: &Cluster,
    prometheus: &Prometheus,
    [since, until]: [i64; 2],
    by: &str,
    gpus: &[(&str, &str, f64)],
) -> Result<Vec<Comparison>> {
    let window =
        [format!("--since={}", Timestamp::from_second(since)?), format!("--until={}", Timestamp::from_second(until)?)];
    let report = report(cluster, prometheus, &[&window[0], &window[1], "--by", by])?;
    ensure!(report["coveragePercent"] == 100.0, "{report:#}");
    let mut comparisons = Vec::new();
    for (name, figure, gpus) in gpus {
        let hours = row(&report, name)?[figure].as_f64().with_context(|| format!("no {figure} in {report:#}"))?;
        let what = format!("{figure} of {by} {name}");
        comparisons.push(Comparison { what, known: gpus * (until - since) as f64, reported: hours * 3600.0 });
    }
    Ok(comparisons)
}

/// Runs the workload while the leader and the plugin are killed, and while the plugin and then the controller are stopped.
/// The pods stay. The figures are in GPU seconds.
pub fn run(cluster: &Cluster, prometheus: &Prometheus) -> Result<Vec<Comparison>> {
    start(cluster, prometheus)?;
    let began = moment_after_a_scrape(prometheus)?;
    let leader = cluster.leader()?;
    cluster
        .kill("tessera-kubelet-plugin", text(&cluster.own_pods("tessera-kubelet-plugin")?[0]["metadata"]["name"]))?;
    cluster.api.delete(&format!("/api/v1/namespaces/{}/pods/{leader}", crate::cluster::NAMESPACE))?;
    eventually("another leader", || holds!(cluster.leader()? != leader))?;
    cluster.wait_until_serving()?;
    cluster.kill_leader()?;
    cluster.wait_until_serving()?;
    prometheus.gives("sum(up{job='tessera'})", Some(3.0))?;
    sleep(Duration::from_secs((began + LOAN_SECONDS - now()).max(0) as u64));
    let loan_ended = moment_after_a_scrape(prometheus)?;

    let wait = || {
        sleep(OUTAGE);
        Ok(())
    };
    // A plugin that is told to stop ends the loan.
    cluster.without_plugins(wait)?;
    cluster.without_controller(wait)?;
    prometheus.gives("sum(up{job='tessera'})", Some(3.0))?;
    prometheus.gives("count(rate(tessera_usage_gpu_seconds_total{job='tessera', state='busy'}[3s]) > 0)", Some(2.0))?;
    let ended = moment_after_a_scrape(prometheus)?;

    let loan = [("default", "lentHours", 1.0), ("other", "guestHours", 1.0)];
    let mut comparisons = compare(cluster, prometheus, [began, loan_ended], "namespace", &loan)?;
    let of_other = SLICE_GPUS + SHARE_GPUS;
    let by_namespace = [
        ("default", "allocatedHours", 2.0),
        ("default", "busyHours", 1.0),
        ("default", "idleHours", 1.0),
        ("default", "borrowedHours", 1.0),
        ("other", "allocatedHours", of_other),
        ("other", "busyHours", SLICE_GPUS),
        ("other", "idleHours", SHARE_GPUS),
    ];
    for (by, gpus) in [
        ("namespace", &by_namespace[..]),
        (
            "budget",
            &[
                ("research", "allocatedHours", 2.0),
                ("research", "borrowedHours", 1.0),
                ("(none)", "allocatedHours", of_other),
            ],
        ),
        ("model", &[("NVIDIA H100 80GB HBM3", "allocatedHours", 2.0 + of_other)]),
        (
            "label:project",
            &[("vision", "busyHours", 1.0), ("(none)", "idleHours", 1.0), ("speech", "allocatedHours", of_other)],
        ),
    ] {
        comparisons.extend(compare(cluster, prometheus, [began, ended], by, gpus)?);
    }

    let month = report(cluster, prometheus, &["--by=label:project"])?;
    let vision = row(&month, "vision")?;
    ensure!(vision["pods"] == 1, "a pod's wait is counted once, through every restart: {vision}");
    let reported = vision["longestWaitSeconds"].as_f64().context("no wait")?;
    comparisons.push(Comparison {
        what: "the wait of a gated pod".into(),
        known: wait_of(&cluster.pod("train")?)?,
        reported,
    });
    Ok(comparisons)
}
