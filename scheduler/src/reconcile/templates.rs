//! Makes the templates that translated and one-line pods name, and deletes those that no pod has needed for a while.
//! A template cannot be changed, so one that is outdated is deleted as soon as no waiting pod names it.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use tessera_api::template::Template;

use crate::cache::ClusterCache;
use crate::cache::pod::Pending;
use crate::cluster::Cluster;
use crate::effect::Effect;
use crate::leader::LeaderState;
use crate::object::Key;

const CREATE_AGAIN_AFTER: Duration = Duration::from_secs(2);
const CREATE_AFTER_REFUSAL: Duration = Duration::from_secs(10);
const DELETE_AFTER: Duration = Duration::from_secs(600);
const COLLECT_EVERY: Duration = Duration::from_secs(30);

struct Creation {
    again_from: Instant,
    /// What the API server said.
    refusal: Option<String>,
}

#[derive(Default)]
pub struct Templates {
    creations: FxHashMap<Key, Creation>,
    last_needed: FxHashMap<Key, Instant>,
    last_collected: Option<Instant>,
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

    /// Why one of the pod's templates could not be made.
    pub fn refusal(&self, pending: &Pending) -> Option<&str> {
        pending.templates.iter().find_map(|(key, _)| self.creations.get(key)?.refusal.as_deref())
    }
}

pub fn collect(cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
    let templates = &mut leader.templates;
    if templates.last_collected.is_some_and(|last| now - last < COLLECT_EVERY) {
        return;
    }
    templates.last_collected = Some(now);
    templates.creations.retain(|_, creation| now < creation.again_from + DELETE_AFTER);
    templates.last_needed.retain(|key, _| cluster.cache.templates.contains(key));
    let waiting = leader.queue.workloads().filter_map(|workload| cluster.cache.pods.get(&workload.order.key));
    let named = waiting.flat_map(|pod| &pod.pending).flat_map(|pending| &pending.templates);
    let in_use: FxHashSet<&Key> = named.map(|(key, _)| key).collect();
    for key in cluster.cache.templates.iter().filter(|key| Template::of_name(key.name()).is_some()) {
        let last_needed = templates.last_needed.entry(key.clone()).or_insert(now);
        if in_use.contains(key) {
            *last_needed = now;
        } else if now - *last_needed >= DELETE_AFTER || cluster.cache.outdated_templates.contains(key) {
            *last_needed = now;
            leader.effects.push(Effect::DeleteTemplate(key.clone()));
        }
    }
}
