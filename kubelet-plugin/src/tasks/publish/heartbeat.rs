//! A Lease by which the controller knows that a claim sent here will be prepared.
//!
//! The kubelet retries a failed prepare only after a minute or more. So the Lease is renewed only while the kubelet
//! knows the plugin, and a plugin that stops takes its `renewTime` away. It also carries the report on loans.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, Patch, PatchParams};
use tessera_api::lending::Report;
use tessera_api::names::{ANNOTATION_LENDING, LABEL_HEARTBEAT, PLUGIN, object_name};
use tokio::time::{sleep, timeout};

use crate::plugin::Plugin;

const EVERY: Duration = Duration::from_secs(8);
const SHORTEST_GAP: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(1);

fn lease(plugin: &Plugin) -> (Api<Lease>, String) {
    (Api::default_namespaced(plugin.client.clone()), object_name(&plugin.settings.node, "plugin"))
}

/// Renews the Lease for as long as `node` gives its owner.
pub async fn renew(plugin: Arc<Plugin>, node: impl Fn() -> Option<OwnerReference>) {
    let (api, name) = lease(&plugin);
    let mut report_changed = plugin.loans.subscribe();
    loop {
        let Some(owner) = node() else {
            sleep(RETRY / 10).await;
            continue;
        };
        report_changed.mark_unchanged();
        let mut report = plugin.loans.report();
        report.is_switched_off = !plugin.options.lend;
        let annotation = [(ANNOTATION_LENDING.into(), serde_json::json!(report).to_string())];
        let metadata = ObjectMeta {
            annotations: if report == Report::default() { None } else { Some(annotation.into()) },
            name: Some(name.clone()),
            labels: Some([(LABEL_HEARTBEAT.into(), "true".into())].into()),
            owner_references: Some(vec![owner]),
            ..Default::default()
        };
        let holder_identity = Some(plugin.settings.node.clone());
        let renew_time = Some(MicroTime(Timestamp::now()));
        let lease = Patch::Apply(Lease {
            metadata,
            spec: Some(LeaseSpec { holder_identity, renew_time, ..Default::default() }),
        });
        match timeout(EVERY, api.patch(&name, &PatchParams::apply(PLUGIN).force(), &lease)).await {
            Ok(Ok(_)) => {
                sleep(SHORTEST_GAP).await;
                tokio::select! {
                    () = sleep(EVERY - SHORTEST_GAP) => {}
                    Ok(()) = report_changed.changed() => {}
                }
            }
            failed => {
                tracing::warn!("renewing the heartbeat: {failed:?}");
                sleep(RETRY).await;
            }
        }
    }
}

/// Says that the plugin is stopping. If that fails, the controller notices later that the heartbeat has expired.
pub async fn stop(plugin: &Plugin) {
    let (api, name) = lease(plugin);
    let patch = Patch::Merge(serde_json::json!({"spec": {"renewTime": null}}));
    match timeout(RETRY, api.patch(&name, &PatchParams::default(), &patch)).await {
        Ok(Ok(_)) => {}
        // A node without GPUs has none.
        Ok(Err(kube::Error::Api(status))) if status.is_not_found() => {}
        Ok(Err(error)) => tracing::warn!("ending the heartbeat, which will expire instead: {error}"),
        Err(late) => tracing::warn!("ending the heartbeat, which will expire instead: {late}"),
    }
}
