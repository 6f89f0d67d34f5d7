//! Turns a placement into holds and writes.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use rustc_hash::FxBuildHasher;
use tessera_allocator::Placement;
use tessera_api::device_id::Part;
use tessera_api::lending::lent_name;

use super::Commit;
use crate::admission::Force;
use crate::cache::claims::{Held, Tenure};
use crate::cache::nodes::Holder;
use crate::cache::pod::Gate;
use crate::cache::storage::Binding;
use crate::cluster::Cluster;
use crate::effect::{ClaimWrite, Serve, Ticket, Ungate};
use crate::ledger::HoldState;
use crate::object::GpuKey;
use crate::queue::{State, Workload};
use crate::request::{Precedence, ResolvedRequest};

/// The pause of a pod whose devices a webhook gave away while they were being chosen.
pub(super) const AFTER_LOST_RACE: Duration = Duration::from_millis(10);

/// The message of the pod's event once its claims are written.
fn describe(request: &ResolvedRequest, placement: &Placement) -> String {
    let mut message = format!("Node {}.", placement.node);
    for (position, (key, compiled)) in request.claims.iter().zip(&request.pod_request.needs).enumerate() {
        let got_share =
            placement.picks.iter().any(|pick| pick.claim == position && matches!(pick.part, Part::Share(_)));
        let is_ignored = compiled.asks_for_share() && !got_share;
        let note = if is_ignored { "; its GpuShare applies only to class shared.tessera.dev" } else { "" };
        message += &format!(" Claim {} got {}{note}.", key.name(), placement.describe(position));
    }
    if request.tenure == Tenure::Lent {
        message += " The GPU is lent by a pod that is idle, until that returns.";
    }
    message
}

/// The device names of the GPUs that a placement takes a part of.
pub(super) fn gpus_of(placement: &Placement) -> BTreeSet<String> {
    placement.picks.iter().filter(|pick| !pick.admin).map(|pick| placement.device_id(pick).gpu).collect()
}

impl Cluster {
    /// Releases the holds of writes that will not be sent.
    pub(super) fn release_assumed(&self, serve: &Serve) {
        let ledger = &mut self.admission.lock().ledger;
        for write in &serve.writes {
            ledger.release(&write.claim.uid, |state| state == HoldState::Assumed(serve.ticket));
        }
    }
}

