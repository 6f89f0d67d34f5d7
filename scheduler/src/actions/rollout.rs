//! Recognises a rolling update that waits for itself: the new pod needs what the old one has, and the old one stays
//! until the new one is ready.

use std::sync::Arc;

use tessera_allocator::budget::Budget;

use super::{Subject, TURN};
use crate::cache::pod::{Phase, PodInfo};
use crate::cluster::Cluster;
use crate::explanation::{Explanation, Obstacle, Outlook};

const NODES_TRIED: usize = 8;

/// Whether the pod would fit on the node if the pods that it replaces were gone from it.
fn fits_in_their_place(cluster: &mut Cluster, subject: Subject, node: &str) -> bool {
    let on_node = cluster.snapshot.pods.on(node).pods.iter();
    let predecessors = Vec::from_iter(on_node.filter(|other| subject.pod.replaces(other)).cloned());
    let checkpoint = cluster.snapshot.checkpoint();
    let claims = predecessors.iter().flat_map(|old| &old.claims);
    let claims = Vec::from_iter(claims.filter_map(|key| Some(cluster.cache.claims.get(key)?.version.uid.clone())));
    cluster.snapshot.remove(&node.into(), predecessors.iter().map(|old| old.key()), &claims);
    let (filters, allocator) = subject.filters(&cluster.cache, &mut cluster.snapshot);
    let fits = filters.is_ok_and(|filters| filters.passes(node))
        && matches!(allocator.choose_on(node, &subject.request.pod_request, 0, &mut Budget::new(TURN)), Ok(Some(_)));
    cluster.snapshot.rollback(checkpoint);
    fits
}

/// `usable` has the nodes that could run the pod if they were empty.
pub fn explain(cluster: &mut Cluster, subject: Subject, usable: &[Arc<str>]) -> Option<Explanation> {
    let pod = subject.pod;
    let owner = pod.owner.as_ref()?;
    let is_per_node = owner.kind == "DaemonSet";
    let fix = match owner.kind {
        "Deployment" => "use the strategy Recreate, or maxSurge: 0",
        "DaemonSet" => "set the DaemonSet's maxSurge to 0",
        // A StatefulSet ends the old pod before it makes the new one.
        _ => return None,
    };
    // An old pod that is ending will make room, and so will the next one once a new pod is ready.
    let is_progress = |other: &PodInfo| other.deleting || (!pod.replaces(other) && other.phase != Phase::Ready);
    let replicas =
        || cluster.snapshot.pods.replicas_with(pod).filter(|placed| !is_per_node || usable.contains(&placed.node));
    if replicas().any(|placed| is_progress(&placed.pod)) {
        return None;
    }
    let mut nodes =
        Vec::from_iter(replicas().filter(|placed| pod.replaces(&placed.pod)).map(|placed| placed.node.clone()));
    nodes.sort();
    nodes.dedup();
    let node = nodes.into_iter().take(NODES_TRIED).find(|node| fits_in_their_place(cluster, subject, node))?;

    let mut neighbours = usable.iter().flat_map(|node| &cluster.snapshot.pods.on(node).pods);
    let outlook = if neighbours.any(|other| !other.claims.is_empty() && !pod.is_replica_with(other)) {
        format!("Waiting helps only if another workload frees a GPU; otherwise {fix}.")
    } else {
        Outlook::Never(fix).to_string()
    };
    let message = format!(
        "The rollout is stuck: what this pod needs on node {node} is held by the pod that it replaces, and {} {} keeps \
         that one until this one is ready. {outlook}",
        owner.kind,
        owner.key.name()
    );
    let explanation = Explanation::new(Obstacle::RolloutStuck, message, false);
    Some(if is_per_node { explanation.advising(format!("{fix}.")) } else { explanation })
}
