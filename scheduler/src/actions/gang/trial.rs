//! Tries all waiting members of a gang on the snapshot, in one network domain after another.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{Choice, GpuSet, Node, NodeFilter, Placement};

use super::Roster;
use super::topology::{Area, Survey};
use crate::actions::preempt::prospect::Prospect;
use crate::actions::{Inputs, Subject, TURN};
use crate::cache::budgets::amount;
use crate::cache::claims::Reach;
use crate::cache::nodes::NodeInfo;
use crate::cache::pod::{Pending, PodInfo};
use crate::cluster::Cluster;
use crate::filters::Filters;
use crate::object::Key;
use crate::request::{Reading, ResolvedRequest};
use crate::snapshot::{Charge, Standing};

/// What placing one member is taken to cost, beside its search.
const WORK_OF_A_SEAT: u64 = 300;

/// A member that has no node yet.
pub struct Applicant<'a> {
    pub pod: &'a Arc<PodInfo>,
    pub pending: &'a Pending,
    pub request: ResolvedRequest,
    refused: Vec<Arc<str>>,
}

/// The members that are to start together.
pub struct Party<'a> {
    pub roster: &'a Roster,
    /// Those that are allocated already.
    placed: Vec<&'a Arc<PodInfo>>,
    /// In the order in which they are placed.
    pub applicants: Vec<Applicant<'a>>,
}

/// Where one member goes.
#[derive(Clone)]
pub struct Seat {
    pub pod: Arc<PodInfo>,
    pub request: ResolvedRequest,
    /// `None` if it is left to kube-scheduler with no trial.
    pub node: Option<Arc<str>>,
    /// `None` if it needs no more devices of Tessera's.
    pub placement: Option<Placement>,
}

pub enum Trial {
    Fits(Vec<Seat>),
    /// With the seats of the first members, in the area that took most.
    Fails(Vec<Seat>),
}

/// Narrows a pod's filters to a few nodes.
struct Among<'a> {
    filters: &'a Filters<'a>,
    nodes: &'a [String],
}

impl NodeFilter for Among<'_> {
    fn candidates(&self) -> Option<&[String]> {
        Some(self.nodes)
    }

    fn penalty(&self, node: &Node) -> Option<i32> {
        self.filters.penalty(node)
    }

    fn replicas_on(&self, node: &Node) -> GpuSet {
        self.filters.replicas_on(node)
    }
}

impl Seat {
    pub fn anywhere(pod: &Arc<PodInfo>) -> Seat {
        Seat { pod: pod.clone(), request: ResolvedRequest::default(), node: None, placement: None }
    }

    /// Whether Tessera allocates its claims. One that mixes drivers is kube-scheduler's.
    pub fn is_to_be_written(&self) -> bool {
        self.placement.is_some() && self.request.delegated.is_none()
    }

    /// The caller rolls back.
    pub fn take(&self, cluster: &mut Cluster) {
        match (&self.placement, &self.node) {
            (Some(placement), _) => cluster.snapshot.place(self.pod.clone(), placement),
            (None, Some(node)) => cluster.snapshot.place_with(self.pod.clone(), node, []),
            (None, None) => {}
        }
    }
}

impl Applicant<'_> {
    pub fn subject(&self) -> Subject<'_> {
        Subject { pod: self.pod, pending: self.pending, request: &self.request, refused: &self.refused }
    }

    pub fn needs_gpus(&self) -> bool {
        !self.request.demand.needs.is_empty()
    }
}

/// A member that must join others comes after them, and one without GPUs cannot then take the CPUs beside those.
fn turn_of(pod: &PodInfo, needs_gpus: bool) -> (bool, bool) {
    (pod.affinity.as_ref().is_some_and(|affinity| !affinity.required.is_empty()), !needs_gpus)
}

/// The state of one trial in one area.
struct Sitting<'a> {
    area: &'a Area,
    /// The group of nodes that took the last member.
    group: usize,
    /// By claim, the node that an earlier member has it on.
    shared: FxHashMap<Key, Arc<str>>,
    /// The nodes for members without GPUs, and the position of the one that took the last.
    all_nodes: Option<(Vec<Arc<str>>, usize)>,
}

