//! Which GPUs need a holder claim. That takes a whole GPU in Tessera's namespace, which keeps kube-scheduler off it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tessera_allocator::Node;
use tessera_api::device_id::Part;
use tessera_api::devices::is_published;

use super::Cluster;
use crate::admission::Reserved;
use crate::cache::claims::Tenure;
use crate::cache::nodes::{Holder, NodeRecord, Nodes};
use crate::object::GpuKey;
use crate::snapshot::HeldDevice;

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(16);
/// How long the answer to a write of a holder is believed while the watch says nothing.
const BELIEVE_FOR: Duration = Duration::from_secs(5);

struct Retry {
    at: Instant,
    delay: Duration,
}

/// An answer that the watch has yet to confirm. It may be older than what the watch has already shown.
struct Unconfirmed {
    watched: Holder,
    until: Instant,
}

#[derive(Default)]
pub struct Holders {
    /// By node.
    needed: FxHashMap<Arc<str>, BTreeSet<String>>,
    /// The GPUs whose holder may not be as it should be.
    unsynced: BTreeMap<GpuKey, Option<Retry>>,
    unconfirmed: BTreeMap<GpuKey, Unconfirmed>,
}

/// The GPUs of a node that need a holder: those with a part that kube-scheduler cannot see, and those that are
/// reserved.
pub fn needed(node: Option<&Node>, held: &[HeldDevice], reservations: &[Reserved]) -> BTreeSet<String> {
    let is_partitionable = node.is_some_and(Node::partitionable);
    let devices = |tenure| held.iter().filter(move |hold| hold.tenure == tenure).map(|hold| &hold.device);
    let carved =
        devices(Tenure::Own).filter(|device| !is_published(device.part, is_partitionable)).map(|device| &device.gpu);
    // kube-scheduler keeps a set of allocated devices, not a count. If a holder and a claim named the same GPU, the end
    // of either would make it look free.
    let is_taken_whole =
        |gpu: &String| devices(Tenure::Own).any(|device| device.part == Part::Whole && device.gpu == *gpu);
    let lent = devices(Tenure::Lent).map(|device| &device.gpu);
    let reserved = reservations.iter().filter(|reserved| !reserved.is_delegated).flat_map(|reserved| &reserved.gpus);
    carved.chain(reserved.chain(lent).filter(|gpu| !is_taken_whole(gpu))).cloned().collect()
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
        for (gpu, retry) in &mut unsynced {
            if retry.as_ref().is_some_and(|retry| now < retry.at) {
                continue;
            }
            let delay = retry.as_ref().map_or(FIRST_RETRY, |retry| (retry.delay * 2).min(LONGEST_RETRY));
            *retry = Some(Retry { at: now + delay, delay });
            due.push(gpu.clone());
        }
        self.unsynced = unsynced;
        due
    }
}

impl Cluster {
    /// Notes what the watch shows of a GPU's holder claim.
    pub fn set_holder(&mut self, gpu: &GpuKey, holder: Holder) {
        self.holders.unconfirmed.remove(gpu);
        self.store_holder(gpu, holder);
    }

    /// Notes what a write has made of a GPU's holder claim.
    pub fn assume_holder(&mut self, gpu: &GpuKey, holder: Holder, now: Instant) {
        let earlier = self.holders.unconfirmed.get(gpu);
        let watched = earlier.map_or_else(|| self.cache.nodes.holder(gpu), |earlier| earlier.watched);
        self.holders.unconfirmed.insert(gpu.clone(), Unconfirmed { watched, until: now + BELIEVE_FOR });
        self.store_holder(gpu, holder);
    }

    /// Goes back to what the watch has shown where it has not followed an answer.
    pub fn expire_assumed_holders(&mut self, now: Instant) {
        let expired = self.holders.unconfirmed.extract_if(.., |_, unconfirmed| unconfirmed.until <= now);
        for (gpu, unconfirmed) in Vec::from_iter(expired) {
            self.store_holder(&gpu, unconfirmed.watched);
        }
    }

    fn store_holder(&mut self, gpu: &GpuKey, holder: Holder) {
        self.change_node(&gpu.node, |record| {
            match holder {
                Holder::Missing => record.holders.remove(&gpu.gpu),
                existing => record.holders.insert(gpu.gpu.clone(), existing),
            };
        });
    }
}
