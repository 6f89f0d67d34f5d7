//! The pods that are bound or allocated, by node and by everything that a filter looks them up by.
//!
//! With these indexes a filter's work grows with the pods that it matches, and not with the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tessera_allocator::pod::Amounts;
use tessera_api::device_id::Part;

use super::accounts::{Accounts, Charge};
use crate::cache::budgets::Amount;
use crate::cache::claims::Tenure;
use crate::cache::pod::{PodInfo, Term};
use crate::cache::selector::Selector;
use crate::index::Index;
use crate::object::Key;

#[derive(Clone)]
pub struct Placed {
    pub pod: Arc<PodInfo>,
    pub node: Arc<str>,
}

/// A part of a GPU that a claim has.
#[derive(Clone)]
pub struct HeldPart {
    /// The claim's UID.
    pub claim: Arc<str>,
    /// The GPU's position on its node.
    pub gpu: usize,
    pub part: Part,
    pub tenure: Tenure,
    /// `None` while no accounts are kept. Boxed, since then it takes less memory.
    pub charge: Option<Box<Charge>>,
}

/// What is on one node.
#[derive(Default)]
pub struct Occupancy {
    pub pods: Vec<Arc<PodInfo>>,
    pub requested: Amounts,
    pub held: Vec<HeldPart>,
    /// Pods for which kube-scheduler or Tessera is preempting here. They are not among `pods`.
    pub nominated: Vec<Arc<PodInfo>>,
}

static VACANT: LazyLock<Occupancy> = LazyLock::new(Occupancy::default);

#[derive(Default)]
pub struct Placements {
    by_key: FxHashMap<Key, Placed>,
    by_node: FxHashMap<Arc<str>, Occupancy>,
    /// By [`slot`], each pod under its namespace and under each of its labels.
    by_label: Index<u64, Key>,
    /// By [`slot`], each pod under what its affinity terms look for.
    by_term: Index<u64, Key>,
    by_owner: Index<Key, Key>,
    by_volume_claim: Index<Key, Key>,
    unbound: BTreeSet<Key>,
    /// How many pods have each priority.
    priorities: BTreeMap<i32, usize>,
    /// The UIDs of the claims that a trial does without.
    pub freed_claims: Vec<Arc<str>>,
    /// How many pods may be moved.
    movable: usize,
    /// These follow what is held. The next two are empty while none are kept.
    pub accounts: Accounts,
    /// By node, its models of GPU and how much of each can be used.
    models: FxHashMap<Arc<str>, Vec<(u32, Amount)>>,
    /// What the pods that Tessera makes room for will add to the accounts.
    promises: BTreeMap<Key, Vec<Charge>>,
}

/// A place in an index. `None` stands for any namespace, or for any labels. Two places may collide, since whatever is
/// found is matched again.
fn slot(namespace: Option<&str>, label: Option<(&str, &str)>) -> u64 {
    FxBuildHasher.hash_one((namespace, label))
}

fn label_slots<'a>(pod: &'a PodInfo, namespace: Option<&'a str>) -> impl Iterator<Item = u64> {
    let labels = pod.labels.iter().map(Some);
    labels.chain([None]).map(move |label| slot(namespace, label))
}

/// Every pod that `term` matches has one of these among its [`label_slots`].
fn term_slots(term: &Term) -> Vec<u64> {
    let Some(selector) = &term.selector else { return Vec::new() };
    let namespaces: Vec<Option<&str>> = match term.namespaces.selector {
        Some(_) => vec![None],
        None => term.namespaces.named.iter().map(|name| Some(name.as_str())).collect(),
    };
    let labels: Vec<Option<(&str, &str)>> = match selector.required_labels().next() {
        Some((key, values)) => values.into_iter().map(|value| Some((key, value))).collect(),
        None => vec![None],
    };
    namespaces.iter().flat_map(|&namespace| labels.iter().map(move |&label| slot(namespace, label))).collect()
}

impl Placements {
    pub fn get(&self, pod: &Key) -> Option<&Placed> {
        self.by_key.get(pod)
    }

    pub fn on(&self, node: &str) -> &Occupancy {
        self.by_node.get(node).unwrap_or(&VACANT)
    }

    fn change_node(&mut self, node: &Arc<str>, change: impl FnOnce(&mut Occupancy)) {
        let occupancy = self.by_node.entry(node.clone()).or_default();
        change(occupancy);
        if occupancy.pods.is_empty() && occupancy.held.is_empty() && occupancy.nominated.is_empty() {
            self.by_node.remove(node);
        }
    }

    pub fn set_held(&mut self, node: &Arc<str>, held: Vec<HeldPart>) {
        if self.accounts.are_kept() {
            let before = self.by_node.get(node).map_or(&[][..], |occupancy| &occupancy.held);
            for (parts, sign) in [(before, -1), (&held[..], 1)] {
                for charge in parts.iter().filter_map(|part| part.charge.as_deref()) {
                    self.accounts.count(*charge, sign);
                }
            }
        }
        self.change_node(node, |occupancy| occupancy.held = held);
    }

    /// Starts the accounts anew. Every node has to be counted again.
    pub fn reset_accounts(&mut self, accounts: Accounts) {
        for held in self.by_node.values_mut().flat_map(|occupancy| &mut occupancy.held) {
            held.charge = None;
        }
        self.models.clear();
        self.promises.clear();
        self.accounts = accounts;
    }

    pub fn set_models(&mut self, node: &Arc<str>, models: Vec<(u32, Amount)>) {
        for (model, amount) in self.models.remove(node).unwrap_or_default() {
            self.accounts.add_capacity(model, -amount);
        }
        for &(model, amount) in &models {
            self.accounts.add_capacity(model, amount);
        }
        if !models.is_empty() {
            self.models.insert(node.clone(), models);
        }
    }

