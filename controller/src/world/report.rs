//! The state of the fleet and the queue, for metrics.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tessera_allocator::Reason;
use tessera_allocator::capacity::Capacity;

use super::World;
use super::pods::Gate;

pub struct NodeReport {
    pub name: String,
    pub online: bool,
    pub models: BTreeMap<String, Capacity>,
}

impl World {
    pub fn node_reports(&self) -> Vec<NodeReport> {
        let report = |node: &tessera_allocator::Node| {
            let mut models: BTreeMap<String, Capacity> = BTreeMap::new();
            for (position, gpu) in node.gpus().iter().enumerate() {
                *models.entry(gpu.product_name.clone()).or_default() += node.capacity_of(position);
            }
            NodeReport { name: node.name.clone(), online: node.offline.is_none(), models }
        };
        self.allocator.fleet.nodes().map(report).collect()
    }

    /// For each obstacle, how many claims wait and for how long the oldest has. The usual one is always there.
    pub fn waiting(&self, now: Instant) -> BTreeMap<Reason, (usize, Duration)> {
        let mut waiting = BTreeMap::from([(Reason::Busy, (0, Duration::ZERO))]);
        for waiter in self.queue.values().filter(|waiter| waiter.wishes.gate != Gate::Others) {
            let (reason, claims) = match (waiter.told.as_ref().map(|told| told.reason), self.claims_of(waiter)) {
                (Some(reason), Some(claims)) => (reason, claims.unallocated.len()),
                (None, Some(_)) => continue,
                (_, None) => (Reason::NoClaim, usize::from(!waiter.in_flight)),
            };
            if claims > 0 {
                let (count, longest) = waiting.entry(reason).or_default();
                (*count, *longest) = (*count + claims, (*longest).max(now - waiter.since));
            }
        }
        waiting
    }
}
