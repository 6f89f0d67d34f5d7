//! The next step for one GPU.

use std::time::Duration;

use crate::{Call, Ending, Gate, Intent, Role, Side, Situation, State, Wish};

/// What an owner must find free beside a guest's memory, for the kernels that it loads next.
const HEADROOM: u64 = 1 << 30;
/// How long an owner stays suspended for the next guest.
const LINGER: Duration = Duration::from_secs(30);
/// How long a guest's calls get to end, however slow the owner's restore is going to be.
const LEAST_GRACE: Duration = Duration::from_secs(1);
/// The time of a move is only an estimate.
const CAUTION: f64 = 1.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// With [`Intent::Away`], what each process holds is recorded too.
    Record(Role, Intent),
    /// Record [`Intent::Ended`] for the guest, and have it evicted.
    End(Ending),
    SetGate(Role, Gate),
    Call(Role, Call, u32),
    /// Kill all that the guest has on the GPU. A call about it is not waited for.
    KillGuest,
    /// Kill an owner's process whose state the driver has lost, since it would wait for good.
    KillFailed(u32),
}

/// The step that sets the side's gates, unless they are all as `wanted`.
fn set_gate(role: Role, side: &Side, wanted: Gate) -> Option<Step> {
    side.gates.iter().any(|gate| *gate != wanted).then_some(Step::SetGate(role, wanted))
}

/// The step that makes `call` for the side's first process in `state`, if it has one.
fn call(role: Role, side: &Side, state: State, call: Call) -> Option<Step> {
    Some(Step::Call(role, call, side.first_in(state)?))
}

impl Situation {
    fn guest_is_off_gpu(&self) -> bool {
        let is_moving_in = self.is_about(Role::Guest, &[Call::Restore]);
        self.guest.as_ref().is_none_or(Side::is_off_gpu) && !is_moving_in && !self.has_guests_remains
    }

    /// Whether all that a side has yet to restore fits in what is free now.
    fn has_room_for(&self, side: &Side, more: u64) -> bool {
        let needed: u64 = side.to_restore().map(|process| process.bytes).sum();
        needed == 0 || needed + side.spare_bytes + more <= self.free_bytes
    }

    fn has_room_for_owner(&self, owner: &Side) -> bool {
        self.has_room_for(owner, if self.guest_is_off_gpu() { 0 } else { HEADROOM })
    }

    /// Whether the guest is to be on the GPU.
    fn is_guests_turn(&self) -> bool {
        let has_gpu = self.guest.as_ref().is_some_and(|guest| guest.intent == Intent::Present);
        // A plugin that has just started has yet to ask about an owner that an earlier one has suspended.
        let was_off_gpu = |owner: &Side| has_gpu && owner.all_in(&[State::Checkpointed, State::Unknown]);
        self.owner
            .as_ref()
            .is_none_or(|owner| owner.intent == Intent::Away && (owner.is_off_gpu() || was_off_gpu(owner)))
    }

    /// Whether there is a guest that wants the GPU.
    fn is_wanted(&self) -> bool {
        self.guest.as_ref().is_some_and(|guest| guest.intent != Intent::Ended)
    }

    /// What is left of the guest's call that is under way, and of the moves that will take it off the GPU.
    fn time_to_move_out(&self, guest: &Side) -> Duration {
        let mut total = Duration::ZERO;
        for process in &guest.processes {
            let time_for = |call| self.pace.time_for(call, process.bytes);
            total += match self.underway.filter(|underway| underway.pid == process.pid) {
                Some(underway) if underway.call == Call::Checkpoint => {
                    time_for(Call::Checkpoint).saturating_sub(underway.elapsed)
                }
                Some(underway) => time_for(underway.call).saturating_sub(underway.elapsed) + time_for(Call::Checkpoint),
                None if process.state == State::Checkpointed => Duration::ZERO,
                None => time_for(Call::Checkpoint),
            };
        }
        total
    }

    /// Whether the guest's move would make the owner, which has waited for so long, wait past the limit.
    fn is_too_slow(&self, owner: &Side, guest: &Side, waited: Duration, fits_beside: bool) -> bool {
        let restores = owner.to_restore().map(|process| self.pace.time_for(Call::Restore, process.bytes));
        let restore: Duration = restores.sum();
        let is_over = |rest: Duration| waited + rest.mul_f64(CAUTION) > self.limits.longest_return;
        if fits_beside && !self.is_about(Role::Guest, &[Call::Checkpoint, Call::Restore]) {
            !guest.is_still() && waited > LEAST_GRACE && is_over(restore)
        } else {
            is_over(restore + self.time_to_move_out(guest))
        }
    }

