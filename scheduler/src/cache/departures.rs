//! The room that is about to become free by itself: that of pods which are ending, and of the claims that they leave.
//!
//! Either can get stuck, on a finalizer or a dead node. So each counts only until it is overdue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::object::Key;

/// The time that a pod gets beyond its grace period, and that a claim gets after its pod.
const PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_GRACE_SECONDS: i64 = 24 * 3600;

#[derive(Default)]
pub struct Departures {
    pods: FxHashMap<Key, Instant>,
    /// By node, the UIDs of claims.
    claims: FxHashMap<Arc<str>, Vec<(Arc<str>, Instant)>>,
}

impl Departures {
    pub fn note_ending(&mut self, pod: &Key, grace_seconds: i64, now: Instant) {
        let grace = Duration::from_secs(grace_seconds.clamp(0, LONGEST_GRACE_SECONDS) as u64);
        self.pods.entry(pod.clone()).or_insert(now + grace + PATIENCE);
    }

    pub fn note_gone(&mut self, pod: &Key) {
        self.pods.remove(pod);
    }

    pub fn note_left_behind(&mut self, claim: &Arc<str>, node: &Arc<str>, now: Instant) {
        self.claims.entry(node.clone()).or_default().push((claim.clone(), now + PATIENCE));
    }

    pub fn is_leaving(&self, pod: &Key, now: Instant) -> bool {
        self.pods.get(pod).is_some_and(|overdue| now < *overdue)
    }

    /// The UIDs of the claims of pods that have just left the node. Another pod may use one of them still.
    pub fn left_behind_on(&self, node: &str) -> impl Iterator<Item = &Arc<str>> + use<'_> {
        self.claims.get(node).into_iter().flatten().map(|(claim, _)| claim)
    }

    /// The pods that are ending, stuck or not.
    pub fn pods(&self) -> impl Iterator<Item = &Key> {
        self.pods.keys()
    }

    /// The nodes that pods have just left.
    pub fn nodes(&self) -> impl Iterator<Item = &Arc<str>> {
        self.claims.keys()
    }

    pub fn prune(&mut self, now: Instant) {
        self.claims.retain(|_, claims| {
            claims.retain(|(_, overdue)| now < *overdue);
            !claims.is_empty()
        });
    }
}
