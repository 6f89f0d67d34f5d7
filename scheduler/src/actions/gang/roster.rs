//! Which members of a gang have started, and which wait.

use std::collections::BTreeSet;
use std::sync::Arc;

use tessera_allocator::budget::{Budget, Unfinished};

use crate::actions::preempt::rules::is_leaving;
use crate::actions::{Inputs, has_claim_in_doubt, shared_claims};
use crate::cache::pod::{Gate, Member, PodInfo};
use crate::cluster::Cluster;
use crate::cluster::lookup::members_of;
use crate::request::{Reading, ResolvedRequest};

pub struct Roster {
    /// What the member whose turn it is says of the gang.
    pub member: Arc<Member>,
    /// The largest that a member states.
    pub size: usize,
    /// The node label whose value all members must share.
    pub same: Option<String>,
    /// How many members are past their gate and need nothing more of Tessera, or have succeeded.
    pub started: usize,
    /// The members that wait for the gang and for nothing else. Those that are allocated come first, then by age.
    pub ready: Vec<Arc<PodInfo>>,
    /// How many of those are allocated.
    pub placed: usize,
    /// How many members wait for a claim, or for another controller.
    pub unready: usize,
    /// The nodes of the members that have claims and are bound or allocated.
    pub gpu_nodes: BTreeSet<Arc<str>>,
    /// The node of any member that is bound or allocated.
    pub any_node: Option<Arc<str>>,
    pub has_claims: bool,
}

enum Stage {
    Started,
    Ready,
    Unready,
}

/// A claim counts even while its name is not known.
fn has_claims(pod: &PodInfo) -> bool {
    !pod.claims.is_empty() || pod.pending.as_ref().is_some_and(|pending| !pending.claims_named)
}

fn stage_of(cluster: &mut Cluster, inputs: Inputs, budget: &mut Budget) -> Result<Stage, Unfinished> {
    let Inputs { pod, pending, .. } = inputs;
    if pending.gate == Gate::Others
        || !cluster.has_all_claims(pod, pending)
        || has_claim_in_doubt(pod, cluster)
        || shared_claims::explain(cluster, inputs).is_some()
    {
        return Ok(Stage::Unready);
    }
    Ok(match ResolvedRequest::read(pod, pending, Reading::AsTheyAre, cluster, budget)? {
        Err(_explained_in_its_own_turn) => Stage::Unready,
        Ok(request) if request.has_left_its_gang(pending) => Stage::Started,
        Ok(_) => Stage::Ready,
    })
}

impl Roster {
    pub fn of(
        member: &Arc<Member>,
        cluster: &mut Cluster,
        inputs: Inputs,
        budget: &mut Budget,
    ) -> Result<Roster, Unfinished> {
        let gangs = &cluster.cache.gangs;
        let gang = gangs.get(&member.gang);
        let pods = Vec::from_iter(gang.into_iter().flat_map(|gang| members_of(gang, cluster)).cloned());
        let members = || pods.iter().filter_map(|pod| pod.gang.as_deref());
        let mut roster = Roster {
            member: member.clone(),
            size: members().filter_map(|member| gangs.size_for(member)).max().unwrap_or(1),
            same: members().find_map(|member| member.membership.same.clone()),
            started: gang.map_or(0, |gang| gang.succeeded_beside(member)),
            ready: Vec::new(),
            placed: 0,
            unready: 0,
            gpu_nodes: BTreeSet::new(),
            any_node: None,
            has_claims: pods.iter().any(|pod| has_claims(pod)),
        };
        for pod in pods {
            let stage = match pod.pending.as_deref() {
                Some(pending) => stage_of(cluster, Inputs { pod: &pod, pending, ..inputs }, budget)?,
                None => Stage::Started,
            };
            match stage {
                Stage::Started if is_leaving(&pod, cluster, inputs) => continue,
                Stage::Started => roster.started += 1,
                Stage::Ready => roster.ready.push(pod.clone()),
                Stage::Unready => roster.unready += 1,
            }
            if let Some(placed) = cluster.snapshot.pods.get(pod.key()) {
                if !pod.claims.is_empty() {
                    roster.gpu_nodes.insert(placed.node.clone());
                }
                roster.any_node = Some(placed.node.clone());
            }
        }
        let is_placed = |pod: &PodInfo| cluster.snapshot.pods.get(pod.key()).is_some();
        roster.placed = roster.ready.iter().filter(|pod| is_placed(pod)).count();
        let order_of = |pod: &PodInfo| inputs.leader.queue.get(pod.key()).map(|workload| workload.order.clone());
        roster.ready.sort_by_cached_key(|pod| (!is_placed(pod), order_of(pod)));
        Ok(roster)
    }

    /// How many more must start together. A replacement, or a member beyond the size, starts alone.
    pub fn needed(&self) -> usize {
        self.size.saturating_sub(self.started).max(1)
    }

    /// Whether it is a gang to Tessera. Another project's group that has no use for GPUs must run as it would without.
    pub fn is_ours(&self) -> bool {
        self.member.membership.is_by_own_keys() || self.has_claims
    }

    pub fn name(&self) -> &str {
        &self.member.membership.name
    }
}
