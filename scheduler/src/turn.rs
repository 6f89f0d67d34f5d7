//! The leader's loop: it brings the queue up to date, has `actions` decide for the next pod, and `commit` apply that.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tessera_allocator::budget::{Budget, Unfinished};

use crate::actions::{self, Decision, Inputs, explain, gang};
use crate::admission::Waiting;
use crate::cache::pod::{Gate, Member, Order, Pending, PodInfo};
use crate::changes::Changes;
use crate::cluster::{Cluster, News};
use crate::commit::{self, Commit, GangCommit};
use crate::effect::Effect;
use crate::leader::LeaderState;
use crate::object::Key;
use crate::queue::{Attempt, GateAdvice, Lanes, Refused, State, Workload};

/// How many pods are served at once. The rest stay undecided, so a pod of higher priority can still pass them.
const MAX_SERVING: usize = 24;
/// Members of gangs are sent only while fewer are, so that a large gang does not keep other pods waiting.
const MAX_SERVING_FOR_GANGS: usize = 16;
/// An ordinary pod keeps its place in line until it has had this much work. The first of its kind needs several turns.
const WORK_IN_LINE: u64 = 10 * actions::TURN;
/// A pod in the slow lane gets an event about that once it has waited this long.
const EXPLAIN_SEARCHING_AFTER: Duration = Duration::from_secs(5);
const GANG_LOOKS_AGAIN: Duration = Duration::from_secs(1);

/// What a call of [`Scheduler::schedule_one`](crate::Scheduler::schedule_one) did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Turn {
    /// Nothing can be decided until something is observed or completed, or time passes.
    Idle,
    Ordinary,
    /// A part of a long search. The caller may rest before the next.
    Costly,
}

/// Notes that kube-scheduler has refused the pod's node, if the allocation is gone, and follows a new allocation.
/// Returns whether the allocation is gone only because kube-scheduler is preempting for the pod there.
fn follow_attempt(
    workload: &mut Workload,
    pod: &PodInfo,
    pending: &Pending,
    cluster: &mut Cluster,
    now: Instant,
) -> bool {
    let node = cluster.snapshot.pods.get(pod.key()).map(|placed| placed.node.clone());
    let mut is_preempting = false;
    let ended = workload.attempt.take_if(|attempt| Some(&attempt.node) != node.as_ref());
    if let Some(attempt) = ended
        && cluster.has_all_claims(pod, pending)
    {
        is_preempting = pending.nominated.as_ref() == Some(&attempt.node);
        if !is_preempting {
            tracing::info!(pod = %pod.key(), node = &*attempt.node, "kube-scheduler refused the node");
            cluster.scheduler_refusals += 1;
            workload.scheduler_refusals += 1;
            workload.refused_on.push(attempt.node);
        }
    }
    if let Some(node) = node
        && workload.attempt.is_none()
        && !actions::revocable_claims(pod, cluster).is_empty()
    {
        workload.attempt = Some(Attempt { node, at: now, unschedulable: pending.unschedulable.clone() });
    }
    is_preempting
}

/// The state of a replica that starts to lead, with every waiting pod in its queue.
pub fn start_leading(cluster: &mut Cluster, now: Instant) -> LeaderState {
    let unbound = cluster.cache.pods.values().filter(|pod| pod.pending.is_some());
    cluster.news = News { pods: unbound.map(|pod| pod.key().clone()).collect(), ..Default::default() };
    // Pods that the last leader allocated were let in by their quotas, whether or not their gates are off.
    for placed in cluster.snapshot.pods.unbound() {
        cluster.quotas.admit(placed.pod.key());
    }
    let mut leader = LeaderState::new(&cluster.settings);
    leader.catch_up(cluster, now);
    leader
}

