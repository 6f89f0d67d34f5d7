//! Changes new pods: turns requests in one line and old resource names into claims, and gates those that use our claims
//! or belong to a gang.
//!
//! The changes are made on the pod's JSON, so fields that this version does not know are kept.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Json;
use axum::extract::State;
use k8s_openapi::api::core::v1::{LimitRange, PodSpec};
use kube::api::{Api, ListParams};
use kube::core::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};
use tessera_allocator::lint;
use tessera_api::names::{ANNOTATION_OPPORTUNISTIC, ANNOTATION_SUSPEND_AFTER, GATE, LABEL_ALLOW_OPPORTUNISTIC};
use tessera_api::pods::push;
use tessera_api::reapply::reapply;
use tessera_api::template::Template;

use super::review::{Request, Review};
use crate::Controller;

/// Well within the time that the API server gives a webhook.
const LIST_LIMIT: Duration = Duration::from_secs(2);

/// Whether the pod cannot run until a controller has made a template for it.
fn uses_own_template(spec: &PodSpec) -> bool {
    let mut templates = spec.resource_claims.iter().flatten().flat_map(|claim| &claim.resource_claim_template_name);
    templates.any(|name| Template::of_name(name).is_some())
}

/// With no leader nobody would take a gate off, and kube-scheduler can still allocate what is published. It would start
/// a part of a gang, though, and it knows no budget.
fn needs_gate(controller: &Controller, namespace: &str, pod: &Value) -> bool {
    // A spec that cannot be read is among the warnings.
    let Ok(spec) = PodSpec::deserialize(&pod["spec"]) else { return false };
    let admission = &controller.admission;
    if let Ok(metadata) = ObjectMeta::deserialize(&pod["metadata"])
        && admission.wants_gate_for_gang(namespace, &metadata, &spec)
    {
        return true;
    }
    admission.wants_gate(namespace, &spec)
        && (!controller.leadership.is_leaderless() || uses_own_template(&spec) || admission.has_budgets())
}

fn settings(controller: &Controller, translates: bool) -> lint::Admission {
    let rules = &controller.settings.rules;
    lint::Admission::new(translates, rules.shared_replicas, &rules.schedulers)
}

/// For annotations that are right, but that the cluster's settings leave without effect.
fn lending_warnings(controller: &Controller, namespace: &str, pod: &Value) -> Vec<String> {
    let has = |key: &&str| pod["metadata"]["annotations"].get(key).is_some();
    if controller.options.lending_is_off {
        let warning =
            |key| format!("{key} has no effect, since lending is switched off; set the Helm value lending.enabled");
        [ANNOTATION_SUSPEND_AFTER, ANNOTATION_OPPORTUNISTIC].into_iter().filter(has).map(warning).collect()
    } else if has(&ANNOTATION_OPPORTUNISTIC) && !controller.admission.allows_guests(namespace) {
        vec![format!(
            "{ANNOTATION_OPPORTUNISTIC} has no effect until an administrator labels the namespace {LABEL_ALLOW_OPPORTUNISTIC}=true"
        )]
    } else {
        Vec::new()
    }
}

fn answer(controller: &Controller, request: &Request<Value>, settings: &lint::Admission) -> Json<Value> {
    let mut pod = request.object.clone();
    let mut warnings = match lint::admit(&mut pod, settings) {
        Ok(warnings) => warnings,
        Err(error) => return request.verdict(Err(error.to_string()), &[]),
    };
    warnings.extend(lending_warnings(controller, &request.namespace, &pod));
    if needs_gate(controller, &request.namespace, &pod) {
        push(&mut pod["spec"]["schedulingGates"], json!({"name": GATE}));
    }
    request.allow(&json_patch::diff(&request.object, &pod), &warnings)
}

pub async fn mutate(State(controller): State<Arc<Controller>>, Json(review): Json<Review<Value>>) -> Json<Value> {
    answer(&controller, &review.request, &settings(&controller, false))
}

/// They are not watched, since a range and its first pod often come in one `kubectl apply`.
async fn limit_ranges(controller: &Controller, namespace: &str) -> anyhow::Result<Vec<LimitRange>> {
    let api = Api::namespaced(controller.client.clone(), namespace);
    Ok(tokio::time::timeout(LIST_LIMIT, api.list(&ListParams::default())).await.context("no answer")??.items)
}

/// The API server calls this only for namespaces that have the label.
pub async fn translate(State(controller): State<Arc<Controller>>, Json(review): Json<Review<Value>>) -> Json<Value> {
    // Without them the old names are taken out, and then Kubernetes itself refuses a pod that has a maximum to keep to.
    let ranges = limit_ranges(&controller, &review.request.namespace).await.unwrap_or_else(|error| {
        tracing::warn!(namespace = review.request.namespace, "listing LimitRanges: {error:#}");
        Vec::new()
    });
    answer(&controller, &review.request, &settings(&controller, true).within(ranges))
}

/// Keeps what admission did to a pod whose manifest is applied again.
pub async fn keep(State(controller): State<Arc<Controller>>, Json(review): Json<Review<Value, Value>>) -> Json<Value> {
    let request = review.request;
    let mut pod = request.object.clone();
    if let Some(old) = &request.old_object
        && PodSpec::deserialize(&pod["spec"]).is_ok()
        && let Some(spec @ Value::Object(_)) = pod.get_mut("spec")
    {
        reapply(&old["spec"], spec, controller.settings.rules.shared_replicas);
    }
    request.allow(&json_patch::diff(&request.object, &pod), &[])
}
