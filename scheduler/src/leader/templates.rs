//! Makes the templates that translated and one-line pods name, and notes when each was last needed.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::cache::ClusterCache;
use crate::cache::pod::Pending;
use crate::effect::Effect;
use crate::object::Key;

const CREATE_AGAIN_AFTER: Duration = Duration::from_secs(2);
const CREATE_AFTER_REFUSAL: Duration = Duration::from_secs(10);

struct Creation {
    again_from: Instant,
    /// What the API server said.
    refusal: Option<String>,
}

#[derive(Default)]
pub struct Templates {
    creations: FxHashMap<Key, Creation>,
    pub last_needed: FxHashMap<Key, Instant>,
    /// When unused templates were last looked for.
    pub last_collected: Option<Instant>,
}

impl Templates {
    /// The effects that make the templates which a waiting pod names and which do not exist.
    pub fn create_missing(&mut self, pending: &Pending, cache: &ClusterCache, now: Instant) -> Vec<Effect> {
        let mut effects = Vec::new();
        for (key, template) in &pending.templates {
            self.last_needed.insert(key.clone(), now);
            if cache.templates.contains(key) {
                self.creations.remove(key);
                continue;
            }
            let creation = self.creations.entry(key.clone()).or_insert(Creation { again_from: now, refusal: None });
            if creation.again_from <= now {
                creation.again_from = now + CREATE_AGAIN_AFTER;
                effects.push(Effect::CreateTemplate(key.clone(), template.clone()));
            }
        }
        effects
    }

    pub fn note_refusal(&mut self, key: Key, answer: String, now: Instant) {
        self.creations.insert(key, Creation { again_from: now + CREATE_AFTER_REFUSAL, refusal: Some(answer) });
    }

    /// Forgets the creations that have been due for `age` with no pod asking again.
    pub fn forget_creations(&mut self, age: Duration, now: Instant) {
        self.creations.retain(|_, creation| now < creation.again_from + age);
    }

    /// Why one of the pod's templates could not be made.
    pub fn refusal(&self, pending: &Pending) -> Option<&str> {
        pending.templates.iter().find_map(|(key, _)| self.creations.get(key)?.refusal.as_deref())
    }
}
