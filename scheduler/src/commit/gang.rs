//! Applies the decision for a gang to each of its waiting members.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{NodeSelector, PodSpec};
use rustc_hash::FxBuildHasher;
use serde::Deserialize;
use serde_json::{Value, json};
use tessera_api::pods::{only_node, require};

use super::allocation::AFTER_LOST_RACE;
use super::preemption::{TRY_AGAIN, explanation_of};
use super::{Commit, LONGEST_BACKOFF, LOOK_AGAIN, backoff};
use crate::actions::gang::{
    Assignment, GangState, PATIENCE_WITH_GROUPS, Refusal, ReservationChange, Room, Roster, Step,
};
use crate::actions::reserve::RECONSIDER;
use crate::actions::{TURN, wait};
use crate::cache::pod::{Gate, Pending, PodInfo};
use crate::changes::Changes;
use crate::cluster::Cluster;
use crate::effect::{Serve, Ungate};
use crate::events::QueuedEvent;
use crate::explanation::{Explanation, Obstacle};
use crate::leader::LeaderState;
use crate::queue::{Group, State, Workload};
use crate::reservations::{Plan, Purpose};

/// A gang's pods are made one after another, so they get an event about the missing ones only after this long.
const EXPLAIN_INCOMPLETE_AFTER: Duration = Duration::from_secs(2);
/// How long the GPUs are kept for a member that kube-scheduler allocates.
const RESERVE_FOR_PINNED: Duration = Duration::from_secs(60);
/// The backoff after a long trial, for each unit of its work. Such trials then take a tenth of the time.
const BACKOFF_PER_UNIT_OF_WORK: Duration = Duration::from_micros(1);

/// What applying one gang's decision touches.
pub struct GangCommit<'a> {
    pub leader: &'a mut LeaderState,
    pub cluster: &'a mut Cluster,
    pub state: &'a mut GangState,
    pub roster: &'a Roster,
    pub now: Instant,
}

/// The pod's required node affinity with one more requirement, which is all that may change while it is gated.
fn narrowed(pending: &Pending, list: &str, requirement: Value) -> Option<NodeSelector> {
    let mut spec = json!(pending.rules.as_spec());
    require(&mut spec, list, requirement);
    let spec = PodSpec::deserialize(spec).inspect_err(|error| tracing::error!("pinning a pod: {error}")).ok()?;
    spec.affinity?.node_affinity?.required_during_scheduling_ignored_during_execution
}

impl Commit<'_> {
    /// For a pod that names a PodGroup which is not there.
    pub(super) fn await_pod_group(self, mut workload: Box<Workload>) {
        let deadline = workload.since + PATIENCE_WITH_GROUPS;
        if self.now < deadline {
            return self.leader.queue.put(workload, State::Gated, Some(deadline));
        }
        let name = self.pod.gang.as_ref().map_or("", |member| &member.membership.name);
        let message =
            format!("There is no PodGroup {name:.253} to state the size of the pod's gang, so the pod starts alone.");
        self.leader.events.record(self.pod.key(), QueuedEvent::warning(&self.pod.version, "GpuNoPodGroup", message));
        workload.starts_alone = true;
        self.leader.queue.activate(workload);
    }

    /// Takes the gate off a member. One that Tessera has not allocated is tied to what the trial found.
    fn start_member(
        mut self,
        mut workload: Box<Workload>,
        assignment: &Assignment,
        roster: &Roster,
        sequence: Option<u64>,
    ) {
        let same = roster.same.as_ref();
        workload.waits_for = None;
        self.leader.events.drop_explanation(self.pod.key());
        if self.pending.gate != Gate::Ours {
            return self.leader.queue.activate(workload);
        }
        let value = || self.cluster.cache.nodes.get(assignment.node.as_ref()?)?.label(same?);
        let pin = match (&assignment.placement, same.zip(value())) {
            (Some(placement), _) => narrowed(self.pending, "matchFields", only_node(&placement.node)),
            (None, Some((key, value))) if self.cluster.snapshot.pods.get(self.pod.key()).is_none() => {
                narrowed(self.pending, "matchExpressions", json!({"key": key, "operator": "In", "values": [value]}))
            }
            (None, _) => None,
        };
        if let Some(placement) = &assignment.placement {
            workload.delegations += 1;
            self.leave_to_kube_scheduler(&workload);
            self.reserve_placement(placement, &assignment.request, Purpose::Delegated, RESERVE_FOR_PINNED);
        }
        let serve =
            Serve { pin, sequence, starts_gang: roster.is_ours(), ungate: Ungate::Always, ..self.new_serve(&workload) };
        self.serve(workload, serve, None);
    }
}

