//! Nodes with GPUs and no kubelet. They have no `kubernetes.io/os` label, so none of Tessera's pods goes there.

use std::collections::BTreeSet;
use std::ops::Range;

use serde_json::json;
use tessera_api::gpunode::GpuNodeStatus;
use tessera_api::slices::{Layout, pool};

use crate::cluster::{Cluster, text};

const LABEL: &str = "tessera.dev/hollow";

/// Adds a node whose GPUs are published as its plugin would publish them.
pub fn add(cluster: &Cluster, name: &str, status: &GpuNodeStatus) -> anyhow::Result<()> {
    let api = &cluster.api;
    let metadata = json!({"name": name, "labels": {"kubernetes.io/hostname": name, LABEL: "true"}});
    let room = json!({"cpu": "192", "memory": "2Ti", "pods": "250"});
    let conditions = json!([{"type": "Ready", "status": "True"}]);
    api.create(
        "/api/v1/nodes",
        &json!({"metadata": metadata, "status": {"capacity": room, "allocatable": room, "conditions": conditions}}),
    )?;
    let node =
        serde_json::from_value(api.patch(&format!("/api/v1/nodes/{name}"), &json!({"spec": {"taints": null}}))?)?;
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
    for mut slice in pool(&node, status, layout, false, &BTreeSet::new()) {
        slice.metadata.labels.get_or_insert_default().insert(LABEL.into(), "true".into());
        api.create("/apis/resource.k8s.io/v1/resourceslices", &json!(slice))?;
    }
    Ok(())
}

/// Adds the nodes `hollow-N`, each with GPUs like those of the first real node.
pub fn add_copies(cluster: &Cluster, numbers: Range<u32>) -> anyhow::Result<()> {
    let model: GpuNodeStatus = serde_json::from_value(cluster.gpu_node(cluster.node())?)?;
    numbers.into_iter().try_for_each(|number| {
        let mut status = model.clone();
        status.gpus.iter_mut().for_each(|gpu| gpu.uuid.replace_range(4..12, &format!("{number:08x}")));
        add(cluster, &format!("hollow-{number}"), &status)
    })
}

pub fn remove_all(cluster: &Cluster) -> anyhow::Result<()> {
    let kinds = ["/apis/resource.k8s.io/v1/resourceslices", "/apis/tessera.dev/v1alpha1/gpunodes", "/api/v1/nodes"];
    kinds.iter().try_for_each(|kind| cluster.api.delete(&format!("{kind}?labelSelector={LABEL}")))
}

/// The node selector that keeps a pod on hollow nodes.
pub fn selector() -> serde_json::Value {
    json!({LABEL: "true"})
}
