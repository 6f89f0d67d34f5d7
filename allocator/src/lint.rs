//! Checks claims, DeviceClasses and pods with no cluster, for `kubectl gpu lint` and for admission.
//!
//! An error is something that can work on no node. Whatever depends on the fleet, or on objects that may be created
//! later, is at most a warning.

mod admit;
mod capacity;
mod keys;
mod old_names;
pub mod other_stacks;
mod tiny;

use std::sync::LazyLock;

use k8s_openapi::api::resource::v1::{Device, DeviceClaim, DeviceClass, OpaqueDeviceConfiguration};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tessera_api::config::{self, Config, ConfigError};
use tessera_api::device_id::Part;
use tessera_api::devices::samples;
use tessera_api::gpunode::Level;
use tessera_api::names::{ANNOTATION_PLACEMENT, CLASS_SHARED, DRIVER};

pub use self::admit::{Admission, MAX_JUDGED_TERMS, admit};
pub use self::keys::keys;
pub use self::old_names::{misspelt_names, old_names};
use crate::claim::{Alternative, RequestEntry, claim_entries, expressions, spreads};
use crate::selector::{DeviceView, Selector, SelectorError};
use crate::{Catalog, CompiledClaim, Problem, is_ours};

/// What NVIDIA's driver publishes on other nodes, and most of Tessera's devices lack. Some have a number at their end.
const NVIDIA_ONLY_KEYS: [&str; 5] = ["gpuModuleID", "partition", "memorySlice", "numa", "shares"];

static SAMPLES: LazyLock<Vec<(Part, Device)>> = LazyLock::new(samples);

/// Something wrong with one field.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub level: Level,
    pub field: String,
    /// What is wrong, and the fix.
    pub problem: String,
}

impl Finding {
    pub fn error(field: impl Into<String>, problem: impl Into<String>) -> Finding {
        Finding { level: Level::Error, field: field.into(), problem: problem.into() }
    }

    pub fn warning(field: impl Into<String>, problem: impl Into<String>) -> Finding {
        Finding { level: Level::Warning, ..Finding::error(field, problem) }
    }

    /// The finding for a claim's field, when the claim is `spec` of a template.
    fn in_template(self) -> Finding {
        let of_claim = self.field.starts_with("spec.") || self.field.starts_with("metadata.");
        Finding { field: if of_claim { format!("spec.{}", self.field) } else { self.field }, ..self }
    }
}

impl From<ConfigError> for Finding {
    fn from(error: ConfigError) -> Finding {
        Finding::error(error.field, error.problem)
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.field, self.problem)
    }
}

fn config(path: &str, opaque: Option<&OpaqueDeviceConfiguration>) -> Option<Finding> {
    let opaque = opaque?;
    let parsed = config::parse(&format!("{path}.opaque.parameters"), &opaque.parameters.0);
    if opaque.driver != DRIVER {
        // A config that does not parse is the other driver's own.
        parsed.ok()?;
        let problem = format!("this kind of config is ignored under another driver; use {DRIVER}");
        return Some(Finding::error(format!("{path}.opaque.driver"), problem));
    }
    match parsed {
        Err(error) => Some(error.into()),
        Ok(Config::Share(share)) => tiny::share(format!("{path}.opaque.parameters.memory"), share.memory?),
        Ok(_) => None,
    }
}

/// The kinds of device for which `selector` holds.
fn selected<'a>(selector: &Selector, among: &[&'a (Part, Device)]) -> Vec<&'a (Part, Device)> {
    among.iter().copied().filter(|(_, device)| selector.matches(&DeviceView::new(DRIVER, device)) == Ok(true)).collect()
}

