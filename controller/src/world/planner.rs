//! Serves the waiting pods, in order.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tessera_allocator::pod::Resources;
use tessera_allocator::{Demand, Leeway, Placement, Problem, Reason, Refusal};
use tessera_api::device_id::Part;

use super::claims::Place;
use super::ledger::Basis;
use super::pods::{Attempt, Gate, Waiter};
use super::{Action, ClaimWrite, GpuKey, Key, Version, World, notice};

/// How many pods are served at once. The rest stay undecided, so a pod of higher priority can still pass them.
const MAX_SERVING: usize = 24;
const RECHECK: Duration = Duration::from_secs(1);
const RETRY_WRITE: Duration = Duration::from_millis(200);
/// kube-scheduler backs off for up to 10 s, so an `Unschedulable` that still stands after this is about our node.
const TAKE_BACK_AFTER: Duration = Duration::from_secs(12);
/// Its message need not change when it fails again.
const TAKE_BACK_ANYWAY_AFTER: Duration = Duration::from_secs(60);
const AVOID_FOR: Duration = Duration::from_secs(120);

/// The state of a pod's claims.
#[derive(Default)]
pub struct Claims {
    pub unallocated: Vec<Key>,
    /// The node that the allocated ones tie the pod to.
    node: Option<String>,
    /// Those of our allocations that can still be taken back.
    revocable: Vec<Version>,
    /// Whether some allocation is for kube-scheduler alone to match against nodes.
    selected: bool,
}

/// What was found out about demands in this round. Room only shrinks within one.
pub type Refused = HashMap<Demand, Option<Refusal>>;

/// What to do with a pod after a look at it.
enum Next {
    /// Look again in the next round.
    Watch,
    Rest,
    /// There is nothing more to wait for behind the gate.
    Release,
    Allocate(Placement, Vec<Key>, Demand),
}

impl World {
    pub(super) fn serve_queue(&mut self, now: Instant) {
        let (mut queue, mut refused) = (std::mem::take(&mut self.queue), Refused::new());
        for ((priority, ..), waiter) in &mut queue {
            if self.serving >= MAX_SERVING {
                break;
            }
            let resting = waiter
                .rest
                .is_some_and(|(until, openings)| now < until && openings.is_none_or(|it| it == self.openings));
            if waiter.in_flight || resting {
                continue;
            }
            // Kueue reads a pod's templates before it takes its own gate off.
            self.create_templates(&waiter.key, now);
            if waiter.wishes.gate == Gate::Others {
                waiter.rest = Some((now + RECHECK, Some(self.openings)));
                continue;
            }
            let gated = waiter.wishes.gate == Gate::Ours;
            if let Err(why) = self.quotas.admit(&waiter.key, || self.allocator.fleet.largest_gpu_mib()) {
                self.explain(waiter, Reason::Quota, why, now);
                (waiter.rest, waiter.gate_from) = (Some((now + RECHECK, None)), now);
                continue;
            }
            let overdue = gated && (now - waiter.since.max(waiter.gate_from)).as_secs() >= self.rules.gate_seconds;
            let next = if overdue { Next::Release } else { self.consider(waiter, priority.0, &mut refused, now) };
            waiter.rest = (!matches!(next, Next::Watch)).then_some((now + RECHECK, Some(self.openings)));
            match next {
                Next::Allocate(placement, claims, demand) => self.allocate(waiter, &placement, &claims, &demand, now),
                Next::Release if gated => self.start_serving(waiter, Vec::new(), Vec::new(), None),
                Next::Release | Next::Rest | Next::Watch => {}
            }
        }
        self.queue = queue;
    }

    /// `None` while a claim is missing or its allocation is in doubt.
    pub(super) fn claims_of(&self, waiter: &Waiter) -> Option<Claims> {
        let mut claims = Claims::default();
        for key in &self.pods.get(&waiter.key).filter(|_| waiter.wishes.named)?.claims {
            let claim = self.claims.by_key.get(key).filter(|claim| !claim.deleting)?;
            match &claim.place {
                None if self.ledger.has(&claim.version.uid, |_| true) => return None,
                None => claims.unallocated.push(key.clone()),
                Some(Place::Node(node)) => claims.node = Some(node.clone()),
                Some(Place::Selected) => claims.selected = true,
                Some(Place::Anywhere) => {}
            }
            claims.revocable.extend((claim.by_us && !claim.reserved).then(|| claim.version.clone()));
        }
        Some(claims)
    }

