//! PersistentVolumes and their claims, in clusters that have no provisioner.

use anyhow::Result;
use serde_json::{Value, json};

use super::{NAMESPACES, collection, path, split};
use crate::cluster::{Cluster, text};
use crate::machine::eventually;

pub const VOLUMES: &str = "/api/v1/persistentvolumes";
/// The label of the PersistentVolumes that [`remove_all`] removes.
const LABEL: &str = "example.com/stand-in";

/// A volume's `nodeAffinity` for nodes that have one of these values of a label.
pub fn affinity(key: &str, values: &[&str]) -> Value {
    json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": values}]}]}})
}

/// A PersistentVolume that is removed with the workloads.
pub fn volume(name: &str, spec: Value) -> Value {
    json!({"metadata": {"name": name, "labels": {LABEL: "true"}}, "spec": spec})
}

/// One entry of a pod's `volumes`.
pub fn of_claim(claim: &str) -> Value {
    json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}})
}

/// The name of the volume that [`provision`] makes for a claim.
pub fn provisioned_name(claim: &Value) -> String {
    format!("pvc-{}", text(&claim["metadata"]["uid"]))
}

/// Makes a volume for a claim, as a provisioner would. `spec` has its source, and any node affinity.
pub fn provision(cluster: &Cluster, claim: &Value, mut spec: Value) -> Result<()> {
    let metadata = &claim["metadata"];
    spec["claimRef"] = json!({"namespace": metadata["namespace"], "name": metadata["name"], "uid": metadata["uid"]});
    spec["capacity"] = claim["spec"]["resources"]["requests"].clone();
    for field in ["accessModes", "storageClassName", "volumeMode"] {
        spec[field] = claim["spec"][field].clone();
    }
    cluster.api.create(VOLUMES, &volume(&provisioned_name(claim), spec))?;
    Ok(())
}

/// Binds the claim to a folder of each node, which stands in for a real cluster's shared storage.
pub fn provision_folder(cluster: &Cluster, claim: &str) -> Result<()> {
    let claim = cluster.api.get(&path("persistentvolumeclaims", claim))?;
    let folder =
        json!({"path": format!("/var/lib/examples/{}", provisioned_name(&claim)), "type": "DirectoryOrCreate"});
    provision(cluster, &claim, json!({"hostPath": folder}))
}

pub fn wait_until_bound(cluster: &Cluster, claim: &str) -> Result<()> {
    eventually(&format!("{claim} to get its volume"), || {
        holds!(cluster.api.get(&path("persistentvolumeclaims", claim))?["status"]["phase"] == "Bound")
    })
}

/// Creates a claim that is bound to a local volume of a hollow node.
pub fn bind_local(cluster: &Cluster, name: &str, node: &str) -> Result<()> {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "", "resources": {"requests": {"storage": "1Gi"}}});
    let claim = json!({"metadata": {"name": split(name).1}, "spec": spec});
    let claim = cluster.api.create(&collection("persistentvolumeclaims", name), &claim)?;
    let disk = json!({"local": {"path": "/mnt/disk"}, "nodeAffinity": affinity("kubernetes.io/hostname", &[node])});
    provision(cluster, &claim, disk)?;
    wait_until_bound(cluster, name)
}

/// Removes the claims of the workloads' namespaces, and the stand-in volumes. Their pods must have gone.
pub fn remove_all(cluster: &Cluster) -> Result<()> {
    for namespace in NAMESPACES {
        cluster.delete_all(&collection("persistentvolumeclaims", &format!("{namespace}/")))?;
    }
    cluster.delete_all(&format!("{VOLUMES}?labelSelector={LABEL}"))
}
