//! Chooses GPUs to save for a pod that would otherwise starve behind smaller ones.

use rustc_hash::FxHashSet;
use tessera_api::usage::Usage;

use crate::hardware::{GpuSet, members};
use crate::policy::Score;
use crate::search::{self, Outcome, Room};
use crate::{Demand, Fleet, Node, offers};

/// GPUs of one node that take no new work until a waiting pod has them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Saving {
    pub node: String,
    /// One bit for each GPU, by position.
    pub gpus: GpuSet,
}

impl Saving {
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

pub fn choose(fleet: &Fleet, demand: &Demand, avoid: &[String], offers: &mut offers::Cache) -> Option<Saving> {
    let mut states = FxHashSet::default();
    let by_identity = demand.needs.iter().any(|need| need.reads_identity);
    let eligible = |node: &&Node| {
        let open = node.offline.is_none()
            && node.saved == 0
            && !avoid.contains(&node.name)
            && demand.rules.check(node).is_ok();
        open && node.facts.allocatable.lacks(demand.resources).is_none() && (states.insert(node.state) || by_identity)
    };
    let candidate = |node: &Node| {
        let wait = &mut |after: &[Usage]| {
            let taken = after.iter().zip(&node.usage).filter(|(after, _)| !after.is_free());
            Score { cost: taken.map(|(_, now)| occupants(now)).sum(), ..Default::default() }
        };
        let room = Room { distinct: true, ..Room::emptied(node) };
        let Outcome::Found(merit, picks) = search::best(node, demand, &offers.of(demand, node), room, wait) else {
            return None;
        };
        let gpus = picks.iter().filter(|pick| !pick.admin).fold(0, |set, pick| set | 1 << pick.gpu);
        let short_of_cpu = node.free().lacks(demand.resources).is_some();
        Some(((merit.alternatives, merit.score.cost, short_of_cpu), Saving { node: node.name.clone(), gpus }))
    };
    let best = fleet.nodes().filter(eligible).filter_map(candidate).min_by_key(|(key, _)| *key);
    // If nothing stands on those GPUs, the pod waits for something else.
    best.filter(|((_, occupants, _), _)| *occupants > 0).map(|(_, saving)| saving)
}
