//! The pods that wait for a node, their order, and what wakes each of them.
//!
//! Pods that were refused for the same cause form a *group*. A change that could help wakes only the group's first
//! pod, and the next one when that has left the group. So a long queue of equal pods costs as little as one.
//!
//! A pod whose search is long goes to a *slow lane*, where it gets a turn only now and then while others wait.

mod lines;
mod refusal;
mod workload;

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxBuildHasher, FxHashMap};

use self::lines::Lines;
pub use self::refusal::{GateAdvice, Refused, Report};
pub use self::workload::{Attempt, LastEvent, ReserveTiming, State, Workload};
use crate::cache::ClusterCache;
use crate::cache::pod::{Order, PodInfo};
use crate::changes::Changes;
use crate::filters::affects_filters_of;
use crate::object::Key;
use crate::snapshot::Accounts;

/// While other pods are active, the slow lane gets one turn in this many, and only for a pod that is ahead of them.
const TURNS_PER_SLOW_TURN: u64 = 8;
/// After waking more groups than this, the queue lets them and some others have a turn before it wakes any again.
/// Otherwise a steady stream of changes would keep the end of the queue from ever being reached.
const FEW_GROUPS: usize = 64;

/// Pods with equal keys get the same answer, for as long as nothing in `wakes_on` happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    pub signature: u64,
    pub wakes_on: Changes,
}

impl Group {
    pub fn of_its_own(pod: &Key, wakes_on: Changes) -> Group {
        Group { signature: FxBuildHasher.hash_one(pod), wakes_on }
    }
}

/// Which pods may have a turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lanes {
    Both,
    OnlyOrdinary,
}

#[derive(Default)]
pub struct Queue {
    by_key: FxHashMap<Key, Box<Workload>>,
    active: Lines,
    /// The pod that has had the least work so far comes first.
    slow_lane: BTreeSet<(u64, Order)>,
    timers: BTreeSet<(Instant, Key)>,
    groups: FxHashMap<Group, BTreeSet<Order>>,
    /// How often each kind of change has happened.
    counts: [u64; u8::BITS as usize],
    /// Changes that have yet to wake their groups, and the turn from which they may.
    deferred: Changes,
    wake_from_turn: u64,
    turns: u64,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.by_key.len()
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Workload> {
        self.by_key.values().map(Box::as_ref)
    }

    pub fn get(&self, key: &Key) -> Option<&Workload> {
        self.by_key.get(key).map(Box::as_ref)
    }

    /// Orders the teams by what they hold now.
    pub fn follow(&mut self, accounts: &Accounts) {
        self.active.follow(accounts);
    }

    /// Changes that leave a workload's state, timer and group as they are can be made in place.
    pub fn get_mut(&mut self, key: &Key) -> Option<&mut Workload> {
        self.by_key.get_mut(key).map(Box::as_mut)
    }

    /// Grows with each change of one of these kinds.
    pub fn generation(&self, kinds: Changes) -> u64 {
        kinds.iter().map(|kind| self.counts[kind.bits().trailing_zeros() as usize]).sum()
    }

    /// The first pod that has yet to get its look at what is free.
    pub fn next(&self) -> Option<&Order> {
        self.active.foremost()
    }

    /// Takes a workload out, to be changed and [`put`](Queue::put) back. It stays a member of its group.
    pub fn take(&mut self, key: &Key) -> Option<Box<Workload>> {
        let mut workload = self.by_key.remove(key)?;
        match workload.state {
            State::Active => self.active.remove(workload.line, &workload.order),
            State::Searching => {
                self.slow_lane.remove(&(workload.spent, workload.order.clone()));
            }
            _ => {}
        }
        if let Some(timer) = workload.timer.take() {
            self.timers.remove(&(timer, key.clone()));
        }
        Some(workload)
    }

    /// Takes out the workload whose turn it is.
    pub fn take_next(&mut self, lanes: Lanes) -> Option<Box<Workload>> {
        let slow = match lanes {
            Lanes::Both => self.slow_lane.first().map(|(_, order)| order),
            Lanes::OnlyOrdinary => None,
        };
        let order = match (self.active.next(), slow) {
            (Some(active), Some(slow)) if slow < active && self.turns.is_multiple_of(TURNS_PER_SLOW_TURN) => slow,
            (active, slow) => active.or(slow)?,
        };
        let key = order.key.clone();
        self.turns += 1;
        self.take(&key)
    }

