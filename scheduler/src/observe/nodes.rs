//! Nodes, their GPUs and slices, Leases, and DeviceTaintRules.

use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::{Resource, ResourceExt};
use tessera_api::gpunode::GpuNode;
use tessera_api::lending::Report;
use tessera_api::names::{DRIVER, LABEL_HEARTBEAT, LABEL_PUBLISHED, LABEL_RESERVATION};

use super::Observed;
use crate::Scheduler;
use crate::cache::nodes::{NodeInfo, NodeRecord};
use crate::cache::reservation_record::ReservationRecord;
use crate::cache::taint_rules::TaintRule;
use crate::changes::Changes;
use crate::cluster::Cluster;
use crate::object::Key;

fn set_node(cluster: &mut Cluster, name: &str, info: Option<NodeInfo>) {
    if cluster.cache.nodes.get(name) != info.as_ref() {
        cluster.change_node(name, |record| record.info = info.map(Arc::new));
        cluster.cache.nodes.generation += 1;
        // A node without GPUs matters only as a part of a topology domain.
        let has_gpus = cluster.snapshot.allocator.fleet.node(name).is_some();
        cluster.news.changes |= if has_gpus { Changes::NODES } else { Changes::PODS };
    }
}

impl Observed for Node {
    fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
        set_node(&mut scheduler.cluster, &self.name_any(), Some(NodeInfo::of(self)));
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        set_node(&mut scheduler.cluster, key.name(), None);
    }
}

impl Observed for GpuNode {
    fn apply(&self, scheduler: &mut Scheduler, now: Instant) {
        let name = self.name_any();
        let Some(status) = &self.status else { return Self::remove(scheduler, &Key::new("", &name), now) };
        scheduler.reconcilers.evictions.set_requests(&name, &status.evictions, now);
        scheduler.reconcilers.faults.set_node(&name, Some(status), now);
        let cluster = &mut scheduler.cluster;
        let has_changed = cluster.snapshot.allocator.fleet.set_gpus(&name, status);
        if has_changed {
            cluster.apply_taint_rules(&name);
            cluster.news.changes |= Changes::NODES;
        }
        cluster.change_node(&name, |record| record.withdrawn = status.is_withdrawn().then(|| status.summary.clone()));
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, now: Instant) {
        scheduler.reconcilers.evictions.set_requests(key.name(), &[], now);
        scheduler.reconcilers.faults.set_node(key.name(), None, now);
        let cluster = &mut scheduler.cluster;
        if cluster.snapshot.allocator.fleet.node(key.name()).is_some() {
            cluster.snapshot.allocator.fleet.remove(key.name());
            cluster.news.changes |= Changes::NODES;
        }
        cluster.change_node(key.name(), |record| record.withdrawn = None);
    }
}

impl Observed for ResourceSlice {
    fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
        let key = Key::of(&self.metadata);
        let cluster = &mut scheduler.cluster;
        if self.spec.driver != DRIVER || !self.labels().contains_key(LABEL_PUBLISHED) {
            cluster.cache.foreign_slices.set(&key, Some(self));
            cluster.news.changes |= Changes::OTHER_DEVICES;
            return;
        }
        let pool = &self.spec.pool;
        cluster.cache.nodes.owners.insert(key.clone(), pool.name.clone());
        cluster.change_node(&pool.name, |record| {
            record.slices.insert(key, (pool.generation, pool.resource_slice_count));
        });
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        let cluster = &mut scheduler.cluster;
        match cluster.cache.nodes.owners.remove(key) {
            Some(node) => cluster.change_node(&node, |record| {
                record.slices.remove(key);
            }),
            None => {
                cluster.cache.foreign_slices.set(key, None);
                cluster.news.changes |= Changes::OTHER_DEVICES;
            }
        }
    }
}

/// Only those of Tessera's own namespace.
impl Observed for Lease {
    fn apply(&self, scheduler: &mut Scheduler, now: Instant) {
        let cluster = &mut scheduler.cluster;
        if self.labels().contains_key(LABEL_RESERVATION) {
            cluster.cache.reservation_records.insert(self.name_any());
            let by_hand = ReservationRecord::of(self).filter(ReservationRecord::is_by_hand);
            cluster.cache.records_by_hand.extend(by_hand.map(|record| (self.name_any(), record)));
            if let Some(leader) = &mut scheduler.leader {
                leader.reservations.note_recorded(&self.name_any());
            }
        } else if self.labels().contains_key(LABEL_HEARTBEAT)
            && let Some(spec) = &self.spec
            && let Some(node) = &spec.holder_identity
        {
            cluster.cache.nodes.owners.insert(Key::of(&self.metadata), node.clone());
            let report = Report::of(self).inspect_err(|error| tracing::warn!("reading the loans of {node}: {error}"));
            cluster.change_node(node, |record| {
                record.note_heartbeat(spec.renew_time.as_ref().map(|time| time.0), now);
                record.lendable = report.unwrap_or_default().lendable;
            });
        }
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        let cluster = &mut scheduler.cluster;
        cluster.cache.reservation_records.remove(key.name());
        cluster.cache.records_by_hand.remove(key.name());
        if let Some(node) = cluster.cache.nodes.owners.remove(key) {
            cluster.change_node(&node, NodeRecord::forget_heartbeat);
        }
    }
}

/// For a change of a rule, or of a class that a rule may name.
pub fn apply_taint_rules(cluster: &mut Cluster) {
    let nodes = Vec::from_iter(cluster.snapshot.allocator.fleet.nodes().map(|node| node.name.clone()));
    for node in nodes {
        cluster.apply_taint_rules(&node);
    }
    cluster.snapshot.other_devices.clear();
    cluster.news.changes |= Changes::NODES | Changes::OTHER_DEVICES;
}

impl Observed for TaintRule {
    fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
        let name = Key::of(self.meta()).name().to_owned();
        scheduler.cluster.cache.taint_rules.insert(name, self.clone());
        apply_taint_rules(&mut scheduler.cluster);
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        scheduler.cluster.cache.taint_rules.remove(key.name());
        apply_taint_rules(&mut scheduler.cluster);
    }
}
