//! Decides what is to become of one pod. A decision changes nothing but caches; `commit` applies it.

pub mod allocate;
pub mod borrow;
pub mod explain;
pub mod gang;
pub mod preempt;
pub mod reserve;
mod rollout;
mod shared_claims;
pub mod wait;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{Allocator, Placement};

use self::allocate::Found;
use self::wait::{Progress, Wait};
use crate::cache::ClusterCache;
use crate::cache::claims::{Claim, is_foreign};
use crate::cache::pod::{Gate, Member, Pending, PodInfo};
use crate::cache::storage::Binding;
use crate::cluster::Cluster;
use crate::cooldown::Cooldown;
use crate::filters::{Block, Context, Filters};
use crate::queue::{Attempt, Queue, Refused, Workload};
use crate::request::{Borrowing, Reading, ResolvedRequest};
use crate::reservations::{Plan, Reservations};
use crate::snapshot::Snapshot;

/// The work of one turn: about 2 ms in a release build.
pub const TURN: u64 = 20_000;
/// kube-scheduler backs off for up to 10 s, so an `Unschedulable` that still stands after this is about the node.
const TAKE_BACK_AFTER: Duration = Duration::from_secs(12);
/// The same for an `Unschedulable` from before the allocation, since its message need not change when it fails again.
const TAKE_BACK_ANYWAY_AFTER: Duration = Duration::from_secs(60);
/// kube-scheduler waits ten minutes for a volume to be made.
const TAKE_BACK_WHILE_PROVISIONING: Duration = Duration::from_secs(660);
/// After this many refusals by kube-scheduler, a pod that it can allocate is left to it.
const REFUSALS_BEFORE_DELEGATING: u32 = 3;

/// The most work that one decision gets, over all its turns.
pub fn total_budget(cluster: &Cluster) -> u64 {
    1_000 * TURN + 10_000 * cluster.snapshot.allocator.fleet.len() as u64
}

pub enum Decision {
    /// Another controller holds the pod back.
    LeaveGated,
    /// A claim is missing, or its allocation is in doubt.
    AwaitClaims,
    /// The PodGroup that states the size of its gang is missing.
    AwaitPodGroup,
    /// It starts only with the rest of its gang, so the turn is the gang's.
    WithGang(Arc<Member>),
    /// There is nothing to allocate. With the time at which to see whether kube-scheduler has bound the pod.
    AwaitBind(Option<Instant>),
    /// kube-scheduler has erased the allocation while the pods that it preempts for this one end.
    AwaitVictims,
    /// Clear the pod's allocations, so that it can try another node.
    TakeBack,
    /// kube-scheduler has refused every node that has room.
    StartOver,
    Allocate(ResolvedRequest, Placement),
    /// Make room, or go on making it.
    Preempt(Plan, ResolvedRequest),
    /// The room that is being made is of no use. The pod looks for no other victims for this long.
    StopPreempting(Duration),
    /// Leave the claims to kube-scheduler, and point it at the placement if there is one.
    Delegate(Wait, Option<Placement>),
    Wait(Wait),
}

/// A pod that is looking for a node.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub pod: &'a Arc<PodInfo>,
    pub pending: &'a Pending,
    pub request: &'a ResolvedRequest,
    /// The nodes on which kube-scheduler has refused it.
    pub refused: &'a [Arc<str>],
}

impl<'a> Subject<'a> {
    /// The pod's filters over the snapshot as it is now, and the allocator to use them with.
    pub fn filters(
        self,
        cache: &'a ClusterCache,
        snapshot: &'a mut Snapshot,
    ) -> (Result<Filters<'a>, Block<'a>>, &'a mut Allocator) {
        let Snapshot { allocator, pods, domains, other_devices, .. } = snapshot;
        let context = Context { cache, pods, pod: self.pod, pending: self.pending };
        let filters = Filters::new(context, self.request, domains, other_devices);
        (filters.map(|filters| filters.avoiding(self.refused)), allocator)
    }
}

/// The part of the leader's state that a decision reads.
#[derive(Clone, Copy)]
pub struct LeaderView<'a> {
    pub queue: &'a Queue,
    pub reservations: &'a Reservations,
    /// By UID, the pods on borrowed GPUs whose grace has begun.
    pub warnings: &'a Cooldown<Arc<str>>,
    /// By UID, the pods that the API server would not evict.
    pub refused_evictions: &'a Cooldown<Arc<str>>,
    /// The nodes whose guests were evicted for a pod that kube-scheduler allocates.
    pub cleared_nodes: &'a Cooldown<Arc<str>>,
    /// The last refusal that was worked out, which the next pod of the same kind shares.
    pub last_refusal: Option<&'a Refused>,
}

