//! The interface of version 0.1, as a facade over [`Scheduler`]. The controller itself does not use it.
//!
//! [`Action`] cannot gain variants, so a caller hears nothing of steering, of `reservedFor`, of the records of
//! reservations, or of templates that no [`Ask`](tessera_api::legacy::Ask) describes. Nor does it feed in volumes.

mod feed;
mod observed;
mod types;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::api::resource::v1::ResourceClaim;
use tessera_allocator::policy::Policy;
use tessera_allocator::{Catalog, Reason};
use tessera_api::event::PodEvent;
use tessera_scheduler::{
    Effect, Failure, Force, Holder, NodeReport, Obstacle, Outcome, Scheduler, Serve, Turn, WriteOutcome, Writer,
};

pub use self::feed::Feed;
pub use self::observed::Observed;
pub use self::types::{Action, ClaimWrite, Fate, GpuKey, Key, Placeholder, Version};
use crate::settings::{Options, Rules};

/// More of the caller's events than this are dropped, oldest first.
const MAX_POD_EVENTS: usize = 20_000;

/// Everything that a controller knows, and every decision that it makes.
pub struct World {
    scheduler: Scheduler,
    /// The effects that have yet to be taken as actions.
    planned: Vec<Effect>,
    /// The `Serve` actions under way, by pod UID.
    serving: HashMap<Arc<str>, Serve>,
    pod_events: VecDeque<PodEvent>,
}

impl World {
    /// `namespace` is the controller's own.
    pub fn new(namespace: String, rules: Rules) -> World {
        // Version 0.1 keeps no gate on a pod that cannot fit, leaves pods on a faulty GPU, and knows neither
        // preemption nor gangs.
        let options = Options {
            gate_costly_pods: false,
            health_evict: tessera_scheduler::FaultEviction::Off,
            preemption: tessera_scheduler::Preemption::Off,
            ..Options::default()
        };
        let mut settings = rules.for_scheduler(&namespace, &options);
        settings.gang_keys = tessera_scheduler::GangKeys::None;
        settings.moves = tessera_scheduler::Moves::None;
        World {
            scheduler: Scheduler::new(settings),
            planned: Vec::new(),
            serving: HashMap::new(),
            pod_events: VecDeque::new(),
        }
    }

    /// The same world under another placement policy, for comparisons. It must not have seen a node yet.
    pub fn with_policy(mut self, policy: Policy) -> World {
        self.scheduler.set_policy(policy);
        self
    }

    /// Decides what to do next. Only the leader calls this.
    pub fn plan(&mut self, now: Instant) {
        self.scheduler.lead(now);
        self.scheduler.reconcile(now);
        while self.scheduler.schedule_one(now) != Turn::Idle {}
        self.scheduler.reconcile(now);
        for effect in self.scheduler.take_effects() {
            match effect {
                // No action asks the caller to read a claim, so what it has shown is taken to be current.
                Effect::Confirm(mismatch) => self.scheduler.complete(Outcome::Confirmed(mismatch), now),
                other => self.planned.push(other),
            }
        }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        for effect in self.planned.drain(..).chain(self.scheduler.take_effects()) {
            if let Effect::Serve(serve) = &effect {
                self.serving.insert(serve.pod.uid.clone(), serve.clone());
            }
            actions.extend(Action::of(effect));
        }
        actions
    }

    /// A catalog of the cluster's classes.
    pub fn classes(&self) -> Catalog {
        self.scheduler.admission().classes()
    }

    /// Whether allocations are being written.
    pub fn is_busy(&self) -> bool {
        self.scheduler.is_serving()
    }

    /// Queues an event.
    pub fn tell(&mut self, event: PodEvent) {
        if self.pod_events.len() == MAX_POD_EVENTS {
            self.pod_events.pop_front();
        }
        self.pod_events.push_back(event);
    }

    pub fn take_notice(&mut self) -> Option<PodEvent> {
        self.scheduler.take_event().map(|event| event.pod_event).or_else(|| self.pod_events.pop_front())
    }

    /// Whether a new pod should get the gate.
    pub fn wants_gate(&self, namespace: &str, spec: &PodSpec) -> bool {
        self.scheduler.admission().wants_gate(namespace, spec)
    }

