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
use crate::holdings::{self, Holding};
use crate::loans::Loans;
use crate::output::{duration, plain, print};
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
    let mut claims = holdings::read(&cluster.all()).await?;
    claims.retain(|holding| {
        holding.node == found.node && holding.device.gpu == found.gpu.name && !holding.is_holder && !holding.admin
    });
    let mut pods = BTreeMap::new();
    for holding in &claims {
        for name in &holding.pods {
            if let Some(pod) = cluster.within::<Pod>(&holding.namespace).get_opt(name).await.map_err(said)? {
                pods.insert(format!("{}/{name}", holding.namespace), pod);
            }
        }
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
    let has_closed_gpu =
        |status: &GpuNodeStatus| status.check(CHECK_PAUSED).is_some() || status.driver.version.is_empty();
    Ok(if plugin_reports(cluster, &found.node, has_closed_gpu).await? {
        format!("it can be reset for {} s; drain it again for more time", PAUSE_AFTER_DRAIN.as_secs())
    } else {
        format!("the plugin has not closed it; to reset it, cordon and drain the node {}", found.node)
    })
}

/// An owner may want to save its work as it ends. A GPU that cannot take it back is drained all the same.
async fn end_loan(cluster: &Cluster, found: &Found, claims: &[Holding], timeout: Duration) -> anyhow::Result<()> {
    let loans = Loans::of_node(cluster, &found.node).await?.unwrap_or_default();
    let owners = loans.participants().filter(|pod| pod.gpu == found.gpu.name && pod.is_away());
    let limit = if timeout.is_zero() { RESTORE_LIMIT } else { timeout.min(RESTORE_LIMIT) };
    suspend::restore(cluster, owners, limit).await;
    for guest in claims.iter().filter(|holding| holding.is_lent) {
        for pod in &guest.pods {
            suspend::remove_guest(cluster, &guest.namespace, pod).await?;
        }
    }
    Ok(())
}

/// Prints each line once, however often the drain comes back to it.
#[derive(Default)]
struct Progress {
    printed: BTreeSet<String>,
}

impl Progress {
    fn say(&mut self, line: String) -> anyhow::Result<()> {
        let is_new = self.printed.insert(line.clone());
        if is_new { print(&format!("{}\n", plain(&line))) } else { Ok(()) }
    }
}

/// As `namespace/name`, of the first pod or else of the claim.
fn user_of(holding: &Holding) -> String {
    format!("{}/{}", holding.namespace, holding.pods.first().unwrap_or(&holding.claim))
}

pub async fn run(cluster: &Cluster, Arguments { target, force, timeout }: &Arguments) -> anyhow::Result<Passed> {
    let found = set(cluster, target, true).await?;
    let start = Instant::now();
    let mut progress = Progress::default();
    let mut has_ended_loan = false;
    loop {
        let (claims, mut pods) = users(cluster, &found).await?;
        if claims.is_empty() {
            progress.say(format!("{} drained", found.title))?;
            if !target.dry_run {
                progress.say(make_way_for_reset(cluster, &found).await?)?;
            }
            return Ok(true);
        }
        pods.retain(|_, pod| pod.metadata.deletion_timestamp.is_none());
        let bare = bare_pods(&claims, &pods);
        if !force && !bare.is_empty() {
            let state = if target.dry_run { "would not be drained" } else { "is not drained and stays cordoned" };
            progress
                .say(format!("nothing would make these pods again: {}; pass --force to evict them", bare.join(", ")))?;
            progress.say(format!("{} {state}", found.title))?;
            return Ok(false);
        }
        if target.dry_run {
            for name in pods.keys() {
                progress.say(format!("evicting pod {name} (dry run)"))?;
            }
            return Ok(true);
        }
        if !has_ended_loan {
            has_ended_loan = true;
            end_loan(cluster, &found, &claims, *timeout).await?;
            continue;
        }
        for (name, pod) in &pods {
            match try_to_evict(cluster, pod).await? {
                Some(why) => progress.say(format!("waiting for pod {name}: {why}"))?,
                None => progress.say(format!("evicting pod {name}"))?,
            }
        }
        if !timeout.is_zero() && start.elapsed() >= *timeout {
            let left = Vec::from_iter(claims.iter().map(user_of)).join(", ");
            progress.say(format!("{} is not drained and stays cordoned; still on it: {left}", found.title))?;
            return Ok(false);
        }
        tokio::time::sleep(RETRY).await;
    }
}
