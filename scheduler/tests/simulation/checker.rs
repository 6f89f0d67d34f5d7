//! The invariants that hold at every moment. Those of a cluster at rest are in `rest`.

mod budgets;
mod gangs;
mod loans;
mod preemptions;
pub mod rest;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;
use std::rc::Rc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use tessera_api::device_id::Part;
use tessera_api::gpunode::Gpu;
use tessera_scheduler::{Obstacle, QueuedEvent, Writer};

use self::budgets::Budgets;
use self::gangs::Gangs;
use self::loans::Loans;
use self::preemptions::Preemptions;
use crate::fleet::{Machine, can_coexist, candidates};
use crate::kubelet::prepared_claims;
use crate::objects::{allocated_on, claims_of, device_ids, is_holder, is_lent, is_running};
use crate::world::World;

/// Longer than the slowest write and the longest stall of a watch together.
const BLIND_FOR: Duration = Duration::from_secs(45);
/// A decision may not have known of a change this long before it: the longest stall of a watch, and the slowest write.
const UNSEEN_FOR: Duration = Duration::from_secs(30);

/// What has happened, which shows that the runs meet what they are meant to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub claims: u64,
    pub allocated_by_tessera: u64,
    pub allocated_by_kube_scheduler: u64,
    /// Allocations that kube-scheduler erased.
    pub erased: u64,
    pub pods_started: u64,
    pub reservations: u64,
    pub faulty_requests: u64,
    pub stalled_watches: u64,
    pub failovers: u64,
    /// Allocations that overlapped one which no single leader had checked with them. Only one of the two may start.
    pub unchecked_overlaps: u64,
    pub evictions: u64,
    pub victims: u64,
    /// How often a pod chose victims again, since the cluster had changed.
    pub second_preemptions: u64,
    /// Evictions that the API server refused, since Tessera's view of a disruption budget was behind.
    pub evictions_against_budgets: u64,
    /// Victims that only a guarantee could take.
    pub reclaimed: u64,
    pub deleted_after_grace: u64,
    pub members_started: u64,
    /// How often the rest of a gang was evicted.
    pub gangs_ended: u64,
    pub loans: u64,
    /// Guests that were evicted for an ordinary pod.
    pub guests_displaced: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Tally) {
        self.claims += other.claims;
        self.allocated_by_tessera += other.allocated_by_tessera;
        self.allocated_by_kube_scheduler += other.allocated_by_kube_scheduler;
        self.erased += other.erased;
        self.pods_started += other.pods_started;
        self.reservations += other.reservations;
        self.faulty_requests += other.faulty_requests;
        self.stalled_watches += other.stalled_watches;
        self.failovers += other.failovers;
        self.unchecked_overlaps += other.unchecked_overlaps;
        self.evictions += other.evictions;
        self.victims += other.victims;
        self.second_preemptions += other.second_preemptions;
        self.evictions_against_budgets += other.evictions_against_budgets;
        self.reclaimed += other.reclaimed;
        self.deleted_after_grace += other.deleted_after_grace;
        self.members_started += other.members_started;
        self.gangs_ended += other.gangs_ended;
        self.loans += other.loans;
        self.guests_displaced += other.guests_displaced;
    }
}

/// How a claim's allocation was admitted.
struct Admitted {
    at: Duration,
    /// The term of the leader that approved it, if one did.
    term: Option<u32>,
}

#[derive(Default)]
pub struct Checker {
    pub tally: RefCell<Tally>,
    pub preemptions: Preemptions,
    pub gangs: Gangs,
    pub budgets: Budgets,
    pub loans: Loans,
    /// By claim UID.
    admitted: RefCell<BTreeMap<String, Admitted>>,
    /// The UIDs of the pods that have had an event.
    with_events: RefCell<BTreeSet<String>>,
    /// The UIDs of the claims that have overlapped another.
    overlapped: RefCell<BTreeSet<String>>,
}

fn uid(object: &impl ResourceExt) -> String {
    object.uid().expect("a stored object has a UID")
}

fn claims_on(world: &World, node: &str) -> Vec<Rc<ResourceClaim>> {
    let mut claims = world.api.claims.all();
    claims.retain(|claim| allocated_on(claim) == Some(node) && !is_holder(claim));
    claims
}

pub fn is_guest(world: &World, pod: &Pod) -> bool {
    claims_of(pod).unwrap_or_default().iter().filter_map(|key| world.api.claims.get(key)).any(|claim| is_lent(&claim))
}

/// Without those of guests.
fn parts_of<'a>(gpu: &Gpu, claims: impl IntoIterator<Item = &'a Rc<ResourceClaim>>) -> Vec<Part> {
    let devices = claims.into_iter().filter(|claim| !is_lent(claim)).flat_map(|claim| device_ids(claim));
    devices.filter(|device| device.gpu == gpu.name).map(|device| device.part).collect()
}

fn overlap(machine: &Machine, claims: &[Rc<ResourceClaim>]) -> Option<String> {
    machine.gpus.gpus.iter().find_map(|gpu| {
        let parts = parts_of(gpu, claims);
        (!can_coexist(gpu, &parts)).then(|| format!("{} of {} has {parts:?}", gpu.name, machine.name))
    })
}

impl Checker {
    pub fn count(&self, change: impl FnOnce(&mut Tally)) {
        change(&mut self.tally.borrow_mut());
    }

