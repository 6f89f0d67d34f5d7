//! Brings the node back in line by itself: rebuilds what a reboot or a lost folder took, finishes releases, recovers
//! lost records from the API, and lets go of claims that the kubelet has forgotten.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{Api, ListParams};
use tracing::Instrument;

use crate::plugin::Plugin;
use crate::prepare::{self, Found, Refusal};
use crate::record::{ClaimUid, Record};
use crate::{cdi, mps};

const EVERY: Duration = Duration::from_secs(10);
const ASK_API_EVERY: Duration = Duration::from_secs(120);
/// After a forced delete the claim is gone while its containers still stop, so the kubelet gets this long.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);

pub async fn run(plugin: Arc<Plugin>) {
    let mut asked = Instant::now();
    let mut gone_since: HashMap<ClaimUid, Instant> = HashMap::new();
    loop {
        while !plugin.inventory.lock().scanned || plugin.driver().is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        if let Err(error) = recover_lost_records(&plugin).await {
            tracing::warn!("recovering lost records: {error:#}");
        }
        let records = plugin.records.all();
        plugin.inventory.lock().converged.retain(|uid| records.iter().any(|record| record.uid == *uid));
        futures::future::join_all(records.iter().map(|record| repair(&plugin, record))).await;
        if asked.elapsed() >= ASK_API_EVERY {
            asked = Instant::now();
            release_forgotten(&plugin, &mut gone_since).await;
        }
        tokio::time::sleep(EVERY).await;
    }
}

async fn repair(plugin: &Arc<Plugin>, record: &Record) {
    let span = tracing::info_span!("repair", claim = record.name, namespace = record.namespace);
    if let Err(error) = prepare::repair(plugin, record).instrument(span.clone()).await {
        span.in_scope(|| tracing::warn!("{error:#}"));
        if let Some(refusal) = error.downcast_ref::<Refusal>().filter(|_| !record.releasing) {
            plugin.request_eviction(record, &refusal.to_string(), None);
        }
    }
}

/// A damaged record, or a spec with no record, shows that a claim was prepared here. The API says with what.
async fn recover_lost_records(plugin: &Arc<Plugin>) -> anyhow::Result<()> {
    let known = cdi::claims(&plugin.settings.cdi_dir).into_iter().chain(plugin.records.damaged());
    let mut lost: BTreeSet<ClaimUid> = known.filter(|uid| plugin.records.get(uid).is_none()).collect();
    let api: Api<ResourceClaim> = Api::all(plugin.client.clone());
    let mut page = Some(ListParams::default().limit(200)).filter(|_| !lost.is_empty());
    while let Some(params) = page.take() {
        let list = api.list(&params).await?;
        page = list.metadata.continue_.filter(|token| !token.is_empty()).map(|token| params.continue_token(&token));
        for claim in list.items.iter().filter(|claim| !prepare::pods_of(claim).is_empty()) {
            let Ok(uid) = claim.metadata.uid.clone().unwrap_or_default().try_into() else { continue };
            // The spec may have gone meanwhile, in an ordinary release.
            let traces = || plugin.records.was_damaged(&uid) || cdi::claims(&plugin.settings.cdi_dir).contains(&uid);
            if lost.remove(&uid) && traces() {
                let record = prepare::prepare_claim(plugin, claim, Found::Ours).await?;
                let message =
                    "The node's record of this pod's GPUs was damaged or lost, and was rebuilt from the claim.";
                plugin.warn_pods(&record, "GpuRecordRebuilt", message);
            }
        }
    }
    for uid in lost.iter().filter(|uid| plugin.records.get(uid).is_none()) {
        cdi::remove(&plugin.settings.cdi_dir, uid)?;
        plugin.records.remove(uid)?;
        let (run_dir, prefix) = (plugin.settings.host.run_dir.clone(), uid.to_string());
        tokio::task::spawn_blocking(move || mps::stop_all(&run_dir, &prefix)).await??;
    }
    Ok(())
}

async fn release_forgotten(plugin: &Arc<Plugin>, gone_since: &mut HashMap<ClaimUid, Instant>) {
    let earlier = std::mem::take(gone_since);
    for record in plugin.records.all() {
        let api: Api<ResourceClaim> = Api::namespaced(plugin.client.clone(), &record.namespace);
        let Ok(claim) = api.get_opt(&record.name).await else { continue };
        if claim.is_some_and(|it| it.metadata.uid == Some(record.uid.to_string()) && !prepare::pods_of(&it).is_empty())
        {
            continue;
        }
        let since = earlier.get(&record.uid).copied().unwrap_or_else(Instant::now);
        gone_since.insert(record.uid.clone(), since);
        if since.elapsed() >= FORGOTTEN_AFTER {
            tracing::warn!(claim = record.name, namespace = record.namespace, "releasing a claim that no pod uses");
            prepare::unprepare(plugin, &record.uid).await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
    }
}
