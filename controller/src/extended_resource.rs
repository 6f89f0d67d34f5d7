//! Has the class of whole GPUs serve `nvidia.com/gpu`, where the cluster has `DRAExtendedResource`.
//!
//! Elsewhere the API server drops the field. If the chart set it, a tool that compares the two would show drift for
//! good.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::resource::v1::DeviceClass;
use kube::api::{Api, Patch};
use serde_json::json;
use tessera_api::legacy;
use tessera_api::names::CLASS_GPU;

use crate::Controller;
use crate::request::{self, bounded, params};

/// The class may be made again, or the gate turned on.
const REPEAT_EVERY: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(2);

async fn set(controller: &Controller, is_wanted: bool) -> request::Result<()> {
    let classes = Api::<DeviceClass>::all(controller.client.clone());
    let patch = Patch::Merge(json!({"spec": {"extendedResourceName": is_wanted.then_some(legacy::GPU)}}));
    let stored = bounded(classes.get(CLASS_GPU)).await?;
    // To write a field that is dropped would still make the controller its manager, and Helm would meet a conflict.
    let tried = bounded(classes.patch(CLASS_GPU, &params().dry_run(), &patch)).await?;
    if tried.spec != stored.spec {
        bounded(classes.patch(CLASS_GPU, &params(), &patch)).await?;
    }
    Ok(())
}

pub async fn keep(controller: Arc<Controller>, is_wanted: bool) {
    loop {
        let mut pause = RETRY_AFTER;
        // During an upgrade, replicas may disagree.
        if controller.leadership.is_leader() {
            match set(&controller, is_wanted).await {
                Ok(()) => pause = REPEAT_EVERY,
                Err(error) => tracing::warn!("setting extendedResourceName of DeviceClass {CLASS_GPU}: {error}"),
            }
        }
        tokio::time::sleep(pause).await;
    }
}
