//! Compiles claims and their DeviceClasses. Equal claims share one [`CompiledClaim`], so work on it is done once.

use std::collections::{BTreeMap, HashMap};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use k8s_openapi::api::resource::v1::{
    DeviceClaim, DeviceClaimConfiguration, DeviceClass, DeviceClassSpec, DeviceRequest, DeviceSelector,
    DeviceSubRequest, DeviceToleration,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use tessera_api::config::{ConfigError, Configs, ShareRequest};
use tessera_api::device_id::{Part, Strategy};
use tessera_api::devices::IDENTITY_ATTRIBUTES;
use tessera_api::names::{ANNOTATION_MODEL, ANNOTATION_PLACEMENT, CLASS_MIG, CLASS_VFIO, CLASS_VGPU, CLASSES, DRIVER};

use crate::budget::{Budget, Unfinished, unlimited};
use crate::selector::{Selector, SelectorError};

/// Past this many needs or selectors the caches start afresh.
const MAX_CACHED: usize = 16_384;
/// What compiling a selector costs a budget, for each byte.
const UNITS_PER_BYTE: u64 = 40;

/// Why a claim cannot be compiled.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    /// No request is for this driver.
    #[error("it is for another driver")]
    NotOurs,
    /// Only kube-scheduler can judge it exactly.
    #[error("{0}")]
    Unjudged(String),
    #[error("{field}: there is no DeviceClass {class}; {}", fix_for_missing(.class))]
    MissingClass { field: String, class: String },
    #[error(transparent)]
    Config(#[from] ConfigError),
}

fn fix_for_missing(class: &str) -> &'static str {
    if CLASSES.iter().any(|(name, _)| *name == class) {
        "it is one of Tessera's own, which `helm upgrade` makes again"
    } else {
        "create it or use gpu.nvidia.com, mig.nvidia.com or shared.tessera.dev"
    }
}

/// A claim to compile, with what its pod adds to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ClaimText<'a> {
    /// The claim's `spec.devices` in JSON.
    pub devices: &'a str,
    /// The placement annotation that applies to it.
    pub placement: Option<&'a str>,
    /// The selector for the models that the pod's annotation allows.
    pub models: Option<&'a str>,
    /// Leave out what only kube-scheduler can judge. The result accepts at least the devices that the claim does.
    pub approximate: bool,
}

impl<'a> ClaimText<'a> {
    pub fn new(devices: &'a str, placement: Option<&'a str>) -> ClaimText<'a> {
        ClaimText { devices, placement, models: None, approximate: false }
    }
}

/// A selector and where it was written.
#[derive(Debug)]
pub(crate) struct Test {
    pub field: String,
    pub selector: Arc<Selector>,
    pub reads_identity: bool,
}

/// An exact request, or one entry of `firstAvailable`.
#[derive(Debug)]
pub(crate) struct Alternative {
    /// `request` or `request/alternative`.
    pub name: String,
    pub class_name: String,
    pub class: Arc<DeviceClassSpec>,
    /// The class's, then the request's.
    pub tests: Vec<Test>,
    /// Absent for `All`.
    pub count: Option<usize>,
    pub admin: bool,
    pub capacity: BTreeMap<String, Quantity>,
    pub tolerations: Option<Vec<DeviceToleration>>,
    pub configs: Configs,
}

#[derive(Debug)]
pub(crate) struct Constraint {
    pub attribute: String,
    pub distinct: bool,
    pub requests: Vec<String>,
}

/// What one claim asks for.
#[derive(Debug)]
pub struct CompiledClaim {
    pub(crate) id: u64,
    pub(crate) requests: Vec<Vec<Alternative>>,
    pub(crate) constraints: Vec<Constraint>,
    pub(crate) config: Vec<DeviceClaimConfiguration>,
    pub(crate) spread: bool,
    pub(crate) reads_identity: bool,
}

impl PartialEq for CompiledClaim {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for CompiledClaim {}

impl Hash for CompiledClaim {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl CompiledClaim {
    /// Whether the claim has a `GpuShare`, which has no effect on a device that is no share.
    pub fn asks_for_share(&self) -> bool {
        self.requests.iter().flatten().any(|alternative| alternative.configs.asks_for_share())
    }

