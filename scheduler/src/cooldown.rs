//! Keeps a request from being repeated while its result may still be on the way.

use std::hash::Hash;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

/// For each key, when its request may be made again.
pub struct Cooldown<K> {
    length: Duration,
    until: FxHashMap<K, Instant>,
}

impl<K: Hash + Eq + Clone> Cooldown<K> {
    pub fn new(length: Duration) -> Cooldown<K> {
        Cooldown { length, until: FxHashMap::default() }
    }

    /// Whether no cooldown is running for `key`.
    pub fn is_over(&self, key: &K, now: Instant) -> bool {
        self.until(key, now).is_none()
    }

    /// Starts the cooldown for `key`, unless one is running.
    pub fn start(&mut self, key: &K, now: Instant) {
        if self.is_over(key, now) {
            self.until.insert(key.clone(), now + self.length);
        }
    }

    /// The end of the cooldown for `key`, if one is running.
    pub fn until(&self, key: &K, now: Instant) -> Option<Instant> {
        self.until.get(key).copied().filter(|until| now < *until)
    }

    /// The start of the cooldown for `key`, if one is running.
    pub fn since(&self, key: &K, now: Instant) -> Option<Instant> {
        self.until(key, now).map(|until| until - self.length)
    }

    pub fn prune(&mut self, now: Instant) {
        self.until.retain(|_, until| now < *until);
    }
}
