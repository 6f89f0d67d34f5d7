//! Rejects a claim, template or class that can work on no node, by the checks of `kubectl gpu lint`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::Value;
use tessera_allocator::lint;
use tessera_api::gpunode::Level;
use tessera_api::names::{ANNOTATION_OPPORTUNISTIC, ANNOTATION_SUSPEND_AFTER, LABEL_ALLOW_OPPORTUNISTIC};

use super::review::{Request, Review};
use crate::Controller;

fn verdict(request: &Request<Value>, findings: &[lint::Finding]) -> Json<Value> {
    let at = |level| Vec::from_iter(findings.iter().filter(|finding| finding.level == level).map(ToString::to_string));
    let errors = at(Level::Error);
    request.verdict(if errors.is_empty() { Ok(()) } else { Err(errors.join("\n")) }, &at(Level::Warning))
}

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
    verdict(&request, &findings)
}

/// The keys of lending take effect on a running pod and on a namespace, so a change of one is checked too.
pub async fn validate_lending(Json(Review { request }): Json<Review<Value>>) -> Json<Value> {
    let names = [ANNOTATION_SUSPEND_AFTER, ANNOTATION_OPPORTUNISTIC, LABEL_ALLOW_OPPORTUNISTIC];
    let mut findings = lint::keys(&request.object);
    findings.retain(|finding| names.iter().any(|name| finding.field.contains(name)));
    verdict(&request, &findings)
}

pub async fn warn_untranslated(Json(Review { request }): Json<Review<Value>>) -> Json<Value> {
    verdict(&request, &lint::other_stacks::untranslated(&request.object))
}
