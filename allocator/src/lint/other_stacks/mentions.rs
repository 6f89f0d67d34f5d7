//! Finds the table's names in a pod.

use serde_json::Value;
use tessera_api::pods::{self, CONTAINER_LISTS, items};

use super::table::{Entry, Place, look_up};
use crate::lint::keys::shown;

/// One of the table's names in a pod.
pub struct Mention<'a> {
    pub field: String,
    pub entry: &'static Entry,
    pub pattern: &'static str,
    pub value: &'a Value,
    /// The container that it stands in, or null.
    pub container: &'a Value,
}

/// The labels that a pod asks of its node, each as its field and `key=value`.
fn node_labels(spec: &Value) -> Vec<(String, String)> {
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    let mut labels = Vec::new();
    for (key, value) in spec["nodeSelector"].as_object().into_iter().flatten() {
        labels.push((
            format!("spec.nodeSelector[{}]", shown(key)),
            format!("{key}={}", value.as_str().unwrap_or_default()),
        ));
    }
    let terms = items(&spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]);
    for requirement in terms.iter().flat_map(|term| items(&term["matchExpressions"])) {
        let key = requirement["key"].as_str().unwrap_or_default();
        let values = match requirement["operator"].as_str() {
            Some("NotIn" | "DoesNotExist") => Vec::new(),
            Some("In") => items(&requirement["values"]).iter().filter_map(Value::as_str).collect(),
            _ => vec![""],
        };
        let field = format!("spec.affinity.nodeAffinity[{}]", shown(key));
        labels.extend(values.into_iter().map(|value| (field.clone(), format!("{key}={value}"))));
    }
    labels
}

pub fn mentions(pod: &Value) -> Vec<Mention<'_>> {
    let mut found = Vec::new();
    let mut note = |place, name: &str, value, container, field: &dyn Fn() -> String| {
        let mention = |(entry, pattern)| Mention { field: field(), entry, pattern, value, container };
        found.extend(look_up(place, name).map(mention));
    };
    for (place, map) in [(Place::Annotation, "annotations"), (Place::Label, "labels")] {
        for (name, value) in pod["metadata"][map].as_object().into_iter().flatten() {
            note(place, name, value, &Value::Null, &|| format!("metadata.{map}[{}]", shown(name)));
        }
    }
    let spec = &pod["spec"];
    for (place, member) in [(Place::Scheduler, "schedulerName"), (Place::RuntimeClass, "runtimeClassName")] {
        note(place, spec[member].as_str().unwrap_or_default(), &spec[member], &Value::Null, &|| {
            format!("spec.{member}")
        });
    }
    for (field, label) in node_labels(spec) {
        note(Place::NodeLabel, &label, &Value::Null, &Value::Null, &|| field.clone());
    }
    for list in CONTAINER_LISTS {
        for (index, container) in items(&spec[list]).iter().enumerate() {
            for name in std::collections::BTreeSet::from_iter(pods::resource_names(container)) {
                note(Place::Resource, name, &Value::Null, container, &|| {
                    format!("spec.{list}[{index}].resources.limits[{}]", shown(name))
                });
            }
            for variable in items(&container["env"]) {
                let name = variable["name"].as_str().unwrap_or_default();
                note(Place::Variable, name, &variable["value"], container, &|| {
                    format!("spec.{list}[{index}].env[{}]", shown(name))
                });
            }
        }
    }
    found
}
