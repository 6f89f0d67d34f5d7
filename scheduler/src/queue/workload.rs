//! One waiting pod, and what the leader remembers of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lines::Line;
use super::{Group, Refused};
use crate::cache::pod::Order;
use crate::effect::Ticket;
use crate::explanation::{Explanation, Obstacle};

/// An explanation is written again at most this often: when its obstacle changes, when only its figures do, and
/// unchanged so that the event does not expire.
const REWRITE_NEW_OBSTACLE_AFTER: Duration = Duration::from_secs(2);
const REWRITE_NEW_FIGURES_AFTER: Duration = Duration::from_secs(30);
const REWRITE_UNCHANGED_AFTER: Duration = Duration::from_secs(1200);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// Another controller holds it back, a claim is missing or in doubt, or it waits for the rest of its gang.
    Gated,
    /// In line for a turn.
    Active,
    /// In line in the slow lane.
    Searching,
    /// Only its timer wakes it.
    Backoff,
    Unschedulable(Group),
    Writing(Ticket),
    /// Its claims are allocated, and the rest is up to kube-scheduler.
    AwaitingBind,
}

/// An allocation that kube-scheduler has yet to bind.
pub struct Attempt {
    pub node: Arc<str>,
    pub at: Instant,
    /// kube-scheduler's message at the time, by which a fresh one is recognised.
    pub unschedulable: Option<String>,
}

/// When GPUs may be reserved for a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReserveTiming {
    /// The wait starts with its first refusal.
    NotRefusedYet,
    From(Instant),
    /// None could be reserved in this generation of the queue.
    Tried {
        generation: u64,
        again_from: Instant,
    },
}

impl ReserveTiming {
    /// The time before which no GPUs are reserved, if one is set.
    pub fn pause_end(self) -> Option<Instant> {
        match self {
            ReserveTiming::From(from) => Some(from),
            ReserveTiming::NotRefusedYet | ReserveTiming::Tried { .. } => None,
        }
    }

    pub fn is_due(self, generation: u64, now: Instant) -> bool {
        match self {
            ReserveTiming::NotRefusedYet => false,
            ReserveTiming::From(from) => from <= now,
            ReserveTiming::Tried { generation: tried, again_from } => tried != generation && again_from <= now,
        }
    }
}

/// The last explanation that a pod was given.
pub struct LastEvent {
    pub explanation: Explanation,
    pub at: Instant,
}

impl LastEvent {
    /// From when the pod may be given `explanation`.
    pub fn next_from(&self, explanation: &Explanation) -> Instant {
        let last = &self.explanation;
        if last.obstacle != explanation.obstacle
            || last.waiting_helps != explanation.waiting_helps
            || last.next_step != explanation.next_step
        {
            self.at + REWRITE_NEW_OBSTACLE_AFTER
        } else if last.message != explanation.message {
            self.at + REWRITE_NEW_FIGURES_AFTER
        } else {
            self.at + REWRITE_UNCHANGED_AFTER
        }
    }
}

pub struct Workload {
    pub order: Order,
    pub uid: Arc<str>,
    pub state: State,
    pub(super) timer: Option<Instant>,
    pub(super) group: Option<Group>,
    /// The line that it was last put in.
    pub(super) line: Line,
    /// Whether it has stopped waiting for the PodGroup that it names.
    pub starts_alone: bool,
    /// Whether another controller's gate was on it when it last changed.
    pub is_held_back: bool,
    /// When it was first seen, or when the last other controller let it go.
    pub since: Instant,
    /// The deadline of its gate runs from then.
    pub gate_from: Instant,
    /// Whether it was refused, and keeps its gate only until other pods' allocations are written.
    pub yields_to_allocations: bool,

    /// The work that the unfinished decision has had.
    pub spent: u64,
    /// Whether its claims cause work that ordinary ones do not.
    pub is_costly: bool,
    /// Whether its turns are in the slow lane.
    pub is_slow: bool,

    pub attempt: Option<Attempt>,
    /// The nodes on which kube-scheduler has refused it since it last ran out of nodes, and how often it has in all.
    pub refused_on: Vec<Arc<str>>,
    pub scheduler_refusals: u32,
    /// How many times in a row its writes have failed.
    pub failures: u32,

    pub refusal: Option<Refused>,
    pub reserve: ReserveTiming,
    /// It preempts nobody before then, since the last room that it made came to nothing.
    pub preempt_from: Option<Instant>,
    /// How often the API server has refused to evict its current victims.
    pub eviction_refusals: u32,
    /// How many reservations it has had as a pod that is left to kube-scheduler.
    pub delegations: u32,
    pub last_event: Option<LastEvent>,
    /// From when the event with its explanation is to be recorded, or recorded again.
    pub next_event_from: Option<Instant>,
    /// For metrics: the obstacle, and how many claims wait.
    pub waits_for: Option<(Obstacle, usize)>,
}

impl Workload {
    pub fn new(order: Order, uid: Arc<str>, now: Instant) -> Workload {
        Workload {
            order,
            uid,
            state: State::Gated,
            timer: None,
            group: None,
            line: None,
            starts_alone: false,
            is_held_back: false,
            since: now,
            gate_from: now,
            yields_to_allocations: false,
            spent: 0,
            is_costly: false,
            is_slow: false,
            attempt: None,
            refused_on: Vec::new(),
            scheduler_refusals: 0,
            failures: 0,
            refusal: None,
            reserve: ReserveTiming::NotRefusedYet,
            preempt_from: None,
            eviction_refusals: 0,
            delegations: 0,
            last_event: None,
            next_event_from: None,
            waits_for: None,
        }
    }
}
