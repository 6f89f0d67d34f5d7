//! Answers about the labels of all nodes, kept until a Node changes.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};
use tessera_allocator::pod::ZONE_LABEL;

use crate::cache::nodes::{NodeInfo, Nodes};

const MAX_KEPT: usize = 256;

/// Values of the zone label. `None` stands for the nodes that lack it.
pub type Zones = BTreeSet<Option<String>>;

/// The nodes that have one value of a label.
#[derive(Default)]
struct Domain {
    nodes: Vec<String>,
    zones: Zones,
}

#[derive(Default)]
pub struct Domains {
    generation: u64,
    /// By label and value.
    domains: FxHashMap<String, FxHashMap<String, Domain>>,
    values: FxHashMap<u64, Arc<BTreeSet<String>>>,
}

impl Domains {
    fn forget_if_stale(&mut self, nodes: &Nodes) {
        if self.generation != nodes.generation || self.domains.len() + self.values.len() > MAX_KEPT {
            *self = Domains { generation: nodes.generation, ..Default::default() };
        }
    }

    fn by_value(&mut self, nodes: &Nodes, key: &str) -> &FxHashMap<String, Domain> {
        self.forget_if_stale(nodes);
        self.domains.entry(key.into()).or_insert_with(|| {
            let mut by_value: FxHashMap<String, Domain> = FxHashMap::default();
            for node in nodes.all() {
                if let Some(value) = node.label(key) {
                    let domain = by_value.entry(value.into()).or_default();
                    domain.nodes.push(node.name.to_string());
                    domain.zones.insert(node.label(ZONE_LABEL).map(String::from));
                }
            }
            by_value
        })
    }

    /// The names of the nodes whose label `key` has one of `values`, unless there are more than `most`.
    pub fn nodes_in<'a>(
        &mut self,
        nodes: &Nodes,
        key: &str,
        values: impl IntoIterator<Item = &'a str>,
        most: usize,
    ) -> Option<Vec<String>> {
        let by_value = self.by_value(nodes, key);
        let mut found = Vec::new();
        for domain in values.into_iter().filter_map(|value| by_value.get(value)) {
            if found.len() + domain.nodes.len() > most {
                return None;
            }
            found.extend_from_slice(&domain.nodes);
        }
        Some(found)
    }

    /// How many nodes share one value of the label `key`, on average. `None` if no node has it.
    pub fn mean_size(&mut self, nodes: &Nodes, key: &str) -> Option<f64> {
        let by_value = self.by_value(nodes, key);
        let labelled: usize = by_value.values().map(|domain| domain.nodes.len()).sum();
        (labelled > 0).then(|| labelled as f64 / by_value.len() as f64)
    }

    /// The zones of the nodes whose label `key` has one of `values`.
    pub fn zones_of<'a>(&mut self, nodes: &Nodes, key: &str, values: impl IntoIterator<Item = &'a str>) -> Zones {
        let by_value = self.by_value(nodes, key);
        let domains = values.into_iter().filter_map(|value| by_value.get(value));
        domains.flat_map(|domain| &domain.zones).cloned().collect()
    }

    /// The values of the label `key` on the nodes that pass `counts`. `question` must tell such tests apart.
    pub fn values_of(
        &mut self,
        nodes: &Nodes,
        key: &str,
        question: impl Hash,
        counts: impl Fn(&NodeInfo) -> bool,
    ) -> Arc<BTreeSet<String>> {
        self.forget_if_stale(nodes);
        let values = self.values.entry(std::hash::BuildHasher::hash_one(&FxBuildHasher, (key, question)));
        let find =
            || nodes.all().filter(|node| counts(node)).filter_map(|node| node.label(key)).map(String::from).collect();
        values.or_insert_with(|| Arc::new(find())).clone()
    }
}
