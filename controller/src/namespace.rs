//! Lets the plugin's pods into the release's namespace where Pod Security Admission is enforced.
//!
//! Helm cannot label the namespace that it installs into. The controller passes the strictest profile, so it starts
//! first, and the DaemonSets then get their pods at their next try.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::api::{Api, Patch};
use serde_json::json;

use crate::Controller;
use crate::request::{bounded, params};

pub async fn allow_privileged(controller: Arc<Controller>) {
    let api = Api::<Namespace>::all(controller.client.clone());
    let name = &controller.settings.release.namespace;
    let patch = Patch::Merge(json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "privileged"}}}));
    while let Err(error) = bounded(api.patch_metadata(name, &params(), &patch)).await {
        tracing::warn!("labelling namespace {name} for Pod Security Admission: {error}");
        tokio::time::sleep(Duration::from_secs(10)).await;
    }
}
