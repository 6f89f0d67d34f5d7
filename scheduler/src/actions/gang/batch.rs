//! The members of a gang that are to start together, and where each of them goes.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use tessera_allocator::Placement;
use tessera_allocator::budget::{Budget, Unfinished};

use super::Roster;
use crate::actions::preempt::future_node::FutureNode;
use crate::actions::{Inputs, Subject};
use crate::cache::budgets::amount;
use crate::cache::pod::{Pending, PodInfo};
use crate::cluster::Cluster;
use crate::request::{Reading, ResolvedRequest};
use crate::snapshot::{Charge, Standing};

/// A member that has no node yet.
pub struct UnplacedMember<'a> {
    pub pod: &'a Arc<PodInfo>,
    pub pending: &'a Pending,
    pub request: ResolvedRequest,
    refused: Vec<Arc<str>>,
}

/// The members that are to start together.
pub struct Batch<'a> {
    pub roster: &'a Roster,
    /// Those that are allocated already.
    placed: Vec<&'a Arc<PodInfo>>,
    /// In the order in which they are placed.
    pub unplaced: Vec<UnplacedMember<'a>>,
}

/// Where one member goes.
#[derive(Clone)]
pub struct Assignment {
    pub pod: Arc<PodInfo>,
    pub request: ResolvedRequest,
    /// `None` if it is left to kube-scheduler with no trial.
    pub node: Option<Arc<str>>,
    /// `None` if it needs no more devices of Tessera's.
    pub placement: Option<Placement>,
}

impl Assignment {
    pub fn anywhere(pod: &Arc<PodInfo>) -> Assignment {
        Assignment { pod: pod.clone(), request: ResolvedRequest::default(), node: None, placement: None }
    }

    /// Whether Tessera allocates its claims. One that mixes drivers is kube-scheduler's.
    pub fn is_to_be_written(&self) -> bool {
        self.placement.is_some() && self.request.delegated.is_none()
    }

    /// Tries the member on its node. The caller rolls back.
    pub fn place(&self, cluster: &mut Cluster) {
        match (&self.placement, &self.node) {
            (Some(placement), _) => cluster.snapshot.place(self.pod.clone(), placement),
            (None, Some(node)) => cluster.snapshot.place_with(self.pod.clone(), node, []),
            (None, None) => {}
        }
    }
}

impl UnplacedMember<'_> {
    pub fn subject(&self) -> Subject<'_> {
        Subject { pod: self.pod, pending: self.pending, request: &self.request, refused: &self.refused }
    }

    pub fn needs_gpus(&self) -> bool {
        !self.request.pod_request.needs.is_empty()
    }
}

/// The order in which members are placed. Fields are compared in order, and less comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PlacingOrder {
    /// A member that must join others comes after them.
    has_required_affinity: bool,
    /// One without GPUs comes last, so that it cannot take the CPUs beside the GPUs.
    needs_no_gpus: bool,
}

impl PlacingOrder {
    fn of(pod: &PodInfo, needs_gpus: bool) -> PlacingOrder {
        let has_required_affinity = pod.affinity.as_ref().is_some_and(|affinity| !affinity.required.is_empty());
        PlacingOrder { has_required_affinity, needs_no_gpus: !needs_gpus }
    }
}

