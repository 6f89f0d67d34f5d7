//! Nodes, and what tells whether their GPUs can be used: slices, heartbeats and holder claims.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{self as core, Taint};
use k8s_openapi::jiff::Timestamp;
use rustc_hash::FxHashMap;
use tessera_allocator::pod::{Amounts, NodeFacts};
use tessera_api::gpunode::why_offline;

use crate::object::{GpuKey, Key};

/// What filters read of a Node.
#[derive(Debug, PartialEq)]
pub struct NodeInfo {
    pub name: Arc<str>,
    pub facts: NodeFacts,
    pub allocatable: Amounts,
    /// The taints with the effect `PreferNoSchedule`.
    pub soft_taints: Vec<Taint>,
    /// If so, the first of the taints in `facts` only stands for the cordon.
    cordoned: bool,
}

impl NodeInfo {
    pub fn of(node: &core::Node) -> NodeInfo {
        let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        NodeInfo {
            name: node.metadata.name.as_deref().unwrap_or_default().into(),
            facts: NodeFacts::from(node),
            allocatable: Amounts::listed(node.status.as_ref().and_then(|status| status.allocatable.as_ref())),
            soft_taints: taints.filter(|taint| taint.effect == "PreferNoSchedule").cloned().collect(),
            cordoned: node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)),
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.facts.labels.get(key).map(String::as_str)
    }

    /// The taints in the node's spec that keep pods off.
    pub fn hard_taints(&self) -> &[Taint] {
        if self.cordoned { &self.facts.taints[1..] } else { &self.facts.taints }
    }
}

/// The state of a GPU's holder claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Holder {
    Missing,
    Unallocated,
    Allocated,
}

struct Heartbeat {
    renewed: Option<Timestamp>,
    /// When that value was first seen. The node's clock is not trusted.
    seen: Instant,
    expired: bool,
}

/// What is known under a node's name. The Node itself may be gone, or not seen yet.
#[derive(Default)]
pub struct NodeRecord {
    pub info: Option<Arc<NodeInfo>>,
    /// Why the plugin offers nothing, if it has no driver or a check of the node failed.
    pub withdrawn: Option<String>,
    /// The generation and the slice count that each of its slices states.
    pub slices: BTreeMap<Key, (i64, i64)>,
    heartbeat: Option<Heartbeat>,
    /// By GPU, the holders that exist.
    pub holders: BTreeMap<String, Holder>,
    pub lendable: Lendable,
}

/// By GPU, the UIDs of the claims that its plugin has found idle and can suspend.
pub type Lendable = BTreeMap<String, Vec<String>>;

impl NodeRecord {
    /// Why the node takes no new claims.
    pub fn offline(&self) -> Option<String> {
        let newest = self.slices.values().max();
        let is_complete = newest.is_some_and(|(newest, count)| {
            self.slices.values().filter(|(generation, _)| generation == newest).count() as i64 == *count
        });
        let heartbeat_expired = self.heartbeat.as_ref().is_some_and(|heartbeat| heartbeat.expired);
        why_offline(self.info.is_some(), self.withdrawn.as_deref(), heartbeat_expired, is_complete)
    }

    /// Notes the time in the plugin's Lease. A plugin that stops takes the time away.
    pub fn note_heartbeat(&mut self, renewed: Option<Timestamp>, now: Instant) {
        if self.heartbeat.as_ref().is_none_or(|last| last.renewed != renewed) {
            self.heartbeat = Some(Heartbeat { renewed, seen: now, expired: renewed.is_none() });
        }
    }

    /// A node that has no heartbeat is not held to one.
    pub fn forget_heartbeat(&mut self) {
        self.heartbeat = None;
        self.lendable.clear();
    }

    fn is_empty(&self) -> bool {
        self.info.is_none()
            && self.withdrawn.is_none()
            && self.slices.is_empty()
            && self.heartbeat.is_none()
            && self.holders.is_empty()
    }
}

#[derive(Default)]
pub struct Nodes {
    by_name: FxHashMap<Arc<str>, NodeRecord>,
    /// The node of each slice and heartbeat.
    pub owners: FxHashMap<Key, String>,
    /// Grows whenever a Node comes, goes or changes.
    pub generation: u64,
}

impl Nodes {
    pub fn record(&self, name: &str) -> Option<&NodeRecord> {
        self.by_name.get(name)
    }

    pub fn get(&self, name: &str) -> Option<&NodeInfo> {
        self.by_name.get(name)?.info.as_deref()
    }

    pub fn holder(&self, gpu: &GpuKey) -> Holder {
        self.record(&gpu.node).and_then(|record| record.holders.get(&gpu.gpu).copied()).unwrap_or(Holder::Missing)
    }

    /// Every Node of the cluster, those without GPUs too.
    pub fn all(&self) -> impl Iterator<Item = &NodeInfo> {
        self.by_name.values().filter_map(|record| record.info.as_deref())
    }

    pub fn change(&mut self, name: &str, change: impl FnOnce(&mut NodeRecord)) {
        let record = self.by_name.entry(name.into()).or_default();
        change(record);
        if record.is_empty() {
            self.by_name.remove(name);
        }
    }

    /// Marks the heartbeats that have not changed for `limit`, and returns their nodes.
    pub fn expire_heartbeats(&mut self, limit: Duration, now: Instant) -> Vec<Arc<str>> {
        let mut expired = Vec::new();
        for (name, record) in &mut self.by_name {
            if let Some(heartbeat) = &mut record.heartbeat
                && !heartbeat.expired
                && now - heartbeat.seen >= limit
            {
                heartbeat.expired = true;
                expired.push(name.clone());
            }
        }
        expired
    }
}
