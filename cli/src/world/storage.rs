//! Reads the kinds that the filters on volumes need.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod, Volume};
use k8s_openapi::api::storage::v1::{CSIDriver, CSINode, CSIStorageCapacity, StorageClass, VolumeAttachment};
use kube::ResourceExt;
use kube::api::ListParams;
use tessera_scheduler::Key;

use super::{Access, Purpose, Reader};

/// What exists in the cluster, for judging the claims that a manifest would create.
#[derive(Default)]
pub struct Storage {
    /// Only those in the namespaces of the pods that were asked about.
    pub claims: BTreeSet<Key>,
    pub volumes: BTreeSet<String>,
    pub classes: BTreeMap<String, StorageClass>,
}

/// Whether a volume is claimed, or is a disk that counts against a node's limit.
fn needs_storage(volume: &Volume) -> bool {
    volume.persistent_volume_claim.is_some()
        || volume.ephemeral.is_some()
        || volume.aws_elastic_block_store.is_some()
        || volume.gce_persistent_disk.is_some()
        || volume.azure_disk.is_some()
}

/// A driver that reports its capacity has room nowhere if the reports are missing, so it is shown only after them.
async fn capacities(reader: &Reader<'_>) -> anyhow::Result<()> {
    let what = "the room for new volumes";
    let access = reader.optional::<CSIStorageCapacity>(ListParams::default(), what, |_| ()).await?;
    if access == Access::Read {
        reader.optional::<CSIDriver>(ListParams::default(), what, |_| ()).await?;
    }
    Ok(())
}

pub(super) async fn read(reader: &Reader<'_>, pods: &[&Pod]) -> anyhow::Result<(Access, Storage)> {
    let mut storage = Storage::default();
    let mut volumes = pods.iter().flat_map(|pod| &pod.spec).flat_map(|spec| spec.volumes.iter().flatten());
    if reader.purpose == Purpose::Placing && !volumes.any(needs_storage) {
        return Ok((Access::NotNeeded, storage));
    }
    let all = ListParams::default;
    let what = "the pod's volumes";
    let accesses = tokio::try_join!(
        reader.optional(all(), what, |claim: &PersistentVolumeClaim| {
            if pods.iter().any(|pod| pod.metadata.namespace == claim.metadata.namespace) {
                storage.claims.insert(Key::of(&claim.metadata));
            }
        }),
        reader.optional(all(), what, |volume: &PersistentVolume| {
            storage.volumes.insert(volume.name_any());
        }),
        reader.optional(all(), what, |class: &StorageClass| {
            storage.classes.insert(class.name_any(), class.clone());
        }),
    )?;
    if accesses != (Access::Read, Access::Read, Access::Read) {
        return Ok((Access::Forbidden, storage));
    }
    tokio::try_join!(
        capacities(reader),
        reader.optional::<CSINode>(all(), "how many volumes a node can attach", |_| ()),
        reader.optional::<VolumeAttachment>(all(), "volumes that are attached with no pod", |_| ()),
    )?;
    Ok((Access::Read, storage))
}
