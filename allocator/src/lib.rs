//! Decides which node and which devices a pod gets. Nothing here does I/O or reads a clock.
//!
//! A [`Catalog`] compiles a claim into a [`CompiledClaim`]. A pod's claims, resources and node rules make a
//! [`PodRequest`]. The [`Allocator`] holds the [`Fleet`], and answers a request with a [`Placement`] or a [`Refusal`].
//!
//! Inside, `offers` lists what each kind of hardware could give a claim, `search` finds the best set of those on one
//! node, [`policy`] scores it, and `ranking` remembers the scores so that only changed nodes are searched again.
//! `choice` then applies the caller's own filters. Long work stops when its [`budget`] ends, and can be taken up again.

pub mod budget;
pub mod capacity;
mod choice;
mod claim;
mod compat;
mod finder;
mod fleet;
mod footprint;
mod hardware;
pub mod lint;
mod offers;
mod placement;
pub mod pod;
pub mod policy;
mod ranking;
mod refusal;
pub mod requests;
mod reservation;
mod search;
pub mod selector;
pub mod taints;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use budget::{Budget, Unfinished, unlimited};
use choice::Avoid;
pub use choice::{Choice, NodeFilter};
pub use claim::{Catalog, ClaimText, CompiledClaim, Problem, entries_of, is_ours};
#[expect(deprecated)]
pub use compat::{Demand, Leeway, Need, Saving};
pub use fleet::{Fleet, Node, SharedGpus};
pub use footprint::Footprint;
pub use hardware::GpuSet;
pub use placement::{Pick, Placement};
use pod::{NodeRules, Resources};
use policy::{Policy, Scorer};
pub use refusal::{Diagnosis, Reason, Refusal, Standing, Survey};
pub use reservation::Reservation;
use search::{Outcome, Room};
use tessera_api::device_id::Part;
use tessera_api::names::CLASS_GPU;

/// Everything that one pod asks of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodRequest {
    /// One for each claim that is not allocated yet.
    pub needs: Vec<Arc<CompiledClaim>>,
    pub resources: Resources,
    pub rules: Arc<NodeRules>,
}

impl PodRequest {
    /// The fewest devices that can satisfy it.
    pub fn fewest_devices(&self) -> usize {
        self.needs.iter().map(|claim| claim.fewest_devices()).fold(0, usize::saturating_add)
    }

    /// Whether a claim asks for the emptiest node and GPU.
    pub fn asks_to_spread(&self) -> bool {
        self.needs.iter().any(|claim| claim.spread)
    }

    /// Whether a selector reads a UUID, so that nodes with the same hardware may give different answers.
    pub(crate) fn reads_identity(&self) -> bool {
        self.needs.iter().any(|claim| claim.reads_identity)
    }
}

/// What a placement on one given node may disregard.
#[derive(Clone, Copy, Debug, Default)]
pub struct PlacementOptions {
    /// Reserved GPUs may be used.
    pub saved_gpus: bool,
    /// CPU and memory need not be free: they are charged already, or preemption is about to free them.
    pub resources: bool,
}

/// The fleet, the policy and what has been worked out about both.
pub struct Allocator {
    pub fleet: Fleet,
    scorer: Scorer,
    finder: finder::Finder,
    rankings: ranking::Rankings,
    verdicts: refusal::Verdicts,
}

impl Allocator {
    pub fn new(policy: Policy) -> Allocator {
        Allocator {
            fleet: Fleet::default(),
            scorer: Scorer::new(policy),
            finder: Default::default(),
            verdicts: Default::default(),
            rankings: Default::default(),
        }
    }

    /// The best placement on any node but those in `avoid`.
    pub fn place(&mut self, pod: &PodRequest, avoid: &[String]) -> Option<Placement> {
        match unlimited(|budget| self.choose(pod, &Avoid(avoid), budget)) {
            Choice::Placed(placement) => Some(placement),
            Choice::NoRoom | Choice::Filtered => None,
        }
    }

    /// The best placement on one node.
    pub fn place_on(&mut self, node: &str, pod: &PodRequest, options: PlacementOptions) -> Option<Placement> {
        if !options.resources && self.fleet.node(node)?.free().lacks(pod.resources).is_some() {
            return None;
        }
        let open = if options.saved_gpus { GpuSet::MAX } else { 0 };
        unlimited(|budget| self.choose_on(node, pod, open, budget))
    }

    /// Why `pod` has no placement, on any node but those in `avoid` or on the one given.
    pub fn explain(&mut self, pod: &PodRequest, avoid: &[String], only: Option<&str>) -> Refusal {
        let mut survey = Survey::new(only).avoiding(avoid);
        unlimited(|budget| self.survey(&mut survey, pod, &mut |_, _| false, budget));
        self.conclude(survey, pod, &|_| Vec::new()).refusal
    }

    /// The GPUs that are nearest to being free for `pod`, on a node where none is reserved yet.
    pub fn choose_saving(&mut self, pod: &PodRequest, avoid: &[String]) -> Option<Reservation> {
        let barred = |node: &Node| if avoid.contains(&node.name) { None } else { Some(0) };
        self.nearest_to_free(pod, &barred, &mut Budget::new(u64::MAX))
    }

    /// The models of GPU that could hold the devices of `pod` that autoscalers cannot see. `None` if it needs no such
    /// device, and empty if the fleet has no GPU to tell by.
    pub fn models_for_unpublished(&mut self, pod: &PodRequest) -> Option<BTreeSet<String>> {
        unlimited(|budget| self.models_for_unpublished_within(pod, budget))
    }

    /// As [`Allocator::models_for_unpublished`], within a budget.
    pub fn models_for_unpublished_within(
        &mut self,
        pod: &PodRequest,
        budget: &mut Budget,
    ) -> Result<Option<BTreeSet<String>>, Unfinished> {
        let mut alternatives = pod.needs.iter().flat_map(|claim| claim.requests.iter().flatten());
        if alternatives.all(|alternative| alternative.class_name == CLASS_GPU) {
            return Ok(None);
        }
        let mut models = BTreeSet::new();
        let mut seen = HashSet::new();
        for node in self.fleet.nodes().filter(|node| pod.rules.check(node).is_ok()) {
            let is_new_kind = seen.insert(node.hardware.id);
            if !is_new_kind {
                continue;
            }
            if let Outcome::Found(_, picks) = self.finder.any(node, pod, Room::emptied(node), budget)? {
                let placement = Placement::new(node, picks);
                if placement.is_published() {
                    return Ok(None);
                }
                models.extend(placement.picks.iter().map(|pick| node.gpus()[pick.gpu].product_name.clone()));
            }
        }
        Ok(Some(models))
    }

    /// Adds a pod that got `parts` on `node` to the mix of requests that the policy expects more of.
    pub fn learn(&mut self, node: &str, parts: &[(usize, Part)], resources: Resources) {
        if let Some(node) = self.fleet.node(node) {
            self.scorer.learn(node, parts, resources);
        }
    }

    /// Notes that a pod which it has learned from could run only in the zone of `node`. Room is then kept there for more.
    pub fn learn_tie(&mut self, node: &str) {
        if let Some(node) = self.fleet.node(node) {
            self.scorer.learn_tie(node);
        }
    }

    /// Takes a placement and learns from it. For simulations: the controller takes usage from its ledger instead.
    pub fn commit(&mut self, placement: &Placement, pod: &PodRequest) {
        let parts = placement.held();
        self.fleet.update(&placement.node, |node| {
            node.requested += pod.resources;
            for &(gpu, part) in &parts {
                node.take(gpu, part);
            }
        });
        self.learn(&placement.node, &parts, pod.resources);
    }
}
