//! In which order the grounds for evicting pods are tried, and what the waiting pod's event says of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::victims::Protection;
use crate::actions::reserve::RECONSIDER;
use crate::actions::{Inputs, Subject};
use crate::cache::disruption_budgets::Guard;
use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;
use crate::cluster::lookup::is_guest;
use crate::object::Version;
use crate::queue::Report;
use crate::request::Borrowing;
use crate::reservations::{DisruptionBudgets, Extent, Grounds};
use crate::settings::Preemption;

/// What came of the search on one of the grounds.
pub enum Finding {
    Victims(Vec<Arc<PodInfo>>),
    /// There would be room if the pods that these grounds cover could all be evicted.
    Protected(Protection),
    Nothing,
}

/// The grounds that have yet to be tried.
pub struct RemainingGrounds {
    /// The next is the last.
    left: Vec<Grounds>,
    protection: Option<(Protection, Grounds)>,
    /// Whether disruption budgets may be what keeps borrowed work in place.
    has_met_protected_borrowers: bool,
}

/// The grounds that are worth trying for a pod, in order. `preempt_from` ends a pause after a failed plan.
pub fn worth_trying(
    cluster: &Cluster,
    subject: Subject,
    preempt_from: Option<Instant>,
    inputs: Inputs,
) -> Vec<Grounds> {
    let mut all = Vec::new();
    if subject.pending.nominated.is_some() || preempt_from.is_some_and(|from| inputs.now < from) {
        return all;
    }
    let pods = &cluster.snapshot.pods;
    if subject.request.borrowing != Borrowing::Allowed && !cluster.snapshot.loans.lent.is_empty() {
        all.push(Grounds::Guests);
    }
    // Two moves at once might count on the same room.
    if pods.has_movable_pods() && inputs.leader.reservations.plans().all(|plan| plan.grounds != Grounds::Move) {
        all.push(Grounds::Move);
    }
    let accounts = &pods.accounts;
    let may_reclaim =
        subject.request.precedence.is_guaranteed && accounts.all_teams().any(|team| accounts.borrowed_by(team) > 0);
    let reclaims = |budgets| [Extent::Surplus, Extent::BorrowedWork].map(|extent| Grounds::Reclaim(extent, budgets));
    if may_reclaim {
        all.extend(reclaims(DisruptionBudgets::Heeded));
    }
    if cluster.settings.preemption != Preemption::Off
        && subject.pending.may_preempt
        && pods.has_priority_below(subject.pod.priority)
    {
        all.push(Grounds::Priority);
    }
    if may_reclaim {
        all.extend(reclaims(DisruptionBudgets::Overridden));
    }
    all
}

/// Says what preemption would do if it were on.
fn add_offer(report: &mut Report, victims: &[Arc<PodInfo>]) {
    let Some(first) = victims.first() else { return };
    let place = match &first.node {
        Some(node) if victims.iter().all(|victim| victim.node == first.node) => format!(" on node {node}"),
        _ => String::new(),
    };
    let pods = Grounds::Priority.describe(victims.len());
    report.add_about_victims(&format!(" Evicting {pods}{place} would make room, but controller.preemption is Report."));
    report.explanation.next_step =
        Some("wait, or ask an administrator to set the Helm value controller.preemption to On.".into());
}

fn add_protection(report: &mut Report, protection: Protection, grounds: Grounds, cluster: &Cluster) {
    report.expire_by(protection.until());
    let who = match grounds {
        Grounds::Priority if cluster.settings.preemption == Preemption::On => {
            " Pods of a lower priority are in the way, but "
        }
        Grounds::Reclaim(..) => " Pods on borrowed GPUs are in the way, but ",
        Grounds::Guests => " Pods on lent GPUs are in the way, but ",
        Grounds::Priority | Grounds::Move | Grounds::Starving => return,
    };
    let why = match protection {
        Protection::MinimumRun(_) => "they have only just started (controller.minimumRunSeconds).",
        Protection::Refusal(_) => "the API server has refused to evict them.",
        Protection::DisruptionBudget => "a PodDisruptionBudget protects them.",
    };
    report.add_about_victims(&format!("{who}{why}"));
}

