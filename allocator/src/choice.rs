//! Chooses among the nodes that have room for a pod, under the caller's own filters and preferences.

use itertools::Itertools;
use tessera_api::device_id::{Part, Share, Strategy};
use tessera_api::lending::can_be_suspended;

use crate::budget::{self, Budget, Unfinished};
use crate::hardware::GpuSet;
use crate::ranking::{Rank, Ranking};
use crate::search::{Outcome, Room};
use crate::{Allocator, Fleet, Node, Placement, PlacementOptions, PodRequest};

/// How many nodes are looked at for a GPU that has no replica of the pod, and how many such GPUs are compared.
const NODES_TRIED_APART: usize = 64;
const PLACES_COMPARED_APART: usize = 4;

/// What a caller knows about a pod and a node that the allocator does not. It is asked only about nodes with room, best
/// first, and only until no other node can do better.
pub trait NodeFilter {
    /// The only nodes that can pass, if the filter knows a short list.
    fn candidates(&self) -> Option<&[String]> {
        None
    }

    /// `None` if the pod cannot go to the node. Otherwise a penalty for the preferences that the node does not meet,
    /// which is 0 at best and on the scale of [`PREFERENCE`](crate::pod::PREFERENCE).
    fn penalty(&self, node: &Node) -> Option<i32>;

    /// What is known of all nodes that have this value of the zone label: `None` if none of them can pass, and
    /// otherwise a penalty that none of them is below.
    fn least_penalty_in(&self, _zone: Option<&str>) -> Option<i32> {
        Some(0)
    }

    /// The node's GPUs that hold a replica of the pod, one bit each.
    fn replicas_on(&self, _node: &Node) -> GpuSet {
        0
    }
}

/// The answer to a request.
#[derive(Clone)]
#[non_exhaustive]
pub enum Choice {
    Placed(Placement),
    /// No node has room, whatever the filter says.
    NoRoom,
    /// The filter refused every node that has room.
    Filtered,
}

/// Refuses the nodes in a list.
pub(crate) struct Avoid<'a>(pub &'a [String]);

impl NodeFilter for Avoid<'_> {
    fn penalty(&self, node: &Node) -> Option<i32> {
        if self.0.contains(&node.name) { None } else { Some(0) }
    }
}

/// A node with room that the filter might pass. Fields are compared in order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Contender {
    /// With the least penalty that the filter can give it.
    at_best: Rank,
    position: usize,
    /// With no penalty from the filter.
    rank: Rank,
}

impl Contender {
    fn new(rank: Rank, position: usize, least_penalty: i32) -> Contender {
        Contender { at_best: rank.with_penalty(least_penalty), position, rank }
    }
}

/// The most promising first.
fn contenders<'a>(
    fleet: &Fleet,
    ranking: &'a Ranking,
    filter: &dyn NodeFilter,
) -> Box<dyn Iterator<Item = Contender> + 'a> {
    if let Some(names) = filter.candidates() {
        let positions = names.iter().filter_map(|name| fleet.position_of(name));
        let few = positions.filter_map(|position| Some(Contender::new(ranking.rank_at(position)?, position, 0)));
        return Box::new(few.sorted_unstable());
    }
    let usable_zones = ranking.zones().filter_map(|(zone, nodes)| {
        let least_penalty = filter.least_penalty_in(fleet.name_of(zone))?;
        Some(nodes.map(move |(rank, position)| Contender::new(rank, position, least_penalty)))
    });
    Box::new(usable_zones.kmerge())
}

fn best(fleet: &Fleet, ranking: &Ranking, filter: &dyn NodeFilter, budget: &mut Budget) -> Option<(Rank, usize)> {
    let mut best: Option<(Rank, usize)> = None;
    for Contender { at_best, position, rank } in contenders(fleet, ranking, filter) {
        // None of those that follow can win either.
        if best.is_some_and(|best| best < (at_best, position)) {
            break;
        }
        budget.spend(budget::NODE);
        if let Some(penalty) = fleet.at(position).and_then(|node| filter.penalty(node)) {
            let filtered = (rank.with_penalty(penalty), position);
            best = Some(best.map_or(filtered, |best| best.min(filtered)));
        }
    }
    best
}

impl Allocator {
    /// The best placement on a node that `filter` passes.
    pub fn choose(
        &mut self,
        pod: &PodRequest,
        filter: &dyn NodeFilter,
        budget: &mut Budget,
    ) -> Result<Choice, Unfinished> {
        let epoch = self.scorer.refresh(&self.fleet);
        let Allocator { fleet, scorer, finder, rankings, .. } = self;
        let mut search = |node: &Node, budget: &mut Budget| {
            let room = Room::now(node, PlacementOptions::default());
            finder.best(node, pod, room, &mut |after| scorer.score(node, after, pod), budget)
        };
        rankings.of(pod).refresh(fleet, pod, epoch, &mut search, budget)?;
        Ok(self.choose_among_ranked(pod, filter, budget))
    }

