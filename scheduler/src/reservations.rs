//! GPUs that take no new work, since a waiting pod is to have them.
//!
//! A large pod would otherwise starve, since each freed GPU would go to the next small pod, and a pod that preempts
//! would lose its room to the victims' replacements. Their reservations have holder claims and a [`ReservationRecord`].
//! A pod that is left to kube-scheduler gets a short one with neither, which only keeps Tessera from giving its GPUs to
//! the next pod. A gang has one reservation for each member.

mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashSet;
use tessera_allocator::{GpuSet, Node};

pub use self::plan::{DisruptionBudgets, Extent, Grounds, Plan};
use crate::admission::Reserved;
use crate::cache::pod::{Owner, PodInfo};
use crate::cache::reservation_record::ReservationRecord;
use crate::cluster::Cluster;
use crate::filters::gpus_of;
use crate::index::Index;
use crate::object::Key;
use crate::request::Precedence;

pub enum Purpose {
    /// The pod has waited long for GPUs to become free together.
    Starving,
    Preempting(Plan),
    /// kube-scheduler is about to allocate the GPUs to the pod.
    Delegated,
    /// An administrator is moving pods off the GPUs.
    ByHand,
}

pub struct Reservation {
    pub node: Arc<str>,
    /// Their device names.
    pub gpus: Vec<String>,
    pub claims: Vec<Key>,
    pub precedence: Precedence,
    /// The gang that the pod starts with.
    pub gang: Option<Key>,
    pub purpose: Purpose,
    pub record: Option<ReservationRecord>,
    /// Whether the watch has shown the record. If so, its absence is an administrator's doing.
    pub is_recorded: bool,
    /// The revisions that the workloads on the node had when it began. The last new pod of a rollout may come only
    /// after all old ones have gone.
    pub revisions: FxHashSet<Arc<Owner>>,
    pub since: Instant,
    pub until: Instant,
}

/// Reserved GPUs that a pod may take.
pub struct OpenGpus {
    pub node: Arc<str>,
    pub gpus: GpuSet,
    pub is_own: bool,
}

#[derive(Default)]
pub struct Reservations {
    by_pod: BTreeMap<Key, Reservation>,
    by_node: Index<Arc<str>, Key>,
    by_gang: Index<Key, Key>,
    by_precedence: BTreeSet<(Precedence, Key)>,
    /// By the UID of each victim, the pods whose plans name it.
    by_victim: Index<Arc<str>, Key>,
    for_starving: usize,
    made: u64,
}

impl Reservation {
    pub fn is_for_starving(&self) -> bool {
        matches!(self.purpose, Purpose::Starving)
    }

    pub fn is_for_starving_alone(&self) -> bool {
        self.is_for_starving() && self.gang.is_none()
    }

    pub fn is_for_delegated(&self) -> bool {
        matches!(self.purpose, Purpose::Delegated)
    }

    pub fn plan(&self) -> Option<&Plan> {
        match &self.purpose {
            Purpose::Preempting(plan) => Some(plan),
            Purpose::Starving | Purpose::Delegated | Purpose::ByHand => None,
        }
    }

    pub fn gpus_on(&self, node: &Node) -> GpuSet {
        let reserved = node.gpus().iter().enumerate().filter(|(_, gpu)| self.gpus.contains(&gpu.name));
        reserved.fold(0, |set, (position, _)| set | 1 << position)
    }
}

impl Reservations {
    pub fn of(&self, pod: &Key) -> Option<&Reservation> {
        self.by_pod.get(pod)
    }

    pub fn all(&self) -> impl Iterator<Item = (&Key, &Reservation)> {
        self.by_pod.iter()
    }

    pub fn on(&self, node: &str) -> impl Iterator<Item = (&Key, &Reservation)> {
        self.by_node.get(node).filter_map(|pod| self.by_pod.get_key_value(pod))
    }

    /// In the order of the pods' names.
    pub fn of_gang(&self, gang: &Key) -> Vec<(&Key, &Reservation)> {
        let mut found = Vec::from_iter(self.by_gang.get(gang).filter_map(|pod| self.by_pod.get_key_value(pod)));
        found.sort_by_key(|(pod, _)| *pod);
        found
    }

    /// The pod for which the pod with this UID is being evicted.
    pub fn preemptor_of(&self, victim: &str) -> Option<&Key> {
        self.by_victim.get(victim).min()
    }

