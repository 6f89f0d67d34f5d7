//! Scores a placement by the state in which it leaves its node.

mod baselines;
mod forecast;
mod headroom;
mod mix;

pub use baselines::Shape;
use tessera_api::device_id::Part;
use tessera_api::usage::Usage;

use self::forecast::Forecast;
use self::headroom::Headroom;
use self::mix::Mix;
use crate::pod::Resources;
use crate::{Fleet, Node, PodRequest};

/// How to choose among the placements that fit.
#[derive(Clone, Debug, Default)]
pub enum Policy {
    /// Strand the least GPU capacity for the mix of requests seen so far.
    #[default]
    Tessera,
    /// The emptiest node, and on it the emptiest GPU.
    Spread,
    /// The first node, and on it the first GPU.
    FirstFit,
    /// The node with the least CPU and GPU left.
    BestFit,
    /// Fragmentation gradient descent (Weng et al., 2023), which is told the workload's shapes beforehand.
    Fgd(Vec<Shape>),
}

/// Fields are compared in order, and lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Score {
    pub cost: i32,
    pub ties: [i32; 2],
    /// Compared only within a node.
    pub gpu_tie: i32,
}

/// GPUs in millionths, so that sums taken in another order compare equal.
fn fixed(gpus: f64) -> i32 {
    (gpus * 1e6).round() as i32
}

pub(crate) struct Scorer {
    policy: Policy,
    mix: Mix,
    forecast: Forecast,
    headroom: Headroom,
    epoch: u64,
    made_from: Option<ForecastBasis>,
}

/// What a forecast was made from.
#[derive(Clone, Copy)]
struct ForecastBasis {
    pods_seen: u64,
    /// See [`Fleet::kinds_made`].
    kinds_made: u64,
}

impl Scorer {
    pub fn new(policy: Policy) -> Scorer {
        let policy = if let Policy::Fgd(shapes) = policy { Policy::Fgd(baselines::typical(shapes)) } else { policy };
        Scorer {
            policy,
            mix: Mix::default(),
            forecast: Forecast::default(),
            headroom: Headroom::default(),
            epoch: 0,
            made_from: None,
        }
    }

    pub fn learn(&mut self, node: &Node, parts: &[(usize, Part)], resources: Resources) {
        self.mix.learn(node, parts, resources);
    }

    pub fn learn_tie(&mut self, node: &Node) {
        self.mix.learn_tie(node.zone);
    }

    /// Renews the forecast when it is due, and returns a number that changes when scores do. A renewal costs work on
    /// every node, so it comes after a number of pods that grows with the fleet.
    pub fn refresh(&mut self, fleet: &Fleet) -> u64 {
        let due = |ForecastBasis { pods_seen, kinds_made }| {
            kinds_made != fleet.kinds_made() || self.mix.seen > pods_seen + (pods_seen / 4).min(fleet.len() as u64 / 4)
        };
        if matches!(self.policy, Policy::Tessera) && self.made_from.is_none_or(due) {
            self.forecast = Forecast::new(&self.mix, fleet);
            self.headroom = Headroom::new(&self.mix, fleet);
            self.made_from = Some(ForecastBasis { pods_seen: self.mix.seen, kinds_made: fleet.kinds_made() });
            self.epoch += 1;
        }
        self.epoch
    }

    pub fn score(&mut self, node: &Node, after: &[Usage], pod: &PodRequest) -> Score {
        let changed = || (0..after.len()).filter(|&gpu| after[gpu] != node.usage[gpu]);
        let free = node.hardware.total_free(&node.usage);
        let slack = fixed(changed().map(|gpu| node.free_of(gpu)).sum());
        let spread = || Score { cost: -fixed(free), ties: [-slack, 0], gpu_tie: 0 };
        let in_order = |cost| Score { cost, ties: [0; 2], gpu_tie: changed().sum::<usize>() as i32 };
        match &self.policy {
            Policy::Spread => spread(),
            Policy::Tessera if pod.asks_to_spread() => spread(),
            Policy::Tessera => {
                let mut cost = 0.0;
                let mut free_after = free;
                for gpu in changed() {
                    cost +=
                        self.forecast.waste(node, gpu, &after[gpu]) - self.forecast.waste(node, gpu, &node.usage[gpu]);
                    free_after += node.hardware.free(gpu, &after[gpu]) - node.free_of(gpu);
                }
                cost += self.forecast.starved(free_after, node.free() - pod.resources)
                    - self.forecast.starved(free, node.free());
                cost += self.headroom.cost(node, after, free - free_after);
                Score { cost: fixed(cost), ties: [fixed(free), slack], gpu_tie: 0 }
            }
            Policy::FirstFit => in_order(0),
            Policy::BestFit => {
                Score { cost: baselines::best_fit(node, after, pod.resources), ties: [0; 2], gpu_tie: slack }
            }
            Policy::Fgd(shapes) => in_order(baselines::fgd(shapes, node, after, pod.resources)),
        }
    }
}
