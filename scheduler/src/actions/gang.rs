//! Decides what is to become of a gang. Any member's turn is the turn of all that wait.
//!
//! A gang goes through two steps. First all its claims are allocated, with every gate still on. Then the gates come
//! off. Which step is due follows from the pods and claims alone, so a new leader goes on where the last one stopped.

mod batch;
mod explain;
mod placeholders;
mod refusal;
mod roster;
mod topology;
mod trial;
mod victims;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tessera_allocator::budget::{Budget, Unfinished};

pub use self::batch::Assignment;
use self::batch::Batch;
pub use self::refusal::{Progress, Refusal, ReservationChange};
pub use self::roster::Roster;
use self::trial::Trial;
use super::{Inputs, TURN, revocable_claims};
use crate::cache::claims::ReservedFor;
use crate::cache::pod::{Gate, Member, PodInfo};
use crate::cluster::Cluster;
use crate::explanation::Explanation;
use crate::object::Version;
use crate::placeholder::Placeholder;
use crate::queue::{Refused, State};
use crate::reservations::Grounds;

/// How long another project's group may lack its PodGroup, or any pod with a claim, before its pods start one by one.
pub const PATIENCE_WITH_GROUPS: Duration = Duration::from_secs(10);
/// After this many failed writes for one member, the others give their GPUs back.
const FAILURES_BEFORE_TAKING_BACK: u32 = 3;

/// What the leader remembers of a gang that has unbound members.
#[derive(Default)]
pub struct GangState {
    /// Since when it has been complete and without room.
    pub refused_since: Option<Instant>,
    pub refusal: Option<Refused>,
    pub progress: Option<Box<Progress>>,
    /// It is not tried before then, since the last trial was long or had to be taken back.
    pub retry_from: Option<Instant>,
    /// How often its allocations have been taken back.
    pub setbacks: u32,
    pub placeholders: Vec<Placeholder>,
    /// Since when only some of its pods have been on nodes.
    pub in_part_since: Option<Instant>,
}

/// Room that is being made or reserved for a gang.
pub struct Room {
    pub assignments: Vec<Assignment>,
    pub grounds: Grounds,
    pub victims: Vec<Version>,
}

pub enum Step {
    /// The gang is not to be tried before then.
    Pause(Instant),
    /// These members hold GPUs that the gang cannot use now.
    TakeBack(Vec<Arc<PodInfo>>),
    /// Write the claims of these members, and leave every gate on.
    Allocate(Vec<Assignment>),
    /// Take the gates off these members, in this order.
    Start(Vec<Assignment>),
    /// It lacks members, or a quota has no room for it.
    Hold(Explanation),
    Preempt(Room),
    /// The room that is being made is of no use.
    StopPreempting,
    Wait(Refusal),
}

/// Whether some member's writes are under way or about to be repeated. The last members are the likeliest to have such.
fn is_being_written(member: &Member, cluster: &Cluster, inputs: Inputs) -> bool {
    let pods = cluster.cache.gangs.get(&member.gang).into_iter().flat_map(|gang| gang.pods.iter().rev());
    pods.filter_map(|pod| inputs.leader.queue.get(pod)).any(|workload| match workload.state {
        State::Writing(_) => true,
        State::Backoff => (1..FAILURES_BEFORE_TAKING_BACK).contains(&workload.failures),
        _ => false,
    })
}

/// The members that hold an allocation without having started. kube-scheduler reserves a claim before it binds.
fn holding(roster: &Roster, cluster: &Cluster) -> Vec<Arc<PodInfo>> {
    let holds = |pod: &&Arc<PodInfo>| {
        let is_gated = pod.pending.as_ref().is_some_and(|pending| pending.gate == Gate::Ours);
        revocable_claims(pod, cluster).iter().any(|claim| !is_gated || claim.reserved_for == ReservedFor::Nobody)
    };
    roster.ready.iter().filter(holds).cloned().collect()
}

/// Whether the pods are another project's group that has had the time to get a member with a claim, and has none.
fn is_none_of_ours(roster: &Roster, inputs: Inputs) -> bool {
    let mut workloads = roster.ready.iter().filter_map(|pod| inputs.leader.queue.get(pod.key()));
    !roster.is_ours()
        && (roster.ready.len() >= roster.needed()
            || workloads.any(|workload| workload.since + PATIENCE_WITH_GROUPS <= inputs.now))
}

