//! Which pods the grounds of a search cover, and how much may be taken from each team.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use tessera_allocator::Node;

use crate::actions::{Inputs, Subject};
use crate::cache::budgets::{Amount, ONE_GPU};
use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;
use crate::cluster::lookup::{charges_of, is_exposed_guest, is_guest};
use crate::object::Key;
use crate::request::Borrowing;
use crate::reservations::{Extent, Grounds};
use crate::snapshot::{Account, Charge, HeldPart};

/// Shares are rounded down, so four quarters are a little less than one GPU.
const SLACK: Amount = ONE_GPU / 1_000;

/// What one pod may evict on one of the grounds.
pub struct EvictionRules {
    pub grounds: Grounds,
    /// The accounts that the pod's own GPUs may go to.
    own: Vec<Account>,
    /// By team, what it holds beyond its guarantee and is not giving up already.
    surplus: Vec<Amount>,
    /// Only for [`Extent::BorrowedWork`].
    borrowed_work: FxHashSet<Key>,
    /// Whether pods without claims count, as those that kube-scheduler will preempt.
    covers_pods_without_claims: bool,
    /// The work that it took to find these out.
    pub work: u64,
}

/// Whether the pod is ending in time, or is being evicted.
pub fn is_leaving(pod: &PodInfo, cluster: &Cluster, inputs: Inputs) -> bool {
    if pod.deleting {
        return cluster.cache.departures.is_leaving(pod.key(), inputs.now);
    }
    let gang = pod.gang.as_ref().and_then(|member| cluster.cache.gangs.get(&member.gang));
    inputs.leader.reservations.preemptor_of(&pod.version.uid).is_some()
        || (gang.is_some_and(|gang| gang.is_being_evicted()) && cluster.cache.disruption_budgets.allow_evicting([pod]))
}

/// What each team holds beyond its guarantee, less what its ending pods and their claims hold.
fn surpluses(cluster: &Cluster, inputs: Inputs) -> Vec<Amount> {
    let Cluster { cache, snapshot, .. } = cluster;
    let accounts = &snapshot.pods.accounts;
    let mut surplus = Vec::from_iter(accounts.all_teams().map(|team| accounts.borrowed_by(team)));
    if surplus.is_empty() {
        return surplus;
    }
    let victims = inputs.leader.reservations.plans().flat_map(|plan| &plan.victims).map(|victim| &victim.key);
    let ending = FxHashSet::from_iter(cache.departures.pods().chain(victims));
    let ending = ending.into_iter().filter_map(|key| cache.pods.get(key));
    let ending = ending.filter(|pod| pod.deleting || is_leaving(pod, cluster, inputs));
    let left_behind = cache.departures.nodes().flat_map(|node| {
        let is_left = |part: &&HeldPart| cache.departures.left_behind_on(node).any(|claim| *claim == part.claim);
        snapshot.pods.on(node).held.iter().filter(is_left).filter_map(|part| part.charge.as_deref().copied())
    });
    for charge in ending.flat_map(|pod| charges_of(pod, cluster)).chain(left_behind) {
        if let Account::Team(team) = charge.account {
            surplus[team as usize] -= charge.amount;
        }
    }
    surplus
}

/// The team's pods that do not fit in its guarantee, if that is filled by priority and then by age. A gang counts as
/// one.
fn borrowed_work(team: u32, cluster: &Cluster, inputs: Inputs) -> Vec<Key> {
    let pods = &cluster.snapshot.pods;
    let mut jobs: BTreeMap<&Key, Vec<&Arc<PodInfo>>> = BTreeMap::new();
    for placed in pods.accounts.teams.namespaces_of(team).flat_map(|namespace| pods.in_namespace(namespace)) {
        let pod = &placed.pod;
        if !pod.claims.is_empty() && !pod.deleting && !is_leaving(pod, cluster, inputs) {
            let job = cluster.cache.gangs.membership_of(pod).map_or(pod.key(), |member| &member.gang);
            jobs.entry(job).or_default().push(pod);
        }
    }
    let mut jobs = Vec::from_iter(jobs.into_values());
    jobs.sort_by_cached_key(|job| {
        job.iter().map(|pod| (Reverse(pod.priority), pod.node.is_none(), pod.bound_at)).min()
    });
    let mut left = pods.accounts.team(team).guaranteed;
    let mut borrowed = Vec::new();
    for job in jobs {
        let charges = job.iter().flat_map(|pod| charges_of(pod, cluster));
        let size: Amount =
            charges.filter(|charge| charge.account == Account::Team(team)).map(|charge| charge.amount).sum();
        if size <= left {
            left -= size;
        } else {
            borrowed.extend(job.iter().map(|pod| pod.key().clone()));
        }
    }
    borrowed
}

