//! What a gang costs the scheduler in a large fleet, against the same pods placed one by one.

use std::time::Duration;

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::rig::jobs::JobRig;
use super::{quantile, targets};

const NODES: u32 = 5_000;
const PODS: usize = 128;
const GPUS_PER_POD: u32 = 8;
const ROUNDS: usize = 9;
const NAMESPACE: &str = "training";

/// Fills the fleet, and then ends a third of its jobs, so that the room is scattered. Returns how many it has numbered.
fn fill(rig: &mut JobRig) -> Result<usize> {
    let mut random = StdRng::seed_from_u64(1);
    let mut jobs = 0;
    let mut gpus = 0;
    while gpus < NODES * 7 {
        let size = *[1, 2, 4, 8, 8].choose(&mut random).unwrap_or(&1);
        rig.submit(jobs, NAMESPACE, size)?;
        rig.settle()?;
        jobs += 1;
        gpus += size;
    }
    for job in 0..jobs {
        if random.random_ratio(1, 3) {
            rig.remove(job);
        }
    }
    rig.settle()?;
    Ok(jobs)
}

/// The milliseconds in which the scheduler decides on these jobs, which are then removed again.
fn place(rig: &mut JobRig, first: usize, jobs: usize, gpus: u32) -> Result<f64> {
    let before: Duration = rig.spent().deciding;
    for job in first..first + jobs {
        rig.submit(job, NAMESPACE, gpus)?;
    }
    ensure!(rig.settle()?.started.len() == jobs, "a job did not start");
    let spent = rig.spent().deciding - before;
    for job in first..first + jobs {
        rig.remove(job);
    }
    rig.settle()?;
    Ok(1e3 * spent.as_secs_f64())
}

pub fn run() -> Result<()> {
    let mut rig = JobRig::new(NODES)?;
    let first = fill(&mut rig)?;
    let mut singly = Vec::new();
    let mut together = Vec::new();
    for _ in 0..ROUNDS {
        singly.push(place(&mut rig, first, PODS, GPUS_PER_POD)?);
        together.push(place(&mut rig, first, 1, PODS as u32 * GPUS_PER_POD)?);
    }
    let singly = quantile(&singly, 0.5);
    let together = quantile(&together, 0.5);
    println!("{PODS} pods of {GPUS_PER_POD} GPUs among {NODES} nodes, the median of {ROUNDS} rounds:");
    println!("  one by one {singly:.1} ms, as a gang {together:.1} ms: {:.2} times", together / singly);
    targets(&[(together <= 3.0 * singly, "a gang costs at most 3 times its pods")])
}
