//! The cache, the ledger and the snapshot, and what keeps the three in step.

mod holders;
mod learn;
pub mod lookup;

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{Catalog, Footprint, PodRequest};

use self::holders::Holders;
use crate::admission::{Admission, Reserved, Turns};
use crate::cache::ClusterCache;
use crate::cache::budgets::Teams;
use crate::cache::claims::{Reach, ReservedFor, is_foreign};
use crate::cache::nodes::NodeRecord;
use crate::cache::pod::{Gate, Pending, PodInfo};
use crate::cache::taint_rules::taints_on;
use crate::changes::Changes;
use crate::ledger::{HoldState, Ledger, NodeView};
use crate::object::Key;
use crate::quota::Quotas;
use crate::settings::Settings;
use crate::snapshot::{Accounts, Charge, HeldDevice, Placed, Snapshot};

/// Past this many moved pods, every waiting pod that cares about other pods is woken.
const MAX_MOVED: usize = 64;
const MAX_FOOTPRINTS: usize = 4_096;

/// What has happened since the queue last looked.
#[derive(Default)]
pub struct News {
    pub changes: Changes,
    /// The unbound pods that have changed or gone, or whose claims have.
    pub pods: BTreeSet<Key>,
    /// The pods that came to a node, left one, or changed there.
    pub moved: Vec<Arc<PodInfo>>,
    /// The gangs that have lost a member, or one of whose members has been bound or has succeeded.
    pub gangs: BTreeSet<Key>,
}

impl News {
    pub fn add_moved(&mut self, pod: Arc<PodInfo>) {
        if self.moved.len() < MAX_MOVED {
            self.moved.push(pod);
        } else {
            self.changes |= Changes::PODS;
        }
    }
}

/// All that a replica knows of the cluster, whether or not it leads.
pub struct Cluster {
    pub settings: Arc<Settings>,
    pub admission: Admission,
    pub catalog: Catalog,
    pub cache: ClusterCache,
    pub snapshot: Snapshot,
    pub quotas: Quotas,
    pub holders: Holders,
    /// By pod, the node on which Tessera keeps room for it, and what the pod will add to the accounts.
    expected: FxHashMap<Key, (Arc<str>, Vec<Charge>)>,
    /// What recent requests take of each model of GPU. That holds until a node changes.
    footprints: FxHashMap<PodRequest, Arc<[Footprint]>>,
    /// Whether a budget or a namespace has changed since the teams were made.
    pub has_stale_teams: bool,
    pub news: News,
    /// The nodes whose part of the snapshot is out of date.
    pub stale_nodes: BTreeSet<Arc<str>>,
    /// Bound pods that the placement policy has yet to learn from.
    pub unlearned: BTreeSet<Key>,
    /// Unbound pods that it has learned from.
    pub learned: FxHashSet<Key>,
    pub scheduler_refusals: u64,
    /// How many tickets have been given out, in all terms as the leader.
    pub tickets: u64,
}

/// The node that an unbound pod is about to be bound to, if its claims say so.
fn allocated_node(pod: &PodInfo, cache: &ClusterCache, catalog: &Catalog, ledger: &Ledger) -> Option<Arc<str>> {
    let pending = pod.pending.as_ref().filter(|pending| pending.claims_named && pending.gate != Gate::Others)?;
    let mut node = None;
    let mut was_chosen_for_it = false;
    for key in &pod.claims {
        let claim = cache.claims.get(key)?;
        match (&claim.reach, ledger.holds_of(&claim.version.uid).last()) {
            (Some(Reach::Node(name)), _) => {
                node = Some(name.clone());
                was_chosen_for_it |= claim.is_revocable_for(&pod.version)
                    || claim.reserved_for == ReservedFor::One(pod.version.uid.clone());
            }
            (Some(_), _) => {}
            (None, Some((_, name))) => {
                node = Some(name.clone());
                was_chosen_for_it = true;
            }
            (None, None) if is_foreign(claim, catalog) => {}
            (None, None) => return None,
        }
    }
    // A pod that only joins others on a claim takes nothing from a node that has no room for it.
    if was_chosen_for_it || pending.unschedulable.is_none() { node } else { None }
}

impl Cluster {
    pub fn new(settings: Arc<Settings>) -> Cluster {
        Cluster {
            admission: Admission::new(settings.clone()),
            catalog: Catalog::default(),
            cache: ClusterCache::default(),
            snapshot: Snapshot::new(settings.policy.clone()),
            quotas: Quotas::default(),
            holders: Holders::default(),
            expected: FxHashMap::default(),
            footprints: FxHashMap::default(),
            has_stale_teams: false,
            news: News::default(),
            stale_nodes: BTreeSet::new(),
            unlearned: BTreeSet::new(),
            learned: FxHashSet::default(),
            scheduler_refusals: 0,
            tickets: 0,
            settings,
        }
    }