    /// Whether it asks for one device that a guest can have: a whole GPU as it is, or a share.
    pub fn can_be_lent(&self) -> bool {
        let suits = |alternative: &Alternative| {
            alternative.count == Some(1)
                && !alternative.admin
                && ![CLASS_MIG, CLASS_VFIO, CLASS_VGPU].contains(&alternative.class_name.as_str())
                && alternative.configs.sharing(&alternative.name, Part::Whole).is_ok_and(|sharing| sharing.is_none())
        };
        matches!(self.requests.as_slice(), [alternatives] if alternatives.iter().all(suits))
    }

    /// The fewest devices that can satisfy the claim.
    pub(crate) fn fewest_devices(&self) -> usize {
        let fewest = |request: &Vec<Alternative>| request.iter().map(|entry| entry.count.unwrap_or(1)).min();
        self.requests.iter().filter_map(fewest).fold(0, usize::saturating_add)
    }
}

impl Alternative {
    /// What it asks of a GPU as a share.
    pub fn share(&self) -> Result<ShareRequest, ConfigError> {
        let share = self.configs.share(&self.name, &self.capacity)?;
        if self.count.is_none_or(|count| count > 1 && share.strategy == Strategy::Mps) {
            let fix = "an MPS share is part of one GPU; use count 1 and a request for each container, or strategy TimeSlicing";
            return Err(ConfigError { field: format!("request {}", self.name), problem: fix.into() });
        }
        Ok(share)
    }

    /// Whether a list of request names, in a constraint or config, covers this one. An empty list covers all.
    pub fn is_among(&self, names: &[String]) -> bool {
        names.is_empty()
            || names.iter().any(|name| *name == self.name || Some(name.as_str()) == self.name.split('/').next())
    }
}

/// Whether a DeviceClass is one of this driver's: its selectors name the driver.
pub fn is_ours(class: &DeviceClassSpec) -> bool {
    let quoted = [format!("'{DRIVER}'"), format!("\"{DRIVER}\"")];
    expressions(&class.selectors).any(|expression| quoted.iter().any(|name| expression.contains(name)))
}

pub(crate) fn expressions(selectors: &Option<Vec<DeviceSelector>>) -> impl Iterator<Item = &String> {
    selectors.iter().flatten().filter_map(|selector| Some(&selector.cel.as_ref()?.expression))
}

pub(crate) fn spreads(field: String, placement: Option<&str>) -> Result<Option<bool>, ConfigError> {
    match placement.map(|text| text.trim().to_ascii_lowercase()).as_deref() {
        None => Ok(None),
        Some("pack") => Ok(Some(false)),
        Some("spread") => Ok(Some(true)),
        Some(_) => Err(ConfigError { field, problem: "not a placement; use pack or spread".into() }),
    }
}

/// The entries of a request in one form, each with its path, its full name and whether it has admin access.
pub(crate) fn alternatives(index: usize, request: &DeviceRequest) -> Vec<(String, String, bool, DeviceSubRequest)> {
    let path = format!("spec.devices.requests[{index}]");
    let exact = request.exactly.clone().map(|it| {
        let entry = DeviceSubRequest {
            allocation_mode: it.allocation_mode,
            capacity: it.capacity,
            count: it.count,
            derived_attributes: it.derived_attributes,
            device_class_name: it.device_class_name,
            name: String::new(),
            selectors: it.selectors,
            tolerations: it.tolerations,
        };
        (format!("{path}.exactly"), request.name.clone(), it.admin_access == Some(true), entry)
    });
    let listed = request.first_available.iter().flatten().enumerate().map(|(index, entry)| {
        (format!("{path}.firstAvailable[{index}]"), format!("{}/{}", request.name, entry.name), false, entry.clone())
    });
    exact.into_iter().chain(listed).collect()
}

/// The entries of a request in one form, each with its full name and whether it has admin access.
pub fn entries_of(request: &DeviceRequest) -> Vec<(String, bool, DeviceSubRequest)> {
    alternatives(0, request).into_iter().map(|(_, name, is_admin, entry)| (name, is_admin, entry)).collect()
}

#[derive(Clone, PartialEq)]
struct Class {
    spec: Arc<DeviceClassSpec>,
    placement: Option<String>,
}

/// The cluster's DeviceClasses, and the needs compiled against them.
#[derive(Default)]
pub struct Catalog {
    classes: HashMap<String, Class>,
    selectors: HashMap<String, Result<Arc<Selector>, SelectorError>>,
    needs: HashMap<String, Result<Arc<CompiledClaim>, Problem>>,
    made: u64,
}

impl Catalog {
    pub fn set_class(&mut self, class: &DeviceClass) {
        let placement = class.metadata.annotations.as_ref().and_then(|it| it.get(ANNOTATION_PLACEMENT).cloned());
        let entry = Class { spec: Arc::new(class.spec.clone().unwrap_or_default()), placement };
        self.classes.insert(class.metadata.name.clone().unwrap_or_default(), entry);
        self.needs.clear();
    }

