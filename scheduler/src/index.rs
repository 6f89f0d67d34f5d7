//! A map from one key to a set of values, which forgets a key with its last value.

use std::borrow::Borrow;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};

/// Most keys have one value, for which a set would take several times the memory.
enum Values<V> {
    One(V),
    Many(Box<FxHashSet<V>>),
}

pub struct Index<K, V>(FxHashMap<K, Values<V>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Index(FxHashMap::default())
    }
}

impl<K: Hash + Eq, V: Hash + Eq + Clone> Index<K, V> {
    /// Adds `value` under `key`, or removes it.
    pub fn set(&mut self, key: K, value: &V, present: bool) {
        if present { self.add(key, value) } else { self.remove(&key, value) }
    }

    fn add(&mut self, key: K, value: &V) {
        match self.0.entry(key) {
            Entry::Vacant(entry) => {
                entry.insert(Values::One(value.clone()));
            }
            Entry::Occupied(mut entry) => match entry.get_mut() {
                Values::One(only) if only == value => {}
                Values::One(only) => {
                    let both = FxHashSet::from_iter([only.clone(), value.clone()]);
                    entry.insert(Values::Many(Box::new(both)));
                }
                Values::Many(values) => {
                    values.insert(value.clone());
                }
            },
        }
    }

    fn remove(&mut self, key: &K, value: &V) {
        let was_last = match self.0.get_mut(key) {
            None => false,
            Some(Values::One(only)) => only == value,
            Some(Values::Many(values)) => {
                let was_present = values.remove(value);
                was_present && values.is_empty()
            }
        };
        if was_last {
            self.0.remove(key);
        }
    }

    pub fn get<'a, Q: Hash + Eq + ?Sized>(&'a self, key: &Q) -> impl Iterator<Item = &'a V> + use<'a, Q, K, V>
    where
        K: Borrow<Q>,
    {
        let (one, many) = match self.0.get(key) {
            None => (None, None),
            Some(Values::One(only)) => (Some(only), None),
            Some(Values::Many(values)) => (None, Some(values.iter())),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }

    pub fn count<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> usize
    where
        K: Borrow<Q>,
    {
        match self.0.get(key) {
            None => 0,
            Some(Values::One(_)) => 1,
            Some(Values::Many(values)) => values.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_holds_what_a_set_of_pairs_would() {
        let mut rng = StdRng::seed_from_u64(1);
        let mut index = Index::default();
        let mut pairs = BTreeSet::new();
        for _ in 0..2000 {
            let key = rng.random_range(0..2);
            let value = rng.random_range(0..3);
            let present = rng.random_bool(0.4);
            index.set(key, &value, present);
            if present {
                pairs.insert((key, value));
            } else {
                pairs.remove(&(key, value));
            }
            let expected = BTreeSet::from_iter(pairs.iter().filter(|pair| pair.0 == key).map(|pair| &pair.1));
            assert_eq!(BTreeSet::from_iter(index.get(&key)), expected);
            assert_eq!((index.count(&key), index.is_empty()), (expected.len(), pairs.is_empty()));
        }
    }
}
