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

use super::{claims_on, gangs, overlap, parts_of};
use crate::act::holder_key;
use crate::fleet::{Machine, ZONES, can_coexist, candidates, has_room};
use crate::lending::gpu_of;
use crate::objects::{
    OUTSIDE, allocation_of, claims_of, gang_of, is_holder, is_lent, is_reserved_for, is_running, node_of, spec,
};
use crate::teams::{ROUNDING, size_of_pod, used_by};
use crate::workload::{App, Gang, Rule, bound_pods};
use crate::world::World;

const LOOK_EVERY: Duration = Duration::from_secs(3);
/// They take longer than the longest backoff, and than a victim is spared.
const LOOKS: u32 = 45;
/// Longer than a reservation lasts.
const QUIET_FOR: Duration = Duration::from_secs(100);
const QUIET_SPELLS: u32 = 6;

fn healthy_gpus<'a>(world: &World, machine: &'a Machine) -> Vec<&'a Gpu> {
    let stored = world.api.gpu_nodes.get(&machine.key()).expect("a GpuNode stays");
    let states = stored.status.iter().flat_map(|status| &status.gpus);
    machine.gpus.gpus.iter().zip(states).filter(|(_, state)| state.unhealthy.is_none()).map(|(gpu, _)| gpu).collect()
}

/// Whether the budgets certainly let this many more pods of the app start.
fn budgets_allow(world: &World, app: &App, pods: usize) -> bool {
    let wanted = used_by(world, &app.namespace) + pods as f64 * size_of_pod(world, app) + ROUNDING;
    if world.api.gpu_budgets.all().is_empty() {
        return true;
    }
    if app.namespace != OUTSIDE {
        return world
            .teams
            .iter()
            .all(|team| team.name != app.namespace || team.limit.is_none_or(|limit| wanted <= limit));
    }
    let is_cordoned = |machine: &Machine| {
        world
            .api
            .nodes
            .get(&machine.key())
            .is_some_and(|node| node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)))
    };
    let usable: usize = world
        .machines
        .iter()
        .filter(|machine| !is_cordoned(machine))
        .map(|machine| healthy_gpus(world, machine).len())
        .sum();
    wanted <= usable as f64 - world.teams.iter().map(|team| team.guaranteed).sum::<f64>()
}

fn is_guaranteed(world: &World, pod: &Pod) -> bool {
    let app = world.apps.of(pod);
    // Evicting pods changes the skew of a spread in ways that this does not follow.
    app.rule != Rule::SpreadOverZones
        && world
            .team(pod)
            .is_some_and(|team| used_by(world, &team.name) + size_of_pod(world, &app) <= team.guaranteed + 1e-9)
}

/// The pods that the app's priority can certainly take.
fn outranked<'a>(world: &World, app: &App, pods: &[&'a Rc<Pod>]) -> Vec<&'a Rc<Pod>> {
    let can_go = |pod: &&Rc<Pod>| {
        let other = world.apps.of(pod);
        other.priority < app.priority
            && other.most_disrupted.is_none()
            && other.gang.is_none()
            && [app.namespace.as_str(), OUTSIDE].contains(&other.namespace.as_str())
    };
    pods.iter().copied().filter(can_go).collect()
}

/// Some pods that other teams can lose together and still have their guarantees.
fn borrowers<'a>(world: &World, app: &App, pods: &[&'a Rc<Pod>]) -> Vec<&'a Rc<Pod>> {
    let mut chosen = Vec::new();
    for team in world.teams.iter().filter(|team| team.name != app.namespace) {
        let mut surplus = used_by(world, &team.name) - team.guaranteed;
        for pod in pods {
            let other = world.apps.of(pod);
            if other.namespace == team.name && other.gang.is_none() && size_of_pod(world, &other) <= surplus {
                surplus -= size_of_pod(world, &other);
                chosen.push(*pod);
            }
        }
    }
    chosen
}

