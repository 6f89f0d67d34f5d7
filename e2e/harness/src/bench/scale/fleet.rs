//! The cost of a decision and of the scheduler's state in a large fleet, with the realistic mix.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tessera_scheduler::Settings;

use crate::bench::mix::{self, Kind, Mix, Replica, Replicas, SLICES_PER_NODE};
use crate::bench::rig::{Rig, Spent};
use crate::bench::{Target, mean, memory_mib};
use crate::cluster::NAMESPACE;

const CLAIMS_PER_NODE: u32 = 20;
/// For each node of the large fleet. The small fleet gets as many decisions as the large one.
const DECISIONS_PER_NODE: u32 = 10;
/// The simulated time from one pod to the next, which brings the scheduler's timers into play.
const BETWEEN_PODS: Duration = Duration::from_millis(10);
const BATCH: usize = 500;
const SEED: u64 = 1;

/// The microseconds of each decision.
#[derive(Default)]
struct Costs {
    placing: Vec<f64>,
    refusing: Vec<f64>,
    /// With all else that the scheduler did from one decision to the next.
    in_all: Vec<f64>,
}

impl Costs {
    fn deciding(&self) -> f64 {
        mean(&[self.placing.as_slice(), &self.refusing].concat())
    }
}

/// A fleet that random pods leave whenever it is over 90% full.
struct Turnover {
    rig: Rig,
    rng: StdRng,
    replicas: Replicas,
    running: Vec<Replica>,
    /// In compute slices, as is `most`.
    taken: u32,
    most: u32,
}

impl Turnover {
    /// Offers one pod, and returns whether it started. One that does not fit is withdrawn.
    fn offer(&mut self) -> Result<bool> {
        let pod = self.replicas.next(Kind::draw(&mut self.rng));
        self.rig.now += BETWEEN_PODS;
        self.rig.submit(pod)?;
        let has_started = !self.rig.settle()?.is_empty();
        if has_started {
            self.taken += pod.kind.slices;
            self.running.push(pod);
        } else {
            self.rig.finish(&pod);
        }
        Ok(has_started)
    }

    fn make_room(&mut self) {
        while self.taken > self.most {
            let gone = self.running.swap_remove(self.rng.random_range(0..self.running.len()));
            self.taken -= gone.kind.slices;
            self.rig.finish(&gone);
        }
    }
}

fn costs(nodes: u32, decisions: u32) -> Result<Costs> {
    let mut fleet = Turnover {
        rig: Rig::new(nodes, Settings::new(NAMESPACE))?,
        rng: StdRng::seed_from_u64(SEED),
        replicas: Replicas::new(Mix::Realistic, nodes, SEED),
        running: Vec::new(),
        taken: 0,
        most: nodes * SLICES_PER_NODE * 9 / 10,
    };
    let mut refused = 0;
    while fleet.taken <= fleet.most {
        let has_started = fleet.offer()?;
        if !has_started {
            refused += 1;
        }
        ensure!(refused < fleet.most, "the fleet does not get 90% full");
    }
    let mut costs = Costs::default();
    for _ in 0..decisions {
        fleet.rig.spent = Spent::default();
        fleet.make_room();
        let has_started = fleet.offer()?;
        let of_its_kind = if has_started { &mut costs.placing } else { &mut costs.refusing };
        of_its_kind.push(fleet.rig.spent.deciding.as_secs_f64() * 1e6);
        costs.in_all.push(fleet.rig.spent.in_all.as_secs_f64() * 1e6);
    }
    Ok(costs)
}

/// This process's peak memory in MiB, once the scheduler has all the pods.
fn memory(nodes: u32) -> Result<f64> {
    let start = Instant::now();
    let claims = (nodes * CLAIMS_PER_NODE) as usize;
    let mut rig = Rig::new(nodes, Settings::new(NAMESPACE))?;
    let mut rng = StdRng::seed_from_u64(SEED);
    let mut replicas = Replicas::new(Mix::Realistic, nodes, SEED);
    let pods = Vec::from_iter((0..claims).map(|_| replicas.next(Kind::draw(&mut rng))));
    println!("{}", mix::describe(&pods));
    let mut running = 0;
    for batch in pods.chunks(BATCH) {
        for pod in batch {
            rig.submit(*pod)?;
        }
        running += rig.settle()?.len();
    }
    let mib = memory_mib(&std::fs::read_to_string("/proc/self/status")?, "VmHWM")?;
    println!(
        "{claims} claims with their pods and {} volume claims on {nodes} nodes, {running} running and the rest waiting: \
         {mib:.0} MiB at the peak (took {:.0?})",
        pods.iter().filter_map(Replica::new_volume_claim).count(),
        start.elapsed()
    );
    Ok(mib)
}

pub fn run(nodes: u32) -> Result<Vec<Target>> {
    // The peak is the process's, so this comes first.
    let mib = memory(nodes)?;
    let decisions = nodes * DECISIONS_PER_NODE;
    let small = costs(nodes / 10, decisions)?;
    let large = costs(nodes, decisions)?;
    println!("Mean µs of {decisions} decisions in a fleet that is kept 90% full:");
    println!("  {:48} {:>12} {:>12} {:>6}", "", format!("{} nodes", nodes / 10), format!("{nodes} nodes"), "ratio");
    let row =
        |name: &str, small: f64, large: f64| println!("  {name:48} {small:12.1} {large:12.1} {:6.2}", large / small);
    row("A decision, without observations and completion", small.deciding(), large.deciding());
    row("  of a pod that is placed", mean(&small.placing), mean(&large.placing));
    if !small.refusing.is_empty() && !large.refusing.is_empty() {
        row("  of a pod that is refused and told why", mean(&small.refusing), mean(&large.refusing));
    }
    row("With observations, reconciling and completion", mean(&small.in_all), mean(&large.in_all));
    println!("  {:48} {:12} {:12}", "Pods refused", small.refusing.len(), large.refusing.len());
    Ok(vec![
        (large.deciding() <= 2.0 * small.deciding(), "a decision on ten times the nodes costs at most twice as much"),
        (mib <= 400.0, "the state fits in 400 MiB"),
    ])
}
