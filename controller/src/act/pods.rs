//! Writes to users' pods.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, Pod, PreferredSchedulingTerm};
use kube::Client;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tessera_api::names::{ANNOTATION_GANG_STARTED, CONTROLLER, GATE};
use tessera_scheduler::Version;

use crate::request::{self, api, bounded, params};

/// What else changes in the write that takes a pod's gate off.
#[derive(Clone, Copy, Default)]
pub struct WithUngating<'a> {
    /// These two replace the pod's preferred and its required node affinity.
    pub steer: Option<&'a [PreferredSchedulingTerm]>,
    pub pin: Option<&'a NodeSelector>,
    pub starts_gang: bool,
}

/// Takes Tessera's gate off, and returns the pod's new version.
pub async fn ungate(client: &Client, pod: &Version, changes: WithUngating<'_>) -> request::Result<u64> {
    let mut patch =
        json!({"metadata": {"uid": pod.uid}, "spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]}});
    if let Some(terms) = changes.steer {
        patch["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"] = json!(terms);
    }
    if let Some(selector) = changes.pin {
        patch["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] = json!(selector);
    }
    if changes.starts_gang {
        patch["metadata"]["annotations"] = json!({ANNOTATION_GANG_STARTED: pod.uid});
    }
    let patch = Patch::Strategic(patch);
    let patched = bounded(api::<Pod>(client, &pod.key).patch_metadata(pod.key.name(), &params(), &patch)).await?;
    Ok(Version::of(&patched.metadata).number)
}

/// Writes the claim of each of the pod's templates into its status.
pub async fn list_claims(client: &Client, pod: &Version, claims: &BTreeMap<String, String>) -> request::Result<()> {
    let statuses =
        Value::from_iter(claims.iter().map(|(name, claim)| json!({"name": name, "resourceClaimName": claim})));
    let patch = Patch::Apply(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"uid": pod.uid},
        "status": {"resourceClaimStatuses": statuses},
    }));
    let params = PatchParams::apply(CONTROLLER).force();
    bounded(api::<Pod>(client, &pod.key).patch_status(pod.key.name(), &params, &patch)).await?;
    tracing::info!(pod = %pod.key, "completed the list of its claims");
    Ok(())
}
