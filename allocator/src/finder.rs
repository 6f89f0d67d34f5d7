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
    /// By the hash of the claims, and then by that of the state that was searched.
    long_searches: FxHashMap<u64, FxHashMap<u64, Progress>>,
    remembered: usize,
}

/// Everything that the outcome of a search depends on, apart from the claims.
fn state_of(node: &Node, pod: &PodRequest, room: Room) -> u64 {
    let mut hasher = FxHasher::default();
    (node.hardware.id, node.taints_hash(), room).hash(&mut hasher);
    if !room.emptied {
        node.usage.hash(&mut hasher);
    }
    if pod.reads_identity() {
        node.identity.hash(&mut hasher);
    }
    hasher.finish()
}

impl Finder {
    /// What the node could give each of the pod's claims.
    pub fn offers(
        &mut self,
        node: &Node,
        pod: &PodRequest,
        budget: &mut Budget,
    ) -> Result<Vec<Arc<Offers>>, Unfinished> {
        pod.needs.iter().map(|claim| self.offers.of(claim, node, budget)).collect()
    }

    /// The best set of devices for `pod`. `score` rates the usage that a set would leave.
    pub fn best(
        &mut self,
        node: &Node,
        pod: &PodRequest,
        room: Room,
        score: &mut dyn FnMut(&[Usage]) -> Score,
        budget: &mut Budget,
    ) -> Result<Outcome, Unfinished> {
        let offers = self.offers(node, pod, budget)?;
        let claims = FxBuildHasher.hash_one(&pod.needs);
        let earlier = self.long_searches.get_mut(&claims).and_then(|states| states.remove(&state_of(node, pod, room)));
        if earlier.is_some() {
            self.remembered -= 1;
        }
        let mut progress = earlier.unwrap_or_default();
        let outcome = search::best(node, pod, &offers, room, score, &mut progress, budget);
        if progress.is_long() {
            budget.note_costly_work();
            if self.remembered >= MAX_SEARCHES {
                self.long_searches.clear();
                self.remembered = 0;
            }
            self.long_searches.entry(claims).or_default().insert(state_of(node, pod, room), progress);
            self.remembered += 1;
        }
        outcome
    }

    /// Whether there is any set of devices for `pod`.
    pub fn any(
        &mut self,
        node: &Node,
        pod: &PodRequest,
        room: Room,
        budget: &mut Budget,
    ) -> Result<Outcome, Unfinished> {
        self.best(node, pod, room, &mut |_| Score::default(), budget)
    }
}
