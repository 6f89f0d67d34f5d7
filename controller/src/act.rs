//! Performs the world's actions. A write to a user's pod or claim names its UID, and a claim's version too.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, DeleteParams, Patch, PatchParams, PostParams};
use kube::{Client, Resource, ResourceExt};
use serde_json::{Value, json};
use tessera_allocator::requests::translated;
use tessera_api::names::{ANNOTATION_FENCE, CLAIM_FINALIZER, CONTROLLER, GATE, LABEL_CHECK};
use tessera_api::pods::eviction;
use tracing::Instrument;

use crate::world::{Action, ClaimWrite, Fate, GpuKey, Version};
use crate::{Controller, holders, placeholders};

const REQUEST_LIMIT: Duration = Duration::from_secs(15);
const CONFLICT_RETRIES: usize = 3;

/// Bounds a request in time.
pub async fn bounded<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(REQUEST_LIMIT, request).await.unwrap_or_else(|late| Err(kube::Error::Service(late.into())))
}

/// The HTTP status with which the API server refused a request.
pub fn refusal<T>(result: &kube::Result<T>) -> Option<u16> {
    if let Err(kube::Error::Api(status)) = result {
        Some(status.code).filter(|code| (400..500).contains(code))
    } else {
        None
    }
}

pub fn params() -> PatchParams {
    PatchParams { field_manager: Some(CONTROLLER.into()), ..Default::default() }
}

fn api<K: Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>>(
    client: &Client,
    object: &Version,
) -> Api<K> {
    Api::namespaced(client.clone(), object.key.namespace())
}

fn precondition(object: &Version) -> Value {
    json!({"uid": object.uid, "resourceVersion": object.number.to_string()})
}

