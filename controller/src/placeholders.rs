//! Makes and removes placeholder pods, each with a claim that it owns.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Resource;
use kube::api::{Api, DeleteParams, PostParams};
use serde_json::{Value, json};
use tessera_allocator::requests::{one_of, request};
use tessera_api::names::{CLASS_GPU, LABEL_PLACEHOLDER};

use crate::Controller;
use crate::act::{bounded, refusal};
use crate::world::Placeholder;

/// The chart's class, which is below ordinary pods and above those that autoscalers ignore.
const PRIORITY_CLASS: &str = "tessera-placeholder";

/// If it does get a GPU, while no controller runs, it ends at once.
fn pod(it: &Placeholder, image: &str) -> Value {
    let mut spec = json!(it.rules.as_spec());
    let requests =
        json!({"cpu": format!("{}m", it.resources.cpu_millis), "memory": it.resources.memory_bytes.to_string()});
    spec["containers"] = json!([{
        "name": "placeholder",
        "image": image,
        "command": ["tessera-controller", "--version"],
        "resources": {"requests": requests, "claims": [{"name": "gpu"}]},
        "securityContext": {
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }]);
    spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": it.name}]);
    (spec["restartPolicy"], spec["priorityClassName"]) = ("Never".into(), PRIORITY_CLASS.into());
    spec["automountServiceAccountToken"] = false.into();
    json!({"metadata": {"name": it.name, "labels": {LABEL_PLACEHOLDER: "true"}}, "spec": spec})
}

pub async fn create(controller: &Controller, it: &Placeholder) -> anyhow::Result<()> {
    let (client, settings) = (&controller.client, &controller.settings);
    let new = serde_json::from_value(pod(it, settings.rules.placeholder_image.as_deref().unwrap_or_default()))?;
    let create = async {
        let pod = bounded(
            Api::<Pod>::namespaced(client.clone(), &settings.release.namespace).create(&PostParams::default(), &new),
        )
        .await?;
        let selector = Some(one_of("productName", &Vec::from_iter(&it.models))).filter(|_| !it.models.is_empty());
        let metadata =
            json!({"name": it.name, "labels": pod.metadata.labels, "ownerReferences": [pod.controller_owner_ref(&())]});
        let claim =
            json!({"metadata": metadata, "spec": {"devices": request(CLASS_GPU, 1, selector.as_deref().as_slice())}});
        let claims = Api::<ResourceClaim>::namespaced(client.clone(), &settings.release.namespace);
        anyhow::Ok(bounded(claims.create(&PostParams::default(), &serde_json::from_value(claim)?)).await?)
    };
    // A pod that has ended, or that has no claim, would stand in the way of the next try.
    if let Err(error) = create.await {
        return delete(controller, &it.name).await.and(Err(error));
    }
    tracing::info!(pod = it.name, "made a placeholder");
    Ok(())
}

pub async fn delete(controller: &Controller, name: &str) -> anyhow::Result<()> {
    let pods = Api::<Pod>::namespaced(controller.client.clone(), &controller.settings.release.namespace);
    let deleted = bounded(pods.delete(name, &DeleteParams::default())).await;
    if refusal(&deleted) == Some(404) { Ok(()) } else { Ok(deleted.map(drop)?) }
}
