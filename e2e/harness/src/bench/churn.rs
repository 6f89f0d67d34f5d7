//! Arrivals and departures at 90% load, in simulated time, through the controller's own queue.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use anyhow::Result;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tessera_allocator::policy::Policy;
use tessera_controller::settings::Rules;

use super::mix::{Kind, SLICES_PER_NODE};
use super::rig::Rig;
use super::{mean, quantile, targets};

const NODES: u32 = 32;
const LOAD: f64 = 0.9;
const MEAN_RUN_SECONDS: f64 = 600.0;
const PODS: usize = 10_000;
/// The first pods find an empty fleet, and are left out of the figures.
const WARM_UP: usize = 1_000;
/// The controller plans at least this often.
const TICK: Duration = Duration::from_secs(5);

fn exponential(rng: &mut StdRng, mean: f64) -> Duration {
    Duration::from_secs_f64(-mean * (1.0 - rng.random::<f64>()).ln())
}

/// The seconds that each pod waited, with its kind.
fn waits(policy: Policy, rules: Rules, seed: u64) -> Result<Vec<(Kind, f64)>> {
    let (mut rng, mut rig) = (StdRng::seed_from_u64(seed), Rig::new(NODES, policy, rules)?);
    let between = MEAN_RUN_SECONDS * Kind::mean_slices() / (LOAD * f64::from(NODES * SLICES_PER_NODE));
    let (mut kinds, mut times, mut clock) = (Vec::new(), Vec::new(), rig.now);
    // Arrivals go on until every measured pod has started, so that none is helped by the end of the run.
    let (mut departures, mut waits) = (BinaryHeap::new(), Vec::new());
    while waits.len() < PODS - WARM_UP {
        let departure = departures.peek().map(|&Reverse((when, _))| when);
        rig.now = departure.unwrap_or(clock).min(clock).min(rig.now + TICK);
        if departure == Some(rig.now) {
            departures.pop().into_iter().try_for_each(|Reverse((_, number))| rig.finish(number))?;
        } else if clock == rig.now {
            kinds.push(Kind::draw(&mut rng));
            times.push((clock, exponential(&mut rng, MEAN_RUN_SECONDS)));
            rig.submit(kinds.len() - 1, kinds[kinds.len() - 1])?;
            clock += exponential(&mut rng, between);
        }
        for number in rig.settle(&kinds)? {
            let (arrival, run) = times[number];
            departures.push(Reverse((rig.now + run, number)));
            waits.extend((WARM_UP..PODS).contains(&number).then(|| (kinds[number], (rig.now - arrival).as_secs_f64())));
        }
    }
    Ok(waits)
}

pub fn run() -> Result<()> {
    println!(
        "{NODES} nodes, {} pods on each of seeds 1 to 3, runs of {MEAN_RUN_SECONDS} s on average. Seconds waited, mean (95th percentile):",
        PODS - WARM_UP
    );
    println!("{:26} {:>16} {:>16} {:>16}", "", "4 or 8 GPUs", "one GPU", "slices");
    let no_saving = || Rules { save_after_seconds: 0, ..Rules::default() };
    let mut large = Vec::new();
    for (name, policy, rules) in [
        ("Tessera", Policy::Tessera, Rules::default()),
        ("Tessera, saving no GPUs", Policy::Tessera, no_saving()),
        ("first fit", Policy::FirstFit, no_saving()),
        ("best fit", Policy::BestFit, no_saving()),
    ] {
        let all = (1..=3).map(|seed| waits(policy.clone(), rules.clone(), seed)).collect::<Result<Vec<_>>>()?.concat();
        let of = |slices: std::ops::Range<u32>| {
            Vec::from_iter(all.iter().filter(|(kind, _)| slices.contains(&kind.slices)).map(|(_, wait)| *wait))
        };
        let [several, one, slices] = [of(8..99), of(7..8), of(0..7)]
            .map(|it| (mean(&it), format!("{:.0} ({:.0})", mean(&it), quantile(&it, 0.95))));
        println!("{name:26} {:>16} {:>16} {:>16}", several.1, one.1, slices.1);
        large.push(several.0);
    }
    targets(&[(large[0] < large[2].min(large[3]), "large requests wait less than under first fit and best fit")])
}
