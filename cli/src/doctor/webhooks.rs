//! Tries the webhooks with dry runs.

use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::PostParams;
use serde_json::json;
use tessera_allocator::requests::share;
use tessera_api::gpunode::Check;
use tessera_api::names::WEBHOOKS;
use tessera_api::pods::is_gated;

use super::not_tried;
use super::smoke::pod;
use crate::cluster::{Cluster, said};

/// One of the schedulers whose pods the controller gates.
fn served_scheduler(controller: &PodSpec) -> Option<&str> {
    let mut words =
        controller.containers.iter().flat_map(|container| container.command.iter().chain(&container.args).flatten());
    words.find_map(|word| word.strip_prefix("--schedulers=")?.split(',').next())
}

/// What the API server needs to reach this controller.
fn advice(controller: &PodSpec) -> String {
    let mut ports = controller.containers.iter().flat_map(|container| container.ports.iter().flatten());
    let port = ports.find(|port| port.name.as_deref() == Some("webhooks")).map_or(9443, |port| port.container_port);
    let mut flags = controller.containers.iter().flat_map(|container| container.args.iter().flatten());
    let mut advice = format!("have the controller running, and its port {port} open to the API server");
    if flags.any(|flag| flag.starts_with("--webhook-client-ca")) {
        advice += ", which must have a client certificate from authentication.webhookClientCA";
    }
    advice
}

fn is_denied_by_tessera(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    status.message.contains("tessera.dev") && status.message.contains("denied")
}

async fn try_webhooks(cluster: &Cluster, controller: &PodSpec) -> anyhow::Result<Check> {
    let mutating = cluster.all::<MutatingWebhookConfiguration>().get_opt(WEBHOOKS).await.map_err(said)?;
    let validating = cluster.all::<ValidatingWebhookConfiguration>().get_opt(WEBHOOKS).await.map_err(said)?;
    if mutating.is_none() || validating.is_none() {
        return Ok(Check::error(
            "webhooks",
            "they are not registered",
            "run `helm upgrade` with your values and controller.replicas above 0",
        ));
    }
    let namespace = if cluster.namespace == cluster.own_namespace { "default" } else { &cluster.namespace };
    let dry_run = PostParams { dry_run: true, field_manager: None };
    let mut trial = pod("tessera-doctor", "none");
    trial["spec"]["schedulerName"] = served_scheduler(controller).into();
    let admitted =
        cluster.within::<Pod>(namespace).create(&dry_run, &serde_json::from_value(trial)?).await.map_err(said)?;
    let gated = admitted.spec.as_ref().is_some_and(is_gated);
    let bad =
        json!({"metadata": {"name": "tessera-doctor"}, "spec": {"devices": share(json!({"memory": "none"}), &[])}});
    let created = cluster.within::<ResourceClaim>(namespace).create(&dry_run, &serde_json::from_value(bad)?).await;
    let refused = match created {
        Ok(_) => false,
        Err(error) if is_denied_by_tessera(&error) => true,
        Err(error) => return Err(said(error)),
    };
    if gated && refused {
        return Ok(Check::ok("webhooks", "a trial pod was gated, and a bad claim refused"));
    }
    let message = "the API server does not reach them, so pods are neither packed nor translated";
    Ok(Check::error("webhooks", message, advice(controller)))
}

pub async fn check(cluster: &Cluster, controller: &PodSpec) -> Check {
    try_webhooks(cluster, controller).await.unwrap_or_else(|error| not_tried("webhooks", &error))
}
