//! What one kind of node could give one claim if it were empty, and why the rest of its devices will not do.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use k8s_openapi::api::resource::v1::DeviceAttribute;
use rustc_hash::FxHashMap;
use tessera_api::config::ConfigError;
use tessera_api::device_id::{Part, Strategy};
use tessera_api::devices::{device, in_words, is_published};
use tessera_api::gpunode::{CHECK_MIG, CHECK_MPS, Gpu, GpuNodeStatus};
use tessera_api::names::{CLASS_MIG, CLASS_VFIO, CLASS_VGPU, DRIVER};
use tessera_api::quantity::Quantity;

use crate::Node;
use crate::budget::{Budget, Unfinished};
use crate::claim::{Alternative, CompiledClaim, Test};
use crate::hardware::{Hardware, Listing};
use crate::selector::{DeviceView, SelectorError};

const MAX_CACHED: usize = 8192;
/// What it costs a budget to make a device for a selector that reads its UUID, and to list one device's parts.
const UNITS_OF_A_VIEW: u64 = 150;
const UNITS_OF_A_LISTING: u64 = 15;

/// A device that suits an alternative.
#[derive(Debug)]
pub struct Candidate {
    pub gpu: usize,
    pub part: Part,
    /// Lower is better: a whole GPU if the request allows one, or else the smallest slice.
    pub tier: i32,
    /// For each constraint that applies, a number that is equal for equal values of its attribute.
    pub values: Vec<Option<usize>>,
}

/// Why a device does not suit an alternative. A later variant is nearer to suiting it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    /// The node offers no device of the class, and an administrator could change that.
    NotOffered(String),
    /// The selector at this position said no.
    Selector(usize, String),
    Lacks(String),
    /// A selector failed on a piece that kube-scheduler would not see.
    SelectorFailed(String),
    /// The share or capacity is more than the device has, which is this many MiB.
    TooSmall(u32, String),
    Config(String),
}

#[derive(Debug, Default)]
pub struct Choices {
    pub candidates: Vec<Candidate>,
    pub nearest_miss: Option<Miss>,
    /// The least that the alternative takes, in GPUs.
    pub least: f64,
}

/// A selector's failure on a published device, which in Kubernetes ends the attempt on every node.
#[derive(Clone, Debug)]
pub struct Failure {
    pub message: String,
    pub unsupported: bool,
}

#[derive(Debug, Default)]
pub struct Offers {
    /// By request and alternative.
    pub choices: Vec<Vec<Choices>>,
    /// For each GPU. GPUs with equal signatures suit the same alternatives in the same way.
    pub signatures: Vec<u64>,
    pub failure: Option<Failure>,
}

fn named<'a, T>(map: &'a Option<BTreeMap<String, T>>, name: &str) -> Option<&'a T> {
    map.as_ref()?.get(name.strip_prefix(DRIVER).and_then(|rest| rest.strip_prefix('/')).unwrap_or(name))
}

fn quoted(test: &Test) -> String {
    let text = test.selector.expression().split_whitespace().collect::<Vec<_>>().join(" ");
    let cut = text.floor_char_boundary(240);
    format!("{} `{}{}`", test.field, &text[..cut], if cut < text.len() { "..." } else { "" })
}

