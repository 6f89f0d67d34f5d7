//! Brings the node back in line by itself: rebuilds what a reboot or a lost folder took, finishes releases, recovers
//! lost records from the API, and lets go of claims that the kubelet has forgotten.

mod backoff;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{Api, ListParams};
use tessera_runtime::listing::list;
use tracing::Instrument;

use self::backoff::Backoff;
use crate::devices::Refusal;
use crate::host::container_files::{accounts, marks};
use crate::host::{cdi, mps, processes};
use crate::plugin::Plugin;
use crate::record::{ClaimHistory, ClaimUid, Record, Store};
use crate::state::evictions::Evictions;
use crate::{lending, prepare};

const EVERY: Duration = Duration::from_secs(10);
/// The longest waits between requests that bring no news, each of which jitter makes up to twice as long.
const READ_OWN_CLAIM_EVERY: Duration = Duration::from_secs(60);
const READ_SHARED_CLAIM_EVERY: Duration = Duration::from_secs(30);
const LIST_CLAIMS_EVERY: Duration = Duration::from_secs(300);
const LIST_LIMIT: Duration = Duration::from_secs(60);
/// After a forced delete the claim is gone while its containers still stop, so they get this long.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);
/// The same while no container has the claim: time for one that has been created to start.
const ABANDONED_AFTER: Duration = Duration::from_secs(15);

/// Pods can join and leave a claim that is not a pod's own, with no call from the kubelet.
fn backoff_for(record: &Record) -> Backoff {
    if record.pods.iter().all(|pod| !record.name.starts_with(&pod.name)) {
        Backoff::new(READ_SHARED_CLAIM_EVERY)
    } else {
        Backoff::steady(READ_OWN_CLAIM_EVERY, Instant::now())
    }
}

/// Not before the GPUs are known, nor while the plugin keeps off them. Only a virtual machine's release needs no driver.
fn can_sweep(plugin: &Plugin) -> bool {
    let is_watching = {
        let inventory = plugin.inventory.lock();
        inventory.scanned && !inventory.is_paused()
    };
    is_watching
        && (plugin.driver().is_ok() || plugin.records.all().iter().any(|record| record.is_for_vm() && record.releasing))
}

pub async fn run(plugin: Arc<Plugin>) {
    let mut recovery = Recovery { lost: BTreeSet::new(), listings: Backoff::new(LIST_CLAIMS_EVERY) };
    let mut readings: HashMap<ClaimUid, Backoff> = HashMap::new();
    let mut gone_since: HashMap<ClaimUid, Instant> = HashMap::new();
    loop {
        while !can_sweep(&plugin) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        if let Err(error) = recover_lost_records(&plugin, &mut recovery).await {
            tracing::warn!("recovering lost records: {error:#}");
        }
        if let Err(error) = tend_container_files(&plugin) {
            tracing::warn!("{error:#}");
        }
        let records = plugin.records.all();
        plugin.inventory.lock().converged.retain(|uid| records.iter().any(|record| record.uid == *uid));
        futures::future::join_all(records.iter().map(|record| repair(&plugin, record))).await;
        gone_since.retain(|uid, _| records.iter().any(|record| record.uid == *uid));
        readings.retain(|uid, _| records.iter().any(|record| record.uid == *uid));
        // The kubelet forgets a claim if it unprepares a force-deleted pod while it still prepares it.
        let contested = contested_gpus(&plugin.evictions, &plugin.records);
        for record in &records {
            let backoff = readings.entry(record.uid.clone()).or_insert_with(|| backoff_for(record));
            let is_due = backoff.take_turn(Instant::now());
            if is_due || record.gpus().iter().any(|gpu| contested.contains(gpu)) {
                follow_claim(&plugin, record, &mut gone_since).await;
                if plugin.records.get(&record.uid).is_some_and(|now| now.pods != record.pods) {
                    readings.remove(&record.uid);
                }
            }
        }
        if let Err(error) = plugin.activity.save() {
            tracing::warn!("saving the pods' activity: {error:#}");
        }
        if let Err(error) = plugin.loans.save() {
            tracing::warn!("saving the totals of loans: {error:#}");
        }
        tokio::time::sleep(EVERY).await;
    }
}

fn tend_container_files(plugin: &Plugin) -> anyhow::Result<()> {
    // A spec with no record is that of a claim whose record has yet to be rebuilt.
    let specs = cdi::claims(&plugin.settings.cdi_dir);
    let is_prepared = |uid: &ClaimUid| plugin.records.get(uid).is_some() || specs.contains(uid);
    accounts::remove_unless(&plugin.settings, is_prepared)?;
    marks::remove_unless(&plugin.settings, is_prepared)?;
    lending::remove_gates_unless(&plugin.settings, |uid| is_prepared(uid) || plugin.records.was_damaged(uid))?;
    plugin.driver().map_or(Ok(()), |driver| driver.restore_container_files(&plugin.container_folders()))
}

/// The GPUs on which a prepared claim keeps another from being prepared.
fn contested_gpus(evictions: &Evictions, records: &Store) -> BTreeSet<String> {
    let blockers =
        evictions.pending().into_iter().filter_map(|eviction| ClaimUid::try_from(eviction.blocked_by_uid?).ok());
    blockers.filter_map(|uid| records.get(&uid)).flat_map(|record| record.gpus()).collect()
}