/// Takes our gate off a pod and returns the pod's new version.
pub async fn ungate(client: &Client, pod: &Version) -> kube::Result<u64> {
    let patch =
        json!({"metadata": {"uid": pod.uid}, "spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]}});
    let patched =
        bounded(api::<Pod>(client, pod).patch_metadata(pod.key.name(), &params(), &Patch::Strategic(patch))).await?;
    Ok(Version::of(pod.key.clone(), &patched.metadata).number)
}

async fn set_allocation(client: &Client, claim: &Version, allocation: Value) -> kube::Result<ResourceClaim> {
    let patch = Patch::Merge(json!({"metadata": precondition(claim), "status": {"allocation": allocation}}));
    bounded(api(client, claim).patch_status(claim.key.name(), &params(), &patch)).await
}

/// Adds the finalizer, without which Kubernetes never deallocates, and then the allocation. `based_on` is set to the
/// version that the allocation was sent for.
async fn try_write(
    client: &Client,
    write: &ClaimWrite,
    mut claim: Version,
    has_finalizer: bool,
    based_on: &mut Option<u64>,
) -> kube::Result<ResourceClaim> {
    if !has_finalizer {
        let mut patch = json!({"metadata": precondition(&claim)});
        patch["metadata"]["finalizers"] = json!([CLAIM_FINALIZER]);
        let patched = bounded(api::<ResourceClaim>(client, &claim).patch_metadata(
            claim.key.name(),
            &params(),
            &Patch::Strategic(patch),
        ))
        .await?;
        claim = Version::of(claim.key, &patched.metadata);
    }
    let mut allocation = write.allocation.clone();
    allocation.allocation_timestamp = Some(Time(Timestamp::now()));
    *based_on = Some(claim.number);
    set_allocation(client, &claim, json!(allocation)).await
}

async fn write_claim(controller: &Controller, write: &ClaimWrite) -> anyhow::Result<()> {
    let (client, mut based_on) = (&controller.client, None);
    let mut written = try_write(client, write, write.claim.clone(), write.has_finalizer, &mut based_on).await;
    // kube-scheduler wakes for the same free GPU and adds its finalizer. Giving up would cost the pod its turn.
    for _ in 0..CONFLICT_RETRIES {
        if refusal(&written) != Some(409) {
            break;
        }
        let Ok(fresh) = bounded(api::<ResourceClaim>(client, &write.claim).get(write.claim.key.name())).await else {
            break;
        };
        let claim = Version::of(write.claim.key.clone(), &fresh.metadata);
        if claim.uid != write.claim.uid || fresh.status.as_ref().is_some_and(|status| status.allocation.is_some()) {
            break;
        }
        based_on = None;
        written =
            try_write(client, write, claim, fresh.finalizers().iter().any(|it| it == CLAIM_FINALIZER), &mut based_on)
                .await;
    }
    let fate = match (&written, based_on) {
        (Ok(stored), _) => Fate::Stored(stored),
        (Err(_), Some(number)) if refusal(&written).is_none() => Fate::Unknown(number),
        (Err(_), _) => Fate::Failed,
    };
    controller.update(|world, now| world.settle_write(write, fate, now));
    written.context("writing the allocation")?;
    tracing::info!("allocated");
    Ok(())
}

async fn allocate(controller: &Controller, holders: &[GpuKey], writes: &[ClaimWrite]) -> anyhow::Result<()> {
    for gpu in holders {
        holders::sync(controller, gpu).await?;
    }
    for write in writes {
        let span = tracing::info_span!(
            "claim",
            name = write.claim.key.name(),
            namespace = write.claim.key.namespace(),
            uid = &*write.claim.uid
        );
        write_claim(controller, write).instrument(span).await.with_context(|| format!("claim {}", write.claim.key))?;
    }
    Ok(())
}

async fn act(controller: &Controller, action: Action) -> anyhow::Result<()> {
    let client = &controller.client;
    match action {
        Action::Serve { pod, since, holders, writes, ungate: gated, notice } => {
            let start = Instant::now();
            let allocated = allocate(controller, &holders, &writes).await;
            if allocated.is_ok() && !writes.is_empty() {
                controller.metrics.writing.observe(start.elapsed().as_secs_f64());
                controller.metrics.waited.observe(since.elapsed().as_secs_f64());
            }
            let ungated =
                if gated && allocated.is_ok() { Some(ungate(client, &pod).await).transpose() } else { Ok(None) };
            controller.update(|world, now| {
                if allocated.is_err() {
                    // Those that were settled already have nothing left to give up.
                    writes.iter().for_each(|write| world.settle_write(write, Fate::Failed, now));
                }
                notice.filter(|_| allocated.is_ok()).into_iter().for_each(|notice| world.tell(notice));
                world.served(&pod, *ungated.as_ref().unwrap_or(&None), allocated.is_ok() && ungated.is_ok(), now);
            });
            allocated?;
            ungated.with_context(|| format!("ungating pod {}", pod.key))?;
        }
        Action::Deallocate(claims) => {
            for claim in claims {
                let cleared = set_allocation(client, &claim, Value::Null)
                    .await
                    .with_context(|| format!("deallocating claim {}", claim.key))?;
                controller.update(|world, now| world.apply_written(&cleared, now));
            }
        }
        Action::Fence(claim) => {
            let claims = api::<ResourceClaim>(client, &claim);
            let mut patch = json!({"metadata": precondition(&claim)});
            patch["metadata"]["annotations"] = json!({ANNOTATION_FENCE: claim.number.to_string()});
            // After a success or a conflict the watch brings a later version, unless the claim is gone.
            if bounded(claims.patch_metadata(claim.key.name(), &params(), &Patch::Merge(patch))).await.is_err() {
                let current = bounded(claims.get_metadata_opt(claim.key.name()))
                    .await
                    .with_context(|| format!("fencing claim {}", claim.key))?;
                if current
                    .map(|it| Version::of(claim.key.clone(), &it.metadata))
                    .is_none_or(|it| it.uid != claim.uid || it.number < claim.number)
                {
                    controller.update(|world, now| world.settle_gone(&claim, now));
                }
            }
        }
        Action::SyncHolder(gpu) => holders::sync(controller, &gpu).await?,
        Action::Evict(pod) => {
            let eviction = eviction(pod.key.name(), &pod.uid);
            let (pods, params) = (api::<Pod>(client, &pod), PostParams::default());
            let evicted = pods.create_subresource::<_, Value>("eviction", pod.key.name(), &params, &eviction);
            bounded(evicted).await.with_context(|| format!("evicting pod {}", pod.key))?;
            tracing::warn!(pod = %pod.key, "evicted");
            controller.metrics.evictions.inc();
        }
        Action::ListClaims(pod, claims) => {
            let statuses =
                Value::from_iter(claims.iter().map(|(name, claim)| json!({"name": name, "resourceClaimName": claim})));
            let patch = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"uid": pod.uid}, "status": {"resourceClaimStatuses": statuses}});
            bounded(api::<Pod>(client, &pod).patch_status(
                pod.key.name(),
                &PatchParams::apply(CONTROLLER).force(),
                &Patch::Apply(patch),
            ))
            .await
            .with_context(|| format!("listing the claims of pod {} in its status", pod.key))?;
            tracing::info!(pod = %pod.key, "completed the list of its claims");
        }
        Action::CreateTemplate(key, ask) => {
            // Admission would refuse a share over its class's ceiling here, where no user sees it. The pod is told instead.
            let labels = json!({"app.kubernetes.io/managed-by": CONTROLLER, LABEL_CHECK: "false"});
            let metadata = json!({"name": key.name(), "labels": labels});
            let template =
                serde_json::from_value(json!({"metadata": metadata, "spec": {"spec": {"devices": translated(&ask)}}}))?;
            let templates = Api::<ResourceClaimTemplate>::namespaced(client.clone(), key.namespace());
            bounded(templates.create(&PostParams::default(), &template))
                .await
                .with_context(|| format!("creating template {key}"))?;
        }
        Action::DeleteTemplate(key) => {
            let templates = Api::<ResourceClaimTemplate>::namespaced(client.clone(), key.namespace());
            bounded(templates.delete(key.name(), &DeleteParams::default()))
                .await
                .with_context(|| format!("deleting template {key}"))?;
        }
        Action::CreatePlaceholder(it) => placeholders::create(controller, &it).await.context("making a placeholder")?,
        Action::DeletePlaceholder(name) => {
            placeholders::delete(controller, &name).await.context("deleting a placeholder")?
        }
    }
    Ok(())
}

/// A failure is only logged: the world sees that nothing changed and asks again.
pub async fn perform(controller: Arc<Controller>, action: Action) {
    if let Err(error) = act(&controller, action).await {
        match error.downcast_ref() {
            Some(kube::Error::Api(status)) if [404, 409].contains(&status.code) => {
                tracing::debug!("{error:#}")
            }
            _ => tracing::warn!("{error:#}"),
        }
    }
}
