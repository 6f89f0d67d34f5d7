//! Writes to users' claims. Each is for one version of the claim, and fails on any other.

use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::Patch;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tessera_api::names::{ANNOTATION_FENCE, CLAIM_FINALIZER};
use tessera_scheduler::{ClaimWrite, Mismatch, Outcome, Version, WriteOutcome};

use super::protobuf::{self, Metadata};
use crate::Controller;
use crate::request::{self, api, bounded, params};

const CONFLICT_RETRIES: usize = 3;

async fn patch_status(client: &Client, claim: &Version, status: Value) -> request::Result<ResourceClaim> {
    let patch = Patch::Merge(json!({"metadata": Metadata::of(claim), "status": status}));
    bounded(api(client, &claim.key).patch_status(claim.key.name(), &params(), &patch)).await
}

/// Adds finalizers or annotations, and returns the claim's new version.
async fn add_metadata(client: &Client, claim: &Version, metadata: Metadata) -> request::Result<Version> {
    let patch = Patch::Strategic(json!({"metadata": metadata}));
    match bounded(api::<ResourceClaim>(client, &claim.key).patch_metadata(claim.key.name(), &params(), &patch)).await {
        Ok(patched) => Ok(Version::of(&patched.metadata)),
        Err(error) if error.is_invalid() => {
            tracing::debug!("updating claim {} in protobuf, since a patch was refused: {error}", claim.key);
            Ok(Version::of(&bounded(protobuf::add_metadata(client, &claim.key, metadata)).await?.metadata))
        }
        Err(error) => Err(error),
    }
}

fn allocated_status(write: &ClaimWrite) -> Value {
    let mut allocation = write.allocation.clone();
    allocation.allocation_timestamp = Some(Time(Timestamp::now()));
    let mut status = json!({"allocation": allocation});
    if let Some(pod) = &write.reserve_for {
        status["reservedFor"] = json!([{"resource": "pods", "name": pod.key.name(), "uid": pod.uid}]);
    }
    status
}

/// A failed write of an allocation, with what is known of its effect.
struct Unwritten {
    error: request::Error,
    outcome: WriteOutcome,
}

/// Adds the finalizer, without which Kubernetes never deallocates, and then the allocation.
async fn try_write(
    controller: &Controller,
    write: &ClaimWrite,
    mut claim: Version,
    has_finalizer: bool,
) -> Result<ResourceClaim, Unwritten> {
    let client = &controller.client;
    if !has_finalizer {
        let metadata = Metadata { finalizers: vec![CLAIM_FINALIZER.into()], ..Metadata::of(&claim) };
        let added = add_metadata(client, &claim, metadata).await;
        claim = added.map_err(|error| Unwritten { error, outcome: WriteOutcome::Failed })?;
    }
    if let Err(why) = controller.admission.confirm(write) {
        return Err(Unwritten { error: request::Error::conflict(&why), outcome: WriteOutcome::Failed });
    }
    patch_status(client, &claim, allocated_status(write)).await.map_err(|error| {
        let outcome = if error.is_refusal() { WriteOutcome::Failed } else { WriteOutcome::Unknown(claim.number) };
        Unwritten { error, outcome }
    })
}

/// The claim as it is now, if it is the same one and still has no allocation.
async fn still_unallocated(client: &Client, claim: &Version) -> Option<ResourceClaim> {
    let fresh = bounded(api::<ResourceClaim>(client, &claim.key).get(claim.key.name())).await;
    let fresh = fresh.inspect_err(|error| tracing::debug!("reading the claim after a conflict: {error}")).ok()?;
    let is_allocated = fresh.status.as_ref().is_some_and(|status| status.allocation.is_some());
    (fresh.metadata.uid.as_deref() == Some(&claim.uid) && !is_allocated).then_some(fresh)
}

/// Writes an allocation, and reports [`Outcome::Written`].
pub async fn allocate(controller: &Controller, write: &ClaimWrite) -> request::Result<()> {
    let client = &controller.client;
    let mut written = try_write(controller, write, write.claim.clone(), write.has_finalizer).await;
    // kube-scheduler wakes for the same free GPU and adds its finalizer. Giving up would cost the pod its turn.
    for _ in 0..CONFLICT_RETRIES {
        let has_conflict = written.as_ref().is_err_and(|unwritten| unwritten.error.is_conflict());
        if !has_conflict || controller.admission.confirm(write).is_err() {
            break;
        }
        let Some(fresh) = still_unallocated(client, &write.claim).await else { break };
        let has_finalizer = fresh.finalizers().iter().any(|finalizer| finalizer == CLAIM_FINALIZER);
        written = try_write(controller, write, Version::of(&fresh.metadata), has_finalizer).await;
    }
    let report = |outcome| controller.planner.complete(Outcome::Written(Box::new(write.clone()), outcome));
    match written {
        Ok(stored) => {
            report(WriteOutcome::Stored(Box::new(stored)));
            tracing::info!("allocated");
            Ok(())
        }
        Err(Unwritten { error, outcome }) => {
            report(outcome);
            Err(error)
        }
    }
}

async fn clear(controller: &Controller, claim: &Version, field: &str) -> request::Result<()> {
    let cleared = patch_status(&controller.client, claim, json!({field: null})).await?;
    controller.planner.complete(Outcome::ClaimChanged(Box::new(cleared)));
    Ok(())
}

pub async fn unreserve(controller: &Controller, claim: &Version) -> request::Result<()> {
    clear(controller, claim, "reservedFor").await
}

pub async fn deallocate(controller: &Controller, claim: &Version) -> request::Result<()> {
    clear(controller, claim, "allocation").await
}

pub async fn confirm(controller: &Controller, mismatch: &Mismatch) -> request::Result<()> {
    let key = &mismatch.claim.key;
    let current = bounded(api::<ResourceClaim>(&controller.client, key).get_metadata(key.name())).await?;
    if Version::of(&current.metadata) == mismatch.claim {
        controller.planner.complete(Outcome::Confirmed(mismatch.clone()));
    }
    Ok(())
}

/// After a success or a conflict the watch brings a later version, unless the claim is gone.
pub async fn fence(controller: &Controller, claim: &Version) -> request::Result<()> {
    let client = &controller.client;
    let annotations = [(ANNOTATION_FENCE.into(), claim.number.to_string())].into();
    let Err(error) = add_metadata(client, claim, Metadata { annotations, ..Metadata::of(claim) }).await else {
        return Ok(());
    };
    let current = bounded(api::<ResourceClaim>(client, &claim.key).get_metadata_opt(claim.key.name())).await?;
    let current = current.map(|current| Version::of(&current.metadata));
    if current.is_some_and(|current| current.uid == claim.uid && current.number >= claim.number) {
        return Err(error);
    }
    controller.planner.complete(Outcome::ClaimGone(claim.clone()));
    Ok(())
}
