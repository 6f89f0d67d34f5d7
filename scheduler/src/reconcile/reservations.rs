//! Ends reservations that have expired or that an administrator has released, and keeps their records in step.

use std::time::Instant;

use rustc_hash::FxHashSet;

use crate::cluster::Cluster;
use crate::effect::Effect;
use crate::leader::LeaderState;

pub fn review(cluster: &mut Cluster, leader: &mut LeaderState, now: Instant) {
    let records = &cluster.cache.reservation_records;
    let mut ended = Vec::new();
    let mut current = FxHashSet::default();
    for (pod, reservation) in leader.reservations.all() {
        match &reservation.record {
            Some(record) if reservation.is_recorded && !records.contains(&record.name) => {
                tracing::info!(%pod, node = record.node, "an administrator released the reserved GPUs");
                ended.push((pod.clone(), cluster.settings.reserve_for));
            }
            // Others get the GPUs for as long as they were kept from them.
            Some(_) if reservation.until <= now => {
                ended.push((pod.clone(), cluster.settings.reserve_after.max(now - reservation.since)));
            }
            Some(record) => {
                current.insert(&record.name);
                if !reservation.is_recorded && leader.own_objects.start(&record.name, now) {
                    leader.effects.push(Effect::CreateRecord(record.clone()));
                }
            }
            None if reservation.until <= now => {
                let delegations = leader.queue.get_mut(pod).map_or(0, |workload| workload.delegations);
                ended.push((pod.clone(), (reservation.until - reservation.since) * 2u32.pow(delegations.min(6))));
            }
            None => {}
        }
    }
    for name in records.iter().filter(|name| !current.contains(name)) {
        if leader.record_deletions.start(name, now) {
            leader.effects.push(Effect::DeleteRecord(name.clone()));
        }
    }
    for (pod, pause) in ended {
        if leader.reservations.plan_of(&pod).is_some()
            && let Some(workload) = leader.queue.get_mut(&pod)
        {
            workload.preempt_from = Some(now + pause);
        }
        leader.revoke_reservation(&pod, now + pause, cluster);
    }
}
