//! Nodes, their GPUs, slices, heartbeats and holder claims, and how those add up to the allocator's fleet.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::resource::v1::ResourceSlice;
use k8s_openapi::jiff::Timestamp;
use tessera_allocator::pod::{NodeFacts, Resources};
use tessera_api::device_id::Part;
use tessera_api::devices::is_published;
use tessera_api::gpunode::{GpuNode, why_offline};
use tessera_api::usage::Usage;

use super::{Action, GpuKey, Key, Observed, World};

const HOLDER_RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Node {
    facts: Option<NodeFacts>,
    /// Why the plugin offers nothing, if it has no driver or a check of the node failed.
    withdrawn: Option<String>,
    /// The generation and slice count that each of its slices states.
    slices: BTreeMap<Key, (i64, i64)>,
    /// The heartbeat's last value, and when that was first seen. The node's clock is not trusted.
    heartbeat: Option<(Option<Timestamp>, Instant)>,
    silent: bool,
    requested: Resources,
    /// The GPUs that need a holder claim.
    carved: BTreeSet<String>,
    /// The GPUs that have one, and whether it is allocated.
    holders: BTreeMap<String, bool>,
}

impl Node {
    fn offline(&self) -> Option<String> {
        let generation = self.slices.values().map(|(generation, _)| *generation).max();
        let current = || self.slices.values().filter(|(it, _)| Some(*it) == generation);
        let complete = current().next().is_some_and(|(_, count)| *count == current().count() as i64);
        why_offline(self.facts.is_some(), self.withdrawn.as_deref(), self.silent, complete)
    }

    fn is_forgettable(&self) -> bool {
        self.facts.is_none()
            && self.slices.is_empty()
            && self.heartbeat.is_none()
            && self.requested.pods == 0
            && self.holders.is_empty()
            && self.carved.is_empty()
    }
}

#[derive(Default)]
pub struct Nodes {
    by_name: HashMap<String, Node>,
    /// The node of each slice and heartbeat.
    owners: HashMap<Key, String>,
    /// The GPUs whose holder is not as it should be, and when that was last tried.
    unsynced: BTreeMap<GpuKey, Option<Instant>>,
}

impl World {
    fn change_node(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        change(self.nodes.by_name.entry(name.into()).or_default());
        self.refresh_node(name);
    }

    /// Works out the fleet's view of a node anew. Usage is always the sum of the ledger, so it cannot drift.
    pub(super) fn refresh_node(&mut self, name: &str) {
        let node = self.nodes.by_name.entry(name.into()).or_default();
        let fleet = &mut self.allocator.fleet;
        let partitionable = fleet.node(name).is_some_and(|it| it.partitionable());
        let unpublished = self.ledger.on(name).filter(|hold| !is_published(hold.device.part, partitionable));
        let saved = self.savings.gpus_on(name);
        // kube-scheduler keeps a set of allocated devices, not a count. If a holder and a claim named the same GPU,
        // the end of either would make it look free.
        let taken_whole =
            |gpu: &&String| self.ledger.on(name).any(|it| it.device.part == Part::Whole && it.device.gpu == **gpu);
        let saved_and_open = saved.iter().filter(|gpu| !taken_whole(gpu));
        node.carved = unpublished.map(|hold| &hold.device.gpu).chain(saved_and_open).cloned().collect();

        let mut opened = false;
        fleet.update(name, |it| {
            let before = (std::mem::take(&mut it.usage), it.saved, it.free(), it.offline.take());
            it.usage = vec![Usage::default(); before.0.len()];
            for hold in self.ledger.on(name) {
                it.gpu_of(&hold.device).into_iter().for_each(|gpu| it.take(gpu, hold.device.part));
            }
            it.saved = it
                .gpus()
                .iter()
                .enumerate()
                .filter(|(_, gpu)| saved.contains(&gpu.name))
                .map(|(index, _)| 1 << index)
                .sum();
            (it.requested, it.offline) = (node.requested, node.offline());
            if let Some(facts) = node.facts.as_ref().filter(|facts| **facts != it.facts) {
                (it.facts, opened) = (facts.clone(), true);
            }
            let shrank = |(old, new): (&Usage, &Usage)| {
                (old.whole && !new.whole)
                    || old.slices & !new.slices != 0
                    || old.statics & !new.statics != 0
                    || old.vgpus & !new.vgpus != 0
                    || old.shares > new.shares
            };
            opened |= before.0.iter().zip(&it.usage).any(shrank) || before.1 & !it.saved != 0;
            opened |= before.2.lacks(it.free()).is_some() || before.3 != it.offline;
        });
        self.openings += u64::from(opened);

        for gpu in node.carved.iter().chain(node.holders.keys()) {
            if node.holders.get(gpu) != Some(&true) || !node.carved.contains(gpu) {
                self.nodes.unsynced.entry(GpuKey { node: name.into(), gpu: gpu.clone() }).or_default();
            }
        }
        if node.is_forgettable() && fleet.node(name).is_none() {
            self.nodes.by_name.remove(name);
        }
    }

