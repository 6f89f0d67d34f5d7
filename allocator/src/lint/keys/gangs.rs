//! Checks the keys of gangs against the rest of their pod, and against the workload that makes it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;
use tessera_api::gang::{Membership, parse_size};
use tessera_api::names::{ANNOTATION_GANG_SIZE, ANNOTATION_MOVABLE, ANNOTATION_SAME, LABEL_GANG};
use tessera_api::pods;

use super::sites::Site;
use super::table::{Key, POD};
use crate::lint::Finding;

/// The field and its problem, if the number in `field`, which is 1 by default, is below `size`.
fn too_few(spec: &Value, field: &str, size: u32) -> Option<(String, String)> {
    let count = spec[field].as_u64().unwrap_or(1);
    let problem = format!("{count} at a time never make a gang of {size}; raise this, or lower {ANNOTATION_GANG_SIZE}");
    (0 < count && count < size.into()).then(|| (field.into(), problem))
}

/// The field of a workload's spec that keeps it from making `size` pods at once, and its problem.
fn of_spec(kind: &str, spec: &Value, size: u32) -> Option<(String, String)> {
    match kind {
        "Job" if spec["completions"].is_null() => too_few(spec, "parallelism", size),
        "Job" => too_few(spec, "parallelism", size).or_else(|| too_few(spec, "completions", size)),
        "StatefulSet" if spec["podManagementPolicy"] != "Parallel" => Some((
            "podManagementPolicy".into(),
            "each pod is made only once the last is ready, so the gang never starts; use Parallel".into(),
        )),
        "Deployment" if spec["strategy"]["type"] != "Recreate" && spec["strategy"]["rollingUpdate"].is_null() => {
            too_few(spec, "replicas", size).or(Some((
                "strategy".into(),
                "a rolling update makes a few pods at a time, and a new gang waits for all; use type Recreate".into(),
            )))
        }
        "Deployment" | "StatefulSet" | "ReplicaSet" => too_few(spec, "replicas", size),
        _ => None,
    }
}

/// The finding for a workload that does not make all of its gang at once. The pods that it makes would wait for good.
pub fn of_workload(object: &Value) -> Option<Finding> {
    let (kind, path, spec) = match object["kind"].as_str()? {
        "CronJob" => ("Job", "spec.jobTemplate.spec", &object["spec"]["jobTemplate"]["spec"]),
        kind => (kind, "spec", &object["spec"]),
    };
    let metadata = &spec["template"]["metadata"];
    let size = parse_size(metadata["annotations"][ANNOTATION_GANG_SIZE].as_str()?).ok()?;
    // With the label, other workloads may bring the rest.
    if size == 1 || !metadata["labels"][LABEL_GANG].is_null() {
        return None;
    }
    let (field, problem) = of_spec(kind, spec, size)?;
    Some(Finding::warning(format!("{path}.{field}"), problem))
}

/// The finding for a pod that states a gang's size, and has neither an owner nor a label to tell which gang.
pub fn nameless(object: &Value) -> Option<Finding> {
    let metadata = ObjectMeta::deserialize(&object["metadata"]).ok()?;
    parse_size(metadata.annotations.as_ref()?.get(ANNOTATION_GANG_SIZE)?).ok()?;
    let error = Membership::of(&metadata, false).err()?;
    (object["kind"] == POD && error.field.contains(ANNOTATION_GANG_SIZE)).then(|| error.into())
}

/// Why `key` has no effect, given whether the pod is in a gang.
pub fn ineffective(key: &Key, site: &Site) -> Option<String> {
    let metadata = ObjectMeta::deserialize(&site.object["metadata"]).ok()?;
    let has_size = metadata.annotations.as_ref().is_some_and(|all| all.contains_key(ANNOTATION_GANG_SIZE));
    let is_in_gang = has_size || Membership::of(&metadata, true) != Ok(None);
    let add_size = format!("add the annotation {ANNOTATION_GANG_SIZE}, or remove this");
    match key.name {
        LABEL_GANG if !has_size => Some(format!("the pod states no size for its gang, so it starts alone; {add_size}")),
        ANNOTATION_SAME if !is_in_gang => Some(format!("the pod is in no gang, so this has no effect; {add_size}")),
        ANNOTATION_MOVABLE if is_in_gang && pods::is_movable(&metadata) => {
            Some("a gang's members are never moved, so this has no effect; remove it".into())
        }
        ANNOTATION_MOVABLE
            if site.path.is_empty() && pods::is_movable(&metadata) && !pods::has_controller(&metadata) =>
        {
            Some("nothing would make this pod again, so it is never moved; use a Deployment or a Job".into())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_workload_that_never_makes_its_whole_gang_is_found() {
        for (kind, mut spec, field) in [
            ("Job", json!({}), Some("spec.parallelism")),
            ("Job", json!({"parallelism": 4, "completions": 3}), Some("spec.completions")),
            ("Job", json!({"parallelism": 4}), None),
            ("StatefulSet", json!({"replicas": 4}), Some("spec.podManagementPolicy")),
            ("StatefulSet", json!({"replicas": 4, "podManagementPolicy": "Parallel"}), None),
            ("Deployment", json!({"replicas": 4}), Some("spec.strategy")),
            ("Deployment", json!({"replicas": 2, "strategy": {"type": "Recreate"}}), Some("spec.replicas")),
        ] {
            spec["template"] = json!({"metadata": {"annotations": {ANNOTATION_GANG_SIZE: "4"}}});
            let finding = of_workload(&json!({"kind": kind, "spec": spec}));
            assert_eq!(finding.as_ref().map(|finding| finding.field.as_str()), field, "{kind} {spec}");
        }
    }
}
