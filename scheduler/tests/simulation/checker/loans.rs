//! The invariants of loans that hold at every moment.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use tessera_scheduler::{Version, Writer};

use super::{BLIND_FOR, claims_on, is_guest};
use crate::api::same_pod;
use crate::fleet::Machine;
use crate::kubelet::prepared_claims;
use crate::lending::{can_lend, gpu_of, has_consent};
use crate::objects::{allocated_on, bound_at, claims_of, device_ids, is_lent};
use crate::world::World;

#[derive(Default)]
pub struct Loans {
    /// By node and GPU, when its plugin last reported it.
    lendable_at: RefCell<BTreeMap<(String, String), Duration>>,
    /// The UIDs of the pods that a plugin has refused.
    refused: RefCell<BTreeSet<Option<String>>>,
    /// The UIDs of the pods that Tessera may have left to kube-scheduler.
    delegated: RefCell<BTreeSet<String>>,
}

fn shares_a_gpu(claim: &ResourceClaim, guest: &ResourceClaim) -> bool {
    claim.metadata.uid != guest.metadata.uid && device_ids(claim).iter().any(|device| device.gpu == gpu_of(guest))
}

fn has_owner(world: &World, guest: &Pod) -> bool {
    let mut claims = claims_of(guest).into_iter().flatten().filter_map(|key| world.api.claims.get(&key));
    claims.any(|claim| {
        let neighbours = allocated_on(&claim).map(|node| claims_on(world, node)).unwrap_or_default();
        neighbours.iter().any(|other| !is_lent(other) && shares_a_gpu(other, &claim))
    })
}

impl Loans {
    pub fn note_lendable(&self, world: &World, machine: &Machine, gpu: &str) {
        self.lendable_at.borrow_mut().insert((machine.name.clone(), gpu.into()), world.clock.elapsed());
    }

    /// `known` are the node's other claims that the approving leader has had to count.
    pub fn check_allocation(
        &self,
        world: &World,
        claim: &ResourceClaim,
        machine: &Machine,
        writer: Writer,
        known: &[&Rc<ResourceClaim>],
    ) {
        let name = claim.name_any();
        if let Some(guest) = known.iter().find(|other| is_lent(other) && shares_a_gpu(claim, other)) {
            panic!("{name} is allocated beside the guest {}", guest.name_any());
        }
        if !is_lent(claim) {
            return;
        }
        world.checker.count(|tally| tally.loans += 1);
        let app = world.apps.of_claim(claim);
        let may_borrow = app.is_opportunistic && has_consent(world, &app.namespace);
        assert!(may_borrow && writer == Writer::Tessera, "{name} may not be a guest");
        let reported = self.lendable_at.borrow().get(&(machine.name.clone(), gpu_of(claim))).copied();
        assert!(
            reported.is_some_and(|at| world.clock.elapsed() - at <= BLIND_FOR),
            "{name} gets a GPU that is not idle"
        );
    }

    pub fn note_delegation(&self, pod_uid: &str) {
        self.delegated.borrow_mut().insert(pod_uid.into());
    }

    /// Whether a leader may think that a pod which it has left to kube-scheduler still waits.
    fn may_have_delegated_pod_waiting(&self, world: &World) -> bool {
        let is_long_ago = |at: Duration| at + BLIND_FOR < world.clock.elapsed();
        let pods = world.api.pods.all();
        let long_bound = pods.iter().filter(|pod| bound_at(pod).is_some_and(is_long_ago));
        let long_bound = BTreeSet::from_iter(long_bound.filter_map(|pod| pod.uid()));
        let is_long_gone = |uid: &str| world.api.pods.removed_at(uid).is_some_and(is_long_ago);
        self.delegated.borrow().iter().any(|uid| !long_bound.contains(uid) && !is_long_gone(uid))
    }

    /// Where no pod has a plan to take its place, a guest is evicted only if its plugin has ended or refused it, or if its
    /// owner has gone and a pod waits for kube-scheduler.
    pub fn check_end(&self, world: &World, victims: &[Version]) {
        for pod in victims.iter().filter_map(|victim| same_pod(world, victim).ok()) {
            let is_over =
                world.plugins.eviction_of(world, &pod).is_some() || self.refused.borrow().contains(&pod.uid());
            let is_in_the_way = !has_owner(world, &pod) && self.may_have_delegated_pod_waiting(world);
            assert!(is_guest(world, &pod) && (is_over || is_in_the_way), "needless eviction of {}", pod.name_any());
        }
    }

    pub fn note_refusal(&self, pod: &Pod) {
        self.refused.borrow_mut().insert(pod.uid());
    }

    /// A guest that has not been ended shares its GPU with nothing but one owner that has agreed.
    pub fn check_neighbours(&self, world: &World, machine: &Machine) {
        let mut prepared = prepared_claims(world, &machine.name);
        prepared.retain(|claim| !world.plugins.has_ended(claim));
        for guest in prepared.iter().filter(|claim| is_lent(claim)) {
            let neighbours = Vec::from_iter(prepared.iter().filter(|other| shares_a_gpu(other, guest)));
            let is_right = neighbours.len() <= 1 && neighbours.iter().all(|owner| can_lend(world, owner));
            assert!(is_right, "an ordinary pod shares the GPU of the guest {}", guest.name_any());
        }
    }
}
