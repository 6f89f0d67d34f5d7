//! Decides whether GPUs are reserved for a pod that has just been refused.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tessera_allocator::Node;
use tessera_allocator::budget::Budget;

use super::{Inputs, Subject, TURN};
use crate::changes::Changes;
use crate::cluster::Cluster;
use crate::filters::{Context, Filters, gpus_of};
use crate::object::Key;
use crate::queue::{Report, ReserveTiming, Workload};
use crate::reservations::Reservation;
use crate::snapshot::Snapshot;

/// One node in this many may have GPUs reserved at a time, and always at least one.
const NODES_PER_RESERVATION: usize = 8;
/// How soon a reservation or a refusal is looked at again if nothing changes.
pub const RECONSIDER: Duration = Duration::from_secs(5);

pub enum Reserve {
    /// Leave things as they are.
    Nothing,
    /// None now. This is when to think of it again.
    Later(ReserveTiming),
    Start {
        node: Arc<str>,
        gpus: Vec<String>,
        /// The pod of a lower precedence that loses its reservation for this one.
        displaces: Option<Key>,
    },
    /// The pod's reservation cannot help it. It gets no new one before then.
    End(Instant),
}

/// Whether the reserved GPUs can no longer help the pod.
fn is_in_vain(reservation: &Reservation, cluster: &mut Cluster, subject: Subject) -> bool {
    let (Ok(filters), allocator) = subject.filters(&cluster.cache, &mut cluster.snapshot) else { return true };
    let (Some(node), Some(info)) = (allocator.fleet.node(&reservation.node), filters.node(&reservation.node)) else {
        return true;
    };
    let reserved = || node.gpus().iter().zip(&node.usage).filter(|(gpu, _)| reservation.gpus.contains(&gpu.name));
    // With its GPUs all free the pod waits for something else, such as CPU, that a reservation does not bring.
    reserved().all(|(_, usage)| usage.is_free())
        || reserved().any(|(gpu, _)| gpu.unhealthy.is_some())
        || node.offline.is_some()
        || subject.request.pod_request.rules.check(node).is_err()
        || filters.check_rules(info).is_err()
}

/// The GPUs that are nearest to being free for the pod. Those of the pods that it replaces never will be.
fn choose(cluster: &mut Cluster, subject: Subject) -> Option<(Arc<str>, Vec<String>)> {
    let Snapshot { allocator, pods, domains, other_devices, .. } = &mut cluster.snapshot;
    let context = Context { cache: &cluster.cache, pods, pod: subject.pod, pending: subject.pending };
    let filters = Filters::new(context, subject.request, domains, other_devices).ok()?;
    let barred = |node: &Node| {
        let info = filters.node(&node.name)?;
        if subject.refused.contains(&info.name) || filters.check_rules(info).is_err() {
            return None;
        }
        Some(gpus_of(context.cache, context.pods, &node.name, |other| subject.pod.replaces(other) && !other.deleting))
    };
    let chosen = allocator.nearest_to_free(&subject.request.pod_request, &barred, &mut Budget::new(5 * TURN))?;
    let node = allocator.fleet.node(&chosen.node)?;
    Some((chosen.node.as_str().into(), chosen.members().map(|gpu| node.gpus()[gpu].name.clone()).collect()))
}

pub fn consider(
    cluster: &mut Cluster,
    workload: &Workload,
    subject: Subject,
    report: &Report,
    inputs: Inputs,
) -> Reserve {
    let Inputs { leader, now, .. } = inputs;
    let reserve_after = cluster.settings.reserve_after;
    if let Some(own) = leader.reservations.of(subject.pod.key()) {
        if own.is_for_starving() && !is_in_vain(own, cluster, subject) {
            return Reserve::Nothing;
        }
        return Reserve::End(now + reserve_after.max(now - own.since));
    }
    if reserve_after.is_zero() {
        return Reserve::Nothing;
    }
    if workload.reserve == ReserveTiming::NotRefusedYet {
        return Reserve::Later(ReserveTiming::From(now + reserve_after));
    }
    let generation = leader.queue.generation(Changes::all());
    if !report.may_reserve || !workload.reserve.is_due(generation, now) {
        return Reserve::Nothing;
    }
    let mut displaces = None;
    if leader.reservations.count_for_starving()
        >= (cluster.snapshot.allocator.fleet.len() / NODES_PER_RESERVATION).max(1)
    {
        let mut lower = leader.reservations.below(subject.request.precedence);
        match lower.find(|(_, reservation)| reservation.is_for_starving_alone()) {
            Some((pod, _)) => displaces = Some(pod.clone()),
            None => return Reserve::Later(ReserveTiming::Tried { generation, again_from: now }),
        }
    }
    // The node of the displaced reservation may be the best, or the only one.
    let vacated = displaces.as_ref().and_then(|pod| leader.reservations.of(pod)).map(|other| other.node.clone());
    let chosen = match vacated {
        Some(node) => {
            let reserved = cluster.snapshot.set_reserved_gpus(&node, 0);
            let chosen = choose(cluster, subject);
            cluster.snapshot.set_reserved_gpus(&node, reserved);
            chosen
        }
        None => choose(cluster, subject),
    };
    match chosen {
        Some((node, gpus)) => Reserve::Start { node, gpus, displaces },
        None => Reserve::Later(ReserveTiming::Tried { generation, again_from: now + RECONSIDER }),
    }
}
