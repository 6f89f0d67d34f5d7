//! Parks a pod that gets no allocation from Tessera now.

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PreferredSchedulingTerm};
use rustc_hash::FxHashSet;
use tessera_allocator::{Placement, Reason};
use tessera_api::names::object_name;

use super::Commit;
use super::allocation::gpus_of;
use crate::actions::reserve::{RECONSIDER, Reserve};
use crate::actions::wait::{self, Wait};
use crate::cache::pod::Gate;
use crate::cache::reservation_record::ReservationRecord;
use crate::explanation::{Explanation, Obstacle};
use crate::object::Key;
use crate::queue::{GateAdvice, ReserveTiming, State, Workload};
use crate::request::{Precedence, ResolvedRequest};
use crate::reservations::{Purpose, Reservation};

/// kube-scheduler's longest backoff, within which it comes to a pod that is left to it.
const RESERVE_FOR_DELEGATED: Duration = Duration::from_secs(10);
/// The highest weight that a preference can have.
const STEERING_WEIGHT: i32 = 100;

/// When a refused pod is next to be asked whether anything is new.
pub fn next_look(workload: &Workload, waiting_pods: usize, now: Instant) -> Instant {
    let interval =
        workload.refusal.as_ref().map_or(RECONSIDER, |refusal| wait::interval(&refusal.report, waiting_pods));
    let reserve_from = workload.reserve.pause_end();
    let good_until = workload.refusal.as_ref().and_then(|refusal| refusal.report.good_until);
    let deadlines =
        [reserve_from, workload.next_event_from, good_until].into_iter().flatten().filter(|deadline| *deadline > now);
    deadlines.fold(now + interval, Instant::min)
}

fn preference_for(node: &str) -> PreferredSchedulingTerm {
    let values = Some(vec![node.into()]);
    let by_name = NodeSelectorRequirement { key: "metadata.name".into(), operator: "In".into(), values };
    let preference = NodeSelectorTerm { match_fields: Some(vec![by_name]), match_expressions: None };
    PreferredSchedulingTerm { weight: STEERING_WEIGHT, preference }
}

