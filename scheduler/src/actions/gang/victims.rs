//! Finds the victims for a gang, on as many nodes as that takes.
//!
//! The only test is a trial of the whole gang. The search empties the most promising nodes until the gang fits, and
//! spares the pods that are not in its members' way. Where few victims are left, it then looks for a cheaper set. It
//! starts over in each turn, and gets further as it has the answers of the earlier ones.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use tessera_allocator::budget::{Budget, Unfinished, unlimited};
use tessera_allocator::{Footprint, GpuSet, Node};

use super::batch::{Assignment, Batch};
use super::trial::{self, Trial};
use super::{Room, topology};
use crate::actions::preempt::cheapest::{Candidate, Candidates, MAX_CANDIDATES, Size, members};
use crate::actions::preempt::future_node::{FutureNode, take_out};
use crate::actions::preempt::grounds::Finding;
use crate::actions::preempt::moves;
use crate::actions::preempt::rules::EvictionRules;
use crate::actions::preempt::victims::{VictimContext, Victims};
use crate::actions::{Inputs, Subject, TURN};
use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;
use crate::cluster::lookup::parts_of;
use crate::reservations::Grounds;
use crate::snapshot::Standing;

/// The work after which the cheapest victims so far are taken.
const WORK_FOR_BETTER: u64 = 150 * TURN;
const WORK_FOR_A_POD: u64 = 25;
/// How many domains are searched for a gang that must stay in one.
const DOMAINS_SEARCHED: usize = 4;
/// How many other victims the search for a cheaper set chooses from.
const OTHERS_CONSIDERED: usize = 24;
/// Past this many, it is not tried whether the protected pods are what stands in the way.
const MOST_PODS_TRIED: usize = 512;

/// By node, the GPUs that the gang takes.
type Taken = BTreeMap<Arc<str>, GpuSet>;

/// A unit of victims, as far as it is on one node.
struct Occupant {
    /// Its position among the victims' units.
    position: usize,
    /// How much it holds on the node, in GPUs.
    gpus: f64,
    /// The GPUs that it has a part of.
    on: GpuSet,
}

impl Occupant {
    /// Reserved GPUs are left out, since the gang would not get them.
    fn of(position: usize, victims: &Victims, node: &Node, cluster: &Cluster) -> Occupant {
        let mut occupant = Occupant { position, gpus: 0.0, on: 0 };
        let here = victims.units[position].iter().filter(|pod| pod.node.as_deref() == Some(node.name.as_str()));
        for held in here.flat_map(|pod| parts_of(pod, cluster)) {
            if node.saved & 1 << held.gpu == 0 {
                occupant.gpus += node.size_of(held.gpu, held.part);
                occupant.on |= 1 << held.gpu;
            }
        }
        occupant
    }
}

/// A node that the gang's first member could run on.
struct Host {
    name: Arc<str>,
    /// What is free, in GPUs.
    free: f64,
    /// What the member takes, in GPUs.
    per_member: f64,
    occupants: Vec<Occupant>,
}

/// The search for a gang's victims on one of the grounds.
pub struct Search {
    pub grounds: Grounds,
    rules: Option<EvictionRules>,
    unread: Vec<Arc<str>>,
    hosts: Vec<Host>,
    victims: Victims,
    /// By the positions of the victims, in order.
    answers: FxHashMap<Vec<usize>, Option<Taken>>,
    /// The work that it has had.
    pub work: u64,
}

/// What a trial needs.
struct TrialContext<'a, 'b> {
    batch: &'a Batch<'a>,
    subject: Subject<'a>,
    cluster: &'b mut Cluster,
    budget: &'b mut Budget,
}

/// Makes the snapshot as it will be once the ending pods have gone. The caller rolls back.
fn remove_ending_pods(grounds: Grounds, cluster: &mut Cluster, subject: Subject, inputs: Inputs) {
    let Cluster { cache, snapshot, .. } = &*cluster;
    let reservations = inputs.leader.reservations;
    let victims = reservations.plans().flat_map(|plan| &plan.victims).map(|victim| &victim.key);
    let evicted =
        cache.gangs.unsettled.iter().filter_map(|gang| cache.gangs.get(gang)).filter(|gang| gang.is_being_evicted());
    let ending = cache.departures.pods().chain(victims).chain(evicted.flat_map(|gang| &gang.pods));
    let with_ending = ending.filter_map(|pod| Some(&snapshot.pods.get(pod)?.node));
    let with_plans = reservations.plans().map(|plan| &plan.node);
    let nodes = BTreeSet::from_iter(with_ending.chain(cache.departures.nodes()).chain(with_plans).cloned());
    for node in nodes {
        if let Some(future_node) = FutureNode::of(&node, cluster, subject, inputs) {
            future_node.enter(&[], cluster, subject);
        }
    }
    if grounds != Grounds::Starving {
        return;
    }
    // Single pods that starve would otherwise keep a gang from ever having enough reserved at once.
    for (_, other) in reservations.all().filter(|(_, other)| other.is_for_starving_alone()) {
        if let Some(node) = cluster.snapshot.allocator.fleet.node(&other.node)
            && other.precedence <= subject.request.precedence
        {
            cluster.snapshot.open(&other.node, other.gpus_on(node));
        }
    }
}

