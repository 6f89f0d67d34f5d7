//! What is repaired on a timer. Each reconciler compares what is with what should be, and asks again if nothing
//! changed.

pub mod budgets;
pub mod evictions;
pub mod faults;
mod gangs;
mod guests;
mod placeholders;
mod reservations;
pub mod statuses;
mod templates;
pub mod untranslated;
mod unused;

use std::time::{Duration, Instant};

use self::evictions::Evictions;
use self::faults::Faults;
use self::guests::Guests;
use self::untranslated::Untranslated;
use crate::cluster::{Cluster, News};
use crate::effect::Effect;
use crate::leader::LeaderState;

const EVERY: Duration = Duration::from_secs(1);

/// What the reconcilers must know that a standby keeps too.
#[derive(Default)]
pub struct Reconcilers {
    pub evictions: Evictions,
    pub faults: Faults,
    pub untranslated: Untranslated,
    pub partial_lists: statuses::BoundPods,
    guests: Guests,
    last_run: Option<Instant>,
}

impl Reconcilers {
    pub fn run(&mut self, cluster: &mut Cluster, leader: Option<&mut LeaderState>, now: Instant) {
        let is_due = self.last_run.is_none_or(|last| now - last >= EVERY);
        if is_due {
            self.last_run = Some(now);
            cluster.cache.departures.prune(now);
            cluster.expire_assumed_holders(now);
            for node in cluster.cache.nodes.expire_heartbeats(cluster.settings.heartbeat_limit, now) {
                tracing::warn!(node = &*node, "the plugin stopped reporting, so the node gets no new claims");
                cluster.stale_nodes.insert(node);
            }
        }
        cluster.sync();
        let Some(leader) = leader else {
            cluster.news = News::default();
            return;
        };
        cluster.learn_from_bound_pods();
        if is_due {
            let fences = cluster.admission.lock().ledger.due_for_fence(now);
            leader.effects.extend(fences.into_iter().map(Effect::Fence));
            unused::collect(cluster, leader, now);
            templates::collect(cluster, leader, now);
            placeholders::sync(cluster, leader, now);
            self.untranslated.repair(leader, now);
            self.partial_lists.repair(leader, now);
            self.evictions.evict(cluster, leader, now);
            self.faults.evict(cluster, leader, now);
            self.guests.evict(self.untranslated.pods(), cluster, leader, now);
            reservations::review(cluster, leader, now);
            gangs::review(cluster, leader, now);
            budgets::write_statuses(cluster, leader, now);
            leader.prune_cooldowns(now);
        }
        leader.catch_up(cluster, now);
        leader.effects.extend(cluster.holders.due(&cluster.cache.nodes, now).into_iter().map(Effect::SyncHolder));
    }
}
