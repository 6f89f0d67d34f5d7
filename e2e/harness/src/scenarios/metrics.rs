//! Metrics, as a real Prometheus scrapes them, and JSON logs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde_json::{Value, json};
use tessera_allocator::requests::whole;

use super::{Scenario, scenario};
use crate::cluster::{Cluster, NAMESPACE, items, text};
use crate::machine::{Run, eventually};
use crate::workloads::GPU_BUDGETS;
use crate::workloads::loans::NOTEBOOK;

const ADDRESS: &str = "127.0.0.1:9090";

pub fn all() -> Vec<Scenario> {
    vec![scenario!(prometheus_answers_every_query_of_the_dashboard, "h100:4", local_only)]
}

/// It runs in the cluster's network namespace, as the scenario's thread does.
struct Prometheus<'a> {
    cluster: &'a Cluster,
    process: Child,
    _folder: tempfile::TempDir,
}

impl Drop for Prometheus<'_> {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

impl<'a> Prometheus<'a> {
    /// Finds the pods as the chart's PodMonitor does.
    fn start(cluster: &'a Cluster) -> Result<Self> {
        let (folder, files) = (tempfile::tempdir()?, cluster.machine.repo.join("deploy/helm/tessera/files"));
        let pods = json!({"role": "pod", "kubeconfig_file": cluster.machine.state.join("kubeconfig"), "namespaces": {"names": [NAMESPACE]}});
        let keep = json!({"source_labels": ["__meta_kubernetes_pod_container_port_name"], "regex": "metrics", "action": "keep"});
        let job = json!({"job_name": "tessera", "honor_labels": true, "kubernetes_sd_configs": [pods], "relabel_configs": [keep]});
        let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [job], "rule_files": [files.join("alerts.yaml")]});
        fs::write(folder.path().join("prometheus.yml"), config.to_string())?;
        let mut command = cluster.command("prometheus");
        command.arg(format!("--web.listen-address={ADDRESS}")).env("NO_PROXY", "*").current_dir(&folder);
        Ok(Prometheus { cluster, process: command.stderr(Stdio::null()).spawn()?, _folder: folder })
    }

    /// Waits until the query gives some number, and `expected` if that is stated.
    fn gives(&self, query: &str, expected: Option<f64>) -> Result<()> {
        eventually(query, || {
            let arguments = ["query", "instant", "-o", "json", &format!("http://{ADDRESS}"), query];
            let series: Value = self.cluster.command("promtool").args(arguments).output_of()?.parse()?;
            let mut numbers = items(&series).iter().filter_map(|it| text(&it["value"][1]).parse::<f64>().ok());
            holds!(
                numbers.any(|it| it.is_finite() && expected.is_none_or(|expected| (it - expected).abs() < 0.01)),
                "it gives {series}"
            )
        })
    }
}

