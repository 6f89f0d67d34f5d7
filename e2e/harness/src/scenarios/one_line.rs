//! The request in one line, in a namespace that has no label.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Scenario, scenario};
use crate::cluster::Cluster;
use crate::demo;
use crate::workloads::{collection, container, devices, pod};

const GPU: &str = "tessera.dev/gpu";
const CONTAINER: &str = "tessera.dev/container";
const MODEL: &str = "tessera.dev/gpu-model";
const PLACEMENT: &str = "tessera.dev/placement";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(one_line_with_a_mistake_or_no_controller_never_passes_in_silence, "h100:2"),
        scenario!(one_line_asks_for_gpus_a_slice_or_a_share, "h100:6,t4:1"),
        scenario!(one_line_examples_run_beside_the_others, "h100:8"),
    ]
}

/// A pod with the containers `main` and `second`, and no claims.
fn annotated(cluster: &Cluster, name: &str, annotations: Value) -> Value {
    let mut pod = pod(name, Value::Null);
    pod["metadata"]["annotations"] = annotations;
    pod["spec"]["containers"] = json!([container("main", "", Value::Null), container("second", "", Value::Null)]);
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": cluster.node()});
    pod
}

fn ask(cluster: &Cluster, name: &str, annotations: Value) -> Result<()> {
    cluster.api.create(&collection("pods", name), &annotated(cluster, name, annotations))?;
    Ok(())
}

fn has_a_gpu(cluster: &Cluster, name: &str, container: &str) -> Result<bool> {
    cluster.running(name)?;
    Ok(cluster.exec(name, container, "ls /dev")?.contains("nvidia"))
}

fn one_line_asks_for_gpus_a_slice_or_a_share(cluster: &Cluster) -> Result<()> {
    ask(cluster, "whole", json!({GPU: "2", MODEL: "H100,h200"}))?;
    ask(cluster, "slice", json!({GPU: "1g.10gb"}))?;
    ask(cluster, "other/share", json!({GPU: "10Gi", MODEL: "t4", CONTAINER: "second"}))?;
    ask(cluster, "unmatched", json!({GPU: "1", MODEL: "a100"}))?;

    let whole = cluster.sees("whole")?;
    ensure!(whole.len() == 2 && whole.iter().all(|line| line.contains("H100")), "{whole:?}");
    ensure!(!has_a_gpu(cluster, "whole", "second")?, "by default only the first container gets the GPUs");
    let slice = cluster.sees("slice")?;
    ensure!(slice.len() == 2 && slice[1].contains("1g.10gb"), "{slice:?}");
    let share = cluster.sees_in("other/share", "second")?;
    ensure!(share.len() == 1 && share[0].contains("T4"), "{share:?}");
    ensure!(devices(&cluster.claim_of("other/share")?)[0].contains("-10240-"), "the share is not of 10Gi");
    ensure!(!has_a_gpu(cluster, "other/share", "main")?, "a container that was not named got the share");
    cluster.hindered_by("unmatched", "NoMatch")?;

    // Packed, these would have one GPU.
    let spread = ["spread-1", "spread-2", "spread-3"];
    for name in spread {
        ask(cluster, name, json!({GPU: "25%", MODEL: "h100", PLACEMENT: "spread"}))?;
    }
    let gpus = spread.into_iter().map(|name| cluster.sees(name)).collect::<Result<BTreeSet<_>>>()?;
    holds!(gpus.len() == spread.len(), "{gpus:?}")
}

/// Checks that the answer to a pod with these annotations has all of `words`.
fn admission_says(cluster: &Cluster, annotations: Value, words: &[&str]) -> Result<()> {
    let answer = cluster.answer_for_pod("create --dry-run=server", annotated(cluster, "trial", annotations.clone()))?;
    holds!(words.iter().all(|word| answer.contains(word)), "for {annotations} it says: {answer}")
}

fn one_line_with_a_mistake_or_no_controller_never_passes_in_silence(cluster: &Cluster) -> Result<()> {
    admission_says(cluster, json!({GPU: "ten"}), &["denied", GPU, "ten"])?;
    admission_says(cluster, json!({GPU: "1", PLACEMENT: "nonsense"}), &["denied", PLACEMENT, "spread"])?;
    admission_says(cluster, json!({GPU: "1", CONTAINER: "third"}), &["denied", CONTAINER, "third"])?;
    admission_says(
        cluster,
        json!({GPU: "1", "tessera.dev/gpu-modle": "h100"}),
        &["created", "Warning", "gpu-modle", MODEL],
    )?;
    admission_says(cluster, json!({"tessera.dev/gpus": "1"}), &["created", "Warning", "tessera.dev/gpus"])?;
    cluster.without_controller(|| {
        admission_says(cluster, json!({GPU: "1"}), &["failed calling webhook", "[exit 1]"])?;
        admission_says(cluster, json!({}), &["created"])?;
        let with_claim = pod("trial", json!([{"name": "gpu", "resourceClaimName": "any"}]));
        cluster.api.create(&format!("{}?dryRun=All", collection("pods", "")), &with_claim)?;
        Ok(())
    })
}

/// In the demo's order, so the others have left only what they leave there.
fn one_line_examples_run_beside_the_others(cluster: &Cluster) -> Result<()> {
    demo::run_examples(cluster)?;
    let pods = demo::one_line::run(cluster)?;
    ensure!(pods.len() == 3, "{pods:?}");
    for pod in pods {
        if pod.name.starts_with("chat-") {
            ensure!(pod.gpus.len() == 1, "{pod:?}");
            cluster.exec(&pod.name, "", "test -d /models")?;
        } else {
            ensure!(pod.gpus.len() == 2 && pod.gpus[1].contains(&pod.request), "{pod:?}");
        }
    }
    Ok(())
}