impl Sitting<'_> {
    /// The request, less the claims that it shares with earlier members.
    fn request_of(&self, applicant: &Applicant) -> ResolvedRequest {
        let mut request = applicant.request.clone();
        while let Some((position, node)) =
            request.claims.iter().enumerate().find_map(|(at, claim)| Some((at, self.shared.get(claim)?)))
        {
            request.demand.needs.remove(position);
            request.allocated.push((request.claims.remove(position), Reach::Node(node.clone())));
            request.footprints = Arc::default();
        }
        request
    }

    fn with_gpus(
        &mut self,
        cluster: &mut Cluster,
        subject: Subject,
        budget: &mut Budget,
    ) -> Result<Option<Placement>, Unfinished> {
        let (Ok(filters), allocator) = subject.filters(&cluster.cache, &mut cluster.snapshot) else { return Ok(None) };
        let demand = &subject.request.demand;
        let groups = &self.area.groups;
        for group in (self.group..groups.len()).chain(0..self.group) {
            if let Choice::Placed(placement) =
                allocator.choose(demand, &Among { filters: &filters, nodes: &groups[group] }, budget)?
            {
                self.group = group;
                return Ok(Some(placement));
            }
        }
        let choice = match &self.area.nodes {
            Some(nodes) => allocator.choose(demand, &Among { filters: &filters, nodes }, budget)?,
            None => allocator.choose(demand, &filters, budget)?,
        };
        Ok(if let Choice::Placed(placement) = choice { Some(placement) } else { None })
    }

    /// The first node that can take the pod, of those without GPUs if one can.
    fn without_gpus(&mut self, cluster: &mut Cluster, subject: Subject, budget: &mut Budget) -> Option<Arc<str>> {
        let (nodes, last) = self.all_nodes.get_or_insert_with(|| {
            let is_within =
                |node: &&NodeInfo| self.area.same.as_ref().is_none_or(|(key, value)| node.label(key) == Some(value));
            let names = cluster.cache.nodes.all().filter(is_within).map(|node| node.name.clone());
            let fleet = &cluster.snapshot.allocator.fleet;
            (names.sorted_by_cached_key(|name| (fleet.node(name).is_some(), name.clone())).collect(), 0)
        });
        let filters = subject.filters(&cluster.cache, &mut cluster.snapshot).0.ok()?;
        let rules = &subject.pending.rules;
        let suits = |node: &NodeInfo| {
            rules.selects(&node.name, &node.facts.labels)
                && node.facts.taints.iter().all(|taint| rules.tolerates(taint))
                && filters.passes(&node.name)
        };
        *last = (*last..nodes.len()).chain(0..*last).find(|position| {
            budget.spend(3);
            filters.node(&nodes[*position]).is_some_and(suits)
        })?;
        Some(nodes[*last].clone())
    }

    fn seat(
        &mut self,
        applicant: &Applicant,
        cluster: &mut Cluster,
        budget: &mut Budget,
    ) -> Result<Option<Seat>, Unfinished> {
        let mut request = self.request_of(applicant);
        request.match_foreign(cluster, budget)?;
        let subject = Subject { request: &request, ..applicant.subject() };
        let (node, placement) = if request.demand.needs.is_empty() {
            let Some(node) = self.without_gpus(cluster, subject, budget) else { return Ok(None) };
            (node, None)
        } else {
            let Some(placement) = self.with_gpus(cluster, subject, budget)? else { return Ok(None) };
            // kube-scheduler can allocate only what is published.
            if cluster.snapshot.check_budgets(applicant.pod.key(), &placement).is_err()
                || (request.delegated.is_some() && !placement.is_published())
            {
                return Ok(None);
            }
            (placement.node.as_str().into(), Some(placement))
        };
        self.shared.extend(request.claims.iter().map(|claim| (claim.clone(), node.clone())));
        Ok(Some(Seat { pod: applicant.pod.clone(), request, node: Some(node), placement }))
    }
}