    /// Whether the driver is working on one of `calls` for this side.
    fn is_about(&self, role: Role, calls: &[Call]) -> bool {
        self.underway.is_some_and(|underway| underway.role == role && calls.contains(&underway.call))
    }

    /// Why the guest must lose the GPU for good, if it must.
    fn ending(&self, guest: &Side) -> Option<Ending> {
        if self.verdict.is_some() {
            return self.verdict;
        }
        if guest.first_in(State::Failed).is_some() {
            return Some(Ending::Failed);
        }
        if guest.intent != Intent::Present && guest.absent_for > self.limits.longest_suspension {
            return Some(Ending::SuspendedTooLong);
        }
        let owner = self.owner.as_ref()?;
        if self.is_guests_turn() {
            return None;
        }
        if guest.has_strays {
            return Some(Ending::Stray);
        }
        let is_moving_in = self.is_about(Role::Guest, &[Call::Restore]);
        let has_nothing_there = guest.all_in(&[State::Checkpointed]) && !is_moving_in;
        if has_nothing_there && (guest.intent == Intent::Away || !guest.is_in_call) {
            let is_too_late = !self.may_suspend_guest && guest.processes.is_empty() && self.wish == Wish::Stay;
            return if is_too_late { Some(Ending::Evicted) } else { None };
        }
        // What is free says nothing while a restore takes its part.
        if self.is_about(Role::Owner, &[Call::Restore]) {
            return None;
        }
        // Then the guest need only stand still until the owner is back.
        let fits_beside = owner.intent == Intent::Returning && self.has_room_for(owner, HEADROOM);
        if !self.may_suspend_guest && !fits_beside && guest.intent != Intent::Away {
            return Some(Ending::Evicted);
        }
        // The rest is about an owner that is waiting for its GPU.
        let waited = owner.waited?;
        let is_past_limit = self.is_too_slow(owner, guest, waited, fits_beside);
        // A guest that is only being asked about, after a restart of the plugin, may well be off the GPU.
        let may_be_gone = guest.first_in(State::Unknown).is_some() && waited <= LEAST_GRACE;
        (is_past_limit && !may_be_gone).then_some(Ending::TooSlow)
    }

    /// The intent to record for the owner, if it has to change.
    fn owners_intent(&self, owner: &Side) -> Option<Intent> {
        let is_due = self.wish == Wish::Suspend || (self.wish == Wish::Lend && self.is_wanted());
        let may_stay_away = is_due || (self.wish == Wish::Lend && self.unwanted_for < LINGER);
        let is_asking = owner.waited.is_some() || owner.has_strays;
        let has_failed = owner.first_in(State::Failed).is_some();
        match owner.intent {
            Intent::Present if is_due && !is_asking && !owner.is_in_call && self.guest_is_off_gpu() => {
                Some(Intent::Leaving)
            }
            Intent::Leaving if owner.is_in_call => Some(Intent::Returning),
            Intent::Leaving | Intent::Away if is_asking || has_failed || !may_stay_away => Some(Intent::Returning),
            // The gate has been made anew after a reboot, or a return could not be recorded.
            Intent::Away if !owner.is_closed() => Some(Intent::Returning),
            Intent::Ended => Some(Intent::Returning),
            _ => None,
        }
    }

    /// The intent to record for the guest, if it has to change.
    fn guests_intent(&self, guest: &Side) -> Option<Intent> {
        match guest.intent {
            Intent::Present | Intent::Returning if !self.is_guests_turn() => Some(Intent::Leaving),
            Intent::Leaving | Intent::Away if self.is_guests_turn() && !self.has_strangers => Some(Intent::Returning),
            _ => None,
        }
    }

