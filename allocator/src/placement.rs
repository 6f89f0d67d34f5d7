//! A decision, and the allocation that records it in a claim.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm};
use k8s_openapi::api::resource::v1::{
    AllocationResult, DeviceAllocationConfiguration, DeviceAllocationResult, DeviceRequestAllocationResult,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tessera_api::device_id::{DeviceId, Part};
use tessera_api::devices::is_published;
use tessera_api::names::DRIVER;

use crate::claim::Alternative;
use crate::hardware::Hardware;
use crate::{CompiledClaim, Node};

/// One chosen device. The numbers are positions: among the pod's claims, in the claim, and among the node's GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pick {
    pub claim: usize,
    pub request: usize,
    pub alternative: usize,
    pub gpu: usize,
    pub part: Part,
    pub admin: bool,
}

/// A node, and devices on it for all of a pod's claims.
#[derive(Clone)]
pub struct Placement {
    pub node: String,
    pub picks: Vec<Pick>,
    hardware: Arc<Hardware>,
}

/// The config that an allocation carries for the `chosen` alternatives: that of each class once, then the claim's.
fn allocation_config(claim: &CompiledClaim, chosen: &[&Alternative]) -> Vec<DeviceAllocationConfiguration> {
    let mut config = Vec::new();
    for (position, first) in chosen.iter().enumerate() {
        if chosen[..position].iter().any(|earlier| earlier.class_name == first.class_name) {
            continue;
        }
        let of_class = chosen.iter().filter(|alternative| alternative.class_name == first.class_name);
        let requests: Vec<String> = of_class.map(|alternative| alternative.name.clone()).collect();
        for entry in first.class.config.iter().flatten() {
            config.push(DeviceAllocationConfiguration {
                source: "FromClass".into(),
                requests: Some(requests.clone()),
                opaque: entry.opaque.clone(),
            });
        }
    }
    for entry in &claim.config {
        let requests = entry.requests.as_deref().unwrap_or_default();
        if chosen.iter().any(|alternative| alternative.is_among(requests)) {
            config.push(DeviceAllocationConfiguration {
                source: "FromClaim".into(),
                requests: entry.requests.clone(),
                opaque: entry.opaque.clone(),
            });
        }
    }
    config
}

impl Placement {
    pub(crate) fn new(node: &Node, picks: Vec<Pick>) -> Placement {
        Placement { node: node.name.clone(), picks, hardware: node.hardware.clone() }
    }

    /// The GPUs and parts that it takes. Admin access takes nothing.
    pub fn held(&self) -> Vec<(usize, Part)> {
        self.picks.iter().filter(|pick| !pick.admin).map(|pick| (pick.gpu, pick.part)).collect()
    }

    pub fn device_id(&self, pick: &Pick) -> DeviceId {
        self.hardware.gpus()[pick.gpu].device_id(pick.part)
    }

    /// Whether kube-scheduler could have made this placement too.
    pub fn is_published(&self) -> bool {
        self.picks.iter().all(|pick| is_published(pick.part, self.hardware.status.partitionable))
    }

    /// What one claim gets, in words.
    pub fn describe(&self, claim: usize) -> String {
        let picks: Vec<&Pick> = self.picks.iter().filter(|pick| pick.claim == claim).collect();
        let what = |pick: &Pick| self.hardware.gpus()[pick.gpu].describe(pick.part);
        let group = |alike: &[&Pick]| {
            let names: Vec<String> = alike.iter().map(|pick| self.device_id(pick).to_string()).collect();
            let times = if alike.len() > 1 { format!("{} times ", alike.len()) } else { String::new() };
            format!("{times}{} ({})", what(alike[0]), names.join(", "))
        };
        picks.chunk_by(|left, right| what(left) == what(right)).map(group).collect::<Vec<_>>().join(" and ")
    }

    /// The allocation of the claim at this position, which is `compiled`.
    pub fn allocation(&self, claim: usize, compiled: &CompiledClaim, now: Time) -> AllocationResult {
        let picks = || self.picks.iter().filter(|pick| pick.claim == claim);
        let alternative = |pick: &Pick| &compiled.requests[pick.request][pick.alternative];
        let result = |pick: &Pick| DeviceRequestAllocationResult {
            request: alternative(pick).name.clone(),
            driver: DRIVER.into(),
            pool: self.node.clone(),
            device: self.device_id(pick).to_string(),
            admin_access: if pick.admin { Some(true) } else { None },
            tolerations: alternative(pick).tolerations.clone(),
            ..Default::default()
        };
        let mut chosen: Vec<&Alternative> = picks().map(alternative).collect();
        chosen.dedup_by(|left, right| left.name == right.name);
        let config = allocation_config(compiled, &chosen);
        let by_name = NodeSelectorRequirement {
            key: "metadata.name".into(),
            operator: "In".into(),
            values: Some(vec![self.node.clone()]),
        };
        let term = NodeSelectorTerm { match_fields: Some(vec![by_name]), match_expressions: None };
        AllocationResult {
            // Without it, kube-scheduler tries to add one where binding conditions are on, and the pod never binds.
            allocation_timestamp: Some(now),
            devices: Some(DeviceAllocationResult {
                results: Some(picks().map(result).collect()),
                config: if config.is_empty() { None } else { Some(config) },
            }),
            node_selector: Some(NodeSelector { node_selector_terms: vec![term] }),
        }
    }
}
