//! The plugins' part in loans: owners go idle and return at random, and a guest is then suspended or ended.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use serde_json::json;
use tessera_api::device_id::Part;
use tessera_api::gpunode::{Eviction, PodRef};
use tessera_api::names::{ANNOTATION_LENDING, LABEL_ALLOW_OPPORTUNISTIC, LABEL_HEARTBEAT};

use crate::fleet::Machine;
use crate::kubelet::prepared_claims;
use crate::objects::{OUTSIDE, SYSTEM, claims_of, device_ids, is_lent};
use crate::workload::Ask;
use crate::world::{World, trace};

/// Claims are known by their UIDs.
#[derive(Default)]
pub struct Plugins {
    idle: RefCell<BTreeSet<String>>,
    /// The guests that a plugin has ended. They use no GPU any more.
    ended: RefCell<BTreeSet<String>>,
}

/// The administrator has consented for all but one namespace.
pub fn has_consent(world: &World, namespace: &str) -> bool {
    world.has_loans && namespace != "team1"
}

pub fn namespaces(world: &World) -> Vec<Namespace> {
    let outside = serde_json::from_value(json!({"metadata": {"name": OUTSIDE}})).expect("a namespace");
    let mut all = Vec::from_iter(world.teams.iter().map(|team| team.namespace()).chain([outside]));
    for namespace in all.iter_mut().filter(|namespace| has_consent(world, &namespace.name_any())) {
        namespace.labels_mut().insert(LABEL_ALLOW_OPPORTUNISTIC.into(), "true".into());
    }
    all
}

fn uid(claim: &ResourceClaim) -> String {
    claim.uid().unwrap_or_default()
}

pub fn gpu_of(claim: &ResourceClaim) -> String {
    device_ids(claim).remove(0).gpu
}

/// Every pod with one whole GPU agrees to lend it.
pub fn can_lend(world: &World, claim: &ResourceClaim) -> bool {
    world.has_loans
        && !is_lent(claim)
        && world.apps.of_claim(claim).asks == [Ask::Whole(1)]
        && device_ids(claim).iter().all(|device| device.part == Part::Whole)
}

impl Plugins {
    pub fn has_ended(&self, claim: &ResourceClaim) -> bool {
        self.ended.borrow().contains(&uid(claim))
    }

    pub fn end(&self, world: &World, guest: &ResourceClaim) {
        let is_new = self.ended.borrow_mut().insert(uid(guest));
        if is_new {
            trace!(world, "the plugin ends the guest {}", guest.name_any());
        }
    }

    /// The request for a running pod's eviction, if it is a guest that has been ended.
    pub fn eviction_of(&self, world: &World, pod: &Pod) -> Option<Eviction> {
        let claim = world.api.claims.get(claims_of(pod)?.first()?)?;
        self.has_ended(&claim).then(|| Eviction {
            namespace: claim.namespace().unwrap_or_default(),
            claim_uid: uid(&claim),
            pods: vec![PodRef { name: pod.name_any(), uid: pod.uid().unwrap_or_default() }],
            message: "its loan has ended".into(),
            blocked_by_uid: None,
        })
    }

    /// By GPU, its idle owner.
    pub fn lendable(&self, world: &World, machine: &Machine) -> BTreeMap<String, [String; 1]> {
        let prepared = prepared_claims(world, &machine.name);
        let has_guest = |gpu: &String| prepared.iter().any(|claim| is_lent(claim) && gpu_of(claim) == *gpu);
        let idle = prepared.iter().filter(|claim| self.idle.borrow().contains(&uid(claim)));
        idle.map(|owner| (gpu_of(owner), [uid(owner)])).filter(|(gpu, _)| !has_guest(gpu)).collect()
    }

    fn let_owners_come_and_go(&self, world: &World, machine: &Machine) {
        let prepared = prepared_claims(world, &machine.name);
        for owner in prepared.iter().filter(|claim| can_lend(world, claim)) {
            if world.chance(40) {
                self.idle.borrow_mut().insert(uid(owner));
            } else if world.chance(15) {
                let was_idle = self.idle.borrow_mut().remove(&uid(owner));
                if was_idle && world.chance(50) {
                    for guest in prepared.iter().filter(|claim| is_lent(claim) && gpu_of(claim) == gpu_of(owner)) {
                        self.end(world, guest);
                    }
                }
            }
        }
    }
}

async fn report(world: Rc<World>, node: String) {
    let machine = world.machine(&node);
    loop {
        world.pause(1_000..=4_000).await;
        if world.pods_finish.get() {
            world.plugins.let_owners_come_and_go(&world, machine);
        }
        let lendable = world.plugins.lendable(&world, machine);
        for gpu in lendable.keys() {
            world.checker.loans.note_lendable(&world, machine, gpu);
        }
        let annotations = json!({ANNOTATION_LENDING: json!({"lendable": lendable}).to_string()});
        let metadata =
            json!({"name": node, "namespace": SYSTEM, "labels": {LABEL_HEARTBEAT: "true"}, "annotations": annotations});
        let spec = json!({"holderIdentity": node, "renewTime": MicroTime(world.clock.time().0)});
        world
            .api
            .leases
            .put(&world, serde_json::from_value(json!({"metadata": metadata, "spec": spec})).expect("a Lease"));
    }
}

pub fn start(world: &Rc<World>) {
    if world.has_loans {
        for machine in &world.machines {
            world.clock.spawn(report(world.clone(), machine.name.clone()));
        }
    }
}