    /// `open` is the gate that the side gets once it is back.
    fn come_back(&self, role: Role, side: &Side, may_restore: bool, open: Gate) -> Option<Step> {
        if let Some(pid) = side.first_in(State::Failed) {
            return Some(Step::KillFailed(pid));
        }
        if side.to_restore().next().is_some() {
            // A process that was never locked must not take the room either.
            let is_quiet = side.first_in(State::Running).is_none() || !side.is_in_call;
            let is_safe = may_restore && is_quiet && !self.is_room_shrinking;
            let restore = if is_safe { call(role, side, State::Checkpointed, Call::Restore) } else { None };
            return call(role, side, State::Unknown, Call::GetState).or(restore);
        }
        call(role, side, State::Locked, Call::Unlock)
            .or_else(|| set_gate(role, side, open))
            .or(Some(Step::Record(role, Intent::Present)))
    }

    fn owners_step(&self, owner: &Side) -> Option<Step> {
        let open = if self.guest_is_off_gpu() { Gate::Open } else { Gate::Crowded };
        match owner.intent {
            Intent::Present => set_gate(Role::Owner, owner, open),
            Intent::Leaving | Intent::Away => leave(Role::Owner, owner),
            Intent::Returning | Intent::Ended => {
                let guest_is_still = self.guest.as_ref().is_none_or(Side::is_still);
                self.come_back(Role::Owner, owner, guest_is_still && self.has_room_for_owner(owner), open)
            }
        }
    }

    fn guests_step(&self, guest: &Side) -> Option<Step> {
        match guest.intent {
            Intent::Present => set_gate(Role::Guest, guest, Gate::Open),
            Intent::Leaving if !self.may_suspend_guest && guest.is_still() && !guest.is_off_gpu() => None,
            Intent::Leaving | Intent::Away => leave(Role::Guest, guest),
            Intent::Returning => self.come_back(Role::Guest, guest, self.has_room_for(guest, 0), Gate::Open),
            Intent::Ended => None,
        }
    }

    /// What is done about the guest even while the driver works on a call.
    fn stop_guest(&self, guest: &Side) -> Option<Step> {
        if guest.intent == Intent::Ended {
            let is_there = !guest.processes.is_empty() || guest.has_strays || guest.is_in_call;
            let kill = if is_there { Some(Step::KillGuest) } else { None };
            return set_gate(Role::Guest, guest, Gate::Closed).or(kill);
        }
        if let Some(ending) = self.ending(guest) {
            return Some(Step::End(ending));
        }
        if self.guests_intent(guest) == Some(Intent::Leaving) {
            return Some(Step::Record(Role::Guest, Intent::Leaving));
        }
        if guest.intent == Intent::Leaving { set_gate(Role::Guest, guest, Gate::Closed) } else { None }
    }
}

/// The next step in taking a side off the GPU.
fn leave(role: Role, side: &Side) -> Option<Step> {
    if let Some(step) = set_gate(role, side, Gate::Closed).or_else(|| call(role, side, State::Unknown, Call::GetState))
    {
        return Some(step);
    }
    if side.intent == Intent::Leaving {
        let lock = call(role, side, State::Running, Call::Lock);
        return if side.is_in_call { None } else { lock.or(Some(Step::Record(role, Intent::Away))) };
    }
    call(role, side, State::Running, Call::Lock).or_else(|| call(role, side, State::Locked, Call::Checkpoint))
}

/// `None` if there is nothing to do until something changes. The owner's steps come before the guest's.
pub fn next(situation: &Situation) -> Option<Step> {
    let owner = situation.owner.as_ref();
    let guest = situation.guest.as_ref();
    if let Some(intent) = owner.and_then(|owner| situation.owners_intent(owner)) {
        return Some(Step::Record(Role::Owner, intent));
    }
    if let Some(step) = guest.and_then(|guest| situation.stop_guest(guest)) {
        return Some(step);
    }
    let owners_step = owner.and_then(|owner| situation.owners_step(owner));
    let guests_step = guest.and_then(|guest| match situation.guests_intent(guest) {
        Some(intent) => Some(Step::Record(Role::Guest, intent)),
        None => situation.guests_step(guest),
    });
    match situation.underway {
        None => owners_step.or(guests_step),
        // A guest's move can take a minute, and the owner may need nothing but its gate.
        Some(underway) if underway.role == Role::Guest => owners_step
            .filter(|step| matches!(step, Step::SetGate(Role::Owner, _) | Step::Record(Role::Owner, Intent::Present))),
        Some(_) => None,
    }
}
