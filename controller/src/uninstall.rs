//! The chart's pre-delete hook.
//!
//! Without the plugin, pods that hold claims hang in Terminating; without holders, carved GPUs look free. So it
//! refuses while pods hold GPUs. Otherwise each step removes the cause of what the next one cleans up.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{Api, DeleteParams, ListParams, Patch};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::json;
use tessera_api::device_id::DeviceId;
use tessera_api::names::{CONTROLLER, DRIVER, GATE, LABEL_HEARTBEAT, LABEL_HOLDER, PLUGIN};

use crate::act::{params, refusal, ungate};
use crate::certificates::WEBHOOKS;
use crate::settings::Release;
use crate::world::{Key, Version};

const NAMED: usize = 20;

/// The objects that `keep` accepts, read a page at a time.
async fn list<K>(api: Api<K>, params: ListParams, keep: impl Fn(&K) -> bool) -> kube::Result<Vec<K>>
where
    K: Resource + Clone + Debug + DeserializeOwned,
{
    let (mut kept, mut page) = (Vec::new(), Some(params.limit(500)));
    while let Some(params) = page.take() {
        let list = api.list(&params).await?;
        kept.extend(list.items.into_iter().filter(&keep));
        page = list.metadata.continue_.filter(|token| !token.is_empty()).map(|token| params.continue_token(&token));
    }
    Ok(kept)
}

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
    let in_use = list(Api::all(client.clone()), all(), is_in_use).await?;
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

    let gated = |pod: &Pod| {
        pod.spec.iter().flat_map(|spec| spec.scheduling_gates.iter().flatten()).any(|gate| gate.name == GATE)
    };
    for pod in list(Api::all(client.clone()), all().fields("spec.nodeName="), gated).await? {
        done(ungate(&client, &Version::of(Key::of(&pod.metadata), &pod.metadata)).await)?;
    }
    Api::<ResourceClaim>::namespaced(client.clone(), &namespace)
        .delete_collection(&delete, &all().labels(LABEL_HOLDER))
        .await?;

    // A plugin that still ran would make its heartbeat again.
    done(Api::<DaemonSet>::namespaced(client.clone(), &namespace).delete(PLUGIN, &delete).await)?;
    wait_for_pods(&client, &namespace, PLUGIN).await?;
    Api::<Lease>::namespaced(client, &namespace).delete_collection(&delete, &all().labels(LABEL_HEARTBEAT)).await?;
    Ok(())
}
