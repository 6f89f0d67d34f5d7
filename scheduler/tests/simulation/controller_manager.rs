//! kube-controller-manager. It makes claims from templates, and frees and deletes those of pods that are gone.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, PodResourceClaimStatus};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use tessera_api::names::ANNOTATION_POD_CLAIM;
use tessera_scheduler::{Key, Version};

use crate::api;
use crate::objects::{allocation_of, claims_of, consumers, node_of};
use crate::world::{World, trace};

/// In milliseconds.
const LONGEST_STALL: u32 = 5_000;
const RESYNC_EVERY: Duration = Duration::from_secs(60);

/// Whether a pod exists in the namespace of a claim.
fn exists(world: &World, claim: &Key, pod: &str, uid: &str) -> bool {
    world.api.pods.get(&Key::new(claim.namespace(), pod)).is_some_and(|pod| pod.metadata.uid.as_deref() == Some(uid))
}

/// Returns the claims of the pod.
fn make_claims(world: &World, pod: &Pod) -> Vec<Key> {
    if let Some(claims) = claims_of(pod) {
        return claims;
    }
    let app = world.apps.of(pod);
    let owner = OwnerReference { name: pod.name_any(), uid: pod.uid().unwrap_or_default(), ..Default::default() };
    let statuses = (0..app.asks.len()).map(|entry| {
        let name = format!("{}-{}-{entry}", owner.name, owner.uid);
        let mut claim = world.apps.claim(world, &app, entry, &name);
        claim.owner_references_mut().push(owner.clone());
        claim.annotations_mut().insert(ANNOTATION_POD_CLAIM.into(), format!("gpu{entry}"));
        world.api.claims.put(world, claim);
        PodResourceClaimStatus { name: format!("gpu{entry}"), resource_claim_name: Some(name) }
    });
    let statuses = Some(statuses.collect());
    let named = world.api.pods.edit(world, &Key::of(&pod.metadata), |pod| {
        pod.status.get_or_insert_default().resource_claim_statuses = statuses;
    });
    named.and_then(|pod| claims_of(&pod)).unwrap_or_default()
}

/// A named claim that was never reserved stays allocated, as in Kubernetes.
fn sync_claim(world: &World, key: &Key) {
    let Some(claim) = world.api.claims.get(key) else { return };
    let has_lost_its_pod = consumers(&claim).iter().any(|pod| !exists(world, key, &pod.name, &pod.uid));
    let is_unused_and_deleted = consumers(&claim).is_empty() && claim.metadata.deletion_timestamp.is_some();
    if has_lost_its_pod || is_unused_and_deleted {
        trace!(world, "{key} is released");
        world.api.claims.edit(world, key, |claim| {
            let pods = claim.status.get_or_insert_default().reserved_for.get_or_insert_default();
            pods.retain(|pod| exists(world, key, &pod.name, &pod.uid));
            if pods.is_empty() {
                claim.status = None;
                claim.metadata.managed_fields = None;
                claim.metadata.finalizers = None;
            }
        });
    }
    let is_orphan = claim.owner_references().iter().any(|pod| !exists(world, key, &pod.name, &pod.uid));
    if is_orphan || claim.metadata.deletion_timestamp.is_some() {
        api::delete_claim(world, key);
    }
}

/// An allocated claim of a bound pod is reserved for it, also if someone has taken that reservation off.
fn reserve_for_bound_pod(world: &World, key: &Key) {
    let Some(claim) = world.api.claims.get(key) else { return };
    if allocation_of(&claim).is_none() || !consumers(&claim).is_empty() {
        return;
    }
    let uses_it = |pod: &Rc<Pod>| node_of(pod).is_some() && claims_of(pod).is_some_and(|claims| claims.contains(key));
    let Some(pod) = world.api.pods.all().into_iter().find(uses_it) else { return };
    let mut claim = ResourceClaim::clone(&claim);
    if api::reserve(&mut claim, &Version::of(&pod.metadata)).is_ok() {
        trace!(world, "{key} is reserved again");
        world.api.claims.put(world, claim);
    }
}

async fn follow_pods(world: Rc<World>) {
    let mut watch = world.api.pods.watch(LONGEST_STALL);
    let mut claims_by_pod: BTreeMap<Key, Vec<Key>> = BTreeMap::new();
    loop {
        for (key, _) in watch.next(&world).await {
            for claim in claims_by_pod.remove(&key).unwrap_or_default() {
                sync_claim(&world, &claim);
            }
            if let Some(pod) = world.api.pods.get(&key) {
                let claims = make_claims(&world, &pod);
                for claim in &claims {
                    reserve_for_bound_pod(&world, claim);
                }
                claims_by_pod.insert(key, claims);
            }
        }
    }
}

async fn follow_claims(world: Rc<World>) {
    let mut watch = world.api.claims.watch(LONGEST_STALL);
    loop {
        for (key, _) in watch.next(&world).await {
            sync_claim(&world, &key);
            reserve_for_bound_pod(&world, &key);
        }
    }
}

/// A watch that lists again can miss a short-lived pod, whose claims then stay reserved until this finds them.
async fn resync_claims(world: Rc<World>) {
    loop {
        world.clock.sleep(RESYNC_EVERY).await;
        for claim in world.api.claims.all() {
            sync_claim(&world, &Key::of(&claim.metadata));
        }
    }
}

pub fn start(world: &Rc<World>) {
    world.clock.spawn(follow_pods(world.clone()));
    world.clock.spawn(follow_claims(world.clone()));
    world.clock.spawn(resync_claims(world.clone()));
}
