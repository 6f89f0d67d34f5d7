//! The invariants of GpuBudgets that hold at every moment.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;

use super::{UNSEEN_FOR, uid};
use crate::objects::allocation_of;
use crate::replica::GRACE;
use crate::teams::{ROUNDING, Team, size_of_claim};
use crate::world::World;

/// A claim that a leader may take for allocated.
struct SeenClaim {
    namespace: String,
    gpus: f64,
    at: Duration,
}

#[derive(Default)]
pub struct Budgets {
    /// By claim UID.
    seen_claims: RefCell<BTreeMap<String, SeenClaim>>,
    /// By pod UID, when its grace first began.
    warnings: RefCell<BTreeMap<String, Duration>>,
}

impl Budgets {
    /// For a claim that has an allocation, or that is about to get this one.
    pub fn note_claim(&self, world: &World, claim: &ResourceClaim) {
        if !world.teams.is_empty() {
            let namespace = claim.namespace().unwrap_or_default();
            let seen = SeenClaim { namespace, gpus: size_of_claim(world, claim), at: world.clock.elapsed() };
            self.seen_claims.borrow_mut().insert(uid(claim), seen);
        }
    }

    pub fn note_allocated_claims(&self, world: &World) {
        for claim in world.api.claims.all().iter().filter(|claim| allocation_of(claim).is_some()) {
            self.note_claim(world, claim);
        }
    }

    pub fn note_warning(&self, world: &World, pod_uid: &str) {
        self.warnings.borrow_mut().entry(pod_uid.into()).or_insert(world.clock.elapsed());
    }

    /// Whether the team holds more than its guarantee, or can seem to in a view that is behind.
    pub fn may_have_borrowed(&self, world: &World, team: &Team) -> bool {
        self.note_allocated_claims(world);
        let mut seen_claims = self.seen_claims.borrow_mut();
        seen_claims.retain(|_, seen| seen.at + UNSEEN_FOR >= world.clock.elapsed());
        let own = seen_claims.values().filter(|seen| seen.namespace == team.name);
        own.map(|seen| seen.gpus).sum::<f64>() > team.guaranteed
    }

    /// `known` are the claims that the approving leader has had to count.
    pub fn check_limit<'a>(
        &self,
        world: &World,
        claim: &'a ResourceClaim,
        known: impl Iterator<Item = &'a ResourceClaim>,
    ) {
        let Some(team @ Team { limit: Some(limit), .. }) = world.team(claim) else { return };
        let own = known.filter(|other| other.metadata.namespace == claim.metadata.namespace).chain([claim]);
        let used: f64 = own.map(|own| size_of_claim(world, own)).sum();
        assert!(used <= limit + ROUNDING, "{team:?} passes its limit with {}, and holds {used}", claim.name_any());
    }

    /// For a pod that is deleted against its disruption budget.
    pub fn check_grace(&self, world: &World, pod: &Pod) {
        let warned = self.warnings.borrow().get(&uid(pod)).copied();
        let has_had_grace = warned.is_some_and(|warned| warned + GRACE <= world.clock.elapsed());
        assert!(
            has_had_grace,
            "{} is deleted against its disruption budget, with a warning at {warned:?}",
            pod.name_any()
        );
    }
}
