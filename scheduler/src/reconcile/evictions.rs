//! Evicts pods that cannot start or must stop: those that a plugin names, and those bound away from their claims.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tessera_api::gpunode::Eviction;

use crate::cache::claims::Reach;
use crate::cluster::Cluster;
use crate::cluster::lookup::is_guest;
use crate::effect::{self, Effect, Mismatch};
use crate::events::QueuedEvent;
use crate::leader::LeaderState;
use crate::ledger::HoldState;
use crate::object::{Key, Version};

/// Time for a stopped pod to end by itself and keep its logs, and for the caches to catch up.
const EVICT_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Evictions {
    /// What each node's plugin asks for, and since when.
    requests: BTreeMap<String, Vec<(Eviction, Instant)>>,
    /// Pods with claims that are bound but have not started, and since when.
    starting: FxHashMap<Key, Instant>,
}

/// A plugin can have only pods of its own node evicted, and only those that use the claim it names.
fn named_by<'a>(eviction: &'a Eviction, node: &'a str, cluster: &'a Cluster) -> impl Iterator<Item = &'a Version> {
    let is_the_claim =
        |key| cluster.cache.claims.get(key).is_some_and(|claim| *claim.version.uid == eviction.claim_uid);
    eviction.pods.iter().filter_map(move |named| {
        let pod = cluster.cache.pods.get(&Key::new(&eviction.namespace, &named.name))?;
        let is_the_pod = *pod.version.uid == named.uid && pod.node.as_deref() == Some(node) && !pod.deleting;
        (is_the_pod && pod.claims.iter().any(is_the_claim)).then_some(&pod.version)
    })
}

/// Also returns the reason to give the pod.
fn bound_elsewhere(pod: &Key, cluster: &Cluster) -> Option<(Mismatch, String)> {
    let ledger = &cluster.admission.lock().ledger;
    let pod = cluster.cache.pods.get(pod)?;
    let node = pod.node.as_ref()?;
    pod.claims.iter().filter_map(|key| cluster.cache.claims.get(key)).find_map(|claim| match &claim.reach {
        Some(Reach::Node(other)) if other != node && !ledger.holds_of(&claim.version.uid).is_empty() => {
            let name = claim.version.key.name();
            let mismatch = Mismatch { pod: pod.version.clone(), claim: claim.version.clone() };
            Some((mismatch, format!("it is bound to {node}, but claim {name} is allocated on {other}")))
        }
        _ => None,
    })
}

pub fn evict(pod: Version, why: &str, leader: &mut LeaderState, now: Instant) {
    if leader.evictions.is_over(&pod.uid, now) {
        leader.evictions.start(&pod.uid, now);
        leader.events.record(&pod.key, QueuedEvent::warning(&pod, "GpuEvicted", format!("Evicting the pod: {why}")));
        leader.effects.push(Effect::Evict(pod));
    }
}

/// A guest has agreed to go at any time, so no disruption budget keeps it.
pub fn evict_guest(pod: Version, why: &str, leader: &mut LeaderState, now: Instant) {
    if leader.evictions.is_over(&pod.uid, now) {
        leader.evictions.start(&pod.uid, now);
        leader.events.record(&pod.key, QueuedEvent::warning(&pod, "GpuEvicted", format!("Evicting the pod: {why}")));
        let victims = vec![pod];
        let evictions = effect::Evictions { preemptor: None, overridden: victims.clone(), victims, marks: Vec::new() };
        leader.effects.push(Effect::EvictTogether(evictions));
    }
}

pub fn record_refusal(pod: &Version, answer: &str, leader: &mut LeaderState) {
    let message = format!("The API server refuses to evict the pod: {answer}");
    leader.events.record(&pod.key, QueuedEvent::warning(pod, "GpuEvictionRefused", message));
}

/// Evicts the pod, unless it or its claim has changed while the API server was asked.
pub fn evict_confirmed(confirmed: &Mismatch, cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
    if let Some((mismatch, why)) = bound_elsewhere(&confirmed.pod.key, cluster)
        && mismatch == *confirmed
    {
        evict(mismatch.pod, &why, leader, now);
    }
}

impl Evictions {
    pub fn set_requests(&mut self, node: &str, wanted: &[Eviction], now: Instant) {
        let before = self.requests.remove(node).unwrap_or_default();
        let since = |new: &Eviction| {
            before.iter().find(|(old, _)| old.claim_uid == new.claim_uid).map_or(now, |(_, since)| *since)
        };
        if !wanted.is_empty() {
            self.requests.insert(node.into(), wanted.iter().map(|new| (new.clone(), since(new))).collect());
        }
    }

    pub fn set_starting(&mut self, pod: &Key, is_starting: bool, now: Instant) {
        if is_starting {
            self.starting.entry(pod.clone()).or_insert(now);
        } else {
            self.starting.remove(pod);
        }
    }

    /// The pods that plugins have named, each with the reason.
    fn requested(&self, cluster: &Cluster, now: Instant) -> Vec<(Version, String)> {
        let ledger = &cluster.admission.lock().ledger;
        let is_stored = |claim: &String| ledger.holds_of(claim).iter().any(|(state, _)| *state == HoldState::Stored);
        let mut pods = Vec::new();
        for (node, requests) in &self.requests {
            for (eviction, since) in requests {
                if now - *since >= EVICT_AFTER && eviction.blocked_by_uid.as_ref().is_none_or(is_stored) {
                    pods.extend(named_by(eviction, node, cluster).map(|pod| (pod.clone(), eviction.message.clone())));
                }
            }
        }
        pods
    }

    pub fn evict(&self, cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
        for (pod, why) in self.requested(cluster, now) {
            if cluster.cache.pod_at(&pod).is_some_and(|pod| is_guest(pod, cluster)) {
                evict_guest(pod, &why, leader, now);
            } else {
                evict(pod, &why, leader, now);
            }
        }
        let late = self.starting.iter().filter(|(_, since)| now - **since >= EVICT_AFTER);
        for (mismatch, _) in late.filter_map(|(pod, _)| bound_elsewhere(pod, cluster)) {
            if leader.confirmations.is_over(&mismatch.pod.uid, now) {
                leader.confirmations.start(&mismatch.pod.uid, now);
                leader.effects.push(Effect::Confirm(mismatch));
            }
        }
    }
}