    fn consider(&mut self, waiter: &mut Waiter, priority: i32, refused: &mut Refused, now: Instant) -> Next {
        let Some(claims) = self.claims_of(waiter) else {
            self.mend_status(waiter, now);
            return if now - waiter.since < RECHECK * 5 { Next::Watch } else { Next::Rest };
        };
        if self.review_attempt(waiter, &claims, now) {
            return Next::Rest;
        }
        let (mut needs, mut ours) = (Vec::new(), Vec::new());
        let mut unjudged = waiter.wishes.unjudged.is_some() || claims.selected;
        for key in &claims.unallocated {
            let Some(spec) = self.claims.by_key.get(key).map(|claim| claim.spec.clone()) else { continue };
            match self.catalog.need(&spec.devices, spec.placement.as_deref()) {
                Ok(need) => {
                    needs.push(need);
                    ours.push(key.clone());
                }
                Err(Problem::NotOurs) => unjudged = true,
                Err(problem) => {
                    let (reason, outcome) = match problem {
                        Problem::Unjudged(_) => (Reason::Unjudged, "is left to kube-scheduler"),
                        _ => (Reason::InvalidConfig, "cannot be allocated"),
                    };
                    self.explain(waiter, reason, format!("Claim {} {outcome}: {problem}", key.name()), now);
                    return Next::Release;
                }
            }
        }
        // A pod that is allocated but not bound has its CPU and memory set aside.
        self.charge(&waiter.key, claims.node.as_deref().filter(|_| needs.is_empty()));
        if needs.is_empty() {
            self.stop_saving(&waiter.key);
            waiter.placeholder = None;
            return Next::Release;
        }

        let resources = self.pods.get(&waiter.key).map_or_else(Resources::default, |pod| pod.resources);
        let demand = Demand { needs, resources, rules: waiter.wishes.rules.clone() };
        waiter.avoid.retain(|(_, until)| now < *until);
        let avoid: Vec<String> = waiter.avoid.iter().map(|(node, _)| node.clone()).collect();
        match self.find_place(waiter, priority, &demand, claims.node.as_deref(), &avoid, refused) {
            Some(placement) if unjudged && placement.is_published() => {
                let what = waiter.wishes.unjudged.unwrap_or("another driver's claim");
                self.explain(
                    waiter,
                    Reason::Unjudged,
                    format!("The claims are left to kube-scheduler: the pod has {what}."),
                    now,
                );
                Next::Release
            }
            Some(placement) => Next::Allocate(placement, ours, demand),
            None => {
                self.refuse(waiter, &demand, claims.node.as_deref(), &avoid, refused, now);
                if claims.node.is_none() {
                    self.consider_saving(waiter, priority, &demand, &ours, &avoid, now);
                }
                Next::Release
            }
        }
    }

    /// Follows an allocation until its pod is bound. Returns whether it is being taken back.
    fn review_attempt(&mut self, waiter: &mut Waiter, claims: &Claims, now: Instant) -> bool {
        let unschedulable = waiter.wishes.unschedulable.clone();
        let attempt = match (waiter.attempt.take(), &claims.node) {
            (Some(attempt), node) if node.as_ref() != Some(&attempt.node) => {
                // kube-scheduler erased the allocation, or we took it back.
                waiter.avoid.push((attempt.node, now + AVOID_FOR));
                return false;
            }
            (Some(attempt), _) => attempt,
            (None, Some(node)) if !claims.revocable.is_empty() => {
                Attempt { node: node.clone(), at: now, unschedulable: unschedulable.clone() }
            }
            (None, _) => return false,
        };
        let patience = if unschedulable != attempt.unschedulable { TAKE_BACK_AFTER } else { TAKE_BACK_ANYWAY_AFTER };
        let preempting = waiter.wishes.nominated.as_ref() == Some(&attempt.node);
        let take_back =
            unschedulable.is_some() && !preempting && now - attempt.at >= patience && !claims.revocable.is_empty();
        if take_back {
            tracing::info!(pod = %waiter.key, node = attempt.node, "taking back an allocation that does not bind");
            self.actions.push(Action::Deallocate(claims.revocable.clone()));
        }
        waiter.attempt = Some(attempt);
        take_back
    }

