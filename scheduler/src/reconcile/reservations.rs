//! Ends reservations that have expired or that an administrator has released, and keeps their records in step.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use crate::cluster::Cluster;
use crate::effect::Effect;
use crate::leader::LeaderState;
use crate::object::Key;
use crate::request::Precedence;
use crate::reservations::{Purpose, Reservation};

/// Starts a reservation for each record that an administrator has made.
fn adopt(cluster: &mut Cluster, leader: &mut LeaderState, now: Instant) {
    for record in Vec::from_iter(cluster.cache.records_by_hand.values().cloned()) {
        let key = Key::new("", &record.name);
        if leader.reservations.of(&key).is_some() || !leader.record_deletions.is_over(&record.name, now) {
            continue;
        }
        let reservation = Reservation {
            node: record.node.as_str().into(),
            gpus: record.gpus.clone(),
            claims: Vec::new(),
            precedence: Precedence { is_guaranteed: true, priority: i32::MAX },
            gang: None,
            purpose: Purpose::ByHand,
            is_recorded: true,
            revisions: FxHashSet::default(),
            since: now,
            until: now + Duration::from_secs(record.seconds).min(cluster.settings.reserve_for),
            record: Some(record),
        };
        leader.reservations.start(&key, reservation, cluster);
    }
}

pub fn review(cluster: &mut Cluster, leader: &mut LeaderState, now: Instant) {
    adopt(cluster, leader, now);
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
                if !reservation.is_recorded && leader.own_objects.is_over(&record.name, now) {
                    leader.own_objects.start(&record.name, now);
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
        if leader.record_deletions.is_over(name, now) {
            leader.record_deletions.start(name, now);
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
