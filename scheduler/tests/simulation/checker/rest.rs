//! The invariants of a cluster in which no pod comes or ends and nothing fails.
//!
//! Even then reservations expire, and pods try nodes that kube-scheduler refuses. So only a finding that lasts counts.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use tessera_api::device_id::Part;
use tessera_api::gpunode::Gpu;
use tessera_api::pods::is_gated;
use tessera_scheduler::{GpuKey, Key, ReservationRecord};

use super::{claims_on, overlap, parts_of};
use crate::act::holder_key;
use crate::fleet::{Machine, has_room};
use crate::objects::{TEAM, allocation_of, claims_of, is_holder, is_reserved_for, is_running, node_of, spec};
use crate::workload::bound_pods;
use crate::world::World;

const LOOK_EVERY: Duration = Duration::from_secs(3);
/// They take longer than the longest backoff, and than a victim is spared.
const LOOKS: u32 = 45;

fn healthy_gpus<'a>(world: &World, machine: &'a Machine) -> Vec<&'a Gpu> {
    let stored = world.api.gpu_nodes.get(&machine.key()).expect("a GpuNode stays");
    let states = stored.status.iter().flat_map(|status| &status.gpus);
    machine.gpus.gpus.iter().zip(states).filter(|(_, state)| state.unhealthy.is_none()).map(|(gpu, _)| gpu).collect()
}

struct Look<'a> {
    world: &'a World,
    reservations: Vec<ReservationRecord>,
    findings: BTreeSet<String>,
}

impl Look<'_> {
    fn reservation_of(&self, machine: &Machine, gpu: &Gpu) -> Option<&ReservationRecord> {
        self.reservations.iter().find(|record| record.node == machine.name && record.gpus.contains(&gpu.name))
    }

    fn at_waiting_pod(&mut self, pod: &Pod) {
        let world = self.world;
        let name = pod.name_any();
        let app = world.apps.of(pod);
        if !world.checker.was_told(pod) {
            self.findings.insert(format!("{name} waits and was told nothing"));
        }
        let could_ever_fit = world.machines.iter().any(|machine| {
            let mut empty = Vec::from_iter(healthy_gpus(world, machine).into_iter().map(|gpu| (gpu, Vec::new())));
            app.may_run_on(world, machine, &[]) && has_room(&mut empty, &app.asks)
        });
        if is_gated(spec(pod)) && could_ever_fit {
            self.findings.insert(format!("{name} is still gated"));
        }

        if app.may_preempt {
            self.at_pod_that_may_preempt(pod);
        }
        let bound = bound_pods(world);
        let own_claims = claims_of(pod).unwrap_or_default();
        for machine in world.machines.iter().filter(|machine| app.may_run_on(world, machine, &bound)) {
            let mut claims = claims_on(world, &machine.name);
            claims.retain(|claim| !own_claims.contains(&Key::of(&claim.metadata)));
            let is_open = |gpu: &&Gpu| self.reservation_of(machine, gpu).is_none_or(|record| record.pod == name);
            let open = healthy_gpus(world, machine).into_iter().filter(is_open);
            if has_room(&mut Vec::from_iter(open.map(|gpu| (gpu, parts_of(gpu, &claims)))), &app.asks) {
                self.findings.insert(format!("{name} waits beside room on {}: {app:?}", machine.name));
            }
        }
    }

    /// Pods that have a disruption budget count as staying.
    fn at_pod_that_may_preempt(&mut self, pod: &Pod) {
        let world = self.world;
        let app = world.apps.of(pod);
        let pods = world.api.pods.all();
        let victims = pods.iter().filter(|other| {
            let others_app = world.apps.of(other);
            node_of(other).is_some() && others_app.priority < app.priority && others_app.most_disrupted.is_none()
        });
        let freed = Vec::from_iter(victims.flat_map(|victim| claims_of(victim).unwrap_or_default()));
        for machine in world.machines.iter().filter(|machine| app.may_run_on(world, machine, &[])) {
            let mut claims = claims_on(world, &machine.name);
            claims.retain(|claim| !freed.contains(&Key::of(&claim.metadata)));
            let is_open =
                |gpu: &&Gpu| self.reservation_of(machine, gpu).is_none_or(|record| record.pod == pod.name_any());
            let open = healthy_gpus(world, machine).into_iter().filter(is_open);
            if has_room(&mut Vec::from_iter(open.map(|gpu| (gpu, parts_of(gpu, &claims)))), &app.asks) {
                self.findings.insert(format!(
                    "{} waits behind less important pods on {}",
                    pod.name_any(),
                    machine.name
                ));
            }
        }
    }

    /// A GPU has a holder if it is carved up, or free and reserved, and otherwise none.
    fn at_holders(&mut self, machine: &Machine, claims: &[Rc<ResourceClaim>]) {
        for gpu in &machine.gpus.gpus {
            let is_needed = match parts_of(gpu, claims)[..] {
                [] => self.reservation_of(machine, gpu).is_some(),
                [Part::Whole] => false,
                _ => true,
            };
            let key = holder_key(&GpuKey::new(&machine.name, &gpu.name));
            match self.world.api.claims.get(&key) {
                Some(holder) if is_needed && allocation_of(&holder).is_some() => {}
                _ if is_needed => drop(self.findings.insert(format!("holder {key} is missing"))),
                Some(_) => drop(self.findings.insert(format!("leak: holder {key}"))),
                None => {}
            }
        }
    }

    fn at_everything(&mut self) {
        let api = &self.world.api;
        for record in &self.reservations {
            if api.pods.get(&Key::new(TEAM, &record.pod)).is_none_or(|pod| node_of(&pod).is_some()) {
                self.findings.insert(format!("leak: nobody waits for {record:?}"));
            }
        }
        let pods = api.pods.all();
        for pod in pods.iter().filter(|pod| !is_running(pod)) {
            match node_of(pod) {
                Some(node) => drop(self.findings.insert(format!("{} is stuck on {node}", pod.name_any()))),
                None => self.at_waiting_pod(pod),
            }
        }
        for claim in api.claims.all().iter().filter(|claim| allocation_of(claim).is_some() && !is_holder(claim)) {
            if !pods.iter().any(|pod| is_running(pod) && is_reserved_for(claim, pod)) {
                let version = claim.resource_version().unwrap_or_default();
                self.findings.insert(format!("leak: no pod runs with version {version} of {}", claim.name_any()));
            }
        }
        for machine in &self.world.machines {
            let claims = claims_on(self.world, &machine.name);
            self.findings.extend(overlap(machine, &claims).map(|overlap| format!("double allocation: {overlap}")));
            self.at_holders(machine, &claims);
        }
    }
}

fn findings(world: &World) -> BTreeSet<String> {
    let reservations = world.api.leases.all().iter().filter_map(|lease| ReservationRecord::of(lease)).collect();
    let mut look = Look { world, reservations, findings: BTreeSet::new() };
    look.at_everything();
    look.findings
}

pub async fn check(world: &World) {
    let mut lasting = findings(world);
    for _ in 0..LOOKS {
        if lasting.is_empty() {
            return;
        }
        world.clock.sleep(LOOK_EVERY).await;
        lasting = &lasting & &findings(world);
    }
    assert!(lasting.is_empty(), "{lasting:#?}");
}
