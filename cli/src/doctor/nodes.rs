//! Checks each GPU node, mostly by what its plugin reports.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::ListParams;
use tessera_api::gpunode::{
    CHECK_UNDESCRIBED, CORDONED, Check, Gpu, GpuNode, GpuNodeStatus, Level, NO_FABRIC, OCCUPIED,
};

use crate::cluster::{Cluster, list};
use crate::output::count;
use crate::{heartbeats, snapshot};

const GKE_ACCELERATOR: &str = "cloud.google.com/gke-accelerator";
/// Labels by which others say that a node has NVIDIA GPUs.
const GPU_LABELS: [&str; 5] = [
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
    "k8s.amazonaws.com/accelerator",
    GKE_ACCELERATOR,
    "karpenter.k8s.aws/instance-gpu-name",
];

/// GKE's autoscaler waits for `nvidia.com/gpu` on a GPU node that lacks this label.
const GKE_DRA: &str = "cloud.google.com/gke-nvidia-gpu-dra-driver";

fn of_gke(labels: &BTreeMap<String, String>) -> Option<Check> {
    if !labels.contains_key(GKE_ACCELERATOR) || labels.get(GKE_DRA).is_some_and(|value| value == "true") {
        return None;
    }
    let fix = format!("give its node pool the label {GKE_DRA}=true");
    Some(Check::warning("autoscaler", "GKE's autoscaler takes the node for unready, and may remove it", fix))
}

fn of_gpu(node: &str, index: usize, gpu: &Gpu) -> Option<Check> {
    match gpu.unhealthy.as_deref()? {
        // The plugin has a check of its own for an occupied GPU.
        OCCUPIED => None,
        CORDONED => Some(Check::warning(
            "health",
            format!("GPU {index} is cordoned"),
            format!("run `kubectl gpu uncordon {node} {index}`"),
        )),
        NO_FABRIC => Some(Check::error(
            "health",
            format!("GPU {index}: {NO_FABRIC}"),
            "start nvidia-fabricmanager on the node, in the driver's version",
        )),
        why => Some(Check::error(
            "health",
            format!("GPU {index}: {why}"),
            format!("run `kubectl gpu drain {node} {index}`, reset the GPU, and uncordon it"),
        )),
    }
}

fn of_node(name: &str, status: &GpuNodeStatus, heartbeat_expired: bool) -> Vec<Check> {
    let (message, fix) = status.problem();
    let mut checks = vec![match status.driver.version.as_str() {
        "" if status.driver_is_released() => Check::warning("driver", message, "uncordon the node"),
        "" => Check::error("driver", message, fix.unwrap_or("see the plugin's log")),
        version => Check::ok("driver", format!("{version}, for CUDA up to {}", status.driver.cuda_version)),
    }];
    if heartbeat_expired && !status.is_withdrawn() {
        checks.push(Check::error(
            "heartbeat",
            "the plugin has stopped reporting",
            "check that the node is up and that its plugin's pod runs",
        ));
    }
    checks.extend(status.slices_refusal().map(|refusal| Check::error("slices", refusal.message, refusal.fix)));
    let of_gpus = Vec::from_iter(status.gpus.iter().enumerate().filter_map(|(index, gpu)| of_gpu(name, index, gpu)));
    if !of_gpus.is_empty() {
        checks.extend(of_gpus);
    } else if !status.driver.version.is_empty() {
        checks.push(match status.gpus.len() {
            0 if status.check(CHECK_UNDESCRIBED).is_some() => {
                Check::error("health", "no GPU could be described", "see the other findings for this node")
            }
            0 => {
                Check::error("health", "the driver finds no GPU", "run nvidia-smi on the node, and see its kernel log")
            }
            gpus => Check::ok("health", format!("{} with no fault", count(gpus, "GPU"))),
        });
    }
    checks.extend(status.checks.iter().filter(|check| !check.is_state()).cloned());
    checks
}

/// The nodes that have a plugin and no error.
pub fn usable(checks: &[(String, Check)]) -> BTreeSet<String> {
    let nodes_with = |test: fn(&Check) -> bool| {
        BTreeSet::from_iter(checks.iter().filter(|(_, check)| test(check)).map(|(node, _)| node.clone()))
    };
    let with_driver = nodes_with(|check| check.name == "driver" && check.level == Level::Ok);
    let with_error = nodes_with(|check| check.level == Level::Error && check.name != "health");
    &with_driver - &with_error
}

/// What a Node's labels say.
struct LabelledNode {
    name: String,
    has_gpus: bool,
    autoscaler_check: Option<Check>,
}

