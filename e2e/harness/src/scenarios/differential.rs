//! Offers generated claims to Tessera's allocator and to the real kube-scheduler, each case on a hollow node of its
//! own. They must agree on which can be allocated.

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tessera_allocator::policy::Policy;
use tessera_allocator::requests::whole;
use tessera_allocator::{Allocator, Catalog, PodRequest};
use tessera_api::device_id::Part;
use tessera_api::gpunode::GpuNodeStatus;
use tessera_api::names::{CLASS_GPU, CLASS_MIG};

use super::{Scenario, scenario};
use crate::cluster::{Cluster, hollow, items};
use crate::direct;
use crate::machine::eventually;

const SEED: u64 = 1;
const CASES: usize = 200;

pub fn all() -> Vec<Scenario> {
    vec![scenario!(tessera_and_kube_scheduler_agree, "h100:1,a100:1,l4:1,t4:2", beta)]
}

fn one<'a>(rng: &mut StdRng, choices: &[&'a str]) -> &'a str {
    choices.choose(rng).copied().unwrap_or_default()
}

/// `A` and `C` stand for the driver's attributes and capacities.
fn term(rng: &mut StdRng, mig: bool) -> String {
    let compare = one(rng, &["<", "<=", ">", ">=", "==", "!="]);
    let model = one(rng, &["H100", "A100", "L4", "T4", "NVIDIA"]);
    let memory = one(rng, &["9984Mi", "16Gi", "20G", "0.04Ti", "81559Mi"]);
    let profile = one(rng, &["1g.10gb", "1g.10gb+me", "3g.40gb", "4g.40gb"]);
    match rng.random_range(0..if mig { 16 } else { 13 }) {
        0 => format!("A.productName.contains('{model}')"),
        1 => format!("A.productName.lowerAscii().matches('^.*{}( .*)?$')", model.to_lowercase()),
        2 => format!("A.productName.split(' ').exists(word, word.startsWith('{model}'))"),
        3 => format!("C.memory.compareTo(quantity('{memory}')) {compare} 0"),
        4 => format!("cel.bind(m, C.memory, m.add(quantity('1Gi')).isGreaterThan(quantity('{memory}')))"),
        5 => format!(
            "A.cudaComputeCapability.compareTo(semver('{}')) {compare} 0",
            one(rng, &["7.5.0", "8.0.0", "8.9.0"])
        ),
        6 => format!("A.cudaDriverVersion.major() {compare} 13 || A.driverVersion == semver('580.178.4')"),
        7 => format!("A.architecture in ['Hopper', '{}']", one(rng, &["Turing", "Ampere", "Ada Lovelace"])),
        8 => format!("device.attributes['resource.kubernetes.io'].numaNode {compare} 0"),
        9 => format!("has(A.{})", one(rng, &["uuid", "parentUUID", "colour"])),
        10 => format!("device.attributes['example.com'].?size.orValue(1) {compare} 1"),
        11 => format!("size(A.productName.replace('NVIDIA ', '').trim()) {compare} 8"),
        12 => format!("[C.memory.asApproximateFloat(), 2e10].max() {compare} 2e10"),
        13 => format!("C.multiprocessors.asInteger() {compare} 32"),
        _ => format!("A.profile == '{profile}'"),
    }
}

fn selector(rng: &mut StdRng, mig: bool) -> Value {
    let expression = match rng.random_range(0..20) {
        // It fails on every device, so the order in which devices are tried does not matter.
        0 => "A.colour == 'red'".into(),
        1..=3 => format!("!({})", term(rng, mig)),
        4..=7 => format!("({}) {} ({})", term(rng, mig), one(rng, &["&&", "||"]), term(rng, mig)),
        _ => term(rng, mig),
    };
    let expression = expression
        .replace("A.", "device.attributes['gpu.nvidia.com'].")
        .replace("C.", "device.capacity['gpu.nvidia.com'].");
    json!({"cel": {"expression": expression}})
}

fn entry(rng: &mut StdRng) -> Value {
    let mig = rng.random_bool(0.3);
    let selectors = Value::from_iter((0..rng.random_range(0..2)).map(|_| selector(rng, mig)));
    let mut entry = json!({"deviceClassName": if mig { CLASS_MIG } else { CLASS_GPU }, "selectors": selectors});
    match rng.random_range(0..8) {
        0 => entry["allocationMode"] = "All".into(),
        count => entry["count"] = (1 + count / 5).into(),
    }
    entry
}

