//! The state that decisions read: where each pod is or is about to be, and what is taken on each node.
//!
//! The scheduler keeps it in step with the cache and the ledger. A decision may try changes of its own with
//! [`Snapshot::place`] and [`Snapshot::remove`], and undoes them with [`Snapshot::rollback`].

mod domains;
mod placements;

use std::sync::Arc;

use tessera_allocator::policy::Policy;
use tessera_allocator::taints::GpuTaint;
use tessera_allocator::{Allocator, GpuSet, Placement};
use tessera_api::device_id::DeviceId;
use tessera_api::usage::Usage;

pub use self::domains::{Domains, Zones};
pub use self::placements::{HeldPart, Placed, Placements};
use crate::cache::nodes::NodeRecord;
use crate::cache::pod::PodInfo;
use crate::filters::other_devices::Matcher;
use crate::object::Key;
use crate::queue::Changes;

enum Undo {
    Placed(Key),
    Removed(Placed),
    /// With how many claims had been freed before.
    Freed(usize),
    Held(Arc<str>, Vec<HeldPart>),
}

/// A point in the undo log.
#[must_use]
pub struct Checkpoint(usize);

pub struct Snapshot {
    /// The nodes that have GPUs.
    pub allocator: Allocator,
    pub pods: Placements,
    /// These two only remember answers.
    pub domains: Domains,
    pub other_devices: Matcher,
    undo: Vec<Undo>,
}

fn has_shrunk((old, new): (&Usage, &Usage)) -> bool {
    (old.whole && !new.whole)
        || old.slices & !new.slices != 0
        || old.statics & !new.statics != 0
        || old.vgpus & !new.vgpus != 0
        || old.shares > new.shares
        || old.share_mib > new.share_mib
        || old.share_compute > new.share_compute
}

impl Snapshot {
    pub fn new(policy: Policy) -> Snapshot {
        Snapshot {
            allocator: Allocator::new(policy),
            pods: Placements::default(),
            domains: Domains::default(),
            other_devices: Matcher::default(),
            undo: Vec::new(),
        }
    }

    /// Tells the allocator what the node's pods and claims take. Usage is always summed anew, so it cannot drift.
    fn recount(&mut self, name: &str) -> Changes {
        let Some(node) = self.allocator.fleet.node(name) else { return Changes::empty() };
        let occupancy = self.pods.on(name);
        let requested = occupancy.requested.resources;
        let mut usage = vec![Usage::default(); node.usage.len()];
        for held in &occupancy.held {
            usage[held.gpu] = usage[held.gpu].with(&node.gpus()[held.gpu], held.part);
        }
        if usage == node.usage && requested == node.requested {
            return Changes::empty();
        }
        let has_more_room = node.usage.iter().zip(&usage).any(has_shrunk) || requested.lacks(node.requested).is_some();
        self.allocator.fleet.update(name, |node| {
            node.usage = usage;
            node.requested = requested;
        });
        if has_more_room { Changes::ROOM } else { Changes::TAKEN }
    }

    /// Brings one node in step. `held` has the ledger's devices with their claims, and `reserved` names GPUs.
    pub fn sync_node(
        &mut self,
        name: &Arc<str>,
        record: Option<&NodeRecord>,
        held: &[(Arc<str>, DeviceId)],
        reserved: &[&String],
    ) -> Changes {
        let Some(node) = self.allocator.fleet.node(name) else {
            self.pods.set_held(name, Vec::new());
            return Changes::empty();
        };
        let parts = held.iter().filter_map(|(claim, device)| {
            Some(HeldPart { claim: claim.clone(), gpu: node.gpu_of(device)?, part: device.part })
        });
        self.pods.set_held(name, parts.collect());

        let positions = node.gpus().iter().enumerate().filter(|(_, gpu)| reserved.contains(&&gpu.name));
        let saved = positions.fold(0, |set: GpuSet, (position, _)| set | 1 << position);
        let offline = record.map_or_else(|| NodeRecord::default().offline(), NodeRecord::offline);
        let new_facts = record.and_then(|record| record.info.as_ref()).filter(|info| info.facts != node.facts);
        let mut changes = Changes::empty();
        changes.set(Changes::NODES, new_facts.is_some() || offline != node.offline);
        changes.set(Changes::ROOM, node.saved & !saved != 0);
        changes.set(Changes::TAKEN, saved & !node.saved != 0);
        if !changes.is_empty() {
            self.allocator.fleet.update(name, |node| {
                node.saved = saved;
                node.offline = offline;
                if let Some(info) = new_facts {
                    node.facts = info.facts.clone();
                }
            });
        }
        changes | self.recount(name)
    }

    pub fn set_taints(&mut self, name: &str, taints: Vec<GpuTaint>) {
        self.allocator.fleet.update(name, |node| node.set_taints(taints));
    }

    /// Sets which GPUs of a node count as reserved, and returns those that did.
    pub fn set_saved(&mut self, name: &str, mut gpus: GpuSet) -> GpuSet {
        self.allocator.fleet.update(name, |node| std::mem::swap(&mut node.saved, &mut gpus));
        gpus
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint(self.undo.len())
    }

    fn change_held(&mut self, node: &Arc<str>, change: impl FnOnce(&mut Vec<HeldPart>)) {
        let mut held = self.pods.on(node).held.clone();
        self.undo.push(Undo::Held(node.clone(), held.clone()));
        change(&mut held);
        self.pods.set_held(node, held);
        self.recount(node);
    }

    /// Tries a pod on a node, with the devices of `placement`.
    pub fn place(&mut self, pod: Arc<PodInfo>, placement: &Placement) {
        let node: Arc<str> = placement.node.as_str().into();
        let claim = pod.version.uid.clone();
        self.undo.push(Undo::Placed(pod.key().clone()));
        self.pods.insert(Placed { pod, node: node.clone() });
        let parts = placement.held().into_iter().map(|(gpu, part)| HeldPart { claim: claim.clone(), gpu, part });
        self.change_held(&node, |held| held.extend(parts));
    }

    /// Tries a node with these devices taken too.
    pub fn hold(&mut self, node: &Arc<str>, parts: &[HeldPart]) {
        if !parts.is_empty() {
            self.change_held(node, |held| held.extend_from_slice(parts));
        }
    }

    /// Tries a node without some of its pods, and without the devices of the claims with these UIDs.
    pub fn remove<'a>(&mut self, node: &Arc<str>, pods: impl IntoIterator<Item = &'a Key>, claims: &[Arc<str>]) {
        for pod in pods {
            self.undo.extend(self.pods.remove(pod).map(Undo::Removed));
        }
        self.undo.push(Undo::Freed(self.pods.freed_claims.len()));
        self.pods.freed_claims.extend_from_slice(claims);
        self.change_held(node, |held| held.retain(|held| !claims.contains(&held.claim)));
    }

    /// Undoes everything that was tried since `checkpoint`. The nodes still count as changed, so no score is stale.
    pub fn rollback(&mut self, checkpoint: Checkpoint) {
        let mut nodes = Vec::new();
        for undo in self.undo.split_off(checkpoint.0).into_iter().rev() {
            match undo {
                Undo::Placed(pod) => drop(self.pods.remove(&pod)),
                Undo::Removed(placed) => self.pods.insert(placed),
                Undo::Freed(before) => self.pods.freed_claims.truncate(before),
                Undo::Held(node, held) => {
                    self.pods.set_held(&node, held);
                    nodes.push(node);
                }
            }
        }
        nodes.dedup();
        for node in nodes {
            self.recount(&node);
        }
    }
}