    pub fn has_all_claims(&self, pod: &PodInfo, pending: &Pending) -> bool {
        let exists = |key: &Key| self.cache.claims.get(key).is_some_and(|claim| !claim.deleting);
        pending.claims_named && pod.claims.iter().all(exists)
    }

    pub fn change_node(&mut self, name: &str, change: impl FnOnce(&mut NodeRecord)) {
        self.cache.nodes.change(name, change);
        self.stale_nodes.insert(name.into());
    }

    /// Stores or removes a pod.
    pub fn set_pod(&mut self, key: &Key, pod: Option<Arc<PodInfo>>) {
        let is_pending = pod.as_ref().is_some_and(|pod| pod.pending.is_some());
        let old = self.cache.set_pod(key, pod);
        if let Some(member) = old.as_ref().and_then(|old| old.gang.as_ref())
            && !is_pending
            && self.cache.gangs.unsettled.contains(&member.gang)
        {
            self.news.gangs.insert(member.gang.clone());
        }
        let old_pending = old.as_ref().and_then(|old| old.pending.as_ref());
        if is_pending || old_pending.is_some() {
            self.news.pods.insert(key.clone());
        }
        if let Some(node) = old_pending.and_then(|pending| pending.nominated.as_ref()) {
            self.snapshot.pods.set_nominated(node, key, None);
            let nominated = self.cache.pods.get(key).and_then(|pod| pod.pending.as_ref()?.nominated.as_ref());
            if nominated != Some(node) {
                self.news.changes |= Changes::ROOM;
            }
        }
        self.place_pod(key);
    }

    /// Puts a pod where it is bound or allocated, and takes it off any other node.
    fn place_pod(&mut self, key: &Key) {
        let pod = self.cache.pods.get(key);
        let new = pod.and_then(|pod| {
            let allocated = || allocated_node(pod, &self.cache, &self.catalog, &self.admission.lock().ledger);
            Some(Placed { node: pod.node.clone().or_else(allocated)?, pod: pod.clone() })
        });
        if let Some(node) = pod.and_then(|pod| pod.pending.as_ref()?.nominated.as_ref()) {
            let is_only_nominated = new.is_none();
            self.snapshot.pods.set_nominated(node, key, if is_only_nominated { pod.cloned() } else { None });
            if !is_only_nominated {
                self.news.changes |= Changes::ROOM;
            }
        }
        if let Some((node, charges)) = self.expected.get(key) {
            self.snapshot.pods.set_nominated(node, key, if new.is_none() { pod.cloned() } else { None });
            self.snapshot.pods.set_promise(key, if new.is_none() { charges.clone() } else { Vec::new() });
        }
        let old = self.snapshot.pods.remove(key);
        let is_unchanged = match (&old, &new) {
            (Some(old), Some(new)) => old.node == new.node && old.pod.looks_like(&new.pod),
            _ => false,
        };
        if !is_unchanged {
            for placed in old.iter().chain(&new) {
                self.stale_nodes.insert(placed.node.clone());
                self.news.add_moved(placed.pod.clone());
            }
            // Another pod may take its place before the next count, which would then show no change.
            if let Some(old) = &old
                && new.as_ref().is_none_or(|new| new.node != old.node)
                && self.snapshot.allocator.fleet.node(&old.node).is_some()
            {
                self.news.changes |= Changes::ROOM;
            }
        }
        if let Some(new) = new {
            self.snapshot.pods.insert(new);
        }
    }

    /// Keeps CPU, memory and ports on a node for this pod, from pods that are no more important. Its `charges` count
    /// against the budgets of all other pods.
    pub fn expect(&mut self, pod: &Key, node: &Arc<str>, charges: Vec<Charge>) {
        self.stop_expecting(pod);
        self.expected.insert(pod.clone(), (node.clone(), charges));
        self.news.changes |= Changes::TAKEN;
        self.place_pod(pod);
    }

    pub fn stop_expecting(&mut self, pod: &Key) {
        if let Some((node, _)) = self.expected.remove(pod) {
            self.snapshot.pods.set_nominated(&node, pod, None);
            self.snapshot.pods.set_promise(pod, Vec::new());
            self.news.changes |= Changes::ROOM;
            self.place_pod(pod);
        }
    }

    /// What a request takes of each model of GPU.
    pub fn footprints(
        &mut self,
        pod_request: &PodRequest,
        budget: &mut Budget,
    ) -> Result<Arc<[Footprint]>, Unfinished> {
        if let Some(known) = self.footprints.get(pod_request) {
            return Ok(known.clone());
        }
        let footprints: Arc<[Footprint]> = self.snapshot.allocator.footprints(pod_request, budget)?.into();
        self.footprints.insert(pod_request.clone(), footprints.clone());
        Ok(footprints)
    }

    /// Notes that the unbound pods that use a claim need another look.
    pub fn note_changed_users(&mut self, claim: &Key) {
        for pod in Vec::from_iter(self.cache.users.get(claim).cloned()) {
            self.place_pod(&pod);
            self.news.pods.insert(pod);
        }
    }

