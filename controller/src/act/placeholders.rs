//! Makes and removes placeholder pods, each with a claim that it owns.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Resource;
use kube::api::{DeleteParams, PostParams};
use serde_json::{Value, json};
use tessera_allocator::requests::{one_of, request};
use tessera_api::names::{CLASS_GPU, LABEL_PLACEHOLDER};
use tessera_api::pods::require;
use tessera_scheduler::Placeholder;

use crate::Controller;
use crate::request::{self, bounded, unless_gone};

/// The chart's class, which is below ordinary pods and above those that autoscalers ignore.
const PRIORITY_CLASS: &str = "tessera-placeholder";

/// If it does get a GPU, while no controller runs, it ends at once.
fn pod(placeholder: &Placeholder, image: &str, pull_secrets: &[String]) -> Value {
    let mut spec = json!(placeholder.rules.as_spec());
    let resources = &placeholder.resources;
    let requests = json!({"cpu": format!("{}m", resources.cpu_millis), "memory": resources.memory_bytes.to_string()});
    spec["containers"] = json!([{
        "name": "placeholder",
        "image": image,
        "command": ["tessera-controller", "--version"],
        "resources": {"requests": requests},
        "securityContext": {
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }]);
    if placeholder.gpus > 0 {
        spec["containers"][0]["resources"]["claims"] = json!([{"name": "gpu"}]);
        spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": placeholder.name}]);
    }
    if !placeholder.avoided.is_empty() {
        let elsewhere = json!({"key": "kubernetes.io/hostname", "operator": "NotIn", "values": *placeholder.avoided});
        require(&mut spec, "matchExpressions", elsewhere);
    }
    if let Some((label, value)) = &placeholder.domain {
        require(&mut spec, "matchExpressions", json!({"key": label, "operator": "In", "values": [value]}));
    }
    spec["imagePullSecrets"] = pull_secrets.iter().map(|name| json!({"name": name})).collect();
    spec["restartPolicy"] = "Never".into();
    spec["priorityClassName"] = PRIORITY_CLASS.into();
    spec["automountServiceAccountToken"] = false.into();
    json!({"metadata": {"name": placeholder.name, "labels": {LABEL_PLACEHOLDER: "true"}}, "spec": spec})
}

async fn create_with_claim(controller: &Controller, placeholder: &Placeholder) -> anyhow::Result<()> {
    let image = controller.placeholder_image.as_deref().unwrap_or_default();
    let pod: Pod = serde_json::from_value(pod(placeholder, image, &controller.options.image_pull_secrets))?;
    let pod = bounded(controller.own().create(&PostParams::default(), &pod)).await?;
    if placeholder.gpus == 0 {
        return Ok(());
    }
    let models = Vec::from_iter(&placeholder.models);
    let by_model = (!models.is_empty()).then(|| one_of("productName", &models));
    let selectors = Vec::from_iter(by_model.iter().chain(&placeholder.selector).map(String::as_str));
    let owners = [pod.controller_owner_ref(&())];
    let claim: ResourceClaim = serde_json::from_value(json!({
        "metadata": {"name": placeholder.name, "labels": pod.metadata.labels, "ownerReferences": owners},
        "spec": {"devices": request(CLASS_GPU, placeholder.gpus.try_into()?, &selectors)},
    }))?;
    bounded(controller.own().create(&PostParams::default(), &claim)).await?;
    Ok(())
}

pub async fn create(controller: &Controller, placeholder: &Placeholder) -> anyhow::Result<()> {
    if let Err(error) = create_with_claim(controller, placeholder).await {
        // A pod that has ended, or that has no claim, would stand in the way of the next try.
        delete(controller, &placeholder.name).await?;
        return Err(error);
    }
    tracing::info!(pod = placeholder.name, "made a placeholder");
    Ok(())
}

pub async fn delete(controller: &Controller, name: &str) -> request::Result<()> {
    unless_gone(bounded(controller.own::<Pod>().delete(name, &DeleteParams::default())).await)
}
