//! Turns a placement into holds and writes.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use rustc_hash::FxBuildHasher;
use tessera_allocator::Placement;
use tessera_api::device_id::Part;

use super::Commit;
use crate::cache::claims::Held;
use crate::cache::nodes::Holder;
use crate::cache::pod::Gate;
use crate::cache::storage::Binding;
use crate::effect::{ClaimWrite, Ticket, Ungate};
use crate::ledger::HoldState;
use crate::object::GpuKey;
use crate::queue::{State, Workload};
use crate::request::PodRequest;

/// The pause of a pod whose devices a webhook gave away while they were being chosen.
const AFTER_LOST_RACE: Duration = Duration::from_millis(10);

/// What the pod is told once its claims are written.
fn describe(request: &PodRequest, placement: &Placement) -> String {
    let mut message = format!("Node {}.", placement.node);
    for (position, (key, need)) in request.claims.iter().zip(&request.demand.needs).enumerate() {
        let got_share =
            placement.picks.iter().any(|pick| pick.claim == position && matches!(pick.part, Part::Share(_)));
        let is_ignored = need.asks_for_share() && !got_share;
        let note = if is_ignored { "; its GpuShare applies only to class shared.tessera.dev" } else { "" };
        message += &format!(" Claim {} got {}{note}.", key.name(), placement.describe(position));
    }
    message
}

impl Commit<'_> {
    /// Whether the claims can be reserved for the pod as they are allocated. That is safe while kube-scheduler has not
    /// seen the pod, and worth it if its binding will not have to wait.
    fn may_reserve_claims(&self) -> bool {
        let storage = &self.cluster.cache.storage;
        let is_bound = |key| storage.claims.get(key).is_some_and(|claim| matches!(claim.binding, Binding::Bound(_)));
        self.pending.gate == Gate::Ours && self.pod.volume_claims().all(is_bound)
    }

    fn writes(&self, ticket: Ticket, request: &PodRequest, placement: &Placement) -> Vec<ClaimWrite> {
        let may_reserve = self.may_reserve_claims();
        let claims = request.claims.iter().zip(&request.demand.needs).enumerate();
        let writes = claims.filter_map(|(position, (key, need))| {
            let claim = self.cluster.cache.claims.get(key)?;
            let is_its_own = claim.made_for.as_ref().is_some_and(|made_for| made_for.0 == self.pod.version.uid);
            Some(ClaimWrite {
                ticket,
                claim: claim.version.clone(),
                has_finalizer: claim.has_finalizer,
                allocation: placement.allocation(position, need, Time(Default::default())),
                reserve_for: (may_reserve && is_its_own).then(|| self.pod.version.clone()),
            })
        });
        writes.collect()
    }

    /// Enters the holds of all writes, or of none. The webhook may have approved something since the last sync.
    fn assume(&self, ticket: Ticket, writes: &[ClaimWrite]) -> Result<(), String> {
        let ledger = &mut self.cluster.admission.lock().ledger;
        let assumed = HoldState::Assumed(ticket);
        let entered = writes.iter().try_for_each(|write| {
            if !ledger.holds_of(&write.claim.uid).is_empty() {
                return Err(format!("claim {} is being allocated by another", write.claim.key));
            }
            if let Some(held) = Held::of(&write.allocation) {
                ledger.check(&write.claim.uid, &held)?;
                ledger.enter(&write.claim, assumed, held, self.now);
            }
            Ok(())
        });
        if entered.is_err() {
            for write in writes {
                ledger.release(&write.claim.uid, |state| state == assumed);
            }
        }
        entered
    }

    /// Ends the reservations that have lost a GPU to the pod. It has left room for those that preempt and are as important.
    pub(super) fn displace_reservations(&mut self, node: &str, gpus: &BTreeSet<String>) {
        let others = self.leader.reservations.on(node).filter(|(owner, _)| *owner != self.pod.key());
        let others = others.filter(|(_, other)| other.plan().is_none() || other.priority < self.pod.priority);
        let displaced = others.filter(|(_, reservation)| reservation.gpus.iter().any(|gpu| gpus.contains(gpu)));
        for owner in Vec::from_iter(displaced.map(|(owner, _)| owner.clone())) {
            self.leader.revoke_reservation(&owner, self.now + self.cluster.settings.reserve_after, self.cluster);
        }
    }

    /// kube-scheduler must see pods whose place depends on others in the order in which they were placed.
    fn sequence(&self) -> Option<u64> {
        let depends_on_others = self.pending.spread.iter().any(|spread| spread.is_hard)
            || self.pod.affinity.as_ref().is_some_and(|affinity| !affinity.required.is_empty());
        depends_on_others.then(|| FxBuildHasher.hash_one(self.pod.key().namespace()))
    }

    pub(super) fn allocate(mut self, mut workload: Box<Workload>, request: &PodRequest, placement: &Placement) {
        let mut serve = self.new_serve(&workload);
        serve.writes = self.writes(serve.ticket, request, placement);
        if let Err(why) = self.assume(serve.ticket, &serve.writes) {
            tracing::debug!(pod = %self.pod.key(), "deciding again: {why}");
            return self.leader.queue.put(workload, State::Backoff, Some(self.now + AFTER_LOST_RACE));
        }
        let picks = placement.picks.iter().filter(|pick| !pick.admin);
        let gpus: BTreeSet<String> = picks.map(|pick| placement.device_id(pick).gpu).collect();
        self.stop_waiting_on(&mut workload, Some(&placement.node));
        self.displace_reservations(&placement.node, &gpus);
        self.cluster.sync();
        if self.cluster.learned.insert(self.pod.key().clone()) {
            self.cluster.learn(self.pod, &placement.node, &placement.held());
        }

        // A part of a GPU needs its holder to be there, and a whole GPU needs it to be gone.
        for gpu in gpus.iter().map(|gpu| GpuKey::new(&placement.node, gpu)) {
            if self.cluster.holders.is_needed(&gpu) || self.cluster.cache.nodes.holder(&gpu) != Holder::Missing {
                self.cluster.holders.postpone(&gpu, self.now);
                serve.holders.push(gpu);
            }
        }
        serve.sequence = self.sequence();
        serve.ungate = match self.pending.gate {
            Gate::Ours if self.gate_deadline(&workload) <= self.now => Ungate::Always,
            Gate::Ours => Ungate::AfterWrites,
            Gate::Open | Gate::Others => Ungate::Never,
        };
        let node: Arc<str> = placement.node.as_str().into();
        self.serve(workload, serve, Some((node, describe(request, placement))));
    }
}
