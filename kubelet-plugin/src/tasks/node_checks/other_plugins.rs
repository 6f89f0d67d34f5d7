//! Finds NVIDIA's device plugin, HAMi or NVIDIA's DRA driver handing out this node's GPUs, or pods that still have
//! GPUs from one of them.

use std::fs;
use std::os::unix::net::UnixStream;

use k8s_openapi::api::core::v1::Node;
use serde_json::Value;
use tessera_api::gpunode::Check;
use tessera_api::legacy;
use tessera_api::names::DRIVER;

use crate::host::cdi::NVIDIAS_SPECS;
use crate::host::driver::on_node;
use crate::settings::Settings;
use crate::state::node_objects::NodeObjects;
use crate::storage::names_in;

const NAME: &str = "competitor";
/// The kubelet keeps this here whatever its own folder is.
const DEVICE_CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";

/// The signs of another plugin on this node.
#[derive(Default)]
pub struct Traces {
    /// A socket of another DRA driver of our name that answers, or else one of its slices.
    dra_driver: Option<String>,
    /// A resource that a device plugin advertises.
    resource: Option<String>,
    /// How many pods and claims have GPUs from either.
    holders: usize,
}

impl Traces {
    /// Whether the kubelet must be left to the other driver.
    pub fn has_dra_driver(&self) -> bool {
        self.dra_driver.is_some()
    }
}

fn advertised(node: &Node) -> Option<String> {
    let mut allocatable = node.status.as_ref()?.allocatable.as_ref()?.iter();
    allocatable.find(|(name, amount)| legacy::is_device(name) && amount.0 != "0").map(|(name, _)| name.clone())
}

/// The UIDs of the pods to which the kubelet's checkpoint gives GPUs. It lists pods that have gone, too.
fn checkpointed(checkpoint: &[u8]) -> Vec<String> {
    let checkpoint: Value = serde_json::from_slice(checkpoint).unwrap_or_default();
    let entries = checkpoint["Data"]["PodDeviceEntries"].as_array().into_iter().flatten();
    let of_gpus = entries.filter(|entry| entry["ResourceName"].as_str().is_some_and(legacy::is_device));
    of_gpus.filter_map(|entry| Some(entry["PodUID"].as_str()?.to_owned())).collect()
}

pub fn find_traces(settings: &Settings, objects: &NodeObjects) -> Traces {
    let registry = settings.kubelet_dir.join("plugins_registry");
    let answers =
        |name: &String| name.starts_with(&format!("{DRIVER}-")) && UnixStream::connect(registry.join(name)).is_ok();
    let socket = names_in(&registry).into_iter().find(answers).map(|name| format!("socket {name}"));
    let checkpoint =
        on_node(&settings.host, DEVICE_CHECKPOINT).and_then(|file| fs::read(file).ok()).unwrap_or_default();
    let pods =
        on_node(&settings.host, settings.kubelet_dir.join("pods")).map(|folder| names_in(&folder)).unwrap_or_default();
    let listed = checkpointed(&checkpoint);
    let specs = names_in(&settings.cdi_dir);
    Traces {
        dra_driver: socket.or(objects.foreign_slices.first().map(|name| format!("ResourceSlice {name}"))),
        resource: objects.node.as_deref().and_then(advertised),
        holders: pods.iter().filter(|uid| listed.contains(uid)).count()
            + specs.iter().filter(|name| name.starts_with(NVIDIAS_SPECS)).count(),
    }
}

pub fn check(traces: &Traces) -> Check {
    let remove = "take it off this node, or keep Tessera off with kubeletPlugin.nodeSelector";
    match traces {
        Traces { dra_driver: Some(trace), .. } => {
            Check::error(NAME, format!("NVIDIA's DRA driver hands out this node's GPUs ({trace})"), remove)
        }
        Traces { resource: Some(name), .. } => {
            Check::error(NAME, format!("a device plugin hands out this node's GPUs as {name}"), remove)
        }
        Traces { holders: 1.., .. } => Check::error(
            NAME,
            format!("{} pods or claims still have GPUs from another plugin", traces.holders),
            format!("drain the node, and remove any {NVIDIAS_SPECS}* that stays in its CDI folder"),
        ),
        _ => Check::ok(NAME, "no other plugin hands out the GPUs"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_gpus_that_are_on_offer_or_in_use_count() {
        let node = |allocatable| serde_json::from_value(json!({"status": {"allocatable": allocatable}})).unwrap();
        assert_eq!(advertised(&node(json!({"nvidia.com/gpu": "0", "nvidia.com/mlnxnics": "4"}))), None);
        assert_eq!(advertised(&node(json!({"nvidia.com/mig-1g.10gb": "7"}))).unwrap(), "nvidia.com/mig-1g.10gb");
        let entries =
            json!([{"PodUID": "a", "ResourceName": "nvidia.com/gpu"}, {"PodUID": "b", "ResourceName": "rdma/hca"}]);
        assert_eq!(checkpointed(json!({"Data": {"PodDeviceEntries": entries}}).to_string().as_bytes()), ["a"]);
    }
}
