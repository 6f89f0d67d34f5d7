//! Holds back a pod that would join others on a claim which has to give up its GPUs.
//!
//! A claim stays allocated for as long as some pod uses it. If the replacement of each evicted pod joined it at once,
//! it would never move, and its pods would be evicted over and over.

use std::sync::Arc;

use super::Inputs;
use crate::cache::ClusterCache;
use crate::cache::claims::{Claim, Reach, ReservedFor};
use crate::cache::pod::{Gate, PodInfo};
use crate::cluster::Cluster;
use crate::cluster::lookup::faults_under;
use crate::explanation::{Explanation, Obstacle, Outlook};
use crate::reservations::Grounds;
use crate::settings::FaultEviction;

/// The claims of a gated pod that are allocated for other pods, each with its node.
pub fn joined_by<'a>(pod: &'a PodInfo, cache: &'a ClusterCache) -> impl Iterator<Item = (&'a Claim, &'a Arc<str>)> {
    let is_gated = pod.pending.as_ref().is_some_and(|pending| pending.gate == Gate::Ours);
    let keys = if is_gated { &pod.claims[..] } else { &[] };
    keys.iter().filter_map(|key| {
        let claim = cache.claims.get(key)?;
        let is_for_others = match &claim.reserved_for {
            ReservedFor::Nobody => false,
            ReservedFor::One(uid) => *uid != pod.version.uid,
            ReservedFor::Several => true,
        };
        match &claim.reach {
            Some(Reach::Node(node)) if is_for_others => Some((claim, node)),
            _ => None,
        }
    })
}

fn why_it_must_move(claim: &Claim, node: &str, cluster: &Cluster, inputs: Inputs) -> Option<String> {
    let freeing = inputs.leader.reservations.on(node).find_map(|(_, reservation)| {
        let plan = reservation.plan()?;
        plan.freed_claims.contains(&claim.version.uid).then_some((plan.grounds, reservation.precedence))
    });
    if let Some((grounds, precedence)) = freeing {
        if grounds != Grounds::Priority {
            return Some(format!("another pod is to have its place on node {node}"));
        }
        if precedence.priority > inputs.pod.priority {
            return Some(format!("a pod of a higher priority is to have its place on node {node}"));
        }
    }
    if cluster.settings.fault_eviction == FaultEviction::Off {
        return None;
    }
    let (gpu, fault) = faults_under(&claim.version.key, node, cluster).pop()?;
    Some(format!("{gpu} on node {node} has a fault ({fault})"))
}

/// `None` if the pod may go on.
pub fn explain(cluster: &Cluster, inputs: Inputs) -> Option<Explanation> {
    joined_by(inputs.pod, &cluster.cache).find_map(|(claim, node)| {
        let why = why_it_must_move(claim, node, cluster, inputs)?;
        let obstacle = Obstacle::ClaimMoving;
        let message = format!(
            "{}: {why}. Claim {} is allocated again once its other pods have ended. {}",
            obstacle.headline(),
            claim.version.key.name(),
            Outlook::Helps
        );
        Some(Explanation::new(obstacle, message, true))
    })
}
