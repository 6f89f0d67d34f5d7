//! Which devices are taken, by which claims, and on what grounds. It never grants overlapping holds, but for one
//! guest beside owners that their plugin has found idle.
//!
//! Admission comes before the API server's commit, so an approval holds its devices until the watch shows a later
//! version of the claim. If none comes, the controller makes one (a fence), which also dooms the approved write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tessera_allocator::SharedGpus;
use tessera_api::device_id::DeviceId;
use tessera_api::usage::Usage;

use crate::cache::claims::{Held, Tenure};
use crate::cache::nodes::Lendable;
use crate::effect::Ticket;
use crate::object::{Key, Version};

const FENCE_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HoldState {
    /// The API server has the allocation.
    Stored,
    /// This controller is writing it.
    Assumed(Ticket),
    /// A write that was based on this version of the claim may yet succeed.
    Approved(u64),
}

/// One device of one claim, in one state.
pub struct Hold {
    /// The claim's UID.
    pub claim: Arc<str>,
    state: HoldState,
    pub device: DeviceId,
    pub tenure: Tenure,
}

/// What the ledger must know of a node to judge an allocation on it.
pub struct NodeView {
    pub gpus: SharedGpus,
    pub offline: Option<String>,
    pub lendable: Lendable,
}

struct Entry {
    key: Key,
    /// The states in which the claim holds something, and where.
    holds: Vec<(HoldState, Arc<str>)>,
}

/// What has changed since the scheduler last looked.
#[derive(Default)]
pub struct Changed {
    pub nodes: BTreeSet<Arc<str>>,
    pub claims: BTreeSet<Key>,
}

/// Claims are known by their UIDs.
#[derive(Default)]
pub struct Ledger {
    pub nodes: FxHashMap<Arc<str>, NodeView>,
    by_node: FxHashMap<Arc<str>, Vec<Hold>>,
    by_claim: FxHashMap<Arc<str>, Entry>,
    /// The claims that have approvals, with the latest version approved and when to fence it.
    approvals: BTreeMap<Arc<str>, (Version, Instant)>,
    /// The claims with an assumed hold for which the webhook has passed a write, and the latest version that one was
    /// based on.
    passed: FxHashMap<Arc<str>, Version>,
    changed: Changed,
}

impl Ledger {
    fn holds_on(&self, node: &str) -> &[Hold] {
        self.by_node.get(node).map_or(&[], Vec::as_slice)
    }

    /// The devices that are held on a node, each with its claim. A claim that holds one in two states has it once.
    pub fn on(&self, node: &str) -> impl Iterator<Item = &Hold> {
        let holds = self.holds_on(node);
        let firsts = holds.iter().enumerate().filter(move |(position, hold)| {
            let is_twin =
                |other: &Hold| other.state != hold.state && other.claim == hold.claim && other.device == hold.device;
            !holds[..*position].iter().any(is_twin)
        });
        firsts.map(|(_, hold)| hold)
    }

    /// The namespace and name of a claim that holds something.
    pub fn key_of(&self, claim: &str) -> Option<&Key> {
        self.by_claim.get(claim).map(|entry| &entry.key)
    }

    /// Whether the scheduler has taken every change.
    pub fn is_seen(&self) -> bool {
        self.changed.nodes.is_empty()
    }

    /// The states in which a claim holds something, and where.
    pub fn holds_of(&self, claim: &str) -> &[(HoldState, Arc<str>)] {
        self.by_claim.get(claim).map_or(&[], |entry| &entry.holds)
    }

    /// Whether the claim holds exactly these devices in a state that passes `test`.
    pub fn holds_exactly(&self, claim: &str, held: &Held, test: impl Fn(HoldState) -> bool) -> bool {
        let holds = self.holds_on(&held.node).iter().filter(|hold| &*hold.claim == claim && test(hold.state));
        holds.map(|hold| (&hold.device, hold.tenure)).eq(held.devices.iter().map(|device| (device, held.tenure)))
    }

    /// Drops the claim's holds whose state passes `test`. Returns whether there were any.
    pub fn release(&mut self, claim: &str, test: impl Fn(HoldState) -> bool) -> bool {
        let Some(entry) = self.by_claim.get_mut(claim) else { return false };
        let released = Vec::from_iter(entry.holds.extract_if(.., |(state, _)| test(*state)));
        for (_, node) in &released {
            if let Some(holds) = self.by_node.get_mut(node) {
                holds.retain(|hold| &*hold.claim != claim || !test(hold.state));
                if holds.is_empty() {
                    self.by_node.remove(node);
                }
            }
            self.changed.nodes.insert(node.clone());
            self.changed.claims.insert(entry.key.clone());
        }
        if !entry.holds.iter().any(|(state, _)| matches!(state, HoldState::Approved(_))) {
            self.approvals.remove(claim);
        }
        if !entry.holds.iter().any(|(state, _)| matches!(state, HoldState::Assumed(_))) {
            self.passed.remove(claim);
        }
        if entry.holds.is_empty() {
            self.by_claim.remove(claim);
        }
        !released.is_empty()
    }

    /// Notes that the webhook has passed a write of the claim's assumed hold.
    pub fn note_passed(&mut self, based_on: Version) {
        if self.passed.get(&based_on.uid).is_none_or(|earlier| earlier.number < based_on.number) {
            self.passed.insert(based_on.uid.clone(), based_on);
        }
    }