impl GangCommit<'_> {
    /// Takes a member's workload out of the queue. `apply` must put it back.
    fn with_member<T>(&mut self, pod: &Arc<PodInfo>, apply: impl FnOnce(Commit, Box<Workload>) -> T) -> Option<T> {
        let pending = pod.pending.as_deref()?;
        let workload = self.leader.queue.take(pod.key())?;
        Some(apply(Commit { leader: self.leader, cluster: self.cluster, pod, pending, now: self.now }, workload))
    }

    /// Parks the members that wait. Only the first is woken, at `timer` or by a change in `wakes_on`.
    fn park(&mut self, explanation: Option<&Explanation>, wakes_on: Changes, timer: Instant) {
        let group = Group::of_its_own(&self.roster.member.gang, wakes_on);
        let mut is_first = true;
        for pod in &self.roster.ready {
            let state = self.leader.queue.get(pod.key()).map(|workload| workload.state);
            if matches!(state, Some(State::Writing(_) | State::Backoff)) {
                continue;
            }
            self.with_member(pod, |commit, mut workload| {
                if let Some(explanation) = explanation {
                    commit.leader.record_event(&mut workload, &pod.version, explanation, commit.now);
                    workload.waits_for = Some((explanation.obstacle, pod.claims.len()));
                }
                workload.refusal = None;
                workload.is_slow = false;
                if is_first {
                    is_first = false;
                    let next_event = workload.next_event_from.filter(|from| commit.now < *from);
                    let timer = next_event.map_or(timer, |next_event| next_event.min(timer));
                    commit.leader.queue.put(workload, State::Unschedulable(group), Some(timer));
                } else {
                    commit.leader.queue.put(workload, State::Gated, None);
                }
            });
        }
    }

    /// Ends the reservations of the members that have not started.
    fn end_reservations(&mut self) {
        let own = self.leader.reservations.of_gang(&self.roster.member.gang);
        let not_started = own.into_iter().filter(|(_, reservation)| !reservation.is_for_delegated());
        for pod in Vec::from_iter(not_started.map(|(pod, _)| pod.clone())) {
            self.leader.reservations.end(&pod, self.cluster);
        }
    }

    fn stop_waiting(&mut self) {
        self.state.refusal = None;
        self.state.placeholders.clear();
    }

    fn take_back(&mut self, pods: &[Arc<PodInfo>]) {
        if self.state.retry_from.is_none_or(|from| from <= self.now) {
            self.state.setbacks += 1;
            self.state.retry_from = Some(self.now + backoff(LOOK_AGAIN, self.state.setbacks, LONGEST_BACKOFF));
        }
        for pod in pods {
            if let Some(pending) = pod.pending.as_deref() {
                Commit { leader: self.leader, cluster: self.cluster, pod, pending, now: self.now }.clear_allocations();
            }
            // kube-scheduler has not seen the pod, so this is no refusal of its node.
            if let Some(workload) = self.leader.queue.get_mut(pod.key()) {
                workload.attempt = None;
            }
        }
        let is_refused = |pod: &&Arc<PodInfo>| {
            self.leader.queue.get(pod.key()).is_some_and(|workload| {
                matches!(workload.waits_for, Some((Obstacle::WriteRefused, _))) && workload.failures > 0
            })
        };
        let explanation = self.roster.ready.iter().find(is_refused).map(|pod| {
            let gang = self.roster.name();
            let pod = pod.key().name();
            let message = format!(
                "Gang {gang} cannot start, since the API server refuses a write for pod {pod}. Its events have the \
                 answer. Waiting helps only if that is mended."
            );
            Explanation::new(Obstacle::WriteRefused, message, false)
        });
        self.park(explanation.as_ref(), Changes::empty(), self.now + LOOK_AGAIN);
    }

    /// Enters the holds of all members, or of none. The gang's reservations stay until it starts, as a write may fail.
    fn allocate(&mut self, assignments: &[Assignment]) {
        let mut serves: Vec<(&Assignment, Serve)> = Vec::new();
        for assignment in assignments.iter().filter(|assignment| assignment.is_to_be_written()) {
            let prepared = self.with_member(&assignment.pod, |mut commit, workload| {
                let serve = assignment
                    .placement
                    .as_ref()
                    .and_then(|placement| commit.prepare(&workload, &assignment.request, placement));
                commit.leader.queue.put(workload, State::Gated, None);
                serve
            });
            let Some(serve) = prepared.flatten() else {
                for (_, serve) in &serves {
                    self.cluster.release_assumed(serve);
                }
                return self.park(None, Changes::empty(), self.now + AFTER_LOST_RACE);
            };
            serves.push((assignment, serve));
        }
        self.stop_waiting();
        self.park(None, Changes::empty(), self.now + RECONSIDER);
        for (assignment, serve) in serves {
            if let Some(placement) = &assignment.placement {
                self.with_member(&assignment.pod, |commit, workload| {
                    commit.write(workload, serve, &assignment.request, placement)
                });
            }
        }
    }

    fn start(&mut self, assignments: &[Assignment]) {
        let gang = &self.roster.member.gang;
        tracing::info!(%gang, pods = assignments.len(), "starting a gang");
        self.stop_waiting();
        self.end_reservations();
        self.state.refused_since = None;
        self.state.setbacks = 0;
        let needs_order = |assignment: &Assignment| {
            assignment.pod.depends_on_others()
                || (assignment.placement.is_none() && self.cluster.snapshot.pods.get(assignment.pod.key()).is_none())
        };
        let sequence = assignments.iter().any(needs_order).then(|| FxBuildHasher.hash_one(gang));
        let roster = self.roster;
        for assignment in assignments {
            self.with_member(&assignment.pod, |commit, workload| {
                commit.start_member(workload, assignment, roster, sequence)
            });
        }
        // The members beyond its size are next.
        let started = BTreeSet::from_iter(assignments.iter().map(|assignment| assignment.pod.key()));
        if let Some(next) = self.roster.ready.iter().find(|pod| !started.contains(pod.key())) {
            self.with_member(next, |commit, workload| commit.leader.queue.activate(workload));
        }
    }

    fn hold(&mut self, explanation: &Explanation) {
        self.stop_waiting();
        self.end_reservations();
        self.state.refused_since = None;
        let since = self.roster.ready.iter().filter_map(|pod| Some(self.leader.queue.get(pod.key())?.since)).min();
        match since.map(|since| since + EXPLAIN_INCOMPLETE_AFTER) {
            Some(from) if self.now < from && explanation.obstacle == Obstacle::GangIncomplete => {
                self.park(None, Changes::empty(), from)
            }
            _ => self.park(Some(explanation), Changes::QUOTA | Changes::NODES, self.now + RECONSIDER),
        }
    }

    /// Gives each member that needs GPUs a reservation, in the place of those that the gang has.
    fn reserve(&mut self, assignments: &[Assignment], purpose_of: impl Fn(&Assignment) -> Option<Purpose>) {
        self.end_reservations();
        let length = self.cluster.settings.reserve_for;
        for assignment in assignments {
            if let (Some(placement), Some(purpose)) = (&assignment.placement, purpose_of(assignment)) {
                self.with_member(&assignment.pod, |mut commit, mut workload| {
                    commit.reserve_placement(placement, &assignment.request, purpose, length);
                    workload.eviction_refusals = 0;
                    workload.last_event = None;
                    commit.leader.queue.put(workload, State::Gated, None);
                });
            }
        }
    }

    /// One plan for each member that needs GPUs. The first has the victims, and the first on a node the claims freed
    /// there.
    fn plans<'s>(&self, Room { assignments, grounds, victims }: &'s Room) -> Vec<(&'s Assignment, Plan)> {
        let cache = &self.cluster.cache;
        let claims = victims.iter().filter_map(|victim| cache.pod_at(victim)).flat_map(|pod| &pod.claims);
        let mut freed = BTreeSet::from_iter(claims.filter_map(|key| Some(&cache.claims.get(key)?.version.uid)));
        let mut victims = victims.clone();
        let mut plans = Vec::new();
        for assignment in assignments {
            let Some(placement) = &assignment.placement else { continue };
            let mut freed_here = Vec::new();
            for held in &self.cluster.snapshot.pods.on(&placement.node).held {
                freed_here.extend(freed.take(&held.claim).cloned());
            }
            let plan = Plan::new(&assignment.pod, placement, *grounds, freed_here, self.cluster);
            plans.push((assignment, Plan { victims: std::mem::take(&mut victims), ..plan }));
        }
        plans
    }

    /// Replaces the members' plans, up to the first that has none for the same GPUs and victims. Returns whether all
    /// had. What the plans will add to the team's account grows as the victims' claims are freed.
    fn renew_plans(&mut self, plans: &[(&Assignment, Plan)]) -> bool {
        for (assignment, plan) in plans {
            let gpus = plan.devices.iter().map(|device| device.gpu.clone()).collect();
            let is_renewed = self.leader.reservations.renew_plan(assignment.pod.key(), plan, &gpus, self.cluster);
            if !is_renewed {
                return false;
            }
        }
        true
    }

    fn preempt(&mut self, room: &Room) {
        let Room { assignments, grounds, victims } = room;
        let placements = || assignments.iter().filter_map(|assignment| assignment.placement.as_ref());
        let plans = self.plans(room);
        let Some(&(first, _)) = plans.first() else { return self.park(None, Changes::empty(), self.now + RECONSIDER) };
        let is_renewed = self.renew_plans(&plans);
        if !is_renewed {
            tracing::info!(gang = %self.roster.member.gang, victims = victims.len(), "preempting");
            self.reserve(assignments, |assignment| {
                let (_, plan) = plans.iter().find(|(other, _)| other.pod.key() == assignment.pod.key())?;
                Some(Purpose::Preempting(plan.clone()))
            });
        }
        self.leader.evict_for(&first.pod, victims, *grounds, self.cluster, self.now);
        for assignment in assignments {
            self.cluster.quotas.admit(assignment.pod.key());
        }
        self.stop_waiting();
        let nodes = BTreeSet::from_iter(placements().map(|placement| &placement.node)).len();
        let place = format!("{nodes} node{} for gang {}", if nodes == 1 { "" } else { "s" }, self.roster.name());
        let explanation = explanation_of(*grounds, victims.len(), &place);
        self.park(Some(&explanation), Changes::ROOM | Changes::NODES | Changes::OTHER_DEVICES, self.now + TRY_AGAIN);
    }

    /// Returns when GPUs may be reserved, if that is not yet.
    fn change_reservations(&mut self, reservation_change: ReservationChange) -> Option<Instant> {
        match reservation_change {
            ReservationChange::AsItIs => {}
            ReservationChange::NotBefore(from) => return Some(from),
            ReservationChange::Start(assignments) => {
                tracing::info!(gang = %self.roster.member.gang, "saving GPUs");
                let others =
                    self.leader.reservations.all().filter(|(_, other)| other.is_for_starving() && other.gang.is_some());
                for other in Vec::from_iter(others.map(|(pod, _)| pod.clone())) {
                    self.leader.revoke_reservation(&other, self.now + RECONSIDER, self.cluster);
                }
                self.reserve(&assignments, |_| Some(Purpose::Starving));
            }
            ReservationChange::End => {
                self.end_reservations();
                self.state.refused_since = Some(self.now);
            }
        }
        None
    }

    /// Forgets the nodes that kube-scheduler has refused. Returns when to try them again, if there were any.
    fn start_over(&mut self) -> Option<Instant> {
        let mut refusals = 0;
        for pod in &self.roster.ready {
            if let Some(workload) = self.leader.queue.get_mut(pod.key())
                && !workload.refused_on.is_empty()
            {
                workload.refused_on.clear();
                refusals = refusals.max(workload.scheduler_refusals);
            }
        }
        (refusals > 0).then(|| self.now + backoff(LOOK_AGAIN, refusals, LONGEST_BACKOFF))
    }

    fn wait(&mut self, Refusal { refused, placeholders, reservation_change, work }: Refusal) {
        let now = self.now;
        self.state.refused_since.get_or_insert(now);
        let reserve_from = self.change_reservations(reservation_change);
        let start_over = self.start_over();
        let backoff_end = (work > TURN).then(|| now + BACKOFF_PER_UNIT_OF_WORK * work.min(u32::MAX.into()) as u32);
        self.state.retry_from = start_over.max(backoff_end);
        if let Some(placeholders) = placeholders {
            self.state.placeholders = placeholders;
        }
        self.leader.warn(&refused.report.to_warn, self.cluster, now);
        let mut explanation = refused.report.explanation.clone();
        let own = self.leader.reservations.of_gang(&self.roster.member.gang);
        if own.iter().any(|(_, own)| own.is_for_starving()) {
            explanation.message += " GPUs are being saved for the gang as they become free.";
        }
        let interval = wait::interval(&refused.report, self.leader.gangs.len() + 1).max(RECONSIDER);
        let deadlines = [reserve_from, start_over, refused.report.good_until].into_iter().flatten();
        let timer = deadlines.filter(|deadline| now < *deadline).fold(now + interval, Instant::min);
        self.state.refusal = Some(refused);
        self.park(Some(&explanation), Changes::all() - Changes::TAKEN - Changes::DISRUPTIONS, timer);
    }

    pub fn apply(mut self, step: Step) {
        match step {
            Step::Pause(until) => self.park(None, Changes::empty(), until),
            Step::TakeBack(pods) => self.take_back(&pods),
            Step::Allocate(assignments) => self.allocate(&assignments),
            Step::Start(assignments) => self.start(&assignments),
            Step::Hold(explanation) => self.hold(&explanation),
            Step::Preempt(room) => self.preempt(&room),
            Step::StopPreempting => {
                self.end_reservations();
                self.stop_waiting();
                self.park(None, Changes::empty(), self.now);
            }
            Step::Wait(refusal) => self.wait(refusal),
        }
    }
}