/// The metrics that the programs serve, each with its labels.
fn served(c: &Cluster) -> Result<BTreeMap<String, BTreeSet<String>>> {
    let (sample, label) =
        (Regex::new(r"(?m)^(tessera_\w+?)(_bucket|_sum|_count)?(\{.*\})? ")?, Regex::new(r#"(\w+)=""#)?);
    let mut metrics: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for pod in [c.own_pods("tessera-controller")?, c.own_pods("tessera-kubelet-plugin")?].concat() {
        let page = c.api.get_text(&format!(
            "/api/v1/namespaces/{NAMESPACE}/pods/{}:9400/proxy/metrics",
            text(&pod["metadata"]["name"])
        ))?;
        for found in sample.captures_iter(&page) {
            metrics
                .entry(found[1].into())
                .or_default()
                .extend(label.captures_iter(&found[0]).map(|it| it[1].into()).filter(|it| it != "le"));
        }
    }
    Ok(metrics)
}

/// The same, by the tables of the reference page. "The GPU's" and "the pod's" stand for the labels that it lists so.
fn documented(page: &str) -> Result<BTreeMap<String, BTreeSet<String>>> {
    let (word, rows) = (Regex::new(r"`(\w+)`")?, || {
        page.lines().map(|line| Vec::from_iter(line.split('|').map(str::trim))).filter(|it| it.len() > 3)
    });
    let words = |cell: &str| BTreeSet::from_iter(word.captures_iter(cell).map(|it| it[1].to_owned()));
    let labels = |cell: &str| {
        let groups =
            rows().filter(|row| row[1].starts_with("The ") && cell.to_lowercase().contains(&row[1].to_lowercase()));
        groups.flat_map(|row| words(row[2])).chain(words(cell)).collect()
    };
    Ok(rows()
        .filter(|row| row[1].starts_with("`tessera_"))
        .map(|row| (row[1].trim_matches('`').into(), labels(row[2])))
        .collect())
}

fn prometheus_answers_every_query_of_the_dashboard(c: &Cluster) -> Result<()> {
    c.install(&["log.json=true", "controller.saveAfterSeconds=0"])?;
    let prometheus = Prometheus::start(c)?;
    prometheus.gives("sum(up)", Some(3.0))?;
    super::cli::populate(c)?;
    let spec = json!({"namespaceSelector": {}, "guaranteed": 2, "limit": 8});
    c.api.create(
        GPU_BUDGETS,
        &json!({"apiVersion": "tessera.dev/v1alpha1", "kind": "GpuBudget", "metadata": {"name": "all"}, "spec": spec}),
    )?;
    c.submit("waiting", &whole(4))?;
    let uuid = c.gpus()?.gpus.remove(1).uuid;
    for (query, expected) in [
        ("sum(tessera_capacity_gpus)", 4.0),
        ("sum(tessera_capacity_gpus{state='free'})", 1.0),
        ("sum(tessera_capacity_gpus{state='fragmented'})", 1.0 / 7.0),
        ("sum(tessera_capacity_gpus{state='stranded'})", 0.37),
        ("tessera_waiting_claims{reason='Busy'}", 1.0),
        ("tessera_budget_borrowed_gpus{budget='all'}", 0.49),
        ("tessera_budget_waiting_pods", 1.0),
        ("sum(tessera_gpu_healthy)", 4.0),
        ("tessera_pod_utilization_ratio{pod='chat', type='share'}", 0.45),
        ("tessera_pod_memory_used_bytes{namespace='other', pod='embed'} / 2^30", 2.0),
        (&format!("tessera_pod_utilization_ratio{{UUID='{uuid}', GPU_I_PROFILE='4g.40gb', GPU_I_ID!=''}}"), 0.9),
    ] {
        prometheus.gives(query, Some(expected))?;
    }
    let read = |path| fs::read_to_string(c.machine.repo.join(path));
    let dashboard: Value = read("deploy/helm/tessera/files/dashboard.json")?.parse()?;
    let queries = Vec::from_iter(
        items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"])).map(|it| text(&it["expr"])),
    );
    ensure!(queries.len() >= items(&dashboard["panels"]).len() && !queries.is_empty());
    queries.iter().try_for_each(|query| {
        prometheus.gives(&query.replace("$node", ".+").replace("$__rate_interval", "2m"), None)
    })?;
    c.submit_owner("owner", &whole(1), NOTEBOOK)?;
    c.logged("owner", "holding")?;
    c.says("gpu suspend owner", &["pod default/owner suspended"])?;
    prometheus.gives("tessera_pod_suspended{pod='owner'}", Some(1.0))?;
    let (served, documented) = (served(c)?, documented(&read("docs/metrics.md")?)?);
    ensure!(served == documented, "the programs serve {served:?}, and docs/metrics.md has {documented:?}");
    for name in Regex::new(r"tessera_\w+")?.find_iter(&read("deploy/helm/tessera/files/alerts.yaml")?) {
        ensure!(served.contains_key(name.as_str().trim_end_matches("_count")), "an alert uses {}", name.as_str());
    }

    let plugin = text(&c.own_pods("tessera-kubelet-plugin")?[0]["metadata"]["name"]).to_owned();
    for pod in [c.leader()?, plugin] {
        let lines =
            c.kubectl(&["logs", "-n", NAMESPACE, &pod])?.lines().map(str::parse).collect::<Result<Vec<Value>, _>>()?;
        let uid = c.claim_of("chat")?["metadata"]["uid"].take();
        lines
            .iter()
            .find(|line| line["span"]["uid"] == uid)
            .with_context(|| format!("{pod} has no span for the claim"))?;
    }
    Ok(())
}
