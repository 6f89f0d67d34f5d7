//! Generated pods: those that are bound from the start, and those that are offered.

use std::collections::HashSet;

use serde_json::{Value, json};
use tessera_allocator::requests::whole;

use super::dice::Dice;
use super::names::NAMESPACES;
use super::nodes::{self, DONGLE, GENERATED, NIC_SPEEDS, Node};
use super::rules::{self, APPS, PREFERRED, REQUIRED};
use super::storage::Storage;
use crate::cluster::text;
use crate::images::WORKLOAD;
use crate::workloads::nics;

/// A pod that has no claims and is bound when it is created.
pub struct Resident {
    pub pod: Value,
    pub state: State,
}

/// Each is counted by some filters and not by others.
#[derive(Clone, Copy)]
pub enum State {
    Plain,
    Terminating,
    Succeeded,
    /// It has been asked to shrink, and still has more CPU than its spec says.
    Shrinking,
}

/// The claim templates that each namespace has, by name.
pub fn templates() -> Vec<(String, Value)> {
    let mut templates = Vec::from([1, 2, 4].map(|count| (format!("gpus-{count}"), whole(count))));
    for count in [1, 2] {
        for speed in NIC_SPEEDS {
            templates.push((format!("nics-{count}-{speed}"), json!({"requests": [nics::request(count, speed)]})));
        }
    }
    templates
}

/// `namespace/name`.
pub fn full_name(pod: &Value) -> String {
    format!("{}/{}", text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]))
}

/// A container that asks for at most `cpus` CPUs.
fn container(dice: &mut Dice, name: &str, cpus: u32) -> Value {
    let mut resources = json!({});
    if dice.chance(80) {
        resources["requests"]["cpu"] = format!("{}m", dice.between(0..=cpus * 4) * 250).into();
    }
    resources["requests"]["memory"] = format!("{}Mi", dice.between(1..=cpus * 4) * 512).into();
    if dice.chance(10) {
        resources["requests"]["ephemeral-storage"] = format!("{}Gi", dice.between(5..=35)).into();
    }
    if dice.chance(5) {
        resources["limits"][DONGLE] = dice.between(0..=2).to_string().into();
    }
    json!({"name": name, "image": WORKLOAD, "resources": resources})
}

fn host_port(dice: &mut Dice) -> Value {
    json!([{
        "containerPort": 80,
        "hostPort": dice.one(&[8080, 8080, 8080, 9090]),
        "protocol": dice.one(&[None, None, Some("TCP"), Some("UDP")]),
        "hostIP": dice.one(&[None, None, Some("0.0.0.0"), Some("127.0.0.1"), Some("127.0.0.2")]),
    }])
}

/// Init containers and sidecars, in either order. With the main container they ask for at most 10 CPUs.
fn init_containers(dice: &mut Dice) -> Vec<Value> {
    let mut containers = Vec::new();
    if dice.chance(20) {
        containers.push(container(dice, "setup", 8));
    }
    if dice.chance(20) {
        let mut sidecar = container(dice, "sidecar", 2);
        sidecar["restartPolicy"] = "Always".into();
        containers.push(sidecar);
    }
    if dice.chance(50) {
        containers.reverse();
    }
    for container in &mut containers {
        if dice.chance(20) {
            container["ports"] = host_port(dice);
        }
    }
    containers
}

/// What residents and offered pods have in common: labels, containers and resources.
fn base(dice: &mut Dice, name: &str) -> Value {
    // Most pods share a namespace, or they would seldom meet each other's selectors.
    let namespace = if dice.chance(55) { NAMESPACES[0].0 } else { dice.one(&NAMESPACES).0 };
    let mut labels = json!({"app": dice.one(&APPS)});
    if dice.chance(80) {
        labels["version"] = dice.one(&["old", "new"]).into();
    }
    let mut spec = json!({
        "containers": [container(dice, "main", 2)],
        "initContainers": init_containers(dice),
        "automountServiceAccountToken": false,
    });
    if dice.chance(8) {
        spec["resources"] = json!({"requests": {"cpu": dice.between(10..=20).to_string()}});
    } else if dice.chance(6) {
        spec["containers"][0]["resources"]["limits"]["hugepages-2Mi"] = dice.one(&["512Mi", "1Gi"]).into();
    }
    json!({"metadata": {"name": name, "namespace": namespace, "labels": labels}, "spec": spec})
}

