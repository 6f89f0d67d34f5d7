//! Rules a node out by counting, where a search would try every order of the same devices first.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tessera_api::usage::Usage;

use crate::PodRequest;
use crate::claim::CompiledClaim;
use crate::hardware::{GpuSet, Hardware, members};
use crate::offers::{Choices, Offers};

/// The API server's limit for the devices of one claim.
pub const MAX_RESULTS: usize = 32;
/// Sums of fractions of a GPU are this exact.
const ROUNDING: f64 = 1e-6;

/// The least that the claims take together, in GPUs.
pub fn least(offers: &[Arc<Offers>]) -> f64 {
    let possible = |request: &Vec<Choices>| {
        request.iter().filter(|choices| !choices.candidates.is_empty()).map(|choices| choices.least).reduce(f64::min)
    };
    offers.iter().flat_map(|offers| &offers.choices).map(|request| possible(request).unwrap_or(0.0)).sum()
}

/// False if the constraint at `position` cannot hold. `free` says how much of a set of GPUs is free.
fn could_hold(claim: &CompiledClaim, offers: &Offers, position: usize, free: &dyn Fn(GpuSet) -> f64) -> bool {
    let constraint = &claim.constraints[position];
    let mut gpus_by_value: FxHashMap<usize, GpuSet> = FxHashMap::default();
    let mut devices: usize = 0;
    let mut size = 0.0;
    for (request, choices) in claim.requests.iter().zip(&offers.choices) {
        // Leaving a request out only makes the test weaker.
        let [alternative] = &request[..] else { continue };
        let [choices] = &choices[..] else { continue };
        if !alternative.is_among(&constraint.requests) {
            continue;
        }
        devices = devices.saturating_add(alternative.count.unwrap_or(1));
        size += choices.least;
        for candidate in &choices.candidates {
            if let Some(value) = candidate.values[position] {
                *gpus_by_value.entry(value).or_default() |= 1 << candidate.gpu;
            }
        }
    }
    if constraint.distinct {
        devices <= gpus_by_value.len()
    } else {
        devices == 0 || gpus_by_value.values().any(|&gpus| size <= free(gpus) + ROUNDING)
    }
}

/// False if the GPUs in `usable`, of which `usage` is taken, cannot hold the pod.
pub fn could_fit(
    hardware: &Hardware,
    pod: &PodRequest,
    offers: &[Arc<Offers>],
    usable: GpuSet,
    usage: &[Usage],
) -> bool {
    let free = |gpus: GpuSet| -> f64 {
        members(gpus & usable).take_while(|&gpu| gpu < usage.len()).map(|gpu| hardware.free(gpu, &usage[gpu])).sum()
    };
    least(offers) <= free(GpuSet::MAX) + ROUNDING
        && pod.needs.iter().zip(offers).all(|(claim, offers)| {
            claim.fewest_devices() <= MAX_RESULTS
                && (0..claim.constraints.len()).all(|position| could_hold(claim, offers, position, &free))
        })
}