impl<'a> Party<'a> {
    /// Also gives the party the GPUs that are reserved for it or for a lower precedence. The caller rolls back.
    pub fn gather(
        roster: &'a Roster,
        pods: &'a [Arc<PodInfo>],
        cluster: &mut Cluster,
        inputs: Inputs,
        budget: &mut Budget,
    ) -> Result<Party<'a>, Unfinished> {
        let own = inputs.leader.reservations.of_gang(&roster.member.gang);
        let own = Vec::from_iter(own.into_iter().filter(|(_, reservation)| !reservation.is_for_delegated()));
        for (pod, reservation) in &own {
            cluster.snapshot.withdraw(&reservation.node, pod);
        }
        let mut party = Party { roster, placed: Vec::new(), applicants: Vec::new() };
        for (pod, pending) in pods.iter().filter_map(|pod| Some((pod, pod.pending.as_deref()?))) {
            if cluster.snapshot.pods.get(pod.key()).is_some() {
                party.placed.push(pod);
            } else if let Ok(mut request) = ResolvedRequest::read(pod, pending, Reading::AsTheyAre, cluster, budget)? {
                if !request.demand.needs.is_empty() {
                    request.footprints = cluster.footprints(&request.demand, budget)?;
                }
                let refused = inputs.leader.queue.get(pod.key()).map(|workload| workload.refused_on.clone());
                party.applicants.push(Applicant { pod, pending, request, refused: refused.unwrap_or_default() });
            }
        }
        party.applicants.sort_by_key(|applicant| {
            let size = applicant.request.footprints.first().map_or(0, |footprint| amount(footprint.gpus));
            (turn_of(applicant.pod, applicant.needs_gpus()), Reverse(size))
        });
        party.set_precedence(cluster);
        if let Some(lead) = party.lead() {
            let lower = inputs.leader.reservations.below(lead.request.precedence);
            for node in BTreeSet::from_iter(own.into_iter().chain(lower).map(|(_, reservation)| &reservation.node)) {
                if let Some(prospect) = Prospect::of(node, cluster, lead.subject(), inputs) {
                    prospect.for_now().enter(&[], cluster, lead.subject());
                }
            }
        }
        Ok(party)
    }

    /// The first member that needs GPUs, which is among the largest.
    pub fn lead(&self) -> Option<&Applicant<'a>> {
        self.applicants.iter().find(|applicant| applicant.needs_gpus())
    }

    /// The member that preempts for all: the least important one that needs GPUs.
    pub fn preemptor(&self) -> Option<Subject<'_>> {
        let with_gpus = self.applicants.iter().filter(|applicant| applicant.needs_gpus());
        with_gpus.min_by_key(|applicant| applicant.pod.priority).map(Applicant::subject)
    }

    /// The members that ask the same as this one.
    pub fn count_like(&self, applicant: &Applicant) -> usize {
        self.applicants.iter().filter(|other| other.request.demand == applicant.request.demand).count()
    }

    /// What all members take of one model, in GPUs.
    pub fn gpus_of(&self, model: &str) -> f64 {
        let footprints = self.applicants.iter().flat_map(|applicant| applicant.request.footprints.iter());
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

    /// The party is as important as its least important member, and within its guarantee only as a whole.
    fn set_precedence(&mut self, cluster: &Cluster) {
        let pods = &cluster.snapshot.pods;
        let promised = pods.promised_to_others(&self.roster.member.gang);
        let is_guaranteed = self
            .charges(cluster)
            .into_iter()
            .any(|charge| pods.accounts.check(charge, &promised) == Ok(Standing::Guaranteed));
        let priority = self.applicants.iter().map(|applicant| applicant.pod.priority).min().unwrap_or(0);
        for applicant in &mut self.applicants {
            applicant.request.precedence.is_guaranteed = is_guaranteed;
            applicant.request.precedence.priority = priority;
        }
    }

    /// Seats members until one has no room. Each has a budget of its own, since a trial cannot outlast its turn.
    fn sit_in(&self, area: &Area, cluster: &mut Cluster, budget: &mut Budget) -> Result<Vec<Seat>, Unfinished> {
        let mut sitting = Sitting { area, group: 0, shared: FxHashMap::default(), all_nodes: None };
        let mut seats = Vec::new();
        for applicant in &self.applicants {
            let mut own = Budget::new(TURN);
            let seat = sitting.seat(applicant, cluster, &mut own);
            budget.add(&own);
            budget.spend(WORK_OF_A_SEAT);
            let Some(seat) = seat? else { break };
            seat.take(cluster);
            seats.push(seat);
        }
        Ok(seats)
    }

    /// Leaves the snapshot as it was.
    pub fn place(&self, cluster: &mut Cluster, budget: &mut Budget) -> Result<Trial, Unfinished> {
        if self.applicants.is_empty() {
            return Ok(Trial::Fits(Vec::new()));
        }
        let mut own = Budget::new(TURN);
        let survey = Survey::of(self, cluster, &mut own);
        budget.add(&own);
        let mut survey = survey?;
        let mut best = Vec::new();
        let mut wasted = 0;
        while let Some(area) = survey.next_area(wasted, self.applicants.len(), cluster) {
            let checkpoint = cluster.snapshot.checkpoint();
            let seats = self.sit_in(&area, cluster, budget);
            cluster.snapshot.rollback(checkpoint);
            let seats = seats?;
            if seats.len() == self.applicants.len() {
                return Ok(Trial::Fits(seats));
            }
            wasted += seats.len() + 1;
            if seats.len() > best.len() {
                best = seats;
            }
        }
        Ok(Trial::Fails(best))
    }

    /// Adds the members that are allocated already, and puts all in the order in which kube-scheduler is to see them.
    pub fn with_placed(&self, seats: Vec<Seat>, cluster: &Cluster) -> Vec<Seat> {
        let node_of = |pod: &PodInfo| cluster.snapshot.pods.get(pod.key()).map(|placed| placed.node.clone());
        let placed = self.placed.iter().map(|pod| (true, Seat { node: node_of(pod), ..Seat::anywhere(pod) }));
        let all = placed.chain(seats.into_iter().map(|seat| (seat.placement.is_some(), seat)));
        all.sorted_by_key(|(has_gpus, seat)| turn_of(&seat.pod, *has_gpus)).map(|(_, seat)| seat).collect()
    }
}
