//! Leaves no gang in part: ends one that got only some of its pods started, and one whose eviction was cut short.
//!
//! A gate cannot be put back, so kube-scheduler may bind some members and refuse the node of another. A gang that has
//! been whole is never ended for the lack of a member, since it may be doing work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cache::gangs::Gang;
use crate::cache::pod::{Gate, Pending, PodInfo};
use crate::cluster::Cluster;
use crate::cluster::lookup::members_of;
use crate::effect::Effect;
use crate::events::QueuedEvent;
use crate::leader::LeaderState;
use crate::object::Key;

/// The time that the other members get to find room.
const END_AFTER: Duration = Duration::from_secs(60);

/// The members that have yet to be bound, of a gang that Tessera has started and that has only some on nodes.
fn left_behind<'a>(gang: &'a Gang, cluster: &'a Cluster) -> Vec<&'a Arc<PodInfo>> {
    if gang.bound == 0 {
        return Vec::new();
    }
    let bound = members_of(gang, cluster).filter(|pod| pod.node.is_some());
    let Some(first) = bound.min_by_key(|pod| pod.bound_at) else { return Vec::new() };
    let Some(member) = first.gang.as_deref() else { return Vec::new() };
    if !member.was_started || gang.was_whole {
        return Vec::new();
    }
    let size = cluster.cache.gangs.size_for(member).unwrap_or(0);
    if gang.bound + gang.succeeded_beside(member) >= size {
        return Vec::new();
    }
    // A later pod replaces one that ran. One beyond the size may never have been meant to start.
    let has_spare_members = gang.pods.len() > size;
    let was_to_start = |pod: &PodInfo| pod.gang.as_ref().is_some_and(|member| member.was_started) || !has_spare_members;
    members_of(gang, cluster)
        .filter(|pod| pod.node.is_none() && pod.created <= first.bound_at && was_to_start(pod))
        .collect()
}

fn has_no_node(pod: &PodInfo, cluster: &Cluster) -> bool {
    let is_held_up = |pending: &Pending| pending.gate != Gate::Open || pending.unschedulable.is_some();
    cluster.snapshot.pods.get(pod.key()).is_none() && pod.pending.as_deref().is_some_and(is_held_up)
}

/// Evicts the members that are past their gate, but none that a disruption budget protects.
fn end(gang: &Gang, why: &str, cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
    let is_ungated = |pod: &&Arc<PodInfo>| pod.pending.as_ref().is_none_or(|pending| pending.gate == Gate::Open);
    let may_go = |pod: &&Arc<PodInfo>| cluster.cache.disruption_budgets.allow_evicting([&***pod]);
    let victims =
        Vec::from_iter(members_of(gang, cluster).filter(is_ungated).filter(may_go).map(|pod| pod.version.clone()));
    let eviction_event =
        |pod: &PodInfo| QueuedEvent::warning(&pod.version, "GpuEvicted", format!("Evicting the pod: {why}."));
    let evictions = leader.evictions_of(&victims, eviction_event, cluster, now);
    leader.effects.extend(evictions.map(Effect::EvictTogether));
}

fn review_one(key: &Key, gang: &Gang, cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
    if gang.is_being_evicted() {
        return end(gang, "the rest of its gang is being evicted", cluster, leader, now);
    }
    let left_behind = left_behind(gang, cluster);
    let state = leader.gangs.entry(key.clone()).or_default();
    if left_behind.is_empty() {
        state.in_part_since = None;
        return;
    }
    let since = *state.in_part_since.get_or_insert(now);
    // Pods that nothing would make again stay, and the rest of their gang has GPUs reserved for it.
    if now - since >= END_AFTER
        && members_of(gang, cluster).all(|pod| pod.has_controller)
        && cluster.cache.disruption_budgets.allow_evicting(members_of(gang, cluster).map(|pod| &**pod))
        && let Some(stuck) = left_behind.iter().find(|pod| has_no_node(pod, cluster))
        // A gang that starts in part again is left, or this would never stop. Only a failed eviction is repeated.
        && leader.ended_gangs.since(key, now).is_none_or(|ended| since <= ended)
    {
        leader.ended_gangs.start(key, now);
        let why = format!("its gang has started only in part, since pod {} gets no node", stuck.key().name());
        end(gang, &why, cluster, leader, now);
    }
}

pub fn review(cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
    let gangs = &cluster.cache.gangs;
    leader.gangs.retain(|key, _| gangs.unsettled.contains(key));
    for key in &gangs.unsettled {
        if let Some(gang) = gangs.get(key) {
            review_one(key, gang, cluster, leader, now);
        }
    }
}
