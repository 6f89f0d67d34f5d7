//! Generated claims on generated fleets, checked by rules that are written out here and share no code with the search.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tessera_allocator::pod::Resources;
use tessera_allocator::policy::Policy;
use tessera_allocator::requests::{one_of, request, share, standard_catalog, whole};
use tessera_allocator::{Allocator, PlacementOptions, PodRequest, Reason};
use tessera_api::fixtures::h100_node;
use tessera_api::names::CLASS_MIG;

const CPUS: i64 = 24;
const USABLE_MIB: u32 = 81079;
/// Name, size in memory slices, and where it may start.
const PROFILES: [(&str, u32, &[u32]); 6] = [
    ("1g.10gb", 1, &[0, 1, 2, 3, 4, 5, 6]),
    ("1g.10gb+me", 1, &[0, 1, 2, 3, 4, 5, 6]),
    ("1g.20gb", 2, &[0, 2, 4, 6]),
    ("2g.20gb", 2, &[0, 2, 4]),
    ("3g.40gb", 4, &[0, 4]),
    ("4g.40gb", 4, &[0]),
];

#[derive(Clone, Debug)]
enum Want {
    Whole { count: u32, same_numa: bool },
    Slices { profile: usize, count: u32, same_gpu: bool },
    Share { mib: u32, compute: u32, mps: bool },
}

fn want() -> impl Strategy<Value = Want> {
    prop_oneof![
        (1..5u32, any::<bool>()).prop_map(|(count, same_numa)| Want::Whole { count, same_numa }),
        (0..PROFILES.len(), 1..4u32, any::<bool>()).prop_map(|(profile, count, same_gpu)| Want::Slices {
            profile,
            count,
            same_gpu
        }),
        (1..60_000u32, 0..70u32, any::<bool>()).prop_map(|(mib, compute, mps)| Want::Share {
            mib,
            compute: if mps { compute } else { 0 },
            mps
        }),
    ]
}

fn devices(want: &Want) -> Value {
    let mut devices = match *want {
        Want::Whole { count, .. } => whole(count),
        Want::Slices { profile, count, .. } => request(CLASS_MIG, count, &[&one_of("profile", &[PROFILES[profile].0])]),
        Want::Share { mib, compute, mps } => {
            let strategy = if mps { "MPS" } else { "TimeSlicing" };
            let compute = if compute > 0 { Some(compute) } else { None };
            share(json!({"memory": format!("{mib}Mi"), "compute": compute, "strategy": strategy}), &[])
        }
    };
    let matched = match *want {
        Want::Whole { same_numa: true, .. } => Some("resource.kubernetes.io/numaNode"),
        Want::Slices { same_gpu: true, .. } => Some("gpu.nvidia.com/parentUUID"),
        _ => None,
    };
    devices["constraints"] = Value::from_iter(matched.map(|attribute| json!({"matchAttribute": attribute})));
    devices
}

/// What the device names of one GPU add up to.
#[derive(Default)]
struct Books {
    kinds: BTreeSet<String>,
    wholes: u32,
    memory_slices: Vec<u32>,
    media: u32,
    mib: u32,
    compute: u32,
}

impl Books {
    /// Enters what follows the GPU's name in a device name, checking it against what was wanted.
    fn enter(&mut self, words: &[&str], want: &Want) {
        let number = |from_end: usize| words[words.len() - from_end].parse::<u32>().expect("a number");
        self.kinds.insert(words.first().unwrap_or(&"whole").to_string());
        match *want {
            Want::Whole { .. } => {
                if words.is_empty() {
                    self.wholes += 1;
                }
            }
            Want::Slices { profile, .. } => {
                let (name, size, starts) = PROFILES[profile];
                assert_eq!(words[1..words.len() - 2].join("+"), name.replace('.', ""));
                assert!(starts.contains(&number(1)));
                self.memory_slices.extend(number(1)..number(1) + size);
                if name.ends_with("+me") {
                    self.media += 1;
                }
            }
            Want::Share { mib, compute, mps } => {
                assert_eq!((words[0] == "mps", number(2), number(1)), (mps, mib, compute));
                self.mib += mib;
                self.compute += compute;
            }
        }
        assert!(self.kinds.len() == 1 && self.wholes <= 1 && self.media <= 1, "{:?}", self.kinds);
        assert_eq!(self.memory_slices.len(), BTreeSet::from_iter(&self.memory_slices).len(), "slices overlap");
        assert!(self.mib <= USABLE_MIB && self.compute <= 100, "shares overcommit");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
    #[test]
    fn nothing_overlaps_or_overcommits_and_every_constraint_holds(
        sizes in prop::collection::vec(1..9u32, 1..4),
        pods in prop::collection::vec((prop::collection::vec(want(), 1..3), 0..6i64), 1..30),
    ) {
        let mut allocator = Allocator::new(Policy::Tessera);
        let mut catalog = standard_catalog();
        let names: Vec<String> = (0..sizes.len()).map(|index| format!("n{index}")).collect();
        for (name, gpus) in names.iter().zip(sizes) {
            allocator.fleet.set_gpus(name, &h100_node(name, gpus));
            allocator.fleet.update(name, |node| node.facts.allocatable = Resources { cpu_millis: CPUS * 1000, memory_bytes: 0, pods: 99 });
        }
        let mut books = BTreeMap::<_, Books>::new();
        let mut cpus = BTreeMap::<String, i64>::new();
        for (wants, cpu) in pods {
            let needs = wants.iter().map(|want| catalog.need(&devices(want).to_string(), None).unwrap()).collect();
            let pod = PodRequest { needs, resources: Resources { cpu_millis: cpu * 1000, memory_bytes: 0, pods: 1 }, ..Default::default() };
            let Some(placement) = allocator.place(&pod, &[]) else {
                // The remembered ranks must agree with a fresh search, and the refusal with both.
                prop_assert!(names.iter().all(|node| allocator.place_on(node, &pod, PlacementOptions::default()).is_none()));
                let refusal = allocator.explain(&pod, &[], None);
                prop_assert!(refusal.reason == Reason::TooLarge || refusal.waiting_helps, "{refusal}");
                continue;
            };
            allocator.commit(&placement, &pod);
            *cpus.entry(placement.node.clone()).or_default() += cpu;
            prop_assert!(cpus[&placement.node] <= CPUS);
            for (claim, want) in wants.iter().enumerate() {
                let time = k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(Default::default());
                let mut buses = Vec::new();
                for result in placement.allocation(claim, &pod.needs[claim], time).devices.unwrap().results.unwrap() {
                    let words: Vec<&str> = result.device.split('-').collect();
                    books.entry((result.pool, words[2].to_owned())).or_default().enter(&words[5..], want);
                    buses.push(u32::from_str_radix(words[2], 16).unwrap());
                }
                let (count, group) = match *want {
                    Want::Whole { count, same_numa } => (count, if same_numa { 4 } else { 256 }),
                    Want::Slices { count, same_gpu, .. } => (count, if same_gpu { 1 } else { 256 }),
                    Want::Share { .. } => (1, 256),
                };
                prop_assert_eq!(buses.len(), count as usize);
                prop_assert!(buses.iter().all(|bus| bus / group == buses[0] / group));
            }
        }
    }
}
