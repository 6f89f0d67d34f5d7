//! Says why a gang waits. Every waiting member gets the same event.

use std::sync::Arc;

use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{Choice, Footprint, Reason};

use super::batch::{Assignment, Batch, UnplacedMember};
use super::{Roster, placeholders, topology};
use crate::actions::explain::{self, Progress};
use crate::actions::{TURN, allocate};
use crate::cluster::Cluster;
use crate::explanation::{Explanation, Obstacle, Outlook, count_pods};
use crate::filters::Block;
use crate::placeholder::{Placeholder, would_a_node_help};
use crate::queue::Report;
use crate::snapshot::Excess;

/// The first words of each message.
fn introduction(roster: &Roster) -> String {
    match roster.started {
        0 => format!("Gang {} starts only with {}", roster.name(), count_pods(roster.size)),
        started => {
            format!("Gang {} has started {started} of {}", roster.name(), count_pods(roster.size.max(started + 1)))
        }
    }
}

pub fn incomplete(roster: &Roster) -> Explanation {
    let unready = match roster.unready {
        0 => String::new(),
        count => format!(", beside {count} held back by a claim or by another controller"),
    };
    let outlook = Outlook::OnlyIf(if roster.ready.len() + roster.unready < roster.needed() {
        "the others are created"
    } else {
        "those get ready; `kubectl gpu why` says what each waits for"
    });
    let more = if roster.started > 0 { " more" } else { "" };
    let message = format!("{}, and has {}{more} ready{unready}. {outlook}", introduction(roster), roster.ready.len());
    Explanation::new(Obstacle::GangIncomplete, message, false)
}

pub fn over_quota(roster: &Roster, of_member: Explanation) -> Explanation {
    let message = format!("{}, which a quota must let in together. {}", introduction(roster), of_member.message);
    Explanation { message, ..of_member }
}

/// `None` if the budgets let the whole batch have some model.
fn over_budget(batch: &Batch, cluster: &Cluster) -> Option<Explanation> {
    let pods = &cluster.snapshot.pods;
    let promised = pods.promised_to_others(&batch.roster.member.gang);
    let mut excesses = Vec::new();
    for charge in batch.charges(cluster) {
        excesses.push(pods.accounts.check(charge, &promised).err()?);
    }
    let of_all = explain::of_block(&Block::OverBudget(excesses.into_iter().max_by_key(Excess::can_pass)?));
    Some(Explanation { message: format!("{}. {}", introduction(batch.roster), of_all.message), ..of_all })
}

/// How many members like this one the nodes would hold if they were empty, within one value of the shared label.
fn most_ever(batch: &Batch, member: &UnplacedMember, usable: Vec<Arc<str>>, cluster: &Cluster) -> usize {
    let copies = |name: &Arc<str>| {
        let node = cluster.snapshot.allocator.fleet.node(name)?;
        let footprint = Footprint::on(&member.request.footprints, node)?;
        let copies = footprint.copies_when_empty(node, member.request.pod_request.resources);
        Some(if member.pod.is_one_per_node() { copies.min(1) } else { copies })
    };
    let domains = topology::split(batch, usable, |node| node, cluster);
    domains.iter().map(|nodes| nodes.iter().filter_map(copies).sum()).max().unwrap_or(0)
}

fn for_lack_of_room(summary: &str, detail: &str, outlook: Outlook) -> Explanation {
    let explanation =
        Explanation::new(Obstacle::Gang, format!("{summary}. {detail} {outlook}"), outlook == Outlook::Helps);
    match outlook {
        Outlook::Never(fix) => explanation.advising(format!("{fix}.")),
        Outlook::OnlyIf(_) | Outlook::Helps => explanation,
    }
}

/// A placeholder has no other needs. If the member had, its placeholder might find a node and run.
fn needs_only_cpu_and_memory(member: &UnplacedMember) -> bool {
    let pod = member.pod;
    pod.claims.is_empty()
        && pod.volumes.is_empty()
        && pod.ports.is_empty()
        && pod.affinity.is_none()
        && pod.requests.others.is_empty()
        && member.pending.spread.is_empty()
}

