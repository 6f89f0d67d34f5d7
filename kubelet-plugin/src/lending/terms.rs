//! Reads what a pod and its namespace say about lending. Nothing here does I/O.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod, Probe, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use tessera_api::lending::{Departure, allows_guests, parse_suspend_after};
use tessera_api::names::{ANNOTATION_COMMAND, ANNOTATION_OPPORTUNISTIC, ANNOTATION_SUSPEND_AFTER};
use tessera_api::quantity::Quantity;

use crate::record::{Allowance, Terms};
use crate::state::node_pods::claims_of;

const LONGEST_COMMAND: usize = 80;

fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers))
}

fn is_privileged(pod: &Pod) -> bool {
    let has_claim =
        |container: &&Container| container.resources.as_ref().is_some_and(|resources| resources.claims.is_some());
    let mut contexts = containers(pod).filter(has_claim).filter_map(|container| container.security_context.as_ref());
    contexts.any(|context| context.privileged == Some(true))
}

/// The time from the start of the first probe that fails to the end of the last.
fn tolerance(probe: &Probe) -> u64 {
    let number = |field: Option<i32>, default| field.map_or(default, |value| u64::from(value.unsigned_abs()));
    number(probe.failure_threshold, 3).saturating_sub(1) * number(probe.period_seconds, 10)
        + number(probe.timeout_seconds, 1)
}

/// The smallest amount of memory in these lists of resources, in bytes. Zero counts as none.
fn least_memory<'a>(lists: impl Iterator<Item = &'a BTreeMap<String, resource::Quantity>>) -> Option<u64> {
    let amounts = lists.filter_map(|list| list.get("memory")?.0.parse::<Quantity>().ok());
    amounts.map(|amount| amount.units().unsigned_abs()).filter(|bytes| *bytes > 0).min()
}

/// While a pod is being resized, what it has and what it is to have differ, and the smaller counts.
fn allowance(container: Option<&str>, versions: [Option<&ResourceRequirements>; 2]) -> Option<Allowance> {
    let request = least_memory(versions.iter().flatten().filter_map(|resources| resources.requests.as_ref()));
    let limit = least_memory(versions.iter().flatten().filter_map(|resources| resources.limits.as_ref()));
    if request.is_none() && limit.is_none() {
        return None;
    }
    Some(Allowance { container: container.map(String::from), request, limit })
}

fn allowances(pod: &Pod) -> Vec<Allowance> {
    let statuses = pod.status.iter().flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    let statuses = Vec::from_iter(statuses.flatten().flatten());
    let of_container = |container: &Container| {
        let status = statuses.iter().find(|status| status.name == container.name);
        let actual = status.and_then(|status| status.resources.as_ref());
        allowance(Some(&container.name), [container.resources.as_ref(), actual])
    };
    let of_pod = allowance(None, [pod.spec.as_ref().and_then(|spec| spec.resources.as_ref()), None]);
    containers(pod).filter_map(of_container).chain(of_pod).collect()
}

fn of_pod(pod: &Pod, namespace: &ObjectMeta) -> Terms {
    let own = |key| pod.annotations().get(key);
    let (source, text) = match own(ANNOTATION_SUSPEND_AFTER) {
        Some(text) => ("its", Some(text)),
        None => ("its namespace's", namespace.annotations.as_ref().and_then(|all| all.get(ANNOTATION_SUSPEND_AFTER))),
    };
    let (after, objection) = match text.map_or(Ok(None), |text| parse_suspend_after(text)) {
        Ok(Some(after)) if claims_of(pod).count() > 1 => {
            (Some(after), Some("it has several claims; only a pod with one claim can be suspended".into()))
        }
        Ok(Some(after)) if is_privileged(pod) => (
            Some(after),
            Some("it is privileged, so it may be using the node's other GPUs too; make it unprivileged".into()),
        ),
        Ok(after) => (after, None),
        Err(error) => (None, Some(format!("{source} annotation {ANNOTATION_SUSPEND_AFTER}: {error}"))),
    };
    Terms {
        suspend_after_seconds: after.map(|after| after.as_secs()),
        may_be_suspended: own(ANNOTATION_OPPORTUNISTIC)
            .is_some_and(|text| Departure::parse(text) == Ok(Departure::Suspend))
            && !is_privileged(pod),
        is_barred: !allows_guests(namespace.labels.as_ref()),
        objection,
        liveness_seconds: containers(pod)
            .filter_map(|container| container.liveness_probe.as_ref())
            .map(tolerance)
            .min(),
        memory: allowances(pod),
        command: own(ANNOTATION_COMMAND).map(|text| format!("{text:.LONGEST_COMMAND$}")),
    }
}

