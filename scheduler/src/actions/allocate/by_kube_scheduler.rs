//! Lets kube-scheduler preempt for a pod that needs a device which it cannot see.
//!
//! It never preempts for an unallocated claim that it cannot satisfy. So where the GPUs are free and only pods of a
//! lower priority are in the way, the claim is allocated first. kube-scheduler then chooses and ends the victims.

use tessera_allocator::PodRequest;
use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::pod::Resources;

use super::Found;
use crate::actions::Subject;
use crate::cluster::Cluster;
use crate::object::Key;

/// How many nodes with free GPUs are looked at, and on how many of those a trial is made.
const NODES_CONSIDERED: usize = 512;
const NODES_TRIED: usize = 16;

fn lower_priority_pods(cluster: &Cluster, node: &str, priority: i32) -> Vec<Key> {
    let pods = cluster.snapshot.pods.on(node).pods.iter();
    pods.filter(|other| other.priority < priority && other.node.is_some()).map(|other| other.key().clone()).collect()
}

/// Whether the pod passes every filter on the node once `victims` are gone. Their devices stay taken.
fn passes_without(cluster: &mut Cluster, subject: Subject, node: &str, victims: &[Key]) -> bool {
    let checkpoint = cluster.snapshot.checkpoint();
    cluster.snapshot.remove(&node.into(), victims, &[]);
    let passes = subject.filters(&cluster.cache, &mut cluster.snapshot).0.is_ok_and(|filters| filters.passes(node));
    cluster.snapshot.rollback(checkpoint);
    passes
}

#[derive(Clone, Copy, PartialEq)]
pub enum Devices {
    Any,
    /// For a published device kube-scheduler preempts by itself, and nominates the node.
    Unpublished,
}

/// [`Found::NoRoom`] if kube-scheduler's preemption can help no pod with this request and priority.
pub fn find(
    cluster: &mut Cluster,
    subject: Subject,
    devices: Devices,
    budget: &mut Budget,
) -> Result<Found, Unfinished> {
    let priority = subject.pod.priority;
    if !subject.pending.may_preempt || !cluster.snapshot.pods.has_priority_below(priority) {
        return Ok(Found::NoRoom);
    }
    let gpus_only = PodRequest { resources: Resources::default(), ..subject.request.pod_request.clone() };
    let mut tried = 0;
    for node in cluster.snapshot.allocator.with_room(&gpus_only, NODES_CONSIDERED, budget)? {
        let victims = lower_priority_pods(cluster, &node, priority);
        if victims.is_empty() {
            continue;
        }
        let Some(placement) = cluster.snapshot.allocator.choose_on(&node, &gpus_only, 0, budget)? else { continue };
        if devices == Devices::Unpublished && placement.is_published() {
            break;
        }
        if passes_without(cluster, subject, &node, &victims) {
            return Ok(Found::Placed(placement));
        }
        tried += 1;
        if tried == NODES_TRIED {
            break;
        }
    }
    Ok(if tried == 0 { Found::NoRoom } else { Found::Filtered })
}
