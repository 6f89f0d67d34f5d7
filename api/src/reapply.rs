//! Lets the manifest of a pod that admission has rewritten be applied again.
//!
//! The second `kubectl apply` would put back what the first was given, and a pod's spec cannot change. So wherever the new
//! spec only undoes what admission did, it gets the old one's value. A real change stays, for the API server to judge.

use k8s_openapi::api::core::v1::PodSpec;
use serde::Deserialize;
use serde_json::Value;

use crate::legacy::{self, Amounts, Ask, Plan};
use crate::names::LABEL_CUDA;
use crate::one_line::{self, template_of};
use crate::pods::{self, CONTAINER_LISTS, items, items_mut, only_node, push};

/// Whether `new` is `old` without some of the list items that `is_added` accepts, at any depth.
fn only_lacks(old: &Value, new: &Value, is_added: &impl Fn(&Value) -> bool) -> bool {
    match old {
        Value::Object(members) if new.is_object() || new.is_null() => {
            new.as_object().into_iter().flatten().all(|(name, _)| members.contains_key(name))
                && members.iter().all(|(name, member)| only_lacks(member, &new[name], is_added))
        }
        Value::Array(all) if new.is_null() => all.iter().all(|item| is_added(item) || only_lacks(item, new, is_added)),
        Value::Array(all) => {
            let kept = Vec::from_iter(all.iter().filter(|item| !is_added(item) || items(new).contains(item)));
            kept.len() == items(new).len()
                && kept.iter().zip(items(new)).all(|(old, new)| only_lacks(old, new, is_added))
        }
        _ => old == new,
    }
}

/// Gives `new` the `member` of `old`, if it lacks only what admission has added to that.
fn restore(member: &str, old: &Value, new: &mut Value, is_added: impl Fn(&Value) -> bool) {
    if old[member] != new[member] && only_lacks(&old[member], &new[member], &is_added) {
        new[member] = old[member].clone();
    }
}

fn plan_of(spec: &Value, replicas: u32) -> Option<Plan> {
    legacy::plan("spec", &PodSpec::deserialize(spec).ok()?, replicas).ok()
}

/// The plan that was carried out on a spec.
fn plan_behind(spec: &Value) -> Plan {
    let entries = items(&spec["resourceClaims"]).iter().filter(|entry| entry["name"] != one_line::CLAIM);
    let (names, claims): (Vec<&Value>, _) =
        entries.filter_map(|entry| Some((&entry["name"], template_of(entry)?.ask()?.clone()))).unzip();
    let positions = |container: &Value| {
        let claims = items(&container["resources"]["claims"]).iter();
        claims.filter_map(|claim| names.iter().position(|name| **name == claim["name"])).collect()
    };
    Plan { claims, users: pods::containers(spec).map(positions).collect() }
}

/// `new`, with what a LimitRange once gave its containers in place of the zeros that translation left of that.
fn with_defaults(new: &Value, behind: &Plan) -> Value {
    let mut spec = new.clone();
    let mut users = behind.users.iter();
    for list in CONTAINER_LISTS {
        for (container, claims) in items_mut(&mut spec, list).iter_mut().zip(&mut users) {
            let mut in_all = Amounts::new();
            let mut of_one_gpu = Amounts::new();
            for ask in claims.iter().map(|&claim| &behind.claims[claim]) {
                ask.charge(&mut in_all);
                Ask { count: 1, ..ask.clone() }.charge(&mut of_one_gpu);
            }
            let limits = container.pointer_mut("/resources/limits").and_then(Value::as_object_mut);
            for (name, amount) in limits.into_iter().flatten().filter(|(_, amount)| *amount == "0") {
                let amounts = if legacy::is_device(name) { &in_all } else { &of_one_gpu };
                *amount = amounts.get(name).unwrap_or(&0).to_string().into();
            }
        }
    }
    spec
}

/// Gives the resources `new` the old resource names of `old`, and no others.
fn restore_old_names(old: &Value, new: &mut Value) {
    for list in ["limits", "requests"] {
        if let Some(Value::Object(amounts)) = new.get_mut(list) {
            amounts.retain(|name, _| !legacy::is_translated(name));
        }
        for (name, amount) in old[list].as_object().into_iter().flatten() {
            if legacy::is_translated(name) {
                new[list][name] = amount.clone();
            }
        }
    }
}

