//! Turns a snapshot into the situation from which the next step is decided.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use tessera_lending::{Call, Ending, Intent, Limits, Process, Role, Side, Situation, State, Underway, Wish};

use super::Lender;
use super::snapshot::{Member, Snapshot};
use crate::host::processes;
use crate::lending::{hindrance, ram};
use crate::record::ClaimUid;
use crate::state::loans::Requests;

/// How long the threads that waited at a gate may take to notice that it has opened.
const WAKING: Duration = Duration::from_millis(250);
/// How long a plugin that stops waits for a guest to be suspended.
const PATIENCE_WHILE_STOPPING: Duration = Duration::from_secs(60);
/// A pod that was told to suspend must not have called CUDA for this long.
const LEAST_QUIET: Duration = Duration::from_secs(2);
/// Calls that go on for so long after the GPU's last work count as periodic, like those of a monitor.
const PERIODIC_AFTER: Duration = Duration::from_secs(30);

pub struct Assessment {
    pub situation: Situation,
    pub hindrances: BTreeMap<ClaimUid, String>,
}

fn neighbour_hindrance(owner: &Member, snapshot: &Snapshot) -> Option<String> {
    let unwilling = snapshot.owners.iter().find(|other| other.gate.is_none() || !other.lending.terms.offers_gpu())?;
    let reason = "another pod on its GPU has not agreed to lend it, or cannot be suspended";
    if unwilling.record.uid == owner.record.uid { None } else { Some(reason.into()) }
}

impl Lender {
    /// Forgets the claims and processes that have gone, and notes which claims have called CUDA.
    pub(super) fn note_calls(&mut self, snapshot: &Snapshot) {
        let now = Instant::now();
        self.claims.retain(|claim, _| snapshot.members().any(|member| member.record.uid == *claim));
        self.states.retain(|pid, _| snapshot.is_of_a_member(*pid));
        self.guests_pids
            .extend(snapshot.guest.iter().flat_map(|guest| guest.pids().chain(guest.strays.iter().copied())));
        self.guests_pids.retain(|pid| snapshot.on_gpu.contains_key(pid));
        // The driver need not answer about a process that has ended.
        if self.pending.as_ref().is_some_and(|pending| !snapshot.is_of_a_member(pending.pid)) {
            self.pending = None;
            self.helper = None;
        }
        for member in snapshot.members() {
            let is_waiting = member.meters.iter().any(|meter| meter.is_waiting);
            // The GPU cannot work for a call that waits at the gate, however long that takes.
            let unloaded_for = if is_waiting { Duration::ZERO } else { self.unloaded_for(member) };
            let tracked = self.tracked(&member.record.uid);
            let counts = Vec::from_iter(member.meters.iter().map(|meter| (meter.pid, meter.calls)));
            // A call that is seen only once shows in the count, unless it only asked how things stand.
            let is_in_call = member.meters.iter().any(|meter| meter.is_in_call);
            let is_calling = (is_in_call && tracked.was_in_call) || is_waiting;
            tracked.was_in_call = is_in_call;
            let has_called =
                tracked.counts.as_ref().is_some_and(|before| counts.iter().any(|count| !before.contains(count)));
            if is_calling || has_called {
                let idle_time = Duration::from_secs(member.lending.terms.suspend_after_seconds.unwrap_or(0));
                tracked.calls.note(now, unloaded_for, idle_time);
            }
            tracked.counts = Some(counts);
            tracked.refusal.take_if(|(_, until)| now > *until);
        }
        if snapshot.guest.as_ref().is_some_and(|guest| guest.lending.intent != Intent::Ended) {
            self.wanted_at = now;
        }
    }

    /// Notes when an owner begins to wait at its gate. Returns the length of a wait that has just ended.
    pub(super) fn note_owners_wait(&mut self, snapshot: &Snapshot) -> Option<Duration> {
        if snapshot.owners.iter().flat_map(|owner| &owner.meters).any(|meter| meter.is_waiting) {
            self.waiting_since.get_or_insert_with(Instant::now);
            return None;
        }
        self.waiting_since.take().map(|since| since.elapsed())
    }

