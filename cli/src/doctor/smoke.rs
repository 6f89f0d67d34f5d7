//! Tries each node's GPUs with a pod.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{DeleteParams, LogParams, PostParams};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use tessera_allocator::requests::whole;
use tessera_api::gpunode::Check;
use tessera_api::names::PLUGIN;
use tessera_api::pods::{only_node, require};

use super::not_tried;
use crate::cluster::{Cluster, code, said};

const SMOKE: &str = "smoke";
/// The exit code of a program that does not know its arguments.
const USAGE_ERROR: i32 = 2;
const AT_ONCE: usize = 16;
const PLACE_LIMIT: Duration = Duration::from_secs(15);
const RUN_LIMIT: Duration = Duration::from_secs(120);

/// A pod that every Pod Security profile and OpenShift admit, with a claim of its own name.
pub fn pod(name: &str, image: &str) -> Value {
    let security = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let amounts = json!({"cpu": "100m", "memory": "512Mi"});
    let resources = json!({"claims": [{"name": "gpu"}], "requests": amounts, "limits": amounts});
    let container = json!({"name": "main", "image": image, "command": [PLUGIN, "smoke"], "securityContext": security, "resources": resources});
    let claims = json!([{"name": "gpu", "resourceClaimName": name}]);
    let spec = json!({"containers": [container], "resourceClaims": claims, "restartPolicy": "Never", "automountServiceAccountToken": false});
    json!({"metadata": {"name": name}, "spec": spec})
}

/// Creates the pod's claim, and waits for the pod to end.
async fn watch(cluster: &Cluster, namespace: &str, pod: &Pod) -> anyhow::Result<Check> {
    let pods = cluster.within::<Pod>(namespace);
    let name = pod.name_any();
    let start = Instant::now();
    let claim =
        json!({"metadata": {"name": name, "ownerReferences": [pod.owner_ref(&())]}, "spec": {"devices": whole(1)}});
    cluster
        .within::<ResourceClaim>(namespace)
        .create(&PostParams::default(), &serde_json::from_value(claim)?)
        .await
        .map_err(said)?;
    loop {
        let Pod { spec, status, .. } = pods.get(&name).await.map_err(said)?;
        let bound = spec.is_some_and(|spec| spec.node_name.is_some());
        let status = status.unwrap_or_default();
        let state =
            status.container_statuses.into_iter().flatten().find_map(|container| container.state).unwrap_or_default();
        let exit_code = state.terminated.as_ref().map(|end| end.exit_code);
        let why_ended = state.terminated.and_then(|terminated| terminated.message);
        let why_waiting = state.waiting.and_then(|waiting| waiting.message.or(waiting.reason));
        let why = why_ended.or(why_waiting).unwrap_or_default();
        match status.phase.as_deref() {
            Some("Succeeded") => {
                return Ok(Check::ok(SMOKE, "a pod got a GPU through CDI, and CUDA made a context on it"));
            }
            Some("Failed") if exit_code == Some(USAGE_ERROR) => {
                let fix = "upgrade Tessera, or use the kubectl-gpu of its version";
                return Ok(Check::warning(SMOKE, "not tried: the cluster's Tessera is older than this program", fix));
            }
            Some("Failed") => {
                let log = pods.logs(&name, &LogParams::default()).await.unwrap_or_default();
                let output = format!("{why} {log}");
                let (problem, fix) =
                    output.trim().rsplit_once("; ").unwrap_or((output.trim(), "see the namespace's events"));
                return Ok(Check::error(SMOKE, format!("CUDA failed in a pod: {problem:.300}"), format!("{fix:.200}")));
            }
            _ if !bound && start.elapsed() > PLACE_LIMIT => {
                return Ok(Check::warning(SMOKE, "not tried: no whole GPU is free", "try again when one is"));
            }
            _ if start.elapsed() > RUN_LIMIT => {
                return Ok(Check::error(SMOKE, format!("the pod did not start: {why}"), "see the namespace's events"));
            }
            _ => tokio::time::sleep(Duration::from_millis(500)).await,
        }
    }
}

/// Tessera's own image serves, since the node has it already.
async fn smoke_on(cluster: &Cluster, plugin: &PodSpec, node: &str, number: usize) -> anyhow::Result<Check> {
    let name = format!("tessera-smoke-{}-{number}", std::process::id());
    let image = plugin.containers.first().and_then(|container| container.image.as_deref()).unwrap_or_default();
    let mut manifest = pod(&name, image);
    require(&mut manifest["spec"], "matchFields", only_node(node));
    manifest["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    // The kubelet may ask for the pull secrets even though it has the image, and they exist only beside the plugin.
    let pull_secrets = plugin.image_pull_secrets.as_deref().unwrap_or_default();
    let namespace = if pull_secrets.is_empty() { &cluster.namespace } else { &cluster.own_namespace };
    manifest["spec"]["imagePullSecrets"] = json!(pull_secrets);
    let pods = cluster.within::<Pod>(namespace);
    let created = pods.create(&PostParams::default(), &serde_json::from_value(manifest)?).await.map_err(said)?;
    let outcome = watch(cluster, namespace, &created).await;
    match pods.delete(&name, &DeleteParams::default()).await {
        Err(error) if code(&error) != Some(404) => Err(said(error)),
        _ => outcome,
    }
}

pub async fn check(cluster: &Cluster, plugin: &PodSpec, nodes: BTreeSet<String>) -> Vec<(String, Check)> {
    let check_node = |(number, node): (usize, String)| async move {
        let check = smoke_on(cluster, plugin, &node, number).await.unwrap_or_else(|error| not_tried(SMOKE, &error));
        (node, check)
    };
    futures::stream::iter(nodes.into_iter().enumerate()).map(check_node).buffered(AT_ONCE).collect().await
}