fn has_guest(gpu: &Gpu, claims: &[Rc<ResourceClaim>]) -> bool {
    claims.iter().any(|claim| is_lent(claim) && gpu_of(claim) == gpu.name)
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

    /// The GPUs of a node that the pod may use, each with what is taken of it apart from the `freed` claims.
    fn gpus_for<'a>(&self, pod: &Pod, machine: &'a Machine, freed: &[Key]) -> Vec<(&'a Gpu, Vec<Part>)> {
        let mut claims = claims_on(self.world, &machine.name);
        claims.retain(|claim| !freed.contains(&Key::of(&claim.metadata)));
        let name = pod.name_any();
        let is_open =
            |gpu: &&Gpu| self.reservation_of(machine, gpu).is_none_or(|record| gang_of(&record.pod) == gang_of(&name));
        // A guest goes for any pod but another that may be one.
        let may_borrow = self.world.apps.of(pod).may_borrow(self.world);
        let is_open = |gpu: &&Gpu| is_open(gpu) && !(may_borrow && has_guest(gpu, &claims));
        healthy_gpus(self.world, machine).into_iter().filter(is_open).map(|gpu| (gpu, parts_of(gpu, &claims))).collect()
    }

    /// Whether the pod fits on the node once these others have gone.
    fn fits_without(&self, pod: &Pod, machine: &Machine, victims: &[&Rc<Pod>]) -> bool {
        let world = self.world;
        let pods = world.api.pods.all();
        let staying =
            pods.iter().filter(|other| victims.iter().all(|victim| victim.metadata.uid != other.metadata.uid));
        let bound =
            Vec::from_iter(staying.filter_map(|other| Some((world.apps.of(other), world.machine(node_of(other)?)))));
        let going = victims.iter().map(|victim| &***victim).chain([pod]);
        let freed = Vec::from_iter(going.flat_map(|going| claims_of(going).unwrap_or_default()));
        let app = world.apps.of(pod);
        app.may_run_on(world, machine, &bound) && has_room(&mut self.gpus_for(pod, machine, &freed), &app.asks)
    }

    fn at_waiting_pod(&mut self, pod: &Pod) {
        let world = self.world;
        let name = pod.name_any();
        let app = world.apps.of(pod);
        if !world.checker.has_had_event(pod) {
            self.findings.insert(format!("{name} waits and was told nothing"));
        }
        if world.checker.preemptions.is_owed_room(world, pod) {
            self.findings.insert(format!("{name} has had pods evicted, and still waits"));
        }
        if let Some(gang) = app.gang {
            return self.at_waiting_gang(pod, gang);
        }
        if app.may_borrow(world) {
            self.at_waiting_guest(pod, &app);
        }
        if !budgets_allow(world, &app, 1) {
            return;
        }
        let could_ever_fit = world.machines.iter().any(|machine| {
            let mut empty = Vec::from_iter(healthy_gpus(world, machine).into_iter().map(|gpu| (gpu, Vec::new())));
            app.may_run_on(world, machine, &[]) && has_room(&mut empty, &app.asks)
        });
        if is_gated(spec(pod)) && could_ever_fit {
            self.findings.insert(format!("{name} is still gated"));
        }
        let pods = world.api.pods.all();
        for machine in &world.machines {
            let neighbours = Vec::from_iter(pods.iter().filter(|other| node_of(other) == Some(&machine.name)));
            if self.fits_without(pod, machine, &[]) {
                self.findings.insert(format!("{name} waits beside room on {}: {app:?}", machine.name));
            } else if app.may_preempt && self.fits_without(pod, machine, &outranked(world, &app, &neighbours)) {
                self.findings.insert(format!("{name} waits behind less important pods on {}", machine.name));
            } else if is_guaranteed(world, pod) && self.fits_without(pod, machine, &borrowers(world, &app, &neighbours))
            {
                self.findings.insert(format!("{name} is denied its guarantee on {}", machine.name));
            }
        }
    }

    fn at_waiting_guest(&mut self, pod: &Pod, app: &App) {
        let world = self.world;
        for machine in world.machines.iter().filter(|machine| app.may_run_on(world, machine, &bound_pods(world))) {
            let lendable = world.plugins.lendable(world, machine);
            if self.gpus_for(pod, machine, &[]).iter().any(|(gpu, _)| lendable.contains_key(&gpu.name)) {
                self.findings.insert(format!("{} waits beside an idle GPU on {}", pod.name_any(), machine.name));
            }
        }
    }

    /// How many pods of the gang fit on the nodes of these zones, if each takes the first place that it can.
    fn room_for_members(&self, pod: &Pod, zones: &[&str]) -> usize {
        let world = self.world;
        let app = world.apps.of(pod);
        let mut bound = bound_pods(world);
        let before = bound.len();
        for machine in world.machines.iter().filter(|machine| zones.contains(&machine.zone)) {
            let mut devices = 0;
            for (gpu, mut taken) in self.gpus_for(pod, machine, &[]) {
                while let Some(part) = candidates(gpu, app.asks[0])
                    .into_iter()
                    .find(|part| can_coexist(gpu, &[&taken[..], &[*part]].concat()))
                {
                    taken.push(part);
                    devices += 1;
                }
            }
            for _ in 0..devices / app.asks[0].devices_asked() {
                if app.may_run_on(world, machine, &bound) {
                    bound.push((app.clone(), machine));
                }
            }
        }
        bound.len() - before
    }

    fn at_waiting_gang(&mut self, pod: &Pod, gang: Gang) {
        let world = self.world;
        let members = gangs::members(world, pod);
        let waiting = members.iter().filter(|member| node_of(member).is_none()).count();
        let taken = members.iter().find_map(|member| Some(world.machine(node_of(member)?).zone));
        let room = match (gang.in_one_zone, taken) {
            (false, _) => self.room_for_members(pod, &ZONES),
            (true, Some(zone)) => self.room_for_members(pod, &[zone]),
            (true, None) => ZONES.iter().map(|zone| self.room_for_members(pod, &[zone])).max().unwrap_or(0),
        };
        if members.len() == gang.size as usize && room >= waiting && budgets_allow(world, &world.apps.of(pod), waiting)
        {
            self.findings.insert(format!("gang {} waits beside room", gang_of(&pod.name_any())));
        }
    }

    /// A GPU has a holder if it is carved up, has only a guest, or is free and reserved, and otherwise none.
    fn at_holders(&mut self, machine: &Machine, claims: &[Rc<ResourceClaim>]) {
        for gpu in &machine.gpus.gpus {
            let is_needed = match parts_of(gpu, claims)[..] {
                [] => self.reservation_of(machine, gpu).is_some() || has_guest(gpu, claims),
                [Part::Whole] => false,
                _ => true,
            };
            let key = holder_key(&GpuKey::new(&machine.name, &gpu.name));
            match self.world.api.claims.get(&key) {
                Some(holder) if is_needed && allocation_of(&holder).is_some() => {}
                _ if is_needed => {
                    self.findings.insert(format!("holder {key} is missing"));
                }
                Some(_) => {
                    self.findings.insert(format!("leak: holder {key}"));
                }
                None => {}
            }
        }
    }

    fn at_everything(&mut self) {
        let api = &self.world.api;
        for record in &self.reservations {
            if api.pods.get(&Key::new(&record.namespace, &record.pod)).is_none_or(|pod| node_of(&pod).is_some()) {
                self.findings.insert(format!("leak: nobody waits for {record:?}"));
            }
        }
        let pods = api.pods.all();
        for pod in pods.iter().filter(|pod| !is_running(pod)) {
            match node_of(pod) {
                Some(node) => {
                    self.findings.insert(format!("{} is stuck on {node}", pod.name_any()));
                }
                None => self.at_waiting_pod(pod),
            }
        }
        self.findings.extend(pods.iter().filter_map(|pod| self.world.checker.gangs.find_in_part(self.world, pod)));
        for claim in api.claims.all().iter().filter(|claim| allocation_of(claim).is_some() && !is_holder(claim)) {
            if !pods.iter().any(|pod| is_running(pod) && is_reserved_for(claim, pod)) {
                let version = claim.resource_version().unwrap_or_default();
                self.findings.insert(format!("leak: no pod runs with version {version} of {}", claim.name_any()));
            }
        }
        for claim in api.claims.all().iter().filter(|claim| self.world.plugins.has_ended(claim)) {
            self.findings.insert(format!("the ended guest {} stays", claim.name_any()));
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

/// Evicted pods are made again, and may evict others in turn, but that must stop.
pub async fn check_that_evictions_end(world: &World) {
    for _ in 0..QUIET_SPELLS {
        let victims = world.checker.tally.borrow().victims;
        world.clock.sleep(QUIET_FOR).await;
        if world.checker.tally.borrow().victims == victims {
            return;
        }
    }
    panic!("pods are evicted in a loop");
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
