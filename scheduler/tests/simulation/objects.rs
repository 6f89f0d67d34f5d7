//! Reads the fields of pods and claims that several parts need.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::api::resource::v1::{AllocationResult, ResourceClaim, ResourceClaimConsumerReference};
use kube::ResourceExt;
use tessera_api::device_id::DeviceId;
use tessera_api::names::LABEL_HOLDER;
use tessera_scheduler::Key;

/// The namespace of the workloads that no budget covers.
pub const OUTSIDE: &str = "outside";
/// Tessera's own.
pub const SYSTEM: &str = "tessera-system";

const LENT: &str = "-lent";

pub fn spec(pod: &Pod) -> &PodSpec {
    pod.spec.as_ref().expect("a pod has a spec")
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    spec(pod).node_name.as_deref()
}

pub fn is_running(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running"))
}

/// Since the run began, in whole seconds.
pub fn bound_at(pod: &Pod) -> Option<Duration> {
    let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let time = conditions.filter_map(|condition| condition.last_transition_time.as_ref()).next_back()?;
    Some(Duration::from_secs(time.0.as_second() as u64))
}

/// A member's name is that of its gang, a dot and a number.
pub fn gang_of(pod: &str) -> &str {
    pod.split_once('.').map_or(pod, |(gang, _)| gang)
}

/// The pod's claims, once all of them have names.
pub fn claims_of(pod: &Pod) -> Option<Vec<Key>> {
    let statuses = || pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
    let keys = spec(pod).resource_claims.iter().flatten().map(|entry| {
        let generated = || statuses().find(|status| status.name == entry.name)?.resource_claim_name.as_ref();
        Some(Key::new(pod.metadata.namespace.as_deref()?, entry.resource_claim_name.as_ref().or_else(generated)?))
    });
    keys.collect()
}

pub fn is_holder(claim: &ResourceClaim) -> bool {
    claim.labels().contains_key(LABEL_HOLDER)
}

pub fn allocation_of(claim: &ResourceClaim) -> Option<&AllocationResult> {
    claim.status.as_ref()?.allocation.as_ref()
}

pub fn consumers(claim: &ResourceClaim) -> &[ResourceClaimConsumerReference] {
    claim.status.as_ref().and_then(|status| status.reserved_for.as_deref()).unwrap_or_default()
}

pub fn is_reserved_for(claim: &ResourceClaim, pod: &Pod) -> bool {
    consumers(claim).iter().any(|consumer| Some(&consumer.uid) == pod.metadata.uid.as_ref())
}

/// The node and the name of each device that the claim has.
pub fn devices_of(claim: &ResourceClaim) -> Vec<(&str, &str)> {
    let devices = allocation_of(claim).and_then(|allocation| allocation.devices.as_ref());
    let results = devices.iter().flat_map(|devices| devices.results.iter().flatten());
    results.map(|result| (result.pool.as_str(), result.device.as_str())).collect()
}

pub fn allocated_on(claim: &ResourceClaim) -> Option<&str> {
    Some(&allocation_of(claim)?.devices.as_ref()?.results.as_ref()?.first()?.pool)
}

pub fn device_ids(claim: &ResourceClaim) -> Vec<DeviceId> {
    devices_of(claim)
        .iter()
        .map(|(_, name)| name.trim_end_matches(LENT).parse().expect("a device's name can be read"))
        .collect()
}

pub fn is_lent(claim: &ResourceClaim) -> bool {
    devices_of(claim).iter().any(|(_, name)| name.ends_with(LENT))
}
