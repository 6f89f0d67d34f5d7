//! Keeps room in each zone for the pods that can run nowhere else.
//!
//! Packing alone fills one zone after another, and a pod whose disk lies in the first then waits beside idle GPUs. So
//! room in a zone has a *price*: the chance that a pod which is tied there will miss it, if pods go on coming as they
//! have until the fleet is full. Keeping room in several zones must not break up the last empty nodes, so a *place* for
//! a pod of several GPUs has a price too. All prices are 0 until a tied pod has been seen, and in a fleet of one zone.

use rustc_hash::FxHashMap;
use tessera_api::usage::Usage;

use super::mix::{Ask, Mix};
use crate::fleet::Zone;
use crate::{Fleet, Node};

/// Requests are taken to come in pieces of this many GPUs, which sets how far they may stray from their mean.
const PIECE: f64 = 0.5;
/// Chances are rounded to this, so that a remote one is no reason to open another node.
const LEAST_CHANCE: f64 = 0.02;

/// In GPUs.
struct Prices {
    of_a_gpu: f64,
    /// By the number of GPUs that the place has.
    of_places: Vec<(usize, f64)>,
}

#[derive(Default)]
pub struct Headroom(FxHashMap<Zone, Prices>);

/// The chance that `supply` or more come when `expected` do on average. It is a logistic fit to Poisson's distribution.
fn chance_of_running_out(expected: f64, supply: f64) -> f64 {
    if expected <= 0.0 {
        return 0.0;
    }
    let margin = (supply - 0.5 - expected) / expected.sqrt();
    (1.0 / (1.0 + (1.7 * margin).exp()) / LEAST_CHANCE).round() * LEAST_CHANCE
}

/// How many pods of `size` whole GPUs a node with this usage can take.
fn places(node: &Node, usage: &[Usage], size: usize) -> f64 {
    let empty = crate::hardware::members(node.hardware.healthy).filter(|&gpu| usage[gpu].is_free());
    (empty.count() / size) as f64
}

/// What is free in one zone.
struct Supply {
    gpus: f64,
    /// One for each size of pod.
    places: Vec<f64>,
}

fn supplies(fleet: &Fleet, sizes: &[usize]) -> FxHashMap<Zone, Supply> {
    let mut supplies = FxHashMap::default();
    for node in fleet.nodes().filter(|node| node.offline.is_none()) {
        let supply = supplies.entry(node.zone).or_insert_with(|| Supply { gpus: 0.0, places: vec![0.0; sizes.len()] });
        supply.gpus += node.hardware.total_free(&node.usage);
        for (count, size) in supply.places.iter_mut().zip(sizes) {
            *count += places(node, &node.usage, *size);
        }
    }
    supplies
}

impl Headroom {
    pub fn new(mix: &Mix, fleet: &Fleet) -> Headroom {
        if !mix.has_tied_pods() {
            return Headroom::default();
        }
        let asks = mix.commonest();
        let gpus_seen: f64 = asks.iter().map(|(_, tally)| tally.gpus).sum();
        let large = asks.iter().filter_map(|(ask, tally)| match *ask {
            Ask::Whole(size) if size > 1 => Some((size as usize, tally.pods / gpus_seen)),
            _ => None,
        });
        let (sizes, pods_per_gpu): (Vec<usize>, Vec<f64>) = large.unzip();
        let supplies = supplies(fleet, &sizes);
        if supplies.len() < 2 {
            return Headroom::default();
        }

        let free: f64 = supplies.values().map(|supply| supply.gpus).sum();
        let places_anywhere = |index: usize| supplies.values().map(|supply| supply.places[index]).sum();
        let all_places: Vec<f64> = (0..sizes.len()).map(places_anywhere).collect();
        let prices = |zone: Zone, supply: &Supply| {
            let tied = mix.share_tied_to(zone);
            let of_places = sizes.iter().enumerate().map(|(index, &size)| {
                let expected = pods_per_gpu[index] * free;
                let anywhere = chance_of_running_out(expected, all_places[index]);
                (size, size as f64 * (anywhere + chance_of_running_out(tied * expected, supply.places[index])))
            });
            Prices {
                of_a_gpu: chance_of_running_out(tied * free / PIECE, supply.gpus / PIECE),
                of_places: of_places.collect(),
            }
        };
        Headroom(supplies.iter().map(|(zone, supply)| (*zone, prices(*zone, supply))).collect())
    }

    /// The price of taking `gpus` of the node, which leaves it with the usage `after`.
    pub fn cost(&self, node: &Node, after: &[Usage], gpus: f64) -> f64 {
        let Some(prices) = self.0.get(&node.zone) else { return 0.0 };
        let lost = |size| places(node, &node.usage, size) - places(node, after, size);
        prices.of_a_gpu * gpus + prices.of_places.iter().map(|&(size, price)| price * lost(size)).sum::<f64>()
    }
}