    pub fn plan_of(&self, pod: &Key) -> Option<&Plan> {
        self.of(pod)?.plan()
    }

    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.by_pod.values().filter_map(Reservation::plan)
    }

    pub fn plans_on(&self, node: &str) -> impl Iterator<Item = &Plan> {
        self.on(node).filter_map(|(_, reservation)| reservation.plan())
    }

    /// Replaces the pod's plan, if it has one for the same GPUs and victims. Returns whether it did.
    pub fn renew_plan(&mut self, pod: &Key, plan: &Plan, gpus: &BTreeSet<String>, cluster: &mut Cluster) -> bool {
        let Some(own) = self.by_pod.get_mut(pod) else { return false };
        let Some(old) = own.plan() else { return false };
        if old.victims != plan.victims || old.node != plan.node || !own.gpus.iter().eq(gpus) {
            return false;
        }
        if old.charges != plan.charges {
            cluster.expect(pod, &own.node, plan.charges.clone());
        }
        own.purpose = Purpose::Preempting(plan.clone());
        true
    }

    /// Those for a precedence below this one, lowest first.
    pub fn below(&self, precedence: Precedence) -> impl Iterator<Item = (&Key, &Reservation)> {
        let lower = self.by_precedence.iter().take_while(move |(other, _)| *other < precedence);
        lower.filter_map(|(_, pod)| self.by_pod.get_key_value(pod))
    }

    /// Those of gangs are left out.
    pub fn count_for_starving(&self) -> usize {
        self.for_starving
    }

    /// How many there have been, which tells their records apart.
    pub fn made(&self) -> u64 {
        self.made
    }

    /// The reserved GPUs that a pod may take: its own, those of a lower precedence, and in a rollout those of a
    /// reservation that waits for another of its replicas. The two would otherwise wait for each other.
    pub fn open_to(&self, pod: &PodInfo, precedence: Precedence, cluster: &Cluster) -> Vec<OpenGpus> {
        if self.by_pod.is_empty() {
            return Vec::new();
        }
        let fleet = &cluster.snapshot.allocator.fleet;
        let pods = &cluster.snapshot.pods;
        let is_rolling_out = pods.replicas_with(pod).any(|placed| pod.replaces(&placed.pod));
        let is_new_revision = |old: &Arc<Owner>| pod.owner.as_ref().is_some_and(|own| own.is_other_revision_of(old));
        let beside_replicas = pods.replicas_with(pod).flat_map(|placed| self.on(&placed.node));
        let in_the_way = beside_replicas.filter(|(_, reservation)| {
            if !reservation.is_for_starving() || (!is_rolling_out && !reservation.revisions.iter().any(is_new_revision))
            {
                return false;
            }
            let occupied = gpus_of(&cluster.cache, pods, &reservation.node, |other| pod.is_replica_with(other));
            fleet.node(&reservation.node).is_some_and(|node| reservation.gpus_on(node) & occupied != 0)
        });
        let mut by_node: BTreeMap<&Arc<str>, OpenGpus> = BTreeMap::new();
        let own = self.by_pod.get_key_value(pod.key());
        for (owner, reservation) in own.into_iter().chain(self.below(precedence)).chain(in_the_way) {
            let Some(node) = fleet.node(&reservation.node) else { continue };
            let closed = OpenGpus { node: reservation.node.clone(), gpus: 0, is_own: false };
            let open_gpus = by_node.entry(&reservation.node).or_insert(closed);
            open_gpus.gpus |= reservation.gpus_on(node);
            open_gpus.is_own |= owner == pod.key();
        }
        by_node.into_values().collect()
    }

    fn publish(&self, node: &Arc<str>, cluster: &mut Cluster) {
        let reserved = self.on(node).map(|(_, reservation)| Reserved {
            gpus: reservation.gpus.clone(),
            claims: reservation.claims.clone(),
            is_delegated: reservation.is_for_delegated(),
        });
        cluster.set_reserved(node, reserved.collect());
    }

    fn index(&mut self, pod: &Key, reservation: &Reservation, present: bool) {
        self.by_node.set(reservation.node.clone(), pod, present);
        if let Some(gang) = &reservation.gang {
            self.by_gang.set(gang.clone(), pod, present);
        }
        for victim in reservation.plan().into_iter().flat_map(|plan| &plan.victims) {
            self.by_victim.set(victim.uid.clone(), pod, present);
        }
    }

    pub fn start(&mut self, pod: &Key, reservation: Reservation, cluster: &mut Cluster) {
        self.end(pod, cluster);
        let node = reservation.node.clone();
        self.made += 1;
        if reservation.is_for_starving_alone() {
            self.for_starving += 1;
        }
        self.index(pod, &reservation, true);
        self.by_precedence.insert((reservation.precedence, pod.clone()));
        match &reservation.purpose {
            Purpose::Preempting(plan) => cluster.expect(pod, &node, plan.charges.clone()),
            // It is pinned to the node.
            Purpose::Delegated if reservation.gang.is_some() => cluster.expect(pod, &node, Vec::new()),
            Purpose::Delegated | Purpose::Starving | Purpose::ByHand => {}
        }
        self.by_pod.insert(pod.clone(), reservation);
        self.publish(&node, cluster);
    }

    pub fn end(&mut self, pod: &Key, cluster: &mut Cluster) -> Option<Reservation> {
        let reservation = self.by_pod.remove(pod)?;
        if reservation.is_for_starving_alone() {
            self.for_starving -= 1;
        }
        self.index(pod, &reservation, false);
        self.by_precedence.remove(&(reservation.precedence, pod.clone()));
        cluster.stop_expecting(pod);
        self.publish(&reservation.node, cluster);
        Some(reservation)
    }

    /// Notes that the watch has shown the record of this name.
    pub fn note_recorded(&mut self, name: &str) {
        for reservation in self.by_pod.values_mut() {
            reservation.is_recorded |= reservation.record.as_ref().is_some_and(|record| record.name == name);
        }
    }
}