/// What a decision reads, apart from the cluster and the workload.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub leader: LeaderView<'a>,
    pub pod: &'a Arc<PodInfo>,
    pub pending: &'a Pending,
    /// kube-scheduler has just erased the allocation, on a node where it is preempting for the pod.
    pub is_preempting: bool,
    pub now: Instant,
}

/// The pod's claims that Tessera allocated and may clear again. Under budgets, those that kube-scheduler allocated
/// count too, if that was before the webhook refused the rest, since kube-scheduler would try for ever.
pub fn revocable_claims<'a>(pod: &PodInfo, cluster: &'a Cluster) -> Vec<&'a Claim> {
    let claims = || pod.claims.iter().filter_map(|key| cluster.cache.claims.get(key));
    let is_ours = |claim: &Claim| !is_foreign(claim, &cluster.catalog);
    let is_held_up =
        cluster.snapshot.pods.accounts.are_kept() && claims().any(|claim| claim.reach.is_none() && is_ours(claim));
    let is_left_over = |claim: &Claim| {
        is_held_up && claim.reach.is_some() && is_ours(claim) && claim.is_reserved_at_most_for(&pod.version)
    };
    claims().filter(|claim| claim.is_revocable_for(&pod.version) || is_left_over(claim)).collect()
}

/// Whether a claim shows no allocation although a write of one may yet succeed.
fn has_claim_in_doubt(pod: &PodInfo, cluster: &Cluster) -> bool {
    let ledger = &cluster.admission.lock().ledger;
    let mut claims = pod.claims.iter().filter_map(|key| cluster.cache.claims.get(key));
    claims.any(|claim| claim.reach.is_none() && !ledger.holds_of(&claim.version.uid).is_empty())
}

/// For a pod that has nothing left to allocate.
fn await_bind(attempt: Option<&Attempt>, inputs: Inputs, cluster: &Cluster) -> Decision {
    let Inputs { pod, pending, now, .. } = inputs;
    let Some(attempt) = attempt else { return Decision::AwaitBind(None) };
    if pending.unschedulable.is_none()
        || pending.nominated.as_ref() == Some(&attempt.node)
        || revocable_claims(pod, cluster).is_empty()
    {
        return Decision::AwaitBind(None);
    }
    let mut volume_claims = pod.volume_claims().filter_map(|key| cluster.cache.storage.claims.get(key));
    let patience = if volume_claims.any(|claim| claim.binding == Binding::Provisioning(attempt.node.clone())) {
        TAKE_BACK_WHILE_PROVISIONING
    } else if pending.unschedulable == attempt.unschedulable {
        TAKE_BACK_ANYWAY_AFTER
    } else {
        TAKE_BACK_AFTER
    };
    let deadline = attempt.at + patience;
    if deadline <= now { Decision::TakeBack } else { Decision::AwaitBind(Some(deadline)) }
}

/// For a pod that has found a place. kube-scheduler can allocate only devices that are published.
fn allocate_or_delegate(placement: Placement, workload: &Workload, subject: Subject, inputs: Inputs) -> Decision {
    let request = subject.request;
    if !placement.is_published() {
        return match &request.delegated {
            Some(why) => Decision::Delegate(wait::delegated(why, subject, inputs), None),
            None => Decision::Allocate(request.clone(), placement),
        };
    }
    if let Some(why) = request.delegated.as_ref().or(request.foreign_delegated.as_ref()) {
        return Decision::Delegate(wait::delegated(why, subject, inputs), Some(placement));
    }
    if workload.scheduler_refusals >= REFUSALS_BEFORE_DELEGATING {
        let why = "The claims are left to kube-scheduler: it has refused the nodes that Tessera chose.";
        return Decision::Delegate(wait::delegated(why, subject, inputs), None);
    }
    Decision::Allocate(request.clone(), placement)
}

