//! The terms on which a pod waits: what its events say, which pods get the same answer, and what wakes it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{Node, Reason};

use super::allocate::Found;
use super::allocate::by_kube_scheduler::{self, Devices};
use super::preempt::{VictimSearch, grounds};
use super::reserve::{self, Reserve};
use super::{Decision, Inputs, Subject, borrow, explain};
use crate::changes::Changes;
use crate::cluster::Cluster;
use crate::explanation::{Explanation, Obstacle, Outlook};
use crate::object::Key;
use crate::queue::{GateAdvice, Group, Refused, Report, Workload};
use crate::request::Precedence;
use crate::reservations::{Grounds, Plan};

/// Explanations are worked out again at least this far apart, and at most.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1200);
/// What a turn is taken to cost at least.
const WORK_OF_A_LOOK: u64 = 2_000;
/// A refusal by the filters that took more work than this moves the pod to the slow lane.
const WORK_OF_SLOW_FILTERS: u64 = 1_500;

pub struct Wait {
    pub group: Group,
    pub refusal: Refused,
    /// The claims that wait.
    pub claims: Vec<Key>,
    pub reserve: Reserve,
    pub precedence: Precedence,
    /// Whether its next turn is to be in the slow lane.
    pub is_slow: bool,
}

/// A refusal that takes several turns to work out.
pub enum Progress {
    Explaining(Box<explain::Progress>),
    LookingForVictims(Box<Explained>),
}

/// Why a pod has no place, and the search for victims that could make one.
pub struct Explained {
    report: Report,
    search: VictimSearch,
}

