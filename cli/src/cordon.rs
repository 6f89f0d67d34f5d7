//! `kubectl gpu cordon` and `uncordon`, for one GPU.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::Args;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tessera_api::gpunode::{CORDONED, Gpu, GpuNode, GpuNodeStatus};

use crate::cluster::{Cluster, checked, code, said};
use crate::output::{count, print, warn};
use crate::snapshot;

const POLL: Duration = Duration::from_millis(200);
const PLUGIN_LIMIT: Duration = Duration::from_secs(15);
const MAX_CONFLICTS: usize = 50;
const PAUSE_AFTER_CONFLICT: Duration = Duration::from_millis(20);

#[derive(Args)]
pub struct Target {
    /// The GPU's node. NODE/GPU, or a GPU's UUID, names both at once
    #[arg(value_name = "NODE")]
    first: String,
    /// The GPU's number in `kubectl gpu status`, its device name, UUID or PCI address
    gpu: Option<String>,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
}

/// A GPU that was found.
pub struct Found {
    pub node: String,
    pub gpu: Gpu,
    pub title: String,
}

/// A GPU's number, device name and PCI address mean something only on a known node. Otherwise `id` must be a UUID.
fn pick(statuses: &BTreeMap<String, GpuNodeStatus>, id: &str, node_is_known: bool) -> Option<Found> {
    statuses.iter().find_map(|(node, status)| {
        let is_meant = |(index, gpu): &(usize, &Gpu)| {
            if node_is_known {
                index.to_string() == id || gpu.answers_to(id)
            } else {
                gpu.uuid.eq_ignore_ascii_case(id)
            }
        };
        let (index, gpu) = status.gpus.iter().enumerate().find(is_meant)?;
        Some(Found { node: node.clone(), gpu: gpu.clone(), title: format!("{node}/{index} ({})", gpu.name) })
    })
}

async fn find(cluster: &Cluster, Target { first, gpu, .. }: &Target) -> anyhow::Result<Found> {
    let node_and_id = match gpu {
        Some(id) => Some((first.as_str(), id.as_str())),
        None => first.split_once('/'),
    };
    let Some((node, id)) = node_and_id else {
        let found = pick(&snapshot::statuses(cluster).await?, first, false);
        return found.with_context(|| {
            format!("{first} names no single GPU; give a node and a GPU's number, such as `node-1 0`, or a UUID")
        });
    };
    let gpu_node = cluster.all::<GpuNode>().get_opt(checked("NODE", node)?).await.map_err(said)?;
    let status = gpu_node.and_then(|gpu_node| gpu_node.status);
    let status = status.with_context(|| format!("there is no GPU node {node}; see `kubectl get gpunodes`"))?;
    let gpus = count(status.gpus.len(), "GPU");
    pick(&[(node.into(), status)].into(), id, true)
        .with_context(|| format!("{node} has no GPU {id}; it has {gpus}, numbered from 0"))
}

/// The patch that cordons or uncordons `gpu`, unless it is so already. It touches nothing else of the spec, which may
/// hold values that this version cannot read.
fn patch(node: &GpuNode, gpu: &Gpu, cordoned: bool) -> Option<Value> {
    if node.spec.cordoned.iter().any(|id| gpu.answers_to(id)) == cordoned {
        return None;
    }
    let mut ids = Vec::from_iter(node.spec.cordoned.iter().filter(|id| !gpu.answers_to(id)));
    if cordoned {
        ids.push(&gpu.name);
    }
    let ids = if ids.is_empty() { Value::Null } else { json!(ids) };
    Some(json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"cordoned": ids}}))
}

/// Returns whether the GPU was not so already.
async fn write(cluster: &Cluster, found: &Found, cordoned: bool, dry_run: bool) -> anyhow::Result<bool> {
    for _ in 0..MAX_CONFLICTS {
        let node = cluster.all::<GpuNode>().get(&found.node).await.map_err(said)?;
        let Some(patch) = patch(&node, &found.gpu, cordoned) else { return Ok(false) };
        let params = PatchParams { dry_run, ..Default::default() };
        match cluster.all::<GpuNode>().patch(&found.node, &params, &Patch::Merge(patch)).await {
            Ok(_) => return Ok(true),
            Err(error) if code(&error) == Some(409) => tokio::time::sleep(PAUSE_AFTER_CONFLICT).await,
            Err(error) => return Err(said(error)),
        }
    }
    bail!("the GpuNode {} keeps being changed by others, so nothing was written; try again", found.node)
}

