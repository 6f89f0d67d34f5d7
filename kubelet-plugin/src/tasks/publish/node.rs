//! The labels and annotations that the plugin keeps on its Node. One that someone else set is left alone.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tessera_api::cuda::Cuda;
use tessera_api::gpunode::GpuNodeStatus;
use tessera_api::names::{LABEL_CUDA, PLUGIN};

/// To these autoscalers, a node whose GPUs carry only unpublished pieces looks unused.
const KEEP: [&str; 2] = ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];

/// Labels or annotations.
type Metadata = BTreeMap<String, String>;

fn label_value(text: &str) -> String {
    let legal = text
        .replace(' ', "-")
        .replace(|character: char| !character.is_ascii_alphanumeric() && !"-_.".contains(character), "");
    legal[..legal.len().min(63)].trim_matches(['-', '_', '.']).into()
}

/// The node's labels. Those of NVIDIA's feature discovery, if they are wanted, describe the first GPU.
pub fn labels(status: &GpuNodeStatus, with_nvidias_labels: bool) -> Metadata {
    let mut labels = Metadata::from_iter(
        Cuda::parse(&status.driver.cuda_version).map(|cuda| (LABEL_CUDA.into(), cuda.0.to_string())),
    );
    if with_nvidias_labels && let Some(gpu) = status.gpus.first() {
        let (major, minor) = gpu.compute_capability.split_once('.').unwrap_or_default();
        for (name, value) in [
            ("present", "true"),
            ("product", &gpu.product_name),
            ("memory", &gpu.memory_mib.to_string()),
            ("count", &status.gpus.len().to_string()),
            ("family", &gpu.architecture.to_lowercase()),
            ("compute.major", major),
            ("compute.minor", minor),
        ] {
            labels.insert(format!("nvidia.com/gpu.{name}"), label_value(value));
        }
    }
    labels
}

/// The metadata to apply, unless the node has it already.
fn change(node: &Node, labels: Metadata, keep: bool) -> Option<Value> {
    let applied = node.managed_fields().iter().find(|entry| entry.manager.as_deref() == Some(PLUGIN));
    let owned =
        applied.and_then(|entry| entry.fields_v1.as_ref()).map_or(&Value::Null, |fields| &fields.0["f:metadata"]);
    let mut annotations = Metadata::new();
    if keep {
        annotations.extend(KEEP.map(|key| (key.into(), "true".into())));
    }
    let mut metadata = json!({});
    let mut differs = false;
    for (field, mut wanted, present) in
        [("labels", labels, node.labels()), ("annotations", annotations, node.annotations())]
    {
        let is_ours = |key: &String| !owned[format!("f:{field}")][format!("f:{key}")].is_null();
        wanted.retain(|key, _| is_ours(key) || !present.contains_key(key));
        differs |= !wanted.iter().eq(present.iter().filter(|(key, _)| is_ours(key)));
        if !wanted.is_empty() {
            metadata[field] = json!(wanted);
        }
    }
    differs.then_some(metadata)
}

/// `keep` says whether autoscalers must keep the node.
pub async fn sync(client: &Client, node: &Node, labels: Metadata, keep: bool) -> kube::Result<()> {
    let Some(metadata) = change(node, labels, keep) else { return Ok(()) };
    let patch = Patch::Apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}));
    Api::<Node>::all(client.clone()).patch_metadata(&node.name_any(), &PatchParams::apply(PLUGIN), &patch).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use tessera_api::fixtures::h100_node;

    use super::*;

    #[test]
    fn marks_that_others_set_are_left_and_our_own_are_taken_back() {
        let owned = json!({"f:metadata": {"f:annotations": {format!("f:{}", KEEP[1]): {}}}});
        let node = json!({"metadata": {
            "labels": {"nvidia.com/gpu.count": "1"},
            "annotations": {KEEP[0]: "true", KEEP[1]: "true"},
            "managedFields": [{"manager": PLUGIN, "fieldsV1": owned}],
        }});
        let node = serde_json::from_value(node).unwrap();
        assert_eq!(
            (change(&node, Metadata::new(), true), change(&node, Metadata::new(), false)),
            (None, Some(json!({})))
        );
        let labels = change(&node, labels(&h100_node("n", 8), true), true).unwrap()["labels"].take();
        assert_eq!(
            (&labels["nvidia.com/gpu.product"], &labels[LABEL_CUDA]),
            (&json!("NVIDIA-H100-80GB-HBM3"), &json!("13000"))
        );
        assert!(labels["nvidia.com/gpu.count"].is_null());
    }
}
