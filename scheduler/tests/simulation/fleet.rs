//! The nodes, and what fits on them. This repeats none of Tessera's code, since the checker judges that by it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Node, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm};
use k8s_openapi::api::resource::v1::{
    AllocationResult, DeviceAllocationResult, DeviceRequestAllocationResult, ResourceSlice,
};
use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::json;
use tessera_api::device_id::{Part, Share, Strategy};
use tessera_api::fixtures::h100_node;
use tessera_api::gpunode::{Gpu, GpuNodeStatus};
use tessera_api::names::DRIVER;
use tessera_api::slices::{Layout, pool};
use tessera_scheduler::Key;

use crate::workload::Ask;

pub const HOST: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const ZONES: [&str; 2] = ["east", "west"];

pub struct Machine {
    pub name: String,
    pub zone: &'static str,
    pub cpus: u32,
    pub gpus: GpuNodeStatus,
    pub node: Node,
    pub slices: Vec<ResourceSlice>,
}

impl Machine {
    pub fn key(&self) -> Key {
        Key::new("", &self.name)
    }
}

pub fn machines(random: &mut StdRng) -> Vec<Machine> {
    let machines = (0..random.random_range(2..=9)).map(|number| {
        let name = format!("node-{number}");
        let zone = ZONES[number % ZONES.len()];
        let gpus = h100_node(&name, 1 << random.random_range(0..=3));
        let cpus = gpus.gpus.len() as u32 * random.random_range(4..=16);
        let node = serde_json::from_value(json!({
            "metadata": {"name": name, "labels": {HOST: name, ZONE: zone}},
            "status": {"allocatable": {"cpu": cpus.to_string(), "memory": "1Ti", "pods": "250"}},
        }));
        let node: Node = node.expect("a node");
        let slices = pool(&node, &gpus, Layout::Plain, false, &BTreeSet::new());
        Machine { name, zone, cpus, gpus, node, slices }
    });
    machines.collect()
}

/// Whether these parts of one GPU can all be in use at once.
pub fn can_coexist(gpu: &Gpu, parts: &[Part]) -> bool {
    let mut memory_slices = BTreeSet::new();
    let mut shares = Vec::new();
    for part in parts {
        match *part {
            Part::Slice { profile, start } => {
                let profile = gpu.mig.as_ref().and_then(|mig| mig.profile(profile)).expect("a profile of the GPU");
                let is_free = (start..start + profile.memory_slices).all(|slice| memory_slices.insert(slice));
                if !is_free || !profile.starts.contains(&start) {
                    return false;
                }
            }
            Part::Share(share) => shares.push(share),
            _ => return parts.len() == 1,
        }
    }
    (shares.is_empty() || memory_slices.is_empty())
        && shares.iter().all(|share| share.strategy == shares[0].strategy)
        && shares.iter().map(|share| share.memory_mib).sum::<u32>() <= gpu.usable_mib
}

/// The parts of a GPU that could each serve one device of the request.
pub fn candidates(gpu: &Gpu, ask: Ask) -> Vec<Part> {
    match ask {
        Ask::Whole(_) => vec![Part::Whole],
        Ask::Share(gib) => vec![Part::Share(Share { strategy: Strategy::Mps, memory_mib: gib << 10, compute: 0 })],
        Ask::Slice(name) => {
            let profiles = gpu.mig.iter().flat_map(|mig| &mig.profiles).filter(|profile| profile.name == name);
            let placed = profiles.flat_map(|profile| profile.starts.iter().map(|start| (profile.id, *start)));
            placed.map(|(profile, start)| Part::Slice { profile, start }).collect()
        }
    }
}

/// Whether the GPUs, each with what is taken of it, have room for all requests. It tries every way.
pub fn has_room(gpus: &mut [(&Gpu, Vec<Part>)], asks: &[Ask]) -> bool {
    let Some((ask, rest)) = asks.split_first() else { return true };
    if let Ask::Whole(count) = *ask {
        gpus.sort_by_key(|(_, taken)| taken.len());
        let count = count as usize;
        return gpus.get(count - 1).is_some_and(|(_, taken)| taken.is_empty()) && has_room(&mut gpus[count..], rest);
    }
    (0..gpus.len()).any(|position| {
        candidates(gpus[position].0, *ask).into_iter().any(|part| {
            let mut gpus = gpus.to_vec();
            let (gpu, taken) = &mut gpus[position];
            taken.push(part);
            can_coexist(gpu, taken) && has_room(&mut gpus, rest)
        })
    })
}

pub fn whole_gpus(node: &str, gpus: &[&str]) -> AllocationResult {
    let results = gpus.iter().map(|gpu| DeviceRequestAllocationResult {
        request: "gpu".into(),
        driver: DRIVER.into(),
        pool: node.into(),
        device: (*gpu).into(),
        ..Default::default()
    });
    let by_name =
        NodeSelectorRequirement { key: "metadata.name".into(), operator: "In".into(), values: Some(vec![node.into()]) };
    let term = NodeSelectorTerm { match_fields: Some(vec![by_name]), match_expressions: None };
    AllocationResult {
        devices: Some(DeviceAllocationResult { results: Some(results.collect()), config: None }),
        node_selector: Some(NodeSelector { node_selector_terms: vec![term] }),
        ..Default::default()
    }
}
