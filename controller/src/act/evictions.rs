//! Evicts users' pods.

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::{EvictParams, Patch, PostParams};
use serde_json::json;
use tessera_api::names::ANNOTATION_GANG_EVICTED;
use tessera_api::pods::only_this_pod;
use tessera_scheduler::{Evictions, Outcome, Version};

use crate::Controller;
use crate::request::{self, api, bounded, params};

async fn send_eviction(controller: &Controller, pod: &Version, params: &PostParams) -> request::Result<()> {
    let eviction = EvictParams { delete_options: Some(only_this_pod(&pod.uid)), post_options: params.clone() };
    let pods = api::<Pod>(&controller.evicting_client, &pod.key);
    bounded(pods.evict(pod.key.name(), &eviction)).await?;
    Ok(())
}

fn report_refusal(controller: &Controller, pod: &Version, error: &request::Error) {
    if error.is_answer() && !error.is_outdated() {
        controller.planner.complete(Outcome::EvictionRefused(pod.clone(), error.to_string()));
    }
}

/// Does what an eviction does, without asking the pod's disruption budget.
async fn delete(controller: &Controller, pod: &Version) -> request::Result<()> {
    let pods = api::<Pod>(&controller.client, &pod.key);
    let condition = json!({
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "PreemptionByScheduler",
        "message": "Tessera: the GPUs that this pod or its team has borrowed are needed back",
        "lastTransitionTime": Timestamp::now().strftime("%FT%TZ").to_string(),
    });
    let patch = Patch::Strategic(json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}));
    bounded(pods.patch_status(pod.key.name(), &params(), &patch)).await?;
    bounded(pods.delete(pod.key.name(), &only_this_pod(&pod.uid))).await?;
    Ok(())
}

async fn remove(controller: &Controller, pod: &Version, overrides_budgets: bool) -> request::Result<()> {
    let removed = match send_eviction(controller, pod, &PostParams::default()).await {
        Err(error) if overrides_budgets && error.is_about_disruption_budgets() => delete(controller, pod).await,
        answer => answer,
    };
    removed.inspect_err(|error| report_refusal(controller, pod, error))?;
    tracing::warn!(pod = %pod.key, "evicted");
    controller.metrics.evictions.inc();
    Ok(())
}

pub async fn evict(controller: &Controller, pod: &Version) -> request::Result<()> {
    remove(controller, pod, false).await
}

/// Fails if the API server would not let one of the victims go.
async fn try_out(controller: &Controller, evictions: &Evictions) -> anyhow::Result<()> {
    let dry_run = PostParams { dry_run: true, ..Default::default() };
    for victim in &evictions.victims {
        let Err(error) = send_eviction(controller, victim, &dry_run).await else { continue };
        let will_be_deleted = evictions.overridden.contains(victim) && error.is_about_disruption_budgets();
        if !error.is_outdated() && !will_be_deleted {
            report_refusal(controller, victim, &error);
            bail!("trying the eviction of pod {}: {error}", victim.key);
        }
    }
    Ok(())
}

async fn mark(controller: &Controller, pod: &Version) -> request::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid, "annotations": {ANNOTATION_GANG_EVICTED: pod.uid}}}));
    let pods = api::<Pod>(&controller.client, &pod.key);
    request::unless_gone(bounded(pods.patch_metadata(pod.key.name(), &params(), &patch)).await)
}

/// Asks about all victims before it evicts any. One that has gone by itself is as good as evicted.
pub async fn evict_together(controller: &Controller, evictions: &Evictions) -> anyhow::Result<()> {
    if evictions.victims.len() > 1 {
        try_out(controller, evictions).await?;
    }
    for pod in &evictions.marks {
        ensure!(controller.leadership.is_leader(), "pod {} is not marked, since the Lease is lost", pod.key);
        mark(controller, pod).await.with_context(|| format!("marking pod {}", pod.key))?;
    }
    for victim in &evictions.victims {
        ensure!(controller.leadership.is_leader(), "pod {} is not evicted, since the Lease is lost", victim.key);
        match remove(controller, victim, evictions.overridden.contains(victim)).await {
            Ok(()) if evictions.preemptor.is_some() => {
                controller.metrics.preemptions.inc();
            }
            Ok(()) => {}
            Err(error) if error.is_outdated() => tracing::debug!("evicting pod {}: {error}", victim.key),
            Err(error) => bail!("evicting pod {}: {error}", victim.key),
        }
    }
    Ok(())
}
