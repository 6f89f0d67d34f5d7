//! The four filters on volumes: VolumeBinding, VolumeZone, VolumeRestrictions and NodeVolumeLimits.

mod binding;
mod limits;
mod restrictions;
mod zone;

use self::binding::Bindings;
use super::{Block, Context};
use crate::cache::nodes::NodeInfo;
use crate::cache::pod::Volume as PodVolume;
use crate::cache::storage::{Binding, Volume, VolumeAffinity, VolumeClaim};
use crate::object::Key;

struct BoundClaim<'a> {
    key: &'a Key,
    volume: &'a Volume,
    /// Whether the volume's zone labels count. They do not for an ephemeral volume.
    heeds_zone: bool,
}

/// The pod's PersistentVolumeClaims.
pub struct Volumes<'a> {
    context: Context<'a>,
    bound: Vec<BoundClaim<'a>>,
    unbound: Bindings<'a>,
    limits: limits::Wanted<'a>,
}

impl<'a> Volumes<'a> {
    /// Fails if a claim keeps the pod off every node.
    pub fn new(context: Context<'a>) -> Result<Volumes<'a>, Block<'a>> {
        let storage = &context.cache.storage;
        let mut bound = Vec::new();
        let mut unbound: Vec<(&Key, &VolumeClaim)> = Vec::new();
        for volume in &context.pod.volumes {
            let (PodVolume::Claim(key) | PodVolume::Ephemeral(key)) = volume else { continue };
            let is_ephemeral = matches!(volume, PodVolume::Ephemeral(_));
            let Some(claim) = storage.claims.get(key) else {
                return Err(if is_ephemeral { Block::VolumeClaimUnbound(key) } else { Block::VolumeClaimMissing(key) });
            };
            if is_ephemeral && claim.controller.as_deref() != Some(&context.pod.version.uid) {
                return Err(Block::VolumeClaimUnusable(key, "was not made for this pod"));
            }
            let waits_for_consumer =
                storage.classes.get(&claim.traits.class).is_some_and(|class| class.waits_for_consumer);
            match &claim.binding {
                Binding::Lost => return Err(Block::VolumeClaimUnusable(key, "has lost its volume")),
                Binding::Deleting => return Err(Block::VolumeClaimUnusable(key, "is being deleted")),
                Binding::Bound(name) => match storage.volumes.get(name) {
                    Some(volume) => bound.push(BoundClaim { key, volume, heeds_zone: !is_ephemeral }),
                    None => return Err(Block::VolumeClaimUnusable(key, "is bound to a volume that does not exist")),
                },
                Binding::Unbound | Binding::Provisioning(_) if waits_for_consumer => unbound.push((key, claim)),
                Binding::Unbound | Binding::Provisioning(_) | Binding::Naming(_) => {
                    return Err(Block::VolumeClaimUnbound(key));
                }
            }
            if !is_ephemeral {
                restrictions::check_single_use(context, key, claim)?;
            }
        }
        Ok(Volumes { context, bound, unbound: Bindings::new(context, unbound), limits: limits::Wanted::new(context) })
    }

    /// Labels that the pod's node must have, each with the values that will do.
    pub fn required_labels(&self) -> impl Iterator<Item = (&'a str, Vec<&'a str>)> {
        let affinities = self.bound.iter().filter_map(|claim| claim.volume.affinity.as_deref());
        let labels = affinities.flat_map(VolumeAffinity::required_labels);
        labels.map(|(key, values)| (key, values.iter().map(String::as_str).collect()))
    }

    /// Whether each claim has a volume that the node can reach, or can get one.
    pub fn check_reach(&self, node: &'a NodeInfo) -> Result<(), Block<'a>> {
        for &BoundClaim { key, volume, heeds_zone } in &self.bound {
            if !volume.is_reachable_from(node) || (heeds_zone && !zone::agrees(volume, node)) {
                return Err(Block::VolumeElsewhere(key));
            }
        }
        self.unbound.check(node)
    }

    /// Whether the node could attach the volumes if it had no others.
    pub fn check_count(&self, node: &NodeInfo) -> Result<(), Block<'a>> {
        self.limits.check_alone(self.context, node)
    }

    /// Whether the node's other pods leave room to attach the volumes.
    pub fn check_room(&self, node: &NodeInfo) -> Result<(), Block<'a>> {
        restrictions::check_disks(self.context, node)?;
        self.limits.check(self.context, node)
    }
}
