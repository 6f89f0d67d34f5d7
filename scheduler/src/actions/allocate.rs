//! Finds a node and devices for a pod.

pub mod by_kube_scheduler;

use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{Choice, Placement};

use self::by_kube_scheduler::Devices;
use super::{Subject, TURN};
use crate::cluster::Cluster;
use crate::reservations::OpenGpus;

pub enum Found {
    Placed(Placement),
    /// No node has room for the request, so none has for another pod with the same request.
    NoRoom,
    /// Something else about this pod keeps it off every node.
    Filtered,
}

/// The best place among the GPUs that are neither taken nor reserved.
pub fn find_free(cluster: &mut Cluster, subject: Subject, budget: &mut Budget) -> Result<Choice, Unfinished> {
    match subject.filters(&cluster.cache, &mut cluster.snapshot) {
        (Ok(filters), allocator) => allocator.choose(&subject.request.pod_request, &filters, budget),
        (Err(_keeps_it_off_every_node), _) => Ok(Choice::Filtered),
    }
}

/// The filters judge a pod's budget by what it takes of an empty node. Its devices may be larger than that.
fn within_budgets(found: Found, cluster: &Cluster, subject: Subject) -> Found {
    match found {
        Found::Placed(placement) if cluster.snapshot.check_budgets(subject.pod.key(), &placement).is_err() => {
            Found::Filtered
        }
        other => other,
    }
}

pub fn find(
    cluster: &mut Cluster,
    subject: Subject,
    open: &[OpenGpus],
    budget: &mut Budget,
) -> Result<Found, Unfinished> {
    Ok(within_budgets(search(cluster, subject, open, budget)?, cluster, subject))
}

/// Tries, in this order: the node that kube-scheduler has emptied for the pod, its own reservation, the best node of
/// all, the other reservations that are open to it, and a node where kube-scheduler can preempt for it.
fn search(
    cluster: &mut Cluster,
    subject: Subject,
    open: &[OpenGpus],
    budget: &mut Budget,
) -> Result<Found, Unfinished> {
    let pod_request = &subject.request.pod_request;
    let (Ok(filters), allocator) = subject.filters(&cluster.cache, &mut cluster.snapshot) else {
        return Ok(Found::Filtered);
    };
    let nominated = subject.pending.nominated.as_ref();
    let open_on =
        |node: &str| open.iter().find(|open_gpus| &*open_gpus.node == node).map_or(0, |open_gpus| open_gpus.gpus);
    let own = open.iter().filter(|open_gpus| open_gpus.is_own).map(|open_gpus| &open_gpus.node);
    for node in nominated.into_iter().chain(own).filter(|node| filters.passes(node)) {
        if let Some(placement) = allocator.choose_on(node, pod_request, open_on(node), budget)? {
            return Ok(Found::Placed(placement));
        }
    }
    let choice = allocator.choose(pod_request, &filters, budget)?;
    if let Choice::Placed(placement) = choice {
        return Ok(Found::Placed(placement));
    }
    for open_gpus in open.iter().filter(|open_gpus| !open_gpus.is_own && filters.passes(&open_gpus.node)) {
        if let Some(placement) = allocator.choose_on(&open_gpus.node, pod_request, open_gpus.gpus, budget)? {
            return Ok(Found::Placed(placement));
        }
    }
    // The pods that are in the way there are ending.
    if let Some(node) = nominated
        && !subject.refused.contains(node)
        && subject.request.tied_to().is_none_or(|tied| tied == node)
        && let Some(placement) = allocator.choose_on(node, pod_request, open_on(node), budget)?
    {
        return Ok(Found::Placed(placement));
    }
    drop(filters);
    Ok(match by_kube_scheduler::find(cluster, subject, Devices::Unpublished, budget)? {
        Found::NoRoom if matches!(choice, Choice::NoRoom) && open.is_empty() && nominated.is_none() => Found::NoRoom,
        Found::NoRoom | Found::Filtered => Found::Filtered,
        placed @ Found::Placed(_) => placed,
    })
}

/// The best of the nodes that a search has reached, for a pod that is out of budget.
pub fn best_so_far(cluster: &mut Cluster, subject: Subject) -> Found {
    let (Ok(filters), allocator) = subject.filters(&cluster.cache, &mut cluster.snapshot) else {
        return Found::Filtered;
    };
    let choice = allocator.choose_among_ranked(&subject.request.pod_request, &filters, &mut Budget::new(TURN));
    drop(filters);
    match choice {
        Choice::Placed(placement) => within_budgets(Found::Placed(placement), cluster, subject),
        _ => Found::Filtered,
    }
}
