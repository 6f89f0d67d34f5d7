//! What one kind of node could give one need if it were empty, and why the rest of its devices will not do.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use k8s_openapi::api::resource::v1::DeviceAttribute;
use rustc_hash::FxHashMap;
use tessera_api::config::ConfigError;
use tessera_api::device_id::Part;
use tessera_api::devices::{device, in_words, is_published};
use tessera_api::gpunode::{Gpu, GpuNodeStatus};
use tessera_api::names::{CLASS_MIG, CLASS_VFIO, CLASS_VGPU, DRIVER};
use tessera_api::quantity::Quantity;

use crate::hardware::{Hardware, Listing};
use crate::need::{Alternative, Need, Test};
use crate::selector::{DeviceView, SelectorError};
use crate::{Demand, Node};

const MAX_CACHED: usize = 8192;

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

fn unsatisfied(alternative: &Alternative, index: usize, test: &Test, gpu: &Gpu) -> String {
    let off = |name| {
        format!("no GPU is offered for {name}; add it to the Helm value gpus.uses, and see `kubectl gpu doctor`")
    };
    match (index, alternative.class_name.as_str()) {
        (0, CLASS_VFIO) => off("VFIO"),
        (0, CLASS_VGPU) => off("VGPU"),
        (1.., CLASS_MIG) if gpu.mig.is_some() && test.selector.may_read(&["profile"]) => {
            let profiles = Vec::from_iter(gpu.mig.iter().flat_map(|mig| &mig.profiles).map(|it| it.name.as_str()));
            format!(
                "no device satisfies {}; the profiles of {} are {}",
                quoted(test),
                gpu.product_name,
                profiles.join(", ")
            )
        }
        _ => format!("no device satisfies {}", quoted(test)),
    }
}

struct Builder<'a> {
    need: &'a Need,
    hardware: &'a Hardware,
    /// The node's status with its real UUIDs, if a selector reads them.
    identified: Option<GpuNodeStatus>,
    values: Vec<&'a DeviceAttribute>,
    failure: Option<Failure>,
}

impl<'a> Builder<'a> {
    fn select(&mut self, alternative: &Alternative, listing: &Listing) -> Result<(), Miss> {
        for (index, test) in alternative.tests.iter().enumerate() {
            let result = match self.identified.as_ref().filter(|_| test.reads_identity) {
                Some(status) => test.selector.matches(&DeviceView::new(
                    DRIVER,
                    &device(&status.driver, &status.gpus[listing.gpu], listing.parts[0]),
                )),
                None => test.selector.matches(&listing.view),
            };
            match result {
                Ok(true) => {}
                Ok(false) => {
                    return Err(Miss::Selector(
                        index,
                        unsatisfied(alternative, index, test, &self.hardware.gpus()[listing.gpu]),
                    ));
                }
                Err(error) => {
                    let message = format!("{}: {error}", quoted(test));
                    if is_published(listing.parts[0], self.hardware.status.partitionable) {
                        let unsupported = matches!(error, SelectorError::Unsupported(_));
                        self.failure.get_or_insert(Failure { message: message.clone(), unsupported });
                    }
                    return Err(Miss::SelectorFailed(message));
                }
            }
        }
        Ok(())
    }

    fn share(alternative: &Alternative, gpu: &Gpu) -> Result<Part, Miss> {
        let config = |error: ConfigError| Miss::Config(error.to_string());
        let share = alternative.share().and_then(|share| share.on(gpu.usable_mib)).map_err(config)?;
        if !gpu.offers_shares(share.strategy) {
            Err(Miss::Lacks(format!("no matching GPU may be used for {}", share.strategy)))
        } else if share.memory_mib > gpu.usable_mib {
            let (asked, most) = (in_words(share.memory_mib), in_words(gpu.usable_mib));
            Err(Miss::TooSmall(
                gpu.usable_mib,
                format!("the share is {asked}, and its largest GPU can share out {most}"),
            ))
        } else {
            Ok(Part::Share(share))
        }
    }