    /// Judges a write that gives `claim` an allocation. `by_controller` says that some Tessera controller sent it.
    /// An approval is entered in the ledger if `binding`, which holds on the leader for all but dry runs.
    pub fn review(
        &mut self,
        claim: &ResourceClaim,
        based_on: u64,
        by_controller: bool,
        binding: bool,
        now: Instant,
    ) -> Result<(), String> {
        // Pods that are ahead in the queue get the first look at whatever has just become free.
        if binding && !by_controller {
            self.plan(now);
        } else {
            self.scheduler.reconcile(now);
        }
        let writer = if by_controller { Writer::Tessera } else { Writer::Other };
        let force = if binding { Force::Binding } else { Force::Advisory };
        self.scheduler.admission().review(claim, based_on, writer, force, now)
    }

    /// Takes the scheduler's own form of a write out of the `Serve` that it is a part of.
    fn take_planned(&mut self, write: &ClaimWrite) -> Option<tessera_scheduler::ClaimWrite> {
        for serve in self.serving.values_mut() {
            if let Some(position) = serve.writes.iter().position(|planned| planned.claim.uid == write.claim.uid) {
                return Some(serve.writes.remove(position));
            }
        }
        None
    }

    /// Ends this controller's own write of an allocation. A write that has been settled before is passed over.
    pub fn settle_write(&mut self, write: &ClaimWrite, fate: Fate, now: Instant) {
        let Some(planned) = self.take_planned(write) else { return };
        let outcome = match fate {
            Fate::Stored(claim) => WriteOutcome::Stored(Box::new(claim.clone())),
            Fate::Failed => WriteOutcome::Failed,
            Fate::Unknown(based_on) => WriteOutcome::Unknown(based_on),
        };
        self.scheduler.complete(Outcome::Written(Box::new(planned), outcome), now);
    }

    /// Ends a `Serve` action. `ungated` is the pod's version after its gate came off.
    pub fn served(&mut self, pod: &Version, ungated: Option<u64>, succeeded: bool, now: Instant) {
        let Some(serve) = self.serving.remove(&pod.uid) else { return };
        let failure = if succeeded { None } else { Some(Failure::Outdated) };
        self.scheduler.complete(Outcome::Served { ticket: serve.ticket, ungated, failure }, now);
    }

    /// Drops the approvals of a claim that a fence found to be gone.
    pub fn settle_gone(&mut self, claim: &Version, now: Instant) {
        self.scheduler.complete(Outcome::ClaimGone(claim.for_scheduler()), now);
    }

    /// Takes the answer to a write, unless the watch has already seen the claim go.
    pub fn apply_written(&mut self, claim: &ResourceClaim, now: Instant) {
        self.scheduler.complete(Outcome::ClaimChanged(Box::new(claim.clone())), now);
    }

    /// Whether the GPU should have a holder claim, and whether it has one that is allocated, one that is not, or none.
    pub fn holder(&self, key: &GpuKey) -> (bool, Option<bool>) {
        let gpu = key.for_scheduler();
        let holder = self.scheduler.holder(&gpu);
        let is_allocated = if holder == Holder::Missing { None } else { Some(holder == Holder::Allocated) };
        (self.scheduler.needs_holder(&gpu), is_allocated)
    }

    /// Notes what a GPU's holder claim is like now.
    pub fn set_holder(&mut self, key: &GpuKey, allocated: Option<bool>) {
        let holder = match allocated {
            Some(true) => Holder::Allocated,
            Some(false) => Holder::Unallocated,
            None => Holder::Missing,
        };
        // The time has no bearing on this outcome.
        self.scheduler.complete(Outcome::HolderChanged(key.for_scheduler(), holder), Instant::now());
    }

    pub fn node_reports(&self) -> Vec<NodeReport> {
        self.scheduler.node_reports()
    }

    /// For each obstacle, how many claims wait and for how long the oldest has. The usual one is always there.
    pub fn waiting(&self, now: Instant) -> BTreeMap<Reason, (usize, Duration)> {
        let mut by_reason: BTreeMap<Reason, (usize, Duration)> = BTreeMap::new();
        for (obstacle, waiting) in self.scheduler.waiting(now) {
            let reason = if let Obstacle::Gpus(reason) = obstacle { reason } else { Reason::NodeExcluded };
            let (claims, longest) = by_reason.entry(reason).or_default();
            *claims += waiting.claims;
            *longest = waiting.longest.max(*longest);
        }
        by_reason
    }
}

#[cfg(test)]
mod tests;
