//! Applies a decision: enters its holds and reservations, asks for its effects, and puts the pod into its next state.

mod allocation;
mod claim_list;
mod gang;
mod preemption;
mod waiting;

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::PreferredSchedulingTerm;
use tessera_allocator::Reason;

pub use self::gang::GangCommit;
pub use self::waiting::next_look;
use crate::actions::{self, Decision};
use crate::cache::claims::ReservedFor;
use crate::cache::pod::{Gate, Pending, PodInfo};
use crate::cluster::Cluster;
use crate::effect::{Effect, Serve, Ticket, Ungate};
use crate::explanation::{Explanation, Obstacle, Outlook};
use crate::leader::{LeaderState, Serving};
use crate::queue::{ReserveTiming, State, Workload};

/// How soon a pod is looked at again while something that it needs is being made or cleared.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// A claim is often created just after its pod.
const EXPLAIN_CLAIM_MISSING_AFTER: Duration = Duration::from_secs(30);
const AWAIT_VICTIMS: Duration = Duration::from_secs(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// What applying one decision touches.
pub struct Commit<'a> {
    pub leader: &'a mut LeaderState,
    pub cluster: &'a mut Cluster,
    pub pod: &'a Arc<PodInfo>,
    pub pending: &'a Pending,
    pub now: Instant,
}

/// `first`, doubled for each time after the first.
pub fn backoff(first: Duration, times: u32, longest: Duration) -> Duration {
    first.saturating_mul(2u32.saturating_pow(times.saturating_sub(1))).min(longest)
}

pub fn write_refused(answer: &str) -> Explanation {
    let obstacle = Obstacle::WriteRefused;
    let answer = answer.trim_end_matches('.');
    let message =
        format!("{}: {answer}. Tessera tries again. Waiting helps only if that is mended.", obstacle.headline());
    Explanation::new(obstacle, message, false)
}

