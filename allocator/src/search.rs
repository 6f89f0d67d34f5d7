//! Finds the best devices for all of a pod's claims on one node.
//!
//! It is a depth-first search that counts before it tries, takes each request's devices in one fixed order, and
//! skips a GPU whose twin has been tried. It stops after [`STEPS_TO_FIND`] steps, or [`STEPS_TO_IMPROVE`] after the
//! first complete set. When its budget ends before the first set, it notes the path that it was on, and a later
//! search goes straight back there.

mod counting;

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tessera_api::device_id::Part;
use tessera_api::gpunode::MAX_GPUS;
use tessera_api::usage::Usage;

pub use self::counting::{MAX_RESULTS, least};
use crate::budget::{self, Budget, Unfinished};
use crate::claim::{Alternative, CompiledClaim};
use crate::hardware::{GpuSet, Hardware, free_gpus, members, set_of};
use crate::offers::{Candidate, Choices, Offers};
use crate::policy::Score;
use crate::taints::GpuTaint;
use crate::{Node, Pick, PlacementOptions, PodRequest};

const STEPS_TO_FIND: u32 = 20_000;
const STEPS_TO_IMPROVE: u32 = 1_000;
/// An ordinary claim finds its first set in fewer steps than this. Such a search is never put off or remembered.
const STEPS_OF_A_SHORT_SEARCH: u32 = 100;

/// The state of a node to search in.
#[derive(Clone, Copy, Hash)]
pub struct Room {
    /// Take every GPU to be free.
    pub emptied: bool,
    /// The GPUs that exist for this search.
    pub present: GpuSet,
    /// Those of them that must not be taken.
    pub blocked: GpuSet,
    /// Rate GPUs by the score alone: neither as twins nor by their links.
    pub distinct: bool,
    /// Take no device to have a taint.
    pub untainted: bool,
}

impl Room {
    pub fn now(node: &Node, options: PlacementOptions) -> Room {
        Room {
            emptied: false,
            present: node.hardware.healthy,
            blocked: if options.saved_gpus { 0 } else { node.saved },
            distinct: false,
            untainted: false,
        }
    }

    pub fn emptied(node: &Node) -> Room {
        Room { emptied: true, present: node.hardware.healthy, blocked: 0, distinct: false, untainted: false }
    }
}

/// How good a set of devices is. Fields are compared in order, and lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Merit {
    /// How far down the `firstAvailable` lists it is.
    pub alternatives: i32,
    /// How many models too many its requests have, and after that the pod as a whole.
    pub mixed_models: u16,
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

/// How far a search has come towards its first set.
#[derive(Default)]
pub struct Progress {
    steps: u32,
    state: State,
    /// States at the start of a claim from which no set was found. Equal claims reach each in many orders.
    dead_ends: FxHashSet<(usize, Vec<Usage>)>,
}

#[derive(Default)]
enum State {
    #[default]
    New,
    /// There is no set before these picks, in the order of the search.
    At(Vec<Pick>),
    Impossible,
    GaveUp,
}

impl Progress {
    pub fn is_long(&self) -> bool {
        self.steps > STEPS_OF_A_SHORT_SEARCH
    }
}

/// One request of one of the pod's claims.
struct Request<'a> {
    /// The position of its claim among the pod's, and its own in that claim.
    claim: usize,
    index: usize,
    compiled: &'a CompiledClaim,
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
    /// How many complete sets have been found.
    leaves: u32,
    taints: &'a [GpuTaint],
    progress: &'a mut Progress,
    /// The picks that lead back to where an earlier search stopped, until they have been made.
    way_back: Vec<Pick>,
    budget: &'a mut Budget,
    /// The search may be put off once it has taken this many steps.
    patience: u32,
    put_off: bool,
    best: Option<(Merit, Vec<Pick>)>,
}

