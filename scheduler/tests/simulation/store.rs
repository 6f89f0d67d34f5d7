//! The objects of one kind, and the watches on them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use kube::{Resource, ResourceExt};
use tessera_scheduler::Key;

use crate::world::{World, trace};

/// An object as it is now, or `None` if it is gone.
pub type Change<K> = (Key, Option<Rc<K>>);

pub struct Store<K> {
    objects: RefCell<BTreeMap<Key, Rc<K>>>,
    /// By UID, when each object that is gone was removed.
    removals: RefCell<BTreeMap<String, Duration>>,
    watches: RefCell<Vec<UnboundedSender<Timed<K>>>>,
}

impl<K> Default for Store<K> {
    fn default() -> Store<K> {
        Store { objects: RefCell::default(), removals: RefCell::default(), watches: RefCell::default() }
    }
}

impl<K: Resource + Clone> Store<K> {
    pub fn get(&self, key: &Key) -> Option<Rc<K>> {
        self.objects.borrow().get(key).cloned()
    }

    pub fn all(&self) -> Vec<Rc<K>> {
        self.objects.borrow().values().cloned().collect()
    }

    pub fn removed_at(&self, uid: &str) -> Option<Duration> {
        self.removals.borrow().get(uid).copied()
    }

    fn publish(&self, world: &World, change: Change<K>) {
        let time = world.clock.elapsed();
        self.watches.borrow_mut().retain(|watch| watch.unbounded_send((time, change.clone())).is_ok());
    }

    /// Stores the object with a new version, and with a UID if it is new.
    pub fn put(&self, world: &World, mut object: K) -> Rc<K> {
        let version = world.api.next_version();
        let metadata = object.meta_mut();
        metadata.resource_version = Some(version.to_string());
        metadata.uid.get_or_insert_with(|| format!("uid-{version}"));
        let key = Key::of(metadata);
        let object = Rc::new(object);
        self.objects.borrow_mut().insert(key.clone(), object.clone());
        self.publish(world, (key, Some(object.clone())));
        object
    }

    /// Changes the object, if it exists.
    pub fn edit(&self, world: &World, key: &Key, edit: impl FnOnce(&mut K)) -> Option<Rc<K>> {
        let mut object = K::clone(&*self.get(key)?);
        edit(&mut object);
        Some(self.put(world, object))
    }

    pub fn remove(&self, world: &World, key: &Key) {
        let removed = self.objects.borrow_mut().remove(key);
        if let Some(removed) = removed {
            let uid = removed.uid().expect("a stored object has a UID");
            self.removals.borrow_mut().insert(uid, world.clock.elapsed());
            trace!(world, "{key} is gone");
            self.publish(world, (key.clone(), None));
        }
    }

    /// A watch on the changes from now on, which may fall behind by up to `longest_stall` milliseconds.
    pub fn watch(&self, longest_stall: u32) -> Watch<K> {
        let (sender, changes) = unbounded();
        self.watches.borrow_mut().push(sender);
        Watch { changes, longest_stall }
    }
}

/// A change, and when it was made.
type Timed<K> = (Duration, Change<K>);

pub struct Watch<K> {
    changes: UnboundedReceiver<Timed<K>>,
    longest_stall: u32,
}

impl<K> Watch<K> {
    /// The next changes. After a stall the watch may have to list again, and then misses all but the last of each object.
    pub async fn next(&mut self, world: &World) -> Vec<Change<K>> {
        let (time, change) = self.changes.next().await.expect("the store outlives its watches");
        let mut changes = vec![change];
        if !world.strikes(10) {
            world.clock.sleep_until(time + world.millis(1..=20)).await;
            return changes;
        }
        world.checker.count(|tally| tally.stalled_watches += 1);
        trace!(world, "fault: a watch stalls before {}", changes[0].0);
        world.clock.sleep_until(time + world.millis(20..=self.longest_stall)).await;
        if world.chance(50) {
            while let Ok((_, change)) = self.changes.try_recv() {
                changes.push(change);
            }
            let mut seen = BTreeSet::new();
            changes.reverse();
            changes.retain(|(key, _)| seen.insert(key.clone()));
            // A listing is in the order of the names, and what has gone shows only at its end.
            changes.sort_by_key(|(key, object)| (object.is_none(), key.clone()));
        }
        changes
    }
}
