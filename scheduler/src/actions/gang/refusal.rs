//! What follows for a gang that has no room: what its events say, and whether room is made or reserved for it.

use std::hash::{BuildHasher, Hash};
use std::time::Instant;

use rustc_hash::FxBuildHasher;
use tessera_allocator::budget::{Budget, Unfinished};

use super::batch::{Assignment, Batch};
use super::victims::{self, Search};
use super::{GangState, Room, Step, explain};
use crate::actions::explain::gave_up;
use crate::actions::preempt::grounds::{self, RemainingGrounds};
use crate::actions::wait::{is_still_good, to_refused};
use crate::actions::{Inputs, total_budget};
use crate::cluster::Cluster;
use crate::explanation::Obstacle;
use crate::placeholder::Placeholder;
use crate::queue::{Refused, Report};
use crate::reservations::{Grounds, Reservation};

/// What becomes of the GPUs that are reserved for a gang.
pub enum ReservationChange {
    AsItIs,
    /// None are reserved before then.
    NotBefore(Instant),
    Start(Vec<Assignment>),
    End,
}

pub struct Refusal {
    pub refused: Refused,
    /// `None` leaves them as they are.
    pub placeholders: Option<Vec<Placeholder>>,
    pub reservation_change: ReservationChange,
    /// The work that the failed trial took.
    pub work: u64,
}

/// A refusal that takes several turns to work out.
pub struct Progress {
    signature: u64,
    report: Report,
    placeholders: Vec<Placeholder>,
    remaining_grounds: RemainingGrounds,
    search: Option<Search>,
}

