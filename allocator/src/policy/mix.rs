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

/// What the pods that took a GPU have taken in all.
#[derive(Default)]
struct Totals {
    gpus: f64,
    cpu_millis: f64,
    memory_bytes: f64,
}

/// The CPU and memory that pods have requested for each GPU.
#[derive(Default)]
pub struct PerGpu {
    pub cpu_millis: f64,
    pub memory_bytes: f64,
}

pub struct Mix {
    pub seen: u64,
    asks: BTreeMap<Ask, Tally>,
    totals: Totals,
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
        Mix { seen: 0, asks: asks.collect(), totals: Totals::default(), tied: BTreeMap::new() }
    }
}

impl Mix {
    fn count(&mut self, ask: Ask, gpus: f64) {
        let tally = self.asks.entry(ask).or_default();
        tally.pods += 1.0;
        tally.gpus += gpus;
        self.totals.gpus += gpus;
    }

    pub fn learn(&mut self, node: &Node, parts: &[(usize, Part)], resources: Resources) {
        let whole = parts.iter().filter(|(_, part)| matches!(part, Part::Whole | Part::Vfio)).count() as u32;
        if whole > 0 {
            self.count(Ask::Whole(whole), f64::from(whole));
        }
        for &(gpu, part) in parts {
            let ask = match (part, node.gpus()[gpu].profile_of(part)) {
                (Part::Share(share), _) => Ask::Share {
                    strategy: share.strategy,
                    memory: Memory::Mib(share.memory_mib),
                    compute: share.compute,
                },
                (_, Some(profile)) => {
                    Ask::Slice { compute_slices: profile.compute_slices, memory_slices: profile.memory_slices }
                }
                (_, None) => continue,
            };
            self.count(ask, node.size_of(gpu, part));
        }
        if !parts.is_empty() {
            self.totals.cpu_millis += resources.cpu_millis as f64;
            self.totals.memory_bytes += resources.memory_bytes as f64;
        }
        self.seen += 1;
        if self.seen.is_multiple_of(HALF_LIFE) {
            self.halve_weights();
        }
    }

    /// Halves the weight of all pods so far, and forgets what has next to none left.
    fn halve_weights(&mut self) {
        self.totals.gpus /= 2.0;
        self.totals.cpu_millis /= 2.0;
        self.totals.memory_bytes /= 2.0;
        for tally in self.asks.values_mut() {
            tally.pods /= 2.0;
            tally.gpus /= 2.0;
        }
        self.asks.retain(|_, tally| tally.pods > 0.1);
        for pods in self.tied.values_mut() {
            *pods /= 2.0;
        }
        self.tied.retain(|_, pods| *pods > 0.1);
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
        asks.sort_by(|(_, left), (_, right)| right.pods.total_cmp(&left.pods));
        asks.truncate(MAX_ASKS);
        asks
    }

    pub fn per_gpu(&self) -> PerGpu {
        let Totals { gpus, cpu_millis, memory_bytes } = self.totals;
        if gpus > 0.0 {
            PerGpu { cpu_millis: cpu_millis / gpus, memory_bytes: memory_bytes / gpus }
        } else {
            PerGpu::default()
        }
    }
}