/// For a pod that has claims to allocate.
fn find_place(
    cluster: &mut Cluster,
    workload: &Workload,
    progress: &mut Option<Progress>,
    inputs: Inputs,
    request: &ResolvedRequest,
    budget: &mut Budget,
) -> Result<Decision, Unfinished> {
    let Inputs { leader, pod, pending, .. } = inputs;
    let refused = workload.refused_on.clone();
    let subject = Subject { pod, pending, request, refused: &refused };
    let is_out_of_budget = workload.spent > total_budget(cluster);
    if let Some(plan) = leader.reservations.plan_of(pod.key()) {
        if is_out_of_budget {
            return Ok(Decision::StopPreempting(cluster.settings.reserve_for));
        }
        return preempt::follow(plan, cluster, workload, subject, inputs, budget);
    }
    let mut found = if is_out_of_budget {
        allocate::best_so_far(cluster, subject)
    } else {
        allocate::find(cluster, subject, &leader.reservations.open_to(pod, request.precedence, cluster), budget)?
    };
    if let Found::Placed(placement) = found {
        if request.borrowing == Borrowing::Allowed
            && let Some(until) = leader.cleared_nodes.until(&placement.node.as_str().into(), inputs.now)
        {
            return Ok(Decision::Wait(wait::yielding(&placement.node, until, inputs)));
        }
        return Ok(allocate_or_delegate(placement, workload, subject, inputs));
    }
    if !is_out_of_budget && let Some(decision) = borrow::find(cluster, subject, inputs, budget)? {
        return Ok(decision);
    }
    // The filters may have kept it off a lendable GPU that another pod with its request can have.
    if request.borrowing == Borrowing::Allowed && !cluster.snapshot.loans.lendable.is_empty() {
        found = Found::Filtered;
    }
    if let Some(why) = &request.delegated
        && !matches!(subject.filters(&cluster.cache, &mut cluster.snapshot).0, Err(Block::OverBudget(_)))
    {
        return Ok(Decision::Delegate(wait::delegated(why, subject, inputs), None));
    }
    // Some of its claims tie it to a node that has no room for the others.
    let revocable = revocable_claims(pod, cluster);
    if !revocable.is_empty() && revocable.iter().all(|claim| cluster.cache.users.count(&claim.version.key) == 1) {
        return Ok(Decision::TakeBack);
    }
    if is_out_of_budget {
        return Ok(Decision::Wait(wait::given_up(cluster, subject, inputs)));
    }
    if !refused.is_empty() {
        let anywhere = Subject { refused: &[], ..subject };
        if let Found::Placed(_) =
            allocate::find(cluster, anywhere, &leader.reservations.open_to(pod, request.precedence, cluster), budget)?
        {
            return Ok(Decision::StartOver);
        }
        if borrow::find(cluster, anywhere, inputs, budget)?.is_some() {
            return Ok(Decision::StartOver);
        }
    }
    wait::refused(cluster, workload, progress, subject, &found, inputs, budget)
}

/// Fails if the budget ends first. What was worked out is left in `progress`, so the next call goes on from there.
pub fn decide(
    cluster: &mut Cluster,
    workload: &Workload,
    progress: &mut Option<Progress>,
    inputs: Inputs,
    budget: &mut Budget,
) -> Result<Decision, Unfinished> {
    let Inputs { pod, pending, .. } = inputs;
    if pending.gate == Gate::Others {
        return Ok(Decision::LeaveGated);
    }
    if !cluster.has_all_claims(pod, pending) || has_claim_in_doubt(pod, cluster) {
        return Ok(Decision::AwaitClaims);
    }
    if inputs.is_preempting {
        return Ok(Decision::AwaitVictims);
    }
    let gangs = &cluster.cache.gangs;
    if pending.gate == Gate::Ours
        && !workload.starts_alone
        && pod.gang.as_ref().is_some_and(|member| gangs.size_for(member).is_none())
    {
        return Ok(Decision::AwaitPodGroup);
    }
    let member = if gangs.membership_of(pod).is_some() { pod.gang.clone() } else { None };
    if let Some(explanation) = shared_claims::explain(cluster, inputs) {
        return Ok(Decision::Wait(wait::held_back(explanation, inputs)));
    }
    if member.is_none() {
        let fleet = &cluster.snapshot.allocator.fleet;
        if let Err(explanation) = cluster.quotas.check(pod.key(), &|| fleet.largest_gpu_mib()) {
            return Ok(Decision::Wait(wait::over_quota(cluster, explanation, inputs)));
        }
    }
    let mut request = match ResolvedRequest::read(pod, pending, Reading::AsTheyAre, cluster, budget)? {
        Ok(request) => request,
        Err(explanation) => return Ok(Decision::Wait(wait::invalid(explanation, inputs))),
    };
    if let Some(member) = member
        && !request.has_left_its_gang(pending)
    {
        return Ok(Decision::WithGang(member));
    }
    if request.pod_request.needs.is_empty() {
        let subject = Subject { pod, pending, request: &request, refused: &[] };
        return Ok(match &request.delegated {
            Some(why) => Decision::Delegate(wait::delegated(why, subject, inputs), None),
            None => await_bind(workload.attempt.as_ref(), inputs, cluster),
        });
    }
    request.prepare(pod.key(), cluster, budget)?;
    find_place(cluster, workload, progress, inputs, &request, budget)
}