impl<'a> Batch<'a> {
    /// Also gives the batch the GPUs that are reserved for it or for a lower precedence. The caller rolls back.
    pub fn gather(
        roster: &'a Roster,
        pods: &'a [Arc<PodInfo>],
        cluster: &mut Cluster,
        inputs: Inputs,
        budget: &mut Budget,
    ) -> Result<Batch<'a>, Unfinished> {
        let own = inputs.leader.reservations.of_gang(&roster.member.gang);
        let own = Vec::from_iter(own.into_iter().filter(|(_, reservation)| !reservation.is_for_delegated()));
        for (pod, reservation) in &own {
            cluster.snapshot.withdraw(&reservation.node, pod);
        }
        let mut batch = Batch { roster, placed: Vec::new(), unplaced: Vec::new() };
        for (pod, pending) in pods.iter().filter_map(|pod| Some((pod, pod.pending.as_deref()?))) {
            if cluster.snapshot.pods.get(pod.key()).is_some() {
                batch.placed.push(pod);
            } else if let Ok(mut request) = ResolvedRequest::read(pod, pending, Reading::AsTheyAre, cluster, budget)? {
                if !request.pod_request.needs.is_empty() {
                    request.footprints = cluster.footprints(&request.pod_request, budget)?;
                }
                let refused = inputs.leader.queue.get(pod.key()).map(|workload| workload.refused_on.clone());
                batch.unplaced.push(UnplacedMember { pod, pending, request, refused: refused.unwrap_or_default() });
            }
        }
        batch.unplaced.sort_by_key(|member| {
            let size = member.request.footprints.first().map_or(0, |footprint| amount(footprint.gpus));
            (PlacingOrder::of(member.pod, member.needs_gpus()), Reverse(size))
        });
        batch.set_precedence(cluster);
        if let Some(lead) = batch.lead() {
            let lower = inputs.leader.reservations.below(lead.request.precedence);
            for node in BTreeSet::from_iter(own.into_iter().chain(lower).map(|(_, reservation)| &reservation.node)) {
                if let Some(future_node) = FutureNode::of(node, cluster, lead.subject(), inputs) {
                    future_node.for_now().enter(&[], cluster, lead.subject());
                }
            }
        }
        Ok(batch)
    }

    /// The *lead*: the first member that needs GPUs, which is among the largest.
    pub fn lead(&self) -> Option<&UnplacedMember<'a>> {
        self.unplaced.iter().find(|member| member.needs_gpus())
    }

    /// The member that preempts for all: the least important one that needs GPUs.
    pub fn preemptor(&self) -> Option<Subject<'_>> {
        let with_gpus = self.unplaced.iter().filter(|member| member.needs_gpus());
        with_gpus.min_by_key(|member| member.pod.priority).map(UnplacedMember::subject)
    }

    /// The members that ask the same as this one.
    pub fn count_like(&self, member: &UnplacedMember) -> usize {
        self.unplaced.iter().filter(|other| other.request.pod_request == member.request.pod_request).count()
    }

    /// What all members take of one model, in GPUs.
    pub fn gpus_of(&self, model: &str) -> f64 {
        let footprints = self.unplaced.iter().flat_map(|member| member.request.footprints.iter());
        footprints.filter(|footprint| footprint.model == model).map(|footprint| footprint.gpus).sum()
    }

    /// What all members would be charged together, on each model that could serve the first.
    pub fn charges(&self, cluster: &Cluster) -> Vec<Charge> {
        let namespace = self.roster.member.gang.namespace();
        let models =
            self.lead().into_iter().flat_map(|lead| lead.request.footprints.iter().map(|footprint| &footprint.model));
        models
            .filter_map(|model| cluster.snapshot.pods.accounts.charge(namespace, model, amount(self.gpus_of(model))))
            .collect()
    }

    /// The batch is as important as its least important member, and within its guarantee only as a whole.
    fn set_precedence(&mut self, cluster: &Cluster) {
        let pods = &cluster.snapshot.pods;
        let promised = pods.promised_to_others(&self.roster.member.gang);
        let is_guaranteed = self
            .charges(cluster)
            .into_iter()
            .any(|charge| pods.accounts.check(charge, &promised) == Ok(Standing::Guaranteed));
        let priority = self.unplaced.iter().map(|member| member.pod.priority).min().unwrap_or(0);
        for member in &mut self.unplaced {
            member.request.precedence.is_guaranteed = is_guaranteed;
            member.request.precedence.priority = priority;
        }
    }

    /// Adds the members that are allocated already, and puts all in the order in which kube-scheduler is to see them.
    pub fn with_placed(&self, assignments: Vec<Assignment>, cluster: &Cluster) -> Vec<Assignment> {
        let node_of = |pod: &PodInfo| cluster.snapshot.pods.get(pod.key()).map(|placed| placed.node.clone());
        let mut all = Vec::new();
        for pod in &self.placed {
            all.push((PlacingOrder::of(pod, true), Assignment { node: node_of(pod), ..Assignment::anywhere(pod) }));
        }
        for assignment in assignments {
            all.push((PlacingOrder::of(&assignment.pod, assignment.placement.is_some()), assignment));
        }
        all.sort_by_key(|(order, _)| *order);
        all.into_iter().map(|(_, assignment)| assignment).collect()
    }
}