    /// A guest's processes are left out, since they have a gate or are being killed.
    pub(super) fn note_growth(&mut self, snapshot: &Snapshot) {
        let is_held_back = |pid: u32| self.guests_pids.contains(&pid) || snapshot.is_of_a_member(pid);
        let bytes = snapshot.on_gpu.iter().filter(|(pid, _)| !is_held_back(**pid)).map(|(_, bytes)| bytes).sum();
        self.growth.note(bytes, self.started_at.elapsed());
    }

    fn process(&self, member: &Member, pid: u32, snapshot: &Snapshot) -> Process {
        let known = self.states.get(&pid).copied().unwrap_or(State::Unknown);
        let state = if member.lending.intent == Intent::Present { State::Running } else { known };
        let is_moving = |pending: &super::PendingCall| {
            pending.pid == pid && matches!(pending.call, Call::Checkpoint | Call::Restore)
        };
        let listed = snapshot.on_gpu.get(&pid).copied();
        let recorded = member.lending.bytes.get(&pid).copied();
        let bytes = match state {
            State::Running | State::Locked if !self.pending.as_ref().is_some_and(is_moving) => listed.unwrap_or(0),
            // With its record lost, it is restored only on a GPU that is empty.
            State::Checkpointed if recorded.is_none() => {
                let is_empty = !snapshot.has_strangers
                    && snapshot.guest.iter().flat_map(Member::pids).all(|pid| !snapshot.on_gpu.contains_key(&pid));
                if is_empty { 0 } else { snapshot.free_bytes + 1 }
            }
            _ => recorded.or(listed).unwrap_or(0),
        };
        Process { pid, state, bytes }
    }

    fn side(&self, members: &[Member], snapshot: &Snapshot) -> Option<Side> {
        let first = &members.first()?.lending;
        // The claims of a side get their intent one after another, and a plugin can be killed in between.
        let agree = members.iter().all(|member| member.lending.intent == first.intent);
        let processes = members.iter().flat_map(|member| member.pids().map(|pid| self.process(member, pid, snapshot)));
        Some(Side {
            intent: if agree { first.intent } else { Intent::Returning },
            absent_for: Duration::from_secs((Timestamp::now().as_second() - first.left_at).try_into().unwrap_or(0)),
            gates: members.iter().filter_map(|member| member.gate).collect(),
            processes: processes.collect(),
            is_in_call: members.iter().flat_map(|member| &member.meters).any(|meter| meter.is_in_call),
            waited: None,
            has_strays: members.iter().any(|member| !member.strays.is_empty()),
            spare_bytes: members.iter().map(|member| member.lending.spare_bytes).max().unwrap_or(0),
        })
    }

    /// A hindrance that holds wherever the claim's memory is.
    fn lasting_hindrance(&self, member: &Member) -> Option<String> {
        if member.role() == Role::Owner
            && let Some(objection) = &member.lending.terms.objection
        {
            return Some(objection.clone());
        }
        if let Some(reason) = hindrance::of_claim(&self.plugin, &member.record) {
            return Some(reason);
        }
        if !member.lending.has_gate {
            let reason =
                "it started before it or its namespace agreed, or while it could not be suspended; recreate the pod";
            return Some(reason.into());
        }
        let (reason, _) = self.claims.get(&member.record.uid)?.refusal.as_ref()?;
        Some(reason.clone())
    }

    /// What keeps the GPU from being lent, whoever has it.
    fn gpu_hindrance(&self) -> Option<String> {
        let of_inventory = hindrance::of_gpu(&self.plugin.inventory.lock(), &self.gpu);
        of_inventory.or_else(|| self.plugin.unhealthy(&self.gpu).map(|why| format!("the GPU is unhealthy: {why}")))
    }

    fn periodic_calls_hindrance(&self, owner: &Member) -> Option<String> {
        let idle_time = Duration::from_secs(owner.lending.terms.suspend_after_seconds?);
        let are_periodic = self.claims.get(&owner.record.uid)?.calls.are_periodic(Instant::now(), idle_time);
        let reason =
            "it keeps calling CUDA though the GPU does no work for it, as a monitor or a probe does; ask NVML instead";
        if are_periodic && self.unloaded_for(owner) > idle_time + PERIODIC_AFTER { Some(reason.into()) } else { None }
    }

