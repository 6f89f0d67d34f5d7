//! Tells a pod why it waits.

use std::time::{Duration, Instant};

use tessera_allocator::{Demand, Reason};
use tessera_api::event::Notice;

use super::planner::Refused;
use super::pods::Waiter;
use super::{World, notice};

/// An explanation is rewritten at most this often: when its reason changes, when only its figures do, and unchanged
/// so that the event does not expire.
const RETELL: [Duration; 3] = [Duration::from_secs(2), Duration::from_secs(30), Duration::from_secs(1200)];

/// The last explanation that a pod was given.
pub struct Told {
    pub reason: Reason,
    pub message: String,
    pub at: Instant,
    pub checked: Instant,
}

impl World {
    pub(super) fn refuse(
        &mut self,
        waiter: &mut Waiter,
        demand: &Demand,
        tied: Option<&str>,
        avoid: &[String],
        refused: &mut Refused,
        now: Instant,
    ) {
        // An explanation costs a look at every node, so a large fleet gets one less often.
        let every = RETELL[0] * (1 + self.allocator.fleet.len() as u32 / 250);
        if waiter.told.as_ref().is_some_and(|told| now - told.checked < every) {
            return;
        }
        let mut refusal = match refused.get_mut(demand).filter(|_| tied.is_none() && avoid.is_empty()) {
            Some(shared) => shared.get_or_insert_with(|| self.allocator.explain(demand, &[], None)).clone(),
            None => self.allocator.explain(demand, avoid, tied),
        };
        if let Some(node) = tied {
            refusal.nearest += &format!("; the pod must run on {node}, where another of its claims is allocated");
        }
        let message = match self.savings.of(&waiter.key) {
            Some((node, gpus)) => format!(
                "This pod is next on node {node}, where {gpus} GPUs are being saved for it as they become free."
            ),
            None => refusal.to_string(),
        };
        waiter.placeholder =
            tied.is_none().then(|| self.placeholder_for(demand, refusal.reason)).flatten().map(Box::new);
        self.explain(waiter, refusal.reason, message, now);
    }

    /// Tells the pod why it waits, unless it has been told too recently.
    pub(super) fn explain(&mut self, waiter: &mut Waiter, reason: Reason, message: String, now: Instant) {
        if let Some(told) = &mut waiter.told {
            told.checked = now;
            let novelty = if told.reason != reason {
                0
            } else if told.message != message {
                1
            } else {
                2
            };
            if now - told.at < RETELL[novelty] {
                return;
            }
        }
        if let Some(pod) = self.pods.get(&waiter.key) {
            let warning = reason != Reason::Unjudged;
            let told = notice(
                &pod.version,
                warning,
                if warning { "GpuPending" } else { "GpuLeftToScheduler" },
                message.clone(),
            );
            self.tell(Notice { obstacle: Some(format!("{reason:?}")), ..told });
        }
        waiter.told = Some(Told { reason, message, at: now, checked: now });
    }
}
