//! Makes room for a pod by evicting pods of a lower priority, which kube-scheduler does not do for devices.
//!
//! A pod that has found its victims has a [`Plan`], which is a part of its reservation. Each of its turns tries the plan
//! again, until it is allocated. A new leader needs no record of a plan: it sees the victims ending, and so makes the same
//! one with no further victim.
//!
//! Only pods that have claims are evicted here. If others are in the way too, the pod is allocated as soon as its devices
//! are free, and kube-scheduler preempts those. It alone can keep their replacements off the node.

pub mod by_kube_scheduler;
mod cheapest;
mod prospect;
mod search;
mod victims;

use std::sync::Arc;
use std::time::Duration;

use tessera_allocator::Placement;
use tessera_allocator::budget::{Budget, Unfinished};
use tessera_api::device_id::DeviceId;

use self::prospect::Prospect;
pub use self::search::Search;
use self::search::{Choice, Finding};
use self::victims::{Protection, Victims, below};
use super::allocate::{self, Found};
use super::explain::Report;
use super::{Decision, Inputs, REFUSALS_BEFORE_DELEGATING, Subject};
use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;
use crate::object::Version;
use crate::queue::Workload;
use crate::settings::Preemption;

/// How room is being made for a pod on one node.
#[derive(Clone)]
pub struct Plan {
    pub pod: Version,
    pub node: Arc<str>,
    /// What the pod will get.
    pub devices: Vec<DeviceId>,
    /// The pods that are evicted for it. There are none if pods that end anyway make enough room.
    pub victims: Vec<Version>,
    /// The UIDs of the claims that are to be freed.
    pub freed_claims: Vec<Arc<str>>,
}

/// Whether the pod is one to look for victims for.
pub fn is_entitled(cluster: &Cluster, workload: &Workload, inputs: Inputs) -> bool {
    cluster.settings.preemption != Preemption::Off
        && inputs.pending.may_preempt
        && inputs.pending.nominated.is_none()
        && cluster.snapshot.pods.has_priority_below(inputs.pod.priority)
        && workload.preempt_from.is_none_or(|from| from <= inputs.now)
}

/// The pods that kube-scheduler can preempt for the pod once that is allocated.
fn without_claims(prospect: &Prospect, cluster: &Cluster, subject: Subject) -> Vec<Arc<PodInfo>> {
    below(subject.pod, &prospect.node, cluster).filter(|pod| pod.claims.is_empty()).cloned().collect()
}

fn plan(
    prospect: &Prospect,
    victims: &[Arc<PodInfo>],
    placement: &Placement,
    cluster: &Cluster,
    subject: Subject,
) -> Plan {
    Plan {
        pod: subject.pod.version.clone(),
        node: prospect.node.clone(),
        devices: placement.picks.iter().filter(|pick| !pick.admin).map(|pick| placement.device_id(pick)).collect(),
        victims: victims.iter().filter(|pod| !pod.claims.is_empty()).map(|pod| pod.version.clone()).collect(),
        freed_claims: prospect.freed_claims(victims, cluster, subject),
    }
}

/// `None` if the victims can no longer be evicted, or no longer make room.
fn confirm(choice: &Choice, cluster: &mut Cluster, subject: Subject, inputs: Inputs) -> Option<Plan> {
    let prospect = Prospect::of(&choice.node, cluster, inputs)?;
    let victims = Victims::on(&prospect, cluster, inputs).allowing(&choice.victims)?;
    // This repeats a search that has come to an end.
    let placement =
        tessera_allocator::budget::unlimited(|budget| prospect.without(&victims, cluster, subject, budget))?;
    Some(plan(&prospect, &victims, &placement, cluster, subject))
}

pub fn count_pods(count: usize) -> String {
    format!("{count} pod{} of a lower priority", if count == 1 { "" } else { "s" })
}

fn add_protection(report: &mut Report, protection: Protection, cluster: &Cluster) {
    report.good_until = protection.until();
    if cluster.settings.preemption == Preemption::On {
        report.explanation.message += " Pods of a lower priority are in the way, but ";
        report.explanation.message += match protection {
            Protection::MinimumRun(_) => "they have only just started (controller.minimumRunSeconds).",
            Protection::Refusal(_) => "the API server has refused to evict them.",
            Protection::DisruptionBudget => "a PodDisruptionBudget protects them.",
        };
    }
}

fn add_offer(report: &mut Report, choice: &Choice) {
    if !choice.victims.is_empty() {
        let pods = count_pods(choice.victims.len());
        let explanation = &mut report.explanation;
        explanation.message +=
            &format!(" Evicting {pods} on node {} would make room, but controller.preemption is Report.", choice.node);
        explanation.next_step =
            Some("wait, or ask an administrator to set the Helm value controller.preemption to On.".into());
    }
}

/// Takes the search to its end. If that gives no plan to act on, `report` gains what the pod should know of it.
pub fn look(
    search: &mut Search,
    report: &mut Report,
    cluster: &mut Cluster,
    subject: Subject,
    inputs: Inputs,
    budget: &mut Budget,
) -> Result<Option<Plan>, Unfinished> {
    let finding = search.run(cluster, subject, inputs, budget)?;
    report.cost += search.work;
    match finding {
        Finding::Victims(choice) if cluster.settings.preemption == Preemption::On => {
            // The change that has spoilt it may be one that the report already counts as seen.
            report.good_until = Some(inputs.now + super::reserve::RECONSIDER);
            return Ok(confirm(&choice, cluster, subject, inputs));
        }
        Finding::Victims(choice) => add_offer(report, &choice),
        Finding::Protected(protection) => add_protection(report, protection, cluster),
        Finding::Nothing => {}
    }
    Ok(None)
}

/// The turn of a pod that has a plan.
pub fn follow(
    current: &Plan,
    cluster: &mut Cluster,
    workload: &Workload,
    subject: Subject,
    inputs: Inputs,
    budget: &mut Budget,
) -> Result<Decision, Unfinished> {
    // kube-scheduler has a rule that Tessera does not know, so further victims might go for nothing too.
    if subject.refused.contains(&current.node) && workload.scheduler_refusals >= REFUSALS_BEFORE_DELEGATING {
        return Ok(Decision::StopPreempting(cluster.settings.reserve_for));
    }
    // Fewer refusals may only mean that its cache still had the victims.
    let refused = Vec::from_iter(subject.refused.iter().filter(|node| **node != current.node).cloned());
    let subject = Subject { refused: &refused, ..subject };
    let look_again = Decision::StopPreempting(Duration::ZERO);
    let Some(prospect) = Prospect::of(&current.node, cluster, inputs) else { return Ok(look_again) };
    let others = without_claims(&prospect, cluster, subject);
    if let Some(placement) = prospect.for_now().without(&others, cluster, subject, budget)? {
        return Ok(Decision::Allocate(subject.request.clone(), placement));
    }
    let mut elsewhere = inputs.leader.reservations.open_to(subject.pod, cluster);
    elsewhere.retain(|opening| !opening.is_own);
    if let Found::Placed(placement) = allocate::find(cluster, subject, &elsewhere, budget)? {
        return Ok(Decision::Allocate(subject.request.clone(), placement));
    }
    Ok(match prospect.without(&others, cluster, subject, budget)? {
        Some(placement) => {
            let renewed = plan(&prospect, &[], &placement, cluster, subject);
            Decision::Preempt(Plan { victims: current.victims.clone(), ..renewed }, subject.request.claims.clone())
        }
        None => look_again,
    })
}
