//! Claims, and parts of pods that are merged into one.

use serde_json::{Value, json};
use tessera_allocator::requests::{share, slice, whole};
use tessera_api::names::CLASS_GPU;

pub const HOST: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";
/// The device names of a node's first GPUs.
pub const GPU_0: &str = "gpu-0000-10-00-0";
pub const GPU_1: &str = "gpu-0000-11-00-0";
pub const GPU_2: &str = "gpu-0000-12-00-0";

fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(fields), Value::Object(changes)) => {
            for (name, change) in changes {
                if change.is_null() {
                    fields.remove(&name);
                } else {
                    merge(fields.entry(name).or_insert(json!({})), change);
                }
            }
        }
        (target, patch) => *target = patch,
    }
}

/// Applies each part to those before it, as a JSON merge patch.
pub fn merged(parts: impl IntoIterator<Item = Value>) -> Value {
    let mut object = json!({});
    for part in parts {
        merge(&mut object, part);
    }
    object
}

pub fn small_share() -> Value {
    share(json!({"memory": "10Gi"}), &[])
}

pub fn small_slice() -> Value {
    slice("1g.10gb")
}

/// A claim for each kind of device.
pub fn each_kind() -> [Value; 3] {
    [whole(1), small_share(), small_slice()]
}

/// A claim for a whole GPU with a selector that only kube-scheduler can evaluate.
pub fn delegated_claim() -> Value {
    tessera_allocator::requests::request(CLASS_GPU, 1, &["isURL('https://example.com')"])
}

/// The GPU that a device is a part of.
pub fn gpu_of(device: &str) -> &str {
    &device[..GPU_0.len()]
}

pub fn spec(fields: Value) -> Value {
    json!({"spec": fields})
}

pub fn priority(value: i32) -> Value {
    spec(json!({"priority": value}))
}

pub fn requesting(resource: &str, amount: &str) -> Value {
    spec(json!({"containers": [{"name": "main", "resources": {"requests": {resource: amount}}}]}))
}

pub fn cpus(amount: &str) -> Value {
    requesting("cpu", amount)
}

pub fn host_port(port: u16) -> Value {
    spec(json!({"containers": [{"name": "main", "ports": [{"containerPort": port, "hostPort": port}]}]}))
}

pub fn only_on(node: &str) -> Value {
    spec(json!({"nodeSelector": {HOST: node}}))
}

pub fn app(name: &str) -> Value {
    json!({"metadata": {"labels": {"app": name}}})
}

pub fn annotated(name: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {name: value}}})
}

/// A claim other than the one of the pod's own name.
pub fn using_claim(name: &str) -> Value {
    spec(json!({"resourceClaims": [{"name": "gpu", "resourceClaimName": name}]}))
}

pub fn ending() -> Value {
    json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})
}

/// What kube-scheduler writes when it finds no node.
pub fn unschedulable(message: &str) -> Value {
    let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
    json!({"status": {"conditions": [condition]}})
}

/// A replica of the workload `web`, which is a Deployment, a StatefulSet or a DaemonSet.
pub fn replica(kind: &str, revision: &str) -> Value {
    let (kind, owner, label) = match kind {
        "Deployment" => ("ReplicaSet", format!("web-{revision}"), "pod-template-hash"),
        _ => (kind, "web".into(), "controller-revision-hash"),
    };
    let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": owner, "controller": true});
    json!({"metadata": {"labels": {"app": "web", label: revision}, "ownerReferences": [owner]}})
}

/// A term of pod affinity or anti-affinity.
pub fn term(app: &str, topology_key: &str) -> Value {
    json!({"topologyKey": topology_key, "labelSelector": {"matchLabels": {"app": app}}})
}

pub fn near(term: Value) -> Value {
    spec(json!({"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}))
}

pub fn away_from(term: Value) -> Value {
    spec(json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}))
}

pub fn preferring_node(node: &str) -> Value {
    let preference = json!({"matchExpressions": [{"key": HOST, "operator": "In", "values": [node]}]});
    let terms = json!([{"weight": 1, "preference": preference}]);
    spec(json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}}))
}

/// A hard spread of the app `web` with a skew of 1, unless `changes` say otherwise.
pub fn spread_over(topology_key: &str, changes: Value) -> Value {
    let rule = json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"});
    spec(json!({"topologySpreadConstraints": [merged([term("web", topology_key), rule, changes])]}))
}

pub fn mounting(claims: &[&str]) -> Value {
    let volumes = claims.iter().map(|claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}}));
    spec(json!({"volumes": Value::from_iter(volumes)}))
}

/// An available PersistentVolume of 10Gi.
pub fn volume(class: &str) -> Value {
    let spec = json!({"storageClassName": class, "capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"]});
    json!({"spec": spec, "status": {"phase": "Available"}})
}

pub fn local_volume(class: &str, node: &str) -> Value {
    let terms = json!([{"matchExpressions": [{"key": HOST, "operator": "In", "values": [node]}]}]);
    merged([volume(class), spec(json!({"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}))])
}

/// An unbound PersistentVolumeClaim for 10Gi.
pub fn volume_claim(class: &str) -> Value {
    let resources = json!({"requests": {"storage": "10Gi"}});
    spec(json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": resources}))
}

pub fn bound_to(volume: &str) -> Value {
    merged([volume_claim(""), spec(json!({"volumeName": volume})), annotated("pv.kubernetes.io/bind-completed", "yes")])
}
