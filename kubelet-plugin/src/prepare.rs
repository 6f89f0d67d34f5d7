//! Prepare and unprepare: `plan` decides, `apply` acts, and this file takes the locks between them.

mod apply;
mod plan;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
pub use plan::pods_of;

use crate::cdi;
use crate::locks::Held;
use crate::plugin::Plugin;
use crate::record::{ClaimUid, Record};

/// The kubelet waits 45 s for a call.
const PREPARE_LIMIT: Duration = Duration::from_secs(35);
const RELEASE_LIMIT: Duration = Duration::from_secs(10);
const READ_LIMIT: Duration = Duration::from_secs(8);

/// A claim that will not become usable here by trying again. Its pods are evicted so that they can go elsewhere.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    message: String,
    blocked_by: Option<ClaimUid>,
}

impl Refusal {
    fn new(message: String) -> Refusal {
        Refusal { message, blocked_by: None }
    }
}

/// Whose the MIG instances are that stand where a claim without a record wants its slices.
#[derive(Clone, Copy, PartialEq)]
pub enum Found {
    Foreign,
    /// The claim was prepared before, and its record was lost.
    Ours,
}

/// Makes the claim's devices ready and returns its record.
pub async fn prepare(plugin: &Arc<Plugin>, namespace: &str, name: &str, uid: &ClaimUid) -> anyhow::Result<Record> {
    let claims: kube::Api<ResourceClaim> = kube::Api::namespaced(plugin.client.clone(), namespace);
    let claim = tokio::time::timeout(READ_LIMIT, claims.get(name)).await.context("reading the claim")?;
    let claim = claim.context("reading the claim")?;
    ensure!(claim.metadata.uid == Some(uid.to_string()), "the claim was deleted and made again; recreate the pod");
    let lost = plugin.records.was_damaged(uid);
    prepare_claim(plugin, &claim, if lost { Found::Ours } else { Found::Foreign }).await
}

/// As [`prepare`], for a claim that has been read.
pub async fn prepare_claim(plugin: &Arc<Plugin>, claim: &ResourceClaim, found: Found) -> anyhow::Result<Record> {
    let driver = plugin.driver()?;
    let wanted = plan::record(claim, &plugin.settings, &plugin.inventory.lock())?;
    let (shared, record) = (plugin.clone(), wanted.clone());
    let work = move |held: &mut Held| apply::Job::new(&shared, &driver, held).prepare(record, found);
    let result = plugin.locks.run(&wanted.gpus(), PREPARE_LIMIT, work).await;
    match result.as_ref().map_err(|error| error.downcast_ref::<Refusal>()) {
        Ok(_) => plugin.withdraw_eviction(&wanted.uid),
        Err(Some(refusal)) => plugin.request_eviction(&wanted, &refusal.message, refusal.blocked_by.as_ref()),
        Err(None) => {}
    }
    result
}

/// Makes the hardware and the spec match the claim's record again, or finishes its release.
pub async fn repair(plugin: &Arc<Plugin>, record: &Record) -> anyhow::Result<()> {
    let (shared, driver, uid) = (plugin.clone(), plugin.driver()?, record.uid.clone());
    let work = move |held: &mut Held| match shared.records.get(&uid) {
        Some(record) if record.releasing => apply::Job::new(&shared, &driver, held).release(&record),
        Some(record) => apply::Job::new(&shared, &driver, held).converge(Record::clone(&record), false).map(drop),
        None => Ok(()),
    };
    plugin.locks.run(&record.gpus(), RELEASE_LIMIT, work).await
}

/// Lets go of the claim. This needs neither the claim object nor a GPU that answers: what cannot be undone now stays
/// in the record and is retried, so that the pod never hangs in Terminating.
pub async fn unprepare(plugin: &Arc<Plugin>, uid: &ClaimUid) -> anyhow::Result<()> {
    let (shared, claim) = (plugin.clone(), uid.clone());
    let forget = move || {
        // The record goes first, so that a repair that is under way removes the spec if it writes it again.
        let unfinished = shared.records.release(&claim)?;
        cdi::remove(&shared.settings.cdi_dir, &claim).map(|()| unfinished)
    };
    if let Some(record) = tokio::task::spawn_blocking(forget).await??
        && let Err(error) = repair(plugin, &record).await
    {
        tracing::warn!("undoing the claim's work will be retried: {error:#}");
    }
    plugin.withdraw_eviction(uid);
    Ok(())
}
