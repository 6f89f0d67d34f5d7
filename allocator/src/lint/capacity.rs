//! `capacity.requests`, by which NVIDIA's DRA driver shares any GPU. Under Tessera it sizes only a share.

use k8s_openapi::api::resource::v1::DeviceSubRequest;
use serde_json::Value;
use tessera_api::names::{CLASS_GPU, CLASS_MIG, CLASS_SHARED, CLASSES};
use tessera_api::pods::items;

use super::Finding;

pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The warning for a request at `path` that asks for a part of a device which is not shared.
pub fn of_unshared(path: &str, request: &DeviceSubRequest) -> Option<Finding> {
    let class = request.device_class_name.as_str();
    let amounts = request.capacity.as_ref()?.requests.as_ref()?;
    if amounts.is_empty() || ![CLASS_GPU, CLASS_MIG].contains(&class) {
        return None;
    }
    let problem = format!(
        "{class} does not share, so the claim takes a whole device that has at least this much; for a part of a GPU, use \
         deviceClassName {CLASS_SHARED}"
    );
    Some(Finding::warning(format!("{path}.capacity"), problem))
}

/// Whether a claim or a template asks for capacity of one of the chart's classes.
fn asks_for_capacity(object: &Value) -> bool {
    let spec = object["spec"].get("spec").unwrap_or(&object["spec"]);
    let requests = items(&spec["devices"]["requests"]).iter();
    let mut alternatives =
        requests.flat_map(|request| items(&request["firstAvailable"]).iter().chain([&request["exactly"]]));
    alternatives.any(|request| {
        request["capacity"]["requests"].is_object()
            && CLASSES.iter().any(|(class, _)| request["deviceClassName"] == *class)
    })
}

/// Without the gate `DRAConsumableCapacity`, the API server drops the field before any webhook sees it. What `kubectl apply`
/// was given is still in an annotation.
pub fn dropped(object: &Value) -> Option<Finding> {
    let applied: Value = object["metadata"]["annotations"][LAST_APPLIED].as_str()?.parse().ok()?;
    if !asks_for_capacity(&applied) || asks_for_capacity(object) {
        return None;
    }
    let problem = format!(
        "this cluster drops capacity.requests, and only {CLASS_SHARED} shares a GPU; use that class, and state the memory in \
         a GpuShare"
    );
    Some(Finding::warning("spec", problem))
}
