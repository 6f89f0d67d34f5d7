//! How much GPU capacity a state is expected to strand.
//!
//! A GPU's *waste* is what will be left of it for good. Think of a race: either no more pods come to this GPU
//! (weight 1) and all that is free is wasted, or an ask that fits comes and takes its best place. An ask's weight is
//! the number of such pods still to come, divided among the partly used GPUs that could take them. So a gap that
//! many pods fit and few GPUs have is nearly free to leave, and one that nothing fits costs its whole size.
//!
//! A node also strands the free GPUs that it has too little CPU or memory to feed.

use rustc_hash::FxHashMap;
use tessera_api::device_id::Strategy;
use tessera_api::gpunode::{Gpu, Use};
use tessera_api::mig::{Footprint, MEDIA};
use tessera_api::usage::Usage;

use super::mix::{Ask, Mix, PerGpu, Tally};
use crate::hardware::members;
use crate::pod::Resources;
use crate::{Fleet, Node};

/// The pods still to come are taken to fill the empty GPUs this many times over. Anything from 1 to 4 does as well.
const HORIZON: f64 = 2.0;
/// Shares are rounded to this many steps of memory and of compute, which bounds the number of states.
const MEMORY_STEPS: u32 = 200;
const COMPUTE_STEPS: u32 = 10;

/// What is left of one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Gap {
    Whole,
    Sliced { taken: Footprint, compute_slices: u32 },
    Shared { strategy: Strategy, memory: u32, compute: u32 },
    None,
}

/// An ask in the terms of one model of GPU.
#[derive(Clone, Debug, PartialEq)]
enum Cut {
    Whole,
    Slice { compute_slices: u32, placements: Vec<Footprint> },
    Share { strategy: Strategy, memory: u32, compute: u32 },
    Impossible,
}

/// GPUs that every ask cuts alike.
#[derive(Default)]
struct Model {
    compute_slices: u32,
    /// One for each ask.
    cuts: Vec<Cut>,
    waste: FxHashMap<Gap, f64>,
}

#[derive(Default)]
pub struct Forecast {
    /// One for each ask.
    weights: Vec<f64>,
    models: Vec<Model>,
    /// For each kind of node, the model of each GPU.
    model_of: FxHashMap<u64, Vec<usize>>,
    per_gpu: PerGpu,
}

fn steps(part: u32, whole: u32, steps: u32) -> u32 {
    (f64::from(part) * f64::from(steps) / f64::from(whole.max(1))).round() as u32
}

impl Cut {
    fn new(ask: Ask, gpu: &Gpu) -> Cut {
        match ask {
            Ask::Whole(_) if gpu.uses.contains(&Use::Whole) => Cut::Whole,
            Ask::Slice { compute_slices, memory_slices } if gpu.uses.contains(&Use::Mig) => {
                let profiles = gpu.mig.iter().flat_map(|mig| &mig.profiles);
                let mut alike = profiles.filter(|profile| {
                    (profile.compute_slices, profile.memory_slices) == (compute_slices, memory_slices)
                });
                let placements = gpu.mig.as_ref().zip(alike.next()).map(|(mig, profile)| {
                    profile.starts.iter().map(|&start| mig.footprint(profile, start) & !MEDIA).collect()
                });
                placements.map_or(Cut::Impossible, |placements| Cut::Slice { compute_slices, placements })
            }
            Ask::Share { strategy, memory, compute } if gpu.offers_shares(strategy) => {
                let memory = steps(memory.on(gpu.usable_mib), gpu.usable_mib, MEMORY_STEPS).max(1);
                Cut::Share { strategy, memory, compute: compute * COMPUTE_STEPS / 100 }
            }
            _ => Cut::Impossible,
        }
    }

    /// Calls `visit` with every gap that this cut can leave of `gap`.
    fn leaves(&self, gap: Gap, all_slices: u32, visit: &mut impl FnMut(Gap)) {
        match (self, gap) {
            (Cut::Whole, Gap::Whole) => visit(Gap::None),
            (Cut::Slice { .. }, Gap::Whole) => {
                self.leaves(Gap::Sliced { taken: 0, compute_slices: all_slices }, all_slices, visit)
            }
            (&Cut::Share { strategy, .. }, Gap::Whole) => {
                self.leaves(Gap::Shared { strategy, memory: MEMORY_STEPS, compute: COMPUTE_STEPS }, all_slices, visit);
            }
            (Cut::Slice { compute_slices: wanted, placements }, Gap::Sliced { taken, compute_slices }) => {
                for placement in placements.iter().filter(|&placement| placement & taken == 0 && *placement != 0) {
                    visit(Gap::Sliced {
                        taken: taken | placement,
                        compute_slices: compute_slices.saturating_sub(*wanted),
                    });
                }
            }
            (
                &Cut::Share { strategy: wanted, memory: wanted_memory, compute: wanted_compute },
                Gap::Shared { strategy, memory, compute },
            ) if wanted == strategy && wanted_memory <= memory && wanted_compute <= compute => {
                visit(Gap::Shared { strategy, memory: memory - wanted_memory, compute: compute - wanted_compute });
            }
            _ => {}
        }
    }
}

