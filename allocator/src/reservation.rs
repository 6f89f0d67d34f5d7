//! Chooses GPUs to reserve for a pod that would otherwise starve behind smaller ones.

use rustc_hash::FxHashSet;
use tessera_api::usage::Usage;

use crate::budget::{self, Budget, Unfinished};
use crate::hardware::{GpuSet, members, set_of};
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
    let whole = if usage.whole { 1 } else { 0 };
    let slices = (i32::from(usage.compute_slices) + 1) / 2;
    whole + i32::from(usage.shares) + slices + (usage.statics.count_ones() + usage.vgpus.count_ones()) as i32
}

/// How far some GPUs are from taking a pod. Fields are compared in order, and lower is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Distance {
    /// How far down the `firstAvailable` lists they are.
    alternatives: i32,
    occupants: i32,
    lacks_cpu_or_memory: bool,
}

impl Allocator {
    /// The GPUs that are nearest to being free for `pod`, on a node where none is reserved yet. `barred` gives the GPUs
    /// of a node that must not be chosen, or `None` to pass the node over. If the budget ends, the best so far is taken.
    pub fn nearest_to_free(
        &mut self,
        pod: &PodRequest,
        barred: &dyn Fn(&Node) -> Option<GpuSet>,
        budget: &mut Budget,
    ) -> Option<Reservation> {
        let mut states = FxHashSet::default();
        let mut best: Option<(Distance, Reservation)> = None;
        for node in self.fleet.nodes() {
            budget.spend(budget::NODE);
            let is_open = node.offline.is_none()
                && node.saved == 0
                && node.facts.allocatable.lacks(pod.resources).is_none()
                && pod.rules.check(node).is_ok();
            if !is_open {
                continue;
            }
            let Some(blocked) = barred(node) else { continue };
            let is_new_state = states.insert((node.state, blocked));
            if !is_new_state && !pod.reads_identity() {
                continue;
            }
            let wait = &mut |after: &[Usage]| {
                let taken = after.iter().zip(&node.usage).filter(|(after, _)| !after.is_free());
                Score { cost: taken.map(|(_, now)| occupants(now)).sum(), ..Default::default() }
            };
            let room = Room { distinct: true, blocked, ..Room::emptied(node) };
            match self.finder.best(node, pod, room, wait, budget) {
                Ok(Outcome::Found(merit, picks)) => {
                    let distance = Distance {
                        alternatives: merit.alternatives,
                        occupants: merit.score.cost,
                        lacks_cpu_or_memory: node.free().lacks(pod.resources).is_some(),
                    };
                    if best.as_ref().is_none_or(|(least, _)| distance < *least) {
                        let gpus = set_of(picks.iter().filter(|pick| !pick.admin).map(|pick| pick.gpu));
                        best = Some((distance, Reservation { node: node.name.clone(), gpus }));
                    }
                }
                Ok(_) => {}
                Err(Unfinished) => break,
            }
            if budget.check().is_err() {
                break;
            }
        }
        let (distance, reservation) = best?;
        // If nothing stands on those GPUs, the pod waits for something else.
        (distance.occupants > 0).then_some(reservation)
    }
}
