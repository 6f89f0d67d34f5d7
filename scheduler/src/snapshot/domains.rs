//! Answers about the labels of all nodes, kept until a Node changes.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::cache::nodes::{NodeInfo, Nodes};

const MAX_KEPT: usize = 256;

#[derive(Default)]
pub struct Domains {
    generation: u64,
    /// By label and value.
    nodes: FxHashMap<String, FxHashMap<String, Vec<String>>>,
    values: FxHashMap<u64, Arc<BTreeSet<String>>>,
}

impl Domains {
    fn forget_if_stale(&mut self, nodes: &Nodes) {
        if self.generation != nodes.generation || self.nodes.len() + self.values.len() > MAX_KEPT {
            *self = Domains { generation: nodes.generation, ..Default::default() };
        }
    }

    /// The names of the nodes whose label `key` has one of `values`, unless there are more than `most`.
    pub fn nodes_in<'a>(
        &mut self,
        nodes: &Nodes,
        key: &str,
        values: impl IntoIterator<Item = &'a str>,
        most: usize,
    ) -> Option<Vec<String>> {
        self.forget_if_stale(nodes);
        let by_value = self.nodes.entry(key.into()).or_insert_with(|| {
            let mut by_value: FxHashMap<String, Vec<String>> = FxHashMap::default();
            for node in nodes.all() {
                if let Some(value) = node.label(key) {
                    by_value.entry(value.into()).or_default().push(node.name.to_string());
                }
            }
            by_value
        });
        let mut found = Vec::new();
        for names in values.into_iter().filter_map(|value| by_value.get(value)) {
            if found.len() + names.len() > most {
                return None;
            }
            found.extend_from_slice(names);
        }
        Some(found)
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