    /// The parts of `listing` that suit `alternative`.
    fn parts(&mut self, alternative: &Alternative, listing: &Listing) -> Result<Vec<Part>, Miss> {
        self.select(alternative, listing)?;
        let (gpu, first) = (&self.hardware.gpus()[listing.gpu], listing.parts[0]);
        if alternative.admin && !matches!(first, Part::Whole | Part::Static { .. }) {
            return Err(Miss::Lacks("admin access is for whole GPUs and existing MIG instances".into()));
        }
        if let Part::Share(_) = first {
            return Ok(vec![Self::share(alternative, gpu)?]);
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

    fn values(&mut self, alternative: &Alternative, listing: &'a Listing) -> Result<Vec<Option<usize>>, Miss> {
        let mut numbers = Vec::new();
        for constraint in &self.need.constraints {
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
            numbers.push(Some(self.values.iter().position(|known| *known == value).unwrap_or_else(|| {
                self.values.push(value);
                self.values.len() - 1
            })));
        }
        Ok(numbers)
    }

    fn choices(&mut self, alternative: &Alternative) -> Choices {
        let (hardware, mut choices) = (self.hardware, Choices::default());
        for listing in hardware.listings() {
            match self.parts(alternative, listing).and_then(|parts| Ok((parts, self.values(alternative, listing)?))) {
                Ok((parts, values)) => choices.candidates.extend(parts.into_iter().map(|part| Candidate {
                    gpu: listing.gpu,
                    part,
                    tier: tier(&hardware.gpus()[listing.gpu], part),
                    values: values.clone(),
                })),
                Err(miss) => choices.nearest_miss = choices.nearest_miss.take().max(Some(miss)),
            }
        }
        let published = |it: &Candidate| is_published(it.part, hardware.status.partitionable);
        if alternative.count.is_none() && choices.candidates.iter().any(published) {
            choices.candidates.retain(published);
        }
        let size =
            |it: &Candidate| if matches!(it.part, Part::Static { .. }) { 0.0 } else { hardware.size(it.gpu, it.part) };
        let smallest = choices.candidates.iter().map(size).reduce(f64::min).filter(|_| !alternative.admin);
        choices.least = smallest.unwrap_or(0.0) * alternative.count.unwrap_or(1) as f64;
        choices
    }
}

fn tier(gpu: &Gpu, part: Part) -> i32 {
    match (part, gpu.profile_of(part)) {
        (Part::Whole, _) => 0,
        // A class that allows several types gets a device for a virtual machine last.
        (Part::Vfio, _) => 1 << 11,
        (Part::Vgpu { .. }, _) => (1 << 12) + (gpu.memory_of(part) / 256) as i32,
        (_, Some(profile)) => {
            let (on_demand, media) = (matches!(part, Part::Slice { .. }), profile.capacity.ofa_engines > 0);
            (((profile.memory_slices.min(15) * 16 + profile.compute_slices.min(15)) * 2 + u32::from(media)) * 2
                + u32::from(on_demand)) as i32
        }
        (_, None) => 1 << 10,
    }
}

impl Offers {
    fn new(need: &Need, node: &Node) -> Offers {
        let hardware = &*node.hardware;
        let identified = need.reads_identity.then(|| hardware.identified(&node.uuids));
        let mut builder = Builder { need, hardware, identified, values: Vec::new(), failure: None };
        let choices: Vec<Vec<Choices>> =
            need.requests.iter().map(|request| request.iter().map(|it| builder.choices(it)).collect()).collect();
        let mut hashers = vec![DefaultHasher::new(); hardware.gpus().len()];
        for (index, choices) in choices.iter().flatten().enumerate() {
            choices.candidates.iter().for_each(|it| (index, it.part).hash(&mut hashers[it.gpu]));
        }
        Offers { choices, signatures: hashers.iter().map(Hasher::finish).collect(), failure: builder.failure }
    }
}

/// Offers by need and kind of node.
#[derive(Default)]
pub struct Cache(FxHashMap<(u64, u64), Arc<Offers>>);

impl Cache {
    /// One entry for each of the demand's needs.
    pub fn of(&mut self, demand: &Demand, node: &Node) -> Vec<Arc<Offers>> {
        if self.0.len() >= MAX_CACHED {
            self.0.clear();
        }
        let make = |need: &Need| Arc::new(Offers::new(need, node));
        let offers = |need: &Arc<Need>| match need.reads_identity {
            true => make(need),
            false => self.0.entry((need.id, node.hardware.id)).or_insert_with(|| make(need)).clone(),
        };
        demand.needs.iter().map(offers).collect()
    }
}
