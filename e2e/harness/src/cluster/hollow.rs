//! Nodes with GPUs and no kubelet. They have no `kubernetes.io/os` label, so none of Tessera's pods goes there.

mod heartbeat;

use std::collections::BTreeSet;
use std::ops::Range;

pub use heartbeat::with_heartbeats;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};
use tessera_api::gpunode::GpuNodeStatus;
use tessera_api::slices::{Layout, pool};

use super::{Cluster, text};

/// The label of hollow nodes, and of all that [`remove_all`] removes with them.
pub const LABEL: &str = "tessera.dev/hollow";

/// A node with plenty of room and no taints, to be changed and given to [`create`].
pub fn node(name: &str) -> Value {
    json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, LABEL: "true"}},
        "status": {
            "allocatable": {"cpu": "192", "memory": "2Ti", "pods": "250"},
            // Kubernetes remembers a deleted node's last heartbeat by its name, and would go on from that.
            "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": Time(Timestamp::now())}],
        },
    })
}

/// Creates a node that has no GPUs yet, and returns it.
pub fn create(cluster: &Cluster, mut node: Value) -> anyhow::Result<Node> {
    node["status"]["capacity"] = node["status"]["allocatable"].clone();
    cluster.api.create("/api/v1/nodes", &node)?;
    // Admission taints every new node as not ready.
    let own_taints = json!({"spec": {"taints": node["spec"]["taints"]}});
    let path = format!("/api/v1/nodes/{}", text(&node["metadata"]["name"]));
    Ok(serde_json::from_value(cluster.api.patch(&path, &own_taints)?)?)
}

/// Adds a node with plenty of room and these GPUs.
pub fn add(cluster: &Cluster, name: &str, status: &GpuNodeStatus) -> anyhow::Result<()> {
    publish_gpus(cluster, &create(cluster, node(name))?, status)
}

/// Publishes a node's GPUs as its plugin would.
pub fn publish_gpus(cluster: &Cluster, node: &Node, status: &GpuNodeStatus) -> anyhow::Result<()> {
    let api = &cluster.api;
    let name = node.name_any();
    let metadata = json!({"name": name, "labels": {"kubernetes.io/hostname": name, LABEL: "true"}});
    api.create(
        "/apis/tessera.dev/v1alpha1/gpunodes",
        &json!({"apiVersion": "tessera.dev/v1alpha1", "kind": "GpuNode", "metadata": metadata, "spec": {}}),
    )?;
    api.patch(&format!("/apis/tessera.dev/v1alpha1/gpunodes/{name}/status"), &json!({"status": status}))?;
    let layout = if status.partitionable {
        Layout::partitionable(text(&api.get("/version")?["minor"]).parse()?)
    } else {
        Layout::Plain
    };
    for mut slice in pool(node, status, layout, false, &BTreeSet::new()) {
        slice.metadata.labels.get_or_insert_default().insert(LABEL.into(), "true".into());
        api.create("/apis/resource.k8s.io/v1/resourceslices", &json!(slice))?;
    }
    Ok(())
}

/// Adds the nodes `hollow-N`, each with GPUs like those of the first real node.
pub fn add_copies(cluster: &Cluster, numbers: Range<u32>) -> anyhow::Result<()> {
    let model: GpuNodeStatus = serde_json::from_value(cluster.gpu_node(cluster.node())?)?;
    for number in numbers {
        let mut status = model.clone();
        for gpu in &mut status.gpus {
            gpu.uuid.replace_range(4..12, &format!("{number:08x}"));
        }
        add(cluster, &format!("hollow-{number}"), &status)?;
    }
    Ok(())
}

pub fn remove_all(cluster: &Cluster) -> anyhow::Result<()> {
    let kinds = [
        "/apis/resource.k8s.io/v1/resourceslices",
        "/apis/tessera.dev/v1alpha1/gpunodes",
        "/api/v1/nodes",
        heartbeat::LEASES,
    ];
    for kind in &kinds {
        cluster.api.delete(&format!("{kind}?labelSelector={LABEL}"))?;
    }
    Ok(())
}

/// The node selector that keeps a pod on hollow nodes.
pub fn selector() -> Value {
    json!({LABEL: "true"})
}
