//! NodeVolumeLimits: a CSI driver attaches only so many volumes to a node.

use rustc_hash::FxHashSet;

use crate::cache::nodes::NodeInfo;
use crate::cache::pod::Volume as PodVolume;
use crate::cache::storage::{Binding, Storage, Volume, driver_of, handle_hash};
use crate::filters::{Block, Context};

/// A driver, and a hash that tells its volumes apart.
type Attachment<'a> = (&'a str, u64);

fn of_volume(volume: &Volume) -> Option<Attachment<'_>> {
    volume.attachment.as_ref().map(|(driver, handle)| (driver.as_str(), *handle))
}

/// A claim that has no volume yet counts for its class's provisioner.
fn attachment<'a>(storage: &'a Storage, volume: &'a PodVolume) -> Option<Attachment<'a>> {
    let key = match volume {
        PodVolume::Disk(disk) => return Some((disk.driver, handle_hash(&disk.id))),
        PodVolume::Claim(key) | PodVolume::Ephemeral(key) => key,
    };
    let claim = storage.claims.get(key)?;
    if let Binding::Bound(name) | Binding::Naming(name) = &claim.binding
        && let Some(volume) = storage.volumes.get(name)
    {
        return of_volume(volume);
    }
    let provisioner = storage.classes.get(&claim.traits.class)?.provisioner.as_ref()?;
    Some((driver_of(provisioner), handle_hash(&format!("claim {key}"))))
}

/// The volumes that the pod needs attached.
pub struct Wanted<'a>(FxHashSet<Attachment<'a>>);

impl<'a> Wanted<'a> {
    pub fn new(context: Context<'a>) -> Wanted<'a> {
        Wanted(context.pod.volumes.iter().filter_map(|volume| attachment(&context.cache.storage, volume)).collect())
    }

    /// As [`Wanted::check`], but with no look at the node's pods unless the pod alone has too many volumes.
    pub fn check_alone(&self, context: Context<'a>, node: &NodeInfo) -> Result<(), Block<'a>> {
        if self.0.is_empty() {
            return Ok(());
        }
        let limits = context.cache.storage.limits.get(&*node.name).into_iter().flatten();
        for (driver, &limit) in limits {
            if self.of(driver).count() > limit {
                self.check_driver(context, node, driver, limit)?;
            }
        }
        Ok(())
    }

    pub fn check(&self, context: Context<'a>, node: &NodeInfo) -> Result<(), Block<'a>> {
        let storage = &context.cache.storage;
        if self.0.is_empty() {
            return Ok(());
        }
        let Some(limits) = storage.limits.get(&*node.name) else { return Ok(()) };
        let of_others: usize = context.neighbours(node).map(|pod| pod.volumes.len()).sum();
        let at_most = self.0.len() + of_others + storage.attachment_count(&node.name);
        for (driver, &limit) in limits {
            if at_most > limit {
                self.check_driver(context, node, driver, limit)?;
            }
        }
        Ok(())
    }

    fn of(&self, driver: &str) -> impl Iterator<Item = &Attachment<'a>> {
        self.0.iter().filter(move |(own, _)| *own == driver)
    }

    fn check_driver(
        &self,
        context: Context<'a>,
        node: &NodeInfo,
        driver: &'a str,
        limit: usize,
    ) -> Result<(), Block<'a>> {
        let storage = &context.cache.storage;
        let of_others = context.neighbours(node).flat_map(|pod| &pod.volumes);
        let of_pods = of_others.filter_map(|volume| attachment(storage, volume));
        let all = of_pods.chain(storage.attached_to(&node.name).filter_map(of_volume));
        let attached: FxHashSet<Attachment> = all.filter(|(own, _)| *own == driver).collect();
        let new = self.of(driver).filter(|volume| !attached.contains(volume)).count();
        if new > 0 && attached.len() + new > limit {
            return Err(Block::TooManyVolumes { driver, limit, fits_alone: self.of(driver).count() <= limit });
        }
        Ok(())
    }
}
