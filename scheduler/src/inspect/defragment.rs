//! The fewest moves that would free a request, for `kubectl gpu defrag`.

use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use tessera_allocator::Placement;
use tessera_allocator::budget::{Budget, unlimited};

use super::{Examination, examine};
use crate::actions::explain::{self, Progress};
use crate::actions::preempt::future_node::FutureNode;
use crate::actions::preempt::grounds::Finding;
use crate::actions::preempt::rules::EvictionRules;
use crate::actions::preempt::{Search, confirm};
use crate::actions::{Inputs, Subject, TURN};
use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;
use crate::leader::LeaderState;
use crate::object::Version;
use crate::request::{Reading, ResolvedRequest};
use crate::reservations::Grounds;
use crate::{Scheduler, turn};

/// A pod to evict, and the node that has room for its replacement.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Move {
    pub pod: Version,
    pub to: String,
}

/// What it takes to free a request.
#[derive(Clone)]
#[non_exhaustive]
pub enum Defragmentation {
    /// With what the request gets then. There are no moves if it fits now, or will once the ending pods have gone.
    Possible(Placement, Vec<Move>),
    /// Disruption budgets keep the pods in place that could make room.
    Protected,
    /// With why it does not fit now.
    Impossible(Examination),
}

fn search(pod: &Arc<PodInfo>, leader: &LeaderState, cluster: &mut Cluster, now: Instant) -> Option<Defragmentation> {
    let pending = pod.pending.as_deref()?;
    let mut request =
        unlimited(|budget| ResolvedRequest::read(pod, pending, Reading::AsTheyAre, cluster, budget)).ok()?;
    unlimited(|budget| request.prepare(pod.key(), cluster, budget));
    let subject = Subject { pod, pending, request: &request, refused: &[] };
    let inputs = Inputs { leader: leader.view(), pod, pending, is_preempting: false, now };
    let mut progress = Progress::new(subject);
    unlimited(|budget| explain::explain(cluster, subject, &mut progress, budget));
    let mut search = Search::new(EvictionRules::new(Grounds::Move, cluster, subject, inputs), progress.take_usable());
    // The search looks at its work only between turns.
    let finding = loop {
        if let Ok(finding) = search.run(cluster, subject, inputs, &mut Budget::new(TURN)) {
            break finding;
        }
    };
    let victims = match finding {
        Finding::Victims(victims) => victims,
        Finding::Protected(_) => return Some(Defragmentation::Protected),
        Finding::Nothing => return None,
    };
    let future_node = FutureNode::of(search.best_node()?, cluster, subject, inputs)?;
    let (_, fitting) = confirm(&victims, &future_node, Grounds::Move, cluster, subject, inputs)?;
    let moves = fitting.moves.into_iter().map(|(pod, placement)| Move { pod: pod.version.clone(), to: placement.node });
    Some(Defragmentation::Possible(fitting.placement, moves.collect()))
}

impl Scheduler {
    /// `pod` and `claims` are as for [`Scheduler::fit`]. The settings say which pods may be moved, whatever their
    /// priority.
    pub fn defragment(mut self, pod: &Pod, claims: &[ResourceClaim], now: Instant) -> Defragmentation {
        self.cluster.sync();
        self.cluster.learn_from_bound_pods();
        let mut pod = pod.clone();
        pod.spec.get_or_insert_default().priority = Some(i32::MAX);
        let copy = self.copy(&pod, claims, 1, now);
        let cluster = &mut self.cluster;
        match examine(cluster, &copy) {
            Examination::Fits(placement) => Defragmentation::Possible(placement, Vec::new()),
            waits @ Examination::Waits(..) => {
                let leader = turn::start_leading(cluster, now);
                search(&copy, &leader, cluster, now).unwrap_or(Defragmentation::Impossible(waits))
            }
            other => Defragmentation::Impossible(other),
        }
    }
}