/// The best set of devices for `pod`. `score` rates the usage that a set would leave. `progress` is new, or that of
/// an earlier search with the same other arguments.
pub fn best(
    node: &Node,
    pod: &PodRequest,
    offers: &[Arc<Offers>],
    room: Room,
    score: &mut dyn FnMut(&[Usage]) -> Score,
    progress: &mut Progress,
    budget: &mut Budget,
) -> Result<Outcome, Unfinished> {
    if offers.iter().any(|offers| offers.failure.is_some()) {
        return Ok(Outcome::Failed);
    }
    let way_back = match &progress.state {
        State::New => Vec::new(),
        State::At(picks) => picks.clone(),
        State::Impossible => return Ok(Outcome::Impossible),
        State::GaveUp => return Ok(Outcome::GaveUp),
    };
    let hardware = &*node.hardware;
    let empty = if room.emptied { vec![Usage::default(); node.usage.len()] } else { Vec::new() };
    let before = if room.emptied { &empty } else { &node.usage };
    budget.spend(budget::STEP);
    if !counting::could_fit(hardware, pod, offers, room.present & !room.blocked, before) {
        return Ok(Outcome::Impossible);
    }
    let mut requests = Vec::new();
    for (claim, (compiled, offers)) in pod.needs.iter().zip(offers).enumerate() {
        requests.extend(offers.choices.iter().enumerate().map(|(index, choices)| Request {
            claim,
            index,
            compiled,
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
        steps_left: STEPS_TO_FIND.saturating_sub(progress.steps).max(1),
        leaves: 0,
        taints: if room.untainted { &[] } else { &node.taints },
        patience: progress.steps + STEPS_OF_A_SHORT_SEARCH,
        progress,
        way_back,
        budget,
        put_off: false,
        best: None,
    };
    // One request that cannot be met alone would otherwise be found out under every choice for the others.
    if requests.len() > 1 && !(0..requests.len()).all(|at| search.could_meet(at)) {
        return Ok(Outcome::Impossible);
    }
    search.request(0);
    if search.put_off {
        return Err(Unfinished);
    }
    let Search { best, steps_left, progress, .. } = search;
    progress.dead_ends = FxHashSet::default();
    Ok(match best {
        Some((merit, picks)) => Outcome::Found(merit, picks),
        None if steps_left == 0 => {
            progress.state = State::GaveUp;
            Outcome::GaveUp
        }
        None => {
            progress.state = State::Impossible;
            Outcome::Impossible
        }
    })
}

/// Whether two devices of `claim` meet every constraint that applies to both.
fn meet_constraints(claim: &CompiledClaim, left: &Candidate, right: &Candidate) -> bool {
    let values = left.values.iter().zip(&right.values);
    claim.constraints.iter().zip(values).all(|(constraint, values)| match values {
        (Some(left), Some(right)) if constraint.distinct => left != right,
        (Some(left), Some(right)) => left == right,
        _ => true,
    })
}

fn are_of_one_request(left: &Pick, right: &Pick) -> bool {
    left.claim == right.claim && left.request == right.request
}

/// In these methods, `at` is a position in `requests`, and `index` that of one of the request's alternatives.
impl<'a> Search<'a> {
    fn alternative(&self, at: usize, index: usize) -> &'a Alternative {
        let request = &self.requests[at];
        &request.compiled.requests[request.index][index]
    }

    fn has_room(&self, candidate: &Candidate, admin: bool) -> bool {
        let gpu = candidate.gpu;
        admin
            || (self.room.present & !self.room.blocked & 1 << gpu != 0
                && self.usage[gpu].admits(&self.hardware.gpus()[gpu], candidate.part))
    }

    fn is_barred(&self, candidate: &Candidate, alternative: &Alternative) -> bool {
        let tolerations = alternative.tolerations.as_deref().unwrap_or_default();
        self.taints.iter().any(|taint| taint.bars(candidate.gpu, candidate.part, tolerations))
    }

    /// Whether `candidate` can join the picks so far.
    fn allows(&self, pick: &Pick, candidate: &Candidate, claim: &CompiledClaim) -> bool {
        let mut same_claim = self.picks.iter().filter(|(other, _)| other.claim == pick.claim);
        let compatible = |(other, theirs): &(Pick, &Candidate)| {
            let same_device = other.gpu == pick.gpu && other.part == pick.part && !matches!(pick.part, Part::Share(_));
            !same_device && meet_constraints(claim, candidate, theirs)
        };
        self.has_room(candidate, pick.admin) && same_claim.clone().count() < MAX_RESULTS && same_claim.all(compatible)
    }

    /// The candidates that have room now, likeliest first.
    fn open(&mut self, at: usize, index: usize) -> Vec<&'a Candidate> {
        let alternative = self.alternative(at, index);
        let candidates = self.requests[at].choices[index].candidates.iter();
        self.budget.spend(candidates.len() as u64);
        let is_open = |candidate: &&Candidate| {
            self.has_room(candidate, alternative.admin) && !self.is_barred(candidate, alternative)
        };
        let mut open: Vec<_> = candidates.filter(is_open).collect();
        let gpus = set_of(open.iter().map(|candidate| candidate.gpu));
        let count = alternative.count.unwrap_or(1);
        open.sort_by_key(|candidate| {
            let position = candidate.gpu;
            let gpu = &self.hardware.gpus()[position];
            let too_few_alike = candidate.part == Part::Whole
                && ((self.hardware.same_model[position] & gpus).count_ones() as usize) < count;
            let too_few_linked =
                self.hardware.links[position].map(|linked| (linked & gpus).count_ones() as usize + 1 < count);
            let is_free = self.usage[position].is_free();
            (candidate.tier, too_few_alike, is_free, too_few_linked, gpu.nvlink_group, gpu.numa_node, position)
        });
        open
    }

    fn could_meet(&mut self, at: usize) -> bool {
        (0..self.requests[at].choices.len())
            .any(|index| self.open(at, index).len() >= self.alternative(at, index).count.unwrap_or(1))
    }

    /// Whether an `All` alternative reaches a device that breaks a `matchAttribute` before one that has no room.
    fn breaks_own_constraint(&self, at: usize, index: usize) -> bool {
        let request = &self.requests[at];
        let admin = self.alternative(at, index).admin;
        let candidates = &request.choices[index].candidates;
        let mut usage = self.usage.clone();
        for candidate in candidates {
            let gpu = &self.hardware.gpus()[candidate.gpu];
            let taken = &mut usage[candidate.gpu];
            if !admin && !taken.admits(gpu, candidate.part) {
                return false;
            }
            *taken = taken.with(gpu, candidate.part);
            let values = candidate.values.iter().zip(&candidates[0].values);
            let mut constraints = request.compiled.constraints.iter().zip(values);
            if constraints.any(|(constraint, (own, first))| !constraint.distinct && own != first) {
                return true;
            }
        }
        false
    }

    /// Tries every way to meet the request at `at` and those after it.
    fn request(&mut self, at: usize) {
        let Some(request) = self.requests.get(at) else { return self.leaf() };
        // Earlier claims bear on this one only through the usage that they leave.
        let starts_later_claim = at > 0 && request.index == 0;
        let state = if starts_later_claim { Some((at, self.usage.clone())) } else { None };
        if state.as_ref().is_some_and(|state| self.progress.dead_ends.contains(state)) {
            return;
        }
        let leaves = self.leaves;
        self.alternatives(at, request);
        if self.leaves == leaves && !self.put_off {
            self.progress.dead_ends.extend(state);
        }
    }

    fn alternatives(&mut self, at: usize, request: &'a Request<'a>) {
        let first = self.way_back.get(self.picks.len()).map_or(0, |pick| pick.alternative);
        for index in first..request.choices.len() {
            let leaves = self.leaves;
            let alternative = self.alternative(at, index);
            let open = self.open(at, index);
            let present = |candidate: &&Candidate| alternative.admin || self.room.present & 1 << candidate.gpu != 0;
            let all = || request.choices[index].candidates.iter().filter(present).count().max(1);
            let count = alternative.count.unwrap_or_else(all);
            // Kubernetes does not go on to the next alternative from here, so neither does this.
            if alternative.count.is_none() && self.breaks_own_constraint(at, index) {
                return;
            }
            if count <= MAX_RESULTS {
                self.pick(at, index, &open, count);
            }
            if self.leaves > leaves || self.put_off {
                break;
            }
        }
    }

    /// Takes `count` more of `open` for the alternative, and goes on to the next request.
    fn pick(&mut self, at: usize, alternative: usize, open: &[&'a Candidate], count: usize) {
        if count == 0 {
            return self.request(at + 1);
        }
        let Request { claim, index: request, compiled, .. } = self.requests[at];
        let admin = self.alternative(at, alternative).admin;
        let mut tried: Vec<&Candidate> = Vec::new();
        let mut tier_found = None;
        for (position, &candidate) in open.iter().enumerate().take((open.len() + 1).saturating_sub(count)) {
            if self.steps_left == 0 || self.put_off || tier_found.is_some_and(|tier| candidate.tier > tier) {
                return;
            }
            let Candidate { gpu, part, .. } = *candidate;
            let pick = Pick { claim, request, alternative, gpu, part, admin };
            if !self.allows(&pick, candidate, compiled)
                || tried.iter().any(|earlier| earlier.part == part && self.are_twins(earlier.gpu, gpu))
            {
                continue;
            }
            tried.push(candidate);
            let goes_on = self.step_to(pick);
            if !goes_on {
                continue;
            }
            let usage = self.usage[gpu];
            let leaves = self.leaves;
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

    /// Counts the step of adding `pick`. False if an earlier search has been there, or if this one is put off here.
    fn step_to(&mut self, pick: Pick) -> bool {
        if let Some(next) = self.way_back.get(self.picks.len()) {
            let is_on_the_way = *next == pick;
            if is_on_the_way && self.picks.len() + 1 == self.way_back.len() {
                self.way_back.clear();
            }
            return is_on_the_way;
        }
        self.steps_left -= 1;
        self.budget.spend(budget::STEP);
        if self.leaves == 0 {
            self.progress.steps += 1;
            if self.progress.steps > self.patience && self.budget.check().is_err() {
                self.progress.state = State::At(self.picks.iter().map(|(earlier, _)| *earlier).chain([pick]).collect());
                self.put_off = true;
            }
        }
        !self.put_off
    }

    /// Whether swapping two GPUs turns every completion of the picks so far into one that is just as good.
    fn are_twins(&self, left: usize, right: usize) -> bool {
        !self.room.distinct
            && self.hardware.twins[left] == self.hardware.twins[right]
            && self.usage[left] == self.usage[right]
            && self.taints.iter().all(|taint| taint.gpu != left && taint.gpu != right)
            && (self.room.blocked >> left) & 1 == (self.room.blocked >> right) & 1
            && self.offers.iter().all(|offers| offers.signatures[left] == offers.signatures[right])
            && self.picks.iter().all(|(pick, _)| pick.gpu != left && pick.gpu != right)
    }

    fn mixed_models(&self) -> u16 {
        let extra_models = |picks: &[(Pick, &Candidate)]| {
            let first_of_model = |gpu: usize| self.hardware.same_model[gpu].trailing_zeros();
            let models = set_of(picks.iter().map(|(pick, _)| first_of_model(pick.gpu) as usize));
            models.count_ones().saturating_sub(1) as u16
        };
        let by_request = self.picks.chunk_by(|(left, _), (right, _)| are_of_one_request(left, right));
        let within_requests: u16 = by_request.map(extra_models).sum();
        within_requests.saturating_mul(MAX_GPUS as u16).saturating_add(extra_models(&self.picks))
    }

    /// The merit of the picks, apart from their score.
    fn unscored_merit(&self) -> Merit {
        let mut merit = Merit { mixed_models: self.mixed_models(), ..Default::default() };
        let mut taken: GpuSet = 0;
        for (position, (pick, candidate)) in self.picks.iter().enumerate() {
            let is_first_of_request = position == 0 || !are_of_one_request(&self.picks[position - 1].0, pick);
            if is_first_of_request {
                merit.alternatives += pick.alternative as i32;
            }
            merit.tier += candidate.tier;
            if !pick.admin {
                taken |= 1 << pick.gpu;
            }
        }
        if self.room.distinct {
            return merit;
        }
        let still_free = free_gpus(&self.usage);
        for gpu in members(taken) {
            let taken_below = taken & ((1 << gpu) - 1);
            for (level, linked) in self.hardware.links[gpu].into_iter().enumerate() {
                merit.unlinked[level] += (taken_below & !linked).count_ones() as u16;
                if self.before[gpu].is_free() {
                    merit.cut[level] += (linked & still_free).count_ones() as u16;
                }
            }
        }
        merit
    }

    /// Rates a complete set of picks, and keeps it if it is the best so far.
    fn leaf(&mut self) {
        if self.leaves == 0 && self.progress.is_long() {
            self.progress.state = State::At(self.picks.iter().map(|(pick, _)| *pick).collect());
        }
        self.leaves += 1;
        self.budget.spend(budget::STEP);
        self.steps_left = self.steps_left.min(STEPS_TO_IMPROVE);
        let mut merit = self.unscored_merit();
        // Scoring is the costly part, and cannot make up for the fields that are compared before it.
        let lead = |merit: &Merit| (merit.alternatives, merit.mixed_models, merit.tier, merit.unlinked);
        if self.best.as_ref().is_some_and(|(best, _)| lead(best) < lead(&merit)) {
            return;
        }
        merit.score = (self.score)(&self.usage);
        if self.best.as_ref().is_none_or(|(best, _)| merit < *best) {
            self.best = Some((merit, self.picks.iter().map(|(pick, _)| *pick).collect()));
        }
    }
}
