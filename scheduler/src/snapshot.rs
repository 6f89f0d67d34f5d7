//! The state that decisions read: where each pod is or is about to be, and what is taken on each node.
//!
//! The scheduler keeps it in step with the cache and the ledger. A decision may try changes of its own with
//! [`Snapshot::place`] and [`Snapshot::remove`], and undoes them with [`Snapshot::rollback`].

mod accounts;
mod domains;
mod loans;
pub mod matcher;
mod placements;

use std::sync::Arc;

use tessera_allocator::policy::Policy;
use tessera_allocator::taints::GpuTaint;
use tessera_allocator::{Allocator, GpuSet, Node, Placement};
use tessera_api::device_id::{DeviceId, Part};
use tessera_api::usage::Usage;

pub use self::accounts::{Account, Accounts, Charge, Excess, Standing};
pub use self::domains::{Domains, Zones};
use self::loans::Loans;
use self::matcher::Matcher;
pub use self::placements::{HeldPart, Placed, Placements};
use crate::cache::budgets::{Amount, ONE_GPU, amount};
use crate::cache::claims::Tenure;
use crate::cache::nodes::NodeRecord;
use crate::cache::pod::PodInfo;
use crate::changes::Changes;
use crate::object::Key;

enum Undo {
    Placed(Key),
    Removed(Placed),
    /// With how many claims had been freed before.
    Freed(usize),
    Held(Arc<str>, Vec<HeldPart>),
    Reserved(Arc<str>, GpuSet),
    Nominated(Arc<str>, Arc<PodInfo>, Vec<Charge>),
}

/// A device that the ledger has given to a claim.
pub struct HeldDevice {
    /// The claim's UID.
    pub claim: Arc<str>,
    pub key: Key,
    pub device: DeviceId,
    pub tenure: Tenure,
}

/// A point in the undo log.
#[must_use]
pub struct Checkpoint(usize);