impl LeaderState {
    /// Adds, wakes or removes the workload of a pod that has changed.
    fn update_workload(&mut self, key: &Key, cluster: &mut Cluster, now: Instant) {
        self.unfinished.remove(key);
        let pod = cluster.cache.pods.get(key).cloned();
        let waiting =
            pod.as_ref().and_then(|pod| Some((pod, pod.pending.as_ref().filter(|pending| pending.is_served)?)));
        let is_current = |workload: &Workload| waiting.is_some_and(|(pod, _)| pod.version.uid == workload.uid);
        if self.queue.get(key).is_some_and(|workload| !is_current(workload))
            && let Some(workload) = self.queue.remove(key)
        {
            cluster.admission.lock().turns.waiting.remove(&workload.uid);
            self.reservations.end(key, cluster);
            self.events.drop_explanation(key);
        }
        let Some((pod, pending)) = waiting else { return };
        if self.queue.get(key).is_none() {
            let priority = Reverse(pod.priority);
            let order = Order { priority, created: pod.created, first_seen: pod.version.number, key: key.clone() };
            let waiting = Waiting {
                order: order.clone(),
                is_delegated: false,
                is_in_gang: pod.gang.is_some(),
                models: pending.models.clone(),
            };
            cluster.admission.lock().turns.waiting.insert(pod.version.uid.clone(), waiting);
            self.queue.activate(Box::new(Workload::new(order, pod.version.uid.clone(), now)));
        }
        if let Some(workload) = self.queue.get_mut(key) {
            if workload.is_held_back {
                workload.since = now;
                workload.gate_from = now;
            }
            workload.is_held_back = pending.gate == Gate::Others;
        }
        self.queue.wake(key);
    }

    /// Whether a refused pod's turn would only repeat its last one.
    fn has_nothing_new(&self, workload: &Workload, now: Instant) -> bool {
        let Some(refusal) = &workload.refusal else { return false };
        let report = &refusal.report;
        refusal.generation == self.queue.generation(Refused::depends_on(report))
            && !report.has_expired(now)
            && report.gate != GateAdvice::KeepUntilOverdue
            && !workload.yields_to_allocations
            && workload.next_event_from.is_none_or(|from| now < from)
            && !(report.may_reserve && workload.reserve.is_due(self.queue.generation(Changes::all()), now))
    }

    fn in_flight(&self) -> usize {
        self.serving.len() - self.unsent.len()
    }

    /// Lets the queue know what has happened, and the webhook whose turn it is.
    pub fn catch_up(&mut self, cluster: &mut Cluster, now: Instant) {
        cluster.sync();
        for key in std::mem::take(&mut cluster.news.pods) {
            self.update_workload(&key, cluster, now);
        }
        for gang in std::mem::take(&mut cluster.news.gangs) {
            let mut members = cluster.cache.gangs.get(&gang).into_iter().flat_map(|gang| &gang.pods);
            let waits = |pod: &&Key| {
                self.queue.get(pod).is_some_and(|workload| matches!(workload.state, State::Unschedulable(_)))
            };
            if let Some(first) = members.find(waits) {
                self.queue.wake(first);
            }
        }
        while self.in_flight() < MAX_SERVING_FOR_GANGS
            && let Some(serve) = self.unsent.pop_front()
        {
            self.effects.push(Effect::Serve(serve));
        }
        // A pod that has gone may have had a reservation.
        cluster.sync();
        self.queue.follow(&cluster.snapshot.pods.accounts);
        let moved = std::mem::take(&mut cluster.news.moved);
        self.queue.wake_for(std::mem::take(&mut cluster.news.changes), &moved, &cluster.cache);
        while let Some(workload) = self.queue.take_due(now) {
            match workload.state {
                state @ State::Unschedulable(_) if self.has_nothing_new(&workload, now) => {
                    let timer = commit::next_look(&workload, self.queue.len(), now);
                    self.queue.put(workload, state, Some(timer));
                }
                _ => self.queue.activate(workload),
            }
        }
        let turns = &mut cluster.admission.lock().turns;
        turns.next = self.queue.next().cloned();
        turns.is_stale = false;
    }

