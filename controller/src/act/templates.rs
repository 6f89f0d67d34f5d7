//! Makes and removes the templates that translated and one-line pods name.

use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use kube::api::{DeleteParams, PostParams};
use serde_json::json;
use tessera_allocator::requests;
use tessera_api::names::{ANNOTATION_TEMPLATE, CONTROLLER, LABEL_CHECK};
use tessera_api::template::Template;
use tessera_scheduler::{Key, Outcome};

use crate::Controller;
use crate::request::{self, api, bounded, unless_gone};

pub async fn create(controller: &Controller, key: &Key, template: &Template) -> anyhow::Result<()> {
    // Admission would refuse a share over its class's ceiling here, where no user sees it. The pod is told instead.
    let labels = json!({"app.kubernetes.io/managed-by": CONTROLLER, LABEL_CHECK: "false"});
    let template: ResourceClaimTemplate = serde_json::from_value(json!({
        "metadata": {"name": key.name(), "labels": labels},
        "spec": {"metadata": {"annotations": {ANNOTATION_TEMPLATE: key.name()}}, "spec": {"devices": requests::of_template(template)}},
    }))?;
    let created = bounded(api(&controller.client, key).create(&PostParams::default(), &template)).await;
    if let Err(error) = &created
        && error.is_refusal()
        && !error.is_already_exists()
    {
        controller.planner.complete(Outcome::TemplateRefused(key.clone(), error.to_string()));
    }
    created?;
    Ok(())
}

pub async fn delete(controller: &Controller, key: &Key) -> request::Result<()> {
    let templates = api::<ResourceClaimTemplate>(&controller.client, key);
    unless_gone(bounded(templates.delete(key.name(), &DeleteParams::default())).await)
}
