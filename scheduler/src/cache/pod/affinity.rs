//! What a pod asks about other pods: affinity, anti-affinity and topology spread.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PodAffinityTerm, PodSpec, WeightedPodAffinityTerm};
use kube::core::ObjectMeta;
use tessera_allocator::lint::MAX_JUDGED_TERMS;

use super::PodInfo;
use crate::cache::labels::{Labelled, Labels};
use crate::cache::selector::Selector;

/// The namespaces in which a term looks: those that it names, and those that it selects.
#[derive(Debug, PartialEq, Hash)]
pub struct Namespaces {
    pub named: Vec<String>,
    pub selector: Option<Selector>,
}

/// One term of pod affinity or anti-affinity.
#[derive(Debug, PartialEq, Hash)]
pub struct Term {
    pub namespaces: Namespaces,
    /// `None` matches no pod.
    pub selector: Option<Selector>,
    pub topology_key: String,
}

#[derive(Debug, PartialEq, Hash)]
pub struct PodAffinity {
    pub required: Vec<Term>,
    pub required_anti: Vec<Term>,
    /// With their weights, which are negative for anti-affinity.
    pub preferred: Vec<(i32, Term)>,
}

/// One topology spread constraint.
#[derive(Debug, PartialEq, Hash)]
pub struct Spread {
    /// `DoNotSchedule`, rather than `ScheduleAnyway`.
    pub is_hard: bool,
    pub max_skew: i32,
    pub min_domains: usize,
    pub topology_key: String,
    /// `None` matches no pod.
    pub selector: Option<Selector>,
    /// Whether only the nodes that the pod selects form domains, and whether only those that it tolerates do.
    pub honours_affinity: bool,
    pub honours_taints: bool,
}

fn listed<T>(list: &Option<Vec<T>>) -> &[T] {
    list.as_deref().unwrap_or_default()
}

impl Namespaces {
    pub fn contain(&self, namespace: &str, all: &BTreeMap<String, Labels>) -> bool {
        self.named.iter().any(|named| named == namespace)
            || self.selector.as_ref().is_some_and(|selector| {
                selector.is_empty() || all.get(namespace).is_some_and(|labels| selector.matches(labels))
            })
    }
}

impl Term {
    fn of(term: &PodAffinityTerm, metadata: &ObjectMeta) -> Term {
        let mut named = listed(&term.namespaces).to_vec();
        if named.is_empty() && term.namespace_selector.is_none() {
            named.push(metadata.namespace.clone().unwrap_or_default());
        }
        named.sort();
        named.dedup();
        let mut selector = Selector::of(term.label_selector.as_ref());
        // The API server merges these keys into the selector when it creates a pod. A manifest has yet to get there.
        if metadata.creation_timestamp.is_none()
            && let Some(labels) = &metadata.labels
        {
            let same = listed(&term.match_label_keys);
            selector = selector.map(|selector| selector.narrowed(labels, same, listed(&term.mismatch_label_keys)));
        }
        let namespaces = Namespaces { named, selector: Selector::of(term.namespace_selector.as_ref()) };
        Term { namespaces, selector, topology_key: term.topology_key.clone() }
    }

    /// `namespaces` has the labels of every namespace.
    pub fn matches(&self, pod: &PodInfo, namespaces: &BTreeMap<String, Labels>) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(&*pod.labels))
            && self.namespaces.contain(pod.key().namespace(), namespaces)
    }
}

impl PodAffinity {
    pub fn has_anti_affinity(&self) -> bool {
        !self.required_anti.is_empty() || self.preferred.iter().any(|(weight, _)| *weight < 0)
    }

    /// `None` if the pod has no term.
    pub fn of(metadata: &ObjectMeta, spec: &PodSpec) -> Option<PodAffinity> {
        let affinity = spec.affinity.as_ref()?;
        let required = |terms: &Option<Vec<PodAffinityTerm>>| {
            Vec::from_iter(listed(terms).iter().take(MAX_JUDGED_TERMS).map(|term| Term::of(term, metadata)))
        };
        let weighted = |terms: &Option<Vec<WeightedPodAffinityTerm>>, sign: i32| {
            let terms = listed(terms).iter().take(MAX_JUDGED_TERMS);
            Vec::from_iter(terms.map(|term| (sign * term.weight, Term::of(&term.pod_affinity_term, metadata))))
        };
        let mut all = PodAffinity { required: Vec::new(), required_anti: Vec::new(), preferred: Vec::new() };
        if let Some(near) = &affinity.pod_affinity {
            all.required = required(&near.required_during_scheduling_ignored_during_execution);
            all.preferred = weighted(&near.preferred_during_scheduling_ignored_during_execution, 1);
        }
        if let Some(apart) = &affinity.pod_anti_affinity {
            all.required_anti = required(&apart.required_during_scheduling_ignored_during_execution);
            all.preferred.extend(weighted(&apart.preferred_during_scheduling_ignored_during_execution, -1));
        }
        let has_terms = all.terms().next().is_some();
        has_terms.then_some(all)
    }

    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.required.iter().chain(&self.required_anti).chain(self.preferred.iter().map(|(_, term)| term))
    }
}

impl Spread {
    pub fn all_of(spec: &PodSpec, labels: &impl Labelled) -> Vec<Spread> {
        let constraints = listed(&spec.topology_spread_constraints).iter().take(MAX_JUDGED_TERMS);
        let spreads = constraints.map(|constraint| Spread {
            is_hard: constraint.when_unsatisfiable == "DoNotSchedule",
            max_skew: constraint.max_skew,
            min_domains: constraint.min_domains.unwrap_or(1).max(1) as usize,
            topology_key: constraint.topology_key.clone(),
            selector: Selector::of(constraint.label_selector.as_ref())
                .map(|selector| selector.narrowed(labels, listed(&constraint.match_label_keys), &[])),
            honours_affinity: constraint.node_affinity_policy.as_deref() != Some("Ignore"),
            honours_taints: constraint.node_taints_policy.as_deref() == Some("Honor"),
        });
        spreads.collect()
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(labels))
    }
}