fn unsatisfied(alternative: &Alternative, index: usize, test: &Test, hardware: &Hardware, gpu: &Gpu) -> Miss {
    let off = |name| {
        Miss::NotOffered(format!(
            "no GPU is offered for {name}; add it to the Helm value gpus.uses, and see `kubectl gpu doctor`"
        ))
    };
    let no_mig = hardware.status.checks.iter().find(|check| check.name == CHECK_MIG);
    match (index, alternative.class_name.as_str(), no_mig) {
        (0, CLASS_VFIO, _) => off("VFIO"),
        (0, CLASS_VGPU, _) => off("VGPU"),
        (0, CLASS_MIG, Some(check)) => Miss::NotOffered(format!("{}; {}", check.message, check.fix)),
        (1.., CLASS_MIG, _) if gpu.mig.is_some() && test.selector.may_read(&["profile"]) => {
            let profiles = gpu.mig.iter().flat_map(|mig| &mig.profiles).map(|profile| profile.name.as_str());
            let profiles = Vec::from_iter(profiles).join(", ");
            let text =
                format!("no device satisfies {}; the profiles of {} are {profiles}", quoted(test), gpu.product_name);
            Miss::Selector(index, text)
        }
        _ => Miss::Selector(index, format!("no device satisfies {}", quoted(test))),
    }
}

/// The results of the selectors that have been evaluated for one claim and one node, in order.
type Evaluated = Vec<Result<bool, SelectorError>>;

struct Builder<'a> {
    claim: &'a CompiledClaim,
    hardware: &'a Hardware,
    /// The node's status with its real UUIDs, if a selector reads them.
    identified: Option<GpuNodeStatus>,
    values: Vec<&'a DeviceAttribute>,
    failure: Option<Failure>,
}

/// Hands out the results of selectors: those of an earlier try first, and then new ones while the budget lasts.
struct Evaluator<'a> {
    results: &'a mut Evaluated,
    next: usize,
    budget: &'a mut Budget,
}

impl Evaluator<'_> {
    fn result(
        &mut self,
        test: &Test,
        listing: &Listing,
        identified: Option<&GpuNodeStatus>,
    ) -> Result<Result<bool, SelectorError>, Unfinished> {
        if self.next == self.results.len() {
            test.selector.charge(self.budget);
            self.results.push(match identified {
                Some(status) if test.reads_identity => {
                    self.budget.spend(UNITS_OF_A_VIEW);
                    let own = device(&status.driver, &status.gpus[listing.gpu], listing.parts[0]);
                    test.selector.matches(&DeviceView::new(DRIVER, &own))
                }
                _ => test.selector.matches(&listing.view),
            });
            self.budget.check()?;
        }
        self.next += 1;
        Ok(self.results[self.next - 1].clone())
    }
}

impl<'a> Builder<'a> {
    /// What keeps the alternative's selectors from accepting `listing`, if anything.
    fn select(
        &mut self,
        alternative: &Alternative,
        listing: &Listing,
        evaluator: &mut Evaluator,
    ) -> Result<Option<Miss>, Unfinished> {
        for (index, test) in alternative.tests.iter().enumerate() {
            match evaluator.result(test, listing, self.identified.as_ref())? {
                Ok(true) => {}
                Ok(false) => {
                    let gpu = &self.hardware.gpus()[listing.gpu];
                    return Ok(Some(unsatisfied(alternative, index, test, self.hardware, gpu)));
                }
                Err(error) => {
                    let message = format!("{}: {error}", quoted(test));
                    if is_published(listing.parts[0], self.hardware.status.partitionable) {
                        let unsupported = matches!(error, SelectorError::Unsupported(_));
                        self.failure.get_or_insert(Failure { message: message.clone(), unsupported });
                    }
                    return Ok(Some(Miss::SelectorFailed(message)));
                }
            }
        }
        Ok(None)
    }

    fn share(&self, alternative: &Alternative, gpu: &Gpu) -> Result<Part, Miss> {
        let config = |error: ConfigError| Miss::Config(error.to_string());
        let share = alternative.share().and_then(|share| share.on(gpu.usable_mib)).map_err(config)?;
        if !gpu.offers_shares(share.strategy) {
            Err(match (share.strategy, self.hardware.status.check(CHECK_MPS)) {
                (Strategy::Mps, Some(check)) => Miss::Lacks(format!("{}; {}", check.message, check.fix)),
                _ => Miss::Lacks(format!("no matching GPU may be used for {}", share.strategy)),
            })
        } else if share.memory_mib > gpu.usable_mib {
            let asked = in_words(share.memory_mib);
            let most = in_words(gpu.usable_mib);
            Err(Miss::TooSmall(
                gpu.usable_mib,
                format!("the share is {asked}, and its largest GPU can share out {most}"),
            ))
        } else {
            Ok(Part::Share(share))
        }
    }

