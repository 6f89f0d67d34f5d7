//! `kubectl gpu drain`: cordons one GPU, restores its suspended owners, and evicts its pods.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use clap::Args;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::json;
use tessera_api::gpunode::{CHECK_PAUSED, GpuNode, GpuNodeStatus, PAUSE_AFTER_DRAIN};
use tessera_api::names::ANNOTATION_DRAINED_AT;
use tessera_api::pods::has_controller;

use crate::cluster::{Cluster, code, said};
use crate::cordon::{Found, Target, plugin_reports, set};
use crate::evict::evict;
use crate::loans::Loans;
use crate::output::{duration, plain, print};
use crate::snapshot::{self, Holding};
use crate::{Passed, suspend};

const RESTORE_LIMIT: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// Also evict pods that no controller would make again
    #[arg(long)]
    force: bool,
    /// Give up after this long; 0 never does
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "5m")]
    timeout: Duration,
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

/// The pods that no controller would make again. A guest has agreed to go at any time, so it is not among them.
fn bare_pods<'a>(claims: &[Holding], pods: &'a BTreeMap<String, Pod>) -> Vec<&'a str> {
    let is_guest = |pod: &Pod| {
        let mut lent = claims.iter().filter(|holding| holding.is_lent);
        lent.any(|holding| {
            pod.namespace().as_ref() == Some(&holding.namespace) && holding.pods.contains(&pod.name_any())
        })
    };
    let bare = pods.iter().filter(|(_, pod)| !has_controller(&pod.metadata) && !is_guest(pod));
    bare.map(|(name, _)| name.as_str()).collect()
}

/// Says why the pod may not go yet, if it may not.
async fn try_to_evict(cluster: &Cluster, pod: &Pod) -> anyhow::Result<Option<String>> {
    let pods = cluster.within(&pod.namespace().unwrap_or_default());
    match evict(&pods, &pod.name_any(), &pod.uid().unwrap_or_default(), &PostParams::default()).await {
        Ok(()) => Ok(None),
        Err(error) if code(&error) == Some(429) => Ok(Some(said(error).to_string())),
        Err(error) => Err(said(error)),
    }
}

/// Has the node's plugin close the GPU, which a reset needs, and says how that went.
async fn make_way_for_reset(cluster: &Cluster, found: &Found) -> anyhow::Result<String> {
    let patch =
        Patch::Merge(json!({"metadata": {"annotations": {ANNOTATION_DRAINED_AT: Timestamp::now().to_string()}}}));
    cluster.all::<GpuNode>().patch(&found.node, &PatchParams::default(), &patch).await.map_err(said)?;
    let has_let_go = |status: &GpuNodeStatus| status.check(CHECK_PAUSED).is_some() || status.driver.version.is_empty();
    Ok(if plugin_reports(cluster, &found.node, has_let_go).await? {
        format!("it can be reset for {} s; drain it again for more time", PAUSE_AFTER_DRAIN.as_secs())
    } else {
        format!("the plugin has not closed it; to reset it, cordon and drain the node {}", found.node)
    })
}

/// An owner may want to save its work as it ends. A GPU that cannot take it back is drained all the same.
async fn end_loan(cluster: &Cluster, found: &Found, claims: &[Holding], timeout: Duration) -> anyhow::Result<()> {
    let loans = Loans::of_node(cluster, &found.node).await?.unwrap_or_default();
    let owners = loans.participants().filter(|pod| pod.gpu == found.gpu.name && pod.is_away());
    suspend::restore(cluster, owners, if timeout.is_zero() { RESTORE_LIMIT } else { timeout.min(RESTORE_LIMIT) }).await;
    for guest in claims.iter().filter(|holding| holding.is_lent) {
        for pod in &guest.pods {
            suspend::remove_guest(cluster, &guest.namespace, pod).await?;
        }
    }
    Ok(())
}

pub async fn run(cluster: &Cluster, Arguments { target, force, timeout }: &Arguments) -> anyhow::Result<Passed> {
    let (found, start, mut said) = (set(cluster, target, true).await?, Instant::now(), BTreeSet::new());
    let mut say = |line: String| if said.insert(line.clone()) { print(&format!("{}\n", plain(&line))) } else { Ok(()) };
    let mut has_ended_loan = false;
    loop {
        let (claims, mut pods) = users(cluster, &found).await?;
        if claims.is_empty() {
            say(format!("{} drained", found.title))?;
            if !target.dry_run {
                say(make_way_for_reset(cluster, &found).await?)?;
            }
            return Ok(true);
        }
        pods.retain(|_, pod| pod.metadata.deletion_timestamp.is_none());
        let bare = bare_pods(&claims, &pods);
        if !force && !bare.is_empty() {
            let state = if target.dry_run { "would not be drained" } else { "is not drained and stays cordoned" };
            say(format!("nothing would make these pods again: {}; pass --force to evict them", bare.join(", ")))?;
            return say(format!("{} {state}", found.title)).map(|()| false);
        }
        if !target.dry_run && !has_ended_loan {
            has_ended_loan = true;
            end_loan(cluster, &found, &claims, *timeout).await?;
            continue;
        }
        for (name, pod) in &pods {
            match if target.dry_run { None } else { try_to_evict(cluster, pod).await? } {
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