impl TrialContext<'_, '_> {
    /// Whether the grounds hold: for a reclaim the gang stays within its guarantee, and for a move the victims fit
    /// elsewhere.
    fn is_justified(
        &mut self,
        assignments: &[Assignment],
        victims: &[Arc<PodInfo>],
        grounds: Grounds,
    ) -> Result<bool, Unfinished> {
        let snapshot = &self.cluster.snapshot;
        match grounds {
            Grounds::Reclaim(..) => {
                let gang = &self.batch.roster.member.gang;
                let placements = assignments.iter().filter_map(|assignment| assignment.placement.as_ref());
                let charges =
                    Vec::from_iter(placements.flat_map(|placement| snapshot.charges(gang.namespace(), placement)));
                Ok(snapshot.pods.accounts.check_all(&charges, &snapshot.pods.promised_to_others(gang))
                    == Ok(Standing::Guaranteed))
            }
            Grounds::Move => {
                for assignment in assignments {
                    assignment.place(self.cluster);
                }
                Ok(moves::replace(victims, self.cluster, &mut Budget::new(TURN * victims.len() as u64))?.is_some())
            }
            Grounds::Guests | Grounds::Priority | Grounds::Starving => Ok(true),
        }
    }

    fn assignments_without(
        &mut self,
        victims: &[Arc<PodInfo>],
        grounds: Grounds,
    ) -> Result<Option<Vec<Assignment>>, Unfinished> {
        let checkpoint = self.cluster.snapshot.checkpoint();
        take_out(victims, self.cluster, self.subject);
        self.budget.spend(WORK_FOR_A_POD * victims.len() as u64);
        let assignments = trial::place(self.batch, self.cluster, self.budget).and_then(|trial| match trial {
            Trial::Fits(assignments) if self.is_justified(&assignments, victims, grounds)? => Ok(Some(assignments)),
            _ => Ok(None),
        });
        self.cluster.snapshot.rollback(checkpoint);
        assignments
    }
}

/// The gang's assignments once the pods that are ending have gone.
pub fn assignments_once_settled(
    batch: &Batch,
    cluster: &mut Cluster,
    inputs: Inputs,
    budget: &mut Budget,
) -> Result<Option<Vec<Assignment>>, Unfinished> {
    let Some(subject) = batch.preemptor() else { return Ok(None) };
    let checkpoint = cluster.snapshot.checkpoint();
    remove_ending_pods(Grounds::Priority, cluster, subject, inputs);
    let assignments = TrialContext { batch, subject, cluster, budget }.assignments_without(&[], Grounds::Priority);
    cluster.snapshot.rollback(checkpoint);
    assignments
}

/// `None` if the victims can no longer be evicted, or no longer make room.
pub fn confirm(
    chosen: &[Arc<PodInfo>],
    grounds: Grounds,
    batch: &Batch,
    cluster: &mut Cluster,
    inputs: Inputs,
) -> Option<Room> {
    let subject = batch.preemptor()?;
    let checkpoint = cluster.snapshot.checkpoint();
    remove_ending_pods(grounds, cluster, subject, inputs);
    let rules = EvictionRules::new(grounds, cluster, subject, inputs);
    let mut victims = Victims::default();
    for node in chosen.iter().filter_map(|pod| pod.node.as_ref()).unique() {
        victims.add_node(node, VictimContext { rules: &rules, cluster, subject, inputs });
    }
    let room = victims.allowing(chosen).and_then(|victims| {
        // This repeats a trial that has come to an end.
        let assignments = unlimited(|budget| {
            TrialContext { batch, subject, cluster, budget }.assignments_without(&victims, grounds)
        })?;
        Some(Room { assignments, grounds, victims: victims.iter().map(|pod| pod.version.clone()).collect() })
    });
    cluster.snapshot.rollback(checkpoint);
    room
}

