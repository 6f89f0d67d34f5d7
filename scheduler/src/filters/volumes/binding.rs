//! VolumeBinding for claims that wait for their first pod: each takes an available volume, or has one made.

use std::sync::Arc;

use k8s_openapi::api::core::v1::TopologySelectorTerm;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::cache::nodes::NodeInfo;
use crate::cache::storage::{Binding, Storage, Volume, VolumeClaim};
use crate::filters::{Block, Context};
use crate::object::Key;

/// What a claim would get on a node.
#[derive(Clone, Copy)]
enum Source<'a> {
    Existing(&'a Arc<str>),
    MadeOn(&'a str),
}

/// What kube-scheduler is about to give the claims of pods that are allocated and not yet bound.
#[derive(Default)]
struct Expected<'a> {
    by_claim: FxHashMap<&'a Key, Source<'a>>,
    volumes: FxHashSet<&'a Arc<str>>,
}

pub struct Bindings<'a> {
    storage: &'a Storage,
    /// Smallest first, which is the order in which they choose.
    claims: Vec<(&'a Key, &'a VolumeClaim)>,
    expected: Expected<'a>,
}

fn is_large_enough_and_alike(volume: &Volume, claim: &VolumeClaim) -> bool {
    volume.bytes >= claim.bytes
        && volume.traits.class == claim.traits.class
        && volume.traits.is_block == claim.traits.is_block
        && volume.traits.attributes_class == claim.traits.attributes_class
}

fn suits(volume: &Volume, claim: &VolumeClaim) -> bool {
    is_large_enough_and_alike(volume, claim)
        && claim.traits.access_modes.iter().all(|mode| volume.traits.access_modes.contains(mode))
        && claim.selector.as_ref().is_none_or(|selector| selector.matches(&*volume.labels))
}

fn allows(term: &TopologySelectorTerm, node: &NodeInfo) -> bool {
    let requirements = term.match_label_expressions.as_deref().unwrap_or_default();
    !requirements.is_empty()
        && requirements
            .iter()
            .all(|wanted| wanted.values.iter().any(|value| Some(value.as_str()) == node.label(&wanted.key)))
}

fn can_be_made(storage: &Storage, claim: &VolumeClaim, node: &NodeInfo) -> bool {
    let name = &claim.traits.class;
    let Some(class) = storage.classes.get(name) else { return false };
    let Some(provisioner) = &class.provisioner else { return false };
    (class.allowed_topologies.is_empty() || class.allowed_topologies.iter().any(|term| allows(term, node)))
        && (!storage.reporting_drivers.contains(provisioner) || storage.has_capacity(name, claim.bytes, node))
}

impl<'a> Expected<'a> {
    /// What a claim would get on a node. The pod's smaller claims have taken the volumes in `chosen`.
    fn source(
        &self,
        storage: &'a Storage,
        (key, claim): (&'a Key, &'a VolumeClaim),
        node: &'a NodeInfo,
        chosen: &[&Arc<str>],
    ) -> Result<Source<'a>, Block<'a>> {
        let is_reachable =
            |name: &Arc<str>| storage.volumes.get(name).is_some_and(|volume| volume.is_reachable_from(node));
        let decided = match &claim.binding {
            Binding::Provisioning(selected) => Some(Source::MadeOn(selected)),
            _ => self.by_claim.get(key).copied(),
        };
        let existing = match decided {
            Some(Source::Existing(name)) if is_reachable(name) => Some(name),
            Some(Source::Existing(_)) => return Err(Block::VolumeElsewhere(key)),
            Some(Source::MadeOn(selected)) if selected == &*node.name => None,
            Some(Source::MadeOn(_)) => return Err(Block::VolumeBeingMade(key)),
            None => {
                let will_do = |name: &&Arc<str>| {
                    storage.volumes.get(*name).is_some_and(|volume| is_large_enough_and_alike(volume, claim))
                };
                match storage.promised.get(key).find(will_do) {
                    Some(promised) => is_reachable(promised).then_some(promised),
                    None => storage.smallest_available(&claim.traits.class, claim.bytes, node, |name, volume| {
                        !self.volumes.contains(name) && !chosen.contains(&name) && suits(volume, claim)
                    }),
                }
            }
        };
        match existing {
            Some(name) => Ok(Source::Existing(name)),
            None if can_be_made(storage, claim, node) => Ok(Source::MadeOn(&node.name)),
            None => Err(Block::NoVolume(key)),
        }
    }

    fn of_unbound_pods(context: Context<'a>) -> Expected<'a> {
        let storage = &context.cache.storage;
        let mut expected = Expected::default();
        for placed in context.pods.unbound() {
            let Some(node) = context.cache.nodes.get(&placed.node) else { continue };
            let claims = placed.pod.volume_claims().filter_map(|key| storage.claims.get_key_value(key));
            let mut claims = Vec::from_iter(claims.filter(|(_, claim)| claim.binding == Binding::Unbound));
            claims.sort_by_key(|(_, claim)| claim.bytes);
            for claim in claims {
                let Ok(source) = expected.source(storage, claim, node, &[]) else { continue };
                expected.by_claim.insert(claim.0, source);
                if let Source::Existing(name) = source {
                    expected.volumes.insert(name);
                }
            }
        }
        expected
    }
}

impl<'a> Bindings<'a> {
    pub fn new(context: Context<'a>, mut claims: Vec<(&'a Key, &'a VolumeClaim)>) -> Bindings<'a> {
        claims.sort_by_key(|(key, claim)| (claim.bytes, *key));
        claims.dedup_by_key(|(key, _)| *key);
        let expected = if claims.is_empty() { Expected::default() } else { Expected::of_unbound_pods(context) };
        Bindings { storage: &context.cache.storage, claims, expected }
    }

    pub fn check(&self, node: &'a NodeInfo) -> Result<(), Block<'a>> {
        let mut chosen = Vec::new();
        for &claim in &self.claims {
            if let Source::Existing(name) = self.expected.source(self.storage, claim, node, &chosen)? {
                chosen.push(name);
            }
        }
        Ok(())
    }
}
