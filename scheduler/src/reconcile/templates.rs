//! Deletes the templates of Tessera's making that no pod has needed for a while.
//! A template cannot be changed, so one that is outdated is deleted as soon as no waiting pod names it.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use tessera_api::template::Template;

use crate::cluster::Cluster;
use crate::effect::Effect;
use crate::leader::LeaderState;
use crate::object::Key;

const DELETE_AFTER: Duration = Duration::from_secs(600);
const COLLECT_EVERY: Duration = Duration::from_secs(30);

pub fn collect(cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
    let templates = &mut leader.templates;
    if templates.last_collected.is_some_and(|last| now - last < COLLECT_EVERY) {
        return;
    }
    templates.last_collected = Some(now);
    templates.forget_creations(DELETE_AFTER, now);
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