/// Whether a claim that has had no pod for so long can be released.
async fn is_forgotten(record: &Record, gone_for: Duration) -> bool {
    if gone_for >= FORGOTTEN_AFTER {
        return true;
    }
    if gone_for < ABANDONED_AFTER || record.is_for_vm() {
        return false;
    }
    let uid = record.uid.clone();
    tokio::task::spawn_blocking(move || processes::user_of(&uid).is_none()).await.unwrap_or(false)
}

async fn repair(plugin: &Arc<Plugin>, record: &Record) {
    let span = tracing::info_span!("repair", claim = record.name, namespace = record.namespace);
    if plugin.deferred_releases.contains(&record.uid)
        && let Err(error) = prepare::release_if_unused(plugin, &record.uid).instrument(span.clone()).await
    {
        span.in_scope(|| tracing::warn!("{error:#}"));
    }
    if let Err(error) = prepare::repair(plugin, record).instrument(span.clone()).await {
        if plugin.records.get(&record.uid).is_some_and(|now| now.releasing == record.releasing) {
            span.in_scope(|| tracing::warn!("{error:#}"));
        }
        if !record.releasing
            && let Some(refusal) = error.downcast_ref::<Refusal>()
        {
            plugin.evictions.request(record, &refusal.to_string(), None);
        }
    }
}

/// The claims whose records the last sweep found lost, and when all claims may next be listed for them.
struct Recovery {
    lost: BTreeSet<ClaimUid>,
    listings: Backoff,
}

/// Only the API can say what a claim with a lost record was prepared with.
async fn recover_lost_records(plugin: &Arc<Plugin>, recovery: &mut Recovery) -> anyhow::Result<()> {
    let mut lost = plugin.lost_records();
    if !lost.is_subset(&recovery.lost) {
        recovery.listings = Backoff::new(LIST_CLAIMS_EVERY);
    }
    recovery.lost.clone_from(&lost);
    if lost.is_empty() {
        return Ok(());
    }
    let is_due = recovery.listings.take_turn(Instant::now());
    if !is_due {
        return Ok(());
    }
    let is_lost = |claim: ResourceClaim| {
        let uid = ClaimUid::try_from(claim.metadata.uid.clone()?).ok()?;
        if !is_reserved(&claim) {
            return None;
        }
        let was_lost = lost.remove(&uid);
        was_lost.then_some((uid, claim))
    };
    let claims = Api::all(plugin.client.clone());
    let listed = tokio::time::timeout(LIST_LIMIT, list(&claims, ListParams::default(), is_lost)).await;
    for (uid, claim) in listed.context("listing the claims")?? {
        // The spec may have gone meanwhile, in an ordinary release.
        if plugin.records.was_damaged(&uid) || cdi::claims(&plugin.settings.cdi_dir).contains(&uid) {
            let message = "The node's record of this pod's GPUs was damaged or lost, and was rebuilt from the claim.";
            match prepare::prepare_claim(plugin, &claim, ClaimHistory::RecordLost).await {
                Ok(record) => plugin.events.record_warning(&record, "GpuRecordRebuilt", message),
                Err(error) => tracing::warn!(claim = claim.metadata.name, "rebuilding its record: {error:#}"),
            }
        }
    }
    for uid in lost.iter().filter(|uid| plugin.records.get(uid).is_none()) {
        cdi::remove(&plugin.settings.cdi_dir, uid)?;
        plugin.records.remove(uid)?;
        let run_dir = plugin.settings.host.run_dir.clone();
        let prefix = uid.to_string();
        tokio::task::spawn_blocking(move || mps::stop_all(&run_dir, &prefix)).await??;
    }
    Ok(())
}

/// From Kubernetes 1.36 a claim can be reserved for a PodGroup, and then names no pod.
fn is_reserved(claim: &ResourceClaim) -> bool {
    claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten()).next().is_some()
}

/// Notes which pods use the claim, and releases it once none has for a long time.
async fn follow_claim(plugin: &Arc<Plugin>, record: &Record, gone_since: &mut HashMap<ClaimUid, Instant>) {
    let api: Api<ResourceClaim> = Api::namespaced(plugin.client.clone(), &record.namespace);
    let read = async { anyhow::Ok(tokio::time::timeout(EVERY, api.get_opt(&record.name)).await??) };
    let claim = match read.await {
        Ok(claim) => claim,
        Err(error) => {
            return tracing::debug!(claim = record.name, namespace = record.namespace, "reading it: {error:#}");
        }
    };
    let claim = claim.filter(|claim| claim.metadata.uid == Some(record.uid.to_string()));
    let result = match claim.filter(is_reserved).as_ref().map(prepare::pods_of) {
        Some(pods) => {
            gone_since.remove(&record.uid);
            plugin.records.set_pods(&record.uid, pods)
        }
        None => {
            let gone_for = gone_since.entry(record.uid.clone()).or_insert_with(Instant::now).elapsed();
            if !is_forgotten(record, gone_for).await {
                return;
            }
            tracing::warn!(claim = record.name, namespace = record.namespace, "releasing a claim that no pod uses");
            prepare::unprepare(plugin, &record.uid).await
        }
    };
    if let Err(error) = result {
        tracing::warn!("{error:#}");
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_claim_that_is_reserved_for_a_pod_group_is_in_use() {
        let claim = |consumers| serde_json::from_value(json!({"status": {"reservedFor": consumers}})).unwrap();
        assert!(is_reserved(&claim(json!([{"resource": "podgroups", "name": "a", "uid": "u"}]))));
        assert!(!is_reserved(&claim(json!([]))));
    }
}
