//! The kinds of object that a [`World`] follows.

use std::time::Instant;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice};
use kube::Resource;
use tessera_api::gpunode::GpuNode;
use tessera_api::names::{LABEL_HEARTBEAT, LABEL_PUBLISHED, LABEL_TRANSLATE};

use super::{Key, World};

/// A kind of object that the world follows.
pub trait Observed {
    fn apply(&self, world: &mut World, key: Key, now: Instant);
    fn remove(world: &mut World, key: &Key, now: Instant);
}

/// The scheduler reads from an object what a world is told by its caller: the key, and that it has `label`.
fn completed<K: Resource + Clone>(object: &K, key: &Key, label: Option<&str>) -> K {
    let mut object = object.clone();
    let metadata = object.meta_mut();
    metadata.namespace = Some(key.namespace().into());
    metadata.name = Some(key.name().into());
    if let Some(label) = label {
        metadata.labels.get_or_insert_default().insert(label.into(), "true".into());
    }
    object
}

/// Takes a kind, and the label by which callers select the objects of it that they pass in.
macro_rules! observed {
    ($kind:ty, $label:expr) => {
        impl Observed for $kind {
            fn apply(&self, world: &mut World, key: Key, now: Instant) {
                world.scheduler.observe(&completed(self, &key, $label), now);
            }

            fn remove(world: &mut World, key: &Key, now: Instant) {
                world.scheduler.forget::<$kind>(&key.0, now);
            }
        }
    };
}

observed!(DeviceClass, None);
observed!(GpuNode, None);
observed!(Lease, Some(LABEL_HEARTBEAT));
observed!(Namespace, Some(LABEL_TRANSLATE));
observed!(Node, None);
observed!(Pod, None);
observed!(ResourceClaim, None);
observed!(ResourceClaimTemplate, None);
observed!(ResourceQuota, None);
observed!(ResourceSlice, Some(LABEL_PUBLISHED));