impl Host {
    fn copies_with(&self, freed: f64) -> usize {
        ((self.free + freed) / self.per_member + 1e-6) as usize
    }

    fn most_copies(&self) -> usize {
        self.copies_with(self.occupants.iter().map(|occupant| occupant.gpus).sum())
    }

    /// The units up to this priority that the allowances in `left` let go, without those that are `gone` already. Also
    /// returns how many members the node gains once all of these have gone.
    fn emptied(
        &self,
        highest: i32,
        candidates: &Candidates,
        left: &mut [i64],
        gone: &FxHashSet<usize>,
    ) -> (Vec<usize>, usize) {
        let mut going = Vec::new();
        let mut freed = 0.0;
        for occupant in self.occupants.iter().filter(|occupant| candidates.all[occupant.position].priority <= highest) {
            if gone.contains(&occupant.position) {
                freed += occupant.gpus;
                continue;
            }
            let is_allowed = candidates.draw(occupant.position, left);
            if is_allowed {
                freed += occupant.gpus;
                going.push(occupant.position);
            }
        }
        let gain = self.copies_with(freed) - self.copies_with(0.0);
        (going, gain)
    }
}

/// What it costs to empty a node. Fields are compared in order, and less is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Price {
    gains_no_member: bool,
    /// In thousandths.
    pods_per_member: usize,
    priority_sum: i64,
    mean_bound_at: Option<Reverse<i64>>,
}

impl Price {
    fn of(host: &Host, highest: i32, candidates: &Candidates) -> Price {
        let mut allowances = candidates.allowances.clone();
        let (going, gain) = host.emptied(highest, candidates, &mut allowances, &FxHashSet::default());
        let cost = candidates.cost_of(going);
        Price {
            gains_no_member: gain == 0,
            pods_per_member: 1_000 * cost.pods / gain.max(1),
            priority_sum: cost.priority_sum,
            mean_bound_at: cost.bound_at_sum.0.checked_div(cost.pods as i64).map(Reverse),
        }
    }
}

/// The victims of each node, the nodes that gain most members for the fewest pods first. A node that gains none comes
/// last, since its pods may only be in the way of CPUs or of smaller members.
fn in_order(hosts: &[&Host], highest: i32, candidates: &Candidates) -> Vec<Vec<usize>> {
    let mut gone = FxHashSet::default();
    let hosts = Vec::from_iter(hosts.iter().sorted_by_cached_key(|host| Price::of(host, highest, candidates)));
    let mut left = candidates.allowances.clone();
    let mut order = Vec::new();
    for wants_gain in [true, false] {
        for host in &hosts {
            let mut after = left.clone();
            let (going, gain) = host.emptied(highest, candidates, &mut after, &gone);
            if !going.is_empty() && (gain > 0 || !wants_gain) {
                left = after;
                gone.extend(&going);
                order.push(going);
            }
        }
    }
    order
}

fn taken_by(assignments: &[Assignment]) -> Taken {
    let mut taken = Taken::new();
    for assignment in assignments {
        let Some(node) = &assignment.node else { continue };
        let gpus = taken.entry(node.clone()).or_default();
        for (gpu, _) in assignment.placement.iter().flat_map(|placement| placement.held()) {
            *gpus |= 1 << gpu;
        }
    }
    taken
}

/// The trials of one search.
struct Trials<'a, 'b, 'c> {
    grounds: Grounds,
    victims: &'c Victims,
    answers: &'c mut FxHashMap<Vec<usize>, Option<Taken>>,
    context: TrialContext<'a, 'b>,
}

