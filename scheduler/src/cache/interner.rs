//! Lets equal values, such as the labels of a Deployment's pods, share their memory.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, Weak};

use rustc_hash::{FxBuildHasher, FxHashMap};

pub struct Interner<T: ?Sized> {
    by_hash: FxHashMap<u64, Weak<T>>,
    /// At this many entries, those that nothing uses any more are dropped.
    prune_at: usize,
}

impl<T: ?Sized> Default for Interner<T> {
    fn default() -> Self {
        Interner { by_hash: FxHashMap::default(), prune_at: 0 }
    }
}

impl<T: Hash + PartialEq + ?Sized> Interner<T> {
    pub fn intern(&mut self, value: impl Borrow<T> + Into<Arc<T>>) -> Arc<T> {
        let hash = FxBuildHasher.hash_one(value.borrow());
        if let Some(known) = self.by_hash.get(&hash).and_then(Weak::upgrade)
            && *known == *value.borrow()
        {
            return known;
        }
        if self.by_hash.len() >= self.prune_at {
            self.by_hash.retain(|_, value| value.strong_count() > 0);
            self.prune_at = 2 * self.by_hash.len() + 64;
        }
        let shared: Arc<T> = value.into();
        self.by_hash.insert(hash, Arc::downgrade(&shared));
        shared
    }
}
