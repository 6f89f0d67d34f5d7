//! Teams and their GpuBudgets, and what a team holds. This repeats none of Tessera's code.

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::resource::v1::ResourceClaim;
use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::json;
use tessera_api::device_id::Part;
use tessera_api::gpubudget::GpuBudget;
use tessera_api::gpunode::Gpu;

use crate::fleet::{Machine, candidates};
use crate::objects::{device_ids, is_holder, is_lent};
use crate::workload::App;
use crate::world::World;

/// In GPUs. Sums are taken for equal within this.
pub const ROUNDING: f64 = 0.01;

/// One namespace with a budget of its own.
#[derive(Debug)]
pub struct Team {
    pub name: String,
    pub guaranteed: f64,
    pub limit: Option<f64>,
}

/// Half of all clusters have none. The guarantees add up to between a half and all of the GPUs.
pub fn teams(machines: &[Machine], random: &mut StdRng) -> Vec<Team> {
    let gpus: usize = machines.iter().map(|machine| machine.gpus.gpus.len()).sum();
    let count = if random.random_bool(0.5) { random.random_range(2..=3) } else { 0 };
    let teams = (0..count).map(|number| {
        let guaranteed = (2 * gpus * random.random_range(5..=10) / 10 / count) as f64 / 2.0;
        let limit = random.random_bool(0.5).then(|| guaranteed + f64::from(random.random_range(0..=4)));
        Team { name: format!("team{number}"), guaranteed, limit }
    });
    teams.collect()
}

impl Team {
    pub fn namespace(&self) -> Namespace {
        serde_json::from_value(json!({"metadata": {"name": self.name, "labels": {"team": self.name}}}))
            .expect("a namespace")
    }

    pub fn budget(&self) -> GpuBudget {
        let selector = json!({"matchLabels": {"team": self.name}});
        let spec = json!({"namespaceSelector": selector, "guaranteed": self.guaranteed, "limit": self.limit});
        serde_json::from_value(json!({"metadata": {"name": self.name}, "spec": spec})).expect("a budget")
    }
}

fn size_of(gpu: &Gpu, part: Part) -> f64 {
    match part {
        Part::Slice { profile, .. } => {
            let profile = gpu.mig.as_ref().and_then(|mig| mig.profile(profile)).expect("a profile of the GPU");
            f64::from(profile.compute_slices) / 7.0
        }
        Part::Share(share) => f64::from(share.memory_mib) / f64::from(gpu.usable_mib),
        _ => 1.0,
    }
}

/// All GPUs of a run are of one model.
fn any_gpu(world: &World) -> &Gpu {
    &world.machines[0].gpus.gpus[0]
}

pub fn size_of_claim(world: &World, claim: &ResourceClaim) -> f64 {
    if is_lent(claim) {
        return 0.0;
    }
    device_ids(claim).iter().map(|device| size_of(any_gpu(world), device.part)).sum()
}

pub fn size_of_pod(world: &World, app: &App) -> f64 {
    let gpu = any_gpu(world);
    app.asks.iter().map(|ask| f64::from(ask.devices_asked()) * size_of(gpu, candidates(gpu, *ask)[0])).sum()
}

pub fn used_by(world: &World, namespace: &str) -> f64 {
    let claims = world.api.claims.all();
    let own = claims.iter().filter(|claim| claim.metadata.namespace.as_deref() == Some(namespace) && !is_holder(claim));
    own.map(|claim| size_of_claim(world, claim)).sum()
}
