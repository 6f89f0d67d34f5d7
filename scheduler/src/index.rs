//! A map from one key to a set of values, which forgets a key with its last value.

use std::borrow::Borrow;
use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};

pub struct Index<K, V>(FxHashMap<K, FxHashSet<V>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Index(FxHashMap::default())
    }
}

impl<K: Hash + Eq, V: Hash + Eq + Clone> Index<K, V> {
    /// Adds `value` under `key`, or removes it.
    pub fn set(&mut self, key: K, value: &V, present: bool) {
        if present {
            self.0.entry(key).or_default().insert(value.clone());
        } else if let Some(values) = self.0.get_mut(&key) {
            values.remove(value);
            if values.is_empty() {
                self.0.remove(&key);
            }
        }
    }

    pub fn get<'a, Q: Hash + Eq + ?Sized>(&'a self, key: &Q) -> impl Iterator<Item = &'a V> + use<'a, Q, K, V>
    where
        K: Borrow<Q>,
    {
        self.0.get(key).into_iter().flatten()
    }

    pub fn count<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> usize
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map_or(0, FxHashSet::len)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
