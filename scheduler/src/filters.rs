//! kube-scheduler's filters and scores, one to a file.
//!
//! The allocator itself checks a node's selector, taints, CPU and memory. The rest is here. [`Filters::new`] counts
//! what each rule needs once for the pod, over all pods that are bound or allocated. After that a node costs a few
//! lookups.

mod block;
mod budget;
mod host_ports;
mod other_devices;
mod pod_affinity;
mod resources;
mod soft_taints;
mod spread;
mod volumes;

use std::sync::Arc;

use tessera_allocator::pod::selects;
use tessera_allocator::{GpuSet, Node, NodeFilter};

pub use self::block::Block;
use self::budget::Barred;
use self::other_devices::OtherDevices;
use self::pod_affinity::AffinityCounts;
use self::spread::SpreadCounts;
use self::volumes::Volumes;
use crate::cache::ClusterCache;
use crate::cache::claims::Reach;
use crate::cache::nodes::NodeInfo;
use crate::cache::pod::{Pending, PodInfo};
use crate::explanation::Outlook;
use crate::object::Key;
use crate::request::ResolvedRequest;
use crate::snapshot::matcher::Matcher;
use crate::snapshot::{Domains, Placements, Zones};

/// A rule that allows at most this many nodes names them, so that no other is looked at.
const FEW_NODES: usize = 64;

/// What every filter reads.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub cache: &'a ClusterCache,
    pub pods: &'a Placements,
    pub pod: &'a PodInfo,
    pub pending: &'a Pending,
}

impl<'a> Context<'a> {
    /// The pods that are preempting on a node, and that this pod must leave room for.
    fn nominated(&self, node: &NodeInfo) -> impl Iterator<Item = &'a PodInfo> + use<'a> {
        let pod = self.pod;
        let nominated = self.pods.on(&node.name).nominated.iter().map(Arc::as_ref);
        nominated.filter(move |other| other.priority >= pod.priority && other.key() != pod.key())
    }

    /// The pods that count as being on a node.
    fn neighbours(&self, node: &NodeInfo) -> impl Iterator<Item = &'a PodInfo> + use<'a> {
        self.pods.on(&node.name).pods.iter().map(Arc::as_ref).chain(self.nominated(node))
    }
}

pub struct Filters<'a> {
    context: Context<'a>,
    allocated: &'a [(Key, Reach)],
    barred: Barred<'a>,
    volumes: Volumes<'a>,
    pub spread: SpreadCounts<'a>,
    affinity: AffinityCounts<'a>,
    other_devices: OtherDevices<'a>,
    /// The nodes on which kube-scheduler has refused the pod.
    refused: &'a [Arc<str>],
    candidates: Option<Vec<String>>,
    /// For each label that the node must have, the zones of such nodes.
    required_zones: Vec<Zones>,
}

impl<'a> Filters<'a> {
    /// Fails with what keeps the pod off every node.
    pub fn new(
        context: Context<'a>,
        request: &'a ResolvedRequest,
        domains: &mut Domains,
        matcher: &'a Matcher,
    ) -> Result<Filters<'a>, Block<'a>> {
        let volumes = Volumes::new(context)?;
        let barred = Barred::new(context, &request.footprints)?;
        let affinity = AffinityCounts::new(context);
        let nodes = &context.cache.nodes;
        let required_labels = || volumes.required_labels().chain(affinity.required_labels());
        let candidates = match request.tied_to() {
            Some(node) => Some(vec![node.to_string()]),
            None => required_labels().find_map(|(key, values)| domains.nodes_in(nodes, key, values, FEW_NODES)),
        };
        let required_zones = required_labels().map(|(key, values)| domains.zones_of(nodes, key, values)).collect();
        Ok(Filters {
            context,
            allocated: &request.allocated,
            spread: SpreadCounts::new(context, domains),
            other_devices: OtherDevices::new(context, &request.foreign, matcher),
            barred,
            volumes,
            affinity,
            refused: &[],
            candidates,
            required_zones,
        })
    }

    /// Also keeps the pod off the nodes in `refused`.
    pub fn avoiding(self, refused: &'a [Arc<str>]) -> Filters<'a> {
        Filters { refused, ..self }
    }

    /// Whether the pod can go to the node of this name.
    pub fn passes(&self, name: &str) -> bool {
        let Some(node) = self.node(name) else { return false };
        // `check` goes on past an unmet affinity, into searches that only an explanation needs.
        !self.refused.contains(&node.name) && self.affinity.check_required(node).is_ok() && self.check(node).is_ok()
    }

    pub fn node(&self, name: &str) -> Option<&'a NodeInfo> {
        self.context.cache.nodes.get(name)
    }