    /// Sets the reservations of a node.
    pub fn set_reserved(&mut self, node: &Arc<str>, reserved: Vec<Reserved>) {
        let turns = &mut self.admission.lock().turns;
        if reserved.is_empty() {
            turns.reserved.remove(node);
        } else {
            turns.reserved.insert(node.clone(), reserved);
        }
        self.stale_nodes.insert(node.clone());
    }

    /// Works out anew which devices of a node DeviceTaintRules taint.
    pub fn apply_taint_rules(&mut self, name: &str) {
        if let Some(node) = self.snapshot.allocator.fleet.node(name) {
            let taints = taints_on(node, &self.cache.taint_rules, &mut self.catalog);
            self.snapshot.set_taints(name, taints);
        }
    }

    fn sync_node(&mut self, name: &Arc<str>) {
        let record = self.cache.nodes.record(name);
        let mut state = self.admission.lock();
        let held = Vec::from_iter(state.ledger.on(name).filter_map(|hold| {
            let key = state.ledger.key_of(&hold.claim)?.clone();
            Some(HeldDevice { claim: hold.claim.clone(), key, device: hold.device.clone(), tenure: hold.tenure })
        }));
        let reservations = state.turns.reserved.get(name).map_or(&[][..], Vec::as_slice);
        let reserved = Vec::from_iter(reservations.iter().flat_map(|reserved| &reserved.gpus));
        self.news.changes |= self.snapshot.sync_node(name, record, &held, &reserved);

        let node = self.snapshot.allocator.fleet.node(name);
        let needed = holders::needed(node, &held, reservations);
        self.holders.set_needed(name, needed, record);
        let lendable = record.map(|record| record.lendable.clone()).unwrap_or_default();
        match node {
            Some(node) => {
                let view = NodeView { gpus: node.shared_gpus(), offline: node.offline.clone(), lendable };
                state.ledger.nodes.insert(name.clone(), view)
            }
            None => state.ledger.nodes.remove(name),
        };
        let can_be_lent = |gpu: &str| state.ledger.admits_guest(name, gpu, None);
        self.news.changes |= self.snapshot.loans.sync_node(name, node, &self.snapshot.pods.on(name).held, can_be_lent);
    }

    /// Starts the accounts anew if the teams have changed. Returns whether they have.
    fn sync_teams(&mut self) -> bool {
        if !self.has_stale_teams {
            return false;
        }
        self.has_stale_teams = false;
        let teams = Teams::of(&self.cache.budgets, &self.cache.namespaces);
        if teams == *self.snapshot.pods.accounts.teams {
            return false;
        }
        self.snapshot.pods.reset_accounts(Accounts::new(teams));
        for (_, charges) in self.expected.values_mut() {
            charges.clear();
        }
        self.stale_nodes.extend(self.snapshot.allocator.fleet.nodes().map(|node| node.name.as_str().into()));
        self.news.changes |= Changes::NODES | Changes::ROOM;
        true
    }

    /// Brings the snapshot in step with the cache and the ledger.
    pub fn sync(&mut self) {
        let has_new_teams = self.sync_teams();
        let changed = {
            let ledger = &mut self.admission.lock().ledger;
            // A webhook does not know the cache, so it may approve a write that the watch has already shown to be over.
            let outdated = ledger.approvals().filter(|version| self.cache.claims.is_outdated(version));
            for claim in Vec::from_iter(outdated.cloned()) {
                ledger.release(&claim.uid, |state| matches!(state, HoldState::Approved(_)));
            }
            ledger.take_changed()
        };
        for claim in &changed.claims {
            self.note_changed_users(claim);
        }
        self.stale_nodes.extend(changed.nodes);
        let has_new_totals = !self.stale_nodes.is_empty() && self.snapshot.pods.accounts.are_kept();
        for node in std::mem::take(&mut self.stale_nodes) {
            self.sync_node(&node);
        }
        if has_new_teams || has_new_totals {
            let mut state = self.admission.lock();
            // Otherwise the webhook has counted an approval that these totals lack. The next sync has it.
            if has_new_teams || state.ledger.is_seen() {
                state.accounts = self.snapshot.pods.accounts.clone();
            }
        }
        if self.news.changes.contains(Changes::NODES) || self.footprints.len() > MAX_FOOTPRINTS {
            self.footprints.clear();
        }
    }

    /// Undoes what only a leader enters: its assumed holds, its reservations and its queue's order.
    pub fn drop_plans(&mut self) {
        for pod in Vec::from_iter(self.expected.keys().cloned()) {
            self.stop_expecting(&pod);
        }
        let mut state = self.admission.lock();
        state.ledger.release_assumed();
        self.stale_nodes.extend(state.turns.reserved.keys().cloned());
        state.turns = Turns::default();
    }
}
