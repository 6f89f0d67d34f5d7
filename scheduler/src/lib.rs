//! Decides where pods with GPU claims go. Nothing here does I/O or reads a clock.
//!
//! Objects come in through [`Scheduler::observe`] and [`Scheduler::forget`]. While it leads, the scheduler gives one
//! pod at a time a turn of bounded length, in [`Scheduler::schedule_one`]. What it decides comes out as [`Effect`]s,
//! and whoever performs those reports to [`Scheduler::complete`]. What a decision takes is entered in the ledger at
//! once, so the next decision sees it although no write has happened yet.
//!
//! The modules are layered. Each needs only those below it in this table.
//!
//! | Module | Holds |
//! |---|---|
//! | `observe`, `complete`, `inspect`, `report` | The ways in and out, as methods of [`Scheduler`] |
//! | `reconcile` | What is repaired on a timer |
//! | `turn` | The leader's loop, which gives the next pod its turn |
//! | `commit` | The holds and effects that follow from a decision |
//! | `leader` | All that ends with the Lease |
//! | `actions` | The decision for one pod or gang |
//! | `queue`, `reservations`, `events` | The waiting pods, the GPUs that are kept for them, and their events |
//! | `filters` | kube-scheduler's rules |
//! | `request` | What a pod still needs, compiled from its claims |
//! | `cluster` | What keeps the cache, the ledger and the snapshot in step |
//! | `admission` | The checks of the webhooks |
//! | `snapshot`, `quota` | What decisions read, with trial changes that can be undone |
//! | `ledger` | Which devices are taken |
//! | `effect` | What is to be done in the cluster |
//! | `cache`, `placeholder` | What the API server has shown, and the pods that stand in for others |
//! | `changes`, `cooldown`, `explanation`, `index`, `object`, `settings` | Small types that all layers use |

mod actions;
mod admission;
mod cache;
mod changes;
mod cluster;
mod commit;
mod complete;
mod cooldown;
mod effect;
mod events;
mod explanation;
mod filters;
mod index;
mod inspect;
mod leader;
mod ledger;
mod object;
mod observe;
mod placeholder;
mod queue;
mod quota;
mod reconcile;
mod report;
mod request;
mod reservations;
mod settings;
mod snapshot;
mod turn;

use std::sync::Arc;
use std::time::Instant;

pub use self::admission::{Admission, Force, Writer};
pub use self::cache::nodes::Holder;
pub use self::cache::reservation_record::ReservationRecord;
pub use self::cache::taint_rules::{TaintRule, taints_on};
use self::cluster::Cluster;
pub use self::effect::{
    ClaimWrite, Effect, Evictions, Failure, Mismatch, Outcome, Serve, Ticket, Ungate, WriteOutcome,
};
pub use self::events::QueuedEvent;
pub use self::explanation::{Explanation, Obstacle};
pub use self::inspect::{Defragmentation, Examination, Fit, Move};
use self::leader::LeaderState;
pub use self::object::{GpuKey, Key, Version};
pub use self::observe::Observed;
pub use self::placeholder::Placeholder;
use self::queue::Lanes;
use self::reconcile::Reconcilers;
pub use self::report::{BudgetReport, Membership, NodeReport, Waiting};
pub use self::settings::{FaultEviction, GangKeys, MinimumRun, Moves, Preemption, Settings, TOPOLOGY_LABELS};
pub use self::turn::Turn;

/// Everything that a controller knows, and every decision that it makes.
pub struct Scheduler {
    cluster: Cluster,
    reconcilers: Reconcilers,
    /// `None` on a standby.
    leader: Option<LeaderState>,
}

impl Scheduler {
    /// A standby that has seen nothing yet.
    pub fn new(settings: Settings) -> Scheduler {
        Scheduler { cluster: Cluster::new(Arc::new(settings)), reconcilers: Reconcilers::default(), leader: None }
    }

    /// Changes the placement policy, and forgets all GPUs. It is for a scheduler that has seen no node yet.
    pub fn set_policy(&mut self, policy: tessera_allocator::policy::Policy) {
        self.cluster.snapshot.allocator = tessera_allocator::Allocator::new(policy);
    }

    /// The handle for the webhooks.
    pub fn admission(&self) -> Admission {
        self.cluster.admission.clone()
    }

    /// Takes in an object that is new or has changed.
    pub fn observe<K: Observed>(&mut self, object: &K, now: Instant) {
        object.apply(self, now);
    }

    /// Notes that an object is gone. A pod that has succeeded or failed counts as gone.
    pub fn forget<K: Observed>(&mut self, key: &Key, now: Instant) {
        K::remove(self, key, now);
    }

    /// Starts to lead. The watches must have shown all that the last leader wrote or approved.
    pub fn lead(&mut self, now: Instant) {
        if self.leader.is_none() {
            self.cluster.sync();
            self.leader = Some(turn::start_leading(&mut self.cluster, now));
        }
    }

    /// Stops leading, and drops the queue, the reservations and the effects that have not been taken.
    pub fn stand_down(&mut self) {
        if self.leader.take().is_some() {
            self.cluster.drop_plans();
        }
    }

    /// Notes that another replica leads. Until then a former leader keeps its approvals, to fence them if it leads
    /// again.
    pub fn follow(&mut self, now: Instant) {
        self.stand_down();
        self.cluster.admission.lock().ledger.release_overdue(now);
    }

    pub fn leads(&self) -> bool {
        self.leader.is_some()
    }

    /// Catches up with what was observed, and does what is due. Every replica calls this after each batch of
    /// observations, and at least four times a second.
    pub fn reconcile(&mut self, now: Instant) {
        self.reconcilers.run(&mut self.cluster, self.leader.as_mut(), now);
    }

    /// Gives the next pod a turn, which takes a few milliseconds at most.
    pub fn schedule_one(&mut self, now: Instant) -> Turn {
        self.take_turn(Lanes::Both, now)
    }

    /// The same for a caller that is resting after a [`Turn::Costly`]: no long search gets the turn.
    pub fn schedule_ordinary(&mut self, now: Instant) -> Turn {
        self.take_turn(Lanes::OnlyOrdinary, now)
    }

    fn take_turn(&mut self, lanes: Lanes, now: Instant) -> Turn {
        match &mut self.leader {
            Some(leader) => leader.take_turn(&mut self.cluster, lanes, now),
            None => Turn::Idle,
        }
    }

    /// What is to be done in the cluster. The effects may be performed at the same time.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        self.leader.as_mut().map(|leader| std::mem::take(&mut leader.effects)).unwrap_or_default()
    }

    /// Takes the result of an effect.
    pub fn complete(&mut self, outcome: Outcome, now: Instant) {
        complete::apply(self, outcome, now);
    }

    /// The next event to write. Events that are no longer true have been dropped.
    pub fn take_event(&mut self) -> Option<QueuedEvent> {
        self.leader.as_mut()?.events.take()
    }

    /// Whether a [`Serve`] is under way.
    pub fn is_serving(&self) -> bool {
        self.leader.as_ref().is_some_and(|leader| !leader.serving.is_empty())
    }

    /// Whether the GPU should have an allocated holder claim. If not, it should have none.
    pub fn needs_holder(&self, gpu: &GpuKey) -> bool {
        self.cluster.holders.is_needed(gpu)
    }

    /// What the GPU's holder claim is like now.
    pub fn holder(&self, gpu: &GpuKey) -> Holder {
        self.cluster.cache.nodes.holder(gpu)
    }
}