    fn check_allocated(&self, node: &NodeInfo) -> Result<(), Block<'a>> {
        let is_out_of_reach = |(_, reach): &&(Key, Reach)| match reach {
            Reach::Node(name) => *name != node.name,
            Reach::Selected(selector) => !selects(selector, &node.name, &node.facts.labels),
            Reach::Anywhere => false,
        };
        self.allocated.iter().find(is_out_of_reach).map_or(Ok(()), |(claim, _)| Err(Block::ClaimElsewhere(claim)))
    }

    /// What keeps the pod off the node.
    pub fn check(&self, node: &'a NodeInfo) -> Result<(), Block<'a>> {
        self.check_rules(node)?;
        resources::check_free(self.context, node)
    }

    /// The same, however much of the node's resources is free. Rules that no wait can satisfy come first, so that one
    /// of them is named.
    pub fn check_rules(&self, node: &'a NodeInfo) -> Result<(), Block<'a>> {
        self.check_lasting(node)?;
        self.barred.check(self.context, node)?;
        host_ports::check(self.context, node)?;
        self.volumes.check_room(node)?;
        self.spread.check_skew(node)?;
        self.affinity.check_anti(node)
    }

    /// Only the rules that could still keep the pod off the node if all its pods ended. These do not go through its
    /// pods.
    pub fn check_lasting(&self, node: &'a NodeInfo) -> Result<(), Block<'a>> {
        self.check_allocated(node)?;
        self.spread.check_labels(node)?;
        self.affinity.check_labels(node)?;
        resources::check_size(self.context, node)?;
        self.volumes.check_count(node)?;
        let volumes = || self.volumes.check_reach(node);
        let other_devices = || self.other_devices.check(node);
        let affinity = || self.affinity.check_required(node);
        hardest(&[&volumes, &other_devices, &affinity])
    }
}

/// Of what these checks have against a node, that which waiting is least likely to remove.
fn hardest<'a>(checks: &[&dyn Fn() -> Result<(), Block<'a>>]) -> Result<(), Block<'a>> {
    let mut hardest: Option<Block> = None;
    for block in checks.iter().filter_map(|check| check().err()) {
        if matches!(block.outlook(), Outlook::Never(_)) {
            return Err(block);
        }
        if hardest.is_none_or(|earlier| block.outlook() < earlier.outlook()) {
            hardest = Some(block);
        }
    }
    hardest.map_or(Ok(()), Err)
}

impl NodeFilter for Filters<'_> {
    fn candidates(&self) -> Option<&[String]> {
        self.candidates.as_deref()
    }

    fn penalty(&self, node: &Node) -> Option<i32> {
        if !self.passes(&node.name) {
            return None;
        }
        let node = self.node(&node.name)?;
        Some(soft_taints::penalty(self.context, node) + self.spread.penalty(node) + self.affinity.penalty(node))
    }

    fn least_penalty_in(&self, zone: Option<&str>) -> Option<i32> {
        if !self.required_zones.iter().all(|zones| zones.iter().any(|allowed| allowed.as_deref() == zone)) {
            return None;
        }
        let Some(zone) = zone else { return Some(0) };
        Some(self.spread.least_penalty_in(zone)? + self.affinity.least_penalty_in(zone)?)
    }

    fn replicas_on(&self, node: &Node) -> GpuSet {
        let Context { cache, pods, pod, .. } = self.context;
        gpus_of(cache, pods, &node.name, |other| pod.is_replica_with(other) && !other.deleting)
    }
}

/// The GPUs of a node that pods which pass `test` have a part of.
pub fn gpus_of(cache: &ClusterCache, pods: &Placements, node: &str, test: impl Fn(&PodInfo) -> bool) -> GpuSet {
    let occupancy = pods.on(node);
    let claims = occupancy.pods.iter().filter(|pod| test(pod)).flat_map(|pod| &pod.claims);
    let uids = claims.filter_map(|key| Some(&cache.claims.get(key)?.version.uid));
    let parts = uids.flat_map(|uid| occupancy.held.iter().filter(move |held| held.claim == *uid));
    parts.fold(0, |set, held| set | 1 << held.gpu)
}

/// Whether the coming or going of `other` can change what the filters say of `pod` on nodes that `other` is not on.
pub fn affects_filters_of(other: &PodInfo, pod: &PodInfo, cache: &ClusterCache) -> bool {
    let Some(pending) = &pod.pending else { return false };
    let namespaces = &cache.namespaces;
    let own_terms = pod.affinity.iter().flat_map(|affinity| affinity.required.iter().chain(&affinity.required_anti));
    let mut others_terms = other.affinity.iter().flat_map(|affinity| &affinity.required_anti);
    // An unbound pod is expected to take volumes and other drivers' devices that nothing else shows to be taken.
    let may_compete = other.node.is_none()
        && ((!pod.volumes.is_empty() && !other.volumes.is_empty()) || (pod.claims.len() > 1 && other.claims.len() > 1));
    may_compete
        || own_terms.into_iter().any(|term| term.matches(other, namespaces))
        || others_terms.any(|term| term.matches(pod, namespaces))
        || pending.spread.iter().any(|spread| spread.is_hard && spread.selects(&other.labels))
        || pod.volume_claims().any(|claim| other.volume_claims().any(|others| others == claim))
}