impl Trials<'_, '_, '_> {
    /// The GPUs that the gang takes once the units at these positions have gone. `None` if it does not fit.
    fn taken_without(&mut self, positions: impl IntoIterator<Item = usize>) -> Result<Option<Taken>, Unfinished> {
        let positions = Vec::from_iter(positions.into_iter().sorted().dedup());
        if let Some(answer) = self.answers.get(&positions) {
            return Ok(answer.clone());
        }
        let assignments =
            self.context.assignments_without(&self.victims.pods_of(positions.iter().copied()), self.grounds)?;
        let answer = assignments.as_deref().map(taken_by);
        self.answers.insert(positions, answer.clone());
        self.context.budget.check()?;
        Ok(answer)
    }

    /// Empties as few of the first nodes as make room, and then spares what it can. Returns whether any do.
    ///
    /// Each set of victims that it tries is remembered in `answers`, from which [`Trials::best`] chooses.
    fn empty_nodes(&mut self, order: &[Vec<usize>], hosts: &[&Host]) -> Result<bool, Unfinished> {
        let first = |count: usize| order[..count].iter().flatten().copied();
        // The count is doubled until the gang fits, and then narrowed down by bisection.
        let mut too_few = 0;
        let mut enough = order.len().min(1);
        let mut taken = loop {
            match self.taken_without(first(enough))? {
                Some(taken) => break taken,
                None if enough == order.len() => return Ok(false),
                None => {
                    too_few = enough;
                    enough = order.len().min(2 * enough);
                }
            }
        };
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            match self.taken_without(first(middle))? {
                Some(fewer) => {
                    enough = middle;
                    taken = fewer;
                }
                None => too_few = middle,
            }
        }
        let going = FxHashSet::from_iter(first(enough));
        let mut on_its_gpus = Vec::new();
        let mut on_its_nodes = Vec::new();
        for host in hosts {
            let Some(gpus) = taken.get(&host.name) else { continue };
            for occupant in host.occupants.iter().filter(|occupant| going.contains(&occupant.position)) {
                on_its_nodes.push(occupant.position);
                if occupant.on & gpus != 0 {
                    on_its_gpus.push(occupant.position);
                }
            }
        }
        if self.taken_without(on_its_gpus)?.is_none() {
            self.taken_without(on_its_nodes)?;
        }
        Ok(true)
    }

    /// The cheapest victims that are known to make room.
    fn best(&self) -> Option<Vec<usize>> {
        let candidates = &self.victims.candidates;
        let fitting = self.answers.iter().filter(|(_, taken)| taken.is_some()).map(|(positions, _)| positions);
        let allowed = fitting.filter(|positions| candidates.is_allowed(positions.iter().copied()));
        allowed.min_by_key(|positions| (candidates.cost_of(positions.iter().copied()), *positions)).cloned()
    }

    /// Looks for a cheaper set among the best so far and the largest of the others.
    fn improve(&mut self, hosts: &[&Host]) -> Result<(), Unfinished> {
        let candidates = &self.victims.candidates;
        let best = self.best();
        let to_beat = best.as_ref().map(|best| candidates.cost_of(best.iter().copied()));
        let best = best.unwrap_or_default();
        if best.len() + OTHERS_CONSIDERED > MAX_CANDIDATES {
            return Ok(());
        }
        let mut pool: BTreeMap<usize, Candidate> = BTreeMap::new();
        for (number, host) in hosts.iter().enumerate() {
            for occupant in &host.occupants {
                let empty = Candidate { gpus: 0, size: Size::default(), ..candidates.all[occupant.position].clone() };
                let candidate = pool.entry(occupant.position).or_insert(empty);
                // Nodes stand in for GPUs, so that one order empties node after node.
                candidate.gpus |= 1 << (number % GpuSet::BITS as usize);
                candidate.size.gpu_millis += (1e3 * occupant.gpus) as u32;
            }
        }
        let is_eligible =
            |candidate: &Candidate| to_beat.is_none_or(|cost| Some(candidate.priority) <= cost.highest_priority);
        let pool = pool.into_iter().filter(|(_, candidate)| is_eligible(candidate));
        let pool = pool.sorted_by_key(|(index, candidate)| {
            (!best.contains(index), Reverse(candidate.size.gpu_millis as usize / candidate.pods))
        });
        let (positions, all): (Vec<usize>, Vec<Candidate>) = pool.take(best.len() + OTHERS_CONSIDERED).unzip();
        let few = Candidates { all, allowances: candidates.allowances.clone() };
        // What this finds is among the remembered answers.
        few.cheapest(to_beat, &mut |set| {
            Ok(self.taken_without(members(set).map(|index| positions[index]))?.is_some())
        })?;
        Ok(())
    }
}

impl Search {
    pub fn new(grounds: Grounds) -> Search {
        Search {
            grounds,
            rules: None,
            unread: Vec::new(),
            hosts: Vec::new(),
            victims: Victims::default(),
            answers: FxHashMap::default(),
            work: 0,
        }
    }

