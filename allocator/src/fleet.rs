//! The nodes that have GPUs, and what is taken on each.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use tessera_api::device_id::{DeviceId, Part};
use tessera_api::gpunode::{Gpu, GpuNodeStatus};
use tessera_api::usage::Usage;

use crate::hardware::{self, GpuSet, Hardware};
use crate::pod::{NodeFacts, Resources};

/// One node.
#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub facts: NodeFacts,
    /// What its pods request, those that are allocated here but not yet bound included.
    pub requested: Resources,
    /// For each GPU.
    pub usage: Vec<Usage>,
    /// The GPUs that are being saved for a waiting pod, one bit each.
    pub saved: GpuSet,
    /// Why nothing can be placed here now.
    pub offline: Option<String>,
    pub(crate) hardware: Arc<Hardware>,
    pub(crate) uuids: Vec<String>,
    /// Nodes with the same state give the same answer to a demand whose rules they both meet.
    pub(crate) state: u64,
}

impl Node {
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

/// All nodes. Ties between nodes go to the one that was added first.
#[derive(Default)]
pub struct Fleet {
    slots: Vec<Option<Node>>,
    by_name: HashMap<String, usize>,
    /// For each slot, the clock's reading at its last change.
    versions: Vec<u64>,
    clock: u64,
    kinds: HashMap<GpuNodeStatus, Arc<Hardware>>,
    kinds_made: u64,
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

    pub(crate) fn slots(&self) -> (&[Option<Node>], &[u64]) {
        (&self.slots, &self.versions)
    }

    /// Changes whenever a new kind of node appears.
    pub(crate) fn kinds_made(&self) -> u64 {
        self.kinds_made
    }

    /// Adds a node or changes its GPUs. Returns whether the hardware is new, in which case nothing counts as taken.
    pub fn set_gpus(&mut self, name: &str, status: &GpuNodeStatus) -> bool {
        let (common, uuids) = hardware::split(status);
        let hardware = self.kinds.get(&common).cloned().unwrap_or_else(|| {
            self.kinds.retain(|_, hardware| Arc::strong_count(hardware) > 1);
            self.kinds_made += 1;
            let hardware = Arc::new(Hardware::new(self.kinds_made, common.clone()));
            self.kinds.insert(common, hardware.clone());
            hardware
        });
        if self.node(name).is_some_and(|node| node.hardware.id == hardware.id && node.uuids == uuids) {
            return false;
        }
        let usage = vec![Usage::default(); hardware.gpus().len()];
        if !self.by_name.contains_key(name) {
            let slot = self.slots.iter().position(Option::is_none).filter(|_| self.slots.len() > self.len());
            let slot = slot.unwrap_or_else(|| {
                self.slots.push(None);
                self.versions.push(0);
                self.slots.len() - 1
            });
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
                state: 0,
            });
        }
        self.update(name, |node| (node.hardware, node.uuids, node.usage, node.saved) = (hardware, uuids, usage, 0));
        true
    }

    /// Changes a node, if there is one of that name.
    pub fn update(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        let Some(&slot) = self.by_name.get(name) else { return };
        if let Some(node) = &mut self.slots[slot] {
            change(node);
            let mut hasher = DefaultHasher::new();
            (node.hardware.id, &node.usage, node.saved, node.free()).hash(&mut hasher);
            node.state = hasher.finish();
        }
        self.clock += 1;
        self.versions[slot] = self.clock;
    }

    pub fn remove(&mut self, name: &str) {
        self.update(name, |_| ());
        if let Some(slot) = self.by_name.remove(name) {
            self.slots[slot] = None;
        }
    }
}