pub fn given_up(cluster: &Cluster, inputs: Inputs) -> Refusal {
    let cost = total_budget(cluster);
    let refused = to_refused(Report { cost, ..Report::new(gave_up()) }, 0, inputs);
    Refusal { refused, placeholders: Some(Vec::new()), reservation_change: ReservationChange::End, work: cost }
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

/// The turn of a gang for which room is being made.
fn follow(
    batch: &Batch,
    own: &[&Reservation],
    cluster: &mut Cluster,
    inputs: Inputs,
    budget: &mut Budget,
) -> Result<Step, Unfinished> {
    let plans = || own.iter().filter_map(|reservation| reservation.plan());
    Ok(match (victims::assignments_once_settled(batch, cluster, inputs, budget)?, plans().next()) {
        (Some(assignments), Some(first)) => {
            let victims = plans().flat_map(|plan| &plan.victims).cloned().collect();
            Step::Preempt(Room { assignments, grounds: first.grounds, victims })
        }
        _ => Step::StopPreempting,
    })
}

/// Whether the reserved GPUs can no longer complete the gang.
fn is_reserved_in_vain(batch: &Batch, own: &[&Reservation], cluster: &Cluster) -> bool {
    let with_gpus = || batch.unplaced.iter().filter(|member| member.needs_gpus());
    let mut is_all_free = true;
    for reservation in own {
        let Some(node) = cluster.snapshot.allocator.fleet.node(&reservation.node) else { return true };
        let reserved = || node.gpus().iter().zip(&node.usage).filter(|(gpu, _)| reservation.gpus.contains(&gpu.name));
        let suits_some = with_gpus().any(|member| member.request.pod_request.rules.check(node).is_ok());
        if node.offline.is_some() || !suits_some || reserved().any(|(gpu, _)| gpu.unhealthy.is_some()) {
            return true;
        }
        is_all_free &= reserved().all(|(_, usage)| usage.is_free());
    }
    is_all_free || own.len() < with_gpus().count()
}

/// From when GPUs may be reserved for the gang. `None` if not at all, as while another gang has some that is no less
/// important.
fn may_reserve_from(batch: &Batch, state: &GangState, cluster: &Cluster, inputs: Inputs) -> Option<Instant> {
    let wait = cluster.settings.reserve_after;
    let precedence = batch.lead()?.request.precedence;
    let is_ahead =
        |other: &Reservation| other.is_for_starving() && other.gang.is_some() && other.precedence >= precedence;
    if wait.is_zero() || inputs.leader.reservations.all().any(|(_, other)| is_ahead(other)) {
        return None;
    }
    // The rest of a gang that has started in part keeps its other members idle.
    let first =
        if state.in_part_since.is_some() { inputs.now } else { state.refused_since.unwrap_or(inputs.now) + wait };
    let workloads = batch.unplaced.iter().filter_map(|member| inputs.leader.queue.get(member.pod.key()));
    let pauses = workloads.filter_map(|workload| workload.reserve.pause_end());
    pauses.chain([first]).max()
}

impl Progress {
    /// Explains the refusal, and keeps those of the `grounds` that can help.
    fn start(
        signature: u64,
        mut grounds: Vec<Grounds>,
        batch: &Batch,
        assignments: &[Assignment],
        cluster: &mut Cluster,
        budget: &mut Budget,
    ) -> Result<Progress, Unfinished> {
        let (report, placeholders) = explain::no_room(batch, assignments, cluster, budget)?;
        let is_hopeless = !report.explanation.waiting_helps
            && matches!(report.explanation.obstacle, Obstacle::Gang | Obstacle::Budget | Obstacle::Gpus(_));
        grounds.retain(|grounds| if *grounds == Grounds::Starving { report.may_reserve } else { !is_hopeless });
        Ok(Progress {
            signature,
            report,
            placeholders,
            remaining_grounds: RemainingGrounds::new(grounds),
            search: None,
        })
    }

    /// The room that can be made or reserved. If there is none, the report gains what the gang should know of that.
    fn run(
        &mut self,
        batch: &Batch,
        cluster: &mut Cluster,
        inputs: Inputs,
        budget: &mut Budget,
    ) -> Result<Option<Room>, Unfinished> {
        loop {
            if self.search.is_none() {
                self.search = self.remaining_grounds.next(&mut self.report, cluster).map(Search::new);
            }
            let Some(search) = &mut self.search else { return Ok(None) };
            let finding = search.run(batch, cluster, inputs, budget)?;
            self.report.cost += search.work;
            let grounds = search.grounds;
            self.search = None;
            if let Some(chosen) = self.remaining_grounds.conclude(grounds, finding, &mut self.report, cluster, inputs) {
                self.remaining_grounds.skip_the_rest(&mut self.report, cluster);
                return Ok(victims::confirm(&chosen, grounds, batch, cluster, inputs));
            }
        }
    }
}

/// Decides for a gang that has no room: it evicts others, has GPUs reserved, or waits and is told why.
///
/// `assignments` are those of the first members, as far as they have room.
pub fn work_out(
    batch: &Batch,
    assignments: &[Assignment],
    state: &mut GangState,
    cluster: &mut Cluster,
    inputs: Inputs,
    budget: &mut Budget,
) -> Result<Step, Unfinished> {
    let Inputs { leader, now, .. } = inputs;
    let work = budget.spent();
    // However long the trial was, the search for victims gets a turn's worth.
    budget.extend(work);
    let own = leader.reservations.of_gang(&batch.roster.member.gang).into_iter().map(|(_, reservation)| reservation);
    let own = Vec::from_iter(own.filter(|reservation| !reservation.is_for_delegated()));
    if own.iter().any(|reservation| reservation.plan().is_some()) {
        return follow(batch, &own, cluster, inputs, budget);
    }
    let workloads = batch.unplaced.iter().filter_map(|member| leader.queue.get(member.pod.key()));
    let preempt_from = workloads.filter_map(|workload| workload.preempt_from).max();
    let mut grounds =
        batch.preemptor().map_or(Vec::new(), |subject| grounds::worth_trying(cluster, subject, preempt_from, inputs));
    let mut reservation_change = match may_reserve_from(batch, state, cluster, inputs) {
        _ if !own.is_empty() && is_reserved_in_vain(batch, &own, cluster) => ReservationChange::End,
        Some(from) if now < from => ReservationChange::NotBefore(from),
        Some(_) => {
            grounds.push(Grounds::Starving);
            ReservationChange::AsItIs
        }
        None => ReservationChange::AsItIs,
    };
    let members = Vec::from_iter(batch.unplaced.iter().map(|member| &member.pod.version.uid));
    // While these stay the same, the last answer can be reused and an unfinished search can go on.
    let signature = hash((members, batch.roster.started, &grounds));
    if let Some(refused) = state.refusal.clone().filter(|refused| is_still_good(refused, signature, inputs, now)) {
        return Ok(Step::Wait(Refusal { refused, placeholders: None, reservation_change, work }));
    }
    let progress = match &mut state.progress {
        Some(progress) if progress.signature == signature => progress,
        none_or_outdated => {
            none_or_outdated.insert(Box::new(Progress::start(signature, grounds, batch, assignments, cluster, budget)?))
        }
    };
    match progress.run(batch, cluster, inputs, budget)? {
        Some(room) if room.grounds == Grounds::Starving => {
            reservation_change = ReservationChange::Start(room.assignments)
        }
        Some(room) => return Ok(Step::Preempt(room)),
        None => {}
    }
    // The search has ended, so what it keeps in place of its report is never read.
    let mut report = std::mem::replace(&mut progress.report, Report::new(gave_up()));
    report.expire_by(preempt_from.filter(|from| now < *from));
    if !own.is_empty() && !report.may_reserve {
        reservation_change = ReservationChange::End;
    }
    let placeholders = Some(std::mem::take(&mut progress.placeholders));
    Ok(Step::Wait(Refusal { refused: to_refused(report, signature, inputs), placeholders, reservation_change, work }))
}
