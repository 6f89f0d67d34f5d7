//! Which claim has which of Tessera's devices, as the claims' allocations say.

use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use kube::ResourceExt;
use kube::api::{Api, ListParams};
use tessera_api::device_id::{DeviceId, Part};
use tessera_api::lending::{lent_device, lent_name};
use tessera_api::names::{DRIVER, LABEL_HOLDER};

use crate::cluster::list;

/// One device of one claim.
#[derive(Clone, Debug)]
pub struct Holding {
    pub node: String,
    pub device: DeviceId,
    pub namespace: String,
    pub claim: String,
    pub pods: Vec<String>,
    /// Whether the claim is a holder of Tessera's own.
    pub is_holder: bool,
    /// Whether the claim has admin access, which takes nothing from others.
    pub admin: bool,
    /// Whether the claim is a guest's.
    pub is_lent: bool,
}

impl Holding {
    /// As the allocation has it.
    pub fn device_name(&self) -> String {
        if self.is_lent { lent_name(&self.device) } else { self.device.to_string() }
    }

    /// A guest keeps all others off its GPU, whatever it has asked for.
    pub fn part_taken(&self) -> Part {
        if self.is_lent { Part::Whole } else { self.device.part }
    }
}

/// Tessera's devices in a claim.
pub fn of_claim(claim: &ResourceClaim) -> Vec<Holding> {
    let status = claim.status.clone().unwrap_or_default();
    let consumers = status.reserved_for.into_iter().flatten();
    let pods = Vec::from_iter(consumers.filter(|consumer| consumer.resource == "pods").map(|pod| pod.name));
    let results = status.allocation.and_then(|allocation| allocation.devices?.results).unwrap_or_default();
    let holding = |result: DeviceRequestAllocationResult| {
        let lent = lent_device(&result.device);
        Some(Holding {
            is_lent: lent.is_some(),
            device: lent.or_else(|| result.device.parse().ok())?,
            node: result.pool,
            namespace: claim.namespace()?,
            claim: claim.name_any(),
            pods: pods.clone(),
            is_holder: claim.labels().contains_key(LABEL_HOLDER) && pods.is_empty(),
            admin: result.admin_access == Some(true),
        })
    };
    results.into_iter().filter(|result| result.driver == DRIVER).filter_map(holding).collect()
}

pub async fn read(claims: &Api<ResourceClaim>) -> anyhow::Result<Vec<Holding>> {
    Ok(list(claims, ListParams::default(), |claim| Some(of_claim(&claim))).await?.concat())
}