    /// A hindrance while the claim's memory is on the GPU. `others_bytes` is the RAM that other pods are about to take.
    fn present_hindrance(&self, member: &Member, snapshot: &Snapshot, others_bytes: u64) -> Option<String> {
        let terms = &member.lending.terms;
        let sizes =
            BTreeMap::from_iter(member.pids().map(|pid| (pid, snapshot.on_gpu.get(&pid).copied().unwrap_or(0))));
        let has_stopped = member.pids().any(|pid| processes::is_stopped(pid) || processes::is_traced(pid));
        let of_ram = || {
            let pod = &member.record.pods.first()?.uid;
            ram::hindrance(pod, &terms.memory, &sizes, others_bytes, &self.plugin.loans.census())
        };
        let own = hindrance::of_processes(&member.meters, !member.strays.is_empty(), has_stopped).or_else(of_ram);
        if member.role() == Role::Guest {
            return own;
        }
        own.or_else(|| self.gpu_hindrance())
            .or_else(|| neighbour_hindrance(member, snapshot))
            .or_else(|| hindrance::of_liveness(terms.liveness_seconds, sizes.values().copied(), self.pace))
            .or_else(|| self.periodic_calls_hindrance(member))
    }

    /// What calls a suspended owner back before it has asked.
    fn absent_hindrance(&self, member: &Member) -> Option<String> {
        if member.role() != Role::Owner || member.lending.intent != Intent::Away {
            return None;
        }
        let of_strangers = hindrance::of_strangers(&self.plugin.inventory.lock(), &self.gpu);
        if of_strangers.is_some() {
            return of_strangers;
        }
        let pod = &member.record.pods.first()?.uid;
        ram::pressure(pod, &member.lending.terms.memory, &member.lending.bytes, &self.plugin.loans.census())
    }

    fn hindrances(&self, snapshot: &Snapshot, requests: &Requests) -> BTreeMap<ClaimUid, String> {
        let mut hindrances = BTreeMap::new();
        let mut others_bytes = requests.incoming_bytes;
        for member in snapshot.members() {
            let has_agreed = match member.role() {
                Role::Owner => member.lending.terms.offers_gpu(),
                Role::Guest => member.lending.terms.may_be_suspended,
            };
            let is_on_gpu = matches!(member.lending.intent, Intent::Present | Intent::Leaving)
                && member.pids().all(|pid| self.states.get(&pid) != Some(&State::Checkpointed));
            if has_agreed {
                let found = match self.lasting_hindrance(member) {
                    Some(reason) => Some(reason),
                    None if is_on_gpu => self.present_hindrance(member, snapshot, others_bytes),
                    None => self.absent_hindrance(member),
                };
                if let Some(reason) = found {
                    hindrances.insert(member.record.uid.clone(), reason);
                }
            }
            if is_on_gpu && member.role() == Role::Owner {
                others_bytes += ram::with_margin(member.pids().filter_map(|pid| snapshot.on_gpu.get(&pid)).sum());
            }
        }
        hindrances
    }

    /// For how long it has made no call of CUDA.
    fn quiet_for(&self, member: &Member) -> Duration {
        self.claims.get(&member.record.uid).map_or(Duration::MAX, |tracked| tracked.calls.quiet_for(Instant::now()))
    }

    fn idle_for(&self, member: &Member) -> Duration {
        let watched_for =
            self.claims.get(&member.record.uid).map_or(Duration::ZERO, |tracked| tracked.watched_from.elapsed());
        self.quiet_for(member).min(self.unloaded_for(member)).min(watched_for)
    }

    /// For how long the GPU has done no work for it.
    fn unloaded_for(&self, member: &Member) -> Duration {
        Duration::from_secs(self.plugin.activity.idle_seconds(&self.gpu, &member.record.uid).unwrap_or(0))
    }

