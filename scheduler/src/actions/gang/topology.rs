//! Lists the network domains that may hold a gang, the narrowest first.
//!
//! A *level* is a node label, and a *domain* the nodes that share one of its values. A level is narrower than another
//! if its domains have fewer nodes. One node is the narrowest level, and the whole cluster the widest. Room is only
//! estimated here, in copies of the gang's first member. The trial has the last word.

use std::cmp::Reverse;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{Footprint, NodeFilter};

use super::batch::{Batch, UnplacedMember};
use crate::cluster::Cluster;

/// A member chooses among this many nodes at a time.
const GROUP: usize = 32;
/// How many domains are tried that seem too small, where there is no wider one to go to.
const DOUBTFUL_TRIES: usize = 4;
const WORK_FOR_A_NODE: u64 = 5;

/// The nodes of one trial.
#[derive(Default)]
pub struct Area {
    /// Those with room for the first member, neighbours together. A group is filled before the next.
    pub groups: Vec<Vec<String>>,
    /// All that may get a member with GPUs. `None` is every node.
    pub nodes: Option<Vec<String>>,
    /// The label and the value that every member's node must have.
    pub same: Option<(String, String)>,
}

#[derive(Clone, PartialEq)]
enum Level {
    Node,
    Label(String),
    Cluster,
}

/// A node with room for the first member.
struct NodeRoom {
    node: String,
    copies: usize,
    /// Whether no node meets more of the member's preferences.
    is_preferred: bool,
    /// For each level, the position of its domain.
    domains: Vec<Option<usize>>,
}

struct Domain {
    /// The position of its level.
    level: usize,
    value: String,
    /// Its value of the label that all members must share.
    same: Option<String>,
    /// How many copies of the first member fit on its nodes, and on the preferred ones among those.
    room: usize,
    preferred_room: usize,
    /// The positions of its nodes that have room.
    node_rooms: Vec<usize>,
}

/// The domains that may hold a gang, and the order in which they are tried.
#[derive(Default)]
pub struct Survey {
    levels: Vec<Level>,
    same: Option<String>,
    node_rooms: Vec<NodeRoom>,
    domains: Vec<Domain>,
    /// The domains that have yet to be tried. The next is the last.
    left: Vec<usize>,
}

/// Whether all members on one node would go against what the pod asks.
fn wants_distance(member: &UnplacedMember) -> bool {
    let has_anti_affinity = member.pod.affinity.as_ref().is_some_and(|affinity| affinity.has_anti_affinity());
    has_anti_affinity || !member.pending.spread.is_empty() || member.request.pod_request.asks_to_spread()
}

/// The levels to choose from, the narrowest first. The last is one that the gang must not leave.
fn levels(batch: &Batch, cluster: &mut Cluster) -> Vec<Level> {
    let Cluster { cache, snapshot, settings, .. } = cluster;
    let same = batch.roster.same.as_ref();
    let mut size_of = |label: &String| snapshot.domains.mean_size(&cache.nodes, label);
    let widest = same.map_or(f64::MAX, |label| size_of(label).unwrap_or(0.0));
    let labels = settings.topology_labels.iter().filter(|label| Some(*label) != same).unique();
    let sized = labels.filter_map(|label| Some((size_of(label).filter(|size| *size < widest)?, label)));
    let mut levels = Vec::new();
    if let Some(lead) = batch.lead() {
        let per_node = lead.request.footprints.iter().map(|footprint| footprint.per_node).max();
        if !wants_distance(lead) && per_node >= Some(batch.count_like(lead)) {
            levels.push(Level::Node);
        }
        let narrowest_first = sized.sorted_by(|(left, _), (right, _)| left.total_cmp(right));
        levels.extend(narrowest_first.map(|(_, label)| Level::Label(label.clone())));
    }
    levels.push(same.map_or(Level::Cluster, |label| Level::Label(label.clone())));
    levels
}

/// The nodes with room for the member, best first.
fn node_rooms(lead: &UnplacedMember, cluster: &mut Cluster, budget: &mut Budget) -> Result<Vec<NodeRoom>, Unfinished> {
    let pod_request = &lead.request.pod_request;
    let names = cluster.snapshot.allocator.with_room(pod_request, usize::MAX, budget)?;
    budget.spend(WORK_FOR_A_NODE * names.len() as u64);
    let (Ok(filters), allocator) = lead.subject().filters(&cluster.cache, &mut cluster.snapshot) else {
        return Ok(Vec::new());
    };
    let mut rated = Vec::new();
    for name in names {
        let Some(node) = allocator.fleet.node(&name) else { continue };
        let footprint = Footprint::on(&lead.request.footprints, node);
        let copies = footprint.map_or(1, |footprint| footprint.copies_now(node, pod_request.resources));
        let copies = if lead.pod.is_one_per_node() { 1 } else { copies.max(1) };
        // Less is better. A node that fails a filter has no rating.
        let rating =
            filters.penalty(node).map(|penalty| (Reverse(pod_request.rules.check(node).unwrap_or(0)), penalty));
        rated.push((NodeRoom { node: name, copies, is_preferred: false, domains: Vec::new() }, rating));
    }
    let best = rated.iter().filter_map(|(_, rating)| *rating).min();
    let node_rooms = rated
        .into_iter()
        .map(|(node_room, rating)| NodeRoom { is_preferred: rating.is_some() && rating == best, ..node_room });
    Ok(node_rooms.collect())
}

