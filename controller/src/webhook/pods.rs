//! Gates new pods that use our claims.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tessera_api::names::GATE;

use super::review::Review;
use crate::Controller;

pub async fn mutate(
    State(controller): State<Arc<Controller>>,
    Json(Review { request }): Json<Review<Pod>>,
) -> Json<Value> {
    let mut patch = Vec::new();
    if let Some(spec) =
        request.object.spec.as_ref().filter(|spec| controller.world.lock().wants_gate(&request.namespace, spec))
    {
        let gates: Vec<Value> =
            spec.scheduling_gates.iter().flatten().map(|gate| json!(gate)).chain([json!({"name": GATE})]).collect();
        patch.push(json!({"op": "add", "path": "/spec/schedulingGates", "value": gates}));
    }
    request.allow(patch)
}