    /// As [`Allocator::choose`], but among the nodes that it has looked at so far. For a pod that is out of budget.
    pub fn choose_among_ranked(&mut self, pod: &PodRequest, filter: &dyn NodeFilter, budget: &mut Budget) -> Choice {
        let Allocator { fleet, scorer, finder, rankings, .. } = self;
        let ranking = &*rankings.of(pod);
        let winner = best(fleet, ranking, filter, budget);
        let Some((rank, node)) = winner.and_then(|(rank, position)| Some((rank, fleet.at(position)?))) else {
            return if ranking.is_empty() { Choice::NoRoom } else { Choice::Filtered };
        };
        // These searches need no budget: each repeats a search that has finished, on the same GPUs or fewer.
        let mut search = |node: &Node, blocked: GpuSet| {
            let room = Room { blocked: node.saved | blocked, ..Room::now(node, PlacementOptions::default()) };
            budget::unlimited(|budget| {
                finder.best(node, pod, room, &mut |after| scorer.score(node, after, pod), budget)
            })
        };
        let Outcome::Found(_, picks) = search(node, 0) else { return Choice::NoRoom };
        let replicas = filter.replicas_on(node);
        if picks.iter().all(|pick| replicas & 1 << pick.gpu == 0) {
            return Choice::Placed(Placement::new(node, picks));
        }

        // Another GPU that is in use already keeps one fault from ending two replicas, and costs no free GPU.
        let as_good = |other: Rank| {
            (other.alternatives, other.penalty, other.tier) <= (rank.alternatives, rank.penalty, rank.tier)
        };
        let apart = |Contender { rank: ranked, position, .. }| {
            let other = fleet.at(position)?;
            let penalty = ranked.penalty.saturating_add(filter.penalty(other)?);
            let Outcome::Found(merit, picks) = search(other, other.untouched() | filter.replicas_on(other)) else {
                return None;
            };
            let rank = Rank::of(&Outcome::Found(merit, Vec::new()))?.with_penalty(penalty);
            as_good(rank).then(|| (rank, Placement::new(other, picks)))
        };
        let found = contenders(fleet, ranking, filter).take(NODES_TRIED_APART).filter_map(apart);
        match found.take(PLACES_COMPARED_APART).min_by_key(|(rank, _)| *rank) {
            Some((_, placement)) => Choice::Placed(placement),
            None => Choice::Placed(Placement::new(node, picks)),
        }
    }

    /// The best placement on one node. It may use the reserved GPUs in `open`, and leaves CPU and memory to the caller.
    pub fn choose_on(
        &mut self,
        node: &str,
        pod: &PodRequest,
        open: GpuSet,
        budget: &mut Budget,
    ) -> Result<Option<Placement>, Unfinished> {
        self.scorer.refresh(&self.fleet);
        let Some(node) = self.fleet.node(node) else { return Ok(None) };
        if node.offline.is_some() || pod.rules.check(node).is_err() {
            return Ok(None);
        }
        let room = Room { blocked: node.saved & !open, ..Room::now(node, PlacementOptions::default()) };
        let score = &mut |after: &_| self.scorer.score(node, after, pod);
        Ok(match self.finder.best(node, pod, room, score, budget)? {
            Outcome::Found(_, picks) => Some(Placement::new(node, picks)),
            _ => None,
        })
    }

    /// A placement for a guest on one of these GPUs of a node, as if they were empty. It leaves the rest to the caller.
    ///
    /// A guest has the GPU to itself, so a share needs neither MPS nor a limit of its compute.
    pub fn choose_lent(
        &mut self,
        node: &str,
        pod: &PodRequest,
        gpus: GpuSet,
        budget: &mut Budget,
    ) -> Result<Option<Placement>, Unfinished> {
        let Some(node) = self.fleet.node(node).filter(|node| node.offline.is_none()) else { return Ok(None) };
        let room = Room { blocked: !gpus, ..Room::emptied(node) };
        let Outcome::Found(_, mut picks) = self.finder.any(node, pod, room, budget)? else { return Ok(None) };
        for pick in &mut picks {
            if let Part::Share(share) = &mut pick.part {
                *share = Share { strategy: Strategy::TimeSlicing, compute: 0, ..*share };
            }
        }
        if !picks.iter().all(|pick| can_be_suspended(pick.part)) {
            return Ok(None);
        }
        Ok(Some(Placement::new(node, picks)))
    }

    /// The names of the nodes that have room for `pod`, best first.
    pub fn with_room(&mut self, pod: &PodRequest, most: usize, budget: &mut Budget) -> Result<Vec<String>, Unfinished> {
        self.choose(pod, &Avoid(&[]), budget)?;
        let ranked = self.rankings.of(pod).in_order();
        Ok(ranked.filter_map(|(_, position)| Some(self.fleet.at(position)?.name.clone())).take(most).collect())
    }
}
