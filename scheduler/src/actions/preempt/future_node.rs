//! One node as it will be once its ending pods have gone and the pods that preempt there have come.

use std::sync::Arc;

use itertools::Itertools;
use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{GpuSet, Node, Placement};

use super::moves;
use super::rules::is_leaving;
use crate::actions::{Inputs, Subject, TURN, shared_claims};
use crate::cache::claims::{Claim, Reach, ReservedFor, Tenure};
use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;
use crate::reservations::{Grounds, Plan};
use crate::snapshot::{HeldPart, Standing};

/// The work of a trial, and that for each pod of the node.
const WORK_OF_A_TRIAL: u64 = 100;
const WORK_FOR_A_POD: u64 = 15;

pub struct FutureNode {
    pub node: Arc<str>,
    /// The pods that are ending or being evicted, and those that would have joined their claims.
    leaving: Vec<Arc<PodInfo>>,
    /// The UIDs of the claims of pods that have just gone.
    left_behind: Vec<Arc<str>>,
    /// The devices that other pods are preempting for.
    promised: Vec<HeldPart>,
    /// The reserved GPUs that the pod may use.
    open: GpuSet,
}

/// What a pod gets once its victims have gone.
pub struct Fitting {
    pub placement: Placement,
    /// Where each victim finds room again, if the grounds are that it does.
    pub moves: moves::Places,
}

/// Whether the end of this node's pods is enough to free the claim.
fn is_used_on_one_node(claim: &Claim) -> bool {
    matches!(claim.reach, Some(Reach::Node(_))) || claim.reserved_for != ReservedFor::Several
}

/// The devices that the pod of a plan will get.
fn parts_promised_by<'a>(plan: &'a Plan, node: &'a Node) -> impl Iterator<Item = HeldPart> {
    plan.devices.iter().filter_map(|device| {
        let gpu = node.gpu_of(device)?;
        Some(HeldPart { claim: plan.pod.uid.clone(), gpu, part: device.part, tenure: Tenure::Own, charge: None })
    })
}

/// Tries the cluster without these pods, on whichever nodes they are. The caller rolls back.
pub fn take_out(victims: &[Arc<PodInfo>], cluster: &mut Cluster, subject: Subject) {
    let placed =
        victims.iter().filter_map(|victim| Some((cluster.snapshot.pods.get(victim.key())?.node.clone(), victim)));
    let by_node = placed.into_group_map();
    for (node, victims) in by_node.into_iter().sorted_by_key(|(node, _)| node.clone()) {
        FutureNode::bare(node).enter(&Vec::from_iter(victims.into_iter().cloned()), cluster, subject);
    }
}

impl FutureNode {
    fn bare(node: Arc<str>) -> FutureNode {
        FutureNode { node, leaving: Vec::new(), left_behind: Vec::new(), promised: Vec::new(), open: 0 }
    }

    pub fn of(name: &Arc<str>, cluster: &Cluster, subject: Subject, inputs: Inputs) -> Option<FutureNode> {
        let Subject { pod, request, .. } = subject;
        let Cluster { cache, snapshot, .. } = cluster;
        let node = snapshot.allocator.fleet.node(name)?;
        let mut open = 0;
        let mut promised = Vec::new();
        for (owner, reservation) in inputs.leader.reservations.on(name) {
            let is_of_its_gang =
                pod.gang.as_ref().is_some_and(|member| reservation.gang.as_ref() == Some(&member.gang));
            if owner == pod.key() || is_of_its_gang || reservation.precedence < request.precedence {
                open |= reservation.gpus_on(node);
            } else if let Some(plan) = reservation.plan() {
                // Several pods may share what one victim frees.
                open |= reservation.gpus_on(node);
                let is_allocated = snapshot.pods.get(owner).is_some();
                if !is_allocated {
                    promised.extend(parts_promised_by(plan, node));
                }
            }
        }
        let is_going = |other: &&Arc<PodInfo>| {
            is_leaving(other, cluster, inputs)
                || (other.priority < pod.priority && shared_claims::joined_by(other, cache).next().is_some())
        };
        Some(FutureNode {
            node: name.clone(),
            leaving: snapshot.pods.on(name).pods.iter().filter(is_going).cloned().collect(),
            left_behind: cache.departures.left_behind_on(name).cloned().collect(),
            promised,
            open,
        })
    }

    /// The same node while all its pods and claims are still there.
    pub fn for_now(&self) -> FutureNode {
        FutureNode { promised: self.promised.clone(), open: self.open, ..FutureNode::bare(self.node.clone()) }
    }

    /// The UIDs of the node's claims that no pod will use once `victims` have gone too.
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

    /// Makes the snapshot's node like this one, and without those of `victims` that are on it. The caller rolls back.
    pub fn enter(&self, victims: &[Arc<PodInfo>], cluster: &mut Cluster, subject: Subject) {
        let is_here = |victim: &&Arc<PodInfo>| {
            cluster.snapshot.pods.get(victim.key()).is_some_and(|placed| placed.node == self.node)
        };
        let victims = Vec::from_iter(victims.iter().filter(is_here).cloned());
        if !(victims.is_empty() && self.leaving.is_empty() && self.left_behind.is_empty()) {
            let freed = self.freed_claims(&victims, cluster, subject);
            cluster.snapshot.remove(&self.node, self.leaving.iter().chain(&victims).map(|pod| pod.key()), &freed);
        }
        cluster.snapshot.hold(&self.node, &self.promised);
        cluster.snapshot.open(&self.node, self.open);
    }

    fn fit(
        &self,
        victims: &[Arc<PodInfo>],
        grounds: Grounds,
        cluster: &mut Cluster,
        subject: Subject,
        budget: &mut Budget,
    ) -> Result<Option<Fitting>, Unfinished> {
        let found = cluster.snapshot.allocator.choose_on(&self.node, &subject.request.pod_request, 0, budget)?;
        let Some(placement) = found else { return Ok(None) };
        let needed = if let Grounds::Reclaim(..) = grounds { Standing::Guaranteed } else { Standing::Unguaranteed };
        if !cluster.snapshot.check_budgets(subject.pod.key(), &placement).is_ok_and(|standing| standing >= needed)
            || !subject.filters(&cluster.cache, &mut cluster.snapshot).0.is_ok_and(|filters| filters.passes(&self.node))
        {
            return Ok(None);
        }
        if grounds != Grounds::Move || victims.is_empty() {
            return Ok(Some(Fitting { placement, moves: Vec::new() }));
        }
        cluster.snapshot.place(subject.pod.clone(), &placement);
        // Each of these searches goes over the nodes that the trial has changed, so it must not end with the turn.
        let mut own = Budget::new(TURN * victims.len() as u64);
        let moves = moves::replace(victims, cluster, &mut own);
        budget.spend(own.spent());
        Ok(moves?.map(|moves| Fitting { placement, moves }))
    }

    /// What the pod gets on the node once `victims` have gone too.
    pub fn without(
        &self,
        victims: &[Arc<PodInfo>],
        grounds: Grounds,
        cluster: &mut Cluster,
        subject: Subject,
        budget: &mut Budget,
    ) -> Result<Option<Fitting>, Unfinished> {
        let pods_on_node = cluster.snapshot.pods.on(&self.node).pods.len() as u64;
        let checkpoint = cluster.snapshot.checkpoint();
        self.enter(victims, cluster, subject);
        let found = self.fit(victims, grounds, cluster, subject, budget);
        cluster.snapshot.rollback(checkpoint);
        budget.spend(WORK_OF_A_TRIAL + WORK_FOR_A_POD * pods_on_node);
        found
    }
}