    pub fn note_event(&self, world: &World, event: &QueuedEvent) {
        if event.pod_event.reason == "GpuReclaiming" {
            self.budgets.note_warning(world, &event.pod_event.pod.uid);
        }
        // Events are spaced out, so a pod whose nodes were refused may be left to kube-scheduler before it is told.
        if event.pod_event.reason == "GpuLeftToScheduler"
            || event.pod_event.obstacle == Some(Obstacle::RefusedByScheduler.to_string())
        {
            self.loans.note_delegation(&event.pod_event.pod.uid);
        }
        self.with_events.borrow_mut().insert(event.pod_event.pod.uid.clone());
    }

    /// A leader never approves an allocation that overlaps one which it has approved, or which it has had time to see.
    pub fn check_allocation(&self, world: &World, claim: &ResourceClaim, writer: Writer, term: Option<u32>) {
        self.count(|tally| match writer {
            Writer::Tessera => tally.allocated_by_tessera += 1,
            _ => tally.allocated_by_kube_scheduler += 1,
        });
        let now = world.clock.elapsed();
        let machine = world.machine(allocated_on(claim).expect("an allocation has a device"));
        let priority = if term.is_some() { preemptions::rank(world, &world.apps.of_claim(claim)) } else { i32::MAX };
        self.preemptions.note_disturbance(world, &machine.name, priority);
        let others = claims_on(world, &machine.name);
        let mut admitted = self.admitted.borrow_mut();
        let is_known = |other: &&Rc<ResourceClaim>| {
            let other = &admitted[&uid(&***other)];
            term.is_some() && (other.term == term || now - other.at > BLIND_FOR)
        };
        self.loans.check_allocation(world, claim, machine, writer, &Vec::from_iter(others.iter().filter(is_known)));
        let gpus = Vec::from_iter(device_ids(claim).into_iter().map(|device| device.gpu));
        let neighbours =
            others.iter().filter(|other| device_ids(other).iter().any(|device| gpus.contains(&device.gpu)));
        for other in neighbours.filter(|other| is_lent(other) || (is_lent(claim) && !is_known(other))) {
            self.overlapped.borrow_mut().extend([uid(&**other), uid(claim)]);
        }
        if is_lent(claim) {
            admitted.insert(uid(claim), Admitted { at: now, term });
            return;
        }
        if term.is_some() && world.team(claim).is_some() && !world.api.gpu_budgets.all().is_empty() {
            let all = world.api.claims.all();
            let allocated = all.iter().filter(|other| allocated_on(other).is_some() && !is_holder(other));
            self.budgets.check_limit(world, claim, allocated.filter(is_known).map(|other| &**other));
        }
        for device in device_ids(claim) {
            let gpu = machine.gpus.gpus.iter().find(|gpu| gpu.name == device.gpu).expect("a GPU of the node");
            let with = |parts: Vec<Part>| [parts, vec![device.part]].concat();
            if can_coexist(gpu, &with(parts_of(gpu, &others))) {
                continue;
            }
            let known = with(parts_of(gpu, others.iter().filter(is_known)));
            assert!(can_coexist(gpu, &known), "double allocation: {} gets {device} among {known:?}", claim.name_any());
            self.count(|tally| tally.unchecked_overlaps += 1);
            let neighbours = others.iter().filter(|other| !parts_of(gpu, [*other]).is_empty());
            self.overlapped.borrow_mut().extend(neighbours.map(|other| uid(&**other)).chain([uid(claim)]));
        }
        admitted.insert(uid(claim), Admitted { at: now, term });
    }

    /// A pod starts with what it asked for, and with nothing that a running pod has.
    pub fn check_start(&self, world: &World, pod: &Pod, machine: &Machine) {
        self.count(|tally| tally.pods_started += 1);
        self.gangs.check_start(world, pod);
        assert_eq!(overlap(machine, &prepared_claims(world, &machine.name)), None, "double use");
        self.loans.check_neighbours(world, machine);
        if is_guest(world, pod) {
            return;
        }
        for (key, ask) in claims_of(pod).unwrap_or_default().iter().zip(&world.apps.of(pod).asks) {
            let devices = device_ids(&world.api.claims.get(key).expect("a running pod has its claims"));
            let count = ask.devices_asked() as usize;
            let suitable = candidates(&machine.gpus.gpus[0], *ask);
            let is_right = devices.len() == count && devices.iter().all(|device| suitable.contains(&device.part));
            assert!(is_right, "{key} asked for {ask:?} and got {devices:?}");
        }
    }

    /// A plugin finds an ordinary claim on a guest's GPU only if no single leader had checked the two together.
    pub fn check_surprise(&self, guest: &ResourceClaim) {
        assert!(
            self.overlapped.borrow().contains(&uid(guest)),
            "an ordinary pod comes to the guest {}",
            guest.name_any()
        );
    }

    /// Only a pod that could not start is evicted.
    pub fn check_eviction(&self, world: &World, pod: &Pod) {
        self.count(|tally| tally.evictions += 1);
        self.gangs.note_loss(world, pod);
        let claims = claims_of(pod).unwrap_or_default().into_iter().filter_map(|key| world.api.claims.get(&key));
        let has_overlapped = claims.into_iter().any(|claim| self.overlapped.borrow().contains(&uid(&*claim)));
        assert!(!is_running(pod) || has_overlapped, "needless eviction of {}", pod.name_any());
    }

    pub fn has_had_event(&self, pod: &Pod) -> bool {
        self.with_events.borrow().contains(&uid(pod))
    }
}
