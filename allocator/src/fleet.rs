//! The nodes that have GPUs, and what is taken on each.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHasher};
use tessera_api::device_id::{DeviceId, Part};
use tessera_api::gpunode::{Gpu, GpuNodeStatus};
use tessera_api::usage::Usage;

use crate::hardware::{self, GpuSet, Hardware};
use crate::pod::{Exclusion, NodeFacts, NodeRules, Resources, ZONE_LABEL};
use crate::taints::GpuTaint;

/// The fleet remembers this many changes, and as many again as it has nodes.
const RECENT_CHANGES: usize = 256;

/// Stands for one value of the zone label. The nodes that have none count as one zone, which is the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Zone(Option<u32>);

/// The values of the zone label that nodes have had.
#[derive(Default)]
struct Zones {
    names: Vec<String>,
    by_name: HashMap<String, Zone>,
}

impl Zones {
    /// The zone of this name, which is added if it is new.
    fn get_or_add(&mut self, name: &str) -> Zone {
        if let Some(zone) = self.by_name.get(name) {
            return *zone;
        }
        let zone = Zone(Some(self.names.len() as u32));
        self.names.push(name.into());
        self.by_name.insert(name.into(), zone);
        zone
    }
}

/// One node.
#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub facts: NodeFacts,
    /// What its pods request, those that are allocated here but not yet bound included.
    pub requested: Resources,
    /// For each GPU.
    pub usage: Vec<Usage>,
    /// The GPUs that are reserved for a waiting pod, one bit each.
    pub saved: GpuSet,
    /// Why nothing can be placed here now.
    pub offline: Option<String>,
    pub(crate) hardware: Arc<Hardware>,
    pub(crate) uuids: Vec<String>,
    /// A hash of the UUIDs.
    pub(crate) identity: u64,
    pub(crate) taints: Vec<GpuTaint>,
    pub(crate) zone: Zone,
    /// Nodes with the same state give the same answer to a pod whose rules they both meet.
    pub(crate) state: u64,
}

/// A node's GPUs, at the cost of a pointer.
#[derive(Clone)]
pub struct SharedGpus(Arc<Hardware>);

impl SharedGpus {
    /// How much of the GPU at this position `part` is, from 0 to 1.
    pub fn size_of(&self, gpu: usize, part: Part) -> f64 {
        self.0.size(gpu, part)
    }
}

impl std::ops::Deref for SharedGpus {
    type Target = [Gpu];

    fn deref(&self) -> &[Gpu] {
        self.0.gpus()
    }
}

impl Node {
    pub fn shared_gpus(&self) -> SharedGpus {
        SharedGpus(self.hardware.clone())
    }

    /// The node's GPUs, with stand-ins for their UUIDs.
    pub fn gpus(&self) -> &[Gpu] {
        self.hardware.gpus()
    }

    /// Whether the node publishes MIG placements.
    pub fn partitionable(&self) -> bool {
        self.hardware.status.partitionable
    }

    /// The position of the GPU that `id` is part of.
    pub fn gpu_of(&self, id: &DeviceId) -> Option<usize> {
        self.gpus().iter().position(|gpu| gpu.name == id.gpu)
    }

    /// Counts `part` of the GPU at this position as taken.
    pub fn take(&mut self, gpu: usize, part: Part) {
        self.usage[gpu] = self.usage[gpu].with(&self.hardware.gpus()[gpu], part);
    }

    pub fn set_taints(&mut self, taints: Vec<GpuTaint>) {
        self.taints = taints;
    }

    pub(crate) fn taints_hash(&self) -> u64 {
        let mut hasher = FxHasher::default();
        for GpuTaint { gpu, part, taint } in &self.taints {
            (gpu, part, &taint.key, &taint.value, &taint.effect).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// The GPUs of which nothing is taken.
    pub(crate) fn untouched(&self) -> GpuSet {
        hardware::free_gpus(&self.usage)
    }

    /// The position of the GPU in `gpus` of which most is free. Of equals it is the first.
    pub(crate) fn emptiest_of(&self, gpus: GpuSet) -> Option<usize> {
        hardware::members(gpus).min_by(|&left, &right| self.free_of(right).total_cmp(&self.free_of(left)))
    }

    /// The node's driver and GPUs, with their own UUIDs.
    pub fn status(&self) -> GpuNodeStatus {
        self.hardware.identified(&self.uuids)
    }

    /// The CPU, memory and pods that are left.
    pub fn free(&self) -> Resources {
        self.facts.allocatable - self.requested
    }

    /// How much of the GPU at this position is free, from 0 to 1.
    pub fn free_of(&self, gpu: usize) -> f64 {
        self.hardware.free(gpu, &self.usage[gpu])
    }

    /// How much of a GPU `part` is, from 0 to 1.
    pub fn size_of(&self, gpu: usize, part: Part) -> f64 {
        self.hardware.size(gpu, part)
    }
}

impl NodeRules {
    /// The weight of the pod's preferences that `node` meets, or why the pod cannot go there.
    pub fn check<'a>(&self, node: &'a Node) -> Result<i32, Exclusion<'a>> {
        self.check_facts(&node.name, &node.facts, &node.hardware.status.driver.cuda_version)
    }
}