    /// Ends an assumed hold whose write was not seen to succeed. If the webhook has passed a write for it, that may
    /// have been a former leader's, which chose the same devices. So an approval takes the hold's place.
    pub fn give_up(&mut self, claim: &str, ticket: Ticket, now: Instant) {
        let assumed = HoldState::Assumed(ticket);
        let holds = self.holds_of(claim);
        if let Some(version) = self.passed.get(claim).cloned()
            && let Some((_, node)) = holds.iter().find(|(state, _)| *state == assumed).cloned()
            && holds.iter().all(|(state, _)| *state != HoldState::Approved(version.number))
        {
            let own = self.holds_on(&node).iter().filter(|hold| &*hold.claim == claim && hold.state == assumed);
            let tenure = own.clone().next().map_or(Tenure::Own, |hold| hold.tenure);
            let held = Held { devices: own.map(|hold| hold.device.clone()).collect(), node, tenure };
            self.enter(&version, HoldState::Approved(version.number), held, now);
        }
        self.release(claim, |state| state == assumed);
    }

    /// Drops every hold that this controller assumed.
    pub fn release_assumed(&mut self) {
        for claim in Vec::from_iter(self.by_claim.keys().cloned()) {
            self.release(&claim, |state| matches!(state, HoldState::Assumed(_)));
        }
    }

    /// Enters a hold without a check. The caller has made one, or the API server has the allocation anyway.
    pub fn enter(&mut self, claim: &Version, state: HoldState, held: Held, now: Instant) {
        let Held { node, devices, tenure } = held;
        let slot = self.by_node.entry(node);
        // All holds on a node share the memory of its name.
        let node = slot.key().clone();
        let on_node = slot.or_default();
        on_node.reserve_exact(devices.len());
        on_node.extend(devices.into_iter().map(|device| Hold { claim: claim.uid.clone(), state, device, tenure }));
        if let HoldState::Approved(number) = state {
            let latest = self.approvals.get(&claim.uid).map_or(number, |(earlier, _)| earlier.number.max(number));
            self.approvals.insert(claim.uid.clone(), (claim.at(latest), now + FENCE_AFTER));
        }
        let entry =
            self.by_claim.entry(claim.uid.clone()).or_insert(Entry { key: claim.key.clone(), holds: Vec::new() });
        entry.holds.reserve_exact(1);
        entry.holds.push((state, node.clone()));
        self.changed.nodes.insert(node);
        self.changed.claims.insert(claim.key.clone());
    }

    /// Whether a GPU can take this claim as a guest: all that is on it are the very claims that its plugin has found
    /// idle.
    pub fn admits_guest(&self, node: &str, gpu: &str, claim: Option<&str>) -> bool {
        let Some(view) = self.nodes.get(node) else { return false };
        let Some(idle) = view.lendable.get(gpu) else { return false };
        let Some(gpu) = view.gpus.iter().find(|known| known.name == gpu) else { return false };
        let others = || self.on(node).filter(|hold| hold.device.gpu == gpu.name && Some(&*hold.claim) != claim);
        gpu.unhealthy.is_none()
            && others().all(|hold| hold.tenure == Tenure::Own && idle.iter().any(|uid| **uid == *hold.claim))
            && Usage::of(gpu, others().map(|hold| hold.device.part)).admits_guest(gpu)
    }

    /// Why the devices cannot be given to the claim, if they cannot.
    pub fn check(&self, claim: &str, held: &Held) -> Result<(), String> {
        let name = &held.node;
        let node = self.nodes.get(name);
        if let Some(why) = node.and_then(|node| node.offline.as_ref()) {
            return Err(format!("node {name} {why}"));
        }
        if held.tenure == Tenure::Lent {
            return match held.devices.as_slice() {
                [device] if self.admits_guest(name, &device.gpu, Some(claim)) => Ok(()),
                _ => Err(format!("the GPU on {name} cannot be lent now")),
            };
        }
        for (position, device) in held.devices.iter().enumerate() {
            let others = self.on(name).filter(|hold| &*hold.claim != claim).map(|hold| &hold.device);
            let beside = others.chain(&held.devices[..position]).filter(|other| other.gpu == device.gpu);
            let mut beside = beside.map(|other| other.part);
            let fits = match node.and_then(|node| node.gpus.iter().find(|gpu| gpu.name == device.gpu)) {
                Some(gpu) if gpu.unhealthy.is_some() => {
                    return Err(format!("{} on {name} is unhealthy or cordoned", gpu.name));
                }
                Some(gpu) => Usage::of(gpu, beside).admits(gpu, device.part),
                None => beside.next().is_none(),
            };
            if !fits {
                return Err(format!("{device} on {name} is taken"));
            }
        }
        Ok(())
    }

    /// The latest approved version of each claim that has an approval.
    pub fn approvals(&self) -> impl Iterator<Item = &Version> {
        self.approvals.values().map(|(version, _)| version)
    }

    /// The approved versions that no later one has followed for too long. Each is returned again after the same time.
    pub fn due_for_fence(&mut self, now: Instant) -> Vec<Version> {
        let mut due = Vec::new();
        for (version, when) in self.approvals.values_mut().filter(|(_, when)| *when <= now) {
            *when = now + FENCE_AFTER;
            due.push(version.clone());
        }
        due
    }

    /// For a replica that has a successor. It cannot fence what it approved, so nothing else might end those holds.
    pub fn release_overdue(&mut self, now: Instant) {
        for claim in self.due_for_fence(now) {
            self.release(&claim.uid, |state| matches!(state, HoldState::Approved(_)));
        }
    }

    pub fn take_changed(&mut self) -> Changed {
        std::mem::take(&mut self.changed)
    }
}
