//! Searches one node, and remembers enough of a long search to go on with it or to repeat it at no cost.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};
use tessera_api::usage::Usage;

use crate::budget::{Budget, Unfinished};
use crate::offers::{self, Offers};
use crate::policy::Score;
use crate::search::{self, Outcome, Progress, Room};
use crate::{Node, PodRequest};

/// Past this many long searches, all are forgotten.
const MAX_SEARCHES: usize = 50_000;

#[derive(Default)]
pub struct Finder {
    offers: offers::Cache,
    /// By the hash of the needs, and then by that of the state that was searched.
    long_searches: FxHashMap<u64, FxHashMap<u64, Progress>>,
    remembered: usize,
}

/// Everything that the outcome of a search depends on, apart from the needs.
fn state_of(node: &Node, demand: &PodRequest, room: Room) -> u64 {
    let mut hasher = FxHasher::default();
    (node.hardware.id, node.taints_hash(), room).hash(&mut hasher);
    if !room.emptied {
        node.usage.hash(&mut hasher);
    }
    if demand.reads_identity() {
        node.identity.hash(&mut hasher);
    }
    hasher.finish()
}

impl Finder {
    /// What the node could give each of the demand's needs.
    pub fn offers(
        &mut self,
        node: &Node,
        demand: &PodRequest,
        budget: &mut Budget,
    ) -> Result<Vec<Arc<Offers>>, Unfinished> {
        demand.needs.iter().map(|need| self.offers.of(need, node, budget)).collect()
    }

    /// The best set of devices for `demand`. `score` rates the usage that a set would leave.
    pub fn best(
        &mut self,
        node: &Node,
        demand: &PodRequest,
        room: Room,
        score: &mut dyn FnMut(&[Usage]) -> Score,
        budget: &mut Budget,
    ) -> Result<Outcome, Unfinished> {
        let offers = self.offers(node, demand, budget)?;
        let needs = FxBuildHasher.hash_one(&demand.needs);
        let earlier =
            self.long_searches.get_mut(&needs).and_then(|states| states.remove(&state_of(node, demand, room)));
        self.remembered -= usize::from(earlier.is_some());
        let mut progress = earlier.unwrap_or_default();
        let outcome = search::best(node, demand, &offers, room, score, &mut progress, budget);
        if progress.is_long() {
            budget.note_costly_work();
            if self.remembered >= MAX_SEARCHES {
                self.long_searches.clear();
                self.remembered = 0;
            }
            self.long_searches.entry(needs).or_default().insert(state_of(node, demand, room), progress);
            self.remembered += 1;
        }
        outcome
    }

    /// Whether there is any set of devices for `demand`.
    pub fn any(
        &mut self,
        node: &Node,
        demand: &PodRequest,
        room: Room,
        budget: &mut Budget,
    ) -> Result<Outcome, Unfinished> {
        self.best(node, demand, room, &mut |_| Score::default(), budget)
    }
}
