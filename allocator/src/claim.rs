//! Compiles claims and their DeviceClasses. Equal claims share one [`CompiledClaim`], so work on it is done once.

use std::collections::{BTreeMap, HashMap};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use k8s_openapi::api::resource::v1::{
    DeviceClaim, DeviceClaimConfiguration, DeviceClass, DeviceClassSpec, DeviceConstraint, DeviceRequest,
    DeviceSelector, DeviceSubRequest, DeviceToleration,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use tessera_api::config::{ConfigError, Configs, ShareRequest};
use tessera_api::device_id::{Part, Strategy};
use tessera_api::devices::IDENTITY_ATTRIBUTES;
use tessera_api::names::{ANNOTATION_MODEL, ANNOTATION_PLACEMENT, CLASS_MIG, CLASS_VFIO, CLASS_VGPU, CLASSES, DRIVER};
use tessera_api::placement::Placement;

use crate::budget::{Budget, Unfinished, unlimited};
use crate::selector::{Selector, SelectorError};

/// Past this many claims or selectors the caches start afresh.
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

impl Constraint {
    fn of(constraint: DeviceConstraint) -> Result<Constraint, Problem> {
        let distinct = constraint.distinct_attribute.is_some();
        let Some(attribute) = constraint.match_attribute.or(constraint.distinct_attribute) else {
            return Err(Problem::Unjudged("it has a constraint that is new to Tessera".into()));
        };
        Ok(Constraint { attribute, distinct, requests: constraint.requests.unwrap_or_default() })
    }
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

/// Whether a placement annotation, if there is one, says `spread`. An error names `field`.
pub(crate) fn spreads(field: String, placement: Option<&str>) -> Result<Option<bool>, ConfigError> {
    let placement = placement.map(Placement::parse).transpose().map_err(|problem| ConfigError { field, problem })?;
    Ok(placement.map(|placement| placement == Placement::Spread))
}

/// An exact request or one entry of `firstAvailable`, as it is written.
pub(crate) struct RequestEntry {
    /// The field in which it stands.
    pub path: String,
    /// `request` or `request/alternative`.
    pub name: String,
    pub admin: bool,
    pub spec: DeviceSubRequest,
}

/// The entries of the request at `index` of its claim.
fn request_entries(index: usize, request: &DeviceRequest) -> Vec<RequestEntry> {
    let path = format!("spec.devices.requests[{index}]");
    let mut entries = Vec::new();
    if let Some(exact) = request.exactly.clone() {
        let spec = DeviceSubRequest {
            allocation_mode: exact.allocation_mode,
            capacity: exact.capacity,
            count: exact.count,
            derived_attributes: exact.derived_attributes,
            device_class_name: exact.device_class_name,
            name: String::new(),
            selectors: exact.selectors,
            tolerations: exact.tolerations,
        };
        let admin = exact.admin_access == Some(true);
        entries.push(RequestEntry { path: format!("{path}.exactly"), name: request.name.clone(), admin, spec });
    }
    for (index, spec) in request.first_available.iter().flatten().enumerate() {
        entries.push(RequestEntry {
            path: format!("{path}.firstAvailable[{index}]"),
            name: format!("{}/{}", request.name, spec.name),
            admin: false,
            spec: spec.clone(),
        });
    }
    entries
}

/// The entries of all of a claim's requests.
pub(crate) fn claim_entries(claim: &DeviceClaim) -> impl Iterator<Item = RequestEntry> {
    claim.requests.iter().flatten().enumerate().flat_map(|(index, request)| request_entries(index, request))
}

/// The entries of a request in one form, each with its full name and whether it has admin access.
pub fn entries_of(request: &DeviceRequest) -> Vec<(String, bool, DeviceSubRequest)> {
    request_entries(0, request).into_iter().map(|entry| (entry.name, entry.admin, entry.spec)).collect()
}

#[derive(Clone, PartialEq)]
struct Class {
    spec: Arc<DeviceClassSpec>,
    placement: Option<String>,
}

/// The cluster's DeviceClasses, and the claims compiled against them.
#[derive(Default)]
pub struct Catalog {
    classes: HashMap<String, Class>,
    selectors: HashMap<String, Result<Arc<Selector>, SelectorError>>,
    claims: HashMap<String, Result<Arc<CompiledClaim>, Problem>>,
    /// The ID of the claim that was compiled last.
    last_id: u64,
}

impl Catalog {
    pub fn set_class(&mut self, class: &DeviceClass) {
        let placement =
            class.metadata.annotations.as_ref().and_then(|annotations| annotations.get(ANNOTATION_PLACEMENT).cloned());
        let entry = Class { spec: Arc::new(class.spec.clone().unwrap_or_default()), placement };
        self.classes.insert(class.metadata.name.clone().unwrap_or_default(), entry);
        self.claims.clear();
    }

    /// A catalog with the same classes, for work that must not hold this one up.
    pub fn with_same_classes(&self) -> Catalog {
        Catalog { classes: self.classes.clone(), ..Default::default() }
    }

    /// Forgets the classes whose names `keep` rejects.
    pub fn retain_classes(&mut self, keep: impl Fn(&str) -> bool) {
        self.classes.retain(|name, _| keep(name));
        self.claims.clear();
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
        claim_entries(claim).map(|entry| entry.spec.device_class_name).collect()
    }

    /// Compiles a claim, given as its `spec.devices` in JSON, with its placement annotation.
    pub fn need(&mut self, devices: &str, placement: Option<&str>) -> Result<Arc<CompiledClaim>, Problem> {
        unlimited(|budget| self.need_within(ClaimText::new(devices, placement), budget))
    }

    /// Compiles a claim. The budget can end between two of its selectors.
    pub fn need_within(
        &mut self,
        text: ClaimText,
        budget: &mut Budget,
    ) -> Result<Result<Arc<CompiledClaim>, Problem>, Unfinished> {
        let key = format!("{:?}{}", (text.placement, text.models, text.approximate), text.devices);
        if let Some(known) = self.claims.get(&key) {
            return Ok(known.clone());
        }
        if self.claims.len().max(self.selectors.len()) >= MAX_CACHED {
            self.claims.clear();
            self.selectors.clear();
        }
        let compiled = match serde_json::from_str::<DeviceClaim>(text.devices) {
            Ok(claim) => {
                self.compile_selectors(&claim, budget)?;
                self.compile(claim, text).map(Arc::new)
            }
            Err(error) => Err(Problem::Unjudged(error.to_string())),
        };
        self.claims.insert(key, compiled.clone());
        Ok(compiled)
    }

    fn compile_selectors(&mut self, claim: &DeviceClaim, budget: &mut Budget) -> Result<(), Unfinished> {
        for entry in claim_entries(claim) {
            for expression in expressions(&entry.spec.selectors) {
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
            let entries = request_entries(index, request);
            if entries.iter().any(|entry| self.is_foreign(&entry.spec.device_class_name)) {
                continue;
            }
            let mut alternatives = Vec::new();
            for entry in entries {
                let class = self.class_of(&entry)?;
                let field = format!("DeviceClass {} annotation {ANNOTATION_PLACEMENT}", entry.spec.device_class_name);
                class_spreads |= spreads(field, class.placement.as_deref())? == Some(true);
                let class = class.spec.clone();
                alternatives.push(self.compile_entry(entry, class, &config, text)?);
            }
            requests.push(alternatives);
        }
        self.last_id += 1;
        let mut tests = requests.iter().flatten().flat_map(|alternative| &alternative.tests);
        let reads_identity = tests.any(|test| test.reads_identity);
        let constraints = claim.constraints.into_iter().flatten().map(Constraint::of).collect::<Result<_, _>>()?;
        let spread = spreads(format!("metadata.annotations[{ANNOTATION_PLACEMENT}]"), text.placement)?;
        let spread = spread.unwrap_or(class_spreads);
        Ok(CompiledClaim { id: self.last_id, requests, constraints, config, spread, reads_identity })
    }

    fn class_of(&self, entry: &RequestEntry) -> Result<&Class, Problem> {
        let name = &entry.spec.device_class_name;
        let missing =
            || Problem::MissingClass { field: format!("{}.deviceClassName", entry.path), class: name.clone() };
        self.classes.get(name).ok_or_else(missing)
    }

    /// `claim_config` is the `spec.devices.config` of the entry's claim.
    fn compile_entry(
        &mut self,
        entry: RequestEntry,
        class: Arc<DeviceClassSpec>,
        claim_config: &[DeviceClaimConfiguration],
        text: ClaimText,
    ) -> Result<Alternative, Problem> {
        let RequestEntry { path, name, admin, spec } = entry;
        let class_path = format!("DeviceClass {} spec", spec.device_class_name);
        let count = match spec.allocation_mode.as_deref() {
            None | Some("ExactCount") => Some(spec.count.unwrap_or(1).max(1) as usize),
            Some("All") => None,
            Some(_) => return Err(Problem::Unjudged(format!("{path}.allocationMode is new to Tessera"))),
        };
        if spec.derived_attributes.is_some() && !text.approximate {
            return Err(Problem::Unjudged(format!("{path} has derivedAttributes")));
        }
        let mut tests = Vec::new();
        for (owner, selectors) in [(&class_path, &class.selectors), (&path, &spec.selectors)] {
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
        for (index, config) in class.config.iter().flatten().enumerate() {
            configs.add(format!("{class_path}.config[{index}]"), true, &[], config.opaque.as_ref())?;
        }
        for (index, config) in claim_config.iter().enumerate() {
            let requests = config.requests.as_deref().unwrap_or_default();
            configs.add(format!("spec.devices.config[{index}]"), false, requests, config.opaque.as_ref())?;
        }
        Ok(Alternative {
            name,
            class_name: spec.device_class_name,
            class,
            tests,
            count,
            admin,
            capacity: spec.capacity.and_then(|capacity| capacity.requests).unwrap_or_default(),
            tolerations: spec.tolerations,
            configs,
        })
    }
}
