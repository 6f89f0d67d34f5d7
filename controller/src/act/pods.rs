//! Writes to users' pods.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use k8s_openapi::api::core::v1::{Pod, PreferredSchedulingTerm};
use kube::Client;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tessera_api::names::{CONTROLLER, GATE};
use tessera_api::pods::eviction;
use tessera_scheduler::{Outcome, Version};

use crate::Controller;
use crate::request::{self, api, bounded, params};

/// Takes Tessera's gate off, and returns the pod's new version. `steer` replaces its preferred node affinity.
pub async fn ungate(client: &Client, pod: &Version, steer: Option<&[PreferredSchedulingTerm]>) -> request::Result<u64> {
    let mut spec = json!({"schedulingGates": [{"$patch": "delete", "name": GATE}]});
    if let Some(terms) = steer {
        spec["affinity"] = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}});
    }
    let patch = Patch::Strategic(json!({"metadata": {"uid": pod.uid}, "spec": spec}));
    let patched = bounded(api::<Pod>(client, &pod.key).patch_metadata(pod.key.name(), &params(), &patch)).await?;
    Ok(Version::of(&patched.metadata).number)
}

/// Tells the scheduler of a refusal.
async fn send_eviction(controller: &Controller, pod: &Version, params: &PostParams) -> request::Result<()> {
    let eviction = eviction(pod.key.name(), &pod.uid);
    let pods = api::<Pod>(&controller.client, &pod.key);
    let answer = bounded(pods.create_subresource::<_, Value>("eviction", pod.key.name(), params, &eviction)).await;
    if let Err(error) = &answer
        && error.is_answer()
        && !error.is_outdated()
    {
        controller.planner.complete(Outcome::EvictionRefused(pod.clone(), error.to_string()));
    }
    answer.map(drop)
}

pub async fn evict(controller: &Controller, pod: &Version) -> request::Result<()> {
    send_eviction(controller, pod, &PostParams::default()).await?;
    tracing::warn!(pod = %pod.key, "evicted");
    controller.metrics.evictions.inc();
    Ok(())
}

/// Asks about all victims before it evicts any. One that has gone by itself is as good as evicted.
pub async fn preempt(controller: &Controller, victims: &[Version]) -> anyhow::Result<()> {
    if victims.len() > 1 {
        let dry_run = PostParams { dry_run: true, ..Default::default() };
        for victim in victims {
            match send_eviction(controller, victim, &dry_run).await {
                Err(error) if !error.is_outdated() => bail!("trying the eviction of pod {}: {error}", victim.key),
                _ => {}
            }
        }
    }
    for victim in victims {
        ensure!(controller.leadership.is_leader(), "pod {} is not evicted, since the Lease is lost", victim.key);
        match evict(controller, victim).await {
            Ok(()) => drop(controller.metrics.preemptions.inc()),
            Err(error) if error.is_outdated() => tracing::debug!("evicting pod {}: {error}", victim.key),
            Err(error) => bail!("evicting pod {}: {error}", victim.key),
        }
    }
    Ok(())
}

/// Writes the claim of each of the pod's templates into its status.
pub async fn list_claims(client: &Client, pod: &Version, claims: &BTreeMap<String, String>) -> request::Result<()> {
    let statuses =
        Value::from_iter(claims.iter().map(|(name, claim)| json!({"name": name, "resourceClaimName": claim})));
    let patch = Patch::Apply(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"uid": pod.uid},
        "status": {"resourceClaimStatuses": statuses},
    }));
    let params = PatchParams::apply(CONTROLLER).force();
    bounded(api::<Pod>(client, &pod.key).patch_status(pod.key.name(), &params, &patch)).await?;
    tracing::info!(pod = %pod.key, "completed the list of its claims");
    Ok(())
}
