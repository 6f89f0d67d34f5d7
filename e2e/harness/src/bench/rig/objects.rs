//! The rig's objects, as an API server would show them.

use serde_json::{Value, json};
use tessera_api::names::{CLAIM_FINALIZER, GATE};

use crate::bench::mix::storage::{DISK_DRIVER, VolumeClaim};
use crate::bench::mix::{Owner, Replica, ZONE_LABEL};
use crate::cluster::hollow;

pub const NAMESPACE: &str = "machine-learning";

pub enum Stage<'a> {
    Gated,
    Ungated,
    /// On this node.
    Running(&'a str),
}

fn pod_uid(pod: &Replica) -> String {
    format!("00000000-0000-4000-8000-{:012}", pod.number)
}

/// With as many labels as a cloud's nodes have.
pub fn node(name: &str, zone: &str) -> Value {
    let mut node = hollow::node(name);
    node["status"]["allocatable"]["pods"] = "110".into();
    node["metadata"]["labels"][ZONE_LABEL] = zone.into();
    for label in 0..20 {
        node["metadata"]["labels"][format!("example.com/label-{label}")] = name.into();
    }
    node
}

pub fn pod(replica: &Replica, stage: Stage) -> Value {
    let mut pod = replica.pod();
    pod["metadata"]["namespace"] = NAMESPACE.into();
    pod["metadata"]["uid"] = pod_uid(replica).into();
    if let Some(Owner { api_version, kind, name }) = replica.owner() {
        pod["metadata"]["ownerReferences"] =
            json!([{"apiVersion": api_version, "kind": kind, "name": name, "uid": name, "controller": true}]);
    }
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": replica.name()}]);
    pod["status"]["phase"] = "Pending".into();
    match stage {
        Stage::Gated => pod["spec"]["schedulingGates"] = json!([{"name": GATE}]),
        Stage::Ungated => {}
        Stage::Running(node) => {
            pod["spec"]["nodeName"] = node.into();
            pod["status"] = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
        }
    }
    pod
}

/// It has its pod's name.
pub fn claim(pod: &Replica) -> Value {
    let uid = format!("00000000-0000-4000-9000-{:012}", pod.number);
    json!({"metadata": {"namespace": NAMESPACE, "name": pod.name(), "uid": uid}, "spec": {"devices": pod.kind.devices()}})
}

pub fn allocated_claim(pod: &Replica, allocation: Value) -> Value {
    let mut claim = claim(pod);
    claim["metadata"]["finalizers"] = json!([CLAIM_FINALIZER]);
    claim["status"]["allocation"] = allocation;
    claim["status"]["reservedFor"] = json!([{"resource": "pods", "name": pod.name(), "uid": pod_uid(pod)}]);
    claim
}

pub fn volume_claim(claim: &VolumeClaim) -> Value {
    let mut object = claim.object();
    object["metadata"]["namespace"] = NAMESPACE.into();
    object
}

pub fn bound_volume_claim(claim: &VolumeClaim) -> Value {
    let mut object = volume_claim(claim);
    object["metadata"]["annotations"]["pv.kubernetes.io/bind-completed"] = "yes".into();
    object["spec"]["volumeName"] = claim.volume_name().into();
    object["status"]["phase"] = "Bound".into();
    object
}

pub fn bound_volume(claim: &VolumeClaim) -> Value {
    let mut volume = claim.volume(NAMESPACE);
    volume["status"]["phase"] = "Bound".into();
    volume
}

/// It has its volume's name.
pub fn attachment(claim: &VolumeClaim, node: &str) -> Value {
    let name = claim.volume_name();
    let spec = json!({"attacher": DISK_DRIVER, "nodeName": node, "source": {"persistentVolumeName": name}});
    json!({"metadata": {"name": name}, "spec": spec})
}
