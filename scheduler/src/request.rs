//! What a pod still needs, compiled from its claims.

use std::sync::Arc;

use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{ClaimText, Footprint, PodRequest, Problem, Reason};
use tessera_api::names::CLASSES;

use crate::cache::budgets::amount;
use crate::cache::claims::{Reach, Spec, Tenure, has_foreign_part};
use crate::cache::pod::{Gate, Pending, PodInfo};
use crate::cluster::Cluster;
use crate::explanation::{Explanation, Obstacle};
use crate::object::Key;
use crate::snapshot::{Accounts, Charge, Standing};

#[derive(Clone, Default)]
pub struct ResolvedRequest {
    /// What the allocator is asked for.
    pub pod_request: PodRequest,
    /// The key of each compiled claim in `pod_request`.
    pub claims: Vec<Key>,
    /// The claims that are allocated already.
    pub allocated: Vec<(Key, Reach)>,
    /// The unallocated claims that ask for devices of other drivers.
    pub foreign: Vec<(Key, Arc<Spec>)>,
    /// Why only kube-scheduler can allocate a claim. The request then only approximates it.
    pub delegated: Option<String>,
    /// Why only kube-scheduler can judge one of the claims on other drivers.
    pub foreign_delegated: Option<String>,
    /// What the request takes of each model. It is worked out only for budgets and gangs.
    pub footprints: Arc<[Footprint]>,
    pub precedence: Precedence,
    pub borrowing: Borrowing,
    /// The terms on which it is being allocated.
    pub tenure: Tenure,
}

/// Whose claim on reserved GPUs is stronger. Fields are compared in order: between teams, a guarantee beats priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Precedence {
    pub is_guaranteed: bool,
    pub priority: i32,
}

/// Whether a pod may be a guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Borrowing {
    #[default]
    NotAsked,
    /// Its namespace lacks the consent.
    Barred,
    /// What it asks for cannot be lent.
    Unfit,
    Allowed,
}

impl Borrowing {
    fn of(pod: &PodInfo, pending: &Pending, request: &ResolvedRequest, cluster: &Cluster) -> Borrowing {
        // Another pod could join a claim that is not this one's own.
        let has_one_own_claim = pod.claims.len() == 1 && pending.templated_claims == 1;
        let can_be_lent = matches!(request.pod_request.needs.as_slice(), [compiled] if compiled.can_be_lent());
        if !pending.is_opportunistic {
            Borrowing::NotAsked
        } else if !cluster.admission.allows_guests(pod.key().namespace()) {
            Borrowing::Barred
        } else if has_one_own_claim && can_be_lent && pod.gang.is_none() && request.delegated.is_none() {
            Borrowing::Allowed
        } else {
            Borrowing::Unfit
        }
    }
}

/// Which of a pod's claims are read as unallocated.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    AsTheyAre,
    /// All, as the pod's replacement will have them.
    Anew,
}

fn invalid(claim: &Key, problem: &Problem) -> Explanation {
    let message = format!("Claim {} cannot be allocated: {problem}", claim.name());
    let explanation = Explanation::new(Obstacle::Gpus(Reason::InvalidConfig), message, false);
    match problem {
        Problem::MissingClass { class, .. } if CLASSES.iter().any(|(name, _)| name == class) => {
            explanation.advising("ask an administrator to run `helm upgrade`; the pod then starts by itself.")
        }
        _ => explanation,
    }
}

pub fn left_to_scheduler(claim: &Key, why: &dyn std::fmt::Display) -> String {
    format!("Claim {} is left to kube-scheduler: {why}", claim.name())
}

