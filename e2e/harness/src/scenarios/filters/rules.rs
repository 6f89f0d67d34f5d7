//! Generated rules about where a pod may go: tolerations, affinity and topology spread.

use serde_json::{Value, json};

use super::dice::Dice;
use super::names::NAMESPACES;
use super::nodes::{self, CORDON, HOST, Node, RACK, RACKS, TAINT_EFFECTS, TAINT_KEYS, TAINT_VALUES, ZONE, ZONES};

pub const APPS: [&str; 3] = ["chat", "embed", "train"];
pub const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
pub const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub fn toleration(dice: &mut Dice) -> Value {
    let key = dice.one(&TAINT_KEYS);
    match dice.between(0..=6) {
        0 | 1 => json!({"operator": "Exists"}),
        2 => json!({"operator": "Exists", "effect": dice.one(&TAINT_EFFECTS)}),
        3 => json!({"key": key, "operator": "Exists"}),
        4 => json!({"key": key, "value": dice.one(&TAINT_VALUES)}),
        5 => json!({"key": key, "value": dice.one(&TAINT_VALUES), "effect": dice.one(&TAINT_EFFECTS)}),
        _ => json!({"key": CORDON, "operator": "Exists", "effect": "NoSchedule"}),
    }
}

fn node_expression(dice: &mut Dice) -> Value {
    match dice.between(0..=3) {
        0 => json!({"key": ZONE, "operator": "In", "values": [dice.one(&ZONES), dice.one(&ZONES)]}),
        1 => json!({"key": ZONE, "operator": "NotIn", "values": [dice.one(&ZONES)]}),
        2 => json!({"key": RACK, "operator": dice.one(&["Gt", "Lt"]), "values": [dice.one(&RACKS)]}),
        _ => json!({"key": dice.one(&[ZONE, RACK]), "operator": dice.one(&["Exists", "DoesNotExist"])}),
    }
}

/// A node selector term about labels.
pub fn node_term(dice: &mut Dice) -> Value {
    json!({"matchExpressions": dice.several(1..=2, node_expression)})
}

/// A node selector term that one node meets.
pub fn one_node_term(dice: &mut Dice, nodes: &[Node]) -> Value {
    let values = [nodes::any(dice, nodes)];
    if dice.chance(30) {
        json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": values}]})
    } else {
        json!({"matchExpressions": [{"key": HOST, "operator": "In", "values": values}]})
    }
}

/// A selector of pods, often of those that have the pod's own `app`.
fn pod_selector(dice: &mut Dice, app: &str) -> Value {
    let expression = |operator, values: &[&str]| json!({"matchExpressions": [{"key": "app", "operator": operator, "values": values}]});
    match dice.between(0..=11) {
        0 => json!({}),
        1 => expression("Exists", &[]),
        2 => expression("NotIn", &[dice.one(&APPS)]),
        3 => expression("In", &[app, dice.one(&APPS)]),
        4..=6 => json!({"matchLabels": {"app": dice.one(&APPS)}}),
        _ => json!({"matchLabels": {"app": app}}),
    }
}

/// A term of pod affinity or anti-affinity.
pub fn pod_term(dice: &mut Dice, app: &str) -> Value {
    let mut term = json!({"topologyKey": dice.one(&[HOST, HOST, ZONE, RACK])});
    if dice.chance(95) {
        term["labelSelector"] = pod_selector(dice, app);
        if dice.chance(25) {
            term[dice.one(&["matchLabelKeys", "mismatchLabelKeys"])] = json!(["version"]);
        }
    }
    if dice.chance(25) {
        term["namespaces"] = dice.several(1..=2, |dice| dice.one(&NAMESPACES).0).into();
    }
    if dice.chance(30) {
        term["namespaceSelector"] = dice.one(&[
            json!({}),
            json!({"matchLabels": {"tier": "batch"}}),
            json!({"matchExpressions": [{"key": "tier", "operator": "Exists"}]}),
            // With `NotIn` alone, kube-scheduler 1.34 wrongly matches every namespace (kubernetes/kubernetes#141526).
            json!({"matchExpressions": [
                {"key": "tier", "operator": "Exists"},
                {"key": "tier", "operator": "NotIn", "values": ["batch"]},
            ]}),
        ]);
    }
    term
}

fn spread_constraint(dice: &mut Dice, app: &str, key: &str) -> Value {
    let hard = dice.chance(80);
    let mut constraint = json!({
        "topologyKey": key,
        "maxSkew": dice.one(&[1, 1, 1, 2]),
        "whenUnsatisfiable": if hard { "DoNotSchedule" } else { "ScheduleAnyway" },
        "labelSelector": pod_selector(dice, app),
        // With `Honor`, which is the default, a pod that is narrowed to one node has one domain and is never skewed.
        "nodeAffinityPolicy": dice.one(&[None, Some("Honor"), Some("Ignore"), Some("Ignore")]),
        "nodeTaintsPolicy": dice.one(&[None, Some("Honor"), Some("Ignore")]),
    });
    if hard && dice.chance(35) {
        constraint["minDomains"] = dice.between(2..=5).into();
    }
    if dice.chance(25) {
        constraint["matchLabelKeys"] = json!(["version"]);
    }
    constraint
}

/// A pod's `topologySpreadConstraints`.
pub fn spread(dice: &mut Dice, app: &str) -> Value {
    let keys = dice.one(&[&[HOST][..], &[ZONE], &[ZONE], &[RACK], &[ZONE, HOST]]);
    keys.iter().map(|key| spread_constraint(dice, app, key)).collect()
}
