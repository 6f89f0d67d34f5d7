//! What is taken, by whom, and on what grounds.
//!
//! Admission comes before the commit, so an approval holds its devices until the watch shows a later version of the
//! claim. If none comes, the controller makes one (a fence), which also dooms the approved write.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use tessera_api::config::Configs;
use tessera_api::device_id::DeviceId;
use tessera_api::names::{DRIVER, LABEL_PLACEHOLDER};
use tessera_api::usage::Usage;

use super::claims::held;
use super::{Action, Key, Version, World};

const FENCE_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Basis {
    /// The API server has the allocation.
    Stored,
    /// This controller is writing it.
    Writing,
    /// A write that was based on this version of the claim may yet succeed.
    Approved(u64),
}

pub struct Hold {
    pub device: DeviceId,
    claim: Arc<str>,
    basis: Basis,
}

/// How a write of an allocation ended.
pub enum Fate<'a> {
    Stored(&'a ResourceClaim),
    /// It was refused, or never sent.
    Failed,
    /// It was based on this version, and no answer came.
    Unknown(u64),
}

#[derive(Default)]
pub struct Ledger {
    by_node: HashMap<String, Vec<Hold>>,
    /// By claim UID: the grounds on which it holds something, and where.
    by_claim: HashMap<Arc<str>, Vec<(Basis, String)>>,
    /// The claims that have approvals, with the latest version approved and when to fence it.
    approvals: HashMap<Arc<str>, (Version, Instant)>,
}

impl Ledger {
    pub fn on(&self, node: &str) -> impl Iterator<Item = &Hold> {
        self.by_node.get(node).into_iter().flatten()
    }

    pub fn held_by<'a>(&'a self, claim: &'a str, node: &str) -> impl Iterator<Item = &'a DeviceId> {
        self.on(node).filter(move |hold| &*hold.claim == claim && hold.basis == Basis::Stored).map(|hold| &hold.device)
    }

    /// Whether the claim holds anything on grounds that pass `test`.
    pub fn has(&self, claim: &str, test: impl Fn(Basis) -> bool) -> bool {
        self.by_claim.get(claim).is_some_and(|grounds| grounds.iter().any(|(basis, _)| test(*basis)))
    }
}

impl World {
    /// Drops the claim's holds whose grounds pass `drop`, and enters `new` ones, as one change.
    pub(super) fn enter(
        &mut self,
        claim: &Version,
        drop: impl Fn(Basis) -> bool,
        new: Option<(Basis, (String, Vec<DeviceId>))>,
        now: Instant,
    ) {
        let (ledger, uid) = (&mut self.ledger, &claim.uid);
        let mut grounds = ledger.by_claim.remove(uid).unwrap_or_default();
        let mut touched: Vec<String> =
            grounds.extract_if(.., |(basis, _)| drop(*basis)).map(|(_, node)| node).collect();
        for node in &touched {
            if let Some(holds) = ledger.by_node.get_mut(node) {
                holds.retain(|hold| hold.claim != *uid || !drop(hold.basis));
            }
        }
        if let Some((basis, (node, devices))) = new {
            let holds = devices.into_iter().map(|device| Hold { device, claim: uid.clone(), basis });
            ledger.by_node.entry(node.clone()).or_default().extend(holds);
            if let Basis::Approved(number) = basis {
                ledger.approvals.insert(uid.clone(), (Version { number, ..claim.clone() }, now + FENCE_AFTER));
            }
            grounds.reserve_exact(1);
            grounds.push((basis, node.clone()));
            touched.push(node);
        }
        if !grounds.iter().any(|(basis, _)| matches!(basis, Basis::Approved(_))) {
            ledger.approvals.remove(uid);
        }
        if !grounds.is_empty() {
            ledger.by_claim.insert(uid.clone(), grounds);
        }
        touched.dedup();
        for node in touched {
            if self.ledger.on(&node).next().is_none() {
                self.ledger.by_node.remove(&node);
            }
            self.refresh_node(&node);
        }
    }

    /// Whether the watch has shown that a write based on `version` is over.
    fn is_outdated(&self, version: &Version) -> bool {
        self.claims.by_key.get(&version.key).is_some_and(|claim| version.precedes(&claim.version))
    }

    /// Ends this controller's own write of an allocation.
    pub fn settle_write(&mut self, write: &super::ClaimWrite, fate: Fate, now: Instant) {
        let doubt = match fate {
            Fate::Stored(claim) => {
                // The stored holds replace the ones that were being written, with no moment between.
                self.apply_written(claim, now);
                None
            }
            Fate::Unknown(number) => {
                Some(number).filter(|&number| !self.is_outdated(&Version { number, ..write.claim.clone() }))
            }
            Fate::Failed => None,
        };
        let doubt = doubt.map(Basis::Approved).zip(held(&write.allocation));
        self.enter(&write.claim, |basis| basis == Basis::Writing, doubt, now);
    }

