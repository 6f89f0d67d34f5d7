//! The benchmark mixes: slices and whole GPUs for nodes of eight H100s, with 2 CPUs for each compute slice.
//!
//! For one seed both mixes ask for the same GPUs in the same order. The realistic one adds volumes and rules.

mod replica;
mod rule;
pub mod storage;

use clap::ValueEnum;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
pub use tessera_allocator::pod::ZONE_LABEL;
use tessera_allocator::requests::{slice, whole};

pub use self::replica::{Owner, Replica, Replicas, describe, number_of};
use crate::workloads::pod_of;

pub const SLICES_PER_NODE: u32 = 56;
const ZONES: [&str; 3] = ["zone-a", "zone-b", "zone-c"];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Mix {
    /// Pods with a GPU claim and nothing else
    Bare,
    /// Most pods have a volume, and a third have affinity or spread
    Realistic,
}

impl Mix {
    pub fn name(self) -> &'static str {
        match self {
            Mix::Bare => "bare",
            Mix::Realistic => "realistic",
        }
    }
}

/// Nodes are dealt to the zones in turn.
pub fn zone_of(node: u32) -> &'static str {
    ZONES[node as usize % ZONES.len()]
}

/// One of `choices`, each as often as its weight says.
fn weighted<T: Copy>(rng: &mut StdRng, choices: &[(T, u32)]) -> T {
    let mut point = rng.random_range(0..choices.iter().map(|(_, weight)| weight).sum::<u32>());
    let mut index = 0;
    while point >= choices[index].1 {
        point -= choices[index].1;
        index += 1;
    }
    choices[index].0
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub name: &'static str,
    /// Compute slices, seven to a GPU.
    pub slices: u32,
    weight: u32,
}

const fn kind(name: &'static str, slices: u32, weight: u32) -> Kind {
    Kind { name, slices, weight }
}

pub const KINDS: [Kind; 8] = [
    kind("1g.10gb", 1, 35),
    kind("1g.20gb", 1, 5),
    kind("2g.20gb", 2, 20),
    kind("3g.40gb", 3, 15),
    kind("4g.40gb", 4, 10),
    kind("one-gpu", 7, 12),
    kind("four-gpus", 28, 2),
    kind("eight-gpus", 56, 1),
];

impl Kind {
    pub fn draw(rng: &mut StdRng) -> Kind {
        weighted(rng, &KINDS.map(|kind| (kind, kind.weight)))
    }

    pub fn mean_slices() -> f64 {
        f64::from(KINDS.iter().map(|kind| kind.slices * kind.weight).sum::<u32>())
            / f64::from(KINDS.iter().map(|kind| kind.weight).sum::<u32>())
    }

    pub fn devices(self) -> Value {
        if self.slices < 7 { slice(self.name) } else { whole(self.slices / 7) }
    }

    /// A pod that takes its claim from the template of this kind's name.
    pub fn pod(self, name: &str) -> Value {
        let mut pod = pod_of(name, self.name);
        pod["spec"]["containers"][0]["resources"]["requests"] = json!({"cpu": (2 * self.slices).to_string()});
        pod
    }
}

/// Pods whose compute slices add up to exactly those of the nodes. A draw that would go over is repeated.
pub fn fill(mix: Mix, nodes: u32, seed: u64) -> Vec<Replica> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut replicas = Replicas::new(mix, nodes, seed);
    let mut left = nodes * SLICES_PER_NODE;
    let mut pods = Vec::new();
    while left > 0 {
        let kind = Kind::draw(&mut rng);
        if kind.slices <= left {
            left -= kind.slices;
            pods.push(replicas.next(kind));
        }
    }
    pods
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_mixes_ask_for_the_same_gpus() {
        let kinds = |mix| Vec::from_iter(fill(mix, 16, 1).iter().map(|pod| pod.kind));
        assert_eq!(kinds(Mix::Bare), kinds(Mix::Realistic));
        assert_eq!(kinds(Mix::Bare).iter().map(|kind| kind.slices).sum::<u32>(), 16 * SLICES_PER_NODE);
    }

    #[test]
    fn most_realistic_pods_have_a_volume_and_a_third_a_rule() {
        for seed in 1..=3 {
            let pods = Vec::from_iter(fill(Mix::Realistic, 16, seed).iter().map(Replica::pod));
            let percent_with = |fields: &[&str]| {
                let has_one = |pod: &&Value| fields.iter().any(|field| !pod["spec"][field].is_null());
                100 * pods.iter().filter(has_one).count() / pods.len()
            };
            assert!(percent_with(&["volumes"]) > 66, "seed {seed}");
            assert!((30..=37).contains(&percent_with(&["affinity", "topologySpreadConstraints"])), "seed {seed}");
        }
    }
}