    /// The parts of `listing`, which the selectors accept, that suit `alternative`.
    fn parts(&self, alternative: &Alternative, listing: &Listing) -> Result<Vec<Part>, Miss> {
        let gpu = &self.hardware.gpus()[listing.gpu];
        let first = listing.parts[0];
        if alternative.admin && !matches!(first, Part::Whole | Part::Static { .. }) {
            return Err(Miss::Lacks("admin access is for whole GPUs and existing MIG instances".into()));
        }
        if let Part::Share(_) = first {
            return Ok(vec![self.share(alternative, gpu)?]);
        }
        for (name, wanted) in &alternative.capacity {
            let amount = |text: &str| text.parse::<Quantity>().unwrap_or_default();
            let has = named(&listing.device.capacity, name)
                .ok_or_else(|| Miss::Lacks(format!("no device has a capacity {name}")))?;
            if amount(&has.value.0) < amount(&wanted.0) {
                let text = format!("{name} of {} is requested, and its largest device has {}", wanted.0, has.value.0);
                return Err(Miss::TooSmall((amount(&has.value.0).units() >> 20) as u32, text));
            }
        }
        alternative.configs.sharing(&alternative.name, first).map_err(|error| Miss::Config(error.to_string()))?;
        Ok(listing.parts.clone())
    }

    /// A number that is equal for equal values of an attribute.
    fn number_of(&mut self, value: &'a DeviceAttribute) -> usize {
        if let Some(number) = self.values.iter().position(|known| *known == value) {
            return number;
        }
        self.values.push(value);
        self.values.len() - 1
    }

    /// The [`Candidate::values`] of `listing`.
    fn values(&mut self, alternative: &Alternative, listing: &'a Listing) -> Result<Vec<Option<usize>>, Miss> {
        let mut numbers = Vec::new();
        for constraint in &self.claim.constraints {
            if !alternative.is_among(&constraint.requests) {
                numbers.push(None);
                continue;
            }
            let lacks = || {
                Miss::Lacks(format!(
                    "no matching device has the attribute {}, which a constraint names",
                    constraint.attribute
                ))
            };
            let value = named(&listing.device.attributes, &constraint.attribute).ok_or_else(lacks)?;
            numbers.push(Some(self.number_of(value)));
        }
        Ok(numbers)
    }

    fn choices(&mut self, alternative: &Alternative, evaluator: &mut Evaluator) -> Result<Choices, Unfinished> {
        let hardware = self.hardware;
        let mut choices = Choices::default();
        for listing in hardware.listings() {
            let parts = match self.select(alternative, listing, evaluator)? {
                Some(miss) => Err(miss),
                None => self.parts(alternative, listing),
            };
            match parts.and_then(|parts| Ok((parts, self.values(alternative, listing)?))) {
                Ok((parts, values)) => choices.candidates.extend(parts.into_iter().map(|part| Candidate {
                    gpu: listing.gpu,
                    part,
                    tier: tier(&hardware.gpus()[listing.gpu], part),
                    values: values.clone(),
                })),
                Err(miss) => choices.nearest_miss = choices.nearest_miss.take().max(Some(miss)),
            }
        }
        let published = |candidate: &Candidate| is_published(candidate.part, hardware.status.partitionable);
        if alternative.count.is_none() && choices.candidates.iter().any(published) {
            choices.candidates.retain(published);
        }
        if !alternative.admin {
            let size = |candidate: &Candidate| match candidate.part {
                Part::Static { .. } => 0.0,
                part => hardware.size(candidate.gpu, part),
            };
            let smallest = choices.candidates.iter().map(size).reduce(f64::min);
            choices.least = smallest.unwrap_or(0.0) * alternative.count.unwrap_or(1) as f64;
        }
        Ok(choices)
    }
}