impl LabelledNode {
    fn of(node: &Node) -> LabelledNode {
        let has_gpus = GPU_LABELS.iter().any(|key| node.labels().get(*key).is_some_and(|value| value != "false"));
        LabelledNode { name: node.name_any(), has_gpus, autoscaler_check: of_gke(node.labels()) }
    }
}

/// A finding for the cluster if it has no GPU node, and those of each node.
pub async fn check(cluster: &Cluster, only: &[String]) -> anyhow::Result<(Option<Check>, Vec<(String, Check)>)> {
    let node_api = cluster.all();
    let gpu_node_api = cluster.all();
    let name_if_unowned = |gpu_node: GpuNode| gpu_node.owner_references().is_empty().then(|| gpu_node.name_any());
    let (statuses, expired, unowned, nodes) = tokio::try_join!(
        snapshot::statuses(cluster),
        heartbeats::expired_nodes(cluster),
        list(&gpu_node_api, ListParams::default(), name_if_unowned),
        list(&node_api, ListParams::default(), |node: Node| Some(LabelledNode::of(&node)))
    )?;
    let is_in_cluster = |name: &String| nodes.iter().any(|node| node.name == *name);
    for name in only {
        ensure!(is_in_cluster(name), "there is no node {name}; see `kubectl get nodes`");
    }
    let mut checks = Vec::new();
    if only.is_empty() {
        for name in unowned.into_iter().filter(|name| !is_in_cluster(name)) {
            let fix = "if it will not come back, run `kubectl delete gpunode NODE`";
            checks.push((name, Check::warning("settings", "they are kept for a node that is not in the cluster", fix)));
        }
    }
    for LabelledNode { name, has_gpus, autoscaler_check } in nodes {
        if !only.is_empty() && !only.contains(&name) {
            continue;
        }
        let found = match statuses.get(&name) {
            Some(status) => {
                of_node(&name, status, expired.contains(&name)).into_iter().chain(autoscaler_check).collect()
            }
            None if has_gpus || !only.is_empty() => {
                vec![Check::warning(
                    "plugin",
                    "no plugin reports GPUs",
                    "unless another driver serves the node, check kubeletPlugin.nodeSelector and kubeletPlugin.kubeletDir",
                )]
            }
            None => Vec::new(),
        };
        checks.extend(found.into_iter().map(|check| (name.clone(), check)));
    }
    if statuses.is_empty() {
        let fix = "add a GPU node, or check kubeletPlugin.nodeSelector and kubeletPlugin.kubeletDir";
        return Ok((Some(Check::warning("nodes", "no node reports GPUs", fix)), checks));
    }
    Ok((None, checks))
}

#[cfg(test)]
mod tests {
    use tessera_api::fixtures::h100_node;
    use tessera_api::gpunode::{CHECK_DRIVER_RELEASED, CHECK_MIG};

    use super::*;

    #[test]
    fn a_state_is_shown_once_whatever_its_words() {
        let problems = |status: GpuNodeStatus| {
            let checks = of_node("n", &status, false).into_iter().filter(|check| check.level != Level::Ok);
            Vec::from_iter(checks.map(|check| format!("{:?} {}: {}", check.level, check.name, check.message)))
        };
        let released = vec![Check::warning(CHECK_DRIVER_RELEASED, "let go", "uncordon")];
        assert_eq!(problems(GpuNodeStatus { checks: released, ..Default::default() }), ["Warning driver: let go"]);
        let refused = vec![Check::slices_refused("denied")];
        assert_eq!(problems(GpuNodeStatus { checks: refused, ..h100_node("n", 1) }), ["Error slices: denied"]);
    }

    #[test]
    fn a_gke_node_needs_the_label_of_dra_pools() {
        let mut labels = BTreeMap::from([(GKE_ACCELERATOR.into(), "nvidia-l4".into())]);
        assert!(of_gke(&labels).unwrap().fix.contains(GKE_DRA));
        labels.insert(GKE_DRA.into(), "true".into());
        assert_eq!((of_gke(&labels), of_gke(&BTreeMap::new())), (None, None));
    }

    #[test]
    fn the_reason_for_no_slices_is_shown() {
        let mig = Check { fix: "switch it on".into(), ..Check::ok(CHECK_MIG, "the GPU has MIG off") };
        let status = GpuNodeStatus { checks: vec![mig.clone()], ..h100_node("n", 1) };
        assert!(of_node("n", &status, false).contains(&mig));
    }
}