    fn read_nodes(
        &mut self,
        batch: &Batch,
        cluster: &Cluster,
        subject: Subject,
        inputs: Inputs,
        budget: &mut Budget,
    ) -> Result<(), Unfinished> {
        let fleet = &cluster.snapshot.allocator.fleet;
        if self.rules.is_none() {
            let online = fleet.nodes().filter(|node| node.offline.is_none());
            self.unread = online.map(|node| node.name.as_str().into()).collect();
            self.unread.reverse();
        }
        let rules = self.rules.get_or_insert_with(|| EvictionRules::new(self.grounds, cluster, subject, inputs));
        let with_gpus = batch.unplaced.iter().filter(|member| member.needs_gpus());
        let kinds = Vec::from_iter(with_gpus.unique_by(|member| &member.request.pod_request));
        while let Some(name) = self.unread.pop() {
            let Some(node) = fleet.node(&name) else { continue };
            let mut suited = kinds.iter().filter(|member| member.request.pod_request.rules.check(node).is_ok());
            let footprint = suited.find_map(|member| Footprint::on(&member.request.footprints, node));
            let Some(footprint) = footprint else { continue };
            let positions = self.victims.add_node(&name, VictimContext { rules, cluster, subject, inputs });
            let occupants =
                positions.into_iter().map(|position| Occupant::of(position, &self.victims, node, cluster)).collect();
            self.hosts.push(Host { free: node.open_room(), per_member: footprint.gpus, occupants, name: name.clone() });
            budget.spend(WORK_FOR_A_POD * (1 + cluster.snapshot.pods.on(&name).pods.len() as u64));
            budget.check()?;
        }
        Ok(())
    }

    fn go_on(&mut self, context: TrialContext, inputs: Inputs) -> Result<Finding, Unfinished> {
        let batch = context.batch;
        self.read_nodes(batch, context.cluster, context.subject, inputs, context.budget)?;
        let wanted = batch.lead().map_or(0, |lead| batch.count_like(lead));
        let domains =
            topology::split(batch, Vec::from_iter(&self.hosts), |host| &host.name, context.cluster).into_iter();
        let large = domains.filter(|hosts| hosts.iter().map(|host| host.most_copies()).sum::<usize>() >= wanted);
        let free_of = |hosts: &Vec<&Host>| Reverse(hosts.iter().map(|host| host.copies_with(0.0)).sum::<usize>());
        let domains = Vec::from_iter(large.sorted_by_cached_key(free_of).take(DOMAINS_SEARCHED));
        context.budget.spend(self.victims.units.len() as u64 / 4);

        let candidates = &self.victims.candidates;
        let mut trials = Trials { grounds: self.grounds, victims: &self.victims, answers: &mut self.answers, context };
        if trials.taken_without([])?.is_some() {
            return Ok(Finding::Victims(Vec::new()));
        }
        for hosts in &domains {
            for highest in BTreeSet::from_iter(candidates.all.iter().map(|candidate| candidate.priority)) {
                let mut order = in_order(hosts, highest, candidates);
                // This bounds the work in a large domain, and leaves each member several nodes to try.
                order.truncate(4 * batch.unplaced.len() + 64);
                if trials.empty_nodes(&order, hosts)? {
                    break;
                }
            }
        }
        if self.grounds != Grounds::Starving && self.work < WORK_FOR_BETTER {
            for hosts in &domains {
                trials.improve(hosts)?;
            }
        }
        if let Some(best) = trials.best() {
            return Ok(Finding::Victims(self.victims.pods_of(best)));
        }
        let Some(protection) = self.victims.protection() else { return Ok(Finding::Nothing) };
        let everyone = self.victims.everyone();
        let is_in_the_way =
            everyone.len() > MOST_PODS_TRIED || trials.context.assignments_without(&everyone, self.grounds)?.is_some();
        Ok(if is_in_the_way { Finding::Protected(protection) } else { Finding::Nothing })
    }

    /// The cluster may have changed between its turns, so the victims must be [`confirm`]ed.
    pub fn run(
        &mut self,
        batch: &Batch,
        cluster: &mut Cluster,
        inputs: Inputs,
        budget: &mut Budget,
    ) -> Result<Finding, Unfinished> {
        let Some(subject) = batch.preemptor() else { return Ok(Finding::Nothing) };
        let spent_before = budget.spent();
        let checkpoint = cluster.snapshot.checkpoint();
        remove_ending_pods(self.grounds, cluster, subject, inputs);
        let finding = self.go_on(TrialContext { batch, subject, cluster, budget }, inputs);
        cluster.snapshot.rollback(checkpoint);
        self.work += budget.spent() - spent_before;
        finding
    }
}
