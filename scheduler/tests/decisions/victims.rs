//! The chosen victims against those of a search that tries every set, on small seeded clusters.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::Value;
use tessera_allocator::requests::whole;
use tessera_api::fixtures::h100_node;

use crate::harness::Cluster;
use crate::objects::*;
use crate::priorities::{preempting, share_of, urgent};

const NODES: [&str; 3] = ["a", "b", "c"];
const GPUS: u32 = 4;
const CPUS: u32 = 8;
const MOST_JOBS: usize = 12;
const CASES: usize = 200;

#[derive(Clone, Copy)]
enum Ask {
    Whole(u32),
    /// In GiB.
    Share(u32),
}

/// One pod, or a gang.
struct Job {
    ask: Ask,
    cpus: u32,
    priority: i32,
    pods: Vec<String>,
}

/// The highest priority among the victims, and then how many they are.
type Cost = (i32, usize);

impl Ask {
    fn devices(self) -> Value {
        match self {
            Ask::Whole(count) => whole(count),
            Ask::Share(gib) => share_of(gib),
        }
    }
}

/// Submits jobs, and keeps those that start.
fn fill(cluster: &mut Cluster, random: &mut StdRng) -> Vec<Job> {
    let mut jobs = Vec::new();
    for number in 0..MOST_JOBS {
        let ask = *[Ask::Whole(1), Ask::Whole(1), Ask::Whole(2), Ask::Share(20), Ask::Share(40)]
            .choose(random)
            .expect("a choice");
        let size = *[1, 1, 1, 2, 3].choose(random).expect("a choice");
        let cpus_each = random.random_range(0..=2);
        let job = Job {
            ask,
            cpus: cpus_each,
            priority: random.random_range(0..=2),
            pods: (0..size).map(|pod| format!("j{number}-{pod}")).collect(),
        };
        let never = spec(serde_json::json!({"preemptionPolicy": "Never"}));
        let parts = [
            priority(job.priority),
            cpus(&job.cpus.to_string()),
            never,
            preferring_node(NODES.choose(random).expect("a choice")),
        ];
        cluster.submit_gang(&format!("j{number}"), size, &ask.devices(), &parts);
        let allocated = cluster.settle();
        if allocated.is_empty() {
            cluster.finish_gang(&format!("j{number}"), size);
        } else {
            cluster.bind_gang(&format!("j{number}"), size);
            jobs.push(job);
        }
    }
    jobs
}

/// What one pod holds.
struct Holding {
    job: usize,
    node: String,
    gpus: Vec<String>,
}

/// How many pods like `wanted`'s fit if only the jobs in the set `staying` do.
fn room(wanted: &Job, staying: u32, jobs: &[Job], holdings: &[Holding], usable_mib: u32) -> u32 {
    let on_node = |node: &&str| {
        let here = || holdings.iter().filter(|holding| holding.node == *node && staying & 1 << holding.job != 0);
        let mut taken_mib: BTreeMap<&str, u32> = BTreeMap::new();
        for holding in here() {
            let each = if let Ask::Share(gib) = jobs[holding.job].ask { gib << 10 } else { usable_mib };
            for gpu in &holding.gpus {
                *taken_mib.entry(gpu).or_default() += each;
            }
        }
        let free = GPUS - taken_mib.len() as u32;
        let by_gpus = match wanted.ask {
            Ask::Whole(count) => free / count,
            Ask::Share(gib) => {
                free * (usable_mib / (gib << 10))
                    + taken_mib.values().map(|taken| (usable_mib - taken) / (gib << 10)).sum::<u32>()
            }
        };
        let free_cpus = CPUS - here().map(|holding| jobs[holding.job].cpus).sum::<u32>();
        free_cpus.checked_div(wanted.cpus).map_or(by_gpus, |by_cpus| by_cpus.min(by_gpus))
    };
    NODES.iter().map(on_node).sum()
}

fn cost<'a>(victims: impl Iterator<Item = &'a Job> + Clone) -> Option<Cost> {
    Some((victims.clone().map(|job| job.priority).max()?, victims.map(|job| job.pods.len()).sum()))
}

/// Tessera's cost and the least. `None` if the job needs no victim, or no victims help.
fn compare(seed: u64) -> Option<(Option<Cost>, Cost)> {
    let mut random = StdRng::seed_from_u64(seed);
    let mut cluster = preempting(&NODES, GPUS);
    let jobs = fill(&mut cluster, &mut random);
    let holding = |job, pod: &String| Holding {
        job,
        node: cluster.node_of(pod).expect("a running pod"),
        gpus: cluster.devices_of(pod).iter().map(|device| gpu_of(device).into()).collect(),
    };
    let holdings = Vec::from_iter(
        jobs.iter().enumerate().flat_map(|(index, job)| job.pods.iter().map(move |pod| holding(index, pod))),
    );
    let size = *[1, 1, 2, 3, 4].choose(&mut random).expect("a choice");
    let ask = *[Ask::Whole(1), Ask::Whole(2), Ask::Whole(3), Ask::Share(50)].choose(&mut random).expect("a choice");
    let wanted = Job { ask, cpus: random.random_range(1..=3), priority: 100, pods: Vec::new() };
    let usable_mib = h100_node("any", 1).gpus[0].usable_mib;
    let fitting = (0..1 << jobs.len()).filter(|staying| room(&wanted, *staying, &jobs, &holdings, usable_mib) >= size);
    let going =
        |staying: u32| jobs.iter().enumerate().filter(move |(index, _)| staying & 1 << index == 0).map(|(_, job)| job);
    let least = fitting.map(|staying| cost(going(staying))).min()??;

    cluster.submit_gang("wanted", size as usize, &ask.devices(), &[urgent(), cpus(&wanted.cpus.to_string())]);
    cluster.run(2);
    let evicted = cluster.evicted();
    let chosen = cost(jobs.iter().filter(|job| evicted.contains(&job.pods[0].as_str())));
    if chosen.is_none() {
        let by_gpus_alone = room(&Job { cpus: 0, ..wanted }, u32::MAX, &jobs, &holdings, usable_mib);
        let is_left_to_kube_scheduler = size == 1 && by_gpus_alone > 0 && !cluster.is_gated("wanted-0");
        assert!(is_left_to_kube_scheduler, "seed {seed}: nobody makes room");
    }
    Some((chosen, least))
}

#[test]
fn the_victims_are_as_unimportant_and_as_few_as_can_be() {
    let cases = (0..).filter_map(|seed| Some((seed, compare(seed)?))).take(CASES);
    let worse = Vec::from_iter(cases.filter(|(_, (chosen, least))| *chosen != Some(*least)));
    println!("{} of {CASES} cases are as good as the search's; the others: {worse:?}", CASES - worse.len());
    assert!(
        worse.iter().all(|(_, (chosen, least))| chosen.is_none_or(|chosen| chosen > *least)),
        "too few victims: {worse:?}"
    );
    assert!(worse.len() <= CASES / 20, "{worse:?}");
}