/// The terms of a claim that these pods use. `None` if there are none.
pub fn of_claim(pods: &[&Pod], namespace: &ObjectMeta) -> Option<Terms> {
    let all = pods.iter().map(|pod| of_pod(pod, namespace));
    let mut terms = all.max_by_key(Terms::offers_gpu)?;
    if pods.len() > 1 && terms.offers_gpu() {
        terms.objection = Some("several pods use its claim; give each a claim of its own".into());
    }
    Some(terms)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn pod(annotations: Value, spec: Value) -> Pod {
        from_value(json!({"metadata": {"annotations": annotations}, "spec": spec})).unwrap()
    }

    #[test]
    fn a_pods_word_beats_its_namespaces() {
        let read = |own: Option<&str>, of_namespace: Option<&str>| {
            let annotations = |text: Option<&str>| json!(text.map(|text| json!({ANNOTATION_SUSPEND_AFTER: text})));
            let namespace = from_value(json!({"annotations": annotations(of_namespace)})).unwrap();
            let terms = of_pod(&pod(annotations(own), json!({"containers": []})), &namespace);
            (terms.suspend_after_seconds, terms.objection.is_some())
        };
        assert_eq!(read(None, None), (None, false));
        assert_eq!(read(None, Some("5m")), (Some(300), false));
        assert_eq!(read(Some("1h"), Some("5m")), (Some(3600), false));
        assert_eq!(read(Some("Never"), Some("5m")), (None, false));
        assert_eq!(read(Some("soon"), Some("5m")), (None, true));
    }

    #[test]
    fn privilege_several_claims_or_several_pods_are_an_objection() {
        let container = json!({"name": "main", "resources": {"claims": []}, "securityContext": {"privileged": true}});
        let privileged = pod(json!({ANNOTATION_SUSPEND_AFTER: "5m"}), json!({"containers": [container]}));
        assert!(of_pod(&privileged, &ObjectMeta::default()).objection.is_some());
        let agreeing = |claims: &[&str]| {
            let claims = Value::from_iter(claims.iter().map(|name| json!({"name": name, "resourceClaimName": name})));
            pod(json!({ANNOTATION_SUSPEND_AFTER: "5m"}), json!({"containers": [], "resourceClaims": claims}))
        };
        let objects = |pods: &[&Pod]| of_claim(pods, &ObjectMeta::default()).unwrap().objection.is_some();
        assert!(!objects(&[&agreeing(&["a"])]) && objects(&[&agreeing(&["a", "b"])]));
        assert!(objects(&[&agreeing(&["a"]), &Pod::default()]) && !objects(&[&Pod::default(), &Pod::default()]));
    }

    #[test]
    fn a_resize_counts_once_it_has_been_made_and_the_least_patient_probe_counts() {
        let main = json!({"name": "main", "resources": {"limits": {"memory": "8Gi"}}, "livenessProbe": {}});
        let side = json!({"name": "side", "livenessProbe": {"periodSeconds": 5, "failureThreshold": 2}});
        let mut pod = pod(json!({}), json!({"containers": [main, side], "resources": {"requests": {"memory": "9Gi"}}}));
        let status = json!({"name": "main", "resources": {"limits": {"memory": "1Gi"}}});
        pod.status = from_value(json!({"containerStatuses": [status]})).unwrap();
        let terms = of_pod(&pod, &ObjectMeta::default());
        let of_main = Allowance { container: Some("main".into()), request: None, limit: Some(1 << 30) };
        assert_eq!(terms.memory, [of_main, Allowance { container: None, request: Some(9 << 30), limit: None }]);
        assert_eq!(terms.liveness_seconds, Some(6));
    }
}