impl Commit<'_> {
    /// Whether the claims can be reserved for the pod as they are allocated. That is safe while kube-scheduler has not
    /// seen the pod, and worth it if its binding will not have to wait. A gang's allocations may yet be taken back.
    fn may_reserve_claims(&self) -> bool {
        let storage = &self.cluster.cache.storage;
        let is_bound = |key| storage.claims.get(key).is_some_and(|claim| matches!(claim.binding, Binding::Bound(_)));
        self.pending.gate == Gate::Ours && !self.is_in_gang() && self.pod.volume_claims().all(is_bound)
    }

    fn writes(&self, ticket: Ticket, request: &ResolvedRequest, placement: &Placement) -> Vec<ClaimWrite> {
        let may_reserve = self.may_reserve_claims();
        let mut writes = Vec::new();
        for (position, (key, compiled)) in request.claims.iter().zip(&request.pod_request.needs).enumerate() {
            let Some(claim) = self.cluster.cache.claims.get(key) else { continue };
            let is_its_own = claim.made_for.as_ref().is_some_and(|made_for| made_for.pod_uid == self.pod.version.uid);
            let mut allocation = placement.allocation(position, compiled, Time(Default::default()));
            if request.tenure == Tenure::Lent {
                let results = allocation.devices.iter_mut().flat_map(|devices| devices.results.iter_mut().flatten());
                for (result, pick) in results.zip(&placement.picks) {
                    result.device = lent_name(&placement.device_id(pick));
                }
            }
            writes.push(ClaimWrite {
                ticket,
                claim: claim.version.clone(),
                has_finalizer: claim.has_finalizer,
                allocation,
                reserve_for: (may_reserve && is_its_own).then(|| self.pod.version.clone()),
            });
        }
        writes
    }

    /// Enters the holds of the writes, as far as it can. The webhook may have approved something since the last sync.
    fn assume(&self, serve: &Serve) -> Result<(), String> {
        let mut state = self.cluster.admission.lock();
        for write in &serve.writes {
            if !state.ledger.holds_of(&write.claim.uid).is_empty() {
                return Err(format!("claim {} is being allocated by another", write.claim.key));
            }
            if let Some(held) = Held::of(&write.allocation) {
                state.ledger.check(&write.claim.uid, &held)?;
                state.charge(&write.claim.key, &held, Force::Binding)?;
                state.ledger.enter(&write.claim, HoldState::Assumed(serve.ticket), held, self.now);
            }
        }
        Ok(())
    }

    /// Ends the reservations that have lost a GPU to the pod. Those of pods that preempt and are no less important
    /// stay, since the pod has left room for them.
    pub(super) fn displace_reservations(&mut self, node: &str, gpus: &BTreeSet<String>, precedence: Precedence) {
        let gang = self.cluster.cache.gangs.membership_of(self.pod).map(|member| &member.gang);
        let mut displaced = Vec::new();
        for (owner, other) in self.leader.reservations.on(node) {
            let is_own = owner == self.pod.key() || (gang.is_some() && other.gang.as_ref() == gang);
            let was_left_room = other.plan().is_some() && other.precedence >= precedence;
            if !is_own && !was_left_room && other.gpus.iter().any(|gpu| gpus.contains(gpu)) {
                displaced.push(owner.clone());
            }
        }
        for owner in displaced {
            self.leader.revoke_reservation(&owner, self.now + self.cluster.settings.reserve_after, self.cluster);
        }
    }

    /// The writes for a placement, with their holds entered. `None` if a webhook has given the devices away meanwhile.
    pub(super) fn prepare(
        &mut self,
        workload: &Workload,
        request: &ResolvedRequest,
        placement: &Placement,
    ) -> Option<Serve> {
        let mut serve = self.new_serve(workload);
        serve.writes = self.writes(serve.ticket, request, placement);
        if let Err(why) = self.assume(&serve) {
            tracing::debug!(pod = %self.pod.key(), "deciding again: {why}");
            self.cluster.release_assumed(&serve);
            return None;
        }
        Some(serve)
    }

    /// Asks for the writes that [`Commit::prepare`] has made.
    pub(super) fn write(
        mut self,
        workload: Box<Workload>,
        mut serve: Serve,
        request: &ResolvedRequest,
        placement: &Placement,
    ) {
        let gpus = gpus_of(placement);
        if request.tenure == Tenure::Own {
            self.displace_reservations(&placement.node, &gpus, request.precedence);
        }
        self.cluster.sync();
        let is_first_placement = self.cluster.learned.insert(self.pod.key().clone());
        if is_first_placement && request.tenure == Tenure::Own {
            self.cluster.learn(self.pod, &placement.node, &placement.held());
        }

        // A part of a GPU needs its holder to be there, and a whole GPU needs it to be gone.
        for gpu in gpus.iter().map(|gpu| GpuKey::new(&placement.node, gpu)) {
            if self.cluster.holders.is_needed(&gpu) || self.cluster.cache.nodes.holder(&gpu) != Holder::Missing {
                self.cluster.holders.postpone(&gpu, self.now);
                serve.holders.push(gpu);
            }
        }
        let node: Arc<str> = placement.node.as_str().into();
        self.serve(workload, serve, Some((node, describe(request, placement))));
    }

    pub(super) fn allocate(mut self, mut workload: Box<Workload>, request: &ResolvedRequest, placement: &Placement) {
        let Some(mut serve) = self.prepare(&workload, request, placement) else {
            return self.leader.queue.put(workload, State::Backoff, Some(self.now + AFTER_LOST_RACE));
        };
        self.stop_waiting_on(&mut workload, Some(&placement.node));
        // kube-scheduler must see pods whose place depends on others in the order in which they were placed.
        serve.sequence = self.pod.depends_on_others().then(|| FxBuildHasher.hash_one(self.pod.key().namespace()));
        serve.ungate = match self.pending.gate {
            Gate::Ours if self.gate_deadline(&workload) <= self.now => Ungate::Always,
            Gate::Ours => Ungate::AfterWrites,
            Gate::Open | Gate::Others => Ungate::Never,
        };
        self.write(workload, serve, request, placement);
    }
}