impl Level {
    fn value_on<'a>(&self, node: &'a str, cluster: &'a Cluster) -> Option<&'a str> {
        match self {
            Level::Node => Some(node),
            Level::Label(key) => cluster.cache.nodes.get(node)?.label(key),
            Level::Cluster => Some(""),
        }
    }
}

impl Survey {
    /// Sums the nodes' room up by domain. A single node is a domain if it has room for `wanted` copies.
    fn count(&mut self, required: Option<&str>, wanted: usize, cluster: &Cluster) {
        let mut positions: FxHashMap<(usize, &str, Option<&str>), usize> = FxHashMap::default();
        for (index, node_room) in self.node_rooms.iter_mut().enumerate() {
            let Some(node) = cluster.cache.nodes.get(&node_room.node) else { continue };
            let same = self.same.as_ref().and_then(|key| node.label(key));
            if self.same.is_some() && (same.is_none() || required.is_some_and(|value| same != Some(value))) {
                continue;
            }
            for (position, level) in self.levels.iter().enumerate() {
                let value = match level {
                    Level::Node => (node_room.copies >= wanted).then_some(&*node.name),
                    Level::Label(key) => node.label(key),
                    Level::Cluster => Some(""),
                };
                let Some(value) = value else {
                    node_room.domains.push(None);
                    continue;
                };
                let known = *positions.entry((position, value, same)).or_insert_with(|| {
                    self.domains.push(Domain::new(position, value, same));
                    self.domains.len() - 1
                });
                let domain = &mut self.domains[known];
                domain.room += node_room.copies;
                if node_room.is_preferred {
                    domain.preferred_room += node_room.copies;
                }
                domain.node_rooms.push(index);
                node_room.domains.push(Some(known));
            }
        }
    }

    /// Orders the domains: the member's preferences first, then the narrowest level, then the least room that will do.
    fn order(&mut self, batch: &Batch, lead: &UnplacedMember, cluster: &Cluster) {
        let wanted = batch.count_like(lead);
        let footprint = lead.request.footprints.first();
        let for_all = footprint
            .map_or(wanted, |footprint| (batch.gpus_of(&footprint.model) / footprint.gpus - 1e-6).ceil() as usize);
        let last = self.levels.len() - 1;
        // A domain must have the members that are on nodes already.
        // For each level: `None` if they are in several domains, and `Some(None)` if their nodes lack the label.
        let taken = Vec::from_iter(self.levels.iter().map(|level| {
            batch.roster.gpu_nodes.iter().map(|node| level.value_on(node, cluster)).all_equal_value().ok()
        }));
        let has_the_others = |domain: &Domain| {
            batch.roster.gpu_nodes.is_empty()
                || domain.level == last
                || taken[domain.level] == Some(Some(&domain.value))
        };
        let eligible = self.domains.iter().enumerate().filter(|(_, domain)| has_the_others(domain));
        let (large, small): (Vec<_>, Vec<_>) = eligible.partition(|(_, domain)| domain.room >= wanted);
        let large = large.into_iter().sorted_by_key(|(_, domain)| {
            (domain.preferred_room < wanted, domain.level, domain.room < for_all, domain.room.abs_diff(for_all))
        });
        let doubtful = small.into_iter().filter(|(_, domain)| domain.level == last);
        let doubtful = doubtful.sorted_by_key(|(_, domain)| Reverse(domain.room)).take(DOUBTFUL_TRIES);
        self.left = large.chain(doubtful).map(|(position, _)| position).collect();
        self.left.reverse();
    }

