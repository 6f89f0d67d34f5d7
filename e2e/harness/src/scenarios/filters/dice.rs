//! Seeded random choices.

use std::ops::RangeInclusive;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub struct Dice(StdRng);

impl Dice {
    pub fn new(seed: u64) -> Dice {
        Dice(StdRng::seed_from_u64(seed))
    }

    pub fn chance(&mut self, percent: u32) -> bool {
        self.0.random_ratio(percent, 100)
    }

    pub fn between(&mut self, range: RangeInclusive<u32>) -> u32 {
        self.0.random_range(range)
    }

    /// One of `choices`, which must not be empty.
    pub fn one<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.random_range(0..choices.len())].clone()
    }

    /// What `make` gives, for a number of times within `count`.
    pub fn several<T>(&mut self, count: RangeInclusive<u32>, mut make: impl FnMut(&mut Dice) -> T) -> Vec<T> {
        let mut made = Vec::new();
        for _ in 0..self.between(count) {
            made.push(make(self));
        }
        made
    }
}
