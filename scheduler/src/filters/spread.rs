//! PodTopologySpread. A *domain* is the set of nodes that have one value of a constraint's label.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tessera_allocator::pod::{PREFERENCE, ZONE_LABEL};

use super::{Block, Context};
use crate::cache::nodes::NodeInfo;
use crate::cache::pod::{PodInfo, Spread};
use crate::snapshot::Domains;

/// kube-scheduler's weight for this score.
const WEIGHT: i32 = 2;

struct Counted<'a> {
    spread: &'a Spread,
    /// The values of all domains, also of those whose nodes have no GPU.
    domains: Arc<BTreeSet<String>>,
    /// The matching pods of each domain that has any.
    counts: FxHashMap<&'a str, i32>,
    lowest: i32,
    /// 1 if the pod matches its own selector.
    own: i32,
}

pub struct SpreadCounts<'a> {
    context: Context<'a>,
    constraints: Vec<Counted<'a>>,
}

/// Whether a node belongs to a domain of `spread`. It needs the labels of all constraints that are as hard.
fn is_eligible(context: Context, spread: &Spread, node: &NodeInfo) -> bool {
    let rules = &context.pending.rules;
    let mut peers = context.pending.spread.iter().filter(|other| other.is_hard == spread.is_hard);
    peers.all(|other| node.label(&other.topology_key).is_some())
        && (!spread.honours_affinity || rules.selects(&node.name, &node.facts.labels))
        && (!spread.honours_taints || node.hard_taints().iter().all(|taint| rules.tolerates(taint)))
}

impl<'a> Counted<'a> {
    fn new(context: Context<'a>, spread: &'a Spread, all_domains: &mut Domains) -> Counted<'a> {
        let nodes = &context.cache.nodes;
        let peers = context.pending.spread.iter().filter(|other| other.is_hard == spread.is_hard);
        let keys = Vec::from_iter(peers.map(|other| &other.topology_key));
        let question = (&context.pending.rules, keys, spread.honours_affinity, spread.honours_taints);
        let domains =
            all_domains.values_of(nodes, &spread.topology_key, question, |node| is_eligible(context, spread, node));

        let mut counts: FxHashMap<&str, i32> = FxHashMap::default();
        // An empty selector counts no pod, although it matches all.
        let selector = spread.selector.iter().filter(|selector| !selector.is_empty());
        for placed in selector.flat_map(|selector| context.pods.matching(context.pod.key().namespace(), selector)) {
            if let Some(node) = nodes.get(&placed.node)
                && let Some(domain) = node.label(&spread.topology_key)
                && !placed.pod.deleting
                && is_eligible(context, spread, node)
            {
                *counts.entry(domain).or_default() += 1;
            }
        }
        let has_empty_domain = counts.len() < domains.len().max(spread.min_domains);
        let lowest = if has_empty_domain { 0 } else { counts.values().copied().min().unwrap_or(0) };
        let own = if spread.selects(&context.pod.labels) { 1 } else { 0 };
        Counted { spread, domains, counts, lowest, own }
    }

    fn count(&self, domain: &str) -> i32 {
        self.counts.get(domain).copied().unwrap_or(0)
    }

    /// By how much the pod would take a domain past the skew that is allowed.
    fn excess(&self, domain: &str) -> i32 {
        self.count(domain) + self.own - self.lowest - self.spread.max_skew
    }

    /// A skew that a soft constraint allows costs nothing, so within it the pod is packed.
    fn penalty(&self, domain: &str) -> i32 {
        let excess = i64::from(self.excess(domain).max(0));
        (i64::from(WEIGHT * PREFERENCE) * excess / (excess + 1)) as i32
    }
}

impl<'a> SpreadCounts<'a> {
    pub fn new(context: Context<'a>, domains: &mut Domains) -> SpreadCounts<'a> {
        let constraints = context.pending.spread.iter().map(|spread| Counted::new(context, spread, domains)).collect();
        SpreadCounts { context, constraints }
    }

    fn hard(&self) -> impl Iterator<Item = &Counted<'a>> {
        self.constraints.iter().filter(|counted| counted.spread.is_hard)
    }

    pub fn check_labels(&self, node: &NodeInfo) -> Result<(), Block<'a>> {
        match self.hard().find(|counted| node.label(&counted.spread.topology_key).is_none()) {
            Some(counted) => Err(Block::NoSpreadLabel(&counted.spread.topology_key)),
            None => Ok(()),
        }
    }

    pub fn check_skew(&self, node: &'a NodeInfo) -> Result<(), Block<'a>> {
        for counted in self.hard() {
            let spread = counted.spread;
            let Some(domain) = node.label(&spread.topology_key) else { continue };
            let is_counted = |other: &&PodInfo| {
                other.key().namespace() == self.context.pod.key().namespace() && spread.selects(&other.labels)
            };
            let count = counted.count(domain);
            let nominated = self.context.nominated(node).filter(is_counted).count() as i32;
            if counted.excess(domain) + nominated > 0 {
                return Err(Block::Skew { spread, domain, count: count + nominated, lowest: counted.lowest });
            }
        }
        Ok(())
    }

    pub fn penalty(&self, node: &NodeInfo) -> i32 {
        let soft = self.constraints.iter().filter(|counted| !counted.spread.is_hard);
        let penalties = soft.map(|counted| match node.label(&counted.spread.topology_key) {
            Some(domain) => counted.penalty(domain),
            None => WEIGHT * PREFERENCE,
        });
        penalties.fold(0, i32::saturating_add)
    }

    /// What the constraints over zones cost on every node of this one, or `None` if they rule it out.
    pub fn least_penalty_in(&self, zone: &str) -> Option<i32> {
        let mut penalty: i32 = 0;
        for counted in self.constraints.iter().filter(|counted| counted.spread.topology_key == ZONE_LABEL) {
            if !counted.spread.is_hard {
                penalty = penalty.saturating_add(counted.penalty(zone));
            } else if counted.excess(zone) > 0 {
                return None;
            }
        }
        Some(penalty)
    }

    /// What keeps a hard constraint from ever holding, if the pod can run only on `usable` nodes.
    pub fn dead_end(&self, usable: &[Arc<str>]) -> Option<Block<'_>> {
        self.hard().find_map(|counted| {
            let spread = counted.spread;
            let nodes = usable.iter().filter_map(|name| self.context.cache.nodes.get(name));
            let reached: BTreeSet<&str> = nodes.filter_map(|node| node.label(&spread.topology_key)).collect();
            let least_after = reached.iter().map(|domain| counted.count(domain)).min()? + counted.own;
            if counted.domains.len() < spread.min_domains && least_after > spread.max_skew {
                return Some(Block::TooFewDomains { spread, domains: counted.domains.len() });
            }
            let mut unreached = counted.domains.iter().filter(|domain| !reached.contains(domain.as_str()));
            let domain = unreached.find(|domain| least_after - counted.count(domain) > spread.max_skew)?;
            Some(Block::UnreachableDomain { spread, domain })
        })
    }
}
