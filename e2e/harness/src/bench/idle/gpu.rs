//! One owner of the trace on its GPU, and the guests that come there.

use std::time::Duration;

use tessera_lending::model::Model;
use tessera_lending::{Gate, Intent, Limits, Pace, Role, Wish};

use super::Owner;

pub const SUSPEND_AFTER: Duration = Duration::from_secs(300);
/// The plugin reads the load every 3 s, and looks at an owner every second.
const NOTICING: Duration = Duration::from_secs(4);
/// The chart's defaults.
const LIMITS: Limits =
    Limits { longest_return: Duration::from_secs(15), longest_suspension: Duration::from_secs(1800) };
const GPU_BYTES: u64 = 80 << 30;
/// From a guest's allocation to its prepare, and from the opening of its gate to its first work.
const BINDING: Duration = Duration::from_secs(2);
const STARTING: Duration = Duration::from_secs(10);
/// The GPU time that a guest needs, and the time from its end until its claim is free.
const WORK: Duration = Duration::from_secs(1800);
const LEAVING: Duration = Duration::from_secs(10);
const CALL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Tally {
    pub won: Duration,
    /// The part of that which went to guests that did not finish.
    pub of_evicted: Duration,
    pub finished: usize,
    pub evicted: usize,
    pub waits: Vec<Duration>,
    pub suspended: Duration,
    pub gib_seconds_in_ram: f64,
}

#[derive(Clone, Copy)]
enum Stage {
    /// Until then.
    Binding(Duration),
    Prepared,
    /// Until then.
    Leaving(Duration),
}

struct Guest {
    job: usize,
    bytes: u64,
    stage: Stage,
    /// For how long it has had the GPU.
    ran: Duration,
}

pub struct Gpu<'a> {
    owner: &'a Owner,
    model: Model,
    /// How many of the owner's stretches of work have begun.
    begun: usize,
    guest: Option<Guest>,
    is_reported_lendable: bool,
}

impl<'a> Gpu<'a> {
    pub fn new(owner: &'a Owner, pace: Pace) -> Gpu<'a> {
        let mut model = Model::new(GPU_BYTES, pace, LIMITS, owner.held.start);
        model.ask(Role::Owner, Some(owner.bytes), CALL);
        Gpu { owner, model, begun: 0, guest: None, is_reported_lendable: false }
    }

    pub fn add_guest(&mut self, job: usize, bytes: u64) {
        self.guest = Some(Guest { job, bytes, stage: Stage::Binding(self.model.now + BINDING), ran: Duration::ZERO });
    }

    fn follow_owner(&mut self) {
        if self.owner.busy.get(self.begun).is_some_and(|busy| busy.start <= self.model.now) {
            self.begun += 1;
            let new_bytes = if self.owner.grows { Some(0) } else { None };
            self.model.ask(Role::Owner, new_bytes, CALL);
        }
        let idle_since = self.owner.busy[..self.begun].last().map_or(self.owner.held.start, |busy| busy.end);
        self.model.wish = if self.model.now >= idle_since + SUSPEND_AFTER + NOTICING { Wish::Lend } else { Wish::Stay };
    }

    /// Returns the guest's job once its claim is free.
    fn follow_guest(&mut self, tally: &mut Tally) -> Option<usize> {
        let now = self.model.now;
        let guest = self.guest.as_mut()?;
        let is_ended = self.model.guest.as_ref().is_some_and(|pod| pod.intent == Intent::Ended);
        match guest.stage {
            Stage::Binding(until) if until <= now => {
                self.model.add_guest(true);
                self.model.ask(Role::Guest, Some(guest.bytes), CALL);
                guest.stage = Stage::Prepared;
            }
            Stage::Prepared if is_ended => {
                tally.evicted += 1;
                tally.of_evicted += guest.ran.saturating_sub(STARTING);
                guest.stage = Stage::Leaving(now + LEAVING);
            }
            Stage::Prepared if guest.ran >= STARTING + WORK => {
                tally.finished += 1;
                self.model.guest = None;
                guest.stage = Stage::Leaving(now + LEAVING);
            }
            Stage::Leaving(until) if until <= now => {
                self.model.guest = None;
                return self.guest.take().map(|guest| guest.job);
            }
            _ => {}
        }
        None
    }

    /// Returns the job of a guest that has gone.
    pub fn advance_to(&mut self, end: Duration, tally: &mut Tally) -> Option<usize> {
        while self.model.now < end {
            self.follow_owner();
            let before = self.model.now;
            let can_work = self.model.guest.as_ref().is_some_and(|guest| guest.gate == Gate::Open && guest.can_work());
            let is_suspended = self.model.owner.as_ref().is_some_and(|owner| owner.is_suspended());
            if self.model.is_at_rest() {
                let next_work = self.owner.busy.get(self.begun).map_or(end, |busy| busy.start.clamp(before, end));
                self.model.pass(next_work - before);
            } else {
                self.model.look();
            }
            let passed = self.model.now - before;
            if can_work && let Some(guest) = &mut self.guest {
                tally.won += (guest.ran + passed).saturating_sub(guest.ran.max(STARTING));
                guest.ran += passed;
            }
            if is_suspended {
                tally.suspended += passed;
                tally.gib_seconds_in_ram += passed.as_secs_f64() * self.owner.bytes as f64 / f64::from(1 << 30);
            }
        }
        self.follow_guest(tally)
    }

    /// Whether the GPU can take a guest, if that has changed.
    pub fn take_lendable_change(&mut self) -> Option<bool> {
        let is_lendable = self.model.wish == Wish::Lend && self.model.guest.is_none();
        let was_lendable = std::mem::replace(&mut self.is_reported_lendable, is_lendable);
        (is_lendable != was_lendable).then_some(is_lendable)
    }

    /// Returns the job of the guest that is still there.
    pub fn finish(self, tally: &mut Tally) -> Option<usize> {
        tally.waits.extend(self.model.owner.iter().flat_map(|owner| &owner.waits));
        self.guest.map(|guest| guest.job)
    }
}
