//! Prepare and unprepare.
//!
//! `wanted` turns a claim into a record. `plan` turns that and the node's state into steps, `apply` carries them out, and
//! `edits` writes the spec. `job` does these in order under the GPUs' locks, which this file takes. `deferred`
//! puts an unprepare off while a container has the claim.

mod apply;
mod deferred;
mod edits;
mod job;
mod plan;
mod wanted;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use tessera_api::device_id::Part;

pub use self::deferred::{release_if_unused, unprepare_once_unused};
pub use self::edits::SIZE_VARIABLE;
use self::job::Job;
pub use self::wanted::pods_of;
#[cfg(test)]
pub use self::wanted::tests::planned;
use crate::devices::Refusal;
use crate::host::cdi;
use crate::host::driver::Sysfs;
use crate::host::vm::passthrough;
use crate::lending;
use crate::plugin::Plugin;
use crate::record::{ClaimHistory, ClaimUid, Record, Store, Vm};
use crate::state::locks::HeldLocks;

/// The kubelet waits 45 s for a call.
const PREPARE_LIMIT: Duration = Duration::from_secs(35);
const RELEASE_LIMIT: Duration = Duration::from_secs(10);
const READ_LIMIT: Duration = Duration::from_secs(8);
const NOT_UNDONE: &str = "an earlier claim's work on this GPU could not be undone yet";

/// A GPU changes its kernel driver with NVML shut down, which concerns every GPU of the node.
fn gpus_to_lock(plugin: &Plugin, record: &Record) -> Vec<String> {
    let is_bound =
        |vm: &Vm| plugin.driver().is_ok_and(|driver| passthrough::is_bound(&Sysfs::of(&driver.root), &vm.address));
    let mut passed_through =
        record.devices.iter().filter(|device| device.id.part == Part::Vfio).filter_map(|device| device.vm.as_ref());
    let mut gpus = record.gpus();
    if passed_through.any(|vm| record.releasing || !is_bound(vm)) {
        gpus.extend(plugin.inventory.lock().gpus.keys().cloned());
        gpus.sort();
        gpus.dedup();
    }
    gpus
}

async fn read_claim(plugin: &Plugin, namespace: &str, name: &str, uid: &ClaimUid) -> anyhow::Result<ResourceClaim> {
    let claims: kube::Api<ResourceClaim> = kube::Api::namespaced(plugin.client.clone(), namespace);
    let claim = tokio::time::timeout(READ_LIMIT, claims.get(name)).await.context("reading the claim")?;
    let claim = claim.context("reading the claim")?;
    ensure!(claim.metadata.uid == Some(uid.to_string()), "the claim was deleted and made again; recreate the pod");
    Ok(claim)
}

/// Does a step on the records that may wait for the disk. The prepare can do without it, so a failure is only logged.
async fn try_on_records(plugin: &Arc<Plugin>, uid: &ClaimUid, work: fn(&Store, &ClaimUid) -> anyhow::Result<()>) {
    let plugin = plugin.clone();
    let uid = uid.clone();
    let done = async { tokio::task::spawn_blocking(move || work(&plugin.records, &uid)).await? };
    if let Err(error) = done.await {
        tracing::warn!("{error:#}");
    }
}

/// Makes the claim's devices ready and returns its record.
pub async fn prepare(plugin: &Arc<Plugin>, namespace: &str, name: &str, uid: &ClaimUid) -> anyhow::Result<Record> {
    let (claim, ()) =
        tokio::join!(read_claim(plugin, namespace, name, uid), try_on_records(plugin, uid, Store::make_blank));
    let history = if plugin.records.was_damaged(uid) { ClaimHistory::RecordLost } else { ClaimHistory::New };
    let result = match claim {
        Ok(claim) => prepare_claim(plugin, &claim, history).await,
        Err(error) => Err(error),
    };
    if result.is_err() {
        try_on_records(plugin, uid, Store::discard_blank).await;
    }
    result
}

/// As [`prepare`], for a claim that has been read.
pub async fn prepare_claim(
    plugin: &Arc<Plugin>,
    claim: &ResourceClaim,
    history: ClaimHistory,
) -> anyhow::Result<Record> {
    plugin.driver()?;
    let mut wanted = wanted::record(claim, &plugin.settings, &plugin.options, &plugin.inventory.lock())?;
    let is_new = plugin.records.get(&wanted.uid).is_none();
    if is_new {
        wanted.lending = lending::for_new_record(plugin, &wanted, history).await;
    }
    let _arrival =
        if is_new && history == ClaimHistory::New { Some(lending::make_way(plugin, &wanted).await?) } else { None };
    // A change between containers and a virtual machine takes other locks than the claim's own.
    for other in
        plugin.records.all().iter().filter(|other| other.releasing && (other.is_for_vm() || wanted.is_for_vm()))
    {
        if other.gpus().iter().any(|gpu| wanted.gpus().contains(gpu)) {
            repair(plugin, other).await.context(NOT_UNDONE)?;
        }
    }
    let shared = plugin.clone();
    let record = wanted.clone();
    let work = move |held: &mut HeldLocks| Job::new(&shared, held).prepare(record, history);
    let result = plugin.locks.run(&gpus_to_lock(plugin, &wanted), PREPARE_LIMIT, work).await;
    match result.as_ref().map_err(|error| error.downcast_ref::<Refusal>()) {
        Ok(_) => plugin.evictions.withdraw(&wanted.uid),
        Err(Some(refusal)) => plugin.evictions.request(&wanted, &refusal.message, refusal.blocked_by.as_ref()),
        Err(None) => {}
    }
    result
}

/// Makes the hardware and the spec match the claim's record again, or finishes its release.
pub async fn repair(plugin: &Arc<Plugin>, record: &Record) -> anyhow::Result<()> {
    let shared = plugin.clone();
    let uid = record.uid.clone();
    let work = move |held: &mut HeldLocks| {
        let Some(record) = shared.records.get(&uid).map(Arc::unwrap_or_clone) else { return Ok(()) };
        if record.releasing {
            Job::new(&shared, held).release(&record)
        } else if record.ending().is_some() {
            Ok(())
        } else if record.has_unknown_device() {
            // To prepare it as the whole GPU that it counts as would give its containers more than they were allocated.
            Ok(())
        } else {
            Job::new(&shared, held).repair(record)?;
            Ok(())
        }
    };
    plugin.locks.run(&gpus_to_lock(plugin, record), RELEASE_LIMIT, work).await
}

/// Lets go of the claim. This needs neither the claim object nor a GPU that answers: what cannot be undone now stays
/// in the record and is retried, so that the pod never hangs in Terminating.
pub async fn unprepare(plugin: &Arc<Plugin>, uid: &ClaimUid) -> anyhow::Result<()> {
    let shared = plugin.clone();
    let claim = uid.clone();
    let forget = move || {
        // The record goes first, so that a repair that is under way removes the spec if it writes it again.
        let unfinished = shared.records.release(&claim)?;
        shared.deferred_releases.remove(&claim);
        cdi::remove_nvidias_spec(&shared.settings.cdi_dir, &claim)?;
        cdi::remove(&shared.settings.cdi_dir, &claim).map(|()| unfinished)
    };
    if let Some(record) = tokio::task::spawn_blocking(forget).await??
        && let Err(error) = repair(plugin, &record).await
    {
        tracing::warn!("undoing the claim's work will be retried: {error:#}");
    }
    plugin.evictions.withdraw(uid);
    plugin.loans.wake();
    Ok(())
}