/// The victims that a disruption budget protects, and when the last of them has had its grace.
struct Grace {
    protected: Vec<Version>,
    end: Instant,
}

/// `None` once each victim that a disruption budget protects has had its grace.
fn remaining_grace(victims: &[Arc<PodInfo>], cluster: &Cluster, inputs: Inputs) -> Option<Grace> {
    let Inputs { leader, now, .. } = inputs;
    let is_protected = |pod: &&Arc<PodInfo>| !matches!(cluster.cache.disruption_budgets.guard_of(pod), Guard::None);
    let protected = victims.iter().filter(is_protected).filter(|pod| !is_guest(pod, cluster));
    let protected = Vec::from_iter(protected.map(|pod| pod.version.clone()));
    let warned = protected.iter().map(|pod| leader.warnings.since(&pod.uid, now).unwrap_or(now));
    let end = warned.max()? + cluster.settings.reclaim_grace;
    (now < end).then_some(Grace { protected, end })
}

fn add_grace(report: &mut Report, Grace { protected, end }: Grace, cluster: &Cluster, now: Instant) {
    let grace = cluster.settings.reclaim_grace;
    report.add_about_victims(&format!(
        " A PodDisruptionBudget protects pods on borrowed GPUs, so they are deleted only after {} s (budgets.graceSeconds).",
        grace.as_secs()
    ));
    report.expire_by(Some(end.max(now + Duration::from_secs(1))));
    report.to_warn = protected;
}

impl RemainingGrounds {
    pub fn new(mut grounds: Vec<Grounds>) -> RemainingGrounds {
        grounds.reverse();
        RemainingGrounds { left: grounds, protection: None, has_met_protected_borrowers: false }
    }

    /// The grounds to search on next. Once there are none, the report has all that was found.
    pub fn next(&mut self, report: &mut Report, cluster: &Cluster) -> Option<Grounds> {
        while let Some(grounds) = self.left.pop() {
            if !grounds.overrides_budgets() || self.has_met_protected_borrowers {
                return Some(grounds);
            }
        }
        let (protection, grounds) = self.protection.take()?;
        add_protection(report, protection, grounds, cluster);
        None
    }

    /// Gives up the grounds that are left, and completes the report.
    pub fn skip_the_rest(&mut self, report: &mut Report, cluster: &Cluster) {
        self.left.clear();
        self.next(report, cluster);
    }

    /// The victims, if they are to be evicted now.
    pub fn conclude(
        &mut self,
        grounds: Grounds,
        finding: Finding,
        report: &mut Report,
        cluster: &Cluster,
        inputs: Inputs,
    ) -> Option<Vec<Arc<PodInfo>>> {
        let victims = match finding {
            Finding::Victims(victims) => victims,
            Finding::Protected(protection) => {
                self.note_protection(protection, grounds);
                return None;
            }
            Finding::Nothing => return None,
        };
        // Room is coming by itself, which gives this pod no claim on it.
        if matches!(grounds, Grounds::Move | Grounds::Guests) && victims.is_empty() {
            return None;
        }
        if grounds == Grounds::Priority && cluster.settings.preemption != Preemption::On {
            add_offer(report, &victims);
            return None;
        }
        if grounds.overrides_budgets()
            && let Some(grace) = remaining_grace(&victims, cluster, inputs)
        {
            add_grace(report, grace, cluster, inputs.now);
            self.left.retain(|other| *other == Grounds::Starving);
            self.protection = None;
            return None;
        }
        // If they no longer make room, that may be for a change which the report counts as seen.
        report.expire_by(Some(inputs.now + RECONSIDER));
        Some(victims)
    }

    /// Keeps the protection that is the first to end.
    fn note_protection(&mut self, protection: Protection, grounds: Grounds) {
        self.has_met_protected_borrowers |= matches!(grounds, Grounds::Reclaim(..));
        if self.protection.is_none_or(|(earlier, _)| protection < earlier) {
            self.protection = Some((protection, grounds));
        }
    }
}
