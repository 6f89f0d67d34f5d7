//! The storage of the realistic mix: a cloud's file service and its zonal disks.

use rand::rngs::StdRng;
use serde_json::{Value, json};

use super::{ZONE_LABEL, weighted};
use crate::workloads::volumes;

const FILE_DRIVER: &str = "files.csi.example.com";
pub const DISK_DRIVER: &str = "disks.csi.example.com";
const FILE_CLASS: &str = "files";
const DISK_CLASS: &str = "disks";
/// As on EC2's p5.48xlarge, which has eight H100s and 192 CPUs.
const DISKS_PER_NODE: u32 = 64;
const SIZE: &str = "100Gi";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    /// A bound volume that every node reaches and all replicas share, as for models and data sets.
    SharedFiles,
    /// A disk for each replica, which is bound and lies in one zone.
    BoundDisk,
    /// A disk for each replica, which is made once the pod has a node.
    NewDisk,
}

impl Storage {
    pub fn draw(rng: &mut StdRng) -> Option<Storage> {
        let weights = [
            (Some(Storage::SharedFiles), 45),
            (Some(Storage::BoundDisk), 25),
            (Some(Storage::NewDisk), 15),
            (None, 15),
        ];
        weighted(rng, &weights)
    }
}

/// A PersistentVolumeClaim, and where its volume is.
pub struct VolumeClaim {
    pub name: String,
    pub storage: Storage,
    /// `None` for files, and for a disk that has yet to be made.
    pub zone: Option<&'static str>,
}

impl VolumeClaim {
    pub fn volume_name(&self) -> String {
        format!("pvc-{}", self.name)
    }

    fn common_spec(&self) -> Value {
        match self.storage {
            Storage::SharedFiles => json!({"accessModes": ["ReadWriteMany"], "storageClassName": FILE_CLASS}),
            _ => json!({"accessModes": ["ReadWriteOnce"], "storageClassName": DISK_CLASS}),
        }
    }

    /// The claim as it is created. It names its volume, unless that has yet to be made.
    pub fn object(&self) -> Value {
        let mut spec = self.common_spec();
        spec["resources"] = json!({"requests": {"storage": SIZE}});
        if self.storage != Storage::NewDisk {
            spec["volumeName"] = self.volume_name().into();
        }
        json!({"metadata": {"name": self.name}, "spec": spec})
    }

    /// The claim's PersistentVolume.
    pub fn volume(&self, namespace: &str) -> Value {
        let name = self.volume_name();
        let driver = if self.storage == Storage::SharedFiles { FILE_DRIVER } else { DISK_DRIVER };
        let mut spec = self.common_spec();
        spec["capacity"] = json!({"storage": SIZE});
        spec["csi"] = json!({"driver": driver, "volumeHandle": name});
        spec["claimRef"] = json!({"namespace": namespace, "name": self.name});
        if let Some(zone) = self.zone {
            spec["nodeAffinity"] = volumes::affinity(ZONE_LABEL, &[zone]);
        }
        volumes::volume(&name, spec)
    }
}

pub fn classes() -> [Value; 2] {
    [(FILE_CLASS, FILE_DRIVER, "Immediate"), (DISK_CLASS, DISK_DRIVER, "WaitForFirstConsumer")].map(
        |(name, driver, mode)| json!({"metadata": {"name": name}, "provisioner": driver, "volumeBindingMode": mode}),
    )
}

pub fn drivers() -> [Value; 2] {
    [(FILE_DRIVER, false), (DISK_DRIVER, true)]
        .map(|(name, attaches)| json!({"metadata": {"name": name}, "spec": {"attachRequired": attaches}}))
}

pub fn csi_node(node: &str) -> Value {
    let drivers = json!([
        {"name": FILE_DRIVER, "nodeID": node},
        {"name": DISK_DRIVER, "nodeID": node, "topologyKeys": [ZONE_LABEL], "allocatable": {"count": DISKS_PER_NODE}},
    ]);
    json!({"metadata": {"name": node}, "spec": {"drivers": drivers}})
}