    fn leave_group(&mut self, workload: &mut Workload) {
        let Some(group) = workload.group.take() else { return };
        let Some(members) = self.groups.get_mut(&group) else { return };
        let was_first = members.first() == Some(&workload.order);
        members.remove(&workload.order);
        match members.first().map(|next| next.key.clone()) {
            Some(next) if was_first => self.wake(&next),
            Some(_) => {}
            None => {
                self.groups.remove(&group);
            }
        }
    }

    /// Puts a workload into a state. When `timer` is reached, it is among those that [`Queue::take_due`] returns.
    pub fn put(&mut self, mut workload: Box<Workload>, state: State, timer: Option<Instant>) {
        match state {
            State::Active => workload.line = self.active.insert(workload.order.clone()),
            State::Searching => {
                self.slow_lane.insert((workload.spent, workload.order.clone()));
            }
            State::Unschedulable(group) if workload.group == Some(group) => {}
            State::Unschedulable(group) => {
                self.leave_group(&mut workload);
                self.groups.entry(group).or_default().insert(workload.order.clone());
                workload.group = Some(group);
            }
            State::Gated | State::Backoff | State::Writing(_) | State::AwaitingBind => self.leave_group(&mut workload),
        }
        workload.state = state;
        workload.timer = timer;
        self.timers.extend(timer.map(|timer| (timer, workload.order.key.clone())));
        self.by_key.insert(workload.order.key.clone(), workload);
    }

    /// Puts a workload in line for a turn.
    pub fn activate(&mut self, workload: Box<Workload>) {
        let state = if workload.is_slow { State::Searching } else { State::Active };
        self.put(workload, state, None);
    }

    /// Gives a pod a turn, unless it is due one, is being written, or must back off.
    pub fn wake(&mut self, key: &Key) {
        let rests = |state| matches!(state, State::Gated | State::Unschedulable(_) | State::AwaitingBind);
        if self.by_key.get(key).is_some_and(|workload| rests(workload.state))
            && let Some(workload) = self.take(key)
        {
            self.activate(workload);
        }
    }

    pub fn remove(&mut self, key: &Key) -> Option<Box<Workload>> {
        let mut workload = self.take(key)?;
        self.leave_group(&mut workload);
        Some(workload)
    }

    /// Takes out a workload whose timer has been reached.
    pub fn take_due(&mut self, now: Instant) -> Option<Box<Workload>> {
        let (timer, key) = self.timers.first()?.clone();
        if timer <= now { self.take(&key) } else { None }
    }

    /// Wakes the groups that `changes`, or the pods in `moved`, could help.
    pub fn wake_for(&mut self, changes: Changes, moved: &[Arc<PodInfo>], cache: &ClusterCache) {
        let counted = if moved.is_empty() { changes } else { changes | Changes::PODS };
        for kind in counted.iter() {
            self.counts[kind.bits().trailing_zeros() as usize] += 1;
        }
        if self.turns < self.wake_from_turn && self.active.len() > 0 {
            self.deferred |= counted;
            return;
        }
        let changes = (changes | std::mem::take(&mut self.deferred)) - Changes::TAKEN - Changes::DISRUPTIONS;
        if changes.is_empty() && moved.is_empty() {
            return;
        }
        let is_helped = |group: &Group, first: &Key| {
            group.wakes_on.intersects(changes)
                || (group.wakes_on.contains(Changes::PODS)
                    && cache
                        .pods
                        .get(first)
                        .is_some_and(|pod| moved.iter().any(|other| affects_filters_of(other, pod, cache))))
        };
        let firsts = self.groups.iter().filter_map(|(group, members)| Some((group, &members.first()?.key)));
        let helped =
            Vec::from_iter(firsts.filter(|(group, first)| is_helped(group, first)).map(|(_, first)| first.clone()));
        let active_before = self.active.len();
        for key in &helped {
            self.wake(key);
        }
        let woken = self.active.len() - active_before;
        if woken > FEW_GROUPS {
            self.wake_from_turn = self.turns + 2 * woken as u64;
        }
    }
}