fn request(rng: &mut StdRng, index: usize) -> Value {
    let name = format!("r{index}");
    if rng.random_bool(0.2) {
        let alternatives = ["x", "y"].map(|name| {
            let mut alternative = entry(rng);
            alternative["name"] = name.into();
            alternative
        });
        json!({"name": name, "firstAvailable": alternatives})
    } else {
        json!({"name": name, "exactly": entry(rng)})
    }
}

fn claim(rng: &mut StdRng) -> Value {
    let mut requests = vec![request(rng, 0), request(rng, 1)];
    requests.truncate(rng.random_range(1..=2));
    let attribute = one(
        rng,
        &[
            "gpu.nvidia.com/productName",
            "gpu.nvidia.com/parentUUID",
            "resource.kubernetes.io/pcieRoot",
            "resource.kubernetes.io/numaNode",
        ],
    );
    let constraints = if rng.random_bool(0.3) { json!([{"matchAttribute": attribute}]) } else { json!([]) };
    json!({"requests": requests, "constraints": constraints})
}

/// A claim, and the name of its hollow node and of its pod.
struct Case {
    name: String,
    devices: Value,
    /// Whether Tessera's allocator finds devices for it.
    fits: bool,
}

/// Whether kube-scheduler has bound the pod, and its message. It fails until the pod is bound or its claim is refused.
fn scheduler_verdict(cluster: &Cluster, name: &str) -> Result<(bool, String)> {
    let pod = cluster.pod(name)?;
    let conditions = items(&pod["status"]["conditions"]);
    let verdict = conditions.iter().find(|condition| condition["type"] == "PodScheduled").context("there is none")?;
    let is_bound = verdict["status"] == "True";
    let message = verdict["message"].to_string();
    let is_refused = message.contains("cannot allocate") || message.contains("running \\\"DynamicResources");
    ensure!(is_bound || is_refused, "{message}");
    Ok((is_bound, message))
}

fn tessera_and_kube_scheduler_agree(cluster: &Cluster) -> Result<()> {
    let status: GpuNodeStatus = serde_json::from_value(cluster.gpu_node(cluster.node())?)?;
    let mut catalog = Catalog::default();
    for class in cluster.api.list("/apis/resource.k8s.io/v1/deviceclasses")? {
        catalog.set_class(&serde_json::from_value(class)?);
    }
    let mut rng = StdRng::seed_from_u64(SEED);
    cluster.without_controller(|| {
        let mut cases = Vec::new();
        for name in (0..CASES).map(|case| format!("case-{case}")) {
            let devices = claim(&mut rng);
            let mut allocator = Allocator::new(Policy::Tessera);
            hollow::add(cluster, &name, &status)?;
            allocator.fleet.set_gpus(&name, &status);
            if rng.random_bool(0.3) {
                let gpu = rng.random_range(0..status.gpus.len());
                direct::allocate(cluster, &name, &name, &whole(1), &status.gpus[gpu].name)?;
                allocator.fleet.update(&name, |node| node.take(gpu, Part::Whole));
            }
            let compiled = catalog.need(&devices.to_string(), None).with_context(|| devices.to_string())?;
            let fits = allocator.place(&PodRequest { needs: vec![compiled], ..Default::default() }, &[]).is_some();
            cases.push(Case { name, devices, fits });
        }
        for Case { name, devices, .. } in &cases {
            cluster.submit_with(name, devices, |pod| {
                pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": name});
                pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
                pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
            })?;
        }
        let mut disagreements = Vec::new();
        for Case { name, devices, fits } in &cases {
            let (bound, message) = eventually("kube-scheduler's verdict", || scheduler_verdict(cluster, name))?;
            if bound != *fits {
                disagreements.push(format!("Tessera says {fits}, kube-scheduler {message}: {devices}"));
            }
        }
        ensure!(disagreements.is_empty(), "{}", disagreements.join("\n"));
        let fitting = cases.iter().filter(|case| case.fits).count();
        println!("        they agree on {CASES} claims, of which {fitting} can be allocated");
        holds!((CASES / 4..CASES * 3 / 4).contains(&fitting), "the cases are too one-sided to show much")
    })
}