    pub fn models_on(&self, node: &str) -> &[(u32, Amount)] {
        self.models.get(node).map_or(&[], Vec::as_slice)
    }

    /// Returns what was promised before.
    pub fn set_promise(&mut self, pod: &Key, charges: Vec<Charge>) -> Vec<Charge> {
        let before =
            if charges.is_empty() { self.promises.remove(pod) } else { self.promises.insert(pod.clone(), charges) };
        before.unwrap_or_default()
    }

    pub fn promised_to_others(&self, pod: &Key) -> Vec<Charge> {
        self.promises.iter().filter(|(other, _)| *other != pod).flat_map(|(_, charges)| charges).copied().collect()
    }

    pub fn has_movable_pods(&self) -> bool {
        self.movable > 0
    }

    pub fn in_namespace<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Placed> {
        let found = self.by_label.get(&slot(Some(namespace), None)).filter_map(|key| self.by_key.get(key));
        found.filter(move |placed| placed.pod.key().namespace() == namespace)
    }

    pub fn set_nominated(&mut self, node: &Arc<str>, key: &Key, pod: Option<Arc<PodInfo>>) {
        self.change_node(node, |occupancy| {
            occupancy.nominated.retain(|other| other.key() != key);
            occupancy.nominated.extend(pod);
        });
    }

    fn index(&mut self, pod: &PodInfo, present: bool) {
        let key = pod.key();
        for slot in label_slots(pod, Some(key.namespace())) {
            self.by_label.set(slot, key, present);
        }
        for slot in pod.affinity.iter().flat_map(|affinity| affinity.terms()).flat_map(term_slots) {
            self.by_term.set(slot, key, present);
        }
        if let Some(owner) = &pod.owner {
            self.by_owner.set(owner.key.clone(), key, present);
        }
        for claim in pod.volume_claims() {
            self.by_volume_claim.set(claim.clone(), key, present);
        }
        if present && pod.node.is_none() {
            self.unbound.insert(key.clone());
        } else {
            self.unbound.remove(key);
        }
        if pod.movable.is_some() {
            self.movable = if present { self.movable + 1 } else { self.movable - 1 };
        }
        let count = self.priorities.entry(pod.priority).or_default();
        *count = if present { *count + 1 } else { *count - 1 };
        if *count == 0 {
            self.priorities.remove(&pod.priority);
        }
    }

    /// The pod must not be placed already.
    pub fn insert(&mut self, placed: Placed) {
        let pod = &placed.pod;
        self.index(pod, true);
        self.change_node(&placed.node, |occupancy| {
            occupancy.requested = std::mem::take(&mut occupancy.requested).combine(&pod.requests, i64::saturating_add);
            occupancy.pods.push(pod.clone());
        });
        self.by_key.insert(pod.key().clone(), placed);
    }

    pub fn remove(&mut self, key: &Key) -> Option<Placed> {
        let placed = self.by_key.remove(key)?;
        let pod = &placed.pod;
        self.index(pod, false);
        self.change_node(&placed.node, |occupancy| {
            occupancy.requested = std::mem::take(&mut occupancy.requested).combine(&pod.requests, i64::saturating_sub);
            occupancy.pods.retain(|other| !Arc::ptr_eq(other, pod));
        });
        Some(placed)
    }

    /// The pods of a namespace that `selector` matches.
    pub fn matching<'a>(&'a self, namespace: &'a str, selector: &'a Selector) -> impl Iterator<Item = &'a Placed> {
        let slots_of = |(key, values): (&str, Vec<&str>)| {
            Vec::from_iter(values.into_iter().map(|value| slot(Some(namespace), Some((key, value)))))
        };
        let size = |slots: &Vec<u64>| slots.iter().map(|slot| self.by_label.count(slot)).sum::<usize>();
        let rarest = selector.required_labels().map(slots_of).min_by_key(size);
        let slots = rarest.unwrap_or_else(|| vec![slot(Some(namespace), None)]);
        let found = slots.into_iter().flat_map(|slot| self.by_label.get(&slot)).filter_map(|key| self.by_key.get(key));
        found.filter(move |placed| placed.pod.key().namespace() == namespace && selector.matches(&*placed.pod.labels))
    }

    /// The pods that have an affinity term which may match `pod`, each once.
    pub fn with_terms_about(&self, pod: &PodInfo) -> impl Iterator<Item = &Placed> {
        let mut keys: FxHashSet<&Key> = FxHashSet::default();
        if !self.by_term.is_empty() {
            let slots = label_slots(pod, Some(pod.key().namespace())).chain(label_slots(pod, None));
            keys.extend(slots.flat_map(|slot| self.by_term.get(&slot)));
        }
        keys.into_iter().filter_map(|key| self.by_key.get(key))
    }

    /// The other replicas of the pod's workload.
    pub fn replicas_with<'a>(&'a self, pod: &'a PodInfo) -> impl Iterator<Item = &'a Placed> {
        let keys = pod.owner.iter().flat_map(|owner| self.by_owner.get(&owner.key));
        keys.filter_map(|key| self.by_key.get(key)).filter(|placed| pod.is_replica_with(&placed.pod))
    }

    pub fn is_volume_claim_used(&self, claim: &Key) -> bool {
        self.by_volume_claim.count(claim) > 0
    }

    /// The pods that are allocated and that kube-scheduler has yet to bind.
    pub fn unbound(&self) -> impl Iterator<Item = &Placed> {
        self.unbound.iter().filter_map(|key| self.by_key.get(key))
    }

    pub fn has_priority_below(&self, priority: i32) -> bool {
        self.priorities.first_key_value().is_some_and(|(lowest, _)| *lowest < priority)
    }
}
