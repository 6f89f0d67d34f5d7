//! The PodGroups of coscheduling and of Volcano, as far as Tessera reads them.

use kube::CustomResource;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(group = "scheduling.x-k8s.io", version = "v1alpha1", kind = "PodGroup", root = "CoschedulingPodGroup")]
#[kube(namespaced, schema = "disabled")]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct CoschedulingSpec {
    pub min_member: i64,
}

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(group = "scheduling.volcano.sh", version = "v1beta1", kind = "PodGroup", root = "VolcanoPodGroup")]
#[kube(namespaced, schema = "disabled")]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct VolcanoSpec {
    pub min_member: i64,
}
