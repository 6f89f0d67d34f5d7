//! ResourceClaims, their templates and their classes.

use std::time::Instant;

use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceClaimTemplate};
use kube::ResourceExt;
use tessera_allocator::Catalog;
use tessera_api::names::{ANNOTATION_TEMPLATE, CLASS_SHARED, CONTROLLER, LABEL_HOLDER};

use super::Observed;
use super::nodes::apply_taint_rules;
use crate::Scheduler;
use crate::admission::Source;
use crate::cache::claims::{Claim, Held};
use crate::cache::nodes::Holder;
use crate::changes::Changes;
use crate::cluster::Cluster;
use crate::ledger::HoldState;
use crate::object::{GpuKey, Key, Version};

/// Whose holder the claim is, if it is one.
fn holder_of(claim: &ResourceClaim, own_namespace: &str) -> Option<GpuKey> {
    if claim.metadata.namespace.as_deref() != Some(own_namespace) {
        return None;
    }
    Some(GpuKey::new(claim.annotations().get(LABEL_HOLDER)?, claim.labels().get(LABEL_HOLDER)?))
}

fn set_claim(cluster: &mut Cluster, key: &Key, claim: Option<Claim>, now: Instant) {
    let foreign_devices = claim.as_ref().map(|claim| claim.foreign_devices.clone()).unwrap_or_default();
    let old = cluster.cache.claims.set(key, claim, now);
    if old.map(|old| old.foreign_devices).unwrap_or_default() != foreign_devices {
        cluster.news.changes |= Changes::OTHER_DEVICES;
    }
    cluster.note_changed_users(key);
}

impl Observed for ResourceClaim {
    fn apply(&self, scheduler: &mut Scheduler, now: Instant) {
        let mut version = Version::of(&self.metadata);
        let key = version.key.clone();
        let allocation = self.status.as_ref().and_then(|status| status.allocation.as_ref());
        if let Some(gpu) = holder_of(self, &scheduler.cluster.settings.namespace) {
            let holder = if allocation.is_some() { Holder::Allocated } else { Holder::Unallocated };
            scheduler.cluster.set_holder(&gpu, holder);
            scheduler.cluster.cache.claims.holders.insert(key, gpu);
            return;
        }
        match scheduler.cluster.cache.claims.get(&key) {
            Some(known) if version.precedes(&known.version) => return,
            Some(known) if known.version.uid != version.uid => Self::remove(scheduler, &key, now),
            Some(known) => version = known.version.at(version.number),
            None => {}
        }
        let key = version.key.clone();
        let cluster = &mut scheduler.cluster;
        let claim = cluster.cache.claims.read(self, version.clone());
        let held = allocation.and_then(Held::of);
        {
            let mut state = cluster.admission.lock();
            state.set_classes(Source::Claim, &key, Some(&claim.spec.classes));
            // A write that was based on an earlier version has either led to this one or failed.
            let is_settled = |hold| matches!(hold, HoldState::Approved(based_on) if based_on < version.number);
            let is_stored = |hold| hold == HoldState::Stored;
            let is_known = held.as_ref().is_some_and(|held| state.ledger.holds_exactly(&version.uid, held, is_stored));
            let has_released =
                state.ledger.release(&version.uid, |hold| is_settled(hold) || (is_stored(hold) && !is_known));
            match held {
                Some(held) if !is_known => state.ledger.enter(&version, HoldState::Stored, held, now),
                Some(_) => {}
                None => state.turns.is_stale |= has_released,
            }
        }
        set_claim(cluster, &key, Some(claim), now);
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, now: Instant) {
        let cluster = &mut scheduler.cluster;
        if let Some(gpu) = cluster.cache.claims.holders.remove(key) {
            cluster.set_holder(&gpu, Holder::Missing);
        }
        if let Some(claim) = cluster.cache.claims.get(key) {
            let mut state = cluster.admission.lock();
            state.set_classes(Source::Claim, key, None);
            state.turns.is_stale |= state.ledger.release(&claim.version.uid, |_| true);
        }
        set_claim(cluster, key, None, now);
    }
}

impl Observed for ResourceClaimTemplate {
    fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
        let key = Key::of(&self.metadata);
        let devices = self.spec.as_ref().and_then(|spec| spec.spec.as_ref()?.devices.as_ref());
        let classes = devices.map(Catalog::classes_of).unwrap_or_default();
        scheduler.cluster.admission.lock().set_classes(Source::Template, &key, Some(&classes));
        let of_claims = self.spec.as_ref().and_then(|spec| spec.metadata.as_ref()?.annotations.as_ref());
        let is_ours = self.labels().get("app.kubernetes.io/managed-by").is_some_and(|manager| manager == CONTROLLER);
        let says_origin = of_claims.is_some_and(|annotations| annotations.contains_key(ANNOTATION_TEMPLATE));
        if is_ours && !says_origin && classes.iter().any(|class| class == CLASS_SHARED) {
            scheduler.cluster.cache.outdated_templates.insert(key.clone());
        } else {
            scheduler.cluster.cache.outdated_templates.remove(&key);
        }
        scheduler.cluster.cache.templates.insert(key);
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        scheduler.cluster.admission.lock().set_classes(Source::Template, key, None);
        scheduler.cluster.cache.templates.remove(key);
        scheduler.cluster.cache.outdated_templates.remove(key);
    }
}

fn note_new_classes(cluster: &mut Cluster) {
    cluster.admission.lock().classes = cluster.catalog.with_same_classes();
    apply_taint_rules(cluster);
}

impl Observed for DeviceClass {
    fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
        let cluster = &mut scheduler.cluster;
        cluster.catalog.set_class(self);
        match self.spec.as_ref().and_then(|spec| spec.extended_resource_name.clone()) {
            Some(resource) => cluster.cache.extended_resources.insert(self.name_any(), resource),
            None => cluster.cache.extended_resources.remove(&self.name_any()),
        };
        note_new_classes(cluster);
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        let cluster = &mut scheduler.cluster;
        cluster.catalog.retain_classes(|name| name != key.name());
        cluster.cache.extended_resources.remove(key.name());
        note_new_classes(cluster);
    }
}