/// What is wrong with a selector that will see devices like these.
fn selector(field: &str, expression: &str, among: &[&(Part, Device)]) -> Option<Finding> {
    let results: Vec<Result<bool, SelectorError>> = match Selector::compile(expression) {
        Ok(selector) => among.iter().map(|(_, device)| selector.matches(&DeviceView::new(DRIVER, device))).collect(),
        Err(error) => vec![Err(error)],
    };
    if results.iter().any(Result::is_ok) {
        return None;
    }
    let error = results.into_iter().next()?.err()?;
    Some(match &error {
        SelectorError::Unsupported(why) if why.starts_with("it does not parse") => {
            Finding::error(field, format!("{why}; correct the expression"))
        }
        SelectorError::Unsupported(_) => {
            Finding::warning(field, format!("{error}, so the claim can get only published devices"))
        }
        SelectorError::NoSuchKey { key, .. } if NVIDIA_ONLY_KEYS.contains(&key.trim_end_matches(char::is_numeric)) => {
            Finding::warning(field, format!("{error} on most of Tessera's devices; test for it with has()"))
        }
        SelectorError::NoSuchKey { closest: None, .. } => Finding::error(
            field,
            format!("{error}; use an attribute that the class's devices have, or test for it with has()"),
        ),
        _ => Finding::error(field, error.to_string()),
    })
}

/// The kinds of device that a class's selectors allow. One that also tests for a model narrows nothing.
fn kinds_of<'a>(selectors: impl Iterator<Item = &'a Selector>) -> Vec<&'static (Part, Device)> {
    let mut kinds = Vec::from_iter(SAMPLES.iter());
    for selector in selectors {
        let narrowed = selected(selector, &kinds);
        if !narrowed.is_empty() {
            kinds = narrowed;
        }
    }
    kinds
}

/// The findings for a DeviceClass.
fn class(class: &DeviceClass) -> Vec<Finding> {
    let Some(spec) = class.spec.as_ref().filter(|spec| is_ours(spec)) else { return Vec::new() };
    let mut findings = Vec::new();
    for (index, entry) in spec.config.iter().flatten().enumerate() {
        findings.extend(config(&format!("spec.config[{index}]"), entry.opaque.as_ref()));
    }
    let placement = class.metadata.annotations.as_ref().and_then(|annotations| annotations.get(ANNOTATION_PLACEMENT));
    if let Err(error) = spreads(format!("metadata.annotations[{ANNOTATION_PLACEMENT}]"), placement.map(String::as_str))
    {
        findings.push(error.into());
    }
    let mut earlier = Vec::new();
    for (index, expression) in expressions(&spec.selectors).enumerate() {
        findings.extend(selector(&format!("spec.selectors[{index}]"), expression, &kinds_of(earlier.iter())));
        earlier.extend(Selector::compile(expression).ok());
    }
    findings
}

fn missing_class(field: String, name: &str, catalog: &Catalog) -> Option<Finding> {
    let closest = catalog.class_names().map(|known| (strsim::levenshtein(name, known), known)).min();
    match closest {
        Some((0, _)) => None,
        Some((1..=3, known)) => {
            Some(Finding::warning(field, format!("no DeviceClass {name} is known; did you mean {known}?")))
        }
        _ => Some(Finding::warning(
            field,
            format!("no DeviceClass {name} is known, so the request was not checked; create it"),
        )),
    }
}

/// The findings for one request or alternative, and the kinds of device that it can get.
fn alternative(alternative: &Alternative) -> (Vec<Finding>, Vec<Part>) {
    let (of_class, own) = alternative.tests.split_at(expressions(&alternative.class.selectors).count());
    let kinds = kinds_of(of_class.iter().map(|test| &*test.selector));
    let mut findings =
        Vec::from_iter(own.iter().filter_map(|test| selector(&test.field, test.selector.expression(), &kinds)));
    let config_error = |part: Part| match part {
        Part::Share(_) => alternative.share().err(),
        _ => alternative.configs.sharing(&alternative.name, part).err(),
    };
    let errors: Vec<ConfigError> = kinds.iter().filter_map(|(part, _)| config_error(*part)).collect();
    if errors.len() == kinds.len() {
        findings.extend(errors.into_iter().next().map(Finding::from));
    }
    (findings, kinds.iter().map(|(part, _)| *part).collect())
}

/// Adds the findings for a claim that compiles to those that it has already.
fn check_compiled(claim: &CompiledClaim, findings: &mut Vec<Finding>) {
    let mut kinds = Vec::new();
    for (found, parts) in claim.requests.iter().flatten().map(alternative) {
        findings.extend(found);
        kinds.push(parts);
    }
    let asks_for_vm = kinds.iter().any(|parts| parts.iter().all(|part| part.is_for_vm()));
    let asks_for_container = kinds.iter().any(|parts| parts.iter().all(|part| !part.is_for_vm()));
    if asks_for_vm && asks_for_container {
        findings.push(Finding::error(
            "spec.devices.requests",
            "devices for a virtual machine and for containers are mixed; use a claim for each",
        ));
    }
    let can_get_share = kinds.iter().flatten().any(|part| matches!(part, Part::Share(_)));
    if claim.asks_for_share() && !can_get_share && findings.is_empty() {
        findings.push(Finding::warning(
            "spec.devices.config",
            "a GpuShare has no effect here; use deviceClassName shared.tessera.dev",
        ));
    }
}

