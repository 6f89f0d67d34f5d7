//! Prepare and unprepare: `plan` decides, `apply` acts for containers and `machine` for virtual machines, and this
//! file takes the locks between them.

mod apply;
mod machine;
mod plan;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
pub use plan::pods_of;
use tessera_api::gpunode::Gpu;

use crate::cdi::{self, Edits};
use crate::checks::forget_nvidias_claim;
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

/// The claim's record, with the pods of `wanted`, if it has been prepared before.
fn stored(plugin: &Plugin, wanted: &Record) -> anyhow::Result<Option<Record>> {
    let Some(stored) = plugin.records.get(&wanted.uid) else { return Ok(None) };
    let same = stored.devices.iter().map(|it| &it.id).eq(wanted.devices.iter().map(|it| &it.id));
    ensure!(same && !stored.releasing, "the claim's earlier devices are not released yet; this will be retried");
    Ok(Some(Record { pods: wanted.pods.clone(), ..Record::clone(&stored) }))
}

/// Refuses a claim that overlaps a prepared one, and new work on a sick GPU or a node that failed a check.
fn admit(plugin: &Plugin, record: &Record, gpu: &Gpu, found: Found) -> anyhow::Result<()> {
    plan::check_overlap(record, gpu, &plugin.records.all())?;
    if found == Found::Foreign && record.held_on(&gpu.name).next().is_some() {
        if let Some(mark) = plugin.marks.get(&gpu.name) {
            bail!(Refusal::new(format!("{} is unhealthy: {}", gpu.name, mark.reason)));
        }
        if let Some(check) = plugin.blocker() {
            bail!(Refusal::new(check.message));
        }
    }
    Ok(())
}

/// Writes the claim's spec, and takes it away again if the claim was released meanwhile.
fn write_spec(plugin: &Plugin, uid: &ClaimUid, common: &Edits, devices: &[Edits]) -> anyhow::Result<()> {
    cdi::write(&plugin.settings.cdi_dir, uid, &cdi::spec(uid, common, devices))?;
    if plugin.records.is_live(uid) { Ok(()) } else { cdi::remove(&plugin.settings.cdi_dir, uid) }
}

/// Ends a claim whose first prepare failed.
fn undo(plugin: &Plugin, uid: &ClaimUid, release: impl FnOnce(&Record) -> anyhow::Result<()>) -> anyhow::Result<()> {
    if let Some(Err(error)) = plugin.records.release(uid)?.as_ref().map(release) {
        tracing::warn!("undoing a failed prepare will be retried: {error:#}");
    }
    Ok(())
}

/// Runs `work` with what it takes to act on a container's devices.
fn for_containers<T>(
    plugin: &Plugin,
    held: &mut Held,
    work: impl FnOnce(apply::Job) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let driver = plugin.driver()?;
    work(apply::Job::new(plugin, &driver, &driver.nvml()?, held))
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
    plugin.driver()?;
    let wanted = plan::record(claim, &plugin.settings, &plugin.inventory.lock())?;
    // A change between containers and a virtual machine takes other locks than the claim's own.
    for other in plugin.records.all().iter().filter(|it| it.releasing && (it.is_for_vm() || wanted.is_for_vm())) {
        if other.gpus().iter().any(|gpu| wanted.gpus().contains(gpu)) {
            repair(plugin, other).await.context("an earlier claim's work on this GPU could not be undone yet")?;
        }
    }
    let (shared, record) = (plugin.clone(), wanted.clone());
    let work = move |held: &mut Held| match record.is_for_vm() {
        true => machine::Job::new(&shared, held)?.prepare(record, found),
        false => for_containers(&shared, held, |mut job| job.prepare(record, found)),
    };
    let result = plugin.locks.run(&machine::gpus_to_lock(plugin, &wanted), PREPARE_LIMIT, work).await;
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
        match (record.is_for_vm(), record.releasing) {
            // To prepare it as the whole GPU that it counts as would give its containers more than they were allocated.
            (_, false) if record.has_unknown_device() => Ok(()),
            (true, true) => machine::Job::new(&shared, held)?.release(&record),
            (true, false) => machine::Job::new(&shared, held)?.converge(record).map(drop),
            (false, true) => for_containers(&shared, held, |mut job| job.release(&record)),
            (false, false) => for_containers(&shared, held, |mut job| job.converge(record, false).map(drop)),
        }
    };
    plugin.locks.run(&machine::gpus_to_lock(plugin, record), RELEASE_LIMIT, work).await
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
    plugin.withdraw_eviction(uid);
    Ok(())
}
