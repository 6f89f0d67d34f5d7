//! Creates the placeholder pods that waiting pods and gangs ask for, and deletes the others.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::cluster::Cluster;
use crate::effect::Effect;
use crate::leader::LeaderState;
use crate::placeholder::Placeholder;

/// Each stands for all pods with the same rules, models, CPU and memory, and brings up one node at a time.
const MAX_PLACEHOLDERS: usize = 8;
/// For all gangs together.
const MAX_FOR_GANGS: usize = 256;

pub fn sync(cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
    let existing = &cluster.cache.placeholders;
    if !cluster.settings.placeholders && existing.is_empty() && leader.gangs.is_empty() {
        return;
    }
    let reports = leader.queue.workloads().filter_map(|workload| Some((&workload.order, workload.refusal.as_ref()?)));
    let mut asked =
        Vec::from_iter(reports.filter_map(|(order, refusal)| Some((order, refusal.report.placeholder.as_ref()?))));
    asked.sort_by_key(|(order, _)| *order);
    let mut wanted: BTreeMap<&String, &Placeholder> = BTreeMap::new();
    for (_, placeholder) in asked {
        if wanted.len() < MAX_PLACEHOLDERS {
            wanted.entry(&placeholder.name).or_insert(placeholder);
        }
    }
    let for_gangs = leader.gangs.values().flat_map(|gang| &gang.placeholders).take(MAX_FOR_GANGS);
    wanted.extend(for_gangs.map(|placeholder| (&placeholder.name, placeholder)));
    for (name, placeholder) in wanted.iter().filter(|(name, _)| !existing.contains(**name)) {
        if leader.own_objects.is_over(name, now) {
            leader.own_objects.start(name, now);
            leader.effects.push(Effect::CreatePlaceholder((*placeholder).clone()));
        }
    }
    for name in existing.iter().filter(|name| !wanted.contains_key(name)) {
        if leader.own_objects.is_over(name, now) {
            leader.own_objects.start(name, now);
            leader.effects.push(Effect::DeletePlaceholder(name.clone()));
        }
    }
}
