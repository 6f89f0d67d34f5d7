//! ResourceClaims.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::resource::v1::{AllocationResult, ResourceClaim};
use kube::ResourceExt;
use tessera_allocator::Catalog;
use tessera_api::device_id::DeviceId;
use tessera_api::names::{ANNOTATION_PLACEMENT, CLAIM_FINALIZER, CONTROLLER, DRIVER, LABEL_HOLDER};

use super::ledger::Basis;
use super::{GpuKey, Key, Observed, Version, World};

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
pub enum Place {
    Node(String),
    Anywhere,
    /// By a node selector that only kube-scheduler evaluates.
    Selected,
}

pub struct Claim {
    pub version: Version,
    pub spec: Arc<Spec>,
    pub place: Option<Place>,
    pub reserved: bool,
    pub has_finalizer: bool,
    pub deleting: bool,
    /// Whether a Tessera controller made the allocation.
    pub by_us: bool,
}

#[derive(Default)]
pub struct Claims {
    pub by_key: HashMap<Key, Claim>,
    /// Allocations of ours that no pod has reserved, and since when.
    pub unreserved: HashMap<Key, Instant>,
    holders: HashMap<Key, GpuKey>,
    specs: HashSet<Arc<Spec>>,
    /// At this many specs, those that no claim has any more are dropped.
    prune_at: usize,
}

impl Claims {
    fn intern(&mut self, spec: Spec) -> Arc<Spec> {
        if let Some(known) = self.specs.get(&spec) {
            return known.clone();
        }
        if self.specs.len() >= self.prune_at {
            self.specs.retain(|spec| Arc::strong_count(spec) > 1);
            self.prune_at = 2 * self.specs.len() + 64;
        }
        let spec = Arc::new(spec);
        self.specs.insert(spec.clone());
        spec
    }
}

fn place(allocation: &AllocationResult) -> Place {
    let Some(selector) = &allocation.node_selector else { return Place::Anywhere };
    let named =
        selector.node_selector_terms.first().filter(|_| selector.node_selector_terms.len() == 1).and_then(|term| {
            let field =
                term.match_fields.as_ref()?.iter().find(|it| it.key == "metadata.name" && it.operator == "In")?;
            field.values.as_ref()?.first().cloned()
        });
    named.map_or(Place::Selected, Place::Node)
}

/// The node and the devices of Tessera's that an allocation takes. NVIDIA's driver, on other nodes, names its
/// devices differently.
pub fn held(allocation: &AllocationResult) -> Option<(String, Vec<DeviceId>)> {
    let results = allocation.devices.iter().flat_map(|devices| devices.results.iter().flatten());
    let ours = results.filter(|it| it.driver == DRIVER && it.admin_access != Some(true));
    let (pools, devices): (Vec<_>, Vec<_>) =
        ours.filter_map(|it| Some((&it.pool, it.device.parse::<DeviceId>().ok()?))).unzip();
    Some(((*pools.first()?).clone(), devices))
}

impl World {
    /// Whose holder the claim is, if it is one.
    fn holder_of(&self, key: &Key, claim: &ResourceClaim) -> Option<GpuKey> {
        let gpu = claim.labels().get(LABEL_HOLDER).filter(|_| key.namespace() == self.namespace)?;
        Some(GpuKey { node: claim.annotations().get(LABEL_HOLDER)?.clone(), gpu: gpu.clone() })
    }

    /// Takes the answer to a write, unless the watch has already seen the claim go.
    pub fn apply_written(&mut self, claim: &ResourceClaim, now: Instant) {
        let key = Key::of(&claim.metadata);
        if self.claims.by_key.get(&key).is_some_and(|known| Some(&*known.version.uid) == claim.metadata.uid.as_deref())
        {
            claim.apply(self, key, now);
        }
    }
}

impl Observed for ResourceClaim {
    fn apply(&self, world: &mut World, key: Key, now: Instant) {
        let allocation = self.status.as_ref().and_then(|status| status.allocation.as_ref());
        if let Some(gpu) = world.holder_of(&key, self) {
            world.set_holder(&gpu, Some(allocation.is_some()));
            world.claims.holders.insert(key, gpu);
            return;
        }
        let version = Version::of(key.clone(), &self.metadata);
        let spec = match world.claims.by_key.get(&key) {
            Some(known) if version.precedes(&known.version) => return,
            Some(known) if known.version.uid != version.uid => {
                Self::remove(world, &key, now);
                None
            }
            known => known.map(|it| it.spec.clone()),
        };
        let placement = self.annotations().get(ANNOTATION_PLACEMENT);
        let spec = spec.filter(|spec| spec.placement.as_ref() == placement).unwrap_or_else(|| {
            let devices = self.spec.as_ref().and_then(|spec| spec.devices.clone()).unwrap_or_default();
            let (classes, devices) =
                (Catalog::classes_of(&devices), serde_json::to_string(&devices).unwrap_or_default());
            world.claims.intern(Spec { devices, placement: placement.cloned(), classes })
        });
        let wrote_status = |it: &&_| {
            let k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry { manager, subresource, .. } = it;
            manager.as_deref() == Some(CONTROLLER) && subresource.as_deref() == Some("status")
        };
        let claim = Claim {
            version: version.clone(),
            spec,
            place: allocation.map(place),
            reserved: self.status.iter().any(|status| status.reserved_for.as_ref().is_some_and(|it| !it.is_empty())),
            has_finalizer: self.finalizers().iter().any(|it| it == CLAIM_FINALIZER),
            deleting: self.metadata.deletion_timestamp.is_some(),
            by_us: allocation.is_some() && self.managed_fields().iter().any(|it| wrote_status(&it)),
        };
        if claim.by_us && !claim.reserved {
            world.claims.unreserved.entry(key.clone()).or_insert(now);
        } else {
            world.claims.unreserved.remove(&key);
        }
        world.statuses.set(&key, Some(self).filter(|_| !claim.reserved));
        world.claims.by_key.insert(key, claim);
        // A write that was based on an earlier version has either led to this one or failed.
        let settled = |basis: Basis| matches!(basis, Basis::Approved(based_on) if based_on < version.number);
        world.enter(
            &version,
            |basis| basis == Basis::Stored || settled(basis),
            allocation.and_then(held).map(|it| (Basis::Stored, it)),
            now,
        );
    }

    fn remove(world: &mut World, key: &Key, now: Instant) {
        if let Some(gpu) = world.claims.holders.remove(key) {
            world.set_holder(&gpu, None);
        }
        world.claims.unreserved.remove(key);
        world.statuses.set(key, None);
        if let Some(claim) = world.claims.by_key.remove(key) {
            world.enter(&claim.version, |_| true, None, now);
        }
    }
}