    /// Drops the approvals of a claim that a fence found to be gone.
    pub fn settle_gone(&mut self, claim: &Version, now: Instant) {
        self.enter(claim, |basis| matches!(basis, Basis::Approved(_)), None, now);
    }

    pub(super) fn fence_stale_approvals(&mut self, now: Instant) {
        for (version, due) in self.ledger.approvals.values_mut().filter(|(_, due)| *due <= now) {
            *due = now + FENCE_AFTER;
            self.actions.push(Action::Fence(version.clone()));
        }
    }

    /// Why the devices cannot be given to the claim, if they cannot.
    fn conflict(&self, claim: &str, name: &str, devices: &[DeviceId]) -> Option<String> {
        let node = self.allocator.fleet.node(name);
        devices.iter().enumerate().find_map(|(index, device)| {
            let others = self.ledger.on(name).filter(|hold| &*hold.claim != claim).map(|hold| &hold.device);
            let mut beside =
                others.chain(&devices[..index]).filter(|other| other.gpu == device.gpu).map(|other| other.part);
            let fits = match node.and_then(|node| Some(&node.gpus()[node.gpu_of(device)?])) {
                Some(gpu) if gpu.unhealthy.is_some() => {
                    return Some(format!("{} on {name} is unhealthy or cordoned", gpu.name));
                }
                Some(gpu) => Usage::of(gpu, beside).admits(gpu, device.part),
                None => beside.next().is_none(),
            };
            (!fits).then(|| format!("{device} on {name} is taken"))
        })
    }

    /// Judges a write that gives `claim` an allocation. `by_controller` says that some Tessera controller sent it.
    /// An approval is entered in the ledger if `binding`, which holds on the leader for all but dry runs.
    pub fn review(
        &mut self,
        claim: &ResourceClaim,
        based_on: u64,
        by_controller: bool,
        binding: bool,
        now: Instant,
    ) -> Result<(), String> {
        let Some(allocation) = claim.status.as_ref().and_then(|status| status.allocation.as_ref()) else {
            return Ok(());
        };
        if claim.namespace().as_ref() == Some(&self.namespace) && claim.labels().contains_key(LABEL_PLACEHOLDER) {
            return Err("a placeholder only stands in for other pods, and gets no GPU".into());
        }
        let Some((node, devices)) = held(allocation) else { return Ok(()) };
        let version = Version { number: based_on, ..Version::of(Key::of(&claim.metadata), &claim.metadata) };
        if by_controller {
            let writing =
                self.ledger.on(&node).filter(|hold| hold.claim == version.uid && hold.basis == Basis::Writing);
            let planned = binding && writing.map(|hold| &hold.device).eq(&devices);
            return if planned { Ok(()) } else { Err("the allocation is not the leading controller's".into()) };
        }
        // The plugin would refuse such a claim, after the pod had taken a GPU for nothing.
        if let Some(it) = &allocation.devices {
            let configs =
                Configs::allocated(it.config.as_deref().unwrap_or_default()).map_err(|error| error.to_string())?;
            for result in it.results.iter().flatten().filter(|result| result.driver == DRIVER) {
                let Ok(id) = result.device.parse::<DeviceId>() else { continue };
                configs.sharing(&result.request, id.part).map_err(|error| error.to_string())?;
            }
        }
        // Pods that are ahead in the queue get the first look at whatever has just become free.
        if binding {
            self.serve_queue(now);
        }
        if self.ledger.has(&version.uid, |basis| basis == Basis::Writing) {
            return Err("Tessera's controller is allocating this claim".into());
        }
        if let Some(why) = self.allocator.fleet.node(&node).and_then(|it| it.offline.as_ref()) {
            return Err(format!("node {node} {why}"));
        }
        if let Some(device) = devices.iter().find(|device| self.savings.keeps_from(&node, &device.gpu, &version.key)) {
            return Err(format!("{} on {node} is being saved for a pod that is ahead in the queue", device.gpu));
        }
        self.conflict(&version.uid, &node, &devices).map_or(Ok(()), Err)?;
        let repeated = self
            .ledger
            .on(&node)
            .filter(|it| it.claim == version.uid && it.basis == Basis::Approved(based_on))
            .map(|it| &it.device)
            .eq(&devices);
        if binding && !repeated && !self.is_outdated(&version) {
            self.enter(&version, |_| false, Some((Basis::Approved(based_on), (node, devices))), now);
        }
        Ok(())
    }
}
