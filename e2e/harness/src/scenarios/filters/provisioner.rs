//! A stand-in for the provisioners of the generated classes. kube-scheduler binds a pod only once it has its volumes.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::{Value, json};

use super::nodes::HOST;
use super::pods::full_name;
use crate::cluster::{Cluster, items, text};
use crate::workloads::{collection, volumes};

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// Kubernetes sets it when it finds that a claim needs the provisioner.
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";

#[derive(Default)]
pub struct Provisioner {
    made: HashSet<String>,
}

impl Provisioner {
    /// Makes a volume for each claim of the pod's namespace for which kube-scheduler has selected a node.
    pub fn serve(&mut self, cluster: &Cluster, pod: &Value) -> Result<()> {
        if items(&pod["spec"]["volumes"]).is_empty() {
            return Ok(());
        }
        for claim in cluster.api.list(&collection("persistentvolumeclaims", &full_name(pod)))? {
            let node = text(&claim["metadata"]["annotations"][SELECTED_NODE]);
            let driver = text(&claim["metadata"]["annotations"][PROVISIONER]);
            let name = volumes::provisioned_name(&claim);
            if !node.is_empty() && !driver.is_empty() && !self.made.contains(&name) {
                let source = json!({"driver": driver, "volumeHandle": name});
                let spec = json!({"csi": source, "nodeAffinity": volumes::affinity(HOST, &[node])});
                volumes::provision(cluster, &claim, spec)?;
                self.made.insert(name);
            }
        }
        Ok(())
    }
}
