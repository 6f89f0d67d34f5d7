//! Changes new pods: gates those that use our claims, and translates old resource names.
//!
//! The changes are made on the pod's JSON, so fields that this version does not know are kept.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::{Value, json};
use tessera_api::config::ConfigError;
use tessera_api::cuda::Cuda;
use tessera_api::names::GATE;
use tessera_api::pods::{push, require};

use super::review::{Request, Review};
use super::translate;
use crate::Controller;

/// The pod's new spec. Warnings go to the user.
fn changed(
    controller: &Controller,
    request: &Request<Value>,
    translates: bool,
    warnings: &mut Vec<String>,
) -> Result<Value, ConfigError> {
    let mut spec = request.object["spec"].clone();
    let Ok(pod) = Pod::deserialize(&request.object) else { return Ok(spec) };
    if translates {
        translate::pod(&pod, &mut spec, &controller.settings.rules, warnings)?;
    }
    if let Some(cuda) = Cuda::needed(&pod.metadata.annotations.unwrap_or_default())? {
        require(&mut spec, "matchExpressions", json!(cuda.requirement()));
    }
    if Deserialize::deserialize(&spec).is_ok_and(|spec| controller.world.lock().wants_gate(&request.namespace, &spec)) {
        push(&mut spec["schedulingGates"], json!({"name": GATE}));
    }
    Ok(spec)
}

fn answer(controller: &Controller, request: &Request<Value>, translates: bool) -> Json<Value> {
    let mut warnings = Vec::new();
    match changed(controller, request, translates, &mut warnings) {
        Ok(spec) if spec == request.object["spec"] => request.allow(Vec::new(), &warnings),
        Ok(spec) => request.allow(vec![json!({"op": "replace", "path": "/spec", "value": spec})], &warnings),
        Err(error) => request.verdict(Err(error.to_string()), &warnings),
    }
}

pub async fn mutate(State(controller): State<Arc<Controller>>, Json(review): Json<Review<Value>>) -> Json<Value> {
    answer(&controller, &review.request, false)
}

/// The API server calls this only for namespaces that have the label.
pub async fn translate(State(controller): State<Arc<Controller>>, Json(review): Json<Review<Value>>) -> Json<Value> {
    answer(&controller, &review.request, true)
}