impl EvictionRules {
    pub fn new(grounds: Grounds, cluster: &Cluster, subject: Subject, inputs: Inputs) -> EvictionRules {
        let accounts = &cluster.snapshot.pods.accounts;
        let mut rules = EvictionRules {
            grounds,
            own: subject.request.charges(subject.pod.key(), accounts).iter().map(|charge| charge.account).collect(),
            surplus: surpluses(cluster, inputs),
            borrowed_work: FxHashSet::default(),
            covers_pods_without_claims: grounds == Grounds::Priority
                && cluster.cache.gangs.membership_of(subject.pod).is_none(),
            work: 0,
        };
        if let Grounds::Reclaim(Extent::BorrowedWork, _) = grounds {
            for team in accounts.all_teams().filter(|team| rules.surplus[*team as usize] > 0) {
                rules.borrowed_work.extend(borrowed_work(team, cluster, inputs));
                rules.work += 10 * (accounts.used_by(team) / ONE_GPU) as u64;
            }
        }
        rules
    }

    /// How much of the team's work may be taken. `None` if the work itself has been chosen, and all of that may.
    pub fn allowance(&self, team: u32) -> Option<Amount> {
        match self.grounds {
            Grounds::Guests | Grounds::Move | Grounds::Starving | Grounds::Reclaim(Extent::BorrowedWork, _) => None,
            _ if self.own.contains(&Account::Team(team)) => None,
            _ => Some(self.surplus.get(team as usize).map_or(0, |surplus| surplus + SLACK)),
        }
    }

    /// Whether the grounds allow the eviction of this pod as a part of its gang.
    pub fn allows_evicting(&self, other: &PodInfo, cluster: &Cluster, subject: Subject) -> bool {
        let is_borrowed = |charge: Charge| match (charge.account, self.grounds) {
            (account, _) if self.own.contains(&account) => false,
            (Account::Outside(_), _) => false,
            (Account::Team(_), Grounds::Reclaim(Extent::BorrowedWork, _)) => self.borrowed_work.contains(other.key()),
            (Account::Team(team), _) => self.allowance(team).is_some_and(|allowance| charge.amount <= allowance),
        };
        if self.grounds != Grounds::Move && subject.request.borrowing != Borrowing::Allowed && is_guest(other, cluster)
        {
            return true;
        }
        match self.grounds {
            Grounds::Guests => false,
            Grounds::Move => other.movable.is_some() && other.priority <= subject.pod.priority,
            // A guest holds nothing that its team has borrowed.
            Grounds::Reclaim(..) => !is_guest(other, cluster) && charges_of(other, cluster).all(is_borrowed),
            Grounds::Priority => other.priority < subject.pod.priority,
            Grounds::Starving => true,
        }
    }

    /// The pods of a node that the grounds cover, and that the pod does not need beside it.
    pub fn covered<'a>(
        &'a self,
        node: &str,
        cluster: &'a Cluster,
        subject: Subject<'a>,
    ) -> impl Iterator<Item = &'a Arc<PodInfo>> + use<'a> {
        let has_free_room = |node: &Node| (0..node.gpus().len()).any(|gpu| node.free_of(gpu) > 0.0);
        // Where a GPU has room, a guest's CPU or RAM may be all that is in the way.
        let has_open_room = self.grounds == Grounds::Guests
            && cluster.snapshot.loans.lent.contains_key(node)
            && cluster.snapshot.allocator.fleet.node(node).is_some_and(has_free_room);
        let is_worth_evicting = move |other: &PodInfo| match self.grounds {
            Grounds::Guests => has_open_room || is_exposed_guest(other, cluster),
            Grounds::Reclaim(..) => charges_of(other, cluster).next().is_some() || is_guest(other, cluster),
            _ => self.covers_pods_without_claims || !other.claims.is_empty(),
        };
        let others = dispensable(subject.pod, node, cluster);
        others.filter(move |other| self.allows_evicting(other, cluster, subject) && is_worth_evicting(other))
    }
}

/// The bound pods of a node that `pod` does not need beside it.
pub fn dispensable<'a>(
    pod: &'a PodInfo,
    node: &str,
    cluster: &'a Cluster,
) -> impl Iterator<Item = &'a Arc<PodInfo>> + use<'a> {
    let is_needed = |other: &PodInfo| {
        let mut required = pod.affinity.iter().flat_map(|affinity| &affinity.required);
        required.any(|term| term.matches(other, &cluster.cache.namespaces))
            || other.claims.iter().any(|claim| pod.claims.contains(claim))
            || pod.gang.as_ref().zip(other.gang.as_ref()).is_some_and(|(own, others)| own.gang == others.gang)
    };
    cluster.snapshot.pods.on(node).pods.iter().filter(move |other| other.node.is_some() && !is_needed(other))
}
