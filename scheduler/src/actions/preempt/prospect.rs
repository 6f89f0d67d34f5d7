//! One node as it will be once its ending pods have gone and the pods that preempt there have come.

use std::sync::Arc;

use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{GpuSet, Placement};

use crate::actions::{Inputs, Subject, shared_claims};
use crate::cache::claims::{Claim, Reach, ReservedFor};
use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;
use crate::snapshot::HeldPart;

/// The work of a trial, and that for each pod of the node.
const WORK_OF_A_TRIAL: u64 = 100;
const WORK_FOR_A_POD: u64 = 15;

pub struct Prospect {
    pub node: Arc<str>,
    /// The pods that are ending or being evicted, and those that would have joined their claims.
    pub leaving: Vec<Arc<PodInfo>>,
    /// The UIDs of the claims of pods that have just gone.
    left_behind: Vec<Arc<str>>,
    /// The devices that other pods are preempting for.
    promised: Vec<HeldPart>,
    /// The reserved GPUs that the pod may use.
    open: GpuSet,
}

/// Whether the end of this node's pods is enough to free the claim.
fn is_used_on_one_node(claim: &Claim) -> bool {
    matches!(claim.reach, Some(Reach::Node(_))) || claim.reserved_for != ReservedFor::Several
}

impl Prospect {
    pub fn of(name: &Arc<str>, cluster: &Cluster, inputs: Inputs) -> Option<Prospect> {
        let Inputs { leader, pod, now, .. } = inputs;
        let Cluster { cache, snapshot, .. } = cluster;
        let node = snapshot.allocator.fleet.node(name)?;
        let mut open = 0;
        let mut promised = Vec::new();
        for (owner, reservation) in leader.reservations.on(name) {
            if owner == pod.key() || reservation.priority < pod.priority {
                open |= reservation.gpus_on(node);
            } else if let Some(plan) = reservation.plan() {
                // Several pods may share what one victim frees.
                open |= reservation.gpus_on(node);
                let is_allocated = snapshot.pods.get(owner).is_some();
                let devices = if is_allocated { &[] } else { &plan.devices[..] };
                promised.extend(devices.iter().filter_map(|device| {
                    Some(HeldPart { claim: plan.pod.uid.clone(), gpu: node.gpu_of(device)?, part: device.part })
                }));
            }
        }
        let is_leaving = |other: &&Arc<PodInfo>| {
            if other.deleting {
                return cache.departures.is_leaving(other.key(), now);
            }
            let mut victims = leader.reservations.plans_on(name).flat_map(|plan| &plan.victims);
            victims.any(|victim| victim.uid == other.version.uid)
                || (other.priority < pod.priority && shared_claims::joined_by(other, cache).next().is_some())
        };
        Some(Prospect {
            node: name.clone(),
            leaving: snapshot.pods.on(name).pods.iter().filter(is_leaving).cloned().collect(),
            left_behind: cache.departures.left_behind_on(name).cloned().collect(),
            promised,
            open,
        })
    }

    /// The same node while all its pods and claims are still there.
    pub fn for_now(&self) -> Prospect {
        Prospect {
            node: self.node.clone(),
            leaving: Vec::new(),
            left_behind: Vec::new(),
            promised: self.promised.clone(),
            open: self.open,
        }
    }

    pub fn is_leaving(&self, pod: &PodInfo) -> bool {
        self.leaving.iter().any(|other| other.key() == pod.key())
    }

    /// The UIDs of the claims that no pod will use once `victims` have gone too.
    pub fn freed_claims(&self, victims: &[Arc<PodInfo>], cluster: &Cluster, subject: Subject) -> Vec<Arc<str>> {
        let claims = &cluster.cache.claims;
        let gone = || self.leaving.iter().chain(victims);
        let on_node = cluster.snapshot.pods.on(&self.node).pods.iter();
        let staying = on_node.filter(|pod| gone().all(|other| other.key() != pod.key())).chain([subject.pod]);
        let kept = staying.flat_map(|pod| &pod.claims).filter_map(|key| Some(&claims.get(key)?.version.uid));
        let kept = Vec::from_iter(kept);
        let theirs = gone().flat_map(|pod| &pod.claims).filter_map(|key| claims.get(key));
        let theirs = theirs.filter(|claim| is_used_on_one_node(claim)).map(|claim| &claim.version.uid);
        theirs.chain(&self.left_behind).filter(|uid| !kept.contains(uid)).cloned().collect()
    }

    /// What the pod gets on the node once `victims` have gone too.
    pub fn without(
        &self,
        victims: &[Arc<PodInfo>],
        cluster: &mut Cluster,
        subject: Subject,
        budget: &mut Budget,
    ) -> Result<Option<Placement>, Unfinished> {
        let freed = self.freed_claims(victims, cluster, subject);
        let pods_on_node = cluster.snapshot.pods.on(&self.node).pods.len() as u64;
        let checkpoint = cluster.snapshot.checkpoint();
        let gone = self.leaving.iter().chain(victims).map(|pod| pod.key());
        cluster.snapshot.remove(&self.node, gone, &freed);
        cluster.snapshot.hold(&self.node, &self.promised);
        let mut found = cluster.snapshot.allocator.choose_on(&self.node, &subject.request.demand, self.open, budget);
        if let Ok(Some(_)) = found
            && !subject.filters(&cluster.cache, &mut cluster.snapshot).0.is_ok_and(|filters| filters.passes(&self.node))
        {
            found = Ok(None);
        }
        cluster.snapshot.rollback(checkpoint);
        budget.spend(WORK_OF_A_TRIAL + WORK_FOR_A_POD * pods_on_node);
        found
    }
}
