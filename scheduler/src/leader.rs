//! What only the leader has. It is made once the leader has settled, and dropped with the Lease.

mod templates;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use self::templates::Templates;
use crate::actions::gang::GangState;
use crate::actions::{LeaderView, wait};
use crate::cluster::Cluster;
use crate::cooldown::Cooldown;
use crate::effect::{Effect, Serve, Ticket};
use crate::events::{Events, QueuedEvent};
use crate::explanation::Explanation;
use crate::object::{Key, Version};
use crate::queue::{LastEvent, Queue, Refused, ReserveTiming, Workload};
use crate::reservations::Reservations;
use crate::settings::Settings;

/// Time for the watch to show the result of a write, and for kube-scheduler to finish a binding that it has begun.
const WRITE_AGAIN_AFTER: Duration = Duration::from_secs(5);
const EVICT_AGAIN_AFTER: Duration = Duration::from_secs(10);
/// Time for a guest to end, and for kube-scheduler to try again. No opportunistic pod gets a GPU of the node meanwhile.
pub const CLEARED_FOR: Duration = Duration::from_secs(60);
const WRITE_STATUS_EVERY: Duration = Duration::from_secs(2);
/// How long a warning holds beyond twice the grace. A pod that is wanted after that is warned again.
const WARNING_LASTS: Duration = Duration::from_secs(60);
/// How long other victims are chosen in the place of one that the API server would not evict.
const SPARE_REFUSED_FOR: Duration = Duration::from_secs(120);

/// A [`Serve`] that is under way.
pub struct Serving {
    pub pod: Version,
    /// The claims that are being written, and how many of them have been stored.
    pub claims: Vec<Version>,
    pub stored: usize,
    /// The node, and the message of the pod's event once all are stored.
    pub allocation: Option<(Arc<str>, String)>,
}

pub struct LeaderState {
    pub queue: Queue,
    pub reservations: Reservations,
    pub events: Events,
    pub effects: Vec<Effect>,
    pub serving: BTreeMap<Ticket, Serving>,
    /// Those of them that have yet to become effects.
    pub unsent: VecDeque<Serve>,
    /// By pod, how far a refusal that takes several turns has been worked out.
    pub unfinished: FxHashMap<Key, wait::Progress>,
    pub gangs: BTreeMap<Key, GangState>,
    /// The gangs that were evicted for having started in part.
    pub ended_gangs: Cooldown<Key>,
    pub budget_writes: Cooldown<String>,
    pub templates: Templates,
    /// These four are by pod UID. The first is for the pods on borrowed GPUs whose grace has begun.
    pub warnings: Cooldown<Arc<str>>,
    pub evictions: Cooldown<Arc<str>>,
    pub refused_evictions: Cooldown<Arc<str>>,
    pub confirmations: Cooldown<Arc<str>>,
    pub claim_writes: Cooldown<Key>,
    pub status_writes: Cooldown<Key>,
    /// By name: placeholders and reservation records.
    pub own_objects: Cooldown<String>,
    pub record_deletions: Cooldown<String>,
    /// The nodes whose guests were evicted for a pod that kube-scheduler allocates.
    pub cleared_nodes: Cooldown<Arc<str>>,
    /// The last refusal that was worked out, which the next pod of the same kind shares.
    pub last_refusal: Option<Refused>,
}

impl LeaderState {
    pub fn new(settings: &Settings) -> LeaderState {
        LeaderState {
            queue: Queue::default(),
            reservations: Reservations::default(),
            events: Events::default(),
            effects: Vec::new(),
            serving: BTreeMap::new(),
            unsent: VecDeque::new(),
            unfinished: FxHashMap::default(),
            gangs: BTreeMap::new(),
            ended_gangs: Cooldown::new(settings.reserve_for),
            budget_writes: Cooldown::new(WRITE_STATUS_EVERY),
            templates: Templates::default(),
            warnings: Cooldown::new(2 * settings.reclaim_grace + WARNING_LASTS),
            evictions: Cooldown::new(EVICT_AGAIN_AFTER),
            refused_evictions: Cooldown::new(SPARE_REFUSED_FOR),
            confirmations: Cooldown::new(EVICT_AGAIN_AFTER),
            claim_writes: Cooldown::new(WRITE_AGAIN_AFTER),
            status_writes: Cooldown::new(WRITE_AGAIN_AFTER),
            own_objects: Cooldown::new(WRITE_AGAIN_AFTER),
            record_deletions: Cooldown::new(WRITE_AGAIN_AFTER),
            cleared_nodes: Cooldown::new(CLEARED_FOR),
            last_refusal: None,
        }
    }

    /// The part that decisions read.
    pub fn view(&self) -> LeaderView<'_> {
        LeaderView {
            queue: &self.queue,
            reservations: &self.reservations,
            warnings: &self.warnings,
            refused_evictions: &self.refused_evictions,
            cleared_nodes: &self.cleared_nodes,
            last_refusal: self.last_refusal.as_ref(),
        }
    }

    pub fn prune_cooldowns(&mut self, now: Instant) {
        self.ended_gangs.prune(now);
        self.budget_writes.prune(now);
        self.warnings.prune(now);
        self.evictions.prune(now);
        self.refused_evictions.prune(now);
        self.confirmations.prune(now);
        self.claim_writes.prune(now);
        self.status_writes.prune(now);
        self.own_objects.prune(now);
        self.record_deletions.prune(now);
        self.cleared_nodes.prune(now);
    }

    /// Ends another pod's reservation. It gets no new one before `again_from`.
    pub fn revoke_reservation(&mut self, pod: &Key, again_from: Instant, cluster: &mut Cluster) {
        self.reservations.end(pod, cluster);
        if let Some(workload) = self.queue.get_mut(pod) {
            workload.reserve = ReserveTiming::From(again_from);
            workload.last_event = None;
        }
        self.queue.wake(pod);
    }

    /// Records the event that says why a pod waits, or notes from when that may be done.
    pub fn record_event(&mut self, workload: &mut Workload, pod: &Version, explanation: &Explanation, now: Instant) {
        if workload.last_event.as_ref().is_none_or(|last| last.next_from(explanation) <= now) {
            self.events.record(&pod.key, QueuedEvent::explaining(pod, explanation));
            workload.last_event = Some(LastEvent { explanation: explanation.clone(), at: now });
        }
        workload.next_event_from = workload.last_event.as_ref().map(|last| last.next_from(explanation));
    }
}
