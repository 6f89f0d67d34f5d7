//! Makes room for a pod by evicting others, which kube-scheduler does not do for devices.
//!
//! The [`Grounds`] say which pods may go: guests, those that fit elsewhere, those on borrowed GPUs, or those of a lower
//! priority. A pod that has found its victims has a [`Plan`], which is a part of its reservation. Each of its turns
//! tries the plan again, until it is allocated. A new leader needs no record of a plan: it sees the victims ending, and
//! so makes the same one with no further victim.
//!
//! Only pods that have claims are evicted here, with their gangs. If others of a lower priority are in the way too, the
//! pod is allocated as soon as its devices are free, and kube-scheduler preempts those. It alone can keep their
//! replacements off the node.

pub mod cheapest;
pub mod future_node;
pub mod grounds;
pub mod moves;
pub mod rules;
mod search;
pub mod victims;

use std::sync::Arc;
use std::time::Duration;

use tessera_allocator::budget::{Budget, Unfinished, unlimited};

use self::future_node::{Fitting, FutureNode};
use self::grounds::RemainingGrounds;
use self::rules::{EvictionRules, dispensable};
pub use self::search::Search;
use self::victims::{VictimContext, Victims};
use super::allocate::{self, Found};
use super::{Decision, Inputs, REFUSALS_BEFORE_DELEGATING, Subject};
use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;
use crate::queue::{Report, Workload};
use crate::reservations::{Grounds, Plan};

/// The search for one pod's victims, on each of its grounds in turn.
pub struct VictimSearch {
    remaining_grounds: RemainingGrounds,
    /// Those that could run the pod if they were empty.
    nodes: Vec<Arc<str>>,
    search: Option<Search>,
}

/// The pods that kube-scheduler can preempt for the pod once that is allocated.
fn without_claims(node: &str, cluster: &Cluster, subject: Subject) -> Vec<Arc<PodInfo>> {
    let others = dispensable(subject.pod, node, cluster);
    others.filter(|other| other.claims.is_empty() && other.priority < subject.pod.priority).cloned().collect()
}

/// The victims as they are now, and what the pod gets. `None` if they can no longer be evicted, or no longer make room.
pub fn confirm(
    chosen: &[Arc<PodInfo>],
    future_node: &FutureNode,
    grounds: Grounds,
    cluster: &mut Cluster,
    subject: Subject,
    inputs: Inputs,
) -> Option<(Vec<Arc<PodInfo>>, Fitting)> {
    let rules = EvictionRules::new(grounds, cluster, subject, inputs);
    let victims =
        Victims::on(&future_node.node, VictimContext { rules: &rules, cluster, subject, inputs }).allowing(chosen)?;
    // This repeats a search that has come to an end.
    let fitting = unlimited(|budget| future_node.without(&victims, grounds, cluster, subject, budget))?;
    Some((victims, fitting))
}

fn plan(
    chosen: &[Arc<PodInfo>],
    search: &Search,
    cluster: &mut Cluster,
    subject: Subject,
    inputs: Inputs,
) -> Option<Plan> {
    let grounds = search.grounds();
    let future_node = FutureNode::of(search.best_node()?, cluster, subject, inputs)?;
    let (victims, fitting) = confirm(chosen, &future_node, grounds, cluster, subject, inputs)?;
    let freed_claims = future_node.freed_claims(&victims, cluster, subject);
    let is_ours = |pod: &&Arc<PodInfo>| !pod.claims.is_empty() || cluster.cache.gangs.membership_of(pod).is_some();
    let victims = victims.iter().filter(is_ours).map(|pod| pod.version.clone()).collect();
    Some(Plan { victims, ..Plan::new(subject.pod, &fitting.placement, grounds, freed_claims, cluster) })
}

impl VictimSearch {
    pub fn new(grounds: Vec<Grounds>, nodes: Vec<Arc<str>>) -> VictimSearch {
        VictimSearch { remaining_grounds: RemainingGrounds::new(grounds), nodes, search: None }
    }

    /// Takes the searches to their end. If that gives no plan to act on, `report` gains what the pod should know of it.
    pub fn run(
        &mut self,
        report: &mut Report,
        cluster: &mut Cluster,
        subject: Subject,
        inputs: Inputs,
        budget: &mut Budget,
    ) -> Result<Option<Plan>, Unfinished> {
        loop {
            if self.search.is_none() {
                let Some(grounds) = self.remaining_grounds.next(report, cluster) else { return Ok(None) };
                self.search =
                    Some(Search::new(EvictionRules::new(grounds, cluster, subject, inputs), self.nodes.clone()));
            }
            let Some(search) = &mut self.search else { return Ok(None) };
            let finding = search.run(cluster, subject, inputs, budget)?;
            report.cost += search.work;
            if let Some(victims) = self.remaining_grounds.conclude(search.grounds(), finding, report, cluster, inputs) {
                return Ok(plan(&victims, search, cluster, subject, inputs));
            }
            self.search = None;
        }
    }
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
    let Some(future_node) = FutureNode::of(&current.node, cluster, subject, inputs) else { return Ok(look_again) };
    let others =
        if current.grounds == Grounds::Priority { without_claims(&current.node, cluster, subject) } else { Vec::new() };
    // Its victims have gone or are going, so all that counts now is whether it fits. These grounds test nothing more.
    let only_fitting = Grounds::Priority;
    if let Some(fitting) = future_node.for_now().without(&others, only_fitting, cluster, subject, budget)? {
        return Ok(Decision::Allocate(subject.request.clone(), fitting.placement));
    }
    let mut elsewhere = inputs.leader.reservations.open_to(subject.pod, subject.request.precedence, cluster);
    elsewhere.retain(|open_gpus| !open_gpus.is_own);
    if let Found::Placed(placement) = allocate::find(cluster, subject, &elsewhere, budget)? {
        return Ok(Decision::Allocate(subject.request.clone(), placement));
    }
    Ok(match future_node.without(&others, only_fitting, cluster, subject, budget)? {
        Some(fitting) => {
            let freed_claims = future_node.freed_claims(&[], cluster, subject);
            let renewed = Plan::new(subject.pod, &fitting.placement, current.grounds, freed_claims, cluster);
            Decision::Preempt(Plan { victims: current.victims.clone(), ..renewed }, subject.request.clone())
        }
        None => look_again,
    })
}
