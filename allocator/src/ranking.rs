//! Remembers, for each recent demand, how every node ranked.
//!
//! A decision searches only the nodes that changed since the same demand was last seen, and only one of those that
//! are in the same state. What remains is one pass over two flat arrays.

use rustc_hash::FxHashMap;

use crate::policy::Score;
use crate::search::{Merit, Outcome};
use crate::{Demand, Fleet, Node};

const MAX_DEMANDS: usize = 256;

/// How good a node is for a demand. Fields are compared in order, and lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    alternatives: i32,
    unmet_preference: i32,
    tier: i32,
    unlinked: [u16; 3],
    score: [i32; 3],
}

impl Rank {
    const fn all(alternatives: i32) -> Rank {
        Rank { alternatives, unmet_preference: 0, tier: 0, unlinked: [0; 3], score: [0; 3] }
    }

    /// A failing selector comes first, since it stops the claim on every node.
    const FAILED: Rank = Rank::all(i32::MIN);
    const NO_FIT: Rank = Rank::all(i32::MAX);

    fn of(outcome: &Outcome) -> Rank {
        match *outcome {
            Outcome::Found(Merit { alternatives, tier, unlinked, score: Score { cost, ties, .. }, .. }, _) => {
                // Where NVLink joins the whole set, its PCIe layout is no reason to open another node.
                let unlinked = if unlinked[0] == 0 { [0; 3] } else { unlinked };
                Rank { alternatives, unmet_preference: 0, tier, unlinked, score: [cost, ties[0], ties[1]] }
            }
            Outcome::Failed => Rank::FAILED,
            Outcome::Impossible | Outcome::GaveUp => Rank::NO_FIT,
        }
    }
}

#[derive(Default)]
struct Ranking {
    epoch: u64,
    last_used: u64,
    /// Nodes whose version is above this have changed since they were ranked.
    seen: u64,
    ranks: Vec<Rank>,
    by_state: FxHashMap<u64, Rank>,
}

#[derive(Default)]
pub struct Rankings {
    by_demand: FxHashMap<Demand, Ranking>,
    decisions: u64,
}

impl Ranking {
    fn rank(&mut self, node: &Node, demand: &Demand, search: &mut impl FnMut(&Node) -> Outcome) -> Rank {
        if node.offline.is_some() || node.free().lacks(demand.resources).is_some() {
            return Rank::NO_FIT;
        }
        let Ok(preference) = demand.rules.check(node) else { return Rank::NO_FIT };
        let rank = match demand.needs.iter().any(|need| need.reads_identity) {
            true => Rank::of(&search(node)),
            false => *self.by_state.entry(node.state).or_insert_with(|| Rank::of(&search(node))),
        };
        if rank == Rank::NO_FIT || rank == Rank::FAILED { rank } else { Rank { unmet_preference: -preference, ..rank } }
    }
}

impl Rankings {
    /// The node on which `search` does best. Scores from another `epoch` are discarded.
    pub fn best<'a>(
        &mut self,
        fleet: &'a Fleet,
        demand: &Demand,
        epoch: u64,
        avoid: &[String],
        search: &mut impl FnMut(&Node) -> Outcome,
    ) -> Option<&'a Node> {
        if !self.by_demand.contains_key(demand) {
            if self.by_demand.len() >= MAX_DEMANDS {
                let oldest = self.by_demand.values().map(|ranking| ranking.last_used).min();
                self.by_demand.retain(|_, ranking| Some(ranking.last_used) != oldest);
            }
            self.by_demand.insert(demand.clone(), Ranking::default());
        }
        let ranking = self.by_demand.get_mut(demand)?;
        let (slots, versions) = fleet.slots();
        self.decisions += 1;
        ranking.last_used = self.decisions;
        ranking.ranks.resize(slots.len(), Rank::NO_FIT);
        let rescore = std::mem::replace(&mut ranking.epoch, epoch) != epoch;
        if rescore || ranking.by_state.len() > slots.len() {
            ranking.by_state.clear();
        }

        let (seen, mut best, mut best_rank) = (ranking.seen, None, Rank::NO_FIT);
        for (slot, &version) in versions.iter().enumerate() {
            // New scores do not make room where there was none.
            if version > seen || (rescore && ranking.ranks[slot] != Rank::NO_FIT) {
                ranking.seen = ranking.seen.max(version);
                ranking.ranks[slot] =
                    slots[slot].as_ref().map_or(Rank::NO_FIT, |node| ranking.rank(node, demand, search));
            }
            if ranking.ranks[slot] < best_rank && slots[slot].as_ref().is_some_and(|node| !avoid.contains(&node.name)) {
                (best, best_rank) = (slots[slot].as_ref(), ranking.ranks[slot]);
            }
        }
        best
    }
}
