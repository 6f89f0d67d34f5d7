//! Decides whether a pod is translated, and what its user is warned of. Nothing here does I/O.

use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;
use tessera_allocator::lint;
use tessera_api::config::ConfigError;
use tessera_api::legacy::{self, Kind};
use tessera_api::pods;

use crate::settings::Rules;

/// Translates `spec`, which is the JSON of the pod's.
pub fn pod(pod: &Pod, spec: &mut Value, rules: &Rules, warnings: &mut Vec<String>) -> Result<(), ConfigError> {
    let Some(old) = &pod.spec else { return Ok(()) };
    let plan = legacy::plan("spec", old, rules.shared_replicas)?;
    warnings.extend(lint::old_names("spec", old).iter().map(ToString::to_string));
    if plan.claims.is_empty() {
        return Ok(());
    }
    let scheduler = pods::scheduler(old);
    if !rules.schedulers.iter().any(|it| it == scheduler) {
        warnings.push(format!("GPU resources are not translated for scheduler {scheduler}; add it to Tessera's value controller.schedulers"));
        return Ok(());
    }
    if plan.claims.iter().any(|ask| matches!(ask.kind, Kind::Share(_, 1..)) && ask.count > 1) {
        warnings.push("nvidia.com/gpucores is not enforced for a container with shares of several GPUs".into());
    }
    plan.rewrite(spec);
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
