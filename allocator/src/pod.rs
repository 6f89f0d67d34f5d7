//! What kube-scheduler will check of a pod and a node, apart from devices.

mod amounts;

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::ops::{Add, AddAssign, Sub};

use itertools::Itertools;
use k8s_openapi::api::core::v1::{
    self as core, Affinity, NodeAffinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec,
    PreferredSchedulingTerm, Taint, Toleration,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use tessera_api::cuda::Cuda;

pub use self::amounts::Amounts;

/// What a pod requests, or a node has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources {
    pub cpu_millis: i64,
    pub memory_bytes: i64,
    pub pods: i64,
}

impl Resources {
    fn zip(self, other: Resources, join: impl Fn(i64, i64) -> i64) -> Resources {
        Resources {
            cpu_millis: join(self.cpu_millis, other.cpu_millis),
            memory_bytes: join(self.memory_bytes, other.memory_bytes),
            pods: join(self.pods, other.pods),
        }
    }

    /// From a resource list, such as a node's `allocatable`.
    pub fn listed(list: Option<&BTreeMap<String, Quantity>>) -> Resources {
        Amounts::listed(list).resources
    }

    /// What kube-scheduler charges for a pod that has not been resized.
    pub fn of_pod(spec: &PodSpec) -> Resources {
        Amounts::requested_by(spec, None).resources
    }

    /// The first resource of which there is less than `wanted`, with both amounts in words.
    pub fn lacks(self, wanted: Resources) -> Option<Shortage> {
        let short = |have: i64, want: i64| want > 0 && want > have;
        if short(self.cpu_millis, wanted.cpu_millis) {
            Some(Shortage::Cpu(self.cpu_millis.max(0), wanted.cpu_millis))
        } else if short(self.memory_bytes, wanted.memory_bytes) {
            Some(Shortage::Memory(self.memory_bytes.max(0), wanted.memory_bytes))
        } else if short(self.pods, wanted.pods) {
            Some(Shortage::Pods)
        } else {
            None
        }
    }
}

/// A resource that is short: what there is, and what is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Cpu(i64, i64),
    Memory(i64, i64),
    Pods,
}

impl std::fmt::Display for Shortage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Shortage::Cpu(have, want) => write!(f, "{} of the {} CPUs requested", have as f64 / 1e3, want as f64 / 1e3),
            Shortage::Memory(have, want) => write!(f, "{} of the {} MiB of memory requested", have >> 20, want >> 20),
            Shortage::Pods => f.write_str("no room for another pod"),
        }
    }
}

impl Add for Resources {
    type Output = Resources;
    fn add(self, other: Resources) -> Resources {
        self.zip(other, i64::saturating_add)
    }
}

impl Sub for Resources {
    type Output = Resources;
    fn sub(self, other: Resources) -> Resources {
        self.zip(other, i64::saturating_sub)
    }
}

impl AddAssign for Resources {
    fn add_assign(&mut self, other: Resources) {
        *self = *self + other;
    }
}

/// What pods select a node by.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    pub labels: BTreeMap<String, String>,
    /// The taints that keep pods off, with one for a cordon.
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
}

/// The label that names a node's zone.
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const CORDON: &str = "node.kubernetes.io/unschedulable";

impl From<&core::Node> for NodeFacts {
    fn from(node: &core::Node) -> NodeFacts {
        let spec = node.spec.clone().unwrap_or_default();
        let mut taints = Vec::new();
        if spec.unschedulable == Some(true) {
            taints.push(Taint { key: CORDON.into(), effect: "NoSchedule".into(), ..Default::default() });
        }
        taints.extend(spec.taints.into_iter().flatten().filter(|taint| taint.effect != "PreferNoSchedule"));
        NodeFacts {
            labels: node.metadata.labels.clone().unwrap_or_default(),
            taints,
            allocatable: Resources::listed(node.status.as_ref().and_then(|status| status.allocatable.as_ref())),
        }
    }
}

