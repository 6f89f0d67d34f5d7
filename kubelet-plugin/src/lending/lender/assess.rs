//! Turns a sight into the situation from which the next step is decided.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use tessera_lending::{Call, Ending, Intent, Limits, Process, Role, Side, Situation, State, Underway, Wish};

use super::Lender;
use super::sight::{Member, Sight};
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
/// Calls that go on for so long after the GPU's last work are the program's habit.
const HABIT: Duration = Duration::from_secs(30);

pub struct Assessment {
    pub situation: Situation,
    pub hindrances: BTreeMap<ClaimUid, String>,
}

impl Lender {
    /// Keeps up the times of the last calls, and of the owners' wait.
    pub(super) fn note_calls(&mut self, sight: &Sight) {
        let now = Instant::now();
        self.memos.retain(|claim, _| sight.members().any(|member| member.record.uid == *claim));
        self.states.retain(|pid, _| sight.is_of_a_member(*pid));
        self.guests_pids.extend(sight.guest.iter().flat_map(|guest| guest.pids().chain(guest.strays.iter().copied())));
        self.guests_pids.retain(|pid| sight.on_gpu.contains_key(pid));
        // The driver need not answer about a process that has ended.
        if self.pending.take_if(|pending| !sight.is_of_a_member(pending.pid)).is_some() {
            self.helper = None;
        }
        for member in sight.members() {
            let is_waiting = member.meters.iter().any(|meter| meter.is_waiting);
            // The GPU cannot work for a call that waits at the gate, however long that takes.
            let unloaded_for = if is_waiting { Duration::ZERO } else { self.unloaded_for(member) };
            let memo = self.memo(&member.record.uid);
            let counts = Vec::from_iter(member.meters.iter().map(|meter| (meter.pid, meter.calls)));
            // A call that is seen only once shows in the count, unless it only asked how things stand.
            let is_in_call = member.meters.iter().any(|meter| meter.is_in_call);
            let is_calling = (is_in_call && memo.was_in_call) || is_waiting;
            memo.was_in_call = is_in_call;
            let has_called =
                memo.counts.as_ref().is_some_and(|before| counts.iter().any(|count| !before.contains(count)));
            if is_calling || has_called {
                let idle_time = Duration::from_secs(member.lending.terms.suspend_after_seconds.unwrap_or(0));
                memo.calls.note(now, unloaded_for, idle_time);
            }
            memo.counts = Some(counts);
            memo.refusal.take_if(|(_, until)| now > *until);
        }
        if sight.guest.as_ref().is_some_and(|guest| guest.lending.intent != Intent::Ended) {
            self.wanted_at = now;
        }
        if sight.owners.iter().flat_map(|owner| &owner.meters).any(|meter| meter.is_waiting) {
            self.waiting_since.get_or_insert(now);
        } else if let Some(since) = self.waiting_since.take() {
            self.tell_of_return(sight, now - since);
        }
    }

    /// A guest's processes are left out, since they have a gate or are being killed.
    pub(super) fn note_growth(&mut self, sight: &Sight) {
        let is_held_back = |pid: u32| self.guests_pids.contains(&pid) || sight.is_of_a_member(pid);
        let bytes = sight.on_gpu.iter().filter(|(pid, _)| !is_held_back(**pid)).map(|(_, bytes)| bytes).sum();
        self.growth.note(bytes, self.started_at.elapsed());
    }

    fn process(&self, member: &Member, pid: u32, sight: &Sight) -> Process {
        let known = self.states.get(&pid).copied().unwrap_or(State::Unknown);
        let state = if member.lending.intent == Intent::Present { State::Running } else { known };
        let is_moving =
            |pending: &super::Pending| pending.pid == pid && matches!(pending.call, Call::Checkpoint | Call::Restore);
        let listed = sight.on_gpu.get(&pid).copied();
        let recorded = member.lending.bytes.get(&pid).copied();
        let bytes = match state {
            State::Running | State::Locked if !self.pending.as_ref().is_some_and(is_moving) => listed.unwrap_or(0),
            // With its record lost, it is restored only on a GPU that is empty.
            State::Checkpointed if recorded.is_none() => {
                let is_empty = !sight.has_strangers
                    && sight.guest.iter().flat_map(Member::pids).all(|pid| !sight.on_gpu.contains_key(&pid));
                if is_empty { 0 } else { sight.free_bytes + 1 }
            }
            _ => recorded.or(listed).unwrap_or(0),
        };
        Process { pid, state, bytes }
    }

