//! Holder claims: each takes one whole GPU in the controller's namespace, which keeps kube-scheduler off it.
//!
//! A holder has no finalizer and no pod, so deleting it frees the GPU at once.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::Context;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{Api, DeleteParams, Patch, PostParams};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tessera_allocator::requests;
use tessera_api::names::{DRIVER, LABEL_HOLDER, object_name};
use tessera_api::pods::only_node;
use tessera_scheduler::{GpuKey, Holder, Outcome, Scheduler};

use crate::Controller;
use crate::request::{self, bounded, params, unless_gone};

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

/// What makes a GPU's holder claim as it should be.
enum Step {
    None,
    Create,
    Delete,
}

impl Step {
    fn next(scheduler: &Scheduler, gpu: &GpuKey) -> Step {
        let holder = scheduler.holder(gpu);
        if scheduler.needs_holder(gpu) {
            if holder == Holder::Allocated { Step::None } else { Step::Create }
        } else if holder == Holder::Missing {
            Step::None
        } else {
            Step::Delete
        }
    }
}

async fn set_allocation(api: &Api<ResourceClaim>, name: &str, allocation: Value) -> request::Result<ResourceClaim> {
    bounded(api.patch_status(name, &params(), &Patch::Merge(json!({"status": {"allocation": allocation}})))).await
}

async fn create(api: &Api<ResourceClaim>, name: &str, GpuKey { node, gpu, .. }: &GpuKey) -> anyhow::Result<()> {
    let metadata = json!({"name": name, "labels": {LABEL_HOLDER: gpu}, "annotations": {LABEL_HOLDER: node}});
    let claim = serde_json::from_value(json!({"metadata": metadata, "spec": {"devices": requests::whole(1)}}))?;
    let holder = match bounded(api.create(&PostParams::default(), &claim)).await {
        Err(error) if error.is_already_exists() => bounded(api.get(name)).await?,
        created => created?,
    };
    if holder.status.is_none_or(|status| status.allocation.is_none()) {
        let term = json!({"matchFields": [only_node(node)]});
        let results = json!([{"request": "gpu", "driver": DRIVER, "pool": node, "device": gpu}]);
        let allocation = json!({"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [term]}});
        set_allocation(api, name, allocation).await?;
    }
    Ok(())
}

/// Returns once the GPU has an allocated holder if it needs one, and none if it does not.
pub async fn sync(controller: &Controller, gpu: &GpuKey) -> anyhow::Result<()> {
    let lock = controller.holder_locks.of(gpu);
    let _held = lock.lock().await;
    let api = controller.own::<ResourceClaim>();
    let namespace = &controller.settings.release.namespace;
    let name = object_name(&gpu.node, &gpu.gpu);
    let report = |holder| controller.planner.complete(Outcome::HolderChanged(gpu.clone(), holder));
    let asked = gpu.clone();
    match controller.planner.ask(move |scheduler, _| Step::next(scheduler, &asked)).await {
        Step::None => {}
        Step::Create => {
            create(&api, &name, gpu).await.with_context(|| format!("making a holder claim in {namespace}"))?;
            report(Holder::Allocated);
        }
        Step::Delete => {
            // kube-scheduler wakes its waiting pods when a claim is deallocated, but not when one is deleted.
            match unless_gone(set_allocation(&api, &name, Value::Null).await) {
                Ok(()) => report(Holder::Unallocated),
                Err(error) => tracing::warn!("deallocating holder {name}: {error}"),
            }
            let deleted = unless_gone(bounded(api.delete(&name, &DeleteParams::default())).await);
            deleted.with_context(|| format!("deleting a holder claim in {namespace}"))?;
            report(Holder::Missing);
        }
    }
    Ok(())
}
