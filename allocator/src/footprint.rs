//! How much of a node one pod takes, and about how many such pods a node has room for.

use rustc_hash::FxHashSet;

use crate::budget::{self, Budget, Unfinished};
use crate::hardware::members;
use crate::pod::Resources;
use crate::search::{Outcome, Room};
use crate::{Allocator, Node, PodRequest};

/// Keeps seven sevenths from counting as less than one.
const SLACK: f64 = 1e-6;

/// What a pod takes of an empty node that has GPUs of one model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Footprint {
    pub model: String,
    /// Slices count by compute, shares and vGPUs by memory.
    pub gpus: f64,
    pub devices: usize,
    /// The most pods that one empty node of that model holds.
    pub per_node: usize,
}

impl Footprint {
    /// `free` has what is free of each GPU, and `left` the node's CPU, memory and pods.
    fn copies(&self, free: impl Iterator<Item = f64>, left: Resources, wanted: Resources) -> usize {
        let each = (self.gpus / self.devices as f64).max(SLACK);
        let devices: usize = free.map(|free| (free / each + SLACK) as usize).sum();
        let amounts =
            [(left.cpu_millis, wanted.cpu_millis), (left.memory_bytes, wanted.memory_bytes), (left.pods, wanted.pods)];
        let by_resources = amounts.into_iter().filter_map(|(left, wanted)| left.max(0).checked_div(wanted));
        by_resources.fold(devices / self.devices, |copies, most| copies.min(most as usize))
    }

    /// The one among `footprints` that is for this node.
    pub fn on<'a>(footprints: &'a [Footprint], node: &Node) -> Option<&'a Footprint> {
        footprints.iter().find(|footprint| node.gpus().iter().any(|gpu| gpu.product_name == footprint.model))
    }

    /// About how many pods, each requesting `wanted`, fit on the node now.
    pub fn copies_now(&self, node: &Node, wanted: Resources) -> usize {
        self.copies(members(node.hardware.healthy & !node.saved).map(|gpu| node.free_of(gpu)), node.free(), wanted)
    }

    /// The same if the node were empty.
    pub fn copies_when_empty(&self, node: &Node, wanted: Resources) -> usize {
        self.copies(members(node.hardware.healthy).map(|_| 1.0), node.facts.allocatable, wanted)
    }
}

impl Node {
    /// What is free of its healthy GPUs that are not reserved, in GPUs.
    pub fn open_room(&self) -> f64 {
        members(self.hardware.healthy & !self.saved).map(|gpu| self.free_of(gpu)).sum()
    }
}

impl Allocator {
    /// One footprint for each model of GPU that could serve `pod`. There is none if it takes nothing.
    pub fn footprints(&mut self, pod: &PodRequest, budget: &mut Budget) -> Result<Vec<Footprint>, Unfinished> {
        let mut footprints: Vec<Footprint> = Vec::new();
        let mut seen = FxHashSet::default();
        for node in self.fleet.nodes() {
            let is_known = !pod.reads_identity() && seen.contains(&node.hardware.id);
            if is_known || pod.rules.check(node).is_err() {
                continue;
            }
            seen.insert(node.hardware.id);
            budget.spend(budget::NODE);
            let Outcome::Found(_, mut picks) = self.finder.any(node, pod, Room::emptied(node), budget)? else {
                continue;
            };
            picks.retain(|pick| !pick.admin);
            let Some(first) = picks.first() else { continue };
            let mut footprint = Footprint {
                model: node.gpus()[first.gpu].product_name.clone(),
                gpus: picks.iter().map(|pick| node.size_of(pick.gpu, pick.part)).sum(),
                devices: picks.len(),
                per_node: 0,
            };
            footprint.per_node = footprint.copies_when_empty(node, pod.resources);
            match footprints.iter_mut().find(|known| known.model == footprint.model) {
                Some(known) => known.per_node = known.per_node.max(footprint.per_node),
                None => footprints.push(footprint),
            }
        }
        Ok(footprints)
    }
}