    /// Moves a pod's CPU and memory from one node's account to another's.
    pub(super) fn move_charge(&mut self, from: Option<(&str, Resources)>, to: Option<(&str, Resources)>) {
        if from != to {
            to.into_iter().for_each(|(name, amount)| self.change_node(name, |node| node.requested += amount));
            from.into_iter()
                .for_each(|(name, amount)| self.change_node(name, |node| node.requested = node.requested - amount));
        }
    }

    /// Marks the nodes whose heartbeat has stopped. A node that never had one is not held to it.
    pub(super) fn notice_silence(&mut self, now: Instant) {
        let stale =
            |node: &Node| node.heartbeat.is_some_and(|(_, seen)| (now - seen).as_secs() >= self.rules.silent_seconds);
        let newly = self.nodes.by_name.iter().filter(|(_, node)| !node.silent && stale(node));
        for name in newly.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            tracing::warn!(node = name, "the plugin stopped reporting, so the node gets no new claims");
            self.change_node(&name, |node| node.silent = true);
        }
    }

    /// Whether the GPU should have a holder claim, and whether it has one that is allocated, one that is not, or none.
    pub fn holder(&self, key: &GpuKey) -> (bool, Option<bool>) {
        let node = self.nodes.by_name.get(&key.node);
        (node.is_some_and(|it| it.carved.contains(&key.gpu)), node.and_then(|it| it.holders.get(&key.gpu).copied()))
    }

    /// Notes what a GPU's holder claim is like now.
    pub fn set_holder(&mut self, key: &GpuKey, allocated: Option<bool>) {
        self.nodes.unsynced.remove(key);
        self.change_node(&key.node, |node| match allocated {
            Some(allocated) => drop(node.holders.insert(key.gpu.clone(), allocated)),
            None => drop(node.holders.remove(&key.gpu)),
        });
    }

    pub(super) fn sync_holders(&mut self, now: Instant) {
        let mut unsynced = std::mem::take(&mut self.nodes.unsynced);
        unsynced.retain(|key, _| !matches!(self.holder(key), (true, Some(true)) | (false, None)));
        for (key, tried) in unsynced.iter_mut().filter(|(_, tried)| tried.is_none_or(|when| now - when >= HOLDER_RETRY))
        {
            *tried = Some(now);
            self.actions.push(Action::SyncHolder(key.clone()));
        }
        self.nodes.unsynced = unsynced;
    }
}

impl Observed for core::Node {
    fn apply(&self, world: &mut World, key: Key, _: Instant) {
        let facts = Some(NodeFacts::from(self));
        if world.nodes.by_name.get(key.name()).is_none_or(|node| node.facts != facts) {
            world.change_node(key.name(), |node| node.facts = facts);
        }
    }

    fn remove(world: &mut World, key: &Key, _: Instant) {
        world.change_node(key.name(), |node| node.facts = None);
    }
}

impl Observed for GpuNode {
    fn apply(&self, world: &mut World, key: Key, now: Instant) {
        let Some(status) = &self.status else { return Self::remove(world, &key, now) };
        world.openings += u64::from(world.allocator.fleet.set_gpus(key.name(), status));
        world.chores.set_evictions(key.name(), &status.evictions, now);
        let withdrawn = status.is_withdrawn().then(|| status.summary.clone());
        world.change_node(key.name(), |node| node.withdrawn = withdrawn);
    }

    fn remove(world: &mut World, key: &Key, now: Instant) {
        world.allocator.fleet.remove(key.name());
        world.chores.set_evictions(key.name(), &[], now);
        world.refresh_node(key.name());
    }
}

impl Observed for ResourceSlice {
    fn apply(&self, world: &mut World, key: Key, _: Instant) {
        let pool = &self.spec.pool;
        world.nodes.owners.insert(key.clone(), pool.name.clone());
        world.change_node(&pool.name, |node| _ = node.slices.insert(key, (pool.generation, pool.resource_slice_count)));
    }

    fn remove(world: &mut World, key: &Key, _: Instant) {
        if let Some(name) = world.nodes.owners.remove(key) {
            world.change_node(&name, |node| _ = node.slices.remove(key));
        }
    }
}

impl Observed for Lease {
    fn apply(&self, world: &mut World, key: Key, now: Instant) {
        let Some((name, spec)) = self.spec.as_ref().and_then(|spec| Some((spec.holder_identity.clone()?, spec))) else {
            return;
        };
        let renewed = spec.renew_time.as_ref().map(|time| time.0);
        let node = world.nodes.by_name.entry(name.clone()).or_default();
        if node.heartbeat.is_none_or(|(before, _)| before != renewed) {
            node.heartbeat = Some((renewed, now));
            // A plugin that stops takes the time away.
            if std::mem::replace(&mut node.silent, renewed.is_none()) != node.silent {
                world.refresh_node(&name);
            }
        }
        world.nodes.owners.insert(key, name);
    }

    fn remove(world: &mut World, key: &Key, _: Instant) {
        if let Some(name) = world.nodes.owners.remove(key) {
            world.change_node(&name, |node| (node.heartbeat, node.silent) = (None, false));
        }
    }
}
