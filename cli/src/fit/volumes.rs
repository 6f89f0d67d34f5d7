//! The volumes that a manifest would create, as they would be when its pod is scheduled. Nothing here does I/O.

use std::time::Instant;

use anyhow::Context;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec, Pod, Volume};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use kube::core::ObjectMeta;
use tessera_scheduler::Key;

use crate::manifests::{Manifest, typed};
use crate::world::{Access, Storage, World};

const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
const BETA_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";

/// The storage objects of a file. Where the cluster has one of the same name, that one counts.
#[derive(Default)]
pub struct Declared {
    claims: Vec<PersistentVolumeClaim>,
    volumes: Vec<PersistentVolume>,
    classes: Vec<StorageClass>,
}

impl Declared {
    /// `namespace` is for the claims that name none.
    pub fn of(manifests: &[Manifest], namespace: &str) -> anyhow::Result<Declared> {
        let mut declared = Declared::default();
        for manifest in manifests {
            let object = || manifest.object.clone();
            let title = || format!("{}/{}", manifest.kind(), manifest.name());
            match manifest.kind() {
                "PersistentVolumeClaim" => declared.claims.push(typed(object()).with_context(title)?),
                "PersistentVolume" => declared.volumes.push(typed(object()).with_context(title)?),
                "StorageClass" => declared.classes.push(typed(object()).with_context(title)?),
                _ => {}
            }
        }
        for claim in &mut declared.claims {
            claim.metadata.namespace.get_or_insert_with(|| namespace.into());
        }
        Ok(declared)
    }

    fn create_volumes_and_classes(&self, world: &mut World) {
        for volume in self.volumes.iter().filter(|volume| !world.storage.volumes.contains(&volume.name_any())) {
            let mut volume = volume.clone();
            volume.status.get_or_insert_default().phase = Some("Available".into());
            world.scheduler.observe(&volume, Instant::now());
        }
        for class in &self.classes {
            let class = world.storage.classes.entry(class.name_any()).or_insert_with(|| class.clone());
            world.scheduler.observe(class, Instant::now());
        }
    }
}

/// Gives a new claim the class that it is annotated with, or the default one if it names none, as admission does.
fn set_class(metadata: Option<&ObjectMeta>, spec: &mut PersistentVolumeClaimSpec, storage: &Storage) {
    let is_default =
        |class: &&StorageClass| class.annotations().get(DEFAULT_CLASS).is_some_and(|value| value == "true");
    let default = storage.classes.values().filter(is_default).max_by_key(|class| class.creation_timestamp());
    let annotated = metadata.and_then(|metadata| metadata.annotations.as_ref()?.get(BETA_CLASS).cloned());
    spec.storage_class_name = annotated.or(spec.storage_class_name.take()).or(default.map(ResourceExt::name_any));
}

/// Whether the claim's volume is chosen together with its pod's node.
fn binds_late(spec: &PersistentVolumeClaimSpec, storage: &Storage) -> bool {
    let class = spec.storage_class_name.as_ref().and_then(|name| storage.classes.get(name));
    spec.volume_name.is_none()
        && class.is_some_and(|class| class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"))
}

/// Makes one of the pod's volumes ready to be judged. Returns whether it can be.
fn prepare_one(volume: &mut Volume, namespace: &str, declared: &Declared, world: &mut World) -> bool {
    if let Some(template) = volume.ephemeral.as_mut().and_then(|source| source.volume_claim_template.as_mut()) {
        set_class(template.metadata.as_ref(), &mut template.spec, &world.storage);
        return binds_late(&template.spec, &world.storage);
    }
    let Some(source) = &volume.persistent_volume_claim else { return true };
    let key = Key::new(namespace, &source.claim_name);
    if world.storage.claims.contains(&key) {
        return true;
    }
    // The scheduler says so if a claim is in neither place.
    let Some(mut claim) = declared.claims.iter().find(|claim| Key::of(&claim.metadata) == key).cloned() else {
        return true;
    };
    let spec = claim.spec.get_or_insert_default();
    if spec.volume_name.is_some() {
        claim.annotations_mut().insert(BIND_COMPLETED.into(), "yes".into());
    } else {
        set_class(Some(&claim.metadata), spec, &world.storage);
        if !binds_late(spec, &world.storage) {
            return false;
        }
    }
    world.scheduler.observe(&claim, Instant::now());
    true
}

/// Shows the scheduler what the file would create, and takes from the pod the volumes that cannot be judged.
pub fn prepare(pod: &mut Pod, declared: &Declared, world: &mut World) {
    let namespace = pod.namespace().unwrap_or_default();
    let Some(volumes) = pod.spec.as_mut().and_then(|spec| spec.volumes.as_mut()) else { return };
    if world.volumes == Access::Forbidden {
        volumes.retain(|volume| volume.persistent_volume_claim.is_none() && volume.ephemeral.is_none());
        return;
    }
    declared.create_volumes_and_classes(world);
    for mut volume in std::mem::take(volumes) {
        let can_be_judged = prepare_one(&mut volume, &namespace, declared, world);
        if can_be_judged {
            volumes.push(volume);
        } else {
            world.notes.push(format!(
                "Not judged: volume {}. Its claim does not exist yet and has no StorageClass that waits for the pod, so \
                 whether and where it gets a volume is not known.",
                volume.name
            ));
        }
    }
}
