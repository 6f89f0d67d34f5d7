//! Lets an administrator's settings outlive a Node that is deleted and registers again.
//!
//! A plugin makes its Node the owner of its GpuNode, so that both go together. One that has settings is freed from its
//! owner here, and handed back once it has none. Every replica does this, and each write names the version that it is
//! based on.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, ApiResource, DeleteParams, Patch, Preconditions};
use kube::core::{NotUsed, Object};
use kube::runtime::controller::Action;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use tessera_api::gpunode::GpuNode;
use tessera_api::names::ANNOTATION_KEPT;

use crate::Controller;
use crate::request::{self, bounded, params};

const LOOK_FOR_NODE_EVERY: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// A GpuNode without the content of its status.
type SlimGpuNode = Object<Value, NotUsed>;

#[derive(Debug, PartialEq)]
enum Step {
    None,
    /// Takes its Node off its owners.
    Free,
    /// Looks whether the Node is gone, and then takes the GPUs out of the status.
    Follow,
    /// Gives it to its Node, or deletes it if that is gone.
    HandBack,
}

fn next_step(gpu_node: &SlimGpuNode) -> Step {
    // An empty list of uses is a setting: it turns the node off.
    let is_set = |(name, value): (&String, &Value)| !value.is_null() && (name == "uses" || *value != json!([]));
    let has_settings = gpu_node.spec.as_object().into_iter().flatten().any(is_set);
    let is_owned = gpu_node.owner_references().iter().any(|owner| owner.kind == "Node");
    if is_owned {
        return if has_settings { Step::Free } else { Step::None };
    }
    let was_freed_here = gpu_node.annotations().contains_key(ANNOTATION_KEPT);
    if was_freed_here && !has_settings { Step::HandBack } else { Step::Follow }
}

fn api(controller: &Controller) -> Api<SlimGpuNode> {
    Api::all_with(controller.client.clone(), &ApiResource::erase::<GpuNode>(&()))
}

async fn reconcile(gpu_node: Arc<SlimGpuNode>, controller: Arc<Controller>) -> request::Result<Action> {
    let api = api(&controller);
    let name = gpu_node.name_any();
    let version = gpu_node.resource_version();
    let nodes = Api::<Node>::all(controller.client.clone());
    let mut owners = gpu_node.owner_references().to_vec();
    let kept = match next_step(&gpu_node) {
        Step::None => return Ok(Action::await_change()),
        Step::Follow => {
            let asked = name.clone();
            if gpu_node.status.is_some()
                && !controller.planner.ask(move |scheduler, _| scheduler.has_node(&asked)).await
                && bounded(nodes.get_metadata_opt(&name)).await?.is_none()
            {
                let patch = json!({"metadata": {"resourceVersion": version}, "status": null});
                bounded(api.patch_status(&name, &params(), &Patch::Merge(patch))).await?;
            }
            return Ok(Action::requeue(LOOK_FOR_NODE_EVERY));
        }
        Step::Free => {
            owners.retain(|owner| owner.kind != "Node");
            Some("true")
        }
        Step::HandBack => {
            let Some(node) = bounded(nodes.get_opt(&name)).await? else {
                let unchanged = Preconditions { resource_version: version, uid: None };
                bounded(api.delete(&name, &DeleteParams::default().preconditions(unchanged))).await?;
                return Ok(Action::await_change());
            };
            owners.extend(node.owner_ref(&()));
            None
        }
    };
    let metadata =
        json!({"resourceVersion": version, "ownerReferences": owners, "annotations": {ANNOTATION_KEPT: kept}});
    bounded(api.patch(&name, &params(), &Patch::Merge(json!({"metadata": metadata})))).await?;
    Ok(Action::await_change())
}

fn retry(gpu_node: Arc<SlimGpuNode>, error: &request::Error, _: Arc<Controller>) -> Action {
    if !error.is_outdated() {
        tracing::warn!(node = gpu_node.name_any(), "keeping a GpuNode's settings: {error}");
    }
    Action::requeue(RETRY_AFTER)
}

pub async fn keep(controller: Arc<Controller>) {
    let kind = ApiResource::erase::<GpuNode>(&());
    let results = kube::runtime::Controller::new_with(api(&controller), Default::default(), kind)
        .run(reconcile, retry, controller);
    results.for_each(async |result| request::log_failed_watch("gpunodes", result)).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gpu_node_with_settings_outlives_its_node() {
        let owned = json!({"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "u"}]});
        let kept = json!({"annotations": {ANNOTATION_KEPT: "true"}});
        for (metadata, spec, step) in [
            (&owned, json!({"cordoned": []}), Step::None),
            (&owned, json!({"uses": []}), Step::Free),
            (&owned, json!({"cordoned": ["gpu-0000-1a-00-0"]}), Step::Free),
            (&kept, json!({"gpus": [{"gpu": "a", "exclude": true}]}), Step::Follow),
            (&kept, json!({}), Step::HandBack),
            // An administrator has made this one.
            (&json!({}), json!({}), Step::Follow),
        ] {
            let gpu_node =
                serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": {"gpus": []}})).unwrap();
            assert_eq!(next_step(&gpu_node), step, "{metadata} {spec}");
        }
    }
}
