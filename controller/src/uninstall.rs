//! The chart's pre-delete hook.
//!
//! Without the plugin, pods that hold claims hang in Terminating; without holders, carved GPUs look free. So it
//! refuses while pods hold GPUs. Otherwise each step removes the cause of what the next one cleans up.

use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use kube::api::{Api, DeleteParams, ListParams, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::json;
use tessera_api::device_id::DeviceId;
use tessera_api::legacy::Ask;
use tessera_api::names::{CONTROLLER, DRIVER, LABEL_HEARTBEAT, LABEL_HOLDER, LABEL_PLACEHOLDER, PLUGIN, WEBHOOKS};
use tessera_api::pods::is_gated;
use tessera_runtime::listing::list;

use crate::act::{params, refusal, ungate};
use crate::settings::Release;
use crate::world::{Key, Version};

const NAMED: usize = 20;

fn is_in_use(claim: &ResourceClaim) -> bool {
    let status = claim.status.iter().filter(|status| status.reserved_for.as_ref().is_some_and(|it| !it.is_empty()));
    let mut results =
        status.flat_map(|it| &it.allocation).flat_map(|it| &it.devices).flat_map(|it| it.results.iter().flatten());
    results.any(|result| result.driver == DRIVER && result.device.parse::<DeviceId>().is_ok())
}

fn done<T>(result: kube::Result<T>) -> kube::Result<()> {
    if refusal(&result) == Some(404) { Ok(()) } else { result.map(drop) }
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
    let (all, delete) = (ListParams::default, DeleteParams::default());
    let in_use = list(&Api::all(client.clone()), all(), |it| Some(it).filter(is_in_use)).await?;
    let names: Vec<String> = in_use.iter().take(NAMED).map(|claim| Key::of(&claim.metadata).to_string()).collect();
    let more = if in_use.len() > NAMED { ", ..." } else { "" };
    ensure!(
        in_use.is_empty(),
        "{} claims hold GPUs: {}{more}. Delete their pods, then uninstall again.",
        in_use.len(),
        names.join(", ")
    );

    done(Api::<MutatingWebhookConfiguration>::all(client.clone()).delete(WEBHOOKS, &delete).await)?;
    done(Api::<ValidatingWebhookConfiguration>::all(client.clone()).delete(WEBHOOKS, &delete).await)?;

    let none = Patch::Merge(json!({"spec": {"replicas": 0}}));
    done(Api::<Deployment>::namespaced(client.clone(), &namespace).patch_scale(CONTROLLER, &params(), &none).await)?;
    wait_for_pods(&client, &namespace, CONTROLLER).await?;

    let gated = |pod: &Pod| pod.spec.as_ref().is_some_and(is_gated);
    for pod in list(&Api::all(client.clone()), all().fields("spec.nodeName="), |it| Some(it).filter(gated)).await? {
        done(ungate(&client, &Version::of(Key::of(&pod.metadata), &pod.metadata)).await)?;
    }
    Api::<ResourceClaim>::namespaced(client.clone(), &namespace)
        .delete_collection(&delete, &all().labels(LABEL_HOLDER))
        .await?;
    Api::<Pod>::namespaced(client.clone(), &namespace)
        .delete_collection(&delete, &all().labels(LABEL_PLACEHOLDER))
        .await?;
    let translated = |it: ResourceClaimTemplate| Ask::of_template(&it.name_any()).map(|_| Key::of(&it.metadata));
    for key in list(&Api::all(client.clone()), all(), translated).await? {
        done(
            Api::<ResourceClaimTemplate>::namespaced(client.clone(), key.namespace()).delete(key.name(), &delete).await,
        )?;
    }

    // A plugin that still ran would make its heartbeat again.
    done(Api::<DaemonSet>::namespaced(client.clone(), &namespace).delete(PLUGIN, &delete).await)?;
    wait_for_pods(&client, &namespace, PLUGIN).await?;
    // Applying nothing in the plugin's name takes away the labels and annotations that it set.
    let nodes = Api::<Node>::all(client.clone());
    let marked =
        |it: Node| it.managed_fields().iter().any(|it| it.manager.as_deref() == Some(PLUGIN)).then(|| it.name_any());
    for name in list(&nodes, all(), marked).await? {
        let nothing = Patch::Apply(json!({"apiVersion": "v1", "kind": "Node"}));
        done(nodes.patch_metadata(&name, &PatchParams::apply(PLUGIN), &nothing).await)?;
    }
    Api::<Lease>::namespaced(client, &namespace).delete_collection(&delete, &all().labels(LABEL_HEARTBEAT)).await?;
    Ok(())
}
