//! The mix of requests seen so far.

use std::collections::BTreeMap;

use tessera_api::config::Memory;
use tessera_api::device_id::{Part, Strategy};

use crate::Node;
use crate::fleet::Zone;
use crate::pod::Resources;

/// The forecast considers this many of the commonest asks.
const MAX_ASKS: usize = 64;
/// Old pods lose half their weight after this many new ones, so that the mix follows the workload.
const HALF_LIFE: u64 = 50_000;

/// What a pod takes of GPUs, whatever their model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ask {
    Whole(u32),
    Slice { compute_slices: u32, memory_slices: u32 },
    Share { strategy: Strategy, memory: Memory, compute: u32 },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub pods: f64,
    /// What those pods took, in GPUs.
    pub gpus: f64,
}

pub struct Mix {
    pub seen: u64,
    asks: BTreeMap<Ask, Tally>,
    /// The GPUs, CPU and memory of the pods that took a GPU.
    totals: [f64; 3],
    /// How many of the pods could run only in each zone.
    tied: BTreeMap<Zone, f64>,
}

impl Default for Mix {
    /// Starts as if it had seen one pod of each usual size, so that an empty fleet already keeps room for them.
    fn default() -> Mix {
        let whole = [1, 2, 4, 8].map(|count| (Ask::Whole(count), f64::from(count)));
        let slices = [(1, 1), (1, 2), (2, 2), (3, 4), (4, 4)].map(|(compute_slices, memory_slices)| {
            (Ask::Slice { compute_slices, memory_slices }, f64::from(compute_slices) / 7.0)
        });
        let shares = [2500, 5000].map(|points| {
            (
                Ask::Share { strategy: Strategy::Mps, memory: Memory::BasisPoints(points), compute: 0 },
                f64::from(points) / 1e4,
            )
        });
        let asks = whole.into_iter().chain(slices).chain(shares).map(|(ask, gpus)| (ask, Tally { pods: 1.0, gpus }));
        Mix { seen: 0, asks: asks.collect(), totals: [0.0; 3], tied: BTreeMap::new() }
    }
}

impl Mix {
    fn count(&mut self, ask: Ask, gpus: f64) {
        let tally = self.asks.entry(ask).or_default();
        (tally.pods, tally.gpus) = (tally.pods + 1.0, tally.gpus + gpus);
        self.totals[0] += gpus;
    }

    pub fn learn(&mut self, node: &Node, parts: &[(usize, Part)], resources: Resources) {
        let whole = parts.iter().filter(|(_, part)| matches!(part, Part::Whole | Part::Vfio)).count() as u32;
        if whole > 0 {
            self.count(Ask::Whole(whole), f64::from(whole));
        }
        for &(gpu, part) in parts {
            let ask = match (part, node.gpus()[gpu].profile_of(part)) {
                (Part::Share(it), _) => {
                    Ask::Share { strategy: it.strategy, memory: Memory::Mib(it.memory_mib), compute: it.compute }
                }
                (_, Some(it)) => Ask::Slice { compute_slices: it.compute_slices, memory_slices: it.memory_slices },
                (_, None) => continue,
            };
            self.count(ask, node.size_of(gpu, part));
        }
        if !parts.is_empty() {
            self.totals[1] += resources.cpu_millis as f64;
            self.totals[2] += resources.memory_bytes as f64;
        }
        self.seen += 1;
        if self.seen.is_multiple_of(HALF_LIFE) {
            self.totals = self.totals.map(|total| total / 2.0);
            self.asks.values_mut().for_each(|it| *it = Tally { pods: it.pods / 2.0, gpus: it.gpus / 2.0 });
            self.asks.retain(|_, tally| tally.pods > 0.1);
            self.tied.values_mut().for_each(|pods| *pods /= 2.0);
            self.tied.retain(|_, pods| *pods > 0.1);
        }
    }

    pub fn learn_tie(&mut self, zone: Zone) {
        *self.tied.entry(zone).or_default() += 1.0;
    }

    pub fn has_tied_pods(&self) -> bool {
        !self.tied.is_empty()
    }

    /// The share of all pods that could run only in this zone.
    pub fn share_tied_to(&self, zone: Zone) -> f64 {
        let all: f64 = self.asks.values().map(|tally| tally.pods).sum();
        self.tied.get(&zone).map_or(0.0, |pods| pods / all)
    }

    pub fn commonest(&self) -> Vec<(Ask, Tally)> {
        let mut asks: Vec<_> = self.asks.iter().map(|(ask, tally)| (*ask, *tally)).collect();
        asks.sort_by(|a, b| b.1.pods.total_cmp(&a.1.pods));
        asks.truncate(MAX_ASKS);
        asks
    }

    /// The CPU and memory that pods have brought for each GPU.
    pub fn per_gpu(&self) -> [f64; 2] {
        let [gpus, cpu, memory] = self.totals;
        if gpus > 0.0 { [cpu / gpus, memory / gpus] } else { [0.0; 2] }
    }
}
