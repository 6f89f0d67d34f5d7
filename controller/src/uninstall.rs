//! The chart's pre-delete hook.
//!
//! Without the plugin, pods that hold claims hang in Terminating; without holders, carved GPUs look free. So it
//! refuses while pods hold GPUs. Otherwise each step removes the cause of what the next one cleans up.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod, Secret};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use kube::api::{Api, DeleteParams, ListParams, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::json;
use tessera_api::device_id::DeviceId;
use tessera_api::names::{
    CONTROLLER, DRIVER, LABEL_HEARTBEAT, LABEL_HOLDER, LABEL_PLACEHOLDER, LABEL_RESERVATION, PLUGIN, WEBHOOKS,
};
use tessera_api::pods::is_gated;
use tessera_api::template::Template;
use tessera_runtime::listing::list;
use tessera_scheduler::{Key, Version};

use crate::act::pods::{WithUngating, ungate};
use crate::certificates::SECRET;
use crate::request::{self, params, unless_gone};
use crate::settings::Release;

/// How many claims a refusal names.
const NAMED: usize = 20;

/// The UIDs of those for whom the claim holds GPUs.
fn consumers(claim: &ResourceClaim) -> Vec<String> {
    let Some(status) = &claim.status else { return Vec::new() };
    let devices = status.allocation.iter().flat_map(|allocation| &allocation.devices);
    let mut results = devices.flat_map(|devices| devices.results.iter().flatten());
    if !results.any(|result| result.driver == DRIVER && DeviceId::of_allocation(&result.device).is_some()) {
        return Vec::new();
    }
    status.reserved_for.iter().flatten().map(|consumer| consumer.uid.clone()).collect()
}

fn unbound() -> ListParams {
    ListParams::default().fields("spec.nodeName=")
}

/// The controller reserves a claim as it allocates it, but a pod that is not bound has nothing on any node yet.
async fn claims_in_use(client: &Client) -> kube::Result<Vec<Key>> {
    let reserved = |claim: ResourceClaim| {
        let consumers = consumers(&claim);
        (!consumers.is_empty()).then(|| (Key::of(&claim.metadata), consumers))
    };
    let mut claims = list(&Api::all(client.clone()), ListParams::default(), reserved).await?;
    let waiting = list(&Api::all(client.clone()), unbound(), |pod: Pod| pod.metadata.uid).await?;
    let waiting: HashSet<String> = waiting.into_iter().collect();
    claims.retain(|(_, consumers)| consumers.iter().any(|uid| !waiting.contains(uid)));
    Ok(claims.into_iter().map(|(key, _)| key).collect())
}

/// Takes it for a success that the object is gone.
fn done<T>(result: kube::Result<T>) -> request::Result<()> {
    unless_gone(result.map_err(request::Error::from))
}

/// Gives the pods of a program a minute to go. One on a dead node never goes, and does nothing either.
async fn wait_for_pods(client: &Client, namespace: &str, program: &str) -> kube::Result<()> {
    let running =
        ListParams::default().labels(&format!("app.kubernetes.io/name={program}")).fields("status.phase=Running");
    for _ in 0..120 {
        if Api::<Pod>::namespaced(client.clone(), namespace).list_metadata(&running).await?.items.is_empty() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}

/// Runs the hook.
pub async fn uninstall(Release { namespace }: Release) -> anyhow::Result<()> {
    let client = Client::try_default().await.context("connecting to the API server")?;
    let all = ListParams::default;
    let delete = DeleteParams::default();
    let in_use = claims_in_use(&client).await?;
    let names: Vec<String> = in_use.iter().take(NAMED).map(Key::to_string).collect();
    let more = if in_use.len() > NAMED { ", ..." } else { "" };
    ensure!(
        in_use.is_empty(),
        "These claims hold GPUs, {} in all: {}{more}. Delete their pods, then uninstall again.",
        in_use.len(),
        names.join(", ")
    );

    done(Api::<MutatingWebhookConfiguration>::all(client.clone()).delete(WEBHOOKS, &delete).await)?;
    done(Api::<ValidatingWebhookConfiguration>::all(client.clone()).delete(WEBHOOKS, &delete).await)?;

    let none = Patch::Merge(json!({"spec": {"replicas": 0}}));
    done(Api::<Deployment>::namespaced(client.clone(), &namespace).patch_scale(CONTROLLER, &params(), &none).await)?;
    wait_for_pods(&client, &namespace, CONTROLLER).await?;

    let gated = |pod: Pod| pod.spec.as_ref().is_some_and(is_gated).then(|| Version::of(&pod.metadata));
    for pod in list(&Api::all(client.clone()), unbound(), gated).await? {
        unless_gone(ungate(&client, &pod, WithUngating::default()).await)?;
    }
    Api::<ResourceClaim>::namespaced(client.clone(), &namespace)
        .delete_collection(&delete, &all().labels(LABEL_HOLDER))
        .await?;
    Api::<Pod>::namespaced(client.clone(), &namespace)
        .delete_collection(&delete, &all().labels(LABEL_PLACEHOLDER))
        .await?;
    let own = |template: ResourceClaimTemplate| {
        let is_ours = Template::of_name(&template.name_any()).is_some();
        is_ours.then(|| Key::of(&template.metadata))
    };
    for key in list(&Api::all(client.clone()), all(), own).await? {
        let templates = Api::<ResourceClaimTemplate>::namespaced(client.clone(), key.namespace());
        done(templates.delete(key.name(), &delete).await)?;
    }

    // A plugin that still ran would make its heartbeat again.
    done(Api::<DaemonSet>::namespaced(client.clone(), &namespace).delete(PLUGIN, &delete).await)?;
    wait_for_pods(&client, &namespace, PLUGIN).await?;
    // Applying nothing in the plugin's name takes away the labels and annotations that it set.
    let nodes = Api::<Node>::all(client.clone());
    let marked = |node: Node| {
        node.managed_fields().iter().any(|entry| entry.manager.as_deref() == Some(PLUGIN)).then(|| node.name_any())
    };
    for name in list(&nodes, all(), marked).await? {
        let nothing = Patch::Apply(json!({"apiVersion": "v1", "kind": "Node"}));
        done(nodes.patch_metadata(&name, &PatchParams::apply(PLUGIN), &nothing).await)?;
    }
    let leases = Api::<Lease>::namespaced(client.clone(), &namespace);
    for label in [LABEL_HEARTBEAT, LABEL_RESERVATION] {
        leases.delete_collection(&delete, &all().labels(label)).await?;
    }
    // The controller may have made these, and then a deployment tool does not take them for the chart's.
    done(leases.delete(CONTROLLER, &delete).await)?;
    done(Api::<Secret>::namespaced(client, &namespace).delete(SECRET, &delete).await)?;
    Ok(())
}
