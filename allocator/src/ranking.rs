//! Keeps, for each recent request, the nodes that have room for it, best first.
//!
//! A decision searches only the nodes that changed since the same request was last seen, and only one of those that
//! are in the same state. So its cost does not grow with the fleet.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::budget::{self, Budget, Unfinished};
use crate::fleet::Zone;
use crate::policy::Score;
use crate::search::{Merit, Outcome};
use crate::{Fleet, Node, PodRequest};

/// Past this many entries in all rankings together, the older half of the rankings is dropped.
const MAX_ENTRIES: usize = 400_000;
/// What an empty ranking counts as.
const ENTRIES_OF_EMPTY: usize = 16;

/// How good a node is for a pod. Fields are compared in order, and lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub alternatives: i32,
    /// For the preferences of the pod that the node does not meet.
    pub penalty: i32,
    mixed_models: u16,
    pub tier: i32,
    unlinked: [u16; 3],
    score: [i32; 3],
}

impl Rank {
    /// A failing selector comes first, since it stops the claim on every node.
    const FAILED: Rank =
        Rank { alternatives: i32::MIN, penalty: 0, mixed_models: 0, tier: 0, unlinked: [0; 3], score: [0; 3] };

    /// `None` if the node has no room.
    pub fn of(outcome: &Outcome) -> Option<Rank> {
        match *outcome {
            Outcome::Found(Merit { alternatives, mixed_models, tier, unlinked, score, .. }, _) => {
                let Score { cost, ties, .. } = score;
                // Where NVLink joins the whole set, its PCIe layout is no reason to open another node.
                let unlinked = if unlinked[0] == 0 { [0; 3] } else { unlinked };
                Some(Rank { alternatives, penalty: 0, mixed_models, tier, unlinked, score: [cost, ties[0], ties[1]] })
            }
            Outcome::Failed => Some(Rank::FAILED),
            Outcome::Impossible | Outcome::GaveUp => None,
        }
    }

    pub fn with_penalty(self, penalty: i32) -> Rank {
        Rank { penalty: self.penalty.saturating_add(penalty), ..self }
    }
}

/// Finds the best devices on one node.
pub type Searcher<'a> = dyn FnMut(&Node, &mut Budget) -> Result<Outcome, Unfinished> + 'a;

/// Nodes are named by their position in the fleet.
#[derive(Default)]
pub struct Ranking {
    epoch: u64,
    last_used: u64,
    /// The fleet's clock when `stale` was last extended.
    seen: u64,
    /// The nodes that have yet to be ranked again.
    stale: VecDeque<u32>,
    /// Each zone has an order of its own, so that a pod need not go through the zones that it cannot use.
    by_zone: BTreeMap<Zone, BTreeSet<(Rank, u32)>>,
    by_position: FxHashMap<u32, (Rank, Zone)>,
    by_state: FxHashMap<u64, Option<Rank>>,
}

#[derive(Default)]
pub struct Rankings {
    by_request: FxHashMap<PodRequest, Ranking>,
    decisions: u64,
}

impl Ranking {
    /// The nodes that have room, best first.
    pub fn in_order(&self) -> impl Iterator<Item = (Rank, usize)> {
        self.zones().map(|(_, nodes)| nodes).kmerge()
    }

    /// The same for each zone.
    pub fn zones(&self) -> impl Iterator<Item = (Zone, impl Iterator<Item = (Rank, usize)>)> {
        let widened = |&(rank, position): &(Rank, u32)| (rank, position as usize);
        self.by_zone.iter().map(move |(zone, nodes)| (*zone, nodes.iter().map(widened)))
    }

    pub fn is_empty(&self) -> bool {
        self.by_position.is_empty()
    }

    pub fn rank_at(&self, position: usize) -> Option<Rank> {
        self.by_position.get(&(position as u32)).map(|(rank, _)| *rank)
    }

    fn entries(&self) -> usize {
        ENTRIES_OF_EMPTY + self.by_position.len() + self.by_state.len() / 2 + self.stale.len() / 16
    }

    fn rank(
        &mut self,
        node: &Node,
        pod: &PodRequest,
        search: &mut Searcher,
        budget: &mut Budget,
    ) -> Result<Option<Rank>, Unfinished> {
        if node.offline.is_some() || node.free().lacks(pod.resources).is_some() {
            return Ok(None);
        }
        let Ok(met) = pod.rules.check(node) else { return Ok(None) };
        let rank = if pod.reads_identity() {
            Rank::of(&search(node, budget)?)
        } else if let Some(&known) = self.by_state.get(&node.state) {
            known
        } else {
            let rank = Rank::of(&search(node, budget)?);
            self.by_state.insert(node.state, rank);
            rank
        };
        Ok(rank.map(|rank| rank.with_penalty(pod.rules.penalty(met))))
    }

    fn set(&mut self, position: u32, new: Option<(Rank, Zone)>) {
        let old = match new {
            Some(new) => self.by_position.insert(position, new),
            None => self.by_position.remove(&position),
        };
        if old == new {
            return;
        }
        if let Some((rank, zone)) = old {
            self.by_zone.entry(zone).or_default().remove(&(rank, position));
        }
        if let Some((rank, zone)) = new {
            self.by_zone.entry(zone).or_default().insert((rank, position));
        }
    }

    /// Ranks the nodes that changed. Scores from another `epoch` are discarded.
    pub fn refresh(
        &mut self,
        fleet: &Fleet,
        pod: &PodRequest,
        epoch: u64,
        search: &mut Searcher,
        budget: &mut Budget,
    ) -> Result<(), Unfinished> {
        // New scores wait for an unfinished pass, which might otherwise never end. They make no room where none was.
        if self.epoch != epoch && self.stale.is_empty() {
            self.epoch = epoch;
            self.by_state.clear();
            self.stale.extend(self.by_zone.values().kmerge().map(|&(_, position)| position));
        }
        if self.by_state.len() > fleet.len() {
            self.by_state.clear();
        }
        self.stale.extend(fleet.changed_since(self.seen).into_iter().map(|position| position as u32));
        self.seen = fleet.clock();
        while let Some(&position) = self.stale.front() {
            let ranked = match fleet.at(position as usize) {
                Some(node) => self.rank(node, pod, search, budget)?.map(|rank| (rank, node.zone)),
                None => None,
            };
            self.set(position, ranked);
            self.stale.pop_front();
            budget.spend(budget::NODE);
            if !self.stale.is_empty() {
                budget.check()?;
            }
        }
        self.stale.shrink_to(64);
        Ok(())
    }
}

impl Rankings {
    pub fn of(&mut self, pod: &PodRequest) -> &mut Ranking {
        self.decisions += 1;
        // Adding up is a pass over all rankings, so it is done only now and then.
        if self.decisions.is_multiple_of(32 + self.by_request.len() as u64 / 8) {
            self.forget_if_too_large();
        }
        let ranking = self.by_request.entry(pod.clone()).or_default();
        ranking.last_used = self.decisions;
        ranking
    }

    fn forget_if_too_large(&mut self) {
        if self.by_request.values().map(Ranking::entries).sum::<usize>() > MAX_ENTRIES {
            let mut uses: Vec<u64> = self.by_request.values().map(|ranking| ranking.last_used).collect();
            uses.sort_unstable();
            let median = uses[uses.len() / 2];
            self.by_request.retain(|_, ranking| ranking.last_used >= median);
        }
    }
}