impl Model {
    fn gap(&self, gpu: &Gpu, usage: &Usage) -> Gap {
        let fixed = gpu.mig.as_ref().filter(|mig| !mig.instances.is_empty());
        if usage.whole || usage.vgpus != 0 || gpu.uses.is_empty() {
            Gap::None
        } else if usage.shares > 0 {
            let memory = steps(gpu.usable_mib.saturating_sub(usage.share_mib), gpu.usable_mib, MEMORY_STEPS);
            Gap::Shared {
                strategy: usage.strategy,
                memory,
                compute: 100u32.saturating_sub(usage.share_compute) * COMPUTE_STEPS / 100,
            }
        } else if usage.slices != 0 || fixed.is_some() {
            let taken = (usage.slices | fixed.map_or(0, |mig| mig.static_footprint())) & !MEDIA;
            Gap::Sliced { taken, compute_slices: self.compute_slices.saturating_sub(usage.compute_slices.into()) }
        } else {
            Gap::Whole
        }
    }
}

fn waste(gap: Gap, cuts: &[Cut], weights: &[f64], all_slices: u32, known: &mut FxHashMap<Gap, f64>) -> f64 {
    if let Some(&waste) = known.get(&gap) {
        return waste;
    }
    let mut total = match gap {
        Gap::Whole => 1.0,
        Gap::Sliced { compute_slices, .. } => f64::from(compute_slices) / f64::from(all_slices),
        Gap::Shared { memory, .. } => f64::from(memory) / f64::from(MEMORY_STEPS),
        Gap::None => 0.0,
    };
    let mut total_weight = 1.0;
    for (cut, weight) in cuts.iter().zip(weights) {
        let mut least = f64::INFINITY;
        cut.leaves(gap, all_slices, &mut |next| least = least.min(waste(next, cuts, weights, all_slices, known)));
        if least.is_finite() {
            total += weight * least;
            total_weight += weight;
        }
    }
    known.insert(gap, total / total_weight);
    total / total_weight
}

/// The position of the GPU's model among `models`.
fn find_or_add_model(models: &mut Vec<Model>, asks: &[(Ask, Tally)], gpu: &Gpu) -> usize {
    let cuts: Vec<Cut> = asks.iter().map(|(ask, _)| Cut::new(*ask, gpu)).collect();
    let compute_slices = gpu.mig.as_ref().map_or(1, |mig| mig.compute_slices());
    if let Some(known) = models.iter().position(|model| model.cuts == cuts && model.compute_slices == compute_slices) {
        return known;
    }
    models.push(Model { compute_slices, cuts, waste: FxHashMap::default() });
    models.len() - 1
}

impl Forecast {
    pub fn new(mix: &Mix, fleet: &Fleet) -> Forecast {
        let asks = mix.commonest();
        let mut forecast = Forecast { per_gpu: mix.per_gpu(), ..Default::default() };
        let mut gaps: FxHashMap<(usize, Gap), f64> = FxHashMap::default();
        for node in fleet.nodes() {
            let models = &mut forecast.models;
            let of_gpu = forecast
                .model_of
                .entry(node.hardware.id)
                .or_insert_with(|| node.gpus().iter().map(|gpu| find_or_add_model(models, &asks, gpu)).collect());
            for gpu in members(node.hardware.healthy) {
                let gap = forecast.models[of_gpu[gpu]].gap(&node.gpus()[gpu], &node.usage[gpu]);
                *gaps.entry((of_gpu[gpu], gap)).or_default() += 1.0;
            }
        }
        let empty: f64 = gaps.iter().filter(|((_, gap), _)| *gap == Gap::Whole).map(|(_, count)| count).sum();
        // Early on, expect no more than what has been seen so far.
        let to_come = HORIZON * ((empty + 1.0) / asks.iter().map(|(_, tally)| tally.gpus).sum::<f64>()).min(1.0);
        for (index, (_, tally)) in asks.iter().enumerate() {
            let takes = |&(model, gap): &(usize, Gap)| {
                let model = &forecast.models[model];
                let mut fits = false;
                model.cuts[index].leaves(gap, model.compute_slices, &mut |_| fits = true);
                fits && gap != Gap::Whole
            };
            let rivals: f64 = gaps.iter().filter(|(key, _)| takes(key)).map(|(_, count)| count).sum();
            forecast.weights.push(tally.pods * to_come / (1.0 + rivals));
        }
        forecast
    }

    /// The expected waste of one of the node's GPUs under `usage`, in GPUs.
    pub fn waste(&mut self, node: &Node, gpu: usize, usage: &Usage) -> f64 {
        let Some(of_gpu) = self.model_of.get(&node.hardware.id) else { return 0.0 };
        let model = &mut self.models[of_gpu[gpu]];
        waste(model.gap(&node.gpus()[gpu], usage), &model.cuts, &self.weights, model.compute_slices, &mut model.waste)
    }

    /// How many of `free_gpus` the node's `free` resources cannot feed.
    pub fn starved(&self, free_gpus: f64, free: Resources) -> f64 {
        let feeds = |have: i64, per_gpu: f64| if per_gpu > 0.0 { have.max(0) as f64 / per_gpu } else { f64::INFINITY };
        let by_cpu = feeds(free.cpu_millis, self.per_gpu.cpu_millis);
        let by_memory = feeds(free.memory_bytes, self.per_gpu.memory_bytes);
        (free_gpus - by_cpu.min(by_memory)).max(0.0)
    }
}