/// The snapshot has the members that have room, and `next` is the first that has none. Also returns whether a new node
/// would help.
fn explain_next(
    batch: &Batch,
    assignments: &[Assignment],
    next: &UnplacedMember,
    cluster: &mut Cluster,
    budget: &mut Budget,
) -> Result<(Report, bool), Unfinished> {
    let roster = batch.roster;
    let name = next.pod.key().name();
    let within = roster.same.as_ref().map_or(String::new(), |label| format!(" on nodes that share one {label}"));
    let summary = format!(
        "{}, and there is room for {} of the {} that wait{within}",
        introduction(roster),
        assignments.len(),
        batch.unplaced.len()
    );
    if !next.needs_gpus() {
        let detail = format!("No node suits pod {name}, which needs no GPU, or has the CPU and memory for it.");
        let outlook = Outlook::OnlyIf("such a node gets room or is added");
        let wants_placeholders = needs_only_cpu_and_memory(next) && roster.same.is_none();
        return Ok((Report::new(for_lack_of_room(&summary, &detail, outlook)), wants_placeholders));
    }
    let mut own = Budget::new(TURN + 20 * cluster.snapshot.allocator.fleet.len() as u64);
    let mut progress = Progress::new(next.subject());
    let report = explain::explain(cluster, next.subject(), &mut progress, &mut own);
    budget.add(&own);
    let mut report = Report { cost: own.spent(), ..report? };
    let of_next = report.explanation.clone();
    let would_help =
        would_a_node_help(&of_next) || matches!(of_next.obstacle, Obstacle::Gpus(Reason::TooLarge | Reason::NoMatch));
    let has_room_elsewhere =
        matches!(allocate::find_free(cluster, next.subject(), &mut Budget::new(TURN))?, Choice::Placed(_));
    let most = most_ever(batch, next, progress.take_usable(), cluster);
    let alike = batch.count_like(next);
    report.explanation = if has_room_elsewhere && next.request.delegated.is_some() && roster.same.is_none() {
        let detail =
            format!("Pod {name} has a claim that only kube-scheduler can allocate, for a device that it cannot see.");
        for_lack_of_room(&summary, &detail, Outlook::Never("ask for the share or the slice in a claim of its own"))
    } else if (has_room_elsewhere || of_next.waiting_helps) && most < alike {
        let detail = format!("Even empty, the nodes hold only {most} of the {alike} that are like pod {name}.");
        let fix = if has_room_elsewhere {
            "check the label in tessera.dev/same, or make the gang smaller"
        } else {
            "add nodes, or make the gang smaller"
        };
        for_lack_of_room(&summary, &detail, Outlook::Never(fix))
    } else if has_room_elsewhere {
        for_lack_of_room(&summary, "The other free GPUs are on nodes with another value.", Outlook::Helps)
    } else {
        let is_about_room =
            matches!(of_next.obstacle, Obstacle::Gpus(Reason::Busy | Reason::Fragmented | Reason::Saved));
        let obstacle = if is_about_room { Obstacle::Gang } else { of_next.obstacle };
        Explanation { obstacle, message: format!("{summary}. For pod {name}: {}", of_next.message), ..of_next }
    };
    report.may_reserve = report.explanation.waiting_helps && report.explanation.obstacle != Obstacle::Budget;
    // The placeholders then ask for the domain of the members that have room.
    let lacks_nodes_in_domain = roster.same.is_some() && !assignments.is_empty();
    Ok((report, if has_room_elsewhere { lacks_nodes_in_domain } else { would_help }))
}

/// `assignments` are those of the first members, as far as they have room.
pub fn no_room(
    batch: &Batch,
    assignments: &[Assignment],
    cluster: &mut Cluster,
    budget: &mut Budget,
) -> Result<(Report, Vec<Placeholder>), Unfinished> {
    if let Some(explanation) = over_budget(batch, cluster) {
        return Ok((Report::new(explanation), Vec::new()));
    }
    let Some(next) = batch.unplaced.get(assignments.len()) else {
        return Ok((Report::new(explain::gave_up()), Vec::new()));
    };
    let checkpoint = cluster.snapshot.checkpoint();
    for assignment in assignments {
        assignment.place(cluster);
    }
    let explained = explain_next(batch, assignments, next, cluster, budget);
    cluster.snapshot.rollback(checkpoint);
    let (mut report, would_a_node_help) = explained?;
    report.is_hopeless = false;
    report.placeholder = None;
    let wants_nodes = would_a_node_help && cluster.settings.gang_placeholders;
    Ok((report, if wants_nodes { placeholders::for_the_rest(batch, assignments, cluster) } else { Vec::new() }))
}
