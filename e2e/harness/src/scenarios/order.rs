//! Which cluster plays which scenarios, and in which order.
//!
//! That is settled before the first one starts, so every run of a commit plays each scenario after the same others.

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use super::Scenario;

/// Of five ordinary scenarios in a row, the places of those that go to the second local cluster. It gets fewer than half,
/// since it also has those that need a special cluster.
const PLACES_OF_THE_SECOND: [usize; 2] = [1, 3];

#[derive(Default)]
pub struct Order {
    /// For two local clusters, which run side by side.
    pub local: [Vec<Scenario>; 2],
    /// For kind, afterwards.
    pub kind: Vec<Scenario>,
}

impl Order {
    /// Keeps the order of `scenarios`, unless there is a seed to shuffle them with.
    pub fn of(mut scenarios: Vec<Scenario>, all_on_kind: bool, seed: Option<u64>) -> Order {
        if let Some(seed) = seed {
            scenarios.shuffle(&mut StdRng::seed_from_u64(seed));
        }
        let mut order = Order::default();
        let mut ordinary = 0;
        for scenario in scenarios {
            if all_on_kind || scenario.multi_node {
                order.kind.push(scenario);
            } else if scenario.is_special() {
                order.local[1].push(scenario);
            } else {
                let cluster = if PLACES_OF_THE_SECOND.contains(&(ordinary % 5)) { 1 } else { 0 };
                order.local[cluster].push(scenario);
                ordinary += 1;
            }
        }
        order
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenarios::all;

    fn titles(all_on_kind: bool, seed: Option<u64>) -> Vec<String> {
        let order = Order::of(all(), all_on_kind, seed);
        order.local.iter().flatten().chain(&order.kind).map(Scenario::title).collect()
    }

    #[test]
    fn every_scenario_is_played_once() {
        let mut expected: Vec<String> = all().iter().map(Scenario::title).collect();
        expected.sort();
        for (all_on_kind, seed) in [(false, None), (true, None), (false, Some(1))] {
            let mut played = titles(all_on_kind, seed);
            played.sort();
            assert_eq!(played, expected);
        }
    }

    #[test]
    fn a_seed_gives_an_order_of_its_own_that_can_be_repeated() {
        assert_eq!(titles(false, Some(1)), titles(false, Some(1)));
        assert_ne!(titles(false, Some(1)), titles(false, Some(2)));
        assert_ne!(titles(false, Some(1)), titles(false, None));
    }
}