/// The penalty for a node that meets none of a pod's preferences of one kind, before that kind's weight.
pub const PREFERENCE: i32 = 100_000;
/// kube-scheduler's weight for preferred node affinity.
const NODE_AFFINITY_WEIGHT: i32 = 2;

/// Which nodes a pod accepts and prefers.
#[derive(Clone, Debug, Default)]
pub struct NodeRules {
    selector: BTreeMap<String, String>,
    affinity: NodeAffinity,
    tolerations: Vec<Toleration>,
    cuda: Option<Cuda>,
    /// The above as text, since Kubernetes' types have no hash.
    key: String,
}

impl PartialEq for NodeRules {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl Eq for NodeRules {}

impl Hash for NodeRules {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key.hash(state);
    }
}

/// Why a pod does not accept a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exclusion<'a> {
    Selector,
    Taint(&'a Taint),
    /// The node's driver runs this version, and the pod needs that one.
    Cuda(Cuda, Cuda),
}

impl std::fmt::Display for Exclusion<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Exclusion::Selector => f.write_str("does not match the pod's nodeSelector or affinity"),
            Exclusion::Cuda(has, needs) => write!(f, "has a driver for CUDA {has}, and the pod needs {needs}"),
            Exclusion::Taint(taint) if taint.key == CORDON => f.write_str("is cordoned"),
            Exclusion::Taint(taint) => {
                write!(f, "has the taint {}:{}, which the pod does not tolerate", taint.key, taint.effect)
            }
        }
    }
}

fn holds(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let numbers = || Some((value?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match requirement.operator.as_str() {
        "In" => values.iter().any(|listed| Some(listed.as_str()) == value),
        "NotIn" => values.iter().all(|listed| Some(listed.as_str()) != value),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(have, bound)| have > bound),
        "Lt" => numbers().is_some_and(|(have, bound)| have < bound),
        _ => false,
    }
}

/// An empty term matches nothing.
fn term_matches(term: &NodeSelectorTerm, name: &str, labels: &BTreeMap<String, String>) -> bool {
    let expressions = term.match_expressions.iter().flatten();
    let by_label = expressions.map(|expression| holds(expression, labels.get(&expression.key).map(String::as_str)));
    let by_name = term.match_fields.iter().flatten().map(|field| holds(field, Some(name)));
    let mut results = by_label.chain(by_name).peekable();
    results.peek().is_some() && results.all(|held| held)
}

/// Whether `selector` selects the node with this name and these labels.
pub fn selects(selector: &NodeSelector, name: &str, labels: &BTreeMap<String, String>) -> bool {
    selector.node_selector_terms.iter().any(|term| term_matches(term, name, labels))
}

/// Whether `toleration` covers `taint`.
pub fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let agrees =
        |given: &Option<String>, actual: &str| given.as_deref().is_none_or(|given| given.is_empty() || given == actual);
    let same_value = toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
    agrees(&toleration.effect, &taint.effect)
        && agrees(&toleration.key, &taint.key)
        && (toleration.operator.as_deref() == Some("Exists") || same_value)
}

