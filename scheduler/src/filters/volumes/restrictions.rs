//! VolumeRestrictions: volumes that only one pod can use, in the cluster or on a node.

use crate::cache::nodes::NodeInfo;
use crate::cache::pod::{Disk, PodInfo, Volume};
use crate::cache::storage::VolumeClaim;
use crate::filters::{Block, Context};
use crate::object::Key;

pub fn check_single_use<'a>(context: Context, key: &'a Key, claim: &VolumeClaim) -> Result<(), Block<'a>> {
    let is_for_one_pod = claim.traits.access_modes.iter().any(|mode| mode == "ReadWriteOncePod");
    if is_for_one_pod && context.pods.is_volume_claim_used(key) { Err(Block::VolumeClaimInUse(key)) } else { Ok(()) }
}

fn disks(pod: &PodInfo) -> impl Iterator<Item = &Disk> {
    pod.volumes.iter().filter_map(|volume| if let Volume::Disk(disk) = volume { Some(&**disk) } else { None })
}

pub fn check_disks<'a>(context: Context<'a>, node: &NodeInfo) -> Result<(), Block<'a>> {
    for disk in disks(context.pod) {
        let conflicts = |other: &Disk| {
            other.driver == disk.driver && other.id == disk.id && !(other.is_shareable && disk.is_shareable)
        };
        if context.neighbours(node).flat_map(disks).any(conflicts) {
            return Err(Block::DiskInUse(&disk.id));
        }
    }
    Ok(())
}
