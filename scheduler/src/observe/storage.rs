//! The kinds that the filters on volumes read.

use std::time::Instant;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::{CSIDriver, CSINode, CSIStorageCapacity, StorageClass, VolumeAttachment};

use super::Observed;
use crate::Scheduler;
use crate::cache::storage::Storage;
use crate::changes::Changes;
use crate::object::Key;

/// A kind that [`Storage`] keeps.
trait Stored: kube::Resource {
    /// Stores or removes an object, and returns whether a filter could notice that.
    fn store(storage: &mut Storage, key: &Key, object: Option<&Self>) -> bool;
}

fn set<K: Stored>(scheduler: &mut Scheduler, key: &Key, object: Option<&K>) {
    let has_changed = K::store(&mut scheduler.cluster.cache.storage, key, object);
    if has_changed {
        scheduler.cluster.news.changes |= Changes::STORAGE;
    }
}

macro_rules! stored {
    ($kind:ty, $store:expr) => {
        impl Stored for $kind {
            fn store(storage: &mut Storage, key: &Key, object: Option<&Self>) -> bool {
                let store: fn(&mut Storage, &Key, Option<&Self>) -> bool = $store;
                store(storage, key, object)
            }
        }

        impl Observed for $kind {
            fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
                set(scheduler, &Key::of(&self.metadata), Some(self));
            }

            fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
                set::<Self>(scheduler, key, None);
            }
        }
    };
}

stored!(PersistentVolumeClaim, Storage::set_claim);
stored!(CSIStorageCapacity, Storage::set_capacity);
stored!(PersistentVolume, |storage, key, volume| storage.set_volume(key.name(), volume));
stored!(StorageClass, |storage, key, class| storage.set_class(key.name(), class));
stored!(CSINode, |storage, key, drivers| storage.set_limits(key.name(), drivers));
stored!(VolumeAttachment, |storage, key, attachment| storage.set_attachment(key.name(), attachment));
stored!(CSIDriver, |storage, key, driver| {
    storage.set_driver(key.name(), driver.is_some_and(|driver| driver.spec.storage_capacity == Some(true)))
});
