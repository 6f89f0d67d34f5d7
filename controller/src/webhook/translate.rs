//! Rewrites a pod's spec so that it has claims in place of old resource names. Nothing here does I/O.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tessera_api::config::ConfigError;
use tessera_api::legacy::{self, Kind};

use crate::settings::Rules;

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

/// Takes the old names out of a container, and returns them.
fn strip(container: &mut Value) -> Vec<String> {
    let mut names = Vec::new();
    for list in ["/resources/limits", "/resources/requests"] {
        if let Some(Value::Object(amounts)) = container.pointer_mut(list) {
            names.extend(amounts.keys().filter(|name| legacy::is_translated(name)).cloned());
            amounts.retain(|name, _| !legacy::is_translated(name));
        }
    }
    names
}

/// Translates `spec`, which is the JSON of the pod's.
pub fn pod(pod: &Pod, spec: &mut Value, rules: &Rules, warnings: &mut Vec<String>) -> Result<(), ConfigError> {
    let Some(old) = &pod.spec else { return Ok(()) };
    let plan = legacy::plan("spec", old, rules.shared_replicas)?;
    if plan.claims.is_empty() {
        return Ok(());
    }
    let scheduler = old.scheduler_name.as_deref().unwrap_or("default-scheduler");
    if !rules.schedulers.iter().any(|it| it == scheduler) {
        warnings.push(format!("GPU resources are not translated for scheduler {scheduler}; add it to Tessera's value controller.schedulers"));
        return Ok(());
    }
    // Another webhook may have added a container since an earlier translation.
    let taken = |name: &String| old.resource_claims.iter().flatten().any(|it| it.name == *name);
    let names =
        Vec::from_iter((0..).map(|number| format!("gpu-{number}")).filter(|name| !taken(name)).take(plan.claims.len()));
    for (name, ask) in names.iter().zip(&plan.claims) {
        push(&mut spec["resourceClaims"], json!({"name": name, "resourceClaimTemplateName": ask.template_name()}));
        if matches!(ask.kind, Kind::Share(_, 1..)) && ask.count > 1 {
            warnings.push("nvidia.com/gpucores is not enforced for a container with shares of several GPUs".into());
        }
    }
    let (mut users, mut tolerated) = (plan.users.iter(), BTreeSet::from([legacy::GPU.to_owned()]));
    for list in ["initContainers", "containers"] {
        for (container, claims) in
            spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten().zip(users.by_ref())
        {
            tolerated.extend(strip(container).into_iter().filter(|name| legacy::is_device(name)));
            claims.iter().for_each(|&claim| push(&mut container["resources"]["claims"], json!({"name": names[claim]})));
        }
    }
    for key in tolerated {
        push(&mut spec["tolerations"], json!({"key": key, "operator": "Exists", "effect": "NoSchedule"}));
    }
    // Nothing allocates the claims of a pod that is born bound. Such a pod heeded no `NoSchedule` taint.
    if let Some(node) = spec.as_object_mut().and_then(|spec| spec.remove("nodeName")).filter(|node| node != "") {
        require(spec, "matchFields", json!({"key": "metadata.name", "operator": "In", "values": [node]}));
        push(&mut spec["tolerations"], json!({"operator": "Exists", "effect": "NoSchedule"}));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(mut spec: Value) -> (Value, Vec<String>) {
        let (old, mut warnings) = (serde_json::from_value(json!({"spec": spec})).unwrap(), Vec::new());
        pod(&old, &mut spec, &Rules::default(), &mut warnings).unwrap();
        (spec, warnings)
    }

    fn asking(count: u32) -> Value {
        let amounts = json!({"nvidia.com/gpu": count.to_string(), "cpu": "1"});
        json!({"name": "c", "resources": {"limits": amounts, "requests": amounts}, "future": true})
    }

    #[test]
    fn old_names_become_claims_and_the_rest_stays() {
        let own = json!([{"name": "gpu-0", "resourceClaimName": "own"}]);
        let (spec, _) =
            translated(json!({"initContainers": [asking(1)], "containers": [asking(2)], "resourceClaims": own}));
        let resources = |claims: Value| json!({"limits": {"cpu": "1"}, "requests": {"cpu": "1"}, "claims": claims});
        assert_eq!(spec["initContainers"][0]["resources"], resources(json!([{"name": "gpu-1"}])));
        assert_eq!(spec["containers"][0]["resources"], resources(json!([{"name": "gpu-1"}, {"name": "gpu-2"}])));
        assert_eq!(
            (&spec["containers"][0]["future"], &spec["tolerations"][0]["key"]),
            (&json!(true), &json!("nvidia.com/gpu"))
        );
        assert_eq!(translated(spec.clone()).0, spec, "a second call changed the pod");
    }

    #[test]
    fn a_pod_for_one_node_stays_for_it_and_another_schedulers_is_left() {
        let (spec, _) = translated(json!({"containers": [asking(1)], "nodeName": "n"}));
        assert!(spec["nodeName"].is_null() && spec["affinity"].to_string().contains(r#""values":["n"]"#), "{spec}");
        let other = json!({"containers": [asking(1)], "schedulerName": "volcano"});
        let (spec, warnings) = translated(other.clone());
        assert!(spec == other && warnings[0].contains("controller.schedulers"));
    }
}
