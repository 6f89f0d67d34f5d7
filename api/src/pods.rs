//! Small readings of a pod, and changes to its spec. Changes are made on JSON, which keeps fields that this version
//! does not know.

use k8s_openapi::api::core::v1::{Container, PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::params::{DeleteParams, Preconditions};
use serde_json::{Value, json};

use crate::names::{ANNOTATION_MOVABLE, GATE};
use crate::quantity::Quantity;

/// Whether the pod has Tessera's scheduling gate.
pub fn is_gated(spec: &PodSpec) -> bool {
    spec.scheduling_gates.iter().flatten().any(|gate| gate.name == GATE)
}

pub fn scheduler(spec: &PodSpec) -> &str {
    spec.scheduler_name.as_deref().unwrap_or("default-scheduler")
}

/// Whether a controller owns the pod, and so would make it again. A Node only stands for the kubelet's static pod.
pub fn has_controller(pod: &ObjectMeta) -> bool {
    pod.owner_references.iter().flatten().any(|owner| owner.controller == Some(true) && owner.kind != "Node")
}

/// Whether the pod agrees to be evicted to make room, if it fits elsewhere.
pub fn is_movable(pod: &ObjectMeta) -> bool {
    let value = pod.annotations.as_ref().and_then(|annotations| annotations.get(ANNOTATION_MOVABLE));
    value.is_some_and(|text| text.trim().eq_ignore_ascii_case("true"))
}

/// Limits an eviction or a deletion to this pod, so that it spares a later one of its name.
pub fn only_this_pod(uid: &str) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid: Some(uid.into()), resource_version: None })
}

/// Evicts this pod, and no later one of its name.
#[deprecated(note = "use `kube::Api::evict` with `only_this_pod`")]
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
    for term in terms.as_array_mut().into_iter().flatten() {
        push(&mut term[list], requirement.clone());
    }
}

/// Lets the pod onto nodes that have a `NoSchedule` taint with this key.
pub fn tolerate(spec: &mut Value, key: &str) {
    push(&mut spec["tolerations"], json!({"key": key, "operator": "Exists", "effect": "NoSchedule"}));
}

/// Turns `nodeName` into an affinity for that node, since nothing allocates the claims of a pod that has one.
pub fn unbind(spec: &mut Value) {
    let node = spec.as_object_mut().and_then(|spec| spec.remove("nodeName"));
    if let Some(Value::String(node)) = node
        && !node.is_empty()
    {
        require(spec, "matchFields", only_node(&node));
        // `NoSchedule` taints do not apply to a pod that is created with a `nodeName`.
        push(&mut spec["tolerations"], json!({"operator": "Exists", "effect": "NoSchedule"}));
    }
}

/// The members of a spec that list containers, in the order in which those start.
pub const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];

/// The items of a list that may be absent.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The items of the list that `object` has as its `member`. An absent list stays absent.
pub(crate) fn items_mut<'a>(object: &'a mut Value, member: &str) -> &'a mut [Value] {
    match object.get_mut(member) {
        Some(Value::Array(items)) => items,
        _ => &mut [],
    }
}

/// The init containers and then the app containers.
pub fn containers(spec: &Value) -> impl Iterator<Item = &Value> {
    CONTAINER_LISTS.into_iter().flat_map(|list| items(&spec[list]))
}

/// The names of the resources of which a container asks for more than nothing.
pub fn resource_names(container: &Value) -> impl Iterator<Item = &str> {
    let is_zero = |amount: &Value| match amount {
        Value::String(text) => text.parse() == Ok(Quantity::default()),
        other => other.is_null() || other.as_f64() == Some(0.0),
    };
    let lists = ["limits", "requests"].into_iter().filter_map(|list| container["resources"][list].as_object());
    lists.flatten().filter(move |(_, amount)| !is_zero(amount)).map(|(name, _)| name.as_str())
}

/// The requirement, for `matchFields`, that selects one node.
pub fn only_node(name: &str) -> Value {
    json!({"key": "metadata.name", "operator": "In", "values": [name]})
}

/// The containers of the pod whose spec is at `path`, in the order in which they start, each with its own path.
pub fn containers_at<'a>(path: &str, spec: &'a PodSpec) -> impl Iterator<Item = (String, &'a Container)> {
    let lists =
        [("initContainers", spec.init_containers.as_deref().unwrap_or_default()), ("containers", &spec.containers)];
    lists.into_iter().flat_map(move |(list, containers)| {
        containers.iter().enumerate().map(move |(index, container)| (format!("{path}.{list}[{index}]"), container))
    })
}

pub fn is_ready(status: &PodStatus) -> bool {
    status.conditions.iter().flatten().any(|condition| condition.type_ == "Ready" && condition.status == "True")
}