    fn side(&self, members: &[Member], sight: &Sight) -> Option<Side> {
        let first = &members.first()?.lending;
        // The claims of a side get their intent one after another, and a plugin can be killed in between.
        let agree = members.iter().all(|member| member.lending.intent == first.intent);
        let processes = members.iter().flat_map(|member| member.pids().map(|pid| self.process(member, pid, sight)));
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

    /// What stays true wherever the claim's memory is.
    fn lasting_hindrance(&self, member: &Member) -> Option<String> {
        let refusal = || Some(self.memos.get(&member.record.uid)?.refusal.as_ref()?.0.clone());
        let objection = if member.role() == Role::Owner { member.lending.terms.objection.clone() } else { None };
        let late = || {
            let reason =
                "it started before it or its namespace agreed, or while it could not be suspended; recreate the pod";
            (!member.lending.has_gate).then(|| reason.into())
        };
        objection.or_else(|| hindrance::of_claim(&self.plugin, &member.record)).or_else(late).or_else(refusal)
    }

    /// What is judged while the claim's memory is on the GPU. `others_bytes` is the RAM that other pods are about to take.
    fn present_hindrance(&self, member: &Member, sight: &Sight, others_bytes: u64) -> Option<String> {
        let terms = &member.lending.terms;
        let sizes = BTreeMap::from_iter(member.pids().map(|pid| (pid, sight.on_gpu.get(&pid).copied().unwrap_or(0))));
        let has_stopped = member.pids().any(|pid| processes::is_stopped(pid) || processes::is_traced(pid));
        let of_ram = || {
            let pod = &member.record.pods.first()?.uid;
            ram::hindrance(pod, &terms.memory, &sizes, others_bytes, &self.plugin.loans.census())
        };
        let own = hindrance::of_processes(&member.meters, !member.strays.is_empty(), has_stopped).or_else(of_ram);
        if member.role() == Role::Guest {
            return own;
        }
        let is_alone = || {
            let neighbour = sight.owners.iter().find(|other| other.gate.is_none() || !other.lending.terms.offers_gpu());
            let reason = "another pod on its GPU has not agreed to lend it, or cannot be suspended";
            neighbour.is_some_and(|other| other.record.uid != member.record.uid).then(|| reason.into())
        };
        let of_gpu = || hindrance::of_gpu(&self.plugin.inventory.lock(), &self.gpu);
        let of_health = || self.plugin.unhealthy(&self.gpu).map(|why| format!("the GPU is unhealthy: {why}"));
        let of_liveness = || hindrance::of_liveness(terms.liveness_seconds, sizes.values().copied(), self.pace);
        let of_habit = || {
            let wanted = Duration::from_secs(terms.suspend_after_seconds?);
            let reason = "it keeps calling CUDA though the GPU does no work for it, as a monitor or a probe does; ask NVML instead";
            let is_habit = self.memos.get(&member.record.uid)?.calls.are_a_habit(Instant::now(), wanted);
            (is_habit && self.unloaded_for(member) > wanted + HABIT).then(|| reason.into())
        };
        own.or_else(of_gpu).or_else(of_health).or_else(is_alone).or_else(of_liveness).or_else(of_habit)
    }

    /// What calls a suspended owner back before it has asked.
    fn absent_hindrance(&self, member: &Member) -> Option<String> {
        let of_ram = || {
            let pod = &member.record.pods.first()?.uid;
            ram::pressure(pod, &member.lending.terms.memory, &member.lending.bytes, &self.plugin.loans.census())
        };
        let of_strangers = || hindrance::of_strangers(&self.plugin.inventory.lock(), &self.gpu);
        if member.role() == Role::Owner && member.lending.intent == Intent::Away {
            of_strangers().or_else(of_ram)
        } else {
            None
        }
    }

    fn hindrances(&self, sight: &Sight, requests: &Requests) -> BTreeMap<ClaimUid, String> {
        let mut hindrances = BTreeMap::new();
        let mut others_bytes = requests.incoming_bytes;
        for member in sight.members() {
            let has_agreed = match member.role() {
                Role::Owner => member.lending.terms.offers_gpu(),
                Role::Guest => member.lending.terms.may_be_suspended,
            };
            let is_on_gpu = matches!(member.lending.intent, Intent::Present | Intent::Leaving)
                && member.pids().all(|pid| self.states.get(&pid) != Some(&State::Checkpointed));
            if has_agreed {
                let present = || {
                    if is_on_gpu {
                        self.present_hindrance(member, sight, others_bytes)
                    } else {
                        self.absent_hindrance(member)
                    }
                };
                let found = self.lasting_hindrance(member).or_else(present);
                hindrances.extend(found.map(|reason| (member.record.uid.clone(), reason)));
            }
            if is_on_gpu && member.role() == Role::Owner {
                others_bytes += ram::with_margin(member.pids().filter_map(|pid| sight.on_gpu.get(&pid)).sum());
            }
        }
        hindrances
    }

    /// For how long it has made no call of CUDA.
    fn quiet_for(&self, member: &Member) -> Duration {
        self.memos.get(&member.record.uid).map_or(Duration::MAX, |memo| memo.calls.quiet_for(Instant::now()))
    }

    fn idle_for(&self, member: &Member) -> Duration {
        let watched_for = self.memos.get(&member.record.uid).map_or(Duration::ZERO, |memo| memo.watched_from.elapsed());
        self.quiet_for(member).min(self.unloaded_for(member)).min(watched_for)
    }

    /// For how long the GPU has done no work for it.
    fn unloaded_for(&self, member: &Member) -> Duration {
        Duration::from_secs(self.plugin.activity.idle_seconds(&self.gpu, &member.record.uid).unwrap_or(0))
    }

    fn wish(&self, sight: &Sight, requests: &Requests, hindrances: &BTreeMap<ClaimUid, String>) -> Wish {
        let may_be_away = |owner: &Member| {
            let Some(seconds) = owner.lending.terms.suspend_after_seconds else { return false };
            let is_idle = if owner.lending.is_told_to_suspend {
                self.quiet_for(owner) >= LEAST_QUIET
            } else {
                self.idle_for(owner) >= Duration::from_secs(seconds)
            };
            let may_leave = is_idle && requests.has_current_terms && !sight.is_paused && !sight.has_strangers;
            let is_fit = owner.gate.is_some() && !hindrances.contains_key(&owner.record.uid);
            is_fit && (may_leave || owner.lending.intent != Intent::Present)
        };
        let is_recalled = requests.has_arrival
            || requests.stopping_for.is_some()
            || self.plugin.inventory.lock().never_lent.contains(&self.gpu);
        if is_recalled || !sight.owners.iter().all(may_be_away) {
            Wish::Stay
        } else if sight.owners.iter().any(|owner| owner.lending.is_told_to_suspend) {
            Wish::Suspend
        } else {
            Wish::Lend
        }
    }

    fn verdict(&self, guest: &Member, sight: &Sight, requests: &Requests) -> Option<Ending> {
        let is_newcomer = |owner: &Member| !guest.lending.owners.contains(&owner.record.uid);
        let is_refused = self.memos.get(&guest.record.uid).is_some_and(|memo| memo.refusal.is_some());
        let is_in_the_way = !sight.owners.is_empty() && guest.pids().any(|pid| sight.on_gpu.contains_key(&pid));
        if guest.gate.is_none() {
            Some(Ending::Rebooted)
        } else if requests.has_arrival || sight.owners.iter().any(is_newcomer) {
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

    pub(super) fn assess(&self, sight: &Sight, requests: &Requests) -> Assessment {
        let options = &self.plugin.options;
        let hindrances = self.hindrances(sight, requests);
        let mut owner = self.side(&sight.owners, sight);
        if let Some(owner) = &mut owner {
            let is_waking = !owner.is_closed() && self.gate_set_at.elapsed() < WAKING;
            owner.waited = if is_waking { None } else { self.waiting_since.map(|since| since.elapsed()) };
        }
        let tolerated = sight.owners.iter().filter_map(|owner| owner.lending.terms.liveness_seconds);
        let may_suspend =
            |guest: &Member| guest.lending.terms.may_be_suspended && !hindrances.contains_key(&guest.record.uid);
        let situation = Situation {
            owner,
            guest: self.side(sight.guest.as_slice(), sight),
            wish: self.wish(sight, requests, &hindrances),
            may_suspend_guest: sight.guest.as_ref().is_some_and(may_suspend),
            verdict: sight.guest.as_ref().and_then(|guest| self.verdict(guest, sight, requests)),
            unwanted_for: self.wanted_at.elapsed(),
            free_bytes: self.growth.room_in(sight.free_bytes),
            has_strangers: sight.has_strangers,
            is_room_shrinking: self.growth.is_going_on(self.started_at.elapsed()),
            has_guests_remains: self.guests_pids.iter().any(|pid| !sight.is_of_a_member(*pid)),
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