    /// A catalog with the same classes, for work that must not hold this one up.
    pub fn with_same_classes(&self) -> Catalog {
        Catalog { classes: self.classes.clone(), ..Default::default() }
    }

    /// Forgets the classes whose names `keep` rejects.
    pub fn retain_classes(&mut self, keep: impl Fn(&str) -> bool) {
        self.classes.retain(|name, _| keep(name));
        self.needs.clear();
    }

    /// Whether the class is known to be another driver's.
    pub fn is_foreign(&self, class: &str) -> bool {
        self.classes.get(class).is_some_and(|class| !is_ours(&class.spec))
    }

    pub fn class(&self, name: &str) -> Option<&DeviceClassSpec> {
        self.classes.get(name).map(|class| &*class.spec)
    }

    /// The names of all classes.
    pub fn class_names(&self) -> impl Iterator<Item = &str> {
        self.classes.keys().map(String::as_str)
    }

    /// The names of the classes that a claim uses.
    pub fn classes_of(claim: &DeviceClaim) -> Vec<String> {
        let entries = claim.requests.iter().flatten().flat_map(|request| alternatives(0, request));
        entries.map(|(.., entry)| entry.device_class_name).collect()
    }

    /// The need of a claim, given as its `spec.devices` in JSON, with its placement annotation.
    pub fn need(&mut self, devices: &str, placement: Option<&str>) -> Result<Arc<CompiledClaim>, Problem> {
        unlimited(|budget| self.need_within(ClaimText::new(devices, placement), budget))
    }

    /// The need of a claim. The budget can end between two of its selectors.
    pub fn need_within(
        &mut self,
        text: ClaimText,
        budget: &mut Budget,
    ) -> Result<Result<Arc<CompiledClaim>, Problem>, Unfinished> {
        let key = format!("{:?}{}", (text.placement, text.models, text.approximate), text.devices);
        if let Some(known) = self.needs.get(&key) {
            return Ok(known.clone());
        }
        if self.needs.len().max(self.selectors.len()) >= MAX_CACHED {
            self.needs.clear();
            self.selectors.clear();
        }
        let need = match serde_json::from_str::<DeviceClaim>(text.devices) {
            Ok(claim) => {
                self.compile_selectors(&claim, budget)?;
                self.compile(claim, text).map(Arc::new)
            }
            Err(error) => Err(Problem::Unjudged(error.to_string())),
        };
        self.needs.insert(key, need.clone());
        Ok(need)
    }

    fn compile_selectors(&mut self, claim: &DeviceClaim, budget: &mut Budget) -> Result<(), Unfinished> {
        for (.., entry) in claim.requests.iter().flatten().flat_map(|request| alternatives(0, request)) {
            for expression in expressions(&entry.selectors) {
                if !self.selectors.contains_key(expression) {
                    self.selectors.insert(expression.clone(), Selector::compile(expression).map(Arc::new));
                    budget.spend(UNITS_PER_BYTE * expression.len() as u64);
                    if budget.check().is_err() {
                        budget.note_costly_work();
                        return Err(Unfinished);
                    }
                }
            }
        }
        Ok(())
    }

    /// The compiled form of an expression.
    pub fn selector(&mut self, expression: &str) -> Result<Arc<Selector>, SelectorError> {
        if let Some(known) = self.selectors.get(expression) {
            return known.clone();
        }
        let compiled = Selector::compile(expression).map(Arc::new);
        self.selectors.insert(expression.into(), compiled.clone());
        compiled
    }

    fn test(&mut self, field: String, expression: &str) -> Result<Test, Problem> {
        let selector = self.selector(expression).map_err(|error| Problem::Unjudged(format!("{field}: {error}")))?;
        Ok(Test { field, reads_identity: selector.may_read(&IDENTITY_ATTRIBUTES), selector })
    }

