//! Holder claims: each takes one whole GPU in the controller's namespace, which keeps kube-scheduler off it.
//!
//! A holder has no finalizer and no pod, so deleting it frees the GPU at once.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::Context;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{Api, DeleteParams, Patch, PostParams};
use parking_lot::Mutex;
use serde_json::json;
use tessera_allocator::requests;
use tessera_api::names::{DRIVER, LABEL_HOLDER, object_name};
use tessera_api::pods::only_node;

use crate::Controller;
use crate::act::{bounded, params, refusal};
use crate::world::GpuKey;

/// Keeps the creation of a GPU's holder from overtaking its deletion.
#[derive(Default)]
pub struct Locks(Mutex<HashMap<GpuKey, Weak<tokio::sync::Mutex<()>>>>);

impl Locks {
    fn of(&self, gpu: &GpuKey) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(gpu).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(gpu.clone(), Arc::downgrade(&lock));
        lock
    }
}

async fn create(api: &Api<ResourceClaim>, name: &str, GpuKey { node, gpu }: &GpuKey) -> anyhow::Result<()> {
    let metadata = json!({"name": name, "labels": {LABEL_HOLDER: gpu}, "annotations": {LABEL_HOLDER: node}});
    let claim = serde_json::from_value(json!({"metadata": metadata, "spec": {"devices": requests::whole(1)}}))?;
    let mut holder = bounded(api.create(&PostParams::default(), &claim)).await;
    if refusal(&holder) == Some(409) {
        holder = bounded(api.get(name)).await;
    }
    if holder?.status.is_none_or(|status| status.allocation.is_none()) {
        let term = json!({"matchFields": [only_node(node)]});
        let results = json!([{"request": "gpu", "driver": DRIVER, "pool": node, "device": gpu}]);
        let allocation = json!({"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [term]}});
        bounded(api.patch_status(name, &params(), &Patch::Merge(json!({"status": {"allocation": allocation}}))))
            .await?;
    }
    Ok(())
}

/// Returns once the GPU has an allocated holder if it needs one, and none if it does not.
pub async fn sync(controller: &Controller, gpu: &GpuKey) -> anyhow::Result<()> {
    let lock = controller.holder_locks.of(gpu);
    let _held = lock.lock().await;
    let api: Api<ResourceClaim> = Api::namespaced(controller.client.clone(), &controller.settings.release.namespace);
    let name = object_name(&gpu.node, &gpu.gpu);
    let state = controller.world.lock().holder(gpu);
    let allocated = match state {
        (true, Some(true)) | (false, None) => return Ok(()),
        (true, _) => {
            create(&api, &name, gpu).await.map(|()| Some(true)).with_context(|| format!("creating holder {name}"))?
        }
        (false, _) => {
            let deleted = bounded(api.delete(&name, &DeleteParams::default())).await;
            if refusal(&deleted) != Some(404) {
                deleted.with_context(|| format!("deleting holder {name}"))?;
            }
            None
        }
    };
    controller.update(|world, _| world.set_holder(gpu, allocated));
    Ok(())
}