/// See [`Candidate::tier`].
fn tier(gpu: &Gpu, part: Part) -> i32 {
    match (part, gpu.profile_of(part)) {
        (Part::Whole, _) => 0,
        // A class that allows several types gets a device for a virtual machine last.
        (Part::Vfio, _) => 1 << 11,
        (Part::Vgpu { .. }, _) => (1 << 12) + (gpu.memory_of(part) / 256) as i32,
        (_, Some(profile)) => {
            // From the highest bits down: memory, compute, whether it has media engines, whether it has to be made.
            let size = profile.memory_slices.min(15) * 16 + profile.compute_slices.min(15);
            let media = if profile.capacity.ofa_engines > 0 { 2 } else { 0 };
            let on_demand = if matches!(part, Part::Slice { .. }) { 1 } else { 0 };
            (size * 4 + media + on_demand) as i32
        }
        (_, None) => 1 << 10,
    }
}

impl Offers {
    fn new(claim: &CompiledClaim, node: &Node, evaluator: &mut Evaluator) -> Result<Offers, Unfinished> {
        let hardware = &*node.hardware;
        let identified = if claim.reads_identity { Some(node.status()) } else { None };
        let mut builder = Builder { claim, hardware, identified, values: Vec::new(), failure: None };
        let mut choices: Vec<Vec<Choices>> = Vec::new();
        for request in &claim.requests {
            let of_request = request.iter().map(|alternative| builder.choices(alternative, evaluator));
            choices.push(of_request.collect::<Result<_, _>>()?);
        }
        let mut hashers = vec![DefaultHasher::new(); hardware.gpus().len()];
        for (index, choices) in choices.iter().flatten().enumerate() {
            evaluator.budget.spend(UNITS_OF_A_LISTING * hardware.listings().len() as u64);
            for candidate in &choices.candidates {
                (index, candidate.part).hash(&mut hashers[candidate.gpu]);
            }
        }
        Ok(Offers { choices, signatures: hashers.iter().map(Hasher::finish).collect(), failure: builder.failure })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct CacheKey {
    claim: u64,
    hardware: u64,
    /// The node's identity, if the claim reads it.
    identity: Option<u64>,
}

#[derive(Default)]
pub struct Cache {
    by_kind: FxHashMap<CacheKey, Arc<Offers>>,
    /// Kept apart, so that claims that select by UUID cannot push out what all other claims use.
    by_node: FxHashMap<CacheKey, Arc<Offers>>,
    unfinished: FxHashMap<CacheKey, Evaluated>,
}

impl Cache {
    pub fn of(&mut self, claim: &CompiledClaim, node: &Node, budget: &mut Budget) -> Result<Arc<Offers>, Unfinished> {
        let identity = if claim.reads_identity { Some(node.identity) } else { None };
        let key = CacheKey { claim: claim.id, hardware: node.hardware.id, identity };
        let known = if claim.reads_identity { &mut self.by_node } else { &mut self.by_kind };
        if let Some(offers) = known.get(&key) {
            return Ok(offers.clone());
        }
        if claim.reads_identity {
            budget.note_costly_work();
        }
        let mut results = self.unfinished.remove(&key).unwrap_or_default();
        let Ok(offers) = Offers::new(claim, node, &mut Evaluator { results: &mut results, next: 0, budget }) else {
            if self.unfinished.len() >= MAX_CACHED {
                self.unfinished.clear();
            }
            self.unfinished.insert(key, results);
            return Err(Unfinished);
        };
        if known.len() >= MAX_CACHED {
            known.clear();
        }
        let offers = Arc::new(offers);
        known.insert(key, offers.clone());
        Ok(offers)
    }
}
