//! What is checked once a second: silent nodes, unsettled approvals, unused allocations, and pods that cannot start.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tessera_api::gpunode::Eviction;

use super::claims::Place;
use super::ledger::Basis;
use super::{Action, Key, Version, World, notice};

const EVERY: Duration = Duration::from_secs(1);
const COLLECT_AFTER: Duration = Duration::from_secs(10);
/// Time for a stopped pod to end by itself and keep its logs, and for our caches to catch up.
const EVICT_AFTER: Duration = Duration::from_secs(5);
pub const EVICT_AGAIN_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Chores {
    last: Option<Instant>,
    /// What each node's plugin asks for, and since when.
    evictions: HashMap<String, Vec<(Eviction, Instant)>>,
    /// Pods with claims that are bound but have not started, and since when.
    starting: HashMap<Key, Instant>,
    /// By pod UID.
    evicted: HashMap<Arc<str>, Instant>,
}

impl Chores {
    pub fn set_evictions(&mut self, node: &str, wanted: &[Eviction], now: Instant) {
        let before = self.evictions.remove(node).unwrap_or_default();
        let since = |it: &Eviction| {
            before.iter().find(|(old, _)| old.claim_uid == it.claim_uid).map_or(now, |(_, since)| *since)
        };
        if !wanted.is_empty() {
            self.evictions.insert(node.into(), wanted.iter().map(|it| (it.clone(), since(it))).collect());
        }
    }

    pub fn set_starting(&mut self, pod: &Key, starting: bool, now: Instant) {
        if starting {
            self.starting.entry(pod.clone()).or_insert(now);
        } else {
            self.starting.remove(pod);
        }
    }
}

impl World {
    pub(super) fn do_chores(&mut self, now: Instant) {
        if self.chores.last.is_some_and(|last| now - last < EVERY) {
            return;
        }
        self.chores.last = Some(now);
        self.notice_silence(now);
        self.fence_stale_approvals(now);
        self.collect_unused(now);
        self.collect_templates(now);
        self.mend_missed_pods(now);
        self.sync_placeholders(now);
        self.chores.evicted.retain(|_, when| now - *when < EVICT_AGAIN_AFTER);
        for (pod, why) in [self.refused_by_plugins(now), self.bound_astray(now)].concat() {
            if !self.chores.evicted.contains_key(&pod.uid) {
                self.chores.evicted.insert(pod.uid.clone(), now);
                self.tell(notice(&pod, true, "GpuEvicted", format!("Evicting the pod: {why}")));
                self.actions.push(Action::Evict(pod));
            }
        }
    }

    /// Kubernetes never frees a named claim whose pod went away before it was bound.
    fn collect_unused(&mut self, now: Instant) {
        let mut unused: HashSet<&Key> = self
            .claims
            .unreserved
            .iter()
            .filter(|(_, since)| now - **since >= COLLECT_AFTER)
            .map(|(key, _)| key)
            .collect();
        if !unused.is_empty() {
            self.pods
                .values()
                .filter(|pod| !pod.deleting)
                .flat_map(|pod| &pod.claims)
                .for_each(|key| _ = unused.remove(key));
        }
        let versions =
            unused.into_iter().filter_map(|key| self.claims.by_key.get(key)).map(|claim| claim.version.clone());
        self.actions.extend(versions.map(|version| Action::Deallocate(vec![version])));
    }

    /// A plugin can have only pods of its own node evicted, and only those that use the claim it names.
    fn refused_by_plugins(&self, now: Instant) -> Vec<(Version, String)> {
        let mut pods = Vec::new();
        for (node, evictions) in &self.chores.evictions {
            for (eviction, _) in evictions.iter().filter(|(_, since)| now - *since >= EVICT_AFTER) {
                if eviction
                    .blocked_by_uid
                    .as_ref()
                    .is_some_and(|uid| !self.ledger.has(uid, |basis| basis == Basis::Stored))
                {
                    continue;
                }
                let is_the_claim =
                    |key| self.claims.by_key.get(key).is_some_and(|it| *it.version.uid == eviction.claim_uid);
                for named in &eviction.pods {
                    let pod = self.pods.get(&Key::new(&eviction.namespace, &named.name));
                    let pod =
                        pod.filter(|it| *it.version.uid == named.uid && it.node.as_ref() == Some(node) && !it.deleting);
                    let pod = pod.filter(|it| it.claims.iter().any(is_the_claim));
                    pods.extend(pod.map(|it| (it.version.clone(), eviction.message.clone())));
                }
            }
        }
        pods
    }

    fn bound_astray(&self, now: Instant) -> Vec<(Version, String)> {
        let astray = |key: &Key| {
            let pod = self.pods.get(key)?;
            let node = pod.node.as_ref()?;
            pod.claims.iter().filter_map(|key| self.claims.by_key.get(key)).find_map(|claim| match &claim.place {
                Some(Place::Node(other)) if other != node && self.ledger.has(&claim.version.uid, |_| true) => Some((
                    pod.version.clone(),
                    format!("it is bound to {node}, but claim {} is allocated on {other}", claim.version.key.name()),
                )),
                _ => None,
            })
        };
        self.chores
            .starting
            .iter()
            .filter(|(_, since)| now - **since >= EVICT_AFTER)
            .filter_map(|(key, _)| astray(key))
            .collect()
    }
}
