//! Carries out a step, and takes in the driver's answers.

use std::time::{Duration, Instant};

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use rustix::process::{Signal, kill_process};
use tessera_lending::{Call, Ending, Intent, Role, Side, Situation, State, Step};

use super::assess::Assessment;
use super::snapshot::{Member, Snapshot};
use super::{Lender, PendingCall, report};
use crate::host::cuda::checkpoint::{NOT_INITIALIZED, NOT_READY, OUT_OF_MEMORY};
use crate::host::{cdi, processes};
use crate::lending::helper::{Answer, Helper};
use crate::lending::{gate, hindrance};
use crate::record::{ClaimUid, Lending};

const MOST_SPARE_BYTES: u64 = 256 << 20;
/// A call may take this long, and four times what its move should.
const LEAST_PATIENCE: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// How long an owner is left alone after the driver has refused to suspend it, or has found it at work.
const BACKOFF_AFTER_REFUSAL: Duration = Duration::from_secs(600);
const BACKOFF_AFTER_WORK: Duration = Duration::from_secs(60);

fn signal(pid: u32, signal: Signal) {
    if let Err(error) = processes::kill_with(&[pid], |pid| kill_process(pid, signal)) {
        tracing::warn!("sending {signal:?} to process {pid}: {error:#}");
    }
}

/// Enters a new intent in a claim's record, with what a later step will need to know.
fn set_intent(lending: &mut Lending, intent: Intent, member: &Member, side: &Side, free_bytes: u64) {
    if lending.intent == Intent::Present {
        lending.left_at = Timestamp::now().as_second();
    }
    lending.intent = intent;
    match intent {
        Intent::Present => lending.bytes.clear(),
        Intent::Away => {
            let own = side.processes.iter().filter(|process| member.pids().any(|pid| pid == process.pid));
            lending.bytes = own.map(|process| (process.pid, process.bytes)).collect();
            // A program that has filled the GPU to the brim must fit again.
            lending.spare_bytes = MOST_SPARE_BYTES.min(free_bytes / 2);
        }
        Intent::Returning => lending.is_told_to_suspend = false,
        Intent::Leaving | Intent::Ended => {}
    }
}

fn side_of(situation: &Situation, role: Role) -> anyhow::Result<&Side> {
    let side = match role {
        Role::Owner => &situation.owner,
        Role::Guest => &situation.guest,
    };
    side.as_ref().context("the side has gone")
}

/// What follows from a call that has failed.
struct Failure {
    /// The state in which it leaves the process. `None` if that has not changed.
    state: Option<State>,
    reason: String,
    /// For how long no other attempt is made.
    backoff: Duration,
}

impl Failure {
    fn of_refusal(call: Call, status: u32) -> Failure {
        let state = match (call, status) {
            (Call::Lock, _) | (Call::GetState, NOT_INITIALIZED) => State::Running,
            (Call::Restore, OUT_OF_MEMORY) => State::Failed,
            _ => State::Unknown,
        };
        let backoff = if status == NOT_READY { BACKOFF_AFTER_WORK } else { BACKOFF_AFTER_REFUSAL };
        Failure { state: Some(state), reason: hindrance::of_refusal(call, status), backoff }
    }
}

impl Lender {
    pub(super) fn perform(&mut self, step: Step, snapshot: &Snapshot, assessment: &Assessment) -> anyhow::Result<()> {
        if step != Step::KillGuest {
            tracing::info!("step: {step:?}");
        }
        let side = |role| side_of(&assessment.situation, role);
        match step {
            Step::Record(role, intent) => self.record(role, intent, side(role)?, snapshot),
            Step::End(ending) => {
                if let Some(guest) = &snapshot.guest {
                    self.end(guest, ending, assessment);
                }
            }
            Step::SetGate(role, state) => {
                for member in snapshot.side(role).iter().filter(|member| member.gate.is_some()) {
                    gate::set(&gate::path(&self.plugin.settings, &member.record.uid), state)?;
                }
                if role == Role::Owner {
                    self.gate_set_at = Instant::now();
                }
            }
            Step::Call(role, call, pid) => {
                let member = snapshot.side(role).iter().find(|member| member.pids().any(|own| own == pid));
                let bytes =
                    side(role)?.processes.iter().find(|process| process.pid == pid).map_or(0, |process| process.bytes);
                let claim = member.context("the process has no claim")?.record.uid.clone();
                let was_stopped = processes::is_stopped(pid);
                self.call(PendingCall { role, claim, pid, call, bytes, since: Instant::now(), was_stopped });
            }
            Step::KillGuest => {
                if let Some(guest) = &snapshot.guest {
                    self.kill(guest)?;
                }
            }
            Step::KillFailed(pid) => {
                for member in snapshot.members().filter(|member| member.pids().any(|own| own == pid)) {
                    self.plugin.events.record_warning(&member.record, "GpuStateLost", report::STATE_LOST);
                }
                processes::kill(&[pid])?;
                std::thread::sleep(RETRY_AFTER);
            }
        }
        Ok(())
    }

    fn refuse(&mut self, claim: &ClaimUid, reason: String, backoff: Duration) {
        self.tracked(claim).refusal = Some((reason, Instant::now() + backoff));
    }

