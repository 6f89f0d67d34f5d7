//! Chooses GPUs to save for a pod that would otherwise starve behind smaller ones.

use rustc_hash::FxHashSet;
use tessera_api::usage::Usage;

use crate::budget::{self, Budget, Unfinished};
use crate::hardware::{GpuSet, members};
use crate::policy::Score;
use crate::search::{Outcome, Room};
use crate::{Allocator, Node, PodRequest};

/// GPUs of one node that take no new work until a waiting pod has them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub node: String,
    /// One bit for each GPU, by position.
    pub gpus: GpuSet,
}

impl Reservation {
    /// The positions of the GPUs.
    pub fn members(&self) -> impl Iterator<Item = usize> + use<> {
        members(self.gpus)
    }
}

/// About how many claims must end before the GPU is free.
fn occupants(usage: &Usage) -> i32 {
    i32::from(usage.whole)
        + i32::from(usage.shares)
        + (i32::from(usage.compute_slices) + 1) / 2
        + (usage.statics.count_ones() + usage.vgpus.count_ones()) as i32
}

impl Allocator {
    /// The GPUs that are nearest to being free for `demand`, on a node where none is saved yet. `barred` gives the GPUs
    /// of a node that must not be chosen, or `None` to pass the node over. If the budget ends, the best so far is taken.
    pub fn nearest_to_free(
        &mut self,
        demand: &PodRequest,
        barred: &dyn Fn(&Node) -> Option<GpuSet>,
        budget: &mut Budget,
    ) -> Option<Reservation> {
        let mut states = FxHashSet::default();
        let mut best: Option<((i32, i32, bool), Reservation)> = None;
        for node in self.fleet.nodes() {
            budget.spend(budget::NODE);
            let is_open = node.offline.is_none()
                && node.saved == 0
                && node.facts.allocatable.lacks(demand.resources).is_none()
                && demand.rules.check(node).is_ok();
            if !is_open {
                continue;
            }
            let Some(blocked) = barred(node) else { continue };
            if !states.insert((node.state, blocked)) && !demand.reads_identity() {
                continue;
            }
            let wait = &mut |after: &[Usage]| {
                let taken = after.iter().zip(&node.usage).filter(|(after, _)| !after.is_free());
                Score { cost: taken.map(|(_, now)| occupants(now)).sum(), ..Default::default() }
            };
            let room = Room { distinct: true, blocked, ..Room::emptied(node) };
            match self.finder.best(node, demand, room, wait, budget) {
                Ok(Outcome::Found(merit, picks)) => {
                    let key = (merit.alternatives, merit.score.cost, node.free().lacks(demand.resources).is_some());
                    if best.as_ref().is_none_or(|(best, _)| key < *best) {
                        let gpus = picks.iter().filter(|pick| !pick.admin).fold(0, |set, pick| set | 1 << pick.gpu);
                        best = Some((key, Reservation { node: node.name.clone(), gpus }));
                    }
                }
                Ok(_) => {}
                Err(Unfinished) => break,
            }
            if budget.check().is_err() {
                break;
            }
        }
        let ((_, occupants, _), saving) = best?;
        // If nothing stands on those GPUs, the pod waits for something else.
        (occupants > 0).then_some(saving)
    }
}