fn is_added_toleration(toleration: &Value) -> bool {
    toleration["operator"] == "Exists"
        && toleration["effect"] == "NoSchedule"
        && toleration["key"].as_str().is_none_or(legacy::is_device)
}

/// A requirement of a CUDA version or of one node, or a preference for one node.
fn is_added_to_affinity(item: &Value) -> bool {
    item["key"] == LABEL_CUDA
        || item["key"] == "metadata.name"
        || item["preference"]["matchFields"][0]["key"] == "metadata.name"
}

/// Brings `new` in line with `old`. Both are the JSON of valid pod specs.
pub fn reapply(old: &Value, new: &mut Value, replicas: u32) {
    let is_translated = plan_of(old, replicas).is_some_and(|plan| plan.claims.is_empty());
    let behind = plan_behind(old);
    let asks_as_before = is_translated && plan_of(&with_defaults(new, &behind), replicas) == Some(behind);
    let is_added_claim = |claim: &Value| {
        items(&old["resourceClaims"]).iter().any(|entry| entry["name"] == claim["name"] && template_of(entry).is_some())
    };
    for list in CONTAINER_LISTS {
        for (before, container) in items(&old[list]).iter().zip(items_mut(new, list)) {
            let Some(resources) = container.get_mut("resources") else { continue };
            restore("claims", &before["resources"], resources, is_added_claim);
            if asks_as_before {
                restore_old_names(&before["resources"], resources);
            }
        }
    }
    restore("resourceClaims", old, new, is_added_claim);
    restore("affinity", old, new, is_added_to_affinity);
    for toleration in items(&old["tolerations"]).iter().filter(|toleration| is_added_toleration(toleration)) {
        push(&mut new["tolerations"], toleration.clone());
    }
    let required = &old["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    if old["nodeName"].is_null()
        && let Some(node) = new["nodeName"].as_str()
        && items(&required["nodeSelectorTerms"][0]["matchFields"]).contains(&only_node(node))
        && let Some(members) = new.as_object_mut()
    {
        members.remove("nodeName");
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn manifest(gpus: &str, zone: &str) -> Value {
        let resources = json!({"limits": {"nvidia.com/gpu": gpus, "cpu": "1"}, "claims": [{"name": "nic"}]});
        let term = json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]});
        json!({
            "containers": [{"name": "main", "resources": resources}],
            "resourceClaims": [{"name": "nic", "resourceClaimName": "nic"}],
            "tolerations": [{"key": "team", "operator": "Exists"}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
            "nodeName": "n",
        })
    }

    fn applied_over(old: &Value, mut new: Value) -> Value {
        reapply(old, &mut new, 4);
        new
    }

    #[test]
    fn the_same_manifest_changes_nothing_and_another_stays_different() {
        let mut stored = manifest("2", "a");
        plan_of(&stored, 4).unwrap().rewrite(&mut stored);
        assert_eq!(applied_over(&stored, manifest("2", "a")), stored);
        assert_ne!(applied_over(&stored, manifest("1", "a"))["containers"], stored["containers"]);
        assert_ne!(applied_over(&stored, manifest("2", "b"))["affinity"], stored["affinity"]);
    }

    #[test]
    fn the_default_of_a_limit_range_is_no_change() {
        let spec = |gpus: &str| {
            let container = |limits: Value| json!({"name": "c", "resources": {"limits": limits}});
            json!({"containers": [container(json!({legacy::GPU: gpus, legacy::MEMORY: "2000"})), container(json!({legacy::GPU: gpus}))]})
        };
        let mut stored = spec("1");
        plan_of(&stored, 4).unwrap().rewrite_keeping(&mut stored, &[legacy::GPU.into()].into());
        assert_eq!(applied_over(&stored, spec("0"))["containers"], stored["containers"]);
    }

    #[test]
    fn a_pod_that_was_not_translated_is_left_to_the_api_server() {
        assert_eq!(applied_over(&manifest("2", "a"), manifest("0", "a")), manifest("0", "a"));
    }
}
