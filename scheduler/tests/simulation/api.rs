//! The API server: its stores, and its rules for writing claims.

use std::cell::Cell;
use std::rc::Rc;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::{AllocationResult, ResourceClaim, ResourceClaimConsumerReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, Time};
use kube::ResourceExt;
use tessera_api::gpubudget::GpuBudget;
use tessera_api::gpunode::GpuNode;
use tessera_api::names::{CLAIM_FINALIZER, CONTROLLER};
use tessera_scheduler::{Key, Version, Writer};

use crate::objects::{allocation_of, consumers, devices_of, is_holder};
use crate::store::Store;
use crate::world::{World, trace};

#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    Conflict,
    NotFound,
    Refused(String),
    /// The request may or may not have had its effect.
    NoAnswer,
}

#[derive(Default)]
pub struct Api {
    pub pods: Store<Pod>,
    pub claims: Store<ResourceClaim>,
    pub nodes: Store<Node>,
    pub gpu_nodes: Store<GpuNode>,
    pub budgets: Store<PodDisruptionBudget>,
    pub gpu_budgets: Store<GpuBudget>,
    pub leases: Store<Lease>,
    version: Cell<u64>,
}

impl Api {
    pub fn next_version(&self) -> u64 {
        self.version.set(self.version.get() + 1);
        self.version.get()
    }
}

/// A copy of the pod, unless it has gone or another has its name.
pub fn same_pod(world: &World, pod: &Version) -> Result<Pod, Error> {
    let stored = world.api.pods.get(&pod.key).ok_or(Error::NotFound)?;
    if stored.metadata.uid.as_deref() == Some(&pod.uid) { Ok(Pod::clone(&stored)) } else { Err(Error::Conflict) }
}

/// A copy of the claim to change, if it is still at this version.
pub fn claim_at(world: &World, version: &Version) -> Result<ResourceClaim, Error> {
    let claim = world.api.claims.get(&version.key).ok_or(Error::NotFound)?;
    if Version::of(&claim.metadata) == *version { Ok(ResourceClaim::clone(&claim)) } else { Err(Error::Conflict) }
}

pub fn add_finalizer(world: &World, version: &Version) -> Result<Version, Error> {
    let mut claim = claim_at(world, version)?;
    if !claim.finalizers().is_empty() {
        return Ok(version.clone());
    }
    if claim.metadata.deletion_timestamp.is_some() {
        return Err(Error::Refused("no new finalizers can be added if the object is being deleted".into()));
    }
    claim.finalizers_mut().push(CLAIM_FINALIZER.into());
    Ok(Version::of(&world.api.claims.put(world, claim).metadata))
}

/// Enters a pod in a claim's `reservedFor`.
pub fn reserve(claim: &mut ResourceClaim, pod: &Version) -> Result<(), Error> {
    if claim.metadata.deletion_timestamp.is_some() {
        return Err(Error::Refused("new entries may not be added while the claim is being deleted".into()));
    }
    claim.status.get_or_insert_default().reserved_for.get_or_insert_default().push(ResourceClaimConsumerReference {
        api_group: None,
        resource: "pods".into(),
        name: pod.key.name().into(),
        uid: pod.uid.to_string(),
    });
    Ok(())
}

/// Admission comes first, and the write some time later. It fails if the claim has changed between the two.
pub async fn allocate(
    world: &World,
    version: &Version,
    allocation: AllocationResult,
    reserve_for: Option<&Version>,
    writer: Writer,
) -> Result<Rc<ResourceClaim>, Error> {
    let mut claim = claim_at(world, version)?;
    if allocation_of(&claim).is_some() {
        return Err(Error::Refused("the allocation is immutable".into()));
    }
    claim.status.get_or_insert_default().allocation = Some(allocation);
    if let Some(pod) = reserve_for {
        reserve(&mut claim, pod)?;
    }
    let manager = if writer == Writer::Tessera { CONTROLLER } else { "kube-scheduler" };
    let entry =
        ManagedFieldsEntry { manager: Some(manager.into()), subresource: Some("status".into()), ..Default::default() };
    claim.metadata.managed_fields = Some(vec![entry]);
    if is_holder(&claim) {
        trace!(world, "holder {} is allocated", version.key);
        return Ok(world.api.claims.put(world, claim));
    }

    world.checker.budgets.note_claim(world, &claim);
    let term = world.replicas.review(world, &claim, version.number, writer).map_err(|why| {
        trace!(world, "the webhook refuses {manager}'s allocation of {}: {why}", version.key);
        Error::Refused(why)
    })?;
    world.pause(if world.strikes(2) { 100..=8_000 } else { 1..=5 }).await;
    claim_at(world, version)?;
    trace!(world, "{manager} allocates {:?} to {}, checked in term {term:?}", devices_of(&claim), version.key);
    world.checker.check_allocation(world, &claim, writer, term);
    Ok(world.api.claims.put(world, claim))
}

pub fn unreserve(world: &World, version: &Version) -> Result<Rc<ResourceClaim>, Error> {
    let mut claim = claim_at(world, version)?;
    trace!(world, "{} is unreserved", version.key);
    claim.status.get_or_insert_default().reserved_for = None;
    Ok(world.api.claims.put(world, claim))
}

pub fn deallocate(world: &World, version: &Version) -> Result<Rc<ResourceClaim>, Error> {
    let mut claim = claim_at(world, version)?;
    if !consumers(&claim).is_empty() {
        return Err(Error::Refused("reservedFor may not be set when the claim is not allocated".into()));
    }
    trace!(world, "{} is deallocated", version.key);
    claim.status = None;
    claim.metadata.managed_fields = None;
    Ok(world.api.claims.put(world, claim))
}

/// A claim with a finalizer is only marked.
pub fn delete_claim(world: &World, key: &Key) {
    let Some(claim) = world.api.claims.get(key) else { return };
    if claim.finalizers().is_empty() {
        world.api.claims.remove(world, key);
    } else if claim.metadata.deletion_timestamp.is_none() {
        world.api.claims.edit(world, key, |claim| claim.metadata.deletion_timestamp = Some(Time(Default::default())));
    }
}
