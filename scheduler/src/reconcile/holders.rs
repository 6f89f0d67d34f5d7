//! Which GPUs need a holder claim. That takes a whole GPU in Tessera's namespace, which keeps kube-scheduler off it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tessera_allocator::Node;
use tessera_api::device_id::{DeviceId, Part};
use tessera_api::devices::is_published;

use crate::admission::Reserved;
use crate::cache::nodes::{Holder, NodeRecord, Nodes};
use crate::cluster::Cluster;
use crate::object::GpuKey;

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(16);

struct Retry {
    at: Instant,
    delay: Duration,
}

#[derive(Default)]
pub struct Holders {
    /// By node.
    needed: FxHashMap<Arc<str>, BTreeSet<String>>,
    /// The GPUs whose holder may not be as it should be.
    unsynced: BTreeMap<GpuKey, Option<Retry>>,
}

/// The GPUs of a node that need a holder: those with a part that kube-scheduler cannot see, and those that are reserved.
pub fn needed<'a>(
    node: Option<&Node>,
    held: impl Iterator<Item = &'a DeviceId> + Clone,
    reservations: &'a [Reserved],
) -> BTreeSet<String> {
    let is_partitionable = node.is_some_and(Node::partitionable);
    let carved = held.clone().filter(|device| !is_published(device.part, is_partitionable)).map(|device| &device.gpu);
    // kube-scheduler keeps a set of allocated devices, not a count. If a holder and a claim named the same GPU, the end
    // of either would make it look free.
    let is_taken_whole = |gpu: &String| held.clone().any(|device| device.part == Part::Whole && device.gpu == *gpu);
    let reserved = reservations.iter().filter(|reserved| !reserved.is_delegated).flat_map(|reserved| &reserved.gpus);
    carved.chain(reserved.filter(|gpu| !is_taken_whole(gpu))).cloned().collect()
}

fn is_in_sync(is_needed: bool, holder: Holder) -> bool {
    holder == if is_needed { Holder::Allocated } else { Holder::Missing }
}

impl Holders {
    pub fn is_needed(&self, gpu: &GpuKey) -> bool {
        self.needed.get(gpu.node.as_str()).is_some_and(|gpus| gpus.contains(&gpu.gpu))
    }

    pub fn set_needed(&mut self, node: &Arc<str>, needed: BTreeSet<String>, record: Option<&NodeRecord>) {
        let existing = record.iter().flat_map(|record| record.holders.keys());
        let earlier = self.needed.remove(node).unwrap_or_default();
        for gpu in needed.iter().chain(existing).chain(&earlier) {
            let holder = record.and_then(|record| record.holders.get(gpu).copied()).unwrap_or(Holder::Missing);
            if !is_in_sync(needed.contains(gpu), holder) {
                self.unsynced.entry(GpuKey::new(node, gpu)).or_default();
            } else if !self.unsynced.is_empty() {
                self.unsynced.remove(&GpuKey::new(node, gpu));
            }
        }
        if !needed.is_empty() {
            self.needed.insert(node.clone(), needed);
        }
    }

    /// Notes that a `Serve` is seeing to the GPU's holder.
    pub fn postpone(&mut self, gpu: &GpuKey, now: Instant) {
        if let Some(retry) = self.unsynced.get_mut(gpu) {
            *retry = Some(Retry { at: now + FIRST_RETRY, delay: FIRST_RETRY });
        }
    }

    /// The GPUs whose holder is to be created or deleted now.
    pub fn due(&mut self, nodes: &Nodes, now: Instant) -> Vec<GpuKey> {
        let mut unsynced = std::mem::take(&mut self.unsynced);
        unsynced.retain(|gpu, _| !is_in_sync(self.is_needed(gpu), nodes.holder(gpu)));
        let mut due = Vec::new();
        for (gpu, retry) in unsynced.iter_mut().filter(|(_, retry)| retry.as_ref().is_none_or(|retry| retry.at <= now))
        {
            let delay = retry.as_ref().map_or(FIRST_RETRY, |retry| (retry.delay * 2).min(LONGEST_RETRY));
            *retry = Some(Retry { at: now + delay, delay });
            due.push(gpu.clone());
        }
        self.unsynced = unsynced;
        due
    }
}

impl Cluster {
    /// Notes what a GPU's holder claim is like now.
    pub fn set_holder(&mut self, gpu: &GpuKey, holder: Holder) {
        self.change_node(&gpu.node, |record| {
            match holder {
                Holder::Missing => record.holders.remove(&gpu.gpu),
                existing => record.holders.insert(gpu.gpu.clone(), existing),
            };
        });
    }
}