impl Commit<'_> {
    pub fn apply(self, mut workload: Box<Workload>, decision: Decision) {
        workload.is_slow = false;
        match decision {
            Decision::LeaveGated => {
                workload.waits_for = None;
                let timer = self.lacks_templates().then_some(self.now + LOOK_AGAIN);
                self.leader.queue.put(workload, State::Gated, timer);
            }
            Decision::AwaitClaims => self.await_claims(workload),
            Decision::AwaitPodGroup => self.await_pod_group(workload),
            Decision::WithGang(_) => self.leader.queue.put(workload, State::Gated, Some(self.now + LOOK_AGAIN)),
            Decision::AwaitBind(timer) => self.await_bind(workload, timer),
            Decision::AwaitVictims => self.leader.queue.put(workload, State::Backoff, Some(self.now + AWAIT_VICTIMS)),
            Decision::TakeBack => self.take_back(workload),
            Decision::StartOver => self.start_over(workload),
            Decision::Allocate(request, placement) => self.allocate(workload, &request, &placement),
            Decision::Preempt(plan, request) => self.preempt(workload, &plan, &request),
            Decision::StopPreempting(pause) => self.stop_preempting(workload, pause),
            Decision::Delegate(wait, placement) => self.delegate(workload, wait, placement),
            Decision::Wait(wait) => self.wait(workload, wait),
        }
    }

    fn lacks_templates(&self) -> bool {
        self.pending.templates.iter().any(|(key, _)| !self.cluster.cache.templates.contains(key))
    }

    /// Whether the pod's gate comes off only with those of its gang.
    fn is_in_gang(&self) -> bool {
        self.cluster.cache.gangs.membership_of(self.pod).is_some()
    }

    fn gate_deadline(&self, workload: &Workload) -> Instant {
        workload.gate_from + self.cluster.settings.gate_limit
    }

    /// A `Serve` with no steps yet.
    fn new_serve(&mut self, workload: &Workload) -> Serve {
        self.cluster.tickets += 1;
        Serve {
            ticket: Ticket(self.cluster.tickets),
            pod: self.pod.version.clone(),
            since: workload.since,
            holders: Vec::new(),
            writes: Vec::new(),
            sequence: None,
            steer: None,
            pin: None,
            starts_gang: false,
            ungate: Ungate::Never,
        }
    }

    fn serve(&mut self, workload: Box<Workload>, serve: Serve, allocation: Option<(Arc<str>, String)>) {
        // Without its gate a pod counts against its quotas.
        self.cluster.quotas.admit(self.pod.key());
        let claims = serve.writes.iter().map(|write| write.claim.clone()).collect();
        self.leader.serving.insert(serve.ticket, Serving { pod: serve.pod.clone(), claims, stored: 0, allocation });
        self.leader.queue.put(workload, State::Writing(serve.ticket), None);
        if self.is_in_gang() {
            self.leader.unsent.push_back(serve);
        } else {
            self.leader.effects.push(Effect::Serve(serve));
        }
    }

    /// Takes the gate off. The pod has another turn after that.
    fn ungate(&mut self, workload: Box<Workload>, steer: Option<Vec<PreferredSchedulingTerm>>) {
        let serve = Serve { steer, ungate: Ungate::Always, ..self.new_serve(&workload) };
        self.serve(workload, serve, None);
    }

    /// The explanation for a pod that lacks a claim. kube-scheduler gives none.
    fn claim_missing(&self) -> Explanation {
        let claims = &self.cluster.cache.claims;
        let missing = self.pod.claims.iter().find(|key| claims.get(key).is_none_or(|claim| claim.deleting));
        let detail = match missing {
            Some(key) if claims.get(key).is_some() => format!("ResourceClaim {} is being deleted", key.name()),
            Some(key) => format!("there is no ResourceClaim {}", key.name()),
            None => "Kubernetes has not made it from its template, and `kubectl gpu why` says why".into(),
        };
        let reason = Reason::NoClaim;
        let message = format!("{}: {detail}. {}", reason.headline(), Outlook::OnlyIf("the claim is created"));
        Explanation::new(Obstacle::Gpus(reason), message, false)
    }

    fn await_claims(mut self, mut workload: Box<Workload>) {
        let Commit { pod, pending, now, .. } = self;
        // A pod whose claims are all in the cache comes here only if one of them may be out of date.
        let is_in_doubt = self.cluster.has_all_claims(pod, pending);
        if is_in_doubt {
            workload.waits_for = None;
        } else {
            workload.waits_for = Some((Obstacle::Gpus(Reason::NoClaim), 1));
            self.stop_waiting(&mut workload);
        }
        let next_event_from = workload.since + EXPLAIN_CLAIM_MISSING_AFTER;
        let explanation = match self.leader.templates.refusal(pending) {
            Some(answer) => Some(write_refused(answer)),
            None if !is_in_doubt && next_event_from <= now => Some(self.claim_missing()),
            None => None,
        };
        if let Some(explanation) = explanation {
            workload.waits_for = Some((explanation.obstacle, 1));
            self.leader.record_event(&mut workload, &pod.version, &explanation, now);
        }
        if now - workload.since >= claim_list::REPAIR_AFTER
            && let Some(list) = claim_list::full_list(pod, pending, &self.cluster.cache)
            && self.leader.status_writes.is_over(pod.key(), now)
        {
            self.leader.status_writes.start(pod.key(), now);
            self.leader.effects.push(Effect::ListClaims(pod.version.clone(), list));
        }
        // A pod under a quota is let in only once its claims exist. Otherwise it could hold the room that a pod needs
        // whose claim holds the room of Kubernetes' own quota.
        if self.cluster.quotas.awaiting(pod.key()).is_some() || self.is_in_gang() {
            workload.gate_from = now;
        } else if pending.gate == Gate::Ours && self.gate_deadline(&workload) <= now {
            return self.ungate(workload, None);
        }
        let needs_watching = self.lacks_templates() || (!pending.claims_named && pending.templated_claims > 1);
        let timer = if needs_watching {
            Some(now + LOOK_AGAIN)
        } else if pending.gate == Gate::Ours {
            Some(self.gate_deadline(&workload).max(now + LOOK_AGAIN))
        } else {
            None
        };
        let event_times =
            [Some(next_event_from), workload.next_event_from].into_iter().flatten().filter(|from| now < *from);
        self.leader.queue.put(workload, State::Gated, event_times.chain(timer).min());
    }

    /// Forgets why the pod waited.
    fn stop_waiting(&mut self, workload: &mut Workload) {
        workload.refusal = None;
        let ended = self.leader.reservations.end(self.pod.key(), self.cluster);
        if ended.is_some() {
            workload.reserve = ReserveTiming::From(self.now);
        }
    }

    /// The same for a pod that is allocated on `node`. Room that was made for it there is kept until it is bound, since
    /// a write may yet fail.
    fn stop_waiting_on(&mut self, workload: &mut Workload, node: Option<&str>) {
        if self.leader.reservations.plan_of(self.pod.key()).is_none_or(|plan| Some(&*plan.node) != node) {
            self.stop_waiting(workload);
        }
    }

    fn await_bind(mut self, mut workload: Box<Workload>, timer: Option<Instant>) {
        let node = self.cluster.snapshot.pods.get(self.pod.key()).map(|placed| placed.node.clone());
        self.stop_waiting_on(&mut workload, node.as_deref());
        if self.pending.gate == Gate::Ours {
            return self.ungate(workload, None);
        }
        workload.waits_for = None;
        self.leader.events.drop_explanation(self.pod.key());
        self.leader.queue.put(workload, State::AwaitingBind, timer);
    }

    /// A claim that is reserved for the pod is first unreserved, and cleared only if no binding follows.
    fn clear_allocations(&mut self) {
        for claim in actions::revocable_claims(self.pod, self.cluster) {
            if self.leader.claim_writes.is_over(&claim.version.key, self.now) {
                self.leader.claim_writes.start(&claim.version.key, self.now);
                tracing::info!(pod = %self.pod.key(), claim = %claim.version.key, "taking back an allocation that does not bind");
                self.leader.effects.push(match claim.reserved_for {
                    ReservedFor::Nobody => Effect::Deallocate(claim.version.clone()),
                    ReservedFor::One(_) | ReservedFor::Several => Effect::Unreserve(claim.version.clone()),
                });
            }
        }
    }

    fn take_back(mut self, workload: Box<Workload>) {
        self.clear_allocations();
        self.leader.queue.put(workload, State::AwaitingBind, Some(self.now + LOOK_AGAIN));
    }

    fn start_over(self, mut workload: Box<Workload>) {
        let tried = std::mem::take(&mut workload.refused_on);
        // One refusal may only mean that kube-scheduler's cache was behind.
        if workload.scheduler_refusals > 1 {
            let obstacle = Obstacle::RefusedByScheduler;
            let message = format!(
                "{}, last {}. Tessera tries again. Its FailedScheduling event says whether waiting helps.",
                obstacle.headline(),
                tried.last().map_or("", |node| node)
            );
            workload.waits_for = Some((obstacle, self.pod.claims.len()));
            self.leader.record_event(
                &mut workload,
                &self.pod.version,
                &Explanation::new(obstacle, message, false),
                self.now,
            );
        }
        let pause = backoff(LOOK_AGAIN, workload.scheduler_refusals, LONGEST_BACKOFF);
        self.leader.queue.put(workload, State::Backoff, Some(self.now + pause));
    }
}