    fn compile(&mut self, mut claim: DeviceClaim, text: ClaimText) -> Result<CompiledClaim, Problem> {
        let classes = Catalog::classes_of(&claim);
        match classes.iter().filter(|class| self.is_foreign(class)).count() {
            foreign if foreign == classes.len() => return Err(Problem::NotOurs),
            0 => {}
            // A constraint may tie our devices to the other driver's, by an attribute that ours lack.
            _ if text.approximate => claim.constraints = None,
            _ => return Err(Problem::Unjudged("it also asks for another driver's devices".into())),
        }
        let config = claim.config.unwrap_or_default();
        let mut class_spreads = false;
        let mut requests = Vec::new();
        for (index, request) in claim.requests.iter().flatten().enumerate() {
            let mut compiled = Vec::new();
            let entries = alternatives(index, request);
            if entries.iter().any(|(.., entry)| self.is_foreign(&entry.device_class_name)) {
                continue;
            }
            for (path, name, admin, entry) in entries {
                let class_name = entry.device_class_name;
                let Some(Class { spec: class, placement }) = self.classes.get(&class_name) else {
                    return Err(Problem::MissingClass { field: format!("{path}.deviceClassName"), class: class_name });
                };
                let (class, place) = (class.clone(), format!("DeviceClass {class_name}"));
                class_spreads |=
                    spreads(format!("{place} annotation {ANNOTATION_PLACEMENT}"), placement.as_deref())? == Some(true);
                let count = match entry.allocation_mode.as_deref() {
                    None | Some("ExactCount") => Some(entry.count.unwrap_or(1).max(1) as usize),
                    Some("All") => None,
                    Some(_) => return Err(Problem::Unjudged(format!("{path}.allocationMode is new to Tessera"))),
                };
                if entry.derived_attributes.is_some() && !text.approximate {
                    return Err(Problem::Unjudged(format!("{path} has derivedAttributes")));
                }
                let mut tests = Vec::new();
                for (owner, selectors) in [(format!("{place} spec"), &class.selectors), (path, &entry.selectors)] {
                    for (index, expression) in expressions(selectors).enumerate() {
                        match self.test(format!("{owner}.selectors[{index}]"), expression) {
                            Ok(test) => tests.push(test),
                            Err(problem) if !text.approximate => return Err(problem),
                            Err(_left_to_kube_scheduler) => {}
                        }
                    }
                }
                if let Some(models) = text.models {
                    tests.push(self.test(format!("the pod's annotation {ANNOTATION_MODEL},"), models)?);
                }
                let mut configs = Configs::default();
                for (index, it) in class.config.iter().flatten().enumerate() {
                    configs.add(format!("{place} spec.config[{index}]"), true, &[], it.opaque.as_ref())?;
                }
                for (index, it) in config.iter().enumerate() {
                    let requests = it.requests.as_deref().unwrap_or_default();
                    configs.add(format!("spec.devices.config[{index}]"), false, requests, it.opaque.as_ref())?;
                }
                let capacity = entry.capacity.and_then(|capacity| capacity.requests).unwrap_or_default();
                let tolerations = entry.tolerations;
                compiled.push(Alternative {
                    name,
                    class_name,
                    class,
                    tests,
                    count,
                    admin,
                    capacity,
                    tolerations,
                    configs,
                });
            }
            requests.push(compiled);
        }
        let constraints = claim.constraints.into_iter().flatten().map(|it| {
            let distinct = it.distinct_attribute.is_some();
            let attribute = it.match_attribute.or(it.distinct_attribute);
            let attribute =
                attribute.ok_or_else(|| Problem::Unjudged("it has a constraint that is new to Tessera".into()))?;
            Ok(Constraint { attribute, distinct, requests: it.requests.unwrap_or_default() })
        });
        self.made += 1;
        Ok(CompiledClaim {
            id: self.made,
            reads_identity: requests.iter().flatten().flat_map(|it| &it.tests).any(|test| test.reads_identity),
            constraints: constraints.collect::<Result<_, Problem>>()?,
            spread: spreads(format!("metadata.annotations[{ANNOTATION_PLACEMENT}]"), text.placement)?
                .unwrap_or(class_spreads),
            requests,
            config,
        })
    }
}
