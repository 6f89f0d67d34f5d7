//! What a pod attaches to its node: host ports and volumes.

use k8s_openapi::api::core::v1::{self as core, PodSpec};

use crate::cache::storage::{AWS_EBS, AZURE_DISK, GCE_PD};
use crate::object::Key;

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct HostPort {
    pub port: i32,
    pub protocol: String,
    /// `None` stands for every address.
    pub address: Option<String>,
}

impl HostPort {
    /// Those of containers and sidecars. Other init containers are gone before it matters.
    pub fn all_of(spec: &PodSpec) -> Vec<HostPort> {
        let sidecars =
            spec.init_containers.iter().flatten().filter(|init| init.restart_policy.as_deref() == Some("Always"));
        let ports = spec.containers.iter().chain(sidecars).flat_map(|container| container.ports.iter().flatten());
        let on_host = ports.filter_map(|port| {
            let number = if spec.host_network == Some(true) { port.container_port } else { port.host_port? };
            (number > 0).then(|| HostPort {
                port: number,
                protocol: port.protocol.clone().filter(|name| !name.is_empty()).unwrap_or("TCP".into()),
                address: port.host_ip.clone().filter(|address| !address.is_empty() && address != "0.0.0.0"),
            })
        });
        on_host.collect()
    }

    pub fn conflicts_with(&self, other: &HostPort) -> bool {
        self.port == other.port
            && self.protocol == other.protocol
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

/// A disk that a pod names itself, with no claim.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Disk {
    /// The CSI driver that attaches it, or else the protocol.
    pub driver: &'static str,
    pub id: String,
    /// Whether it can share a node with another such use of the same disk.
    pub is_shareable: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Volume {
    Claim(Key),
    /// A claim that is made for the pod, and that the pod must own.
    Ephemeral(Key),
    Disk(Box<Disk>),
}

fn disks(volume: &core::Volume) -> Vec<Disk> {
    let disk = |driver, id: &str, read_only: Option<bool>| Disk {
        driver,
        id: id.into(),
        is_shareable: read_only == Some(true),
    };
    if let Some(source) = &volume.gce_persistent_disk {
        vec![disk(GCE_PD, &source.pd_name, source.read_only)]
    } else if let Some(source) = &volume.aws_elastic_block_store {
        vec![disk(AWS_EBS, &source.volume_id, Some(false))]
    } else if let Some(source) = &volume.azure_disk {
        vec![disk(AZURE_DISK, &source.disk_uri, Some(true))]
    } else if let Some(source) = &volume.iscsi {
        vec![disk("iscsi", &source.iqn, source.read_only)]
    } else if let Some(source) = &volume.rbd {
        // Two uses are of one image if they have a monitor in common.
        let pool = source.pool.as_deref().unwrap_or("rbd");
        let through = |monitor: &String| disk("rbd", &format!("{monitor}/{pool}/{}", source.image), source.read_only);
        source.monitors.iter().map(through).collect()
    } else {
        Vec::new()
    }
}

impl Volume {
    /// The volumes that bear on scheduling.
    pub fn all_of(spec: &PodSpec, pod: &Key) -> Vec<Volume> {
        let mut volumes = Vec::new();
        for volume in spec.volumes.iter().flatten() {
            if let Some(source) = &volume.persistent_volume_claim {
                volumes.push(Volume::Claim(Key::new(pod.namespace(), &source.claim_name)));
            } else if volume.ephemeral.is_some() {
                volumes.push(Volume::Ephemeral(Key::new(pod.namespace(), &format!("{}-{}", pod.name(), volume.name))));
            } else {
                volumes.extend(disks(volume).into_iter().map(|disk| Volume::Disk(Box::new(disk))));
            }
        }
        volumes
    }
}
