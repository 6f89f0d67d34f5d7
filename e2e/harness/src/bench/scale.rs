//! The cost of a decision and of the controller's state in a large fleet, in process.

use std::time::Instant;

use anyhow::Result;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tessera_allocator::pod::Resources;
use tessera_allocator::policy::Policy;
use tessera_allocator::requests::standard_catalog;
use tessera_allocator::{Allocator, Demand, Placement};
use tessera_api::fixtures::h100_node;
use tessera_api::usage::Usage;
use tessera_controller::settings::Rules;

use super::mix::{KINDS, Kind, SLICES_PER_NODE};
use super::rig::Rig;
use super::{memory_mib, targets};

const DECISIONS: u32 = 50_000;
const CLAIMS: usize = 100_000;

/// The mean microseconds of a decision while random pods leave a fleet that is kept 90% full. Renewals of the
/// forecast are included.
fn decision_micros(nodes: u32) -> Result<f64> {
    let (mut allocator, mut catalog, mut rng) =
        (Allocator::new(Policy::Tessera), standard_catalog(), StdRng::seed_from_u64(1));
    for name in (0..nodes).map(|number| number.to_string()) {
        allocator.fleet.set_gpus(&name, &h100_node(&name, 8));
        allocator.fleet.update(&name, |node| {
            node.facts.allocatable = Resources { cpu_millis: 192_000, memory_bytes: 0, pods: 110 }
        });
    }
    let mut demand = |kind: Kind| {
        let resources = Resources { cpu_millis: i64::from(kind.slices) * 2000, memory_bytes: 0, pods: 1 };
        anyhow::Ok((
            kind,
            Demand { needs: vec![catalog.need(&kind.devices().to_string(), None)?], resources, ..Default::default() },
        ))
    };
    let demands = KINDS.into_iter().map(&mut demand).collect::<Result<Vec<_>>>()?;
    let mut running: Vec<Vec<(Placement, usize)>> = vec![Vec::new(); nodes as usize];
    let (mut taken, mut decisions, mut spent, mut full) = (0, 0, 0.0, false);
    while decisions < DECISIONS {
        while taken > nodes * SLICES_PER_NODE * 9 / 10 {
            full = true;
            // Drawing a place among the most that a node can hold gives every pod the same chance.
            let (pods, place) =
                (&mut running[rng.random_range(0..nodes) as usize], rng.random_range(0..SLICES_PER_NODE) as usize);
            if place < pods.len() {
                let (gone, which) = pods.swap_remove(place);
                taken -= demands[which].0.slices;
                allocator.fleet.update(&gone.node, |node| {
                    node.requested = node.requested - demands[which].1.resources;
                    node.usage.fill(Usage::default());
                    pods.iter()
                        .flat_map(|(placement, _)| placement.held())
                        .for_each(|(gpu, part)| node.take(gpu, part));
                });
            }
        }
        let kind = Kind::draw(&mut rng);
        let which = demands.iter().position(|(it, _)| *it == kind).unwrap_or(0);
        let start = Instant::now();
        let placement = allocator.place(&demands[which].1, &[]);
        if full {
            (decisions, spent) = (decisions + 1, spent + start.elapsed().as_secs_f64());
        }
        if let Some(placement) = placement {
            allocator.commit(&placement, &demands[which].1);
            taken += kind.slices;
            running[placement.node.parse::<usize>()?].push((placement, which));
        }
    }
    Ok(spent * 1e6 / f64::from(DECISIONS))
}

/// How many of the pods run, and this process's peak memory in MiB once the controller's world has them all.
fn memory() -> Result<(usize, f64)> {
    let (mut rig, mut rng) = (Rig::new(5000, Policy::Tessera, Rules::default())?, StdRng::seed_from_u64(1));
    let kinds: Vec<Kind> = (0..CLAIMS).map(|_| Kind::draw(&mut rng)).collect();
    let mut running = 0;
    for (number, kind) in kinds.iter().enumerate() {
        rig.submit(number, *kind)?;
        if number % 500 == 499 {
            running += rig.settle(&kinds)?.len();
        }
    }
    Ok((running, memory_mib(&std::fs::read_to_string("/proc/self/status")?, "VmHWM")?))
}

pub fn run() -> Result<()> {
    let (running, mib) = memory()?;
    println!(
        "{CLAIMS} claims and their pods on 5,000 nodes, {running} running and the rest waiting: {mib:.0} MiB at the peak"
    );
    let (small, large) = (decision_micros(500)?, decision_micros(5000)?);
    println!(
        "Mean of {DECISIONS} decisions: {small:.1} µs on 500 nodes, {large:.1} µs on 5,000, ratio {:.2}",
        large / small
    );
    targets(&[
        (large <= 3.0 * small, "ten times the nodes cost at most 3 times as much"),
        (mib <= 400.0, "the state fits in 400 MiB"),
    ])
}
