//! The thread that sees to one GPU's loans. In each turn it takes a `snapshot` of the GPU, `assess`es that into a
//! situation, `report`s where the loan stands, and `act`s on the next step.

mod act;
mod assess;
mod commands;
mod report;
mod snapshot;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tessera_api::lending::Standing;
use tessera_lending::{Call, Growth, Intent, Pace, Role, State, Step, next};

use self::assess::Assessment;
pub use self::report::REBOOTED;
use self::snapshot::Snapshot;
use super::calls::Calls;
use super::gate;
use super::helper::Helper;
use crate::plugin::Plugin;
use crate::record::ClaimUid;

/// How often a suspended owner's gate is looked at, and everything else while a side moves or at rest.
const WATCH_GATE_EVERY: Duration = Duration::from_millis(20);
const LOOK_EVERY: Duration = tessera_lending::model::LOOK_EVERY;
const LOOK_AT_REST_EVERY: Duration = Duration::from_secs(1);

/// What is remembered of one claim for as long as the plugin runs.
struct TrackedClaim {
    /// Each process's count of calls, once they have been read.
    counts: Option<Vec<(u32, u32)>>,
    calls: Calls,
    /// Whether a call was inside the driver at the last look.
    was_in_call: bool,
    /// Its idle time counts from here at the earliest: from when it was first seen, or was last told to resume.
    watched_from: Instant,
    /// Why the last attempt to suspend it failed, and until when there is no other.
    refusal: Option<(String, Instant)>,
    /// The standing and the hindrance that were last reported to its pod.
    standing: Option<Standing>,
    hindrance: Option<String>,
    last_return: Option<Duration>,
    eviction_asked_at: Option<Instant>,
}

/// A call that the helper has yet to answer.
struct PendingCall {
    role: Role,
    claim: ClaimUid,
    pid: u32,
    call: Call,
    bytes: u64,
    since: Instant,
    /// Whether the process had been stopped by a signal, and runs only for this call.
    was_stopped: bool,
}

pub struct Lender {
    plugin: Arc<Plugin>,
    gpu: String,
    claims: BTreeMap<ClaimUid, TrackedClaim>,
    /// What the driver has said of the processes of a side that is not present.
    states: BTreeMap<u32, State>,
    /// The processes of guests that were on the GPU at the last look, those that are ending included.
    guests_pids: BTreeSet<u32>,
    /// How the memory of processes that pass no gate has grown. Its times count from `started_at`.
    growth: Growth,
    started_at: Instant,
    helper: Option<Helper>,
    pending: Option<PendingCall>,
    /// After a failure, no call is made before this.
    retry_at: Instant,
    pace: Pace,
    looked_at: Instant,
    /// When there was last a guest.
    wanted_at: Instant,
    /// When the owners' gates last changed.
    gate_set_at: Instant,
    /// Since when a thread of an owner has waited at its gate.
    waiting_since: Option<Instant>,
    has_reported_delay: bool,
}

impl TrackedClaim {
    fn new() -> TrackedClaim {
        TrackedClaim {
            counts: None,
            calls: Calls::default(),
            was_in_call: false,
            watched_from: Instant::now(),
            refusal: None,
            standing: None,
            hindrance: None,
            last_return: None,
            eviction_asked_at: None,
        }
    }
}

impl Lender {
    pub fn new(plugin: Arc<Plugin>, gpu: String) -> Lender {
        let now = Instant::now();
        Lender {
            plugin,
            gpu,
            claims: BTreeMap::new(),
            states: BTreeMap::new(),
            guests_pids: BTreeSet::new(),
            growth: Growth::default(),
            started_at: now,
            helper: None,
            pending: None,
            retry_at: now,
            pace: Pace::default(),
            looked_at: now,
            wanted_at: now,
            gate_set_at: now,
            waiting_since: None,
            has_reported_delay: false,
        }
    }

    fn tracked(&mut self, claim: &ClaimUid) -> &mut TrackedClaim {
        self.claims.entry(claim.clone()).or_insert_with(TrackedClaim::new)
    }

    /// Ends when no claim on the GPU takes part any more.
    pub fn run(mut self) {
        let _span = tracing::info_span!("lending", gpu = self.gpu).entered();
        let mut last_error = String::new();
        while super::gpus_with(&self.plugin.records, |record| record.lending.is_some()).contains(&self.gpu) {
            let error = self.turn().err().map(|error| format!("{error:#}")).unwrap_or_default();
            if !error.is_empty() {
                if error != last_error {
                    tracing::warn!("{error}");
                }
                std::thread::sleep(LOOK_EVERY * 4);
            }
            last_error = error;
        }
        self.plugin.loans.post(&self.gpu, None);
    }

    fn turn(&mut self) -> anyhow::Result<()> {
        let requests = self.plugin.loans.requests_for(&self.gpu);
        self.take_up_commands()?;
        let snapshot = Snapshot::take(&self.plugin, &self.gpu)?;
        self.note_calls(&snapshot);
        if let Some(wait) = self.note_owners_wait(&snapshot) {
            self.report_return(&snapshot, wait);
        }
        self.note_growth(&snapshot);
        let assessment = self.assess(&snapshot, &requests);
        if self.drop_futile_commands(&snapshot, &assessment)? {
            return Ok(());
        }
        self.report(&snapshot, &assessment, &requests);
        match next(&assessment.situation) {
            Some(Step::Call(..)) if Instant::now() < self.retry_at => {}
            Some(step) => {
                self.perform(step, &snapshot, &assessment)?;
                if step != Step::KillGuest {
                    return Ok(());
                }
            }
            None => {}
        }
        self.wait(&snapshot, &assessment, requests.version);
        Ok(())
    }

    /// Returns when something may have changed.
    fn wait(&mut self, snapshot: &Snapshot, assessment: &Assessment, version: u64) {
        if self.pending.is_some() {
            return self.take_answer(LOOK_EVERY);
        }
        let situation = &assessment.situation;
        let is_owner_away = situation.owner.as_ref().is_some_and(|owner| owner.intent == Intent::Away);
        if snapshot.members().all(|member| member.record.intent() == Intent::Present) {
            // It keeps the GPU open, which would be in the way of a reset.
            self.helper = None;
        } else if self.helper.is_none() && Instant::now() >= self.retry_at && is_owner_away {
            self.warm_up_helper();
        }
        let is_settled = |side: &tessera_lending::Side| match side.intent {
            Intent::Present => true,
            Intent::Away | Intent::Ended => side.is_off_gpu(),
            Intent::Leaving | Intent::Returning => false,
        };
        let is_at_rest = situation.owner.iter().chain(&situation.guest).all(is_settled)
            && self.waiting_since.is_none()
            && !situation.has_guests_remains;
        let period = if is_at_rest { LOOK_AT_REST_EVERY } else { LOOK_EVERY };
        let start = Instant::now();
        while start.elapsed() < period {
            let slice = if is_owner_away { WATCH_GATE_EVERY } else { period };
            if self.plugin.loans.wait_for_request(version, slice) || (is_owner_away && self.is_owner_asking(snapshot)) {
                return;
            }
        }
    }

    fn is_owner_asking(&self, snapshot: &Snapshot) -> bool {
        snapshot.owners.iter().any(|owner| match gate::read(&gate::path(&self.plugin.settings, &owner.record.uid)) {
            Ok(gate) => gate.is_some_and(|(_, meters)| meters.iter().any(|meter| meter.is_waiting)),
            // The next look reports it.
            Err(_) => true,
        })
    }
}
