//! Generated nodes.

use serde_json::{Value, json};

use super::dice::Dice;
use crate::cluster::hollow;

pub const HOST: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const REGION: &str = "topology.kubernetes.io/region";
pub const RACK: &str = "example.com/rack";
/// The label that every generated node has.
pub const GENERATED: &str = "example.com/generated";
pub const ZONES: [&str; 3] = ["a", "b", "c"];
pub const REGIONS: [&str; 2] = ["east", "west"];
pub const RACKS: [&str; 4] = ["1", "2", "3", "4"];
pub const TAINT_KEYS: [&str; 2] = ["dedicated", "maintenance"];
pub const TAINT_VALUES: [&str; 2] = ["training", "serving"];
pub const TAINT_EFFECTS: [&str; 3] = ["NoSchedule", "NoExecute", "PreferNoSchedule"];
pub const CORDON: &str = "node.kubernetes.io/unschedulable";
/// An extended resource.
pub const DONGLE: &str = "example.com/dongle";
pub const NIC_SPEEDS: [u32; 2] = [100, 400];

pub struct Node {
    pub name: String,
    pub object: Value,
    pub gpus: u32,
    pub nic_speeds: Vec<u32>,
}

fn allocatable(dice: &mut Dice) -> Value {
    let mut room = json!({
        "cpu": dice.between(12..=40).to_string(),
        "memory": format!("{}Gi", dice.between(24..=80)),
        "ephemeral-storage": format!("{}Gi", dice.between(20..=60)),
        "pods": dice.one(&["5", "8", "110", "110", "110"]),
    });
    if dice.chance(70) {
        room[DONGLE] = dice.between(0..=4).to_string().into();
    }
    if dice.chance(60) {
        room["hugepages-2Mi"] = "1Gi".into();
    }
    room
}

/// `gpus` may be 0.
pub fn generate(dice: &mut Dice, name: String, gpus: u32) -> Node {
    let mut object = hollow::node(&name);
    object["metadata"]["labels"][GENERATED] = "true".into();
    for (key, values, percent) in [(ZONE, &ZONES[..], 85), (REGION, &REGIONS, 50), (RACK, &RACKS, 75)] {
        if dice.chance(percent) {
            object["metadata"]["labels"][key] = dice.one(values).into();
        }
    }
    let mut taints = Vec::new();
    for key in TAINT_KEYS {
        if dice.chance(16) {
            taints.push(json!({"key": key, "value": dice.one(&TAINT_VALUES), "effect": dice.one(&TAINT_EFFECTS)}));
        }
    }
    if dice.chance(10) {
        object["spec"]["unschedulable"] = true.into();
        // Kubernetes would add it, but at a moment of its own choosing.
        taints.push(json!({"key": CORDON, "effect": "NoSchedule"}));
    }
    object["spec"]["taints"] = taints.into();
    object["status"]["allocatable"] = allocatable(dice);
    Node { name, object, gpus, nic_speeds: dice.several(0..=3, |dice| dice.one(&NIC_SPEEDS)) }
}

/// The name of one of them.
pub fn any<'a>(dice: &mut Dice, nodes: &'a [Node]) -> &'a str {
    dice.one(&Vec::from_iter(nodes.iter().map(|node| node.name.as_str())))
}
