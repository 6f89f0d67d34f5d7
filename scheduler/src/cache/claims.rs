//! What is kept of ResourceClaims: what they ask for, where they are allocated, and for which pods.

use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::NodeSelector;
use k8s_openapi::api::resource::v1::{AllocationResult, DeviceRequestAllocationResult, ResourceClaim};
use kube::ResourceExt;
use rustc_hash::FxHashMap;
use tessera_allocator::Catalog;
use tessera_api::device_id::DeviceId;
use tessera_api::lending::lent_device;
use tessera_api::names::{ANNOTATION_PLACEMENT, ANNOTATION_POD_CLAIM, CLAIM_FINALIZER, CONTROLLER, DRIVER};

use super::interner::Interner;
use crate::index::Index;
use crate::object::{GpuKey, Key, Version};

/// What a claim asks for. Claims from one template share one.
#[derive(PartialEq, Eq, Hash)]
pub struct Spec {
    /// `spec.devices` in JSON.
    pub devices: String,
    pub placement: Option<String>,
    pub classes: Vec<String>,
}

/// Where an allocated claim can be used.
#[derive(Clone, Debug, PartialEq)]
pub enum Reach {
    Node(Arc<str>),
    Anywhere,
    Selected(Box<NodeSelector>),
}

/// What a claim's `reservedFor` holds.
#[derive(Clone, Debug, PartialEq)]
pub enum ReservedFor {
    Nobody,
    /// The object with this UID.
    One(Arc<str>),
    Several,
}

/// A device of another driver, as `driver/pool/device`.
pub type ForeignDevice = Arc<str>;

pub fn foreign_device(driver: &str, pool: &str, device: &str) -> ForeignDevice {
    [driver, pool, device].join("/").into()
}

/// The pod for which Kubernetes has made a claim from a template.
pub struct MadeFor {
    pub pod_uid: Arc<str>,
    /// The name of the entry in the pod's `spec.resourceClaims`.
    pub entry: String,
}

pub struct Claim {
    pub version: Version,
    pub spec: Arc<Spec>,
    /// `None` while it is not allocated.
    pub reach: Option<Reach>,
    pub reserved_for: ReservedFor,
    pub has_finalizer: bool,
    pub deleting: bool,
    /// Whether a Tessera controller made the allocation.
    pub by_tessera: bool,
    /// Only for a claim from a template that nothing has reserved yet.
    pub made_for: Option<Box<MadeFor>>,
    pub foreign_devices: Box<[ForeignDevice]>,
}

impl Claim {
    /// Whether Tessera allocated it, and no pod but this one can have come to rely on that.
    pub fn is_revocable_for(&self, pod: &Version) -> bool {
        self.by_tessera && self.is_reserved_at_most_for(pod)
    }

    pub fn is_reserved_at_most_for(&self, pod: &Version) -> bool {
        match &self.reserved_for {
            ReservedFor::Nobody => true,
            ReservedFor::One(uid) => *uid == pod.uid,
            ReservedFor::Several => false,
        }
    }
}

/// Whether all of a claim's classes are other drivers'.
pub fn is_foreign(claim: &Claim, catalog: &Catalog) -> bool {
    claim.spec.classes.iter().all(|class| catalog.is_foreign(class))
}

/// Whether some of a claim's classes are other drivers'.
pub fn has_foreign_part(claim: &Claim, catalog: &Catalog) -> bool {
    claim.spec.classes.iter().any(|class| catalog.is_foreign(class))
}

#[derive(Default)]
pub struct Claims {
    /// Boxed, since most slots of a large table are empty.
    by_key: FxHashMap<Key, Box<Claim>>,
    /// Allocations of Tessera's that no pod has reserved, and since when.
    pub unreserved: FxHashMap<Key, Instant>,
    /// By pod UID, the claims that have it in `made_for`.
    pub made_for: Index<Arc<str>, Key>,
    /// The claims that have each device of another driver.
    pub foreign_holders: Index<ForeignDevice, Key>,
    /// The GPU of each holder claim. These claims are not among the others.
    pub holders: FxHashMap<Key, GpuKey>,
    specs: Interner<Spec>,
    nodes: Interner<str>,
}

fn reach(allocation: &AllocationResult, nodes: &mut Interner<str>) -> Reach {
    let Some(selector) = &allocation.node_selector else { return Reach::Anywhere };
    if let [term] = &selector.node_selector_terms[..]
        && let Some(field) = term.match_fields.iter().flatten().find(|field| field.operator == "In")
        && let Some([name]) = field.values.as_deref()
    {
        return Reach::Node(nodes.intern(name.as_str()));
    }
    Reach::Selected(Box::new(selector.clone()))
}

/// The results that take a device away from other claims.
fn exclusive_results(allocation: &AllocationResult) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
    let results = allocation.devices.iter().flat_map(|devices| devices.results.iter().flatten());
    results.filter(|result| result.admin_access != Some(true))
}

