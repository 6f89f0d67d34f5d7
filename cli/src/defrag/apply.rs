//! Makes the moves. The GPUs that they free are reserved meanwhile, or a replacement could land where its pod was.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, PostParams};
use tessera_api::gang::controller_of;
use tessera_api::names::object_name;
use tessera_scheduler::ReservationRecord;

use super::{Move, Report};
use crate::Passed;
use crate::cluster::{Cluster, code, list, said};
use crate::evict::evict;
use crate::output::{plain, print, warn};

/// The controller reads new reservations once a second.
const CONTROLLER_DELAY: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_secs(1);

async fn evict_for(cluster: &Cluster, planned: &Move, dry_run: bool) -> anyhow::Result<()> {
    let params = PostParams { dry_run, ..Default::default() };
    let evicted = evict(&cluster.within(&planned.namespace), &planned.pod, &planned.version.uid, &params).await;
    evicted.map_err(said).with_context(|| format!("evicting pod {}/{}", planned.namespace, planned.pod))
}

/// The UIDs of the pods that the owner has on nodes.
async fn bound_pods(cluster: &Cluster, namespace: &str, owner: &str) -> anyhow::Result<Vec<String>> {
    let bound = ListParams::default().fields("spec.nodeName!=,status.phase!=Failed");
    let uid_if_owned = |pod: Pod| if controller_of(&pod.metadata)?.uid == owner { pod.metadata.uid } else { None };
    list(&cluster.within(namespace), bound, uid_if_owned).await
}

/// A move that has begun: its pod's owner, and how many pods that had on nodes.
struct Underway<'a> {
    planned: &'a Move,
    owner: String,
    pods: usize,
}

impl Underway<'_> {
    async fn is_done(&self, cluster: &Cluster) -> anyhow::Result<bool> {
        let bound = bound_pods(cluster, &self.planned.namespace, &self.owner).await?;
        Ok(bound.len() >= self.pods && bound.iter().all(|uid| **uid != *self.planned.version.uid))
    }
}

/// Returns the moves that have not ended in time.
async fn evict_and_wait<'a>(
    cluster: &Cluster,
    moves: &'a [Move],
    timeout: Duration,
    say: &impl Fn(String) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<&'a Move>> {
    tokio::time::sleep(CONTROLLER_DELAY).await;
    let mut underway = Vec::new();
    for planned in moves {
        let pod = cluster.within::<Pod>(&planned.namespace).get_metadata_opt(&planned.pod).await.map_err(said)?;
        let Some(owner) = pod.as_ref().and_then(|pod| controller_of(&pod.metadata)) else { continue };
        let pods = bound_pods(cluster, &planned.namespace, &owner.uid).await?.len();
        underway.push(Underway { planned, owner: owner.uid.clone(), pods });
    }
    for Underway { planned, .. } in &underway {
        evict_for(cluster, planned, false).await?;
        say(format!("evicted pod {}/{}", planned.namespace, planned.pod))?;
    }
    let start = Instant::now();
    while let Some(last) = underway.last() {
        if last.is_done(cluster).await? {
            underway.pop();
        } else if start.elapsed() >= timeout {
            break;
        } else {
            tokio::time::sleep(RETRY).await;
        }
    }
    Ok(underway.iter().map(|unfinished| unfinished.planned).collect())
}

/// Progress goes to standard error unless the output is text.
pub async fn make_moves(
    cluster: &Cluster,
    node: &str,
    report: &Report,
    timeout: Duration,
    is_text: bool,
) -> anyhow::Result<Passed> {
    let say = |line: String| {
        if is_text {
            return print(&format!("{}\n", plain(&line)));
        }
        eprintln!("{}", plain(&line));
        Ok(())
    };
    if timeout.is_zero() {
        bail!("--timeout: the GPUs are reserved for this long, so it cannot be 0; use a time such as 10m");
    }
    for planned in &report.moves {
        evict_for(cluster, planned, true).await.context("nothing was moved")?;
    }
    let name = object_name(node, &format!("defrag-{}", Timestamp::now().as_millisecond()));
    let seconds = (timeout + 2 * CONTROLLER_DELAY).as_secs();
    let record = ReservationRecord::by_hand(name, node.into(), report.gpus.iter().cloned().collect(), seconds);
    let leases = cluster.within::<Lease>(&cluster.own_namespace);
    let created = leases.create(&PostParams::default(), &record.lease()).await.map_err(said);
    created
        .with_context(|| format!("nothing was moved: reserving the GPUs takes a Lease in {}", cluster.own_namespace))?;

    let unfinished = evict_and_wait(cluster, &report.moves, timeout, &say).await;
    let deleted = leases.delete(&record.name, &DeleteParams::default()).await;
    if let Err(error) = deleted
        && code(&error) != Some(404)
    {
        warn(&format!("{:#}; run `kubectl gpu release {node}`", said(error)));
    }
    if let Some(Move { namespace, pod, .. }) = unfinished?.last() {
        say(format!("pod {namespace}/{pod} has not been replaced in time; see `kubectl gpu why -n {namespace}`"))?;
        return Ok(false);
    }
    say(format!("{node} now has room for {}", report.request))?;
    Ok(true)
}
