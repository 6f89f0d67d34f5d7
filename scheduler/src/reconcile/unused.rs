//! Frees allocations that no pod will use. Kubernetes never frees a named claim whose pod went before it was bound.

use std::time::{Duration, Instant};

use crate::cache::claims::Reach;
use crate::cluster::Cluster;
use crate::effect::Effect;
use crate::leader::LeaderState;
use crate::object::Key;

const COLLECT_AFTER: Duration = Duration::from_secs(10);

fn is_wanted(cluster: &Cluster, claim: &Key, reach: Option<&Reach>) -> bool {
    let is_used_on =
        |node: &str| cluster.snapshot.pods.on(node).pods.iter().any(|pod| !pod.deleting && pod.claims.contains(claim));
    cluster.cache.users.count(claim) > 0 || matches!(reach, Some(Reach::Node(node)) if is_used_on(node))
}

pub fn collect(cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
    let claims = &cluster.cache.claims;
    let old = claims.unreserved.iter().filter(|(_, since)| now - **since >= COLLECT_AFTER);
    for claim in old.filter_map(|(key, _)| claims.get(key)) {
        let key = &claim.version.key;
        if !is_wanted(cluster, key, claim.reach.as_ref()) && leader.claim_writes.is_over(key, now) {
            leader.claim_writes.start(key, now);
            leader.effects.push(Effect::Deallocate(claim.version.clone()));
        }
    }
}
