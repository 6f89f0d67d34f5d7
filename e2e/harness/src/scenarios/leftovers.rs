//! Objects other than workloads that a scenario made, and that the next one must not find.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::cluster::{Cluster, NAMESPACE, text};
use crate::workloads::NAMESPACES;

const OF_THE_CLUSTER: [&str; 6] = [
    "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies",
    "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings",
    "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
    "/apis/resource.k8s.io/v1/deviceclasses",
    "/apis/scheduling.k8s.io/v1/priorityclasses",
    "/apis/storage.k8s.io/v1/storageclasses",
];
const OF_A_NAMESPACE: [(&str, &str); 4] = [
    ("/api/v1", "limitranges"),
    ("/api/v1", "services"),
    ("/apis/rbac.authorization.k8s.io/v1", "rolebindings"),
    ("/apis/rbac.authorization.k8s.io/v1", "roles"),
];
/// The runner puts the chart's objects right by upgrading the release.
const NOT_OF_THE_CHART: &str = "app.kubernetes.io/managed-by!=Helm";

/// The paths of the objects that existed at one moment.
pub struct Inventory(BTreeSet<String>);

impl Inventory {
    pub fn of(cluster: &Cluster) -> Result<Inventory> {
        Inventory::selected(cluster, "")
    }

    fn selected(cluster: &Cluster, selector: &str) -> Result<Inventory> {
        let mut collections = OF_THE_CLUSTER.map(String::from).to_vec();
        for namespace in NAMESPACES.into_iter().chain([NAMESPACE]) {
            collections.extend(OF_A_NAMESPACE.map(|(group, kind)| format!("{group}/namespaces/{namespace}/{kind}")));
        }
        let mut paths = BTreeSet::new();
        for collection in collections {
            for object in cluster.api.list(&format!("{collection}?labelSelector={selector}"))? {
                paths.insert(format!("{collection}/{}", text(&object["metadata"]["name"])));
            }
        }
        Ok(Inventory(paths))
    }

    pub fn remove_what_is_new(&self, cluster: &Cluster) -> Result<()> {
        for path in Inventory::selected(cluster, NOT_OF_THE_CHART)?.0.difference(&self.0) {
            cluster.api.delete(path)?;
        }
        Ok(())
    }
}