/// The findings for a claim, given as its `spec.devices` and its placement annotation.
fn claim(devices: &DeviceClaim, placement: Option<&str>, catalog: &mut Catalog) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (index, entry) in devices.config.iter().flatten().enumerate() {
        findings.extend(config(&format!("spec.devices.config[{index}]"), entry.opaque.as_ref()));
    }
    // What is wrong with the selectors on any device. It is reported if the claim does not compile.
    let mut of_selectors = Vec::new();
    for RequestEntry { path, spec, .. } in claim_entries(devices) {
        findings.extend(missing_class(format!("{path}.deviceClassName"), &spec.device_class_name, catalog));
        if spec.device_class_name == CLASS_SHARED {
            findings.extend(tiny::capacity(&path, &spec));
        }
        findings.extend(capacity::of_unshared(&path, &spec));
        if !catalog.is_foreign(&spec.device_class_name) {
            for (index, expression) in expressions(&spec.selectors).enumerate() {
                of_selectors.extend(selector(&format!("{path}.selectors[{index}]"), expression, &[]));
            }
        }
    }
    match catalog.need(&serde_json::to_string(devices).unwrap_or_default(), placement) {
        Ok(compiled) => check_compiled(&compiled, &mut findings),
        Err(Problem::Config(error)) if findings.iter().all(|finding| finding.field != error.field) => {
            findings.push(error.into())
        }
        Err(_) => findings.extend(of_selectors),
    }
    findings.dedup();
    findings
}