/// How long an explanation stands, so that those of all waiting pods together take a fifth of the time at most.
pub fn interval(report: &Report, waiting_pods: usize) -> Duration {
    let nanoseconds = 100 * report.cost.max(WORK_OF_A_LOOK);
    Duration::from_nanos(nanoseconds.saturating_mul(5 * waiting_pods as u64)).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A hash that is equal for pods of one team for which the same nodes have room. Replicas stay together, since
/// reservations may be open to them.
fn request_signature(subject: Subject, cluster: &Cluster) -> u64 {
    let teams = cluster.snapshot.pods.accounts.teams.selecting(subject.pod.key().namespace());
    hash((
        &subject.request.pod_request,
        &subject.pod.owner,
        subject.pending.may_preempt,
        subject.request.borrowing,
        teams,
    ))
}

/// A hash that is equal for pods that the filters cannot tell apart either.
fn full_signature(subject: Subject, cluster: &Cluster) -> u64 {
    let Subject { pod, pending, request, refused } = subject;
    let foreign = Vec::from_iter(request.foreign.iter().map(|(key, _)| key));
    let allocated = Vec::from_iter(request.allocated.iter().map(|(key, _)| key));
    let identity = (pod.key().namespace(), &pod.labels, pod.priority, pending.has_models_outside(&request.claims));
    let constraints = (&pod.affinity, &pending.spread, &pod.ports, &pod.volumes, &pod.requests.others);
    hash((request_signature(subject, cluster), identity, constraints, foreign, allocated, refused, &pending.nominated))
}

/// Notes with a report for what it was worked out, and how long it stays good.
pub fn to_refused(report: Report, signature: u64, inputs: Inputs) -> Refused {
    let queue = inputs.leader.queue;
    Refused {
        generation: queue.generation(Refused::depends_on(&report)),
        fresh_until: inputs.now + interval(&report, queue.len()),
        report: Arc::new(report),
        signature,
    }
}

/// A wait with no reservation, in the ordinary lane.
fn simple(report: Report, signature: u64, wakes_on: Changes, claims: &[Key], inputs: Inputs) -> Wait {
    let refusal = to_refused(report, signature, inputs);
    Wait {
        group: Group { signature, wakes_on },
        refusal,
        claims: claims.to_vec(),
        reserve: Reserve::Nothing,
        precedence: Precedence { is_guaranteed: false, priority: inputs.pod.priority },
        is_slow: false,
    }
}

pub fn over_quota(cluster: &Cluster, explanation: Explanation, inputs: Inputs) -> Wait {
    let pod = inputs.pod;
    let signature = hash((pod.key().namespace(), cluster.quotas.awaiting(pod.key())));
    let report = Report { gate: GateAdvice::Keep, ..Report::new(explanation) };
    simple(report, signature, Changes::QUOTA | Changes::NODES, &pod.claims, inputs)
}

/// For a pod that kube-scheduler would bind at once.
pub fn held_back(explanation: Explanation, inputs: Inputs) -> Wait {
    let report = Report { gate: GateAdvice::Keep, ..Report::new(explanation) };
    simple(report, hash(inputs.pod.key()), Changes::ROOM | Changes::NODES, &inputs.pod.claims, inputs)
}

/// For an opportunistic pod that would take the GPU from which a guest has been evicted for another.
pub fn yielding(node: &str, until: Instant, inputs: Inputs) -> Wait {
    let obstacle = Obstacle::Gpus(Reason::Saved);
    let message =
        format!("{}: the room on node {node} is for an ordinary pod. {}", obstacle.headline(), Outlook::Helps);
    let report = Report { good_until: Some(until), ..Report::new(Explanation::new(obstacle, message, true)) };
    simple(report, hash(inputs.pod.key()), Changes::ROOM | Changes::NODES, &inputs.pod.claims, inputs)
}

/// For a claim that nobody can allocate, unless a class changes.
pub fn invalid(explanation: Explanation, inputs: Inputs) -> Wait {
    let report = Report { is_hopeless: true, ..Report::new(explanation) };
    simple(report, hash(inputs.pod.key()), Changes::NODES, &inputs.pod.claims, inputs)
}

pub fn delegated(why: &str, subject: Subject, inputs: Inputs) -> Wait {
    let report = Report::new(Explanation::new(Obstacle::Gpus(Reason::Unjudged), why.into(), true));
    let is_allocated = |key: &Key| subject.request.allocated.iter().any(|(allocated, _)| allocated == key);
    let claims = Vec::from_iter(subject.pod.claims.iter().filter(|key| !is_allocated(key)).cloned());
    let wakes_on = Changes::ROOM | Changes::NODES | Changes::OTHER_DEVICES;
    simple(report, hash(subject.pod.key()), wakes_on, &claims, inputs)
}

/// Keeps the gate on a pod that kube-scheduler would take seconds to refuse, while every other pod waits.
fn keep_from_kube_scheduler(report: &mut Report, cluster: &Cluster) {
    // kube-scheduler may find the devices on a node that NVIDIA's driver serves.
    if cluster.settings.gate_costly_pods && !cluster.cache.foreign_slices.has_namesake() {
        report.gate = GateAdvice::Keep;
    }
}

/// For a pod that has used up its budget.
pub fn given_up(cluster: &Cluster, subject: Subject, inputs: Inputs) -> Wait {
    let mut report = Report { cost: super::total_budget(cluster), ..Report::new(explain::gave_up()) };
    keep_from_kube_scheduler(&mut report, cluster);
    let wait = simple(
        report,
        full_signature(subject, cluster),
        Changes::ROOM | Changes::NODES,
        &subject.request.claims,
        inputs,
    );
    Wait { is_slow: true, ..wait }
}

pub fn is_still_good(refusal: &Refused, signature: u64, inputs: Inputs, now: Instant) -> bool {
    let report = &refusal.report;
    // A pod that is taken for hopeless is woken by less, so that must be up to date.
    refusal.signature == signature
        && !report.has_expired(inputs.now)
        && (refusal.generation == inputs.leader.queue.generation(Refused::depends_on(report))
            || (!report.is_hopeless && now < refusal.fresh_until))
}

fn wakes_on(report: &Report, subject: Subject, found: &Found) -> Changes {
    if report.is_hopeless {
        return Changes::NODES;
    }
    let mut changes = Changes::ROOM | Changes::NODES;
    if let Found::Filtered = found {
        changes |= Changes::PODS;
        changes.set(Changes::STORAGE, !subject.pod.volumes.is_empty());
        changes.set(Changes::OTHER_DEVICES, !subject.request.foreign.is_empty());
    }
    changes
}

/// Why the pod has no place, and how one can be made. An unfinished call leaves what it has found in `progress`.
fn work_out(
    cluster: &mut Cluster,
    progress: &mut Option<Progress>,
    subject: Subject,
    grounds: &[Grounds],
    inputs: Inputs,
    budget: &mut Budget,
) -> Result<(Report, Option<Plan>), Unfinished> {
    let so_far = progress.take().unwrap_or_else(|| Progress::Explaining(explain::Progress::new(subject).into()));
    let mut looking = match so_far {
        Progress::LookingForVictims(looking) => looking,
        Progress::Explaining(mut explaining) => {
            let Ok(looking) = explain_for_preemption(cluster, subject, grounds, &mut explaining, budget) else {
                *progress = Some(Progress::Explaining(explaining));
                return Err(Unfinished);
            };
            Box::new(looking)
        }
    };
    let Ok(plan) = looking.search.run(&mut looking.report, cluster, subject, inputs, budget) else {
        *progress = Some(Progress::LookingForVictims(looking));
        return Err(Unfinished);
    };
    Ok((looking.report, plan))
}

/// Whether the cluster has as much free as the pod takes, however that is scattered.
fn has_scattered_room(cluster: &mut Cluster, subject: Subject, budget: &mut Budget) -> Result<bool, Unfinished> {
    let footprints = cluster.footprints(&subject.request.pod_request, budget)?;
    let free: f64 = cluster.snapshot.allocator.fleet.nodes().map(Node::open_room).sum();
    Ok(footprints.iter().any(|footprint| footprint.gpus <= free + 1e-6))
}

/// Explains the refusal, and begins the search for victims on those of the grounds that can help.
fn explain_for_preemption(
    cluster: &mut Cluster,
    subject: Subject,
    grounds: &[Grounds],
    progress: &mut explain::Progress,
    budget: &mut Budget,
) -> Result<Explained, Unfinished> {
    let mut useful = Vec::new();
    for &grounds in grounds {
        let can_help = match grounds {
            Grounds::Move => has_scattered_room(cluster, subject, budget)?,
            Grounds::Priority => {
                !matches!(by_kube_scheduler::find(cluster, subject, Devices::Any, budget)?, Found::Placed(_))
            }
            Grounds::Guests | Grounds::Reclaim(..) | Grounds::Starving => true,
        };
        if can_help {
            useful.push(grounds);
        }
    }
    let mut report = explain::explain(cluster, subject, progress, budget)?;
    borrow::explain(subject.request.borrowing, &mut report);
    Ok(Explained { report, search: VictimSearch::new(useful, progress.take_usable()) })
}

/// For a pod that has no place.
pub fn refused(
    cluster: &mut Cluster,
    workload: &Workload,
    progress: &mut Option<Progress>,
    subject: Subject,
    found: &Found,
    inputs: Inputs,
    budget: &mut Budget,
) -> Result<Decision, Unfinished> {
    let has_slow_filters = matches!(found, Found::Filtered)
        && budget.spent() > WORK_OF_SLOW_FILTERS
        && cluster.snapshot.allocator.fleet.len() as u64 * 3 > WORK_OF_SLOW_FILTERS;
    let grounds = match subject.request.delegated {
        Some(_) => Vec::new(),
        None => grounds::worth_trying(cluster, subject, workload.preempt_from, inputs),
    };
    let signature = hash((full_signature(subject, cluster), &grounds));
    let own = workload.refusal.as_ref().filter(|refusal| is_still_good(refusal, signature, inputs, inputs.now));
    // Another pod's refusal will do only if nothing at all has changed since. So it is judged as at the end of the time
    // in which it would be good whatever had changed.
    let shared = inputs.leader.last_refusal;
    let shared = shared.filter(|refusal| is_still_good(refusal, signature, inputs, refusal.fresh_until));
    let refusal = match shared.or(own) {
        Some(refusal) => refusal.clone(),
        None => {
            let (mut report, plan) = work_out(cluster, progress, subject, &grounds, inputs, budget)?;
            if let Some(plan) = plan {
                return Ok(Decision::Preempt(plan, subject.request.clone()));
            }
            report.expire_by(workload.preempt_from.filter(|from| inputs.now < *from));
            let is_costly = workload.is_costly || budget.met_costly_work();
            if report.stalls_kube_scheduler || (report.is_hopeless && is_costly && workload.spent > super::TURN) {
                keep_from_kube_scheduler(&mut report, cluster);
            }
            // kube-scheduler would choose a node with another model, and might have the pod's volumes made there.
            if subject.pending.has_models_outside(&subject.request.claims) {
                report.gate = GateAdvice::Keep;
            }
            to_refused(report, signature, inputs)
        }
    };
    let reserve = reserve::consider(cluster, workload, subject, &refusal.report, inputs);
    let has_reservation = inputs.leader.reservations.of(subject.pod.key()).is_some();
    let group = if has_reservation || matches!(reserve, Reserve::Start { .. }) {
        Group::of_its_own(subject.pod.key(), wakes_on(&refusal.report, subject, &Found::Filtered))
    } else {
        let signature = if let Found::NoRoom = found { request_signature(subject, cluster) } else { signature };
        Group { signature, wakes_on: wakes_on(&refusal.report, subject, found) }
    };
    let is_slow = has_slow_filters || workload.is_costly || budget.met_costly_work();
    let claims = subject.request.claims.clone();
    let precedence = subject.request.precedence;
    Ok(Decision::Wait(Wait { group, refusal, claims, reserve, precedence, is_slow }))
}
