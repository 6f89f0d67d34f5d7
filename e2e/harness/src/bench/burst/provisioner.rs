//! A stand-in for the provisioner of the disks. kube-scheduler binds a pod only once it has its volumes.

use std::collections::HashSet;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::StreamExt;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::core::PartialObjectMeta;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};

use crate::bench::mix::storage::{Storage, VolumeClaim};
use crate::bench::mix::zone_of;
use crate::cluster::Cluster;
use crate::workloads::volumes::VOLUMES;

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// Kubernetes sets it when it finds that a claim needs the provisioner.
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
const POLL: Duration = Duration::from_millis(200);

type Claim = PartialObjectMeta<PersistentVolumeClaim>;

/// Makes the claim's disk in the zone of a node.
fn provision(cluster: &Cluster, claim: &Claim, node: &str) -> Result<()> {
    let number = node.strip_prefix("hollow-").with_context(|| format!("{node} is not hollow"))?.parse()?;
    let disk = VolumeClaim { name: claim.name_any(), storage: Storage::NewDisk, zone: Some(zone_of(number)) };
    let mut volume = disk.volume("default");
    volume["spec"]["claimRef"]["uid"] = claim.uid().into();
    cluster.api.create(VOLUMES, &volume)?;
    Ok(())
}

fn provision_until(cluster: &Cluster, stopped: Receiver<()>) -> Result<()> {
    let api = Api::<Claim>::namespaced(cluster.api.client.clone(), "default");
    let mut claims = watcher(api, watcher::Config::default()).default_backoff().applied_objects().boxed();
    let mut made = HashSet::new();
    while stopped.try_recv() == Err(TryRecvError::Empty) {
        let next = cluster.api.runtime.block_on(async { tokio::time::timeout(POLL, claims.next()).await });
        let Ok(next) = next else { continue };
        match next.context("the watch of the volume claims has ended")? {
            Ok(claim) => {
                if let Some(node) = claim.annotations().get(SELECTED_NODE)
                    && claim.annotations().contains_key(PROVISIONER)
                    && !made.contains(&claim.name_any())
                {
                    made.insert(claim.name_any());
                    provision(cluster, &claim, node)?;
                }
            }
            Err(error) => eprintln!("watching the volume claims: {error}"),
        }
    }
    Ok(())
}

/// Makes a disk for each claim that gets a node while `work` runs.
pub fn during<T>(cluster: &Cluster, work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::thread::scope(|scope| {
        let (stop, stopped) = mpsc::channel();
        let provisioning = scope.spawn(|| provision_until(cluster, stopped));
        let result = work();
        drop(stop);
        provisioning.join().map_err(|panic| anyhow!("the provisioner panicked: {panic:?}"))??;
        result
    })
}
