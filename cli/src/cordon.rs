//! `kubectl gpu cordon`, `uncordon` and `drain`, for one GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::Args;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tessera_api::gpunode::{Gpu, GpuNode, GpuNodeStatus};

use crate::Passed;
use crate::cluster::{Cluster, checked, code, said};
use crate::output::{count, duration, plain, print};
use crate::snapshot::{self, Holding};

const POLL: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(2);
const PLUGIN_LIMIT: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct Target {
    /// NODE/GPU, a node that the GPU follows, or a UUID by itself
    #[arg(value_name = "NODE")]
    first: String,
    /// The GPU's number in `kubectl gpu status`, its device name, UUID or PCI address
    gpu: Option<String>,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

#[derive(Args)]
pub struct Drain {
    #[command(flatten)]
    target: Target,
    /// Also evict pods that no controller would make again
    #[arg(long)]
    force: bool,
    /// Give up after this long; 0 never does
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "5m")]
    timeout: Duration,
}

/// A GPU that was found.
pub struct Found {
    node: String,
    gpu: Gpu,
    title: String,
}

fn pick(statuses: &BTreeMap<String, GpuNodeStatus>, id: &str, by_number: bool) -> Option<Found> {
    statuses.iter().find_map(|(node, status)| {
        let is_it = |(index, gpu): &(usize, &Gpu)| {
            if by_number { index.to_string() == id || gpu.answers_to(id) } else { gpu.uuid.eq_ignore_ascii_case(id) }
        };
        let (index, gpu) = status.gpus.iter().enumerate().find(is_it)?;
        Some(Found { node: node.clone(), gpu: gpu.clone(), title: format!("{node}/{index} ({})", gpu.name) })
    })
}

async fn find(cluster: &Cluster, Target { first, gpu, .. }: &Target) -> anyhow::Result<Found> {
    let Some((node, id)) = gpu.as_deref().map(|gpu| (first.as_str(), gpu)).or(first.split_once('/')) else {
        let found = pick(&snapshot::statuses(cluster).await?, first, false);
        return found
            .with_context(|| format!("no GPU has the UUID {first}; name a node and a GPU, such as `node-1 0`"));
    };
    let status = cluster.all::<GpuNode>().get_opt(checked("NODE", node)?).await.map_err(said)?.and_then(|it| it.status);
    let status = status.with_context(|| format!("there is no GPU node {node}; see `kubectl get gpunodes`"))?;
    let gpus = count(status.gpus.len(), "GPU");
    pick(&[(node.into(), status)].into(), id, true)
        .with_context(|| format!("{node} has no GPU {id}; it has {gpus}, numbered from 0"))
}

/// Returns whether the GPU was not so already.
async fn write(cluster: &Cluster, found: &Found, cordoned: bool, dry_run: bool) -> anyhow::Result<bool> {
    loop {
        let GpuNode { metadata, mut spec, .. } = cluster.all().get(&found.node).await.map_err(said)?;
        if spec.cordoned.extract_if(.., |id| found.gpu.answers_to(id)).count().min(1) == usize::from(cordoned) {
            return Ok(false);
        }
        spec.cordoned.extend(cordoned.then(|| found.gpu.name.clone()));
        let patch = json!({"metadata": {"resourceVersion": metadata.resource_version}, "spec": {"cordoned": Some(spec.cordoned).filter(|it| !it.is_empty())}});
        match cluster
            .all::<GpuNode>()
            .patch(&found.node, &PatchParams { dry_run, ..Default::default() }, &Patch::Merge(patch))
            .await
        {
            Err(error) if code(&error) == Some(409) => tokio::time::sleep(POLL).await,
            result => return result.map(|_| true).map_err(said),
        }
    }
}

