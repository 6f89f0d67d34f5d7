//! Tries all waiting members of a gang on the snapshot, in one network domain after another.

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{Choice, GpuSet, Node, NodeFilter, Placement};

use super::batch::{Assignment, Batch, UnplacedMember};
use super::topology::{Area, Survey};
use crate::actions::{Subject, TURN};
use crate::cache::claims::Reach;
use crate::cache::nodes::NodeInfo;
use crate::cluster::Cluster;
use crate::filters::Filters;
use crate::object::Key;
use crate::request::ResolvedRequest;

/// What placing one member is taken to cost, beside its search.
const WORK_OF_AN_ASSIGNMENT: u64 = 300;

pub enum Trial {
    Fits(Vec<Assignment>),
    /// With the assignments of the first members, in the area that took most.
    Fails(Vec<Assignment>),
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

/// The state of one trial in one area.
struct AreaTrial<'a> {
    area: &'a Area,
    /// The group of nodes that took the last member.
    group: usize,
    /// By claim, the node that an earlier member has it on.
    shared: FxHashMap<Key, Arc<str>>,
    /// The nodes for members without GPUs, and the position of the one that took the last.
    all_nodes: Option<(Vec<Arc<str>>, usize)>,
}

impl AreaTrial<'_> {
    /// The request, less the claims that it shares with earlier members.
    fn request_of(&self, member: &UnplacedMember) -> ResolvedRequest {
        let mut request = member.request.clone();
        while let Some((position, node)) =
            request.claims.iter().enumerate().find_map(|(index, claim)| Some((index, self.shared.get(claim)?)))
        {
            request.pod_request.needs.remove(position);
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
        let pod_request = &subject.request.pod_request;
        let groups = &self.area.groups;
        for group in (self.group..groups.len()).chain(0..self.group) {
            if let Choice::Placed(placement) =
                allocator.choose(pod_request, &Among { filters: &filters, nodes: &groups[group] }, budget)?
            {
                self.group = group;
                return Ok(Some(placement));
            }
        }
        let choice = match &self.area.nodes {
            Some(nodes) => allocator.choose(pod_request, &Among { filters: &filters, nodes }, budget)?,
            None => allocator.choose(pod_request, &filters, budget)?,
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
        for position in (*last..nodes.len()).chain(0..*last) {
            budget.spend(3);
            if filters.node(&nodes[position]).is_some_and(suits) {
                *last = position;
                return Some(nodes[position].clone());
            }
        }
        None
    }

    fn assign(
        &mut self,
        member: &UnplacedMember,
        cluster: &mut Cluster,
        budget: &mut Budget,
    ) -> Result<Option<Assignment>, Unfinished> {
        let mut request = self.request_of(member);
        request.match_foreign(cluster, budget)?;
        let subject = Subject { request: &request, ..member.subject() };
        let node: Arc<str>;
        let mut placement = None;
        if request.pod_request.needs.is_empty() {
            let Some(found) = self.without_gpus(cluster, subject, budget) else { return Ok(None) };
            node = found;
        } else {
            let Some(found) = self.with_gpus(cluster, subject, budget)? else { return Ok(None) };
            // kube-scheduler can allocate only what is published.
            let is_unallocatable = request.delegated.is_some() && !found.is_published();
            if cluster.snapshot.check_budgets(member.pod.key(), &found).is_err() || is_unallocatable {
                return Ok(None);
            }
            node = found.node.as_str().into();
            placement = Some(found);
        }
        self.shared.extend(request.claims.iter().map(|claim| (claim.clone(), node.clone())));
        Ok(Some(Assignment { pod: member.pod.clone(), request, node: Some(node), placement }))
    }
}

/// Places members until one has no room. Each has a budget of its own, since a trial cannot outlast its turn.
fn place_in(
    batch: &Batch,
    area: &Area,
    cluster: &mut Cluster,
    budget: &mut Budget,
) -> Result<Vec<Assignment>, Unfinished> {
    let mut trial = AreaTrial { area, group: 0, shared: FxHashMap::default(), all_nodes: None };
    let mut assignments = Vec::new();
    for member in &batch.unplaced {
        let mut own = Budget::new(TURN);
        let assignment = trial.assign(member, cluster, &mut own);
        budget.add(&own);
        budget.spend(WORK_OF_AN_ASSIGNMENT);
        let Some(assignment) = assignment? else { break };
        assignment.place(cluster);
        assignments.push(assignment);
    }
    Ok(assignments)
}

/// Leaves the snapshot as it was.
pub fn place(batch: &Batch, cluster: &mut Cluster, budget: &mut Budget) -> Result<Trial, Unfinished> {
    if batch.unplaced.is_empty() {
        return Ok(Trial::Fits(Vec::new()));
    }
    let mut own = Budget::new(TURN);
    let survey = Survey::of(batch, cluster, &mut own);
    budget.add(&own);
    let mut survey = survey?;
    let mut best = Vec::new();
    let mut wasted = 0;
    while let Some(area) = survey.next_area(wasted, batch.unplaced.len(), cluster) {
        let checkpoint = cluster.snapshot.checkpoint();
        let assignments = place_in(batch, &area, cluster, budget);
        cluster.snapshot.rollback(checkpoint);
        let assignments = assignments?;
        if assignments.len() == batch.unplaced.len() {
            return Ok(Trial::Fits(assignments));
        }
        wasted += assignments.len() + 1;
        if assignments.len() > best.len() {
            best = assignments;
        }
    }
    Ok(Trial::Fails(best))
}