    fn find_place(
        &mut self,
        waiter: &Waiter,
        priority: i32,
        demand: &Demand,
        tied: Option<&str>,
        avoid: &[String],
        refused: &mut Refused,
    ) -> Option<Placement> {
        let saved_for_it = self.savings.nodes_open_to(&waiter.key, priority);
        let on = |world: &mut World, node: &str, resources| {
            let leeway = Leeway { saved_gpus: saved_for_it.iter().any(|it| it == node), resources };
            world.allocator.place_on(node, demand, leeway)
        };
        // Where only preemption can make room, kube-scheduler has nominated a node and is emptying it.
        let nominated = waiter.wishes.nominated.as_deref();
        if let Some(node) = tied {
            return on(self, node, nominated == tied);
        }
        let mut placement = nominated.and_then(|node| on(self, node, true));
        if placement.is_none() && !refused.contains_key(demand) {
            placement = self.allocator.place(demand, avoid);
            if placement.is_none() && avoid.is_empty() {
                refused.insert(demand.clone(), None);
            }
        }
        placement
            .or_else(|| saved_for_it.iter().filter(|node| !avoid.contains(node)).find_map(|node| on(self, node, false)))
    }

    fn allocate(&mut self, waiter: &mut Waiter, placement: &Placement, claims: &[Key], demand: &Demand, now: Instant) {
        let (mut writes, mut got) = (Vec::new(), Vec::new());
        for (index, (key, need)) in claims.iter().zip(&demand.needs).enumerate() {
            let Some(claim) = self.claims.by_key.get(key) else { continue };
            // The time is set when the allocation is written.
            let allocation = placement.allocation(index, need, Time(Default::default()));
            let write = ClaimWrite { claim: claim.version.clone(), has_finalizer: claim.has_finalizer, allocation };
            self.enter(
                &write.claim,
                |_| false,
                super::claims::held(&write.allocation).map(|it| (Basis::Writing, it)),
                now,
            );
            writes.push(write);
            let shared = placement.picks.iter().any(|pick| pick.claim == index && matches!(pick.part, Part::Share(_)));
            let ignored = if need.asks_for_share() && !shared {
                "; its GpuShare applies only to class shared.tessera.dev"
            } else {
                ""
            };
            got.push(format!("Claim {} got {}{ignored}.", key.name(), placement.describe(index)));
        }
        self.stop_saving(&waiter.key);
        waiter.placeholder = None;
        self.charge(&waiter.key, Some(&placement.node));
        if self.pods.get_mut(&waiter.key).is_some_and(|pod| !std::mem::replace(&mut pod.learned, true)) {
            self.allocator.learn(&placement.node, &placement.held(), demand.resources);
        }
        let gpus = placement
            .picks
            .iter()
            .map(|pick| GpuKey { node: placement.node.clone(), gpu: placement.device_id(pick).gpu });
        // A piece needs its holder to be there, and a whole GPU needs it to be gone.
        let holders = gpus.filter(|gpu| self.holder(gpu) != (false, None)).collect();
        self.start_serving(waiter, holders, writes, Some(format!("Node {}. {}", placement.node, got.join(" "))));
    }

    fn start_serving(
        &mut self,
        waiter: &mut Waiter,
        holders: Vec<GpuKey>,
        writes: Vec<ClaimWrite>,
        got: Option<String>,
    ) {
        let Some(pod) = self.pods.get(&waiter.key).map(|pod| pod.version.clone()) else { return };
        waiter.in_flight = true;
        self.serving += 1;
        let notice = got.map(|message| notice(&pod, false, "GpuAllocated", message));
        self.actions.push(Action::Serve {
            pod,
            since: waiter.since,
            holders,
            writes,
            ungate: waiter.wishes.gate == Gate::Ours,
            notice,
        });
    }

    /// Ends a `Serve` action. `ungated` is the pod's version after its gate came off.
    pub fn served(&mut self, pod: &Version, ungated: Option<u64>, succeeded: bool, now: Instant) {
        self.serving -= 1;
        let Some(known) = self.pods.get_mut(&pod.key).filter(|known| known.version.uid == pod.uid) else { return };
        let Some(waiter) = known.order.as_ref().and_then(|order| self.queue.get_mut(order)) else { return };
        waiter.in_flight = false;
        if let Some(number) = ungated.filter(|&number| number > known.version.number) {
            (known.version.number, waiter.wishes.gate) = (number, Gate::Open);
        }
        waiter.rest = (!succeeded).then_some((now + RETRY_WRITE, None));
        if let Some(node) = known.charged.clone().filter(|_| succeeded && waiter.attempt.is_none()) {
            waiter.attempt = Some(Attempt { node, at: now, unschedulable: waiter.wishes.unschedulable.clone() });
        }
    }
}