pub fn resident(dice: &mut Dice, name: &str, nodes: &[Node], storage: &mut Storage) -> Resident {
    let mut pod = base(dice, name);
    let app = text(&pod["metadata"]["labels"]["app"]).to_owned();
    let namespace = text(&pod["metadata"]["namespace"]).to_owned();
    let spec = &mut pod["spec"];
    spec["nodeName"] = nodes::any(dice, nodes).into();
    spec["tolerations"] = json!([{"operator": "Exists"}]);
    if dice.chance(50) {
        spec["containers"][0]["ports"] = host_port(dice);
    }
    if dice.chance(20) {
        spec["affinity"]["podAntiAffinity"][REQUIRED] = json!([rules::pod_term(dice, &app)]);
    }
    if dice.chance(60) {
        spec["volumes"] = storage.volumes_in_use(dice, &namespace, nodes);
    }
    let unusual = dice.one(&[State::Terminating, State::Succeeded, State::Shrinking]);
    Resident { pod, state: if dice.chance(35) { unusual } else { State::Plain } }
}

/// Leaves each host port of a node to one resident, as a kubelet would. kube-scheduler keeps a node's ports as a set, so
/// the end of either of two such pods would free the port.
pub fn drop_repeated_ports(residents: &mut [Resident]) {
    let mut taken = HashSet::new();
    for resident in residents {
        let spec = &mut resident.pod["spec"];
        let node = text(&spec["nodeName"]).to_owned();
        for list in ["containers", "initContainers"] {
            for container in spec[list].as_array_mut().into_iter().flatten() {
                let Some(port) = container["ports"][0]["hostPort"].as_u64() else { continue };
                let is_first = taken.insert((node.clone(), port));
                if !is_first {
                    container["ports"] = Value::Null;
                }
            }
        }
    }
}

fn claims(dice: &mut Dice) -> Vec<Value> {
    let gpus = format!("gpus-{}", dice.one(&[1, 1, 1, 1, 1, 1, 2, 2, 4]));
    let mut claims = vec![json!({"name": "gpu", "resourceClaimTemplateName": gpus})];
    if dice.chance(12) {
        let nics = format!("nics-{}-{}", dice.one(&[1, 1, 2]), dice.one(&NIC_SPEEDS));
        claims.push(json!({"name": "nic", "resourceClaimTemplateName": nics}));
    }
    claims
}

fn affinity(dice: &mut Dice, app: &str, nodes: &[Node]) -> Value {
    let mut affinity = json!({});
    // Where a pod has few nodes to choose from, a wrong verdict on one of them shows.
    if dice.chance(55) {
        let terms = dice.several(1..=2, |dice| rules::one_node_term(dice, nodes));
        affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] = terms.into();
    } else if dice.chance(35) {
        affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] = dice.several(1..=2, rules::node_term).into();
    }
    if dice.chance(10) {
        affinity["nodeAffinity"][PREFERRED] = json!([{"weight": 50, "preference": rules::node_term(dice)}]);
    }
    for kind in ["podAffinity", "podAntiAffinity"] {
        if dice.chance(14) {
            affinity[kind][REQUIRED] = dice.several(1..=2, |dice| rules::pod_term(dice, app)).into();
        }
        if dice.chance(8) {
            affinity[kind][PREFERRED] = json!([{"weight": 50, "podAffinityTerm": rules::pod_term(dice, app)}]);
        }
    }
    affinity
}

/// A pod that asks for whole GPUs, which kube-scheduler can allocate without help.
pub fn offered(dice: &mut Dice, name: &str, nodes: &[Node], storage: &mut Storage) -> Value {
    let mut pod = base(dice, name);
    let app = text(&pod["metadata"]["labels"]["app"]).to_owned();
    let namespace = text(&pod["metadata"]["namespace"]).to_owned();
    let spec = &mut pod["spec"];
    let claims = claims(dice);
    spec["containers"][0]["resources"]["claims"] = claims.iter().map(|claim| json!({"name": claim["name"]})).collect();
    spec["resourceClaims"] = claims.into();
    spec["nodeSelector"] = json!({GENERATED: "true"});
    spec["tolerations"] = dice.several(0..=3, rules::toleration).into();
    spec["affinity"] = affinity(dice, &app, nodes);
    if dice.chance(30) {
        spec["topologySpreadConstraints"] = rules::spread(dice, &app);
    }
    if dice.chance(16) {
        spec["containers"][0]["ports"] = host_port(dice);
    }
    if dice.chance(42) {
        spec["volumes"] = storage.volumes(dice, &namespace, nodes);
    }
    pod
}
