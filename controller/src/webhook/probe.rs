//! Finds out whether the API server reaches the webhooks. They fail open, so nothing else would show that it does not.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::PostParams;
use serde_json::json;
use tessera_allocator::requests::share;

use crate::Controller;
use crate::request::bounded;

const TRY_EVERY: Duration = Duration::from_secs(30);
const LOOK_FOR_LEAD_EVERY: Duration = Duration::from_secs(2);

/// Tries a claim that the webhooks refuse, as a dry run.
async fn is_reviewed(controller: &Controller) -> anyhow::Result<bool> {
    let claim =
        json!({"metadata": {"name": "tessera-probe"}, "spec": {"devices": share(json!({"memory": "none"}), &[])}});
    let dry_run = PostParams { dry_run: true, field_manager: None };
    match bounded(controller.own::<ResourceClaim>().create(&dry_run, &serde_json::from_value(claim)?)).await {
        Ok(_) => Ok(false),
        Err(error) if error.is_refusal() && error.to_string().contains("check.tessera.dev") => Ok(true),
        Err(error) => Err(error.into()),
    }
}

pub async fn run(controller: Arc<Controller>) {
    let reachable = &controller.metrics.webhooks_reachable;
    loop {
        if !controller.leadership.is_leader() {
            *reachable.lock() = None;
            tokio::time::sleep(LOOK_FOR_LEAD_EVERY).await;
            continue;
        }
        match is_reviewed(&controller).await {
            Ok(is_reviewed) => {
                if !is_reviewed {
                    tracing::warn!("the API server does not reach the webhooks; run `kubectl gpu doctor`");
                }
                *reachable.lock() = Some(is_reviewed);
            }
            Err(error) => tracing::warn!("trying the webhooks: {error:#}"),
        }
        tokio::time::sleep(TRY_EVERY).await;
    }
}
