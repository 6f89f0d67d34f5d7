//! Places pods one at a time. None leaves, none moves and none is retried.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::ensure;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde::Serialize;
use serde_json::json;
use tessera_allocator::policy::{self, Shape};
use tessera_allocator::{Allocator, Catalog, PodRequest, requests};
use tessera_api::device_id::gpu_name;
use tessera_api::gpunode::{Gpu, GpuNodeStatus, Use};
use tessera_api::names::CLASS_GPU;

use super::Policy;
use super::trace::{Node, Pod};

const MAX_PODS: usize = 5_000_000;
/// The trace counts in thousandths of a GPU, so each GPU is given that many MiB.
const MILLI: u32 = 1000;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    policy: Policy,
    nodes: usize,
    gpus: u64,
    pods: usize,
    placed_pods: usize,
    requested_gpus: f64,
    allocated_gpus: f64,
    allocated_percent: f64,
    /// How many pods found no place, by what they asked for.
    unplaced: BTreeMap<&'static str, usize>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { nodes, gpus, pods, placed_pods, requested_gpus, allocated_gpus, allocated_percent, .. } = self;
        writeln!(f, "Fleet:      {nodes} nodes, {gpus} GPUs")?;
        writeln!(f, "Requested:  {requested_gpus:.2} GPUs by {pods} pods")?;
        writeln!(f, "Allocated:  {allocated_gpus:.2} GPUs ({allocated_percent:.2}%) to {placed_pods} pods")?;
        for (kind, count) in &self.unplaced {
            writeln!(f, "Unplaced:   {count} pods with {kind}")?;
        }
        Ok(())
    }
}

pub struct PlacedPod {
    pub name: String,
    pub node: String,
    /// The positions of its GPUs on the node, in order.
    pub gpus: Vec<usize>,
}

fn status(node: &Node) -> GpuNodeStatus {
    let gpu = |index| {
        let pci_bus_id = format!("0000:{index:02x}:00.0");
        Gpu {
            name: gpu_name(&pci_bus_id),
            pci_bus_id,
            product_name: if node.model.is_empty() { "unknown".into() } else { node.model.clone() },
            memory_mib: MILLI,
            usable_mib: MILLI,
            uses: vec![Use::Whole, Use::Mps],
            ..Default::default()
        }
    };
    GpuNodeStatus { gpus: (0..node.gpus).map(gpu).collect(), ..Default::default() }
}

fn request_of(pod: &Pod, catalog: &mut Catalog) -> anyhow::Result<PodRequest> {
    let selector = if pod.models.is_empty() { None } else { Some(requests::one_of("productName", &pod.models)) };
    let selectors = Vec::from_iter(selector.as_deref());
    let devices = match (pod.gpus, pod.milli) {
        (0, _) => None,
        (count, MILLI) => Some(requests::request(CLASS_GPU, count, &selectors)),
        (_, milli) => Some(requests::share(json!({"memory": format!("{milli}Mi")}), &selectors)),
    };
    let claim = devices.map(|devices| catalog.need(&devices.to_string(), None)).transpose()?;
    Ok(PodRequest { needs: Vec::from_iter(claim), resources: pod.resources, ..Default::default() })
}

/// The pods in random order, cut or filled with random draws to `target` thousandths. Each comes with the number of
/// times that it was drawn before.
fn inflate<'a>(pods: &'a [Pod], target: u64, rng: &mut StdRng) -> anyhow::Result<Vec<(&'a Pod, u32)>> {
    ensure!(pods.iter().any(|pod| pod.gpus > 0), "--load needs a pod that asks for a GPU");
    let mut order: Vec<usize> = (0..pods.len()).collect();
    order.shuffle(rng);
    let mut total = 0;
    let mut drawn = vec![0; pods.len()];
    let mut workload = Vec::new();
    for index in order.into_iter().chain(std::iter::repeat_with(|| rng.random_range(0..pods.len()))) {
        total += pods[index].total_milli();
        if total > target {
            break;
        }
        ensure!(workload.len() < MAX_PODS, "--load would take more than {MAX_PODS} pods; lower it");
        workload.push((&pods[index], drawn[index]));
        drawn[index] += 1;
    }
    Ok(workload)
}

/// Returns the report, and where each placed pod went.
pub fn replay(
    nodes: &[Node],
    pods: &[Pod],
    policy: Policy,
    load: Option<f64>,
    seed: u64,
) -> anyhow::Result<(Report, Vec<PlacedPod>)> {
    let gpus: u64 = nodes.iter().map(|node| u64::from(node.gpus)).sum();
    let mut rng = StdRng::seed_from_u64(seed);
    let mut order: Vec<&Node> = nodes.iter().collect();
    let workload = match load {
        Some(load) => inflate(pods, (load * gpus as f64 * f64::from(MILLI)) as u64, &mut rng)?,
        None => pods.iter().map(|pod| (pod, 0)).collect(),
    };
    // The trace's authors break ties between nodes at random. First fit is nothing but the file's order.
    if load.is_some() && policy != Policy::FirstFit {
        order.shuffle(&mut rng);
    }
    let shape = |pod: &Pod| Shape {
        cpu_millis: pod.resources.cpu_millis,
        gpus: pod.gpus,
        milli: pod.milli,
        models: pod.models.clone(),
        pods: 1,
    };
    let mut allocator = Allocator::new(match policy {
        Policy::Tessera => policy::Policy::Tessera,
        Policy::Spread => policy::Policy::Spread,
        Policy::FirstFit => policy::Policy::FirstFit,
        Policy::BestFit => policy::Policy::BestFit,
        Policy::Fgd => policy::Policy::Fgd(pods.iter().map(shape).collect()),
    });
    for node in order {
        allocator.fleet.set_gpus(&node.name, &status(node));
        allocator.fleet.update(&node.name, |added| added.facts.allocatable = node.resources);
    }

    let mut catalog = requests::standard_catalog();
    let mut placements = Vec::new();
    let mut unplaced = BTreeMap::new();
    let mut allocated = 0;
    for &(pod, repeat) in &workload {
        let request = request_of(pod, &mut catalog)?;
        let Some(placement) = allocator.place(&request, &[]) else {
            let kind = match (pod.gpus, pod.milli) {
                (0, _) => "no GPU",
                (1, MILLI) => "one GPU",
                (1, _) => "a share",
                _ => "several GPUs",
            };
            *unplaced.entry(kind).or_default() += 1;
            continue;
        };
        allocator.commit(&placement, &request);
        allocated += pod.total_milli();
        let mut indexes: Vec<usize> = placement.picks.iter().map(|pick| pick.gpu).collect();
        indexes.sort();
        let name = if repeat == 0 { pod.name.clone() } else { format!("{}-copy-{repeat}", pod.name) };
        placements.push(PlacedPod { name, node: placement.node, gpus: indexes });
    }
    let in_gpus = |milli: u64| milli as f64 / f64::from(MILLI);
    let report = Report {
        policy,
        nodes: nodes.len(),
        gpus,
        pods: workload.len(),
        placed_pods: placements.len(),
        requested_gpus: in_gpus(workload.iter().map(|(pod, _)| pod.total_milli()).sum()),
        allocated_gpus: in_gpus(allocated),
        allocated_percent: 100.0 * in_gpus(allocated) / gpus as f64,
        unplaced,
    };
    Ok((report, placements))
}
