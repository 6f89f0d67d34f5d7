//! Arrivals and departures of the bare mix at 90% load, in simulated time, through the scheduler's own queue.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tessera_allocator::policy::Policy;
use tessera_scheduler::Settings;

use super::mix::{Kind, Replica, SLICES_PER_NODE};
use super::rig::Rig;
use super::{mean, quantile, targets};
use crate::cluster::NAMESPACE;

const NODES: u32 = 32;
const LOAD: f64 = 0.9;
const MEAN_RUN_SECONDS: f64 = 600.0;
const PODS: usize = 10_000;
/// The first pods find an empty fleet, and are left out of the figures.
const WARM_UP: usize = 1_000;
/// The scheduler's timers are looked at this often.
const TICK: Duration = Duration::from_secs(1);

fn exponential(rng: &mut StdRng, mean: f64) -> Duration {
    Duration::from_secs_f64(-mean * (1.0 - rng.random::<f64>()).ln())
}

#[derive(Clone, Copy)]
struct Arrival {
    pod: Replica,
    at: Instant,
    runs_for: Duration,
}

/// The seconds that each pod waited, with its kind.
fn waits(settings: &Settings, seed: u64) -> Result<Vec<(Kind, f64)>> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut rig = Rig::new(NODES, settings.clone())?;
    let between = MEAN_RUN_SECONDS * Kind::mean_slices() / (LOAD * f64::from(NODES * SLICES_PER_NODE));
    let mut next_arrival = rig.now;
    // By the pod's number.
    let mut arrivals: Vec<Arrival> = Vec::new();
    let mut departures = BinaryHeap::<Reverse<(Instant, usize)>>::new();
    let mut waits = Vec::new();
    // Arrivals go on until every measured pod has started, so that none is helped by the end of the run.
    while waits.len() < PODS - WARM_UP {
        let departure = departures.peek().map(|&Reverse((when, _))| when);
        rig.now = departure.unwrap_or(next_arrival).min(next_arrival).min(rig.now + TICK);
        if let Some(&Reverse((when, number))) = departures.peek()
            && when == rig.now
        {
            departures.pop();
            rig.finish(&arrivals[number].pod);
        } else if next_arrival == rig.now {
            let pod = Replica::bare(arrivals.len(), Kind::draw(&mut rng));
            arrivals.push(Arrival { pod, at: rig.now, runs_for: exponential(&mut rng, MEAN_RUN_SECONDS) });
            rig.submit(pod)?;
            next_arrival += exponential(&mut rng, between);
        }
        for pod in rig.settle()? {
            let arrival = arrivals[pod.number];
            departures.push(Reverse((rig.now + arrival.runs_for, pod.number)));
            if (WARM_UP..PODS).contains(&pod.number) {
                waits.push((pod.kind, (rig.now - arrival.at).as_secs_f64()));
            }
        }
    }
    Ok(waits)
}

fn without_reservations(policy: Policy) -> Settings {
    let mut settings = Settings::new(NAMESPACE);
    settings.policy = policy;
    settings.reserve_after = Duration::ZERO;
    settings
}

pub fn run() -> Result<()> {
    println!(
        "{NODES} nodes, {} pods on each of seeds 1 to 3, runs of {MEAN_RUN_SECONDS} s on average. Seconds waited, mean (95th percentile):",
        PODS - WARM_UP
    );
    println!("{:28} {:>16} {:>16} {:>16}", "", "4 or 8 GPUs", "one GPU", "slices");
    let mut large = Vec::new();
    for (name, settings) in [
        ("Tessera", Settings::new(NAMESPACE)),
        ("Tessera, reserving no GPUs", without_reservations(Policy::Tessera)),
        ("first fit", without_reservations(Policy::FirstFit)),
        ("best fit", without_reservations(Policy::BestFit)),
    ] {
        let all = (1..=3).map(|seed| waits(&settings, seed)).collect::<Result<Vec<_>>>()?.concat();
        let waits_of = |slices: Range<u32>| {
            Vec::from_iter(all.iter().filter(|(kind, _)| slices.contains(&kind.slices)).map(|(_, wait)| *wait))
        };
        let several_gpus = waits_of(8..99);
        let one_gpu = waits_of(7..8);
        let slices = waits_of(0..7);
        let cell = |waits: &[f64]| format!("{:.0} ({:.0})", mean(waits), quantile(waits, 0.95));
        println!("{name:28} {:>16} {:>16} {:>16}", cell(&several_gpus), cell(&one_gpu), cell(&slices));
        large.push(mean(&several_gpus));
    }
    let ratio = large[0] / large[2].min(large[3]);
    println!("Large requests wait {ratio:.2} times as long as under the better of first fit and best fit");
    targets(&[(ratio < 1.0, "large requests wait less than under first fit and best fit")])
}
