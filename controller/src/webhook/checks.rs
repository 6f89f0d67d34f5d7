//! Rejects a claim, template or class that can work on no node, by the checks of `kubectl gpu lint`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::Value;
use tessera_allocator::lint;
use tessera_api::gpunode::Level;

use super::review::Review;
use crate::Controller;

pub async fn validate(
    State(controller): State<Arc<Controller>>,
    Json(Review { request }): Json<Review<Value>>,
) -> Json<Value> {
    let mut catalog = controller.admission.classes();
    let object = request.object.clone();
    let findings = match tokio::task::spawn_blocking(move || lint::object(&object, &mut catalog)).await {
        Ok(findings) => findings,
        Err(error) => return request.verdict(Ok(()), &[format!("Tessera could not check this object: {error}")]),
    };
    let at = |level| Vec::from_iter(findings.iter().filter(|finding| finding.level == level).map(ToString::to_string));
    let errors = at(Level::Error);
    request.verdict(if errors.is_empty() { Ok(()) } else { Err(errors.join("\n")) }, &at(Level::Warning))
}