    pub fn of(batch: &Batch, cluster: &mut Cluster, budget: &mut Budget) -> Result<Survey, Unfinished> {
        let roster = batch.roster;
        let mut survey = Survey { levels: levels(batch, cluster), same: roster.same.clone(), ..Default::default() };
        let last = survey.levels.len() - 1;
        let anchor = roster.gpu_nodes.first().or(roster.any_node.as_ref());
        let required =
            anchor.and_then(|node| Some(cluster.cache.nodes.get(node)?.label(roster.same.as_ref()?)?.to_owned()));
        let has_choice = survey.levels != [Level::Cluster]
            && (batch.unplaced.len() > 1 || anchor.is_some() || roster.same.is_some());
        match (batch.lead(), &roster.same) {
            (Some(lead), _) if has_choice => {
                survey.node_rooms = node_rooms(lead, cluster, budget)?;
                survey.count(required.as_deref(), batch.count_like(lead), cluster);
                survey.order(batch, lead, cluster);
                return Ok(survey);
            }
            (_, None) => survey.domains.push(Domain::new(last, "", None)),
            (_, Some(label)) => {
                let values = cluster.snapshot.domains.values_of(&cluster.cache.nodes, label, (), |_| true);
                let values =
                    values.iter().rev().filter(|value| required.as_ref().is_none_or(|required| required == *value));
                survey.domains.extend(values.map(|value| Domain::new(last, value, Some(value))));
            }
        }
        survey.left = (0..survey.domains.len()).collect();
        Ok(survey)
    }

    /// Within a domain, the narrower ones that have most room come first, so that the gang spans few of them.
    fn groups(&self, domain: &Domain) -> Vec<Vec<String>> {
        let narrower = Vec::from_iter((0..domain.level).rev().filter(|level| self.levels[*level] != Level::Node));
        if narrower.is_empty() && self.levels[domain.level] == Level::Cluster {
            return Vec::new();
        }
        // Sorts preferred nodes first, and then those in roomier domains, the nodes of one domain side by side.
        let place_of = |node_room: &NodeRoom| {
            let within = narrower
                .iter()
                .map(|level| node_room.domains[*level].map(|index| (self.domains[index].room, Reverse(index))));
            Reverse((node_room.is_preferred, Vec::from_iter(within)))
        };
        let node_rooms = domain
            .node_rooms
            .iter()
            .map(|index| &self.node_rooms[*index])
            .map(|node_room| (place_of(node_room), &node_room.node));
        let node_rooms = Vec::from_iter(node_rooms.sorted_by(|(left, _), (right, _)| left.cmp(right)));
        let groups =
            node_rooms.chunk_by(|(left, _), (right, _)| left == right).flat_map(|neighbours| neighbours.chunks(GROUP));
        groups.map(|group| group.iter().map(|(_, node)| (*node).clone()).collect()).collect()
    }

    /// `wasted` is how many members the failed trials have tried. After a few times the gang's size only the widest level is
    /// left, and later none, so that thousands of narrow domains that just fail cannot keep the scheduler busy.
    pub fn next_area(&mut self, wasted: usize, members: usize, cluster: &mut Cluster) -> Option<Area> {
        if wasted > 16 * members + 4_096 {
            return None;
        }
        if wasted > 4 * members + 256 {
            self.left.retain(|index| self.domains[*index].level == self.levels.len() - 1);
        }
        let domain = &self.domains[self.left.pop()?];
        let same = self.same.clone().zip(domain.same.clone());
        let Cluster { cache, snapshot, .. } = cluster;
        let mut nodes = match &self.levels[domain.level] {
            Level::Node => Some(vec![domain.value.clone()]),
            Level::Label(key) => snapshot.domains.nodes_in(&cache.nodes, key, [domain.value.as_str()], usize::MAX),
            Level::Cluster => None,
        };
        if let (Some(nodes), Some((key, value))) = (&mut nodes, &same) {
            nodes.retain(|node| cache.nodes.get(node).is_some_and(|node| node.label(key) == Some(value)));
        }
        Some(Area { groups: self.groups(domain), nodes, same })
    }
}

impl Domain {
    fn new(level: usize, value: &str, same: Option<&str>) -> Domain {
        Domain {
            level,
            value: value.into(),
            same: same.map(String::from),
            room: 0,
            preferred_room: 0,
            node_rooms: Vec::new(),
        }
    }
}

/// The nodes in one list for each value of the label that all members must share, or all in one if there is none.
pub fn split<T>(batch: &Batch, items: Vec<T>, node_of: impl Fn(&T) -> &Arc<str>, cluster: &Cluster) -> Vec<Vec<T>> {
    let Some(label) = &batch.roster.same else { return vec![items] };
    let value_on = |node: &str| cluster.cache.nodes.get(node)?.label(label);
    let required = batch.roster.gpu_nodes.first().or(batch.roster.any_node.as_ref()).and_then(|node| value_on(node));
    let labelled = items.into_iter().filter_map(|item| Some((value_on(node_of(&item))?, item)));
    let by_value = labelled.filter(|(value, _)| required.is_none_or(|required| required == *value)).into_group_map();
    by_value.into_iter().sorted_by_key(|(value, _)| *value).map(|(_, items)| items).collect()
}
