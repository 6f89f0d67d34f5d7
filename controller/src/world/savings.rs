//! Saves GPUs for pods that would otherwise starve, since each freed GPU would go to the next small pod.
//!
//! A saved GPU takes no new work and has a holder claim. It is given back when its pod is placed or gone, when a
//! pod of higher priority needs the saving, or after a deadline.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tessera_allocator::Demand;

use super::pods::Waiter;
use super::{Key, World};

/// One node in this many may have GPUs saved at a time, and always at least one.
const NODES_PER_SAVING: usize = 8;
const RECONSIDER: Duration = Duration::from_secs(5);

struct Saving {
    pod: Key,
    claims: Vec<Key>,
    priority: i32,
    gpus: Vec<String>,
    until: Instant,
}

/// By node.
#[derive(Default)]
pub struct Savings(HashMap<String, Saving>);

impl Savings {
    pub fn gpus_on(&self, node: &str) -> &[String] {
        self.0.get(node).map_or(&[], |saving| &saving.gpus)
    }

    /// The node and the number of GPUs that are being saved for a pod.
    pub fn of(&self, pod: &Key) -> Option<(&String, usize)> {
        self.0.iter().find(|(_, saving)| saving.pod == *pod).map(|(node, saving)| (node, saving.gpus.len()))
    }

    /// The nodes whose saved GPUs a pod may take: its own, and those saved for a lower priority.
    pub fn nodes_open_to(&self, pod: &Key, priority: i32) -> Vec<String> {
        self.0.iter().filter(|(_, it)| it.pod == *pod || it.priority < priority).map(|(node, _)| node.clone()).collect()
    }

    /// Whether the GPU is being saved for a pod that `claim` does not belong to.
    pub fn keeps_from(&self, node: &str, gpu: &String, claim: &Key) -> bool {
        self.0.get(node).is_some_and(|saving| saving.gpus.contains(gpu) && !saving.claims.contains(claim))
    }
}

impl World {
    pub(super) fn stop_saving(&mut self, pod: &Key) {
        if let Some(node) = self.savings.of(pod).map(|(node, _)| node.clone()) {
            self.savings.0.remove(&node);
            self.refresh_node(&node);
        }
    }

    /// Starts, keeps or ends the saving for a pod that has just been refused.
    pub(super) fn consider_saving(
        &mut self,
        waiter: &mut Waiter,
        priority: i32,
        demand: &Demand,
        claims: &[Key],
        avoid: &[String],
        now: Instant,
    ) {
        let (after, length) =
            (Duration::from_secs(self.rules.save_after_seconds), Duration::from_secs(self.rules.save_for_seconds));
        if let Some((node, saving)) = self.savings.0.iter().find(|(_, saving)| saving.pod == waiter.key) {
            // With its GPUs all free the pod waits for something else, such as CPU, that saving does not bring.
            let in_vain = self.allocator.fleet.node(node).is_none_or(|node| {
                let mut saved = node.gpus().iter().zip(&node.usage).filter(|(gpu, _)| saving.gpus.contains(&gpu.name));
                let sick = saved.clone().any(|(gpu, _)| gpu.unhealthy.is_some());
                sick || node.offline.is_some()
                    || demand.rules.check(node).is_err()
                    || saved.all(|(_, usage)| usage.is_free())
            });
            if now >= saving.until || in_vain {
                // Others get the GPUs for as long as they were kept from them.
                waiter.save_from = Some(now + after.max(length - saving.until.saturating_duration_since(now)));
                self.stop_saving(&waiter.key);
            }
            return;
        }
        if after.is_zero() || now < *waiter.save_from.get_or_insert(now + after) {
            return;
        }
        if self.savings.0.len() >= (self.allocator.fleet.len() / NODES_PER_SAVING).max(1) {
            let lowest = self.savings.0.values().filter(|it| it.priority < priority).min_by_key(|it| it.priority);
            let waiting_helps = waiter.told.as_ref().is_some_and(|told| told.reason.waiting_helps());
            let Some(pod) = lowest.filter(|_| waiting_helps).map(|saving| saving.pod.clone()) else { return };
            self.stop_saving(&pod);
        }
        waiter.save_from = Some(now + RECONSIDER);
        let Some(chosen) = self.allocator.choose_saving(demand, avoid) else { return };
        let Some(node) = self.allocator.fleet.node(&chosen.node) else { return };
        let gpus = chosen.members().map(|gpu| node.gpus()[gpu].name.clone()).collect();
        tracing::info!(pod = %waiter.key, node = chosen.node, "saving GPUs");
        let saving = Saving { pod: waiter.key.clone(), claims: claims.to_vec(), priority, gpus, until: now + length };
        self.savings.0.insert(chosen.node.clone(), saving);
        self.refresh_node(&chosen.node);
        waiter.told = None;
    }
}