    fn record(&mut self, role: Role, intent: Intent, side: &Side, snapshot: &Snapshot) {
        if side.intent == Intent::Present {
            self.states.extend(side.processes.iter().map(|process| (process.pid, State::Running)));
        }
        for member in snapshot.side(role).iter().filter(|member| member.lending.has_gate) {
            let change = |lending: &mut Lending| set_intent(lending, intent, member, side, snapshot.free_bytes);
            let Err(error) = self.plugin.records.change_lending(&member.record.uid, change) else { continue };
            tracing::warn!("{error:#}");
            // Nothing may be suspended that a later plugin would not know of.
            if matches!(intent, Intent::Leaving | Intent::Away) {
                self.refuse(&member.record.uid, format!("{error:#}"), BACKOFF_AFTER_REFUSAL);
            }
        }
        if intent == Intent::Present || (role == Role::Owner && intent == Intent::Leaving) {
            self.plugin.loans.forget_census();
        }
    }

    /// Ends a guest. Its spec is removed, so that none of its containers can start again.
    fn end(&mut self, guest: &Member, ending: Ending, assessment: &Assessment) {
        let uid = &guest.record.uid;
        let message = report::why_ended(ending, assessment.hindrances.get(uid), &assessment.situation.limits);
        self.plugin.events.record_warning(&guest.record, "GpuLoanEnded", &format!("The pod is evicted: {message}."));
        self.plugin.metrics.guests_ended.inc();
        let recorded = self.plugin.records.change_lending(uid, |lending| {
            lending.intent = Intent::Ended;
            lending.ending = Some(message);
        });
        if let Err(error) = recorded.and(cdi::remove(&self.plugin.settings.cdi_dir, uid)) {
            tracing::warn!("{error:#}");
        }
    }

    fn kill(&mut self, guest: &Member) -> anyhow::Result<()> {
        if self.pending.as_ref().is_some_and(|pending| pending.role == Role::Guest) {
            self.pending = None;
            self.helper = None;
        }
        // Whatever has started a process that passes no gate could start another.
        let pids = if guest.strays.is_empty() {
            guest.meters.iter().map(|meter| meter.pid).collect()
        } else {
            processes::all_of(&guest.record.uid)
        };
        processes::kill(&pids).context("ending the guest")
    }

    fn helper(&mut self) -> anyhow::Result<&mut Helper> {
        let helper = match self.helper.take() {
            Some(helper) => helper,
            None => Helper::start(self.plugin.driver()?.tools.own_program(&self.plugin.known_gpu(&self.gpu)?.uuid))?,
        };
        Ok(self.helper.insert(helper))
    }

    /// Starts the helper ahead of time, so that an owner that returns need not wait for CUDA to start in it.
    pub(super) fn warm_up_helper(&mut self) {
        if let Err(error) = self.helper() {
            tracing::warn!("{error:#}");
        }
    }

    fn call(&mut self, pending: PendingCall) {
        // The driver's thread in a stopped process would never answer.
        if pending.was_stopped {
            signal(pending.pid, Signal::CONT);
        }
        match self.helper().and_then(|helper| helper.ask(pending.call, pending.pid)) {
            Ok(()) => self.pending = Some(pending),
            Err(error) => self.conclude(&pending, Answer::NotMade(format!("{error:#}"))),
        }
    }

    pub(super) fn take_answer(&mut self, limit: Duration) {
        let Some(pending) = self.pending.take() else { return };
        let patience = LEAST_PATIENCE + self.pace.time_for(pending.call, pending.bytes) * 4;
        match self.helper.as_ref().map_or(Some(Answer::Lost), |helper| helper.answer(limit)) {
            Some(answer) => self.conclude(&pending, answer),
            None if pending.since.elapsed() > patience => self.conclude(&pending, Answer::Lost),
            None => self.pending = Some(pending),
        }
    }

    fn conclude(&mut self, pending: &PendingCall, answer: Answer) {
        let PendingCall { role, pid, call, .. } = *pending;
        tracing::info!(took = ?pending.since.elapsed(), bytes = pending.bytes, "{call:?} of {pid}: {answer:?}");
        if pending.was_stopped {
            signal(pid, Signal::STOP);
        }
        let failure = match answer {
            Answer::Done(state) => {
                self.pace.learn(call, pending.bytes, pending.since.elapsed());
                self.states.insert(pid, state);
                return;
            }
            // Its kernels may end before the owner's patience does.
            Answer::Refused(NOT_READY) if role == Role::Guest && call == Call::Lock => return,
            Answer::Refused(status) => Failure::of_refusal(call, status),
            Answer::NotMade(why) => {
                self.helper = None;
                let reason = format!("CUDA's checkpoint calls cannot be made: {why}");
                Failure { state: None, reason, backoff: BACKOFF_AFTER_WORK }
            }
            Answer::Lost => {
                self.helper = None;
                let reason = format!("cuCheckpointProcess{call:?} gave no answer");
                Failure { state: Some(State::Unknown), reason, backoff: BACKOFF_AFTER_REFUSAL }
            }
        };
        if let Some(state) = failure.state {
            self.states.insert(pid, state);
        }
        // A process that has ended says nothing about its pod.
        if processes::is_alive(pid) {
            self.retry_at = Instant::now() + if role == Role::Owner { RETRY_AFTER } else { Duration::ZERO };
            self.refuse(&pending.claim, failure.reason, failure.backoff);
        }
    }
}