/// Waits a while for the node's status to pass `test`, and returns whether it did.
pub async fn plugin_reports(
    cluster: &Cluster,
    node: &str,
    test: impl Fn(&GpuNodeStatus) -> bool,
) -> anyhow::Result<bool> {
    let start = Instant::now();
    loop {
        let gpu_node = cluster.all::<GpuNode>().get(node).await.map_err(said)?;
        if gpu_node.status.as_ref().is_some_and(&test) {
            return Ok(true);
        }
        if start.elapsed() > PLUGIN_LIMIT {
            return Ok(false);
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Cordons or uncordons, and waits until the node's plugin has taken that up.
pub async fn set(cluster: &Cluster, target: &Target, cordoned: bool) -> anyhow::Result<Found> {
    let found = find(cluster, target).await?;
    let changed = write(cluster, &found, cordoned, target.dry_run).await?;
    let has_followed = |gpu: &Gpu| {
        gpu.name == found.gpu.name
            && (gpu.fault().is_some() || (gpu.unhealthy.as_deref() == Some(CORDONED)) == cordoned)
    };
    if !target.dry_run && !plugin_reports(cluster, &found.node, |status| status.gpus.iter().any(has_followed)).await? {
        warn(&format!("the plugin of {} has not answered; this takes effect when it does", found.node));
    }
    let already = if changed { "" } else { "already " };
    let state = if cordoned { "cordoned" } else { "uncordoned" };
    let dry_run = if target.dry_run { " (dry run)" } else { "" };
    print(&format!("{} {already}{state}{dry_run}\n", found.title))?;
    Ok(found)
}

#[cfg(test)]
mod tests {
    use tessera_api::fixtures::h100_node;

    use super::*;

    /// Cordons a GPU through an API server that answers the first patches with a conflict.
    async fn cordon_after(mut conflicts: usize) -> anyhow::Result<bool> {
        let api_server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let (code, body) = if request.method() == http::Method::PATCH && conflicts > 0 {
                conflicts -= 1;
                (409, json!({"status": "Failure", "reason": "Conflict", "message": "it was modified", "code": 409}))
            } else {
                (200, json!({"metadata": {"name": "n"}, "spec": {}}))
            };
            let body = kube::client::Body::from(body.to_string().into_bytes());
            std::future::ready(http::Response::builder().status(code).body(body))
        });
        let cluster = Cluster {
            client: kube::Client::new(api_server, "default"),
            namespace: "default".into(),
            named_namespace: false,
            all_namespaces: false,
            own_namespace: "tessera-system".into(),
        };
        let found = Found { node: "n".into(), gpu: h100_node("n", 1).gpus.remove(0), title: "n/0".into() };
        write(&cluster, &found, true, false).await
    }

    #[tokio::test]
    async fn a_cordon_is_tried_again_after_a_conflict_but_not_for_ever() {
        assert!(cordon_after(3).await.unwrap());
        let error = cordon_after(usize::MAX).await.unwrap_err().to_string();
        assert!(error.contains("keeps being changed by others, so nothing was written"), "{error}");
    }

    #[test]
    fn a_cordon_leaves_the_rest_of_the_spec_alone() {
        let gpus = h100_node("n", 2).gpus;
        let spec = json!({"uses": ["Whole", "Lent"], "cordoned": [gpus[0].uuid]});
        let node = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        assert_eq!(patch(&node, &gpus[1], true).unwrap()["spec"], json!({"cordoned": [gpus[0].uuid, gpus[1].name]}));
        assert_eq!(patch(&node, &gpus[0], false).unwrap()["spec"], json!({"cordoned": null}));
        assert_eq!(patch(&node, &gpus[0], true), None);
    }
}