impl Commit<'_> {
    fn record(&self, node: &str, gpus: &[String], length: Duration) -> ReservationRecord {
        let suffix = format!("reserved-{}-{}", self.pod.version.number, self.leader.reservations.made());
        ReservationRecord {
            name: object_name(node, &suffix),
            node: node.into(),
            gpus: gpus.to_vec(),
            namespace: self.pod.key().namespace().into(),
            pod: self.pod.key().name().into(),
            seconds: length.as_secs(),
        }
    }

    pub(super) fn start_reservation(
        &mut self,
        node: Arc<str>,
        gpus: Vec<String>,
        claims: &[Key],
        precedence: Precedence,
        purpose: Purpose,
        length: Duration,
    ) {
        let pods = &self.cluster.snapshot.pods;
        let neighbours = match purpose {
            Purpose::Starving => &pods.on(&node).pods[..],
            Purpose::Preempting(_) | Purpose::Delegated | Purpose::ByHand => &[],
        };
        let replicas = neighbours.iter().flat_map(|neighbour| pods.replicas_with(neighbour));
        let revisions = FxHashSet::from_iter(replicas.filter_map(|placed| placed.pod.owner.clone()));
        let reservation = Reservation {
            record: (!matches!(purpose, Purpose::Delegated)).then(|| self.record(&node, &gpus, length)),
            is_recorded: false,
            revisions,
            node,
            gpus,
            claims: claims.to_vec(),
            precedence,
            gang: self.cluster.cache.gangs.membership_of(self.pod).map(|member| member.gang.clone()),
            purpose,
            since: self.now,
            until: self.now + length,
        };
        self.leader.reservations.start(self.pod.key(), reservation, self.cluster);
    }

    /// Reserves the GPUs of a placement, and ends the reservations that were on them.
    pub(super) fn reserve_placement(
        &mut self,
        placement: &Placement,
        request: &ResolvedRequest,
        purpose: Purpose,
        length: Duration,
    ) {
        let gpus = gpus_of(placement);
        self.displace_reservations(&placement.node, &gpus, request.precedence);
        let node = placement.node.as_str().into();
        self.start_reservation(node, gpus.into_iter().collect(), &request.claims, request.precedence, purpose, length);
    }

    /// Has the webhook let kube-scheduler allocate for the pod.
    pub(super) fn leave_to_kube_scheduler(&self, workload: &Workload) {
        if let Some(waiting) = self.cluster.admission.lock().turns.waiting.get_mut(&workload.uid) {
            waiting.is_delegated = true;
        }
    }

    fn reserve(&mut self, workload: &mut Workload, reserve: Reserve, wait: &Wait) {
        let key = self.pod.key();
        match reserve {
            Reserve::Nothing => {}
            Reserve::Later(timing) => workload.reserve = timing,
            Reserve::End(again_from) => {
                self.leader.reservations.end(key, self.cluster);
                workload.reserve = ReserveTiming::From(again_from);
                workload.last_event = None;
            }
            Reserve::Start { node, gpus, displaces } => {
                tracing::info!(pod = %key, node = &*node, "saving GPUs");
                if let Some(other) = displaces {
                    self.leader.revoke_reservation(&other, self.now + RECONSIDER, self.cluster);
                }
                let length = self.cluster.settings.reserve_for;
                self.start_reservation(node, gpus, &wait.claims, wait.precedence, Purpose::Starving, length);
                workload.reserve = ReserveTiming::From(self.now + length);
                workload.last_event = None;
            }
        }
    }

    /// What the pod's event says. For a pod that has a reservation, it is about the reservation.
    fn explanation(&self, wait: &Wait) -> Explanation {
        let report = &wait.refusal.report;
        let mut explanation = report.explanation.clone();
        if let Some(reservation) = self.leader.reservations.of(self.pod.key()).filter(|own| own.is_for_starving()) {
            let message = format!(
                "This pod is next on node {}, where {} GPUs are being saved for it as they become free.{}",
                reservation.node,
                reservation.gpus.len(),
                report.about_victims
            );
            let is_about_room = matches!(explanation.obstacle, Obstacle::Gpus(reason) if reason.waiting_helps());
            let obstacle = if is_about_room { explanation.obstacle } else { Obstacle::Gpus(Reason::Busy) };
            let next_step = if report.about_victims.is_empty() { None } else { explanation.next_step };
            return Explanation { next_step, ..Explanation::new(obstacle, message, true) };
        }
        if report.gate == GateAdvice::Keep && self.pending.gate == Gate::Ours && !implies_gate(explanation.obstacle) {
            explanation.message += if self.pending.has_models_outside(&wait.claims) {
                " The pod keeps its scheduling gate, since kube-scheduler does not know its tessera.dev/gpu-model."
            } else {
                " The pod keeps its scheduling gate, since kube-scheduler would take long to refuse it."
            };
        }
        explanation
    }

    fn park(mut self, mut workload: Box<Workload>, wait: Wait, steer: Option<Vec<PreferredSchedulingTerm>>) {
        let explanation = self.explanation(&wait);
        self.leader.record_event(&mut workload, &self.pod.version, &explanation, self.now);
        let gate = wait.refusal.report.gate;
        workload.waits_for = Some((explanation.obstacle, wait.claims.len()));
        workload.is_slow = wait.is_slow;
        workload.refusal = Some(wait.refusal);
        if gate == GateAdvice::Keep {
            workload.gate_from = self.now;
        }
        let is_overdue = self.gate_deadline(&workload) <= self.now;
        // kube-scheduler would search for GPUs that are not there, while the pods that have theirs wait to be bound.
        workload.yields_to_allocations = self.pending.gate == Gate::Ours
            && matches!(explanation.obstacle, Obstacle::Gpus(Reason::Busy | Reason::Fragmented | Reason::Saved))
            && self.leader.serving.values().any(|serving| serving.allocation.is_some());
        let is_released = match gate {
            GateAdvice::Release => is_overdue || !workload.yields_to_allocations,
            GateAdvice::KeepUntilOverdue => is_overdue,
            GateAdvice::Keep => false,
        };
        if self.pending.gate == Gate::Ours && is_released && !self.is_in_gang() {
            return self.ungate(workload, steer);
        }
        let timer = next_look(&workload, self.leader.queue.len(), self.now);
        self.leader.queue.put(workload, State::Unschedulable(wait.group), Some(timer));
    }

    pub(super) fn wait(mut self, mut workload: Box<Workload>, mut wait: Wait) {
        if self.leader.reservations.plan_of(self.pod.key()).is_some() {
            self.leader.reservations.end(self.pod.key(), self.cluster);
        }
        let reserve = std::mem::replace(&mut wait.reserve, Reserve::Nothing);
        self.reserve(&mut workload, reserve, &wait);
        self.leader.warn(&wait.refusal.report.to_warn, self.cluster, self.now);
        self.leader.last_refusal = Some(wait.refusal.clone());
        self.park(workload, wait, None);
    }

    pub(super) fn delegate(mut self, mut workload: Box<Workload>, wait: Wait, placement: Option<Placement>) {
        let key = self.pod.key();
        self.leave_to_kube_scheduler(&workload);
        // Holders would keep kube-scheduler off the very GPUs that it is to allocate.
        if self.leader.reservations.of(key).is_some_and(|own| !own.is_for_delegated()) {
            self.leader.reservations.end(key, self.cluster);
        }
        let Some(placement) = placement else { return self.park(workload, wait, None) };
        let may_reserve =
            workload.delegations == 0 || matches!(workload.reserve, ReserveTiming::From(from) if from <= self.now);
        if may_reserve && self.leader.reservations.of(key).is_none() {
            workload.delegations += 1;
            let request =
                ResolvedRequest { claims: wait.claims.clone(), precedence: wait.precedence, ..Default::default() };
            self.reserve_placement(&placement, &request, Purpose::Delegated, RESERVE_FOR_DELEGATED);
        }
        let mut steer = self.pending.rules.preferred().to_vec();
        steer.push(preference_for(&placement.node));
        self.park(workload, wait, Some(steer));
    }
}

/// Whether the obstacle itself says why the pod keeps its gate.
fn implies_gate(obstacle: Obstacle) -> bool {
    matches!(obstacle, Obstacle::Gpus(Reason::Quota) | Obstacle::ClaimMoving | Obstacle::Budget)
}
