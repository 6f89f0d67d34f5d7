//! Decides which node and which devices a pod gets. Nothing here does I/O or reads a clock.
//!
//! A [`Catalog`] compiles a claim into a [`Need`]. A pod's needs, resources and node rules make a [`Demand`]. The
//! [`Allocator`] holds the [`Fleet`] and answers a demand with a [`Placement`] or explains it with a [`Refusal`].
//!
//! Inside, `offers` lists what each kind of hardware could give a need, `search` finds the best set of those on one
//! node, [`policy`] scores it, and `ranking` remembers the scores so that only changed nodes are searched again.

pub mod capacity;
mod fleet;
mod hardware;
pub mod lint;
mod need;
mod offers;
mod placement;
pub mod pod;
pub mod policy;
mod ranking;
mod refusal;
pub mod requests;
mod saving;
mod search;
pub mod selector;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

pub use fleet::{Fleet, Node};
pub use need::{Catalog, Need, Problem, is_ours};
pub use placement::{Pick, Placement};
use pod::{NodeRules, Resources};
use policy::{Policy, Scorer};
pub use refusal::{Reason, Refusal};
pub use saving::Saving;
use search::{Outcome, Room};
use tessera_api::device_id::Part;
use tessera_api::names::CLASS_GPU;

/// Everything that one pod asks of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Demand {
    /// One for each claim that is not allocated yet.
    pub needs: Vec<Arc<Need>>,
    pub resources: Resources,
    pub rules: Arc<NodeRules>,
}

/// What a placement on one given node may disregard.
#[derive(Clone, Copy, Debug, Default)]
pub struct Leeway {
    /// GPUs that are being saved may be used.
    pub saved_gpus: bool,
    /// CPU and memory need not be free: they are charged already, or preemption is about to free them.
    pub resources: bool,
}

/// The fleet, the policy and what has been worked out about both.
pub struct Allocator {
    pub fleet: Fleet,
    scorer: Scorer,
    offers: offers::Cache,
    rankings: ranking::Rankings,
}

impl Allocator {
    pub fn new(policy: Policy) -> Allocator {
        Allocator {
            fleet: Fleet::default(),
            scorer: Scorer::new(policy),
            offers: Default::default(),
            rankings: Default::default(),
        }
    }

    /// The best placement on any node but those in `avoid`.
    pub fn place(&mut self, demand: &Demand, avoid: &[String]) -> Option<Placement> {
        let epoch = self.scorer.refresh(&self.fleet);
        let Allocator { fleet, scorer, offers, rankings } = self;
        let mut search = |node: &Node| {
            let room = Room::now(node, Leeway::default());
            search::best(node, demand, &offers.of(demand, node), room, &mut |after| scorer.score(node, after, demand))
        };
        let node = rankings.best(fleet, demand, epoch, avoid, &mut search)?;
        match search(node) {
            Outcome::Found(_, picks) => Some(Placement::new(node, picks)),
            _ => None,
        }
    }

    /// The best placement on one node.
    pub fn place_on(&mut self, node: &str, demand: &Demand, leeway: Leeway) -> Option<Placement> {
        self.scorer.refresh(&self.fleet);
        let node = self.fleet.node(node).filter(|node| node.offline.is_none() && demand.rules.check(node).is_ok())?;
        if !leeway.resources && node.free().lacks(demand.resources).is_some() {
            return None;
        }
        let score = &mut |after: &_| self.scorer.score(node, after, demand);
        match search::best(node, demand, &self.offers.of(demand, node), Room::now(node, leeway), score) {
            Outcome::Found(_, picks) => Some(Placement::new(node, picks)),
            _ => None,
        }
    }

    /// Why `demand` has no placement, on any node but those in `avoid` or on the one given.
    pub fn explain(&mut self, demand: &Demand, avoid: &[String], only: Option<&str>) -> Refusal {
        let nodes = self.fleet.nodes().filter(|node| only.is_none_or(|name| name == node.name));
        refusal::explain(nodes, demand, avoid, &mut self.offers)
    }

    /// The GPUs that are nearest to being free for `demand`, on a node where none is saved yet.
    pub fn choose_saving(&mut self, demand: &Demand, avoid: &[String]) -> Option<Saving> {
        saving::choose(&self.fleet, demand, avoid, &mut self.offers)
    }

    /// The models of GPU that could hold a piece of `demand` that autoscalers cannot see. `None` if it needs no such
    /// piece, and empty if the fleet has no GPU to tell by.
    pub fn models_for_unpublished(&mut self, demand: &Demand) -> Option<BTreeSet<String>> {
        let (mut models, mut seen, mut published) = (BTreeSet::new(), HashSet::new(), false);
        for node in self.fleet.nodes().filter(|node| demand.rules.check(node).is_ok() && seen.insert(node.hardware.id))
        {
            if let Outcome::Found(_, picks) =
                search::any(node, demand, &self.offers.of(demand, node), Room::emptied(node))
            {
                let placement = Placement::new(node, picks);
                published |= placement.is_published();
                models.extend(placement.picks.iter().map(|pick| node.gpus()[pick.gpu].product_name.clone()));
            }
        }
        let only_whole =
            demand.needs.iter().flat_map(|need| need.requests.iter().flatten()).all(|it| it.class_name == CLASS_GPU);
        (!published && !only_whole).then_some(models)
    }

    /// Adds a pod that got `parts` on `node` to the mix of requests that the policy expects more of.
    pub fn learn(&mut self, node: &str, parts: &[(usize, Part)], resources: Resources) {
        if let Some(node) = self.fleet.node(node) {
            self.scorer.learn(node, parts, resources);
        }
    }

    /// Takes a placement and learns from it. For simulations: the controller takes usage from its ledger instead.
    pub fn commit(&mut self, placement: &Placement, demand: &Demand) {
        let parts = placement.held();
        self.fleet.update(&placement.node, |node| {
            node.requested += demand.resources;
            parts.iter().for_each(|&(gpu, part)| node.take(gpu, part));
        });
        self.learn(&placement.node, &parts, demand.resources);
    }
}