/// `None` if the members have no room, and either fewer are to be tried or those that hold GPUs must give them back.
fn try_batch(
    batch: &Batch,
    is_last: bool,
    state: &mut GangState,
    cluster: &mut Cluster,
    inputs: Inputs,
    budget: &mut Budget,
) -> Result<Option<Step>, Unfinished> {
    match trial::place(batch, cluster, budget)? {
        Trial::Fits(assignments) if assignments.iter().any(Assignment::is_to_be_written) => {
            Ok(Some(Step::Allocate(assignments)))
        }
        Trial::Fits(assignments) => Ok(Some(Step::Start(batch.with_placed(assignments, cluster)))),
        Trial::Fails(_) if !is_last || !holding(batch.roster, cluster).is_empty() => Ok(None),
        Trial::Fails(best) => refusal::work_out(batch, &best, state, cluster, inputs, budget).map(Some),
    }
}

fn find_room(
    roster: &Roster,
    state: &mut GangState,
    cluster: &mut Cluster,
    inputs: Inputs,
    budget: &mut Budget,
) -> Result<Step, Unfinished> {
    let needed = roster.needed();
    // Members beyond the size come along if all fit, so that the domain is chosen for all of them.
    let mut counts = if roster.placed >= needed { vec![roster.placed] } else { vec![roster.ready.len(), needed] };
    counts.dedup();
    for count in counts {
        let pods = &roster.ready[..count];
        let is_last = count <= needed || count == roster.placed;
        let largest_gpu_mib = || cluster.snapshot.allocator.fleet.largest_gpu_mib();
        match cluster.quotas.check_together(&Vec::from_iter(pods.iter().map(|pod| pod.key())), &largest_gpu_mib) {
            Ok(()) => {}
            Err(explanation) if is_last => return Ok(Step::Hold(explain::over_quota(roster, explanation))),
            Err(_fewer_may_fit) => continue,
        }
        let checkpoint = cluster.snapshot.checkpoint();
        let step = Batch::gather(roster, pods, cluster, inputs, budget)
            .and_then(|batch| try_batch(&batch, is_last, state, cluster, inputs, budget));
        cluster.snapshot.rollback(checkpoint);
        if let Some(step) = step? {
            return Ok(step);
        }
    }
    Ok(Step::TakeBack(holding(roster, cluster)))
}

/// Also returns the roster that the step is for. `None` while a member is being written. Fails if a search needs
/// another turn.
pub fn decide(
    member: &Arc<Member>,
    state: &mut GangState,
    is_out_of_budget: bool,
    cluster: &mut Cluster,
    inputs: Inputs,
    budget: &mut Budget,
) -> Result<Option<(Step, Roster)>, Unfinished> {
    if is_being_written(member, cluster, inputs) {
        return Ok(None);
    }
    let roster = Roster::of(member, cluster, inputs, &mut Budget::new(TURN))?;
    let has_failed = |pod: &Arc<PodInfo>| {
        inputs.leader.queue.get(pod.key()).is_some_and(|workload| workload.state == State::Backoff)
    };
    let is_held_up = roster.ready.len() < roster.needed() || roster.ready.iter().any(has_failed) || is_out_of_budget;
    let holding = holding(&roster, cluster);
    let retry_from = state.retry_from.filter(|from| inputs.now < *from);
    let step = if is_none_of_ours(&roster, inputs) {
        Step::Start(roster.ready.iter().map(Assignment::anywhere).collect())
    } else if (is_held_up || retry_from.is_some()) && !holding.is_empty() {
        Step::TakeBack(holding)
    } else if roster.ready.len() < roster.needed() {
        Step::Hold(explain::incomplete(&roster))
    } else if is_out_of_budget {
        Step::Wait(refusal::given_up(cluster, inputs))
    } else if is_held_up || retry_from.is_some() {
        Step::Pause(retry_from.unwrap_or(inputs.now + Duration::from_secs(1)))
    } else {
        find_room(&roster, state, cluster, inputs, budget)?
    };
    Ok(Some((step, roster)))
}
