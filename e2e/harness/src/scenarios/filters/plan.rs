//! A generated cluster and the pods that are offered to it. All of it follows from the seed.

use serde_json::Value;

use super::dice::Dice;
use super::names::name;
use super::nodes::{self, Node};
use super::pods::{self, Resident};
use super::storage::Storage;

pub struct Plan {
    pub seed: u64,
    pub nodes: Vec<Node>,
    pub storage: Storage,
    pub residents: Vec<Resident>,
    pub offered: Vec<Value>,
}

impl Plan {
    pub fn generate(seed: u64, pod_count: usize) -> Plan {
        let dice = &mut Dice::new(seed);
        let mut nodes = Vec::new();
        for index in 0..dice.between(5..=7) {
            // The gate stays on a pod that asks for more than any node has, and kube-scheduler would never see it.
            let gpus = if index == 0 { 8 } else { dice.one(&[2, 4, 8, 8, 8]) };
            nodes.push(nodes::generate(dice, name(seed, &format!("gpu-{index}")), gpus));
        }
        let gpu_nodes = nodes.len();
        for index in 0..dice.between(0..=2) {
            nodes.push(nodes::generate(dice, name(seed, &format!("cpu-{index}")), 0));
        }
        let mut storage = Storage::generate(dice, seed, &nodes);
        let mut residents: Vec<Resident> = (0..dice.between(8..=14))
            .map(|index| pods::resident(dice, &name(seed, &format!("resident-{index}")), &nodes, &mut storage))
            .collect();
        pods::drop_repeated_ports(&mut residents);
        let offered = (0..pod_count)
            .map(|index| pods::offered(dice, &name(seed, &format!("pod-{index}")), &nodes[..gpu_nodes], &mut storage))
            .collect();
        Plan { seed, nodes, storage, residents, offered }
    }
}
