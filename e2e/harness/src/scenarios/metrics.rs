//! Metrics, as a real Prometheus scrapes them, and JSON logs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde_json::{Value, json};
use tessera_allocator::requests::whole;

use super::{Scenario, scenario};
use crate::cluster::{Cluster, NAMESPACE, items, text};
use crate::prometheus::{Prometheus, Scraping};
use crate::workloads::GPU_BUDGETS;
use crate::workloads::loans::NOTEBOOK;

pub fn all() -> Vec<Scenario> {
    vec![scenario!(prometheus_answers_every_query_of_the_dashboard, "h100:4", local_only)]
}

/// The labels of each metric, by its name.
type Metrics = BTreeMap<String, BTreeSet<String>>;

/// The first group of each match.
fn captured(pattern: &Regex, text: &str) -> BTreeSet<String> {
    pattern.captures_iter(text).map(|found| found[1].to_owned()).collect()
}

/// The metrics that the programs serve. Those labels that come from `usage.labels` count as one.
fn served(cluster: &Cluster) -> Result<Metrics> {
    let sample = Regex::new(r"(?m)^(tessera_\w+?)(_bucket|_sum|_count)?(\{.*\})? ")?;
    let label = Regex::new(r#"(\w+)=""#)?;
    let mut metrics = Metrics::new();
    for pod in [cluster.own_pods("tessera-controller")?, cluster.own_pods("tessera-kubelet-plugin")?].concat() {
        let name = text(&pod["metadata"]["name"]);
        let page = cluster.api.get_text(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{name}:9400/proxy/metrics"))?;
        for found in sample.captures_iter(&page) {
            let labels = captured(&label, &found[0]).into_iter().filter(|name| name != "le");
            let labels = labels.map(|name| if name.starts_with("label_") { "label_KEY".into() } else { name });
            metrics.entry(found[1].into()).or_default().extend(labels);
        }
    }
    Ok(metrics)
}

/// The same, by the tables of the reference page. A name such as "the GPU's" stands for the labels that it lists so.
fn documented(page: &str) -> Result<Metrics> {
    let word = Regex::new(r"`(\w+)`")?;
    let rows = page.lines().map(|line| Vec::from_iter(line.split('|').map(str::trim)));
    let rows = Vec::from_iter(rows.filter(|cells| cells.len() > 3));
    let labels = |cell: &str| {
        let is_named =
            |row: &&Vec<&str>| row[1].starts_with("The ") && cell.to_lowercase().contains(&row[1].to_lowercase());
        rows.iter().filter(is_named).flat_map(|row| captured(&word, row[2])).chain(captured(&word, cell)).collect()
    };
    let of_metrics = rows.iter().filter(|row| row[1].starts_with("`tessera_"));
    Ok(of_metrics.map(|row| (row[1].trim_matches('`').into(), labels(row[2]))).collect())
}

fn prometheus_answers_every_query_of_the_dashboard(cluster: &Cluster) -> Result<()> {
    cluster.install(&["log.json=true", "controller.saveAfterSeconds=0"])?;
    let prometheus = Prometheus::scraping(cluster, Scraping::Once, &[])?;
    super::cli::populate(cluster)?;
    let spec = json!({"namespaceSelector": {}, "guaranteed": 2, "limit": 8});
    cluster.api.create(
        GPU_BUDGETS,
        &json!({"apiVersion": "tessera.dev/v1alpha1", "kind": "GpuBudget", "metadata": {"name": "all"}, "spec": spec}),
    )?;
    cluster.submit("waiting", &whole(4))?;
    let uuid = cluster.gpus()?.gpus.remove(1).uuid;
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
    let read = |path| fs::read_to_string(cluster.machine.repo.join(path));
    let dashboard: Value = read("deploy/helm/tessera/files/dashboard.json")?.parse()?;
    let queries = Vec::from_iter(
        items(&dashboard["panels"])
            .iter()
            .flat_map(|panel| items(&panel["targets"]))
            .map(|target| text(&target["expr"])),
    );
    ensure!(queries.len() >= items(&dashboard["panels"]).len() && !queries.is_empty());
    for query in queries {
        prometheus.gives(&query.replace("$node", ".+").replace("$__rate_interval", "2m"), None)?;
    }
    cluster.submit_owner("owner", &whole(1), NOTEBOOK)?;
    cluster.logged("owner", "holding")?;
    cluster.says("gpu suspend owner", &["pod default/owner suspended"])?;
    prometheus.gives("tessera_pod_suspended{pod='owner'}", Some(1.0))?;
    let served = served(cluster)?;
    let documented = documented(&read("docs/metrics.md")?)?;
    ensure!(served == documented, "the programs serve {served:?}, and docs/metrics.md has {documented:?}");
    for name in Regex::new(r"tessera_\w+")?.find_iter(&read("deploy/helm/tessera/files/alerts.yaml")?) {
        ensure!(served.contains_key(name.as_str().trim_end_matches("_count")), "an alert uses {}", name.as_str());
    }

    let plugin = text(&cluster.own_pods("tessera-kubelet-plugin")?[0]["metadata"]["name"]).to_owned();
    for pod in [cluster.leader()?, plugin] {
        let lines = cluster
            .kubectl(&["logs", "-n", NAMESPACE, &pod])?
            .lines()
            .map(str::parse)
            .collect::<Result<Vec<Value>, _>>()?;
        let uid = cluster.claim_of("chat")?["metadata"]["uid"].take();
        lines
            .iter()
            .find(|line| line["span"]["uid"] == uid)
            .with_context(|| format!("{pod} has no span for the claim"))?;
    }
    Ok(())
}