pub struct Snapshot {
    /// The nodes that have GPUs.
    pub allocator: Allocator,
    pub pods: Placements,
    /// No trial changes these.
    pub loans: Loans,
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

fn charge_on(node: &Node, gpu: usize, part: Part, namespace: &str, accounts: &Accounts) -> Option<Charge> {
    accounts.charge(namespace, &node.gpus()[gpu].product_name, amount(node.size_of(gpu, part)))
}

/// The node's models, each with how much of it can be used.
fn models_of(node: &Node, is_online: bool, accounts: &mut Accounts) -> Vec<(u32, Amount)> {
    let mut models: Vec<(u32, Amount)> = Vec::new();
    for gpu in node.gpus() {
        let model = accounts.add_model(&gpu.product_name);
        let usable = if is_online && gpu.unhealthy.is_none() && !gpu.is_excluded() { ONE_GPU } else { 0 };
        match models.last_mut() {
            Some((last, sum)) if *last == model => *sum += usable,
            _ => models.push((model, usable)),
        }
    }
    models
}

impl Snapshot {
    pub fn new(policy: Policy) -> Snapshot {
        Snapshot {
            allocator: Allocator::new(policy),
            pods: Placements::default(),
            loans: Loans::default(),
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

    /// Brings one node in step. `reserved` names GPUs.
    pub fn sync_node(
        &mut self,
        name: &Arc<str>,
        record: Option<&NodeRecord>,
        held: &[HeldDevice],
        reserved: &[&String],
    ) -> Changes {
        let Some(node) = self.allocator.fleet.node(name) else {
            self.pods.set_held(name, Vec::new());
            self.pods.set_models(name, Vec::new());
            return Changes::empty();
        };
        let offline = record.map_or_else(|| NodeRecord::default().offline(), NodeRecord::offline);
        if self.pods.accounts.are_kept() {
            let models = models_of(node, offline.is_none(), &mut self.pods.accounts);
            self.pods.set_models(name, models);
        }
        let parts = held.iter().filter_map(|HeldDevice { claim, key, device, tenure }| {
            let gpu = node.gpu_of(device)?;
            let charge = match tenure {
                Tenure::Own => charge_on(node, gpu, device.part, key.namespace(), &self.pods.accounts),
                Tenure::Lent => None,
            };
            Some(HeldPart {
                claim: claim.clone(),
                gpu,
                part: device.part,
                tenure: *tenure,
                charge: charge.map(Box::new),
            })
        });
        let mut parts = Vec::from_iter(parts);
        parts.shrink_to_fit();
        self.pods.set_held(name, parts);

        let positions = node.gpus().iter().enumerate().filter(|(_, gpu)| reserved.contains(&&gpu.name));
        let reserved_gpus = positions.fold(0, |set: GpuSet, (position, _)| set | 1 << position);
        let new_facts = record.and_then(|record| record.info.as_ref()).filter(|info| info.facts != node.facts);
        let mut changes = Changes::empty();
        changes.set(Changes::NODES, new_facts.is_some() || offline != node.offline);
        changes.set(Changes::ROOM, node.saved & !reserved_gpus != 0);
        changes.set(Changes::TAKEN, reserved_gpus & !node.saved != 0);
        if !changes.is_empty() {
            self.allocator.fleet.update(name, |node| {
                node.saved = reserved_gpus;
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
    pub fn set_reserved_gpus(&mut self, name: &str, mut gpus: GpuSet) -> GpuSet {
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

    /// What a placement would cost a namespace. It is nothing while no accounts are kept.
    pub fn charges(&self, namespace: &str, placement: &Placement) -> Vec<Charge> {
        let Some(node) = self.allocator.fleet.node(&placement.node) else { return Vec::new() };
        let parts = placement.held().into_iter();
        parts.filter_map(|(gpu, part)| charge_on(node, gpu, part, namespace, &self.pods.accounts)).collect()
    }

    /// Whether the budgets let a pod have a placement.
    pub fn check_budgets(&self, pod: &Key, placement: &Placement) -> Result<Standing, Excess<'_>> {
        if !self.pods.accounts.are_kept() {
            return Ok(Standing::Unguaranteed);
        }
        self.pods.accounts.check_all(&self.charges(pod.namespace(), placement), &self.pods.promised_to_others(pod))
    }

    /// Tries a pod on a node, with the devices of `placement`.
    pub fn place(&mut self, pod: Arc<PodInfo>, placement: &Placement) {
        let mut charges = self.charges(pod.key().namespace(), placement).into_iter();
        let claim = &pod.version.uid;
        let parts = placement.held().into_iter();
        let parts = parts.map(|(gpu, part)| HeldPart {
            claim: claim.clone(),
            gpu,
            part,
            tenure: Tenure::Own,
            charge: charges.next().map(Box::new),
        });
        self.place_with(pod.clone(), &placement.node.as_str().into(), parts);
    }

    /// The same with these devices, which may be none.
    pub fn place_with(&mut self, pod: Arc<PodInfo>, node: &Arc<str>, parts: impl IntoIterator<Item = HeldPart>) {
        self.undo.push(Undo::Placed(pod.key().clone()));
        self.pods.insert(Placed { pod, node: node.clone() });
        self.change_held(node, |held| held.extend(parts));
    }

    /// Tries a node with these devices taken too. Those of a claim that has some there are left out.
    pub fn hold(&mut self, node: &Arc<str>, parts: &[HeldPart]) {
        let is_new = |part: &&HeldPart| self.pods.on(node).held.iter().all(|held| held.claim != part.claim);
        let parts = Vec::from_iter(parts.iter().filter(is_new).cloned());
        if !parts.is_empty() {
            self.change_held(node, |held| held.extend(parts));
        }
    }

    /// Tries a node on which these GPUs are not reserved.
    pub fn open(&mut self, node: &Arc<str>, gpus: GpuSet) {
        let Some(reserved_gpus) = self.allocator.fleet.node(node).map(|node| node.saved) else { return };
        if reserved_gpus & gpus != 0 {
            self.set_reserved_gpus(node, reserved_gpus & !gpus);
            self.undo.push(Undo::Reserved(node.clone(), reserved_gpus));
        }
    }

    /// Tries a node on which no room is kept for this pod, apart from GPUs.
    pub fn withdraw(&mut self, node: &Arc<str>, pod: &Key) {
        if let Some(nominated) = self.pods.on(node).nominated.iter().find(|other| other.key() == pod).cloned() {
            self.pods.set_nominated(node, pod, None);
            let promised = self.pods.set_promise(pod, Vec::new());
            self.undo.push(Undo::Nominated(node.clone(), nominated, promised));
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
                Undo::Placed(pod) => {
                    self.pods.remove(&pod);
                }
                Undo::Removed(placed) => self.pods.insert(placed),
                Undo::Freed(before) => self.pods.freed_claims.truncate(before),
                Undo::Held(node, held) => {
                    self.pods.set_held(&node, held);
                    nodes.push(node);
                }
                Undo::Reserved(node, gpus) => {
                    self.set_reserved_gpus(&node, gpus);
                }
                Undo::Nominated(node, pod, promised) => {
                    self.pods.set_promise(pod.key(), promised);
                    self.pods.set_nominated(&node, &pod.key().clone(), Some(pod));
                }
            }
        }
        nodes.dedup();
        for node in nodes {
            self.recount(&node);
        }
    }
}
