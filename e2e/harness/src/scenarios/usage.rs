//! `kubectl gpu usage` against a real Prometheus, and `kubectl gpu status --watch`.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::whole;

use super::{Scenario, scenario};
use crate::cluster::{Cluster, items};
use crate::machine::eventually;
use crate::prometheus::{Prometheus, Scraping};
use crate::scripted_usage::{self, report, row};
use crate::workloads::{collection, pod};

const HOSTILE_NAME: &str = "=HYPERLINK(\"<script>alert(1)</script>\")";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(usage_adds_up_to_what_pods_held_through_restarts, "h100:4", local_only),
        scenario!(status_is_shown_again_when_it_changes, "t4:1"),
    ]
}

/// Makes a Service as the Prometheus Operator does. It leads to the node, where the scenario's Prometheus listens.
fn publish_service(cluster: &Cluster, prometheus: &Prometheus) -> Result<()> {
    let mut stand_in = pod("prometheus", Value::Null);
    stand_in["metadata"]["labels"] = json!({"app": "prometheus"});
    stand_in["spec"]["hostNetwork"] = true.into();
    cluster.api.create(&collection("pods", ""), &stand_in)?;
    let metadata = json!({"name": "prometheus-operated", "labels": {"operated-prometheus": "true"}});
    let ports = json!([{"name": "web", "port": 9090, "targetPort": prometheus.port}]);
    let spec = json!({"clusterIP": "None", "selector": {"app": "prometheus"}, "ports": ports});
    cluster.api.create(&collection("services", ""), &json!({"metadata": metadata, "spec": spec}))?;
    Ok(())
}

/// A month of which Prometheus has only the last minutes. The pods ended in it, and so did their series.
fn check_a_month(cluster: &Cluster, prometheus: &Prometheus, least_seconds: f64, most_seconds: f64) -> Result<()> {
    let month = report(cluster, prometheus, &["--since=30d", "--by=label:project", "--price=h100=3600"])?;
    let vision = row(&month, "vision")?;
    let seconds = vision["cost"].as_f64().context("no cost")?;
    ensure!(
        (least_seconds..=most_seconds).contains(&seconds),
        "not from {least_seconds} to {most_seconds} s: {vision}"
    );
    let periods = items(&month["periods"]);
    ensure!(periods[..periods.len() - 2].iter().all(|period| period["total"].is_null()), "{month:#}");
    ensure!(month["gaps"][0]["missing"] == "allNodes" && month["gaps"][0]["since"] == month["since"], "{month:#}");
    Ok(())
}

fn usage_adds_up_to_what_pods_held_through_restarts(cluster: &Cluster) -> Result<()> {
    cluster
        .says("gpu usage", &["none was found in the cluster", "--prometheus monitoring/prometheus:9090", "[exit 2]"])?;
    // Kubernetes allows no such label, but anything may be in a Prometheus.
    let rename = json!({"source_labels": ["label_project"], "regex": "speech", "target_label": "label_app", "replacement": HOSTILE_NAME});
    let prometheus = Prometheus::scraping(cluster, Scraping::Twice, &[rename])?;
    let began = std::time::Instant::now();
    let comparisons = scripted_usage::run(cluster, &prometheus)?;
    for comparison in &comparisons {
        ensure!(
            comparison.error_percent() <= 5.0,
            "{}: {:.1} and not {:.1}",
            comparison.what,
            comparison.reported,
            comparison.known
        );
    }
    cluster.end("train")?;
    cluster.gone("train")?;
    let steady =
        comparisons.iter().find(|comparison| comparison.what.contains("vision")).context("no figure of vision")?;
    check_a_month(cluster, &prometheus, steady.known, began.elapsed().as_secs_f64() + 2.0)?;

    publish_service(cluster, &prometheus)?;
    cluster.says(
        "gpu usage --since 1h -n other",
        &["GPU hours in namespace other by namespace", "no data from any node"],
    )?;
    cluster.says("gpu usage --since 1h --by label:app -o csv", &["\n\"'=HYPERLINK(\"\"<script>"])?;
    let page = cluster.says("gpu usage --since 1h --by label:app -o html", &["=HYPERLINK(&quot;&lt;script&gt;"])?;
    ensure!(!page.contains("<script"), "{page}");
    cluster.label_namespace("other", json!({"example.com/site": "north"}))?;
    cluster.says(
        "gpu usage --since 1h --by label:example.com/site",
        &["\nnorth ", "add it to the Helm value usage.labels"],
    )?;
    cluster.says(
        "gpu usage --since 1h --match job=another",
        &["nothing from Tessera's plugins", "where job=", "[exit 2]"],
    )?;
    cluster.says("gpu usage --prometheus default/nothing:web", &["\"nothing\" not found", "[exit 2]"])?;
    cluster.label_namespace("other", json!({"project": null, "example.com/site": null}))
}

fn status_is_shown_again_when_it_changes(cluster: &Cluster) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let mut watch = cluster.command("kubectl-gpu").args(["status", "--watch"]).stdout(File::create(&file)?).spawn()?;
    let last_has = |words: &str| {
        eventually(&format!("the watch to show {words}"), || {
            let shown = fs::read_to_string(&file)?;
            holds!(shown.rsplit("--- ").next().is_some_and(|last| last.contains(words)), "it has shown {shown}")
        })
    };
    let outcome = last_has("100%").and_then(|()| {
        cluster.submit("train", &whole(1))?;
        last_has("default/train")?;
        cluster.end("train")?;
        last_has("100%")
    });
    watch.kill()?;
    watch.wait()?;
    outcome?;
    let shown = fs::read_to_string(&file)?;
    let statuses: Vec<&str> = shown.split("--- ").filter_map(|status| Some(status.split_once('\n')?.1)).collect();
    holds!(statuses.windows(2).all(|pair| pair[0] != pair[1]), "it showed the same twice: {shown}")
}
