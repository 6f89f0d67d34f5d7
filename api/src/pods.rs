//! Small readings of a pod, and changes to its spec. Changes are made on JSON, which keeps fields that this version
//! does not know.

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Value, json};

use crate::names::GATE;

/// Whether the pod has Tessera's scheduling gate.
pub fn is_gated(spec: &PodSpec) -> bool {
    spec.scheduling_gates.iter().flatten().any(|gate| gate.name == GATE)
}

pub fn scheduler(spec: &PodSpec) -> &str {
    spec.scheduler_name.as_deref().unwrap_or("default-scheduler")
}

/// Evicts this pod, and no later one of its name.
pub fn eviction(name: &str, uid: &str) -> Value {
    let options = json!({"preconditions": {"uid": uid}});
    json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}, "deleteOptions": options})
}

/// Adds `item` to a list that may be absent, unless it is there.
pub fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) if items.contains(&item) => {}
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

/// Makes `requirement` hold on the pod's node. `list` is `matchExpressions` or `matchFields`.
pub fn require(spec: &mut Value, list: &str, requirement: Value) {
    let terms =
        &mut spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
    if terms.as_array().is_none_or(Vec::is_empty) {
        *terms = json!([{}]);
    }
    terms.as_array_mut().into_iter().flatten().for_each(|term| push(&mut term[list], requirement.clone()));
}

/// The requirement, for `matchFields`, that selects one node.
pub fn only_node(name: &str) -> Value {
    json!({"key": "metadata.name", "operator": "In", "values": [name]})
}
