//! Looks over the nodes for the cheapest victims, in as many turns as that takes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tessera_allocator::budget::{Budget, Unfinished};

use super::cheapest::{Cost, Set, members};
use super::future_node::FutureNode;
use super::grounds::Finding;
use super::rules::EvictionRules;
use super::victims::{Protection, VictimContext, Victims};
use crate::actions::{Inputs, Subject, TURN};
use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;
use crate::reservations::Grounds;

/// The work of trials after which the best victims so far are taken, and after which none are expected.
const WORK_FOR_BETTER: u64 = 50 * TURN;
const WORK_FOR_ANY: u64 = 500 * TURN;
const WORK_FOR_A_POD: u64 = 2;

/// The victims on one node.
struct Choice {
    node: Arc<str>,
    victims: Vec<Arc<PodInfo>>,
    cost: Cost,
}

/// How promising a node is. Fields are compared in order, and less is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NodeRank {
    /// Whether no pod is ending or being evicted there.
    is_at_rest: bool,
    lowest_priority: Option<i32>,
    pods: usize,
    node: Arc<str>,
}

/// The search of one node. It starts over in each turn, and gets further as it has the answers of the earlier ones.
struct OnNode {
    grounds: Grounds,
    future_node: FutureNode,
    victims: Victims,
    answers: FxHashMap<Set, bool>,
}

/// The search for one pod's victims on one of the grounds.
pub struct Search {
    rules: EvictionRules,
    unranked: Vec<Arc<str>>,
    ranked: BinaryHeap<Reverse<NodeRank>>,
    current: Option<OnNode>,
    best: Option<Choice>,
    protection: Option<Protection>,
    /// The work that it has had.
    pub work: u64,
}

/// `None` if no room can be made or is being made on the node.
fn rank(node: Arc<str>, VictimContext { rules, cluster, subject, inputs }: VictimContext) -> Option<NodeRank> {
    let with_claims = || rules.covered(&node, cluster, subject).filter(|pod| !pod.claims.is_empty());
    let is_at_rest = cluster.snapshot.pods.on(&node).pods.iter().all(|pod| !pod.deleting)
        && cluster.cache.departures.left_behind_on(&node).next().is_none()
        && inputs.leader.reservations.plans_on(&node).next().is_none();
    let lowest_priority = with_claims().map(|pod| pod.priority).min();
    let pods = with_claims().count();
    (pods > 0 || !is_at_rest).then_some(NodeRank { is_at_rest, lowest_priority, pods, node })
}

impl OnNode {
    fn choose(
        &mut self,
        to_beat: Option<Cost>,
        cluster: &mut Cluster,
        subject: Subject,
        budget: &mut Budget,
    ) -> Result<Option<Choice>, Unfinished> {
        let OnNode { grounds, future_node, victims, answers } = self;
        let pods_of = |set: Set| victims.pods_of(members(set));
        let mut fits = |set: Set| {
            if let Some(answer) = answers.get(&set) {
                return Ok(*answer);
            }
            let answer = future_node.without(&pods_of(set), *grounds, cluster, subject, budget)?.is_some();
            answers.insert(set, answer);
            budget.check()?;
            Ok(answer)
        };
        let set = if fits(0)? { Some(0) } else { victims.candidates.cheapest(to_beat, &mut fits)? };
        Ok(set.map(|set| Choice {
            node: future_node.node.clone(),
            victims: pods_of(set),
            cost: victims.candidates.cost(set),
        }))
    }

    /// What stands in the way, if the pod would fit without all pods that the grounds cover.
    fn protection(
        &self,
        cluster: &mut Cluster,
        subject: Subject,
        budget: &mut Budget,
    ) -> Result<Option<Protection>, Unfinished> {
        let Some(protection) = self.victims.protection() else { return Ok(None) };
        let fitting = self.future_node.without(&self.victims.everyone(), self.grounds, cluster, subject, budget)?;
        Ok(fitting.is_some().then_some(protection))
    }
}

impl Search {
    /// `nodes` are those that could run the pod if they were empty.
    pub fn new(rules: EvictionRules, nodes: Vec<Arc<str>>) -> Search {
        let work = rules.work;
        Search { rules, unranked: nodes, ranked: BinaryHeap::new(), current: None, best: None, protection: None, work }
    }

    pub fn grounds(&self) -> Grounds {
        self.rules.grounds
    }

    /// The node of the victims that it has found.
    pub fn best_node(&self) -> Option<&Arc<str>> {
        self.best.as_ref().map(|best| &best.node)
    }

    fn is_good_enough(&self) -> bool {
        match &self.best {
            Some(best) => best.victims.is_empty() || self.work > WORK_FOR_BETTER,
            None => self.work > WORK_FOR_ANY,
        }
    }

    fn go_on(
        &mut self,
        cluster: &mut Cluster,
        subject: Subject,
        inputs: Inputs,
        budget: &mut Budget,
    ) -> Result<(), Unfinished> {
        while let Some(node) = self.unranked.pop() {
            budget.spend(WORK_FOR_A_POD * (1 + cluster.snapshot.pods.on(&node).pods.len() as u64));
            self.ranked.extend(rank(node, VictimContext { rules: &self.rules, cluster, subject, inputs }).map(Reverse));
            budget.check()?;
        }
        loop {
            if let Some(on_node) = &mut self.current {
                let to_beat = self.best.as_ref().map(|best| best.cost);
                match on_node.choose(to_beat, cluster, subject, budget)? {
                    Some(choice) => self.best = Some(choice),
                    None if self.best.is_none() => {
                        let here = on_node.protection(cluster, subject, budget)?;
                        self.protection = here.into_iter().chain(self.protection).min();
                    }
                    None => {}
                }
                self.current = None;
            }
            let Some(Reverse(next)) = self.ranked.pop() else { return Ok(()) };
            if self.is_good_enough() {
                return Ok(());
            }
            self.current = FutureNode::of(&next.node, cluster, subject, inputs).map(|future_node| OnNode {
                grounds: self.rules.grounds,
                victims: Victims::on(&next.node, VictimContext { rules: &self.rules, cluster, subject, inputs }),
                future_node,
                answers: FxHashMap::default(),
            });
        }
    }

    /// The cluster may have changed between its turns, so the victims must be tried once more.
    pub fn run(
        &mut self,
        cluster: &mut Cluster,
        subject: Subject,
        inputs: Inputs,
        budget: &mut Budget,
    ) -> Result<Finding, Unfinished> {
        let spent_before = budget.spent();
        let result = self.go_on(cluster, subject, inputs, budget);
        self.work += budget.spent() - spent_before;
        result?;
        Ok(match (&self.best, self.protection) {
            (Some(choice), _) => Finding::Victims(choice.victims.clone()),
            (None, Some(protection)) => Finding::Protected(protection),
            (None, None) => Finding::Nothing,
        })
    }
}