/// The findings for a ResourceClaim, ResourceClaimTemplate or DeviceClass of `resource.k8s.io/v1`. Other objects have
/// none, and those that do not have the form of their kind have only the findings of [`keys`].
pub fn object(object: &Value, catalog: &mut Catalog) -> Vec<Finding> {
    let mut of_claim = |manifest: &Value| match DeviceClaim::deserialize(&manifest["spec"]["devices"]) {
        Ok(devices) => claim(&devices, manifest["metadata"]["annotations"][ANNOTATION_PLACEMENT].as_str(), catalog),
        Err(_) => Vec::new(),
    };
    let mut findings = match object["kind"].as_str() {
        Some("ResourceClaim") => of_claim(object),
        Some("ResourceClaimTemplate") => of_claim(&object["spec"]).into_iter().map(Finding::in_template).collect(),
        Some("DeviceClass") => DeviceClass::deserialize(object).map(|parsed| class(&parsed)).unwrap_or_default(),
        _ => return Vec::new(),
    };
    findings.extend(capacity::dropped(object));
    let mut of_keys = keys(object);
    of_keys.retain(|of_key| findings.iter().all(|finding| finding.field != of_key.field));
    findings.extend(of_keys);
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tessera_api::names::{CLASS_GPU, CLASS_MIG, CLASS_VFIO, CLASS_VGPU};

    use super::*;
    use crate::requests::{configured, one_of, request, share, slice, standard_catalog, standard_classes, whole};

    fn findings(devices: Value) -> Vec<String> {
        let found = claim(&serde_json::from_value(devices).unwrap(), None, &mut standard_catalog());
        found.iter().map(|finding| format!("{:?} {finding}", finding.level)).collect()
    }

    #[test]
    fn what_can_work_on_some_node_passes() {
        let uuid = one_of("uuid", &["MIG-a"]);
        for devices in [
            whole(8),
            slice("9g.999gb"),
            share(json!({"memory": "900Gi"}), &[&one_of("productName", &["other"])]),
            request(CLASS_MIG, 1, &[&uuid]),
            request(CLASS_VGPU, 1, &[&one_of("profile", &["A10-4Q"])]),
        ] {
            assert_eq!(findings(devices), [""; 0]);
        }
        assert!(standard_classes().iter().all(|standard| class(standard).is_empty()));
    }

    #[test]
    fn each_mistake_is_found_once_with_its_field() {
        let selected = |expression| request(CLASS_GPU, 1, &[expression]);
        let mut misplaced = share(json!({"memory": "1Gi"}), &[]);
        misplaced["config"][0]["opaque"]["driver"] = "tessera.dev".into();
        let mut mixed = request(CLASS_VFIO, 1, &[]);
        mixed["requests"] = json!([mixed["requests"][0], {"name": "other", "exactly": {"deviceClassName": CLASS_GPU}}]);
        let mut by_capacity = request(CLASS_SHARED, 1, &[]);
        by_capacity["requests"][0]["exactly"]["capacity"] = json!({"requests": {"memory": "10Mi"}});
        let mut unshared = by_capacity.clone();
        unshared["requests"][0]["exactly"]["deviceClassName"] = CLASS_GPU.into();
        let a_share = json!({"apiVersion": "tessera.dev/v1alpha1", "kind": "GpuShare", "memory": "1Gi"});
        for (devices, start, words) in [
            (
                selected("device.attributes['gpu.nvidia.com'].productname == ''"),
                "Error spec.devices.requests[0]",
                "productName",
            ),
            (selected("device.attributes['gpu.nvidia.com'].profile == ''"), "Error spec.devices.requests[0]", "has()"),
            (selected("device.capacity['gpu.nvidia.com'].memory > 5"), "Error spec.devices.requests[0]", "compareTo"),
            (selected("device.driver =="), "Error spec.devices.requests[0]", "does not parse"),
            (selected("isURL(device.driver)"), "Warning spec.devices.requests[0]", "only published"),
            (request("gpu.nvidia.con", 1, &[]), "Warning spec.devices.requests[0]", "did you mean gpu.nvidia.com"),
            (request(CLASS_SHARED, 1, &[]), "Error GpuShare.memory", "10Gi"),
            (share(json!({"memroy": "1Gi"}), &[]), "Error spec.devices.config[0].opaque.parameters.memroy", "memory"),
            (configured(whole(1), a_share), "Warning spec.devices.config", "no effect"),
            (share(json!({"memory": "1Mi"}), &[]), "Warning spec.devices.config[0].opaque", "CUDA context"),
            (share(json!({"memory": "0.01%"}), &[]), "Warning spec.devices.config[0].opaque", "CUDA context"),
            (by_capacity, "Warning spec.devices.requests[0].exactly.capacity.requests.memory", "CUDA context"),
            (unshared, "Warning spec.devices.requests[0].exactly.capacity", "shared.tessera.dev"),
            (mixed, "Error spec.devices.requests", "a claim for each"),
        ] {
            let found = findings(devices);
            assert!(matches!(&found[..], [one] if one.starts_with(start) && one.contains(words)), "{found:?}");
        }
        assert!(findings(misplaced)[0].contains("opaque.driver"));
    }

    #[test]
    fn a_capacity_that_the_api_server_dropped_is_named() {
        let stored = json!({"kind": "ResourceClaim", "spec": {"devices": whole(1)}});
        let mut applied = stored.clone();
        applied["spec"]["devices"]["requests"][0]["exactly"]["capacity"] = json!({"requests": {"shares": 1}});
        let found = |mut claim: Value, applied: &Value| {
            claim["metadata"]["annotations"][capacity::LAST_APPLIED] = applied.to_string().into();
            object(&claim, &mut standard_catalog())
        };
        assert_eq!(found(stored.clone(), &stored), []);
        assert!(matches!(&found(stored, &applied)[..], [one] if one.problem.contains("shared.tessera.dev")));
    }

    #[test]
    fn a_claims_keys_are_checked_once() {
        let annotations = json!({"tessera.dev/placement": "wide", "tessera.dev/gpu": "1"});
        let claim = json!({"metadata": {"annotations": annotations}, "spec": {"devices": whole(1)}});
        let found = object(&json!({"kind": "ResourceClaimTemplate", "spec": claim}), &mut standard_catalog());
        let found = Vec::from_iter(found.iter().map(|finding| (finding.level, finding.field.as_str())));
        let expected = [
            (Level::Error, "spec.metadata.annotations[tessera.dev/placement]"),
            (Level::Warning, "spec.metadata.annotations[tessera.dev/gpu]"),
        ];
        assert_eq!(found, expected);
    }
}
