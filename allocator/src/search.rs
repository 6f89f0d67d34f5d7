//! Finds the best devices for all of a pod's claims on one node.
//!
//! It is a depth-first search that counts before it tries, takes each request's devices in one fixed order, and
//! skips a GPU whose twin has been tried. It stops after [`STEPS_TO_FIND`] steps, or [`STEPS_TO_IMPROVE`] after the
//! first complete set.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tessera_api::device_id::Part;
use tessera_api::usage::Usage;

use crate::hardware::{GpuSet, Hardware, members};
use crate::need::{Alternative, Need};
use crate::offers::{Candidate, Choices, Offers};
use crate::policy::Score;
use crate::{Demand, Leeway, Node, Pick};

const STEPS_TO_FIND: u32 = 20_000;
const STEPS_TO_IMPROVE: u32 = 1_000;
/// The API server's limit for one claim.
const MAX_RESULTS: usize = 32;

/// The state of a node to search in.
#[derive(Clone, Copy)]
pub struct Room {
    /// Take every GPU to be free.
    pub emptied: bool,
    /// The GPUs that exist for this search.
    pub present: GpuSet,
    /// Those of them that must not be taken.
    pub blocked: GpuSet,
    /// Rate GPUs by the score alone: neither as twins nor by their links.
    pub distinct: bool,
}

impl Room {
    pub fn now(node: &Node, leeway: Leeway) -> Room {
        Room {
            emptied: false,
            present: node.hardware.healthy,
            blocked: if leeway.saved_gpus { 0 } else { node.saved },
            distinct: false,
        }
    }

    pub fn emptied(node: &Node) -> Room {
        Room { emptied: true, present: node.hardware.healthy, blocked: 0, distinct: false }
    }
}

/// How good a set of devices is. Fields are compared in order, and lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Merit {
    /// How far down the `firstAvailable` lists it is.
    pub alternatives: i32,
    pub tier: i32,
    /// How many pairs of its GPUs have no NVLink, PCIe root and NUMA node in common.
    pub unlinked: [u16; 3],
    pub score: Score,
    /// How many such links it cuts between GPUs that were free.
    pub cut: [u16; 3],
}

#[derive(Debug)]
pub enum Outcome {
    Found(Merit, Vec<Pick>),
    Impossible,
    GaveUp,
    /// A selector failed.
    Failed,
}

impl Outcome {
    pub fn is_found(&self) -> bool {
        matches!(self, Outcome::Found(..))
    }
}

struct Request<'a> {
    claim: usize,
    index: usize,
    need: &'a Need,
    choices: &'a [Choices],
}

struct Search<'a> {
    hardware: &'a Hardware,
    offers: &'a [Arc<Offers>],
    requests: &'a [Request<'a>],
    room: Room,
    before: &'a [Usage],
    usage: Vec<Usage>,
    picks: Vec<(Pick, &'a Candidate)>,
    score: &'a mut dyn FnMut(&[Usage]) -> Score,
    steps_left: u32,
    leaves: u32,
    /// States at the start of a claim from which no set was found. Equal claims reach each in many orders.
    dead_ends: FxHashSet<(usize, Vec<Usage>)>,
    best: Option<(Merit, Vec<Pick>)>,
}

/// The best set of devices for `demand`. `score` rates the usage that a set would leave.
pub fn best(
    node: &Node,
    demand: &Demand,
    offers: &[Arc<Offers>],
    room: Room,
    score: &mut dyn FnMut(&[Usage]) -> Score,
) -> Outcome {
    if offers.iter().any(|offers| offers.failure.is_some()) {
        return Outcome::Failed;
    }
    let hardware = &*node.hardware;
    let empty = if room.emptied { vec![Usage::default(); node.usage.len()] } else { Vec::new() };
    let before = if room.emptied { &empty } else { &node.usage };
    let free: f64 = members(room.present & !room.blocked)
        .take_while(|&gpu| gpu < before.len())
        .map(|gpu| hardware.free(gpu, &before[gpu]))
        .sum();
    if least(offers) > free + 1e-6 {
        return Outcome::Impossible;
    }
    let mut requests = Vec::new();
    for (claim, (need, offers)) in demand.needs.iter().zip(offers).enumerate() {
        requests.extend(offers.choices.iter().enumerate().map(|(index, choices)| Request {
            claim,
            index,
            need,
            choices,
        }));
    }
    let mut search = Search {
        hardware,
        offers,
        requests: &requests,
        room,
        before,
        usage: before.clone(),
        picks: Vec::new(),
        score,
        steps_left: STEPS_TO_FIND,
        leaves: 0,
        dead_ends: FxHashSet::default(),
        best: None,
    };
    // One request that cannot be met alone would otherwise be found out under every choice for the others.
    if requests.len() > 1 && !(0..requests.len()).all(|at| search.could_meet(at)) {
        return Outcome::Impossible;
    }
    search.request(0);
    match search.best {
        Some((merit, picks)) => Outcome::Found(merit, picks),
        None if search.steps_left == 0 => Outcome::GaveUp,
        None => Outcome::Impossible,
    }
}

