//! The request in one line: a pod's annotation `tessera.dev/gpu`, which becomes a claim.
//!
//! The annotations are what counts. A pod that has been rewritten before, perhaps from other annotations, is brought
//! in line with those that it has now.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::config::{ConfigError, quoted};
use crate::legacy;
use crate::names::{ANNOTATION_CONTAINER, ANNOTATION_GPU};
use crate::narrowing::Narrowing;
use crate::pods::{self, CONTAINER_LISTS, items, items_mut, push};
use crate::size::Size;
use crate::template::Template;

/// The claim's name in its pod.
pub const CLAIM: &str = "tessera-gpu";

/// What a pod asks for in one line, and for which containers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OneLine {
    size: Size,
    containers: BTreeSet<String>,
}

/// The template that an entry of `spec.resourceClaims` names, if it is one that Tessera makes.
pub fn template_of(entry: &Value) -> Option<Template> {
    Template::of_name(entry["resourceClaimTemplateName"].as_str()?)
}

/// Keeps all of a pod's claims from Tessera's templates to these GPUs.
pub fn narrow(spec: &mut Value, narrowing: &Narrowing) {
    for entry in items_mut(spec, "resourceClaims") {
        if let Some(template) = template_of(entry) {
            entry["resourceClaimTemplateName"] = template.narrowed(narrowing.clone()).name().into();
        }
    }
}

fn name_of(container: &Value) -> &str {
    container["name"].as_str().unwrap_or_default()
}

/// The containers that `list` names, or else the first.
fn chosen(list: Option<&String>, spec: &Value) -> Result<BTreeSet<String>, ConfigError> {
    let Some(list) = list else { return Ok([name_of(&spec["containers"][0]).to_owned()].into()) };
    let known = Vec::from_iter(pods::containers(spec).map(name_of));
    let names = list.split(',').map(|name| name.trim().to_ascii_lowercase());
    let names = BTreeSet::from_iter(names.filter(|name| !name.is_empty()));
    let problem = match names.iter().find(|name| !known.contains(&name.as_str())) {
        Some(unknown) => format!("the pod has no container {}", quoted(unknown)),
        None if names.is_empty() => "no container is named".into(),
        None => return Ok(names),
    };
    Err(ConfigError::of_annotation(ANNOTATION_CONTAINER, format!("{problem}; use any of {:.500}", known.join(", "))))
}

/// Refuses a container that also asks by an old resource name, whether or not that has been translated.
fn check_asks_once(container: &Value, spec: &Value) -> Result<(), ConfigError> {
    let is_translated = |claim: &&Value| {
        let mut entries = items(&spec["resourceClaims"]).iter();
        claim["name"] != CLAIM && entries.any(|entry| entry["name"] == claim["name"] && template_of(entry).is_some())
    };
    let other = if let Some(name) = pods::resource_names(container).find(|name| legacy::asks_for_gpu(name)) {
        format!("{name:.80}")
    } else if let Some(claim) = items(&container["resources"]["claims"]).iter().find(is_translated) {
        format!("claim {:.63}, which stands for an old resource name", name_of(claim))
    } else {
        return Ok(());
    };
    let name = name_of(container);
    let problem = format!(
        "container {name:.63} also asks for {other}; remove that from its resources, or this annotation. If a LimitRange \
         adds it, set it to 0"
    );
    Err(ConfigError::of_annotation(ANNOTATION_GPU, problem))
}

/// Takes the claim away from a container that had it.
fn withdraw(container: &mut Value) {
    if let Some(Value::Object(resources)) = container.get_mut("resources")
        && let Some(Value::Array(claims)) = resources.get_mut("claims")
    {
        claims.retain(|claim| claim["name"] != CLAIM);
        if claims.is_empty() {
            resources.remove("claims");
        }
    }
}

impl OneLine {
    /// The request of a pod with these annotations and the JSON of this spec.
    pub fn of(annotations: &BTreeMap<String, String>, spec: &Value) -> Result<Option<OneLine>, ConfigError> {
        let Some(size) = annotations.get(ANNOTATION_GPU) else { return Ok(None) };
        let size = Size::parse(size).map_err(|problem| ConfigError::of_annotation(ANNOTATION_GPU, problem))?;
        let containers = chosen(annotations.get(ANNOTATION_CONTAINER), spec)?;
        for container in pods::containers(spec).filter(|container| containers.contains(name_of(container))) {
            check_asks_once(container, spec)?;
        }
        if items(&spec["resourceClaims"]).iter().any(|entry| entry["name"] == CLAIM && template_of(entry).is_none()) {
            let problem = format!("this needs the name {CLAIM} in spec.resourceClaims; rename the pod's own claim");
            return Err(ConfigError::of_annotation(ANNOTATION_GPU, problem));
        }
        Ok(Some(OneLine { size, containers }))
    }

    pub fn size(&self) -> &Size {
        &self.size
    }

    /// Gives the claim to the containers of `spec`, the valid pod spec that the request was read from. The claim is
    /// for any GPU until [`narrow`] is called.
    pub fn rewrite(&self, spec: &mut Value) {
        let template = self.size.template().name();
        match items(&spec["resourceClaims"]).iter().position(|entry| entry["name"] == CLAIM) {
            Some(index) => spec["resourceClaims"][index]["resourceClaimTemplateName"] = template.into(),
            None => push(&mut spec["resourceClaims"], json!({"name": CLAIM, "resourceClaimTemplateName": template})),
        }
        for list in CONTAINER_LISTS {
            for container in items_mut(spec, list) {
                if self.containers.contains(name_of(container)) {
                    push(&mut container["resources"]["claims"], json!({"name": CLAIM}));
                } else {
                    withdraw(container);
                }
            }
        }
        pods::tolerate(spec, legacy::GPU);
        pods::unbind(spec);
    }
}
