//! Feeds watch events into a [`World`].

use std::collections::HashSet;
use std::time::Instant;

use kube::Resource;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::Event;

use super::{Key, Observed, World};

/// Turns one kind's watch events into changes of the world. After a new listing it removes what has gone meanwhile.
#[derive(Default)]
pub struct Feed {
    known: HashSet<Key>,
    unconfirmed: HashSet<Key>,
}

impl Feed {
    /// Returns whether a listing is complete. An object that cannot be read is logged and passed over.
    pub fn event<K: Observed + Resource>(
        &mut self,
        world: &mut World,
        event: Event<DeserializeGuard<K>>,
        now: Instant,
    ) -> bool {
        match event {
            Event::Init => self.unconfirmed.extend(self.known.drain()),
            Event::Apply(object) | Event::InitApply(object) => {
                let key = Key::of(object.meta());
                self.unconfirmed.remove(&key);
                self.known.insert(key.clone());
                match object.0 {
                    Ok(object) => object.apply(world, key, now),
                    Err(error) => tracing::warn!("passing over {key}: {error}"),
                }
            }
            Event::Delete(object) => {
                let key = Key::of(object.meta());
                self.known.remove(&key);
                K::remove(world, &key, now);
            }
            Event::InitDone => {
                for key in std::mem::take(&mut self.unconfirmed) {
                    K::remove(world, &key, now);
                }
                return true;
            }
        }
        false
    }
}