    fn wish(&self, snapshot: &Snapshot, requests: &Requests, hindrances: &BTreeMap<ClaimUid, String>) -> Wish {
        let may_be_away = |owner: &Member| {
            let Some(seconds) = owner.lending.terms.suspend_after_seconds else { return false };
            let is_idle = if owner.lending.is_told_to_suspend {
                self.quiet_for(owner) >= LEAST_QUIET
            } else {
                self.idle_for(owner) >= Duration::from_secs(seconds)
            };
            let may_leave = is_idle && requests.has_current_terms && !snapshot.is_paused && !snapshot.has_strangers;
            let is_fit = owner.gate.is_some() && !hindrances.contains_key(&owner.record.uid);
            is_fit && (may_leave || owner.lending.intent != Intent::Present)
        };
        let is_recalled = requests.has_arrival
            || requests.stopping_for.is_some()
            || self.plugin.inventory.lock().never_lent.contains(&self.gpu);
        if is_recalled || !snapshot.owners.iter().all(may_be_away) {
            Wish::Stay
        } else if snapshot.owners.iter().any(|owner| owner.lending.is_told_to_suspend) {
            Wish::Suspend
        } else {
            Wish::Lend
        }
    }

    /// Why the guest must be ended, if it must.
    fn verdict(&self, guest: &Member, snapshot: &Snapshot, requests: &Requests) -> Option<Ending> {
        let is_newcomer = |owner: &Member| !guest.lending.owners.contains(&owner.record.uid);
        let is_refused = self.claims.get(&guest.record.uid).is_some_and(|tracked| tracked.refusal.is_some());
        let is_in_the_way = !snapshot.owners.is_empty() && guest.pids().any(|pid| snapshot.on_gpu.contains_key(&pid));
        if guest.gate.is_none() {
            Some(Ending::Rebooted)
        } else if requests.has_arrival || snapshot.owners.iter().any(is_newcomer) {
            Some(Ending::Displaced)
        } else if guest.lending.terms.is_barred || !self.plugin.options.lend {
            Some(Ending::Barred)
        } else if is_refused {
            Some(Ending::Failed)
        } else if is_in_the_way && requests.stopping_for > Some(PATIENCE_WHILE_STOPPING) {
            Some(Ending::TooSlow)
        } else {
            None
        }
    }

    pub(super) fn assess(&self, snapshot: &Snapshot, requests: &Requests) -> Assessment {
        let options = &self.plugin.options;
        let hindrances = self.hindrances(snapshot, requests);
        let mut owner = self.side(&snapshot.owners, snapshot);
        if let Some(owner) = &mut owner {
            let is_waking = !owner.is_closed() && self.gate_set_at.elapsed() < WAKING;
            owner.waited = if is_waking { None } else { self.waiting_since.map(|since| since.elapsed()) };
        }
        let tolerated = snapshot.owners.iter().filter_map(|owner| owner.lending.terms.liveness_seconds);
        let may_suspend =
            |guest: &Member| guest.lending.terms.may_be_suspended && !hindrances.contains_key(&guest.record.uid);
        let situation = Situation {
            owner,
            guest: self.side(snapshot.guest.as_slice(), snapshot),
            wish: self.wish(snapshot, requests, &hindrances),
            may_suspend_guest: snapshot.guest.as_ref().is_some_and(may_suspend),
            verdict: snapshot.guest.as_ref().and_then(|guest| self.verdict(guest, snapshot, requests)),
            unwanted_for: self.wanted_at.elapsed(),
            free_bytes: self.growth.room_in(snapshot.free_bytes),
            has_strangers: snapshot.has_strangers,
            is_room_shrinking: self.growth.is_going_on(self.started_at.elapsed()),
            has_guests_remains: self.guests_pids.iter().any(|pid| !snapshot.is_of_a_member(*pid)),
            underway: self.pending.as_ref().map(|pending| Underway {
                role: pending.role,
                pid: pending.pid,
                call: pending.call,
                elapsed: pending.since.elapsed(),
            }),
            pace: self.pace,
            limits: Limits {
                longest_return: Duration::from_secs(tolerated.fold(options.max_return_seconds, u64::min)),
                longest_suspension: Duration::from_secs(options.max_suspend_seconds),
            },
        };
        Assessment { situation, hindrances }
    }
}