/// On what terms a claim has its devices.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Tenure {
    #[default]
    Own,
    /// As a guest. That counts as the whole GPU beside whatever the owners have, and against no budget.
    Lent,
}

/// Devices of Tessera's on one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Held {
    pub node: Arc<str>,
    pub devices: Vec<DeviceId>,
    pub tenure: Tenure,
}

impl Held {
    /// What an allocation takes. NVIDIA's driver, on other nodes, names its devices differently.
    pub fn of(allocation: &AllocationResult) -> Option<Held> {
        let ours = || exclusive_results(allocation).filter(|result| result.driver == DRIVER);
        let is_lent = ours().any(|result| lent_device(&result.device).is_some());
        let tenure = if is_lent { Tenure::Lent } else { Tenure::Own };
        let (pools, devices): (Vec<_>, Vec<_>) =
            ours().filter_map(|result| Some((&result.pool, DeviceId::of_allocation(&result.device)?))).unzip();
        Some(Held { node: pools.first()?.as_str().into(), devices, tenure })
    }
}

impl Claims {
    pub fn get(&self, key: &Key) -> Option<&Claim> {
        self.by_key.get(key).map(Box::as_ref)
    }

    /// Whether the watch has shown that a write based on `version` is over.
    pub fn is_outdated(&self, version: &Version) -> bool {
        self.get(&version.key).is_some_and(|claim| version.precedes(&claim.version))
    }

    /// A claim's requests cannot change, so they are read only once.
    fn spec_of(&mut self, claim: &ResourceClaim, version: &Version) -> Arc<Spec> {
        let placement = claim.annotations().get(ANNOTATION_PLACEMENT);
        if let Some(known) = self.get(&version.key)
            && known.version.uid == version.uid
            && known.spec.placement.as_ref() == placement
        {
            return known.spec.clone();
        }
        let devices = claim.spec.as_ref().and_then(|spec| spec.devices.clone()).unwrap_or_default();
        self.specs.intern(Spec {
            devices: serde_json::json!(devices).to_string(),
            placement: placement.cloned(),
            classes: Catalog::classes_of(&devices),
        })
    }

    pub fn read(&mut self, claim: &ResourceClaim, version: Version) -> Claim {
        let allocation = claim.status.as_ref().and_then(|status| status.allocation.as_ref());
        let reserved_for = match claim.status.as_ref().and_then(|status| status.reserved_for.as_deref()) {
            None | Some([]) => ReservedFor::Nobody,
            Some([consumer]) => ReservedFor::One(consumer.uid.as_str().into()),
            Some(_) => ReservedFor::Several,
        };
        let deleting = claim.metadata.deletion_timestamp.is_some();
        let made_for = match (claim.owner_references().first(), claim.annotations().get(ANNOTATION_POD_CLAIM)) {
            (Some(owner), Some(entry)) if reserved_for == ReservedFor::Nobody && !deleting => {
                Some(Box::new(MadeFor { pod_uid: owner.uid.as_str().into(), entry: entry.clone() }))
            }
            _ => None,
        };
        let wrote_status = claim.managed_fields().iter().any(|entry| {
            entry.manager.as_deref() == Some(CONTROLLER) && entry.subresource.as_deref() == Some("status")
        });
        let foreign = allocation.into_iter().flat_map(exclusive_results).filter(|result| result.driver != DRIVER);
        Claim {
            spec: self.spec_of(claim, &version),
            version,
            reach: allocation.map(|allocation| reach(allocation, &mut self.nodes)),
            reserved_for,
            has_finalizer: claim.finalizers().iter().any(|finalizer| finalizer == CLAIM_FINALIZER),
            deleting,
            by_tessera: allocation.is_some() && wrote_status,
            made_for,
            foreign_devices: foreign
                .map(|result| foreign_device(&result.driver, &result.pool, &result.device))
                .collect(),
        }
    }

    fn index(&mut self, claim: &Claim, present: bool) {
        let key = &claim.version.key;
        if let Some(made_for) = &claim.made_for {
            self.made_for.set(made_for.pod_uid.clone(), key, present);
        }
        for device in &claim.foreign_devices {
            self.foreign_holders.set(device.clone(), key, present);
        }
    }

    /// Stores or removes a claim, and returns what was there.
    pub fn set(&mut self, key: &Key, claim: Option<Claim>, now: Instant) -> Option<Claim> {
        let old = self.by_key.remove(key).map(|claim| *claim);
        if let Some(old) = &old {
            self.index(old, false);
        }
        if claim.as_ref().is_some_and(|claim| claim.by_tessera && claim.reserved_for == ReservedFor::Nobody) {
            self.unreserved.entry(key.clone()).or_insert(now);
        } else {
            self.unreserved.remove(key);
        }
        if let Some(claim) = claim {
            self.index(&claim, true);
            self.by_key.insert(claim.version.key.clone(), Box::new(claim));
        }
        old
    }
}