    /// Puts back a workload whose decision needs another turn.
    fn go_on_later(&mut self, mut workload: Box<Workload>, pod: &PodInfo, now: Instant) {
        workload.is_slow |= workload.is_costly || workload.spent > WORK_IN_LINE;
        if workload.is_slow && workload.last_event.is_none() && now - workload.since >= EXPLAIN_SEARCHING_AFTER {
            let explanation = explain::still_searching();
            workload.waits_for = Some((explanation.obstacle, pod.claims.len()));
            self.record_event(&mut workload, &pod.version, &explanation, now);
        }
        self.queue.activate(workload);
    }

    /// The rest of a member's turn, in which its whole gang is decided.
    fn take_gang_turn(
        &mut self,
        mut workload: Box<Workload>,
        member: &Arc<Member>,
        pod: &Arc<PodInfo>,
        cluster: &mut Cluster,
        now: Instant,
    ) {
        let Some(pending) = pod.pending.as_deref() else { return self.queue.put(workload, State::Gated, None) };
        let spent = std::mem::take(&mut workload.spent);
        let is_out_of_budget = spent > actions::total_budget(cluster);
        // If the decision passes this member over, it looks again.
        self.queue.put(workload, State::Gated, Some(now + GANG_LOOKS_AGAIN));
        let mut state = self.gangs.remove(&member.gang).unwrap_or_default();
        let mut budget = Budget::new(actions::TURN);
        let inputs = Inputs { leader: self.view(), pod, pending, is_preempting: false, now };
        match gang::decide(member, &mut state, is_out_of_budget, cluster, inputs, &mut budget) {
            Ok(None) => {}
            Ok(Some((step, roster))) => {
                state.progress = None;
                GangCommit { leader: self, cluster, state: &mut state, roster: &roster, now }.apply(step);
            }
            Err(Unfinished) => {
                if let Some(mut workload) = self.queue.take(pod.key()) {
                    workload.spent = spent + budget.spent();
                    workload.is_costly |= budget.met_costly_work();
                    self.go_on_later(workload, pod, now);
                }
            }
        }
        self.gangs.insert(member.gang.clone(), state);
    }

    pub fn take_turn(&mut self, cluster: &mut Cluster, lanes: Lanes, now: Instant) -> Turn {
        self.catch_up(cluster, now);
        if self.in_flight() >= MAX_SERVING {
            return Turn::Idle;
        }
        let Some(mut workload) = self.queue.take_next(lanes) else { return Turn::Idle };
        let turn = if workload.state == State::Searching { Turn::Costly } else { Turn::Ordinary };
        let pod = cluster.cache.pods.get(&workload.order.key).cloned();
        let Some((pod, pending)) = pod.as_ref().and_then(|pod| Some((pod, pod.pending.as_deref()?))) else {
            // The news of its end is still to be read.
            self.queue.put(workload, State::Gated, None);
            return turn;
        };
        // Kueue reads a pod's templates before it takes its own gate off.
        self.effects.extend(self.templates.create_missing(pending, &cluster.cache, now));
        let is_preempting = follow_attempt(&mut workload, pod, pending, cluster, now);

        // The work so far is kept for the pod's next turn, unless the pod itself is decided in this one.
        let mut progress = self.unfinished.remove(pod.key());
        let mut budget = Budget::new(actions::TURN);
        let inputs = Inputs { leader: self.view(), pod, pending, is_preempting, now };
        let decision = actions::decide(cluster, &workload, &mut progress, inputs, &mut budget);
        if let Some(progress) = progress {
            self.unfinished.insert(pod.key().clone(), progress);
        }
        workload.spent += budget.spent();
        workload.is_costly |= budget.met_costly_work();
        match decision {
            Ok(Decision::WithGang(member)) => self.take_gang_turn(workload, &member, pod, cluster, now),
            Ok(decision) => {
                workload.spent = 0;
                self.unfinished.remove(pod.key());
                Commit { leader: self, cluster, pod, pending, now }.apply(workload, decision);
            }
            Err(Unfinished) => self.go_on_later(workload, pod, now),
        }
        self.catch_up(cluster, now);
        turn
    }
}
