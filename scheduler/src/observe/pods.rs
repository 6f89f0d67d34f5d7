//! Takes pods into the cache, the quotas and the reconcilers.

use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use tessera_api::legacy;
use tessera_api::names::LABEL_PLACEHOLDER;
use tessera_api::pods::is_gated;

use super::Observed;
use crate::Scheduler;
use crate::cache::pod::{Phase, PodInfo, templates};
use crate::changes::Changes;
use crate::cluster::Cluster;
use crate::object::{Key, Version};
use crate::quota::Charge;
use crate::snapshot::Placed;

fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// Notes what the pod asks for by the resource names from before DRA, translated or not.
fn note_old_names(scheduler: &mut Scheduler, pod: &Pod, spec: &PodSpec, info: &PodInfo, now: Instant) {
    let cluster = &mut scheduler.cluster;
    // A pod whose names cannot be translated is charged by Kubernetes itself.
    let mut amounts = legacy::plan("spec", spec, cluster.settings.shared_replicas).unwrap_or_default().amounts();
    let is_untranslated = !amounts.is_empty();
    for (_, template) in templates(spec, info.key().namespace()) {
        template.charge(&mut amounts);
    }
    let charge = Charge::new(amounts, spec, is_untranslated || !is_gated(spec));
    let has_more_room = cluster.quotas.set_charge(info.key(), charge);
    if has_more_room {
        cluster.news.changes |= Changes::QUOTA;
    }
    let is_unschedulable = info.pending.as_ref().is_some_and(|pending| pending.unschedulable.is_some());
    if is_untranslated && is_unschedulable && cluster.settings.serves(spec) {
        scheduler.reconcilers.untranslated.note(&info.version, pod, now);
    } else {
        scheduler.reconcilers.untranslated.forget(info.key());
    }
}

/// Kubernetes frees a pod's claims only after the pod has gone.
fn note_departure(cluster: &mut Cluster, key: &Key, now: Instant) {
    let cache = &mut cluster.cache;
    cache.departures.note_gone(key);
    if let Some(Placed { pod, node }) = cluster.snapshot.pods.get(key) {
        for claim in pod.claims.iter().filter_map(|key| cache.claims.get(key)) {
            cache.departures.note_left_behind(&claim.version.uid, node, now);
        }
    }
}

impl Observed for Pod {
    fn apply(&self, scheduler: &mut Scheduler, now: Instant) {
        let Some(spec) = &self.spec else { return };
        let mut version = Version::of(&self.metadata);
        let key = version.key.clone();
        if has_ended(self) {
            return Self::remove(scheduler, &key, now);
        }
        if key.namespace() == scheduler.cluster.settings.namespace && self.labels().contains_key(LABEL_PLACEHOLDER) {
            scheduler.cluster.cache.placeholders.insert(key.name().into());
            return;
        }
        match scheduler.cluster.cache.pods.get(&key) {
            Some(known) if version.precedes(&known.version) => return,
            Some(known) if known.version.uid != version.uid => Self::remove(scheduler, &key, now),
            Some(known) => version = known.version.at(version.number),
            None => {}
        }
        let key = version.key.clone();
        let cluster = &mut scheduler.cluster;
        let was_bound = cluster.cache.pods.get(&key).is_some_and(|known| known.node.is_some());
        let mut info = cluster.cache.shared.read(self, spec, version, &cluster.settings);
        let before = cluster.cache.pods.get(&key).and_then(|known| known.pending.as_ref());
        if let Some((pending, before)) = info.pending.as_mut().zip(before) {
            for (entry, claim) in &before.named_claims {
                pending.named_claims.entry(entry.clone()).or_insert_with(|| claim.clone());
            }
        }
        let has_devices = info.node.is_some() && !info.claims.is_empty();
        if has_devices && !was_bound {
            let was_learned_from = cluster.learned.remove(&key);
            if !was_learned_from {
                cluster.unlearned.insert(key.clone());
            }
        }
        // A guest can be evicted only once it is bound.
        if !was_bound && info.node.as_ref().is_some_and(|node| cluster.snapshot.loans.lent.contains_key(node)) {
            cluster.news.changes |= Changes::ROOM;
        }
        if info.deleting {
            cluster.cache.departures.note_ending(&key, self.metadata.deletion_grace_period_seconds.unwrap_or(0), now);
        }
        let is_starting = has_devices && info.phase == Phase::Pending && !info.deleting;
        scheduler.reconcilers.evictions.set_starting(&key, is_starting, now);
        scheduler.reconcilers.faults.set_pod(&key, Some(self));
        scheduler.reconcilers.partial_lists.note(&info.version, self);
        note_old_names(scheduler, self, spec, &info, now);
        scheduler.cluster.set_pod(&key, Some(Arc::new(info)));
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, now: Instant) {
        scheduler.reconcilers.untranslated.forget(key);
        scheduler.reconcilers.evictions.set_starting(key, false, now);
        scheduler.reconcilers.faults.set_pod(key, None);
        scheduler.reconcilers.partial_lists.forget(key);
        if let Some(leader) = &mut scheduler.leader {
            leader.events.drop_progress(key);
        }
        let cluster = &mut scheduler.cluster;
        if key.namespace() == cluster.settings.namespace {
            cluster.cache.placeholders.remove(key.name());
        }
        let has_more_room = cluster.quotas.set_charge(key, None);
        if has_more_room {
            cluster.news.changes |= Changes::QUOTA;
        }
        note_departure(cluster, key, now);
        cluster.unlearned.remove(key);
        cluster.learned.remove(key);
        cluster.set_pod(key, None);
    }
}