/// Whether there is any set of devices for `demand`.
pub fn any(node: &Node, demand: &Demand, offers: &[Arc<Offers>], room: Room) -> Outcome {
    best(node, demand, offers, room, &mut |_| Score::default())
}

/// The least that the needs take together, in GPUs.
pub fn least(offers: &[Arc<Offers>]) -> f64 {
    let possible = |choices: &Vec<Choices>| {
        choices.iter().filter(|it| !it.candidates.is_empty()).map(|it| it.least).reduce(f64::min)
    };
    offers.iter().flat_map(|offers| &offers.choices).map(|choices| possible(choices).unwrap_or(0.0)).sum()
}

impl<'a> Search<'a> {
    fn alternative(&self, at: usize, index: usize) -> &'a Alternative {
        let request = &self.requests[at];
        &request.need.requests[request.index][index]
    }

    fn has_room(&self, candidate: &Candidate, admin: bool) -> bool {
        let gpu = candidate.gpu;
        admin
            || (self.room.present & !self.room.blocked & 1 << gpu != 0
                && self.usage[gpu].admits(&self.hardware.gpus()[gpu], candidate.part))
    }

    /// Whether `candidate` can join the picks so far.
    fn allows(&self, pick: &Pick, candidate: &Candidate, need: &Need) -> bool {
        let mut same_claim = self.picks.iter().filter(|(other, _)| other.claim == pick.claim);
        let compatible = |(other, theirs): &(Pick, &Candidate)| {
            let same_device = other.gpu == pick.gpu && other.part == pick.part && !matches!(pick.part, Part::Share(_));
            let mut values = need.constraints.iter().zip(candidate.values.iter().zip(&theirs.values));
            !same_device
                && values.all(|(constraint, (a, b))| a.is_none() || b.is_none() || (a == b) != constraint.distinct)
        };
        self.has_room(candidate, pick.admin) && same_claim.clone().count() < MAX_RESULTS && same_claim.all(compatible)
    }

    /// The candidates that have room now, likeliest first.
    fn open(&self, at: usize, index: usize) -> Vec<&'a Candidate> {
        let alternative = self.alternative(at, index);
        let candidates = self.requests[at].choices[index].candidates.iter();
        let mut open: Vec<_> = candidates.filter(|it| self.has_room(it, alternative.admin)).collect();
        let gpus: GpuSet = open.iter().fold(0, |set, it| set | 1 << it.gpu);
        let count = alternative.count.unwrap_or(1) as u32;
        open.sort_by_key(|it| {
            let (gpu, links) = (&self.hardware.gpus()[it.gpu], self.hardware.links[it.gpu]);
            let too_few = links.map(|linked| (linked & gpus).count_ones() + 1 < count);
            (it.tier, self.usage[it.gpu].is_free(), too_few, gpu.nvlink_group, gpu.numa_node, it.gpu)
        });
        open
    }

    fn could_meet(&self, at: usize) -> bool {
        (0..self.requests[at].choices.len())
            .any(|index| self.open(at, index).len() >= self.alternative(at, index).count.unwrap_or(1))
    }

    /// Whether an `All` alternative reaches a device that breaks a `matchAttribute` before one that has no room.
    fn breaks_own_constraint(&self, at: usize, index: usize) -> bool {
        let (request, admin) = (&self.requests[at], self.alternative(at, index).admin);
        let candidates = &request.choices[index].candidates;
        let mut usage = self.usage.clone();
        let mut reached = candidates.iter().take_while(|it| {
            let gpu = &self.hardware.gpus()[it.gpu];
            let fits = admin || usage[it.gpu].admits(gpu, it.part);
            usage[it.gpu] = usage[it.gpu].with(gpu, it.part);
            fits
        });
        reached.any(|it| {
            let mut values = request.need.constraints.iter().zip(it.values.iter().zip(&candidates[0].values));
            values.any(|(constraint, (own, first))| !constraint.distinct && own != first)
        })
    }

    fn request(&mut self, at: usize) {
        let Some(request) = self.requests.get(at) else { return self.leaf() };
        // Earlier claims bear on this one only through the usage that they leave.
        let state = (at > 0 && request.index == 0).then(|| (at, self.usage.clone()));
        if state.as_ref().is_some_and(|state| self.dead_ends.contains(state)) {
            return;
        }
        let leaves = self.leaves;
        self.alternatives(at, request);
        self.dead_ends.extend(state.filter(|_| self.leaves == leaves));
    }

    fn alternatives(&mut self, at: usize, request: &'a Request<'a>) {
        for index in 0..request.choices.len() {
            let (leaves, alternative) = (self.leaves, self.alternative(at, index));
            let open = self.open(at, index);
            let present = |it: &&Candidate| alternative.admin || self.room.present & 1 << it.gpu != 0;
            let all = || request.choices[index].candidates.iter().filter(present).count().max(1);
            let count = alternative.count.unwrap_or_else(all);
            // Kubernetes does not go on to the next alternative from here, so neither does this.
            if alternative.count.is_none() && self.breaks_own_constraint(at, index) {
                return;
            }
            if count <= MAX_RESULTS {
                self.pick(at, index, &open, count);
            }
            if self.leaves > leaves {
                break;
            }
        }
    }

    /// Takes `count` more of `open` for the alternative, and goes on to the next request.
    fn pick(&mut self, at: usize, alternative: usize, open: &[&'a Candidate], count: usize) {
        if count == 0 {
            return self.request(at + 1);
        }
        let Request { claim, index: request, need, .. } = self.requests[at];
        let admin = self.alternative(at, alternative).admin;
        let mut tried: Vec<&Candidate> = Vec::new();
        let mut tier_found = None;
        for (position, &candidate) in open.iter().enumerate().take((open.len() + 1).saturating_sub(count)) {
            if self.steps_left == 0 || tier_found.is_some_and(|tier| candidate.tier > tier) {
                return;
            }
            let Candidate { gpu, part, .. } = *candidate;
            let pick = Pick { claim, request, alternative, gpu, part, admin };
            if !self.allows(&pick, candidate, need)
                || tried.iter().any(|it| it.part == part && self.are_twins(it.gpu, gpu))
            {
                continue;
            }
            tried.push(candidate);
            self.steps_left -= 1;
            let (usage, leaves) = (self.usage[gpu], self.leaves);
            if !admin {
                self.usage[gpu] = usage.with(&self.hardware.gpus()[gpu], part);
            }
            self.picks.push((pick, candidate));
            self.pick(at, alternative, &open[position + 1..], count - 1);
            self.picks.pop();
            self.usage[gpu] = usage;
            if self.leaves > leaves {
                tier_found = Some(candidate.tier);
            }
        }
    }

    /// Whether swapping two GPUs turns every completion of the picks so far into one that is just as good.
    fn are_twins(&self, a: usize, b: usize) -> bool {
        !self.room.distinct
            && self.hardware.twins[a] == self.hardware.twins[b]
            && self.usage[a] == self.usage[b]
            && (self.room.blocked >> a) & 1 == (self.room.blocked >> b) & 1
            && self.offers.iter().all(|offers| offers.signatures[a] == offers.signatures[b])
            && self.picks.iter().all(|(pick, _)| pick.gpu != a && pick.gpu != b)
    }

    fn leaf(&mut self) {
        self.leaves += 1;
        self.steps_left = self.steps_left.min(STEPS_TO_IMPROVE);
        let mut merit = Merit::default();
        let mut taken: GpuSet = 0;
        for (position, (pick, candidate)) in self.picks.iter().enumerate() {
            let first_of_request = position == 0 || {
                let (previous, _) = &self.picks[position - 1];
                (previous.claim, previous.request) != (pick.claim, pick.request)
            };
            merit.alternatives += if first_of_request { pick.alternative as i32 } else { 0 };
            merit.tier += candidate.tier;
            taken |= GpuSet::from(!pick.admin) << pick.gpu;
        }
        let still_free =
            self.usage.iter().enumerate().fold(0, |set, (gpu, usage)| set | GpuSet::from(usage.is_free()) << gpu);
        for gpu in members(taken).filter(|_| !self.room.distinct) {
            for (level, linked) in self.hardware.links[gpu].into_iter().enumerate() {
                merit.unlinked[level] += (taken & !linked & ((1 << gpu) - 1)).count_ones() as u16;
                merit.cut[level] +=
                    if self.before[gpu].is_free() { (linked & still_free).count_ones() as u16 } else { 0 };
            }
        }
        let lead = |merit: &Merit| (merit.alternatives, merit.tier, merit.unlinked);
        if self.best.as_ref().is_some_and(|(best, _)| lead(best) < lead(&merit)) {
            return;
        }
        merit.score = (self.score)(&self.usage);
        if self.best.as_ref().is_none_or(|(best, _)| merit < *best) {
            self.best = Some((merit, self.picks.iter().map(|(pick, _)| *pick).collect()));
        }
    }
}