/// Cordons or uncordons, and waits until the node's plugin has taken that up.
pub async fn set(cluster: &Cluster, target: &Target, cordoned: bool) -> anyhow::Result<Found> {
    let (found, start) = (find(cluster, target).await?, Instant::now());
    let already = if write(cluster, &found, cordoned, target.dry_run).await? { "" } else { "already " };
    let has_followed =
        |it: &Gpu| it.name == found.gpu.name && (it.fault().is_some() || it.unhealthy.is_some() == cordoned);
    while !target.dry_run
        && !cluster
            .all::<GpuNode>()
            .get(&found.node)
            .await
            .map_err(said)?
            .status
            .is_some_and(|it| it.gpus.iter().any(has_followed))
    {
        if start.elapsed() > PLUGIN_LIMIT {
            eprintln!("warning: the plugin of {} has not answered; this takes effect when it does", found.node);
            break;
        }
        tokio::time::sleep(POLL).await;
    }
    print(&format!(
        "{} {already}{}cordoned{}\n",
        found.title,
        if cordoned { "" } else { "un" },
        if target.dry_run { " (dry run)" } else { "" }
    ))?;
    Ok(found)
}

/// The claims on the GPU, and their pods as `namespace/name`. Admin access holds nothing, and is left.
async fn users(cluster: &Cluster, found: &Found) -> anyhow::Result<(Vec<Holding>, BTreeMap<String, Pod>)> {
    let mut claims = snapshot::holdings(&cluster.all()).await?;
    claims.retain(|it| it.node == found.node && it.device.gpu == found.gpu.name && !it.is_holder && !it.admin);
    let mut pods = BTreeMap::new();
    for (namespace, name) in claims.iter().flat_map(|it| it.pods.iter().map(|pod| (&it.namespace, pod))) {
        pods.extend(
            cluster
                .within::<Pod>(namespace)
                .get_opt(name)
                .await
                .map_err(said)?
                .map(|pod| (format!("{namespace}/{name}"), pod)),
        );
    }
    Ok((claims, pods))
}

/// Says why the pod may not go yet, if it may not.
async fn evict(cluster: &Cluster, pod: &Pod) -> anyhow::Result<Option<String>> {
    let (name, options) = (pod.name_any(), json!({"preconditions": {"uid": pod.uid()}}));
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}, "deleteOptions": options});
    let pods = cluster.within::<Pod>(&pod.namespace().unwrap_or_default());
    match pods.create_subresource::<_, Value>("eviction", &name, &PostParams::default(), &eviction).await {
        Err(error) if code(&error) == Some(429) => Ok(Some(said(error).to_string())),
        Err(error) if !matches!(code(&error), Some(404 | 409)) => Err(said(error)),
        _ => Ok(None),
    }
}

pub async fn drain(cluster: &Cluster, Drain { target, force, timeout }: &Drain) -> anyhow::Result<Passed> {
    let (found, start, mut said) = (set(cluster, target, true).await?, Instant::now(), BTreeSet::new());
    let mut say = |line: String| if said.insert(line.clone()) { print(&format!("{}\n", plain(&line))) } else { Ok(()) };
    loop {
        let (claims, mut pods) = users(cluster, &found).await?;
        if claims.is_empty() {
            return say(format!("{} drained", found.title)).map(|()| true);
        }
        pods.retain(|_, pod| pod.metadata.deletion_timestamp.is_none());
        let is_bare = |pod: &Pod| pod.owner_references().iter().all(|owner| owner.controller != Some(true));
        let bare = Vec::from_iter(pods.iter().filter(|(_, pod)| !force && is_bare(pod)).map(|(name, _)| name.as_str()));
        if !bare.is_empty() {
            bail!(
                "nothing would make these pods again: {}; pass --force to evict them, or uncordon the GPU",
                bare.join(", ")
            );
        }
        for (name, pod) in &pods {
            match if target.dry_run { None } else { evict(cluster, pod).await? } {
                Some(why) => say(format!("waiting for pod {name}: {why}")),
                None => say(format!("evicting pod {name}{}", if target.dry_run { " (dry run)" } else { "" })),
            }?;
        }
        if target.dry_run {
            return Ok(true);
        }
        if !timeout.is_zero() && start.elapsed() >= *timeout {
            let left = Vec::from_iter(
                claims.iter().map(|it| format!("{}/{}", it.namespace, it.pods.first().unwrap_or(&it.claim))),
            );
            return say(format!("{} is not drained and stays cordoned; still on it: {}", found.title, left.join(", ")))
                .map(|()| false);
        }
        tokio::time::sleep(RETRY).await;
    }
}
