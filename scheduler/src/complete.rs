//! Takes the results of effects. An answer may come late, and after this replica has stopped leading.

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::resource::v1::ResourceClaim;

use crate::Scheduler;
use crate::cache::claims::Held;
use crate::cache::pod::{Gate, PodInfo};
use crate::cluster::Cluster;
use crate::commit::{backoff, write_refused};
use crate::effect::{ClaimWrite, Failure, Outcome, Ticket, WriteOutcome};
use crate::events::QueuedEvent;
use crate::leader::{LeaderState, Serving};
use crate::ledger::HoldState;
use crate::object::Version;
use crate::queue::{Attempt, State};
use crate::reconcile::evictions;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// A refusal may pass, and a pod's other victims may have gone already.
const REFUSALS_BEFORE_SPARING: u32 = 3;

pub fn apply(scheduler: &mut Scheduler, outcome: Outcome, now: Instant) {
    match outcome {
        Outcome::Written(write, outcome) => settle_write(scheduler, &write, outcome, now),
        Outcome::Served { ticket, ungated, failure } => {
            if let Some(leader) = &mut scheduler.leader
                && let Some(serving) = leader.serving.remove(&ticket)
            {
                settle_serve(&mut scheduler.cluster, &serving, ticket, ungated, now);
                requeue(leader, &scheduler.cluster, serving, ticket, failure, now);
            }
        }
        Outcome::ClaimChanged(claim) => observe_answer(scheduler, &claim, now),
        Outcome::ClaimGone(claim) => {
            let mut state = scheduler.cluster.admission.lock();
            state.turns.is_stale |= state.ledger.release(&claim.uid, |hold| matches!(hold, HoldState::Approved(_)));
        }
        Outcome::Confirmed(mismatch) => {
            if let Some(leader) = &mut scheduler.leader {
                evictions::evict_confirmed(&mismatch, &scheduler.cluster, leader, now);
            }
        }
        Outcome::EvictionRefused(pod, answer) => {
            if let Some(leader) = &mut scheduler.leader {
                evictions::record_refusal(&pod, &answer, leader);
                spare(&pod, leader, &mut scheduler.cluster, now);
            }
        }
        Outcome::HolderChanged(gpu, holder) => scheduler.cluster.assume_holder(&gpu, holder, now),
        Outcome::TemplateRefused(key, answer) => {
            if let Some(leader) = &mut scheduler.leader {
                leader.templates.note_refusal(key, answer, now);
            }
        }
    }
}

/// Has a pod look for other victims once the eviction of one has been refused again and again.
fn spare(victim: &Version, leader: &mut LeaderState, cluster: &mut Cluster, now: Instant) {
    let Some(pod) = leader.reservations.preemptor_of(&victim.uid).cloned() else { return };
    let Some(workload) = leader.queue.get_mut(&pod) else { return };
    workload.eviction_refusals += 1;
    if workload.eviction_refusals >= REFUSALS_BEFORE_SPARING {
        leader.refused_evictions.start(&victim.uid, now);
        leader.revoke_reservation(&pod, now, cluster);
    }
}

fn is_known(cluster: &Cluster, claim: &Version) -> bool {
    cluster.cache.claims.get(&claim.key).is_some_and(|known| known.version.uid == claim.uid)
}

/// Takes the answer to a write of a claim, unless the watch has already seen the claim go.
fn observe_answer(scheduler: &mut Scheduler, claim: &ResourceClaim, now: Instant) {
    if is_known(&scheduler.cluster, &Version::of(&claim.metadata)) {
        scheduler.observe(claim, now);
    }
}

/// Whatever takes the place of the assumed hold is entered before that is released, so there is no moment between.
fn settle_write(scheduler: &mut Scheduler, write: &ClaimWrite, outcome: WriteOutcome, now: Instant) {
    match outcome {
        WriteOutcome::Stored(claim) => {
            observe_answer(scheduler, &claim, now);
            if let Some(serving) = scheduler.leader.as_mut().and_then(|leader| leader.serving.get_mut(&write.ticket)) {
                serving.stored += 1;
            }
            let assumed = HoldState::Assumed(write.ticket);
            scheduler.cluster.admission.lock().ledger.release(&write.claim.uid, |hold| hold == assumed);
            return;
        }
        WriteOutcome::Unknown(based_on) => {
            let cluster = &scheduler.cluster;
            let claim = write.claim.at(based_on);
            if is_known(cluster, &claim)
                && !cluster.cache.claims.is_outdated(&claim)
                && let Some(held) = Held::of(&write.allocation)
            {
                cluster.admission.lock().ledger.enter(&claim, HoldState::Approved(based_on), held, now);
            }
        }
        WriteOutcome::Failed => {}
    }
    scheduler.cluster.admission.lock().ledger.give_up(&write.claim.uid, write.ticket, now);
}

/// Releases the holds of the writes that were never sent, and notes that the gate is off.
fn settle_serve(cluster: &mut Cluster, serving: &Serving, ticket: Ticket, ungated: Option<u64>, now: Instant) {
    for claim in &serving.claims {
        cluster.admission.lock().ledger.give_up(&claim.uid, ticket, now);
    }
    let key = &serving.pod.key;
    if let Some(version) = ungated.map(|number| serving.pod.at(number))
        && let Some(known) = cluster.cache.pods.get(key).filter(|known| known.version.precedes(&version))
    {
        let mut pod = PodInfo { version, ..PodInfo::clone(known) };
        if let Some(pending) = &mut pod.pending {
            pending.gate = Gate::Open;
        }
        cluster.set_pod(key, Some(Arc::new(pod)));
    }
}

fn requeue(
    leader: &mut LeaderState,
    cluster: &Cluster,
    serving: Serving,
    ticket: Ticket,
    failure: Option<Failure>,
    now: Instant,
) {
    let Serving { pod, claims, stored, allocation } = serving;
    let Some(known) = cluster.cache.pod_at(&pod) else { return };
    let mut allocated_on = None;
    if let Some((node, message)) = allocation
        && stored == claims.len()
    {
        leader.events.record(&pod.key, QueuedEvent::allocated(&pod, message));
        allocated_on = Some(node);
    }
    if leader.queue.get_mut(&pod.key).is_none_or(|workload| workload.state != State::Writing(ticket)) {
        return;
    }
    let Some(mut workload) = leader.queue.take(&pod.key) else { return };
    if let Some(node) = allocated_on {
        let unschedulable = known.pending.as_ref().and_then(|pending| pending.unschedulable.clone());
        workload.attempt = Some(Attempt { node, at: now, unschedulable });
        workload.last_event = None;
        workload.waits_for = None;
    }
    let Some(failure) = failure else {
        workload.failures = 0;
        return leader.queue.activate(workload);
    };
    workload.failures += 1;
    // A single failure is no news to the pod's owner.
    if let Failure::Refused(answer) = failure
        && workload.failures > 1
    {
        let explanation = write_refused(&answer);
        workload.waits_for = Some((explanation.obstacle, claims.len().max(1)));
        leader.record_event(&mut workload, &pod, &explanation, now);
    }
    let pause = backoff(FIRST_RETRY, workload.failures, LONGEST_RETRY);
    leader.queue.put(workload, State::Backoff, Some(now + pause));
}