/// All nodes. Ties between nodes go to the one that was added first.
#[derive(Default)]
pub struct Fleet {
    slots: Vec<Option<Node>>,
    by_name: HashMap<String, usize>,
    /// For each slot, the clock's reading at its last change.
    versions: Vec<u64>,
    clock: u64,
    /// The slots of the latest changes, one for each tick of the clock.
    recent: VecDeque<usize>,
    kinds: HashMap<GpuNodeStatus, Arc<Hardware>>,
    kinds_made: u64,
    zones: Zones,
}

impl Fleet {
    pub fn node(&self, name: &str) -> Option<&Node> {
        self.slots[*self.by_name.get(name)?].as_ref()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.slots.iter().flatten()
    }

    pub fn len(&self) -> usize {
        self.by_name.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    /// The memory of the largest GPU.
    pub fn largest_gpu_mib(&self) -> u32 {
        let in_use = self.kinds.values().filter(|hardware| Arc::strong_count(hardware) > 1);
        in_use.flat_map(|hardware| hardware.gpus()).map(|gpu| gpu.usable_mib).max().unwrap_or(0)
    }

    /// How many positions there are. A node keeps its position for as long as it is in the fleet.
    pub(crate) fn positions(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn at(&self, position: usize) -> Option<&Node> {
        self.slots.get(position)?.as_ref()
    }

    pub(crate) fn position_of(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub(crate) fn name_of(&self, zone: Zone) -> Option<&str> {
        Some(&self.zones.names[zone.0? as usize])
    }

    /// Grows with each change of a node.
    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// The positions whose node came, changed or went after this reading of the clock.
    pub(crate) fn changed_since(&self, reading: u64) -> Vec<usize> {
        let Some(first) = self.recent.len().checked_sub((self.clock - reading) as usize) else {
            return (0..self.slots.len()).filter(|&slot| self.versions[slot] > reading).collect();
        };
        let ticks = self.recent.range(first..).zip(reading + 1..);
        ticks.filter(|&(&slot, tick)| self.versions[slot] == tick).map(|(&slot, _)| slot).collect()
    }

    /// Changes whenever a new kind of node appears.
    pub(crate) fn kinds_made(&self) -> u64 {
        self.kinds_made
    }

    /// The hardware that all nodes with this status share. Kinds that no node has are dropped when a new one is added.
    fn shared_hardware(&mut self, common: GpuNodeStatus) -> Arc<Hardware> {
        if let Some(known) = self.kinds.get(&common) {
            return known.clone();
        }
        self.kinds.retain(|_, hardware| Arc::strong_count(hardware) > 1);
        self.kinds_made += 1;
        let hardware = Arc::new(Hardware::new(self.kinds_made, common.clone()));
        self.kinds.insert(common, hardware.clone());
        hardware
    }

    /// The first slot that a removed node has left, or else a new one.
    fn vacant_slot(&mut self) -> usize {
        let has_gap = self.slots.len() > self.len();
        if has_gap && let Some(slot) = self.slots.iter().position(Option::is_none) {
            return slot;
        }
        self.slots.push(None);
        self.versions.push(0);
        self.slots.len() - 1
    }

    /// Adds a node or changes its GPUs. Returns whether the hardware is new, in which case nothing counts as taken.
    pub fn set_gpus(&mut self, name: &str, status: &GpuNodeStatus) -> bool {
        let (common, uuids) = hardware::split(status);
        let hardware = self.shared_hardware(common);
        if self.node(name).is_some_and(|node| node.hardware.id == hardware.id && node.uuids == uuids) {
            return false;
        }
        let usage = vec![Usage::default(); hardware.gpus().len()];
        if !self.by_name.contains_key(name) {
            let slot = self.vacant_slot();
            self.by_name.insert(name.into(), slot);
            self.slots[slot] = Some(Node {
                name: name.into(),
                facts: NodeFacts::default(),
                requested: Resources::default(),
                usage: Vec::new(),
                saved: 0,
                offline: None,
                hardware: hardware.clone(),
                uuids: Vec::new(),
                identity: 0,
                taints: Vec::new(),
                zone: Zone::default(),
                state: 0,
            });
        }
        self.update(name, |node| {
            node.hardware = hardware;
            node.identity = FxBuildHasher.hash_one(&uuids);
            node.uuids = uuids;
            node.usage = usage;
            node.saved = 0;
            node.taints.clear();
        });
        true
    }

    /// Changes a node, if there is one of that name.
    pub fn update(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        let Some(&slot) = self.by_name.get(name) else { return };
        if let Some(node) = &mut self.slots[slot] {
            change(node);
            node.zone = node.facts.labels.get(ZONE_LABEL).map(|name| self.zones.get_or_add(name)).unwrap_or_default();
            let mut hasher = DefaultHasher::new();
            (node.hardware.id, &node.usage, node.saved, node.free(), node.taints_hash(), node.zone).hash(&mut hasher);
            node.state = hasher.finish();
        }
        self.clock += 1;
        self.versions[slot] = self.clock;
        self.recent.push_back(slot);
        if self.recent.len() > RECENT_CHANGES + self.slots.len() {
            self.recent.pop_front();
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.update(name, |_| ());
        if let Some(slot) = self.by_name.remove(name) {
            self.slots[slot] = None;
        }
    }
}
