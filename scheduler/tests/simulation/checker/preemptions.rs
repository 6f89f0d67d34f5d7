//! The invariants of preemption: who may be a victim, and that a pod or a gang takes victims once and then starts,
//! unless the cluster changes.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tessera_scheduler::Version;

use super::{UNSEEN_FOR, gangs, is_guest, uid};
use crate::api::same_pod;
use crate::objects::{bound_at, node_of};
use crate::replica::MINIMUM_RUN_SECONDS;
use crate::workload::App;
use crate::world::{World, trace};

/// Room that is still not free after this long is stuck, on a claim that kube-controller-manager has missed.
const STUCK_AFTER: Duration = Duration::from_secs(55);

/// The victims that a pod or a gang has last chosen.
struct Round {
    at: Duration,
    nodes: BTreeSet<String>,
    victims: Vec<Arc<str>>,
}

/// Something that may take room from the pods of a priority below `priority`.
struct Disturbance {
    at: Duration,
    priority: i32,
    /// The UIDs of the pod or the gang whose preemption it is.
    cause: Option<String>,
}

#[derive(Default)]
pub struct Preemptions {
    /// By the UIDs of the pod or the gang that preempts.
    rounds: RefCell<BTreeMap<String, Round>>,
    /// By node.
    disturbances: RefCell<BTreeMap<String, Vec<Disturbance>>>,
    /// When reservations were last lost.
    lost_at: Cell<Option<Duration>>,
}

fn identity(world: &World, pod: &Pod) -> String {
    gangs::members(world, pod).iter().map(|member| uid(&**member)).collect()
}

/// A guarantee beats every priority, and what a team's pod takes may come off another's guarantee or limit.
pub fn rank(world: &World, app: &App) -> i32 {
    if world.teams.is_empty() { app.priority } else { i32::MAX }
}

fn check_victim(world: &World, preemptor: &Pod, victim: &Pod) {
    let name = victim.name_any();
    let app = world.apps.of(preemptor);
    let victims_app = world.apps.of(victim);
    if is_guest(world, victim) && !app.may_borrow(world) {
        return world.checker.count(|tally| tally.guests_displaced += 1);
    }
    let is_of_other_team = victims_app.namespace != app.namespace && world.team(victim).is_some();
    let has_borrowed = world.team(victim).is_some_and(|team| world.checker.budgets.may_have_borrowed(world, team));
    let is_moved = victims_app.is_movable && victims_app.priority <= app.priority;
    let is_reclaimed = is_of_other_team && has_borrowed && world.team(preemptor).is_some();
    let is_outranked = app.may_preempt
        && victims_app.priority < app.priority
        && (has_borrowed || !is_of_other_team || is_guest(world, victim));
    assert!(is_moved || is_reclaimed || is_outranked, "{name} is evicted for {} on no grounds", preemptor.name_any());
    if is_reclaimed && !is_moved && !is_outranked {
        world.checker.count(|tally| tally.reclaimed += 1);
    }
    match bound_at(victim) {
        Some(bound_at) => {
            let ran_for = world.clock.elapsed().as_secs() - bound_at.as_secs();
            // A member may have been bound since the leader's view of its gang.
            assert!(
                ran_for >= MINIMUM_RUN_SECONDS.into() || victims_app.gang.is_some() || is_guest(world, victim),
                "{name} is evicted after {ran_for} s"
            );
        }
        None => assert!(victims_app.gang.is_some(), "{name} is evicted from no node"),
    }
}

impl Preemptions {
    pub fn note_lost_reservations(&self, world: &World) {
        self.lost_at.set(Some(world.clock.elapsed()));
    }

    pub fn note_disturbance(&self, world: &World, node: &str, priority: i32) {
        self.add_disturbance(node, Disturbance { at: world.clock.elapsed(), priority, cause: None });
    }

    fn add_disturbance(&self, node: &str, disturbance: Disturbance) {
        self.disturbances.borrow_mut().entry(node.into()).or_default().push(disturbance);
    }

    /// What happens on any node counts for a gang, and under budgets.
    fn was_disturbed(&self, world: &World, round: &Round, pod: &Pod) -> bool {
        let app = world.apps.of(pod);
        let own = identity(world, pod);
        let is_concerned = |node: &String| round.nodes.contains(node) || app.gang.is_some() || !world.teams.is_empty();
        // A gang's places on free GPUs, and the room of a pod that only has others moved, can go to its peers.
        let lowest = if app.gang.is_some() || !app.may_preempt { app.priority } else { app.priority + 1 };
        let disturbances = self.disturbances.borrow();
        let mut disturbances =
            disturbances.iter().filter(|(node, _)| is_concerned(node)).flat_map(|(_, disturbances)| disturbances);
        disturbances.any(|disturbance| {
            disturbance.priority >= lowest
                && disturbance.at + UNSEEN_FOR >= round.at
                && disturbance.cause.as_ref() != Some(&own)
        }) || self.lost_at.get().is_some_and(|lost_at| lost_at + UNSEEN_FOR >= round.at)
    }

    /// Whether a waiting pod has had victims evicted, and nothing has taken their room.
    pub fn is_owed_room(&self, world: &World, pod: &Pod) -> bool {
        self.rounds.borrow().get(&identity(world, pod)).is_some_and(|round| !self.was_disturbed(world, round, pod))
    }

    /// Judges a leader's decision. A pod that has gone meanwhile is left out.
    pub fn check(&self, world: &World, preemptor: &Version, victims: &[Version]) {
        let now = world.clock.elapsed();
        let Ok(pod) = same_pod(world, preemptor) else { return };
        let own = identity(world, &pod);
        let mut rounds = self.rounds.borrow_mut();
        let last = rounds.get(&own);
        if last.is_some_and(|last| victims.iter().all(|victim| last.victims.contains(&victim.uid))) {
            return;
        }
        let mut nodes = BTreeSet::new();
        for victim in victims.iter().filter_map(|victim| same_pod(world, victim).ok()) {
            check_victim(world, &pod, &victim);
            nodes.extend(node_of(&victim).map(String::from));
        }
        if nodes.is_empty() {
            return;
        }
        if let Some(last) = last {
            trace!(world, "{} takes victims again", preemptor.key);
            world.checker.count(|tally| tally.second_preemptions += 1);
            let is_excused = self.was_disturbed(world, last, &pod) || now - last.at > STUCK_AFTER;
            assert!(is_excused, "needless victims of {} on {:?}", preemptor.key, last.nodes);
        }
        for node in &nodes {
            self.add_disturbance(
                node,
                Disturbance { at: now, priority: rank(world, &world.apps.of(&pod)), cause: Some(own.clone()) },
            );
        }
        rounds
            .insert(own, Round { at: now, nodes, victims: victims.iter().map(|victim| victim.uid.clone()).collect() });
    }
}
