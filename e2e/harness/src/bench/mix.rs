//! The benchmark mix: slices and whole GPUs for nodes of eight H100s, with 2 CPUs for each compute slice.

use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Value, json};
use tessera_allocator::requests::{slice, whole};

use crate::workloads::pod_of;

pub const SLICES_PER_NODE: u32 = 56;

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
        let mut point = rng.random_range(0..KINDS.iter().map(|kind| kind.weight).sum::<u32>());
        *KINDS
            .iter()
            .find(|kind| point.checked_sub(kind.weight).map(|rest| point = rest).is_none())
            .unwrap_or(&KINDS[0])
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
pub fn fill(nodes: u32, rng: &mut StdRng) -> Vec<Kind> {
    let (mut left, mut pods) = (nodes * SLICES_PER_NODE, Vec::new());
    while left > 0 {
        let kind = Kind::draw(rng);
        if kind.slices <= left {
            left -= kind.slices;
            pods.push(kind);
        }
    }
    pods
}
