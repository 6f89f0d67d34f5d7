//! Prepare and unprepare.
//!
//! `wanted` turns a claim into a record. `plan` turns that and the node's state into steps, `apply` carries them out, and
//! `edits` writes the spec. `job` does these in order under the GPUs' locks, which this file takes.

mod apply;
mod edits;
mod job;
mod plan;
mod wanted;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use tessera_api::device_id::Part;

pub use self::edits::SIZE_VARIABLE;
use self::job::Job;
pub use self::wanted::pods_of;
#[cfg(test)]
pub use self::wanted::tests::planned;
use crate::checks::forget_nvidias_claim;
use crate::devices::Refusal;
use crate::driver::Sysfs;
use crate::locks::Held;
use crate::plugin::Plugin;
use crate::record::{ClaimUid, Record, Store, Vm};
use crate::vm::passthrough;
use crate::{cdi, lending, processes};

/// The kubelet waits 45 s for a call.
const PREPARE_LIMIT: Duration = Duration::from_secs(35);
const RELEASE_LIMIT: Duration = Duration::from_secs(10);
const READ_LIMIT: Duration = Duration::from_secs(8);
/// How long a claim whose pods are gone keeps its devices for a container that does not stop.
pub const WAIT_FOR_CONTAINERS: Duration = Duration::from_secs(300);
const NOT_UNDONE: &str = "an earlier claim's work on this GPU could not be undone yet";

/// Whose the MIG instances are that stand where a claim without a record wants its slices.
#[derive(Clone, Copy, PartialEq)]
pub enum Found {
    Foreign,
    /// The claim was prepared before, and its record was lost.
    Ours,
}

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

/// Makes the claim's devices ready and returns its record.
pub async fn prepare(plugin: &Arc<Plugin>, namespace: &str, name: &str, uid: &ClaimUid) -> anyhow::Result<Record> {
    let with_records = async |work: fn(&Store, &ClaimUid) -> anyhow::Result<()>| {
        let (plugin, uid) = (plugin.clone(), uid.clone());
        let done = async { tokio::task::spawn_blocking(move || work(&plugin.records, &uid)).await? };
        done.await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
    };
    let (claim, ()) = tokio::join!(read_claim(plugin, namespace, name, uid), with_records(Store::make_blank));
    let found = if plugin.records.was_damaged(uid) { Found::Ours } else { Found::Foreign };
    let result = async { prepare_claim(plugin, &claim?, found).await }.await;
    if result.is_err() {
        with_records(Store::discard_blank).await;
    }
    result
}

/// As [`prepare`], for a claim that has been read.
pub async fn prepare_claim(plugin: &Arc<Plugin>, claim: &ResourceClaim, found: Found) -> anyhow::Result<Record> {
    plugin.driver()?;
    let mut wanted = wanted::record(claim, &plugin.settings, &plugin.options, &plugin.inventory.lock())?;
    let is_new = plugin.records.get(&wanted.uid).is_none();
    if is_new {
        wanted.lending = lending::for_new_record(plugin, &wanted, found).await;
    }
    let _arrival =
        if is_new && found == Found::Foreign { Some(lending::make_way(plugin, &wanted).await?) } else { None };
    // A change between containers and a virtual machine takes other locks than the claim's own.
    for other in plugin.records.all().iter().filter(|it| it.releasing && (it.is_for_vm() || wanted.is_for_vm())) {
        if other.gpus().iter().any(|gpu| wanted.gpus().contains(gpu)) {
            repair(plugin, other).await.context(NOT_UNDONE)?;
        }
    }
    let (shared, record) = (plugin.clone(), wanted.clone());
    let work = move |held: &mut Held| Job::new(&shared, held).prepare(record, found);
    let result = plugin.locks.run(&gpus_to_lock(plugin, &wanted), PREPARE_LIMIT, work).await;
    match result.as_ref().map_err(|error| error.downcast_ref::<Refusal>()) {
        Ok(_) => plugin.withdraw_eviction(&wanted.uid),
        Err(Some(refusal)) => plugin.request_eviction(&wanted, &refusal.message, refusal.blocked_by.as_ref()),
        Err(None) => {}
    }
    result
}

/// Makes the hardware and the spec match the claim's record again, or finishes its release.
pub async fn repair(plugin: &Arc<Plugin>, record: &Record) -> anyhow::Result<()> {
    let (shared, uid) = (plugin.clone(), record.uid.clone());
    let work = move |held: &mut Held| {
        let Some(record) = shared.records.get(&uid).map(Arc::unwrap_or_clone) else { return Ok(()) };
        if record.releasing {
            Job::new(&shared, held).release(&record)
        } else if record.ending().is_some() {
            Ok(())
        } else if record.has_unknown_device() {
            // To prepare it as the whole GPU that it counts as would give its containers more than they were allocated.
            Ok(())
        } else {
            Job::new(&shared, held).repair(record).map(drop)
        }
    };
    plugin.locks.run(&gpus_to_lock(plugin, record), RELEASE_LIMIT, work).await
}

/// As [`unprepare`], unless a container still has the claim.
///
/// Once a minute the kubelet unprepares the claims of pods that were deleted by force, even while their containers start
/// or stop. After an error it calls again, at the latest when they have stopped.
pub async fn unprepare_if_unused(plugin: &Arc<Plugin>, uid: &ClaimUid) -> anyhow::Result<()> {
    if let Some(record) = plugin.records.get(uid).filter(|record| !record.releasing) {
        let (cdi_dir, claim) = (plugin.settings.cdi_dir.clone(), uid.clone());
        // With the spec gone, no container can start after the look at the processes.
        let find_user = move || cdi::remove(&cdi_dir, &claim).map(|()| processes::user_of(&claim));
        if let Some(user) = tokio::task::spawn_blocking(find_user).await?? {
            let since = *plugin.inventory.lock().postponed_releases.entry(uid.clone()).or_insert_with(Instant::now);
            if since.elapsed() < WAIT_FOR_CONTAINERS {
                repair(plugin, &record).await.context("writing the spec of a claim that is still in use")?;
                bail!("{user} still runs in a container that has the claim; this will be retried");
            }
            tracing::warn!("releasing the claim, though {user} still has it");
        }
    }
    unprepare(plugin, uid).await
}

/// Lets go of the claim. This needs neither the claim object nor a GPU that answers: what cannot be undone now stays
/// in the record and is retried, so that the pod never hangs in Terminating.
pub async fn unprepare(plugin: &Arc<Plugin>, uid: &ClaimUid) -> anyhow::Result<()> {
    let (shared, claim) = (plugin.clone(), uid.clone());
    let forget = move || {
        // The record goes first, so that a repair that is under way removes the spec if it writes it again.
        let unfinished = shared.records.release(&claim)?;
        forget_nvidias_claim(&shared.settings.cdi_dir, &claim)?;
        cdi::remove(&shared.settings.cdi_dir, &claim).map(|()| unfinished)
    };
    if let Some(record) = tokio::task::spawn_blocking(forget).await??
        && let Err(error) = repair(plugin, &record).await
    {
        tracing::warn!("undoing the claim's work will be retried: {error:#}");
    }
    plugin.inventory.lock().postponed_releases.remove(uid);
    plugin.withdraw_eviction(uid);
    plugin.loans.wake();
    Ok(())
}