impl ResolvedRequest {
    /// Reads the pod's claims, which must all be in the cache. The inner error is for a claim that nobody can allocate.
    pub fn read(
        pod: &PodInfo,
        pending: &Pending,
        reading: Reading,
        cluster: &mut Cluster,
        budget: &mut Budget,
    ) -> Result<Result<ResolvedRequest, Explanation>, Unfinished> {
        let Cluster { cache, catalog, .. } = cluster;
        let pod_request =
            PodRequest { needs: Vec::new(), resources: pod.requests.resources, rules: pending.rules.clone() };
        let precedence = Precedence { is_guaranteed: false, priority: pod.priority };
        let mut request = ResolvedRequest { pod_request, precedence, ..Default::default() };
        let models = pending.models.as_ref().map(|models| models.selector());
        for claim in pod.claims.iter().filter_map(|key| cache.claims.get(key)) {
            let key = &claim.version.key;
            if reading == Reading::AsTheyAre
                && let Some(reach) = &claim.reach
            {
                request.allocated.push((key.clone(), reach.clone()));
                continue;
            }
            let mut text = ClaimText::new(&claim.spec.devices, claim.spec.placement.as_deref().or(pending.placement));
            text.models = models.as_deref();
            let mut compiled = catalog.need_within(text, budget)?;
            if let Err(problem @ Problem::Unjudged(_)) = &compiled {
                request.delegated.get_or_insert_with(|| left_to_scheduler(key, problem));
                if has_foreign_part(claim, catalog) {
                    request.foreign.push((key.clone(), claim.spec.clone()));
                }
                text.approximate = true;
                compiled = catalog.need_within(text, budget)?;
            }
            match compiled {
                Ok(compiled) => {
                    request.pod_request.needs.push(compiled);
                    request.claims.push(key.clone());
                }
                Err(Problem::NotOurs) => request.foreign.push((key.clone(), claim.spec.clone())),
                Err(Problem::Unjudged(_)) => {}
                Err(problem) => return Ok(Err(invalid(key, &problem))),
            }
        }
        request.borrowing = Borrowing::of(pod, pending, &request, cluster);
        Ok(Ok(request))
    }

    /// Works out what the filters need beside the request, and whether the pod is within its team's guarantee.
    pub fn prepare(&mut self, pod: &Key, cluster: &mut Cluster, budget: &mut Budget) -> Result<(), Unfinished> {
        if cluster.snapshot.pods.accounts.are_kept() {
            self.footprints = cluster.footprints(&self.pod_request, budget)?;
            let pods = &cluster.snapshot.pods;
            let promised = pods.promised_to_others(pod);
            let is_guaranteed = |charge| pods.accounts.check(charge, &promised) == Ok(Standing::Guaranteed);
            self.precedence.is_guaranteed = self.charges(pod, &pods.accounts).into_iter().any(is_guaranteed);
        }
        self.match_foreign(cluster, budget)
    }

    /// What the pod would be charged, on each model that could serve it.
    pub fn charges(&self, pod: &Key, accounts: &Accounts) -> Vec<Charge> {
        let footprints = self.footprints.iter();
        footprints
            .filter_map(|footprint| accounts.charge(pod.namespace(), &footprint.model, amount(footprint.gpus)))
            .collect()
    }

    /// Finds the devices that match the claims on other drivers, this pod's and those of pods that are about to be
    /// bound.
    pub fn match_foreign(&mut self, cluster: &mut Cluster, budget: &mut Budget) -> Result<(), Unfinished> {
        let Cluster { cache, snapshot, catalog, .. } = cluster;
        if self.foreign.is_empty() {
            return Ok(());
        }
        let others =
            snapshot.pods.unbound().flat_map(|placed| &placed.pod.claims).filter_map(|key| cache.claims.get(key));
        let others =
            others.filter(|claim| claim.reach.is_none() && has_foreign_part(claim, catalog)).map(|claim| &*claim.spec);
        let mut specs = Vec::from_iter(self.foreign.iter().map(|(_, spec)| &**spec).chain(others));
        specs.dedup_by(|left, right| std::ptr::eq(*left, *right));
        let matcher = &mut snapshot.other_devices;
        matcher.prepare(&specs, cache, catalog, budget)?;
        self.foreign_delegated =
            self.foreign.iter().find_map(|(key, spec)| Some(left_to_scheduler(key, matcher.why_delegated(spec)?)));
        Ok(())
    }

    /// Whether a gang's member is past its gate and needs no allocation from Tessera, so that it goes on alone.
    pub fn has_left_its_gang(&self, pending: &Pending) -> bool {
        pending.gate == Gate::Open && (self.pod_request.needs.is_empty() || self.delegated.is_some())
    }

    /// The node that an allocated claim ties the pod to.
    pub fn tied_to(&self) -> Option<&Arc<str>> {
        self.allocated.iter().find_map(|(_, reach)| if let Reach::Node(node) = reach { Some(node) } else { None })
    }
}