impl NodeRules {
    pub fn of_pod(spec: &PodSpec) -> NodeRules {
        let selector = spec.node_selector.clone().unwrap_or_default();
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.clone()).unwrap_or_default();
        let tolerations = spec.tolerations.clone().unwrap_or_default();
        let key = serde_json::to_string(&(&selector, &affinity, &tolerations)).unwrap_or_default();
        NodeRules { selector, affinity, tolerations, cuda: None, key }
    }

    /// The rules of a pod with this metadata, which may state a CUDA version.
    pub fn of(metadata: &ObjectMeta, spec: &PodSpec) -> NodeRules {
        let cuda = metadata.annotations.as_ref().and_then(|annotations| Cuda::needed(annotations).ok().flatten());
        let rules = NodeRules::of_pod(spec);
        NodeRules { cuda, key: format!("{}{cuda:?}", rules.key), ..rules }
    }

    /// The spec of a pod that accepts the same nodes.
    pub fn as_spec(&self) -> PodSpec {
        PodSpec {
            node_selector: Some(self.selector.clone()),
            affinity: Some(Affinity { node_affinity: Some(self.affinity.clone()), ..Default::default() }),
            tolerations: Some(self.tolerations.clone()),
            ..Default::default()
        }
    }

    /// [`NodeRules::check`] for a node with this name and these facts, whose driver runs `cuda_version`.
    pub(crate) fn check_facts<'a>(
        &self,
        name: &str,
        facts: &'a NodeFacts,
        cuda_version: &str,
    ) -> Result<i32, Exclusion<'a>> {
        if let Some(needs) = self.cuda
            && let Some(has) = Cuda::parse(cuda_version)
            && has < needs
        {
            return Err(Exclusion::Cuda(has, needs));
        }
        if !self.selects(name, &facts.labels) {
            return Err(Exclusion::Selector);
        }
        if let Some(taint) = facts.taints.iter().find(|taint| !self.tolerates(taint)) {
            return Err(Exclusion::Taint(taint));
        }
        let met = self.preferred().iter().filter(|term| term_matches(&term.preference, name, &facts.labels));
        Ok(met.map(|term| term.weight).sum())
    }

    /// Whether the pod's nodeSelector and required node affinity hold for a node.
    pub fn selects(&self, name: &str, labels: &BTreeMap<String, String>) -> bool {
        let required = &self.affinity.required_during_scheduling_ignored_during_execution;
        self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            && required.as_ref().is_none_or(|required| selects(required, name, labels))
    }

    /// Whether the pod's nodeSelector or required node affinity names a single value for this label.
    pub fn requires_one_value_of(&self, key: &str) -> bool {
        let required = self.affinity.required_during_scheduling_ignored_during_execution.iter();
        let terms = required.flat_map(|selector| &selector.node_selector_terms);
        let mut values = terms.map(|term| {
            let expressions = term.match_expressions.iter().flatten();
            let lists = expressions.filter(|expression| expression.key == key && expression.operator == "In");
            lists.filter_map(|expression| expression.values.as_deref()).find(|values| values.len() == 1)
        });
        // The terms are alternatives.
        self.selector.contains_key(key) || matches!(values.all_equal_value(), Ok(Some(_)))
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| tolerates(toleration, taint))
    }

    /// The terms of the pod's preferred node affinity.
    pub fn preferred(&self) -> &[PreferredSchedulingTerm] {
        self.affinity.preferred_during_scheduling_ignored_during_execution.as_deref().unwrap_or_default()
    }

    /// The penalty for a node that meets preferences of this weight.
    pub(crate) fn penalty(&self, met: i32) -> i32 {
        let all: i64 = self.preferred().iter().map(|term| i64::from(term.weight)).sum();
        (i64::from(NODE_AFFINITY_WEIGHT * PREFERENCE) * (all - i64::from(met)) / all.max(1)) as i32
    }
}

/// What kube-scheduler checks of this pod that the allocator does not, if anything.
#[deprecated(note = "tessera-scheduler's filters judge all of these")]
pub fn unjudged(spec: &PodSpec) -> Option<&'static str> {
    let containers = || spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let resources = containers().flat_map(|container| &container.resources);
    let mut requested = resources.flat_map(|resources| resources.requests.iter().flatten());
    let affinity = spec.affinity.as_ref();
    let mut volumes = spec.volumes.iter().flatten();
    if volumes.any(|volume| volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some()) {
        Some("persistent volumes")
    } else if affinity.is_some_and(|affinity| affinity.pod_affinity.is_some() || affinity.pod_anti_affinity.is_some()) {
        Some("inter-pod affinity")
    } else if spec.topology_spread_constraints.iter().flatten().next().is_some() {
        Some("topology spread constraints")
    } else if containers().flat_map(|container| container.ports.iter().flatten()).any(|port| port.host_port.is_some()) {
        Some("host ports")
    } else if requested.any(|(name, _)| name.contains('/') || name.starts_with("hugepages-")) {
        Some("extended resources")
    } else {
        None
    }
}
