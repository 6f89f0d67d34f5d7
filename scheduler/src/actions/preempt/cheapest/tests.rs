use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

/// A full node, and a pod that needs `each` thousandths of `gpus` of its GPUs, and `cpu` thousandths of a CPU.
struct Case {
    candidates: Candidates,
    gpus: usize,
    each: u32,
    cpu: i64,
}

impl Case {
    fn random(random: &mut StdRng) -> Case {
        let allowances = vec![random.random_range(0..=3), random.random_range(1..=2)];
        let mut all = Vec::new();
        for gpu in 0..4 {
            let mut left = 1_000;
            while left > 0 {
                let size = (250 * random.random_range(1..=3)).min(left);
                left -= size;
                let priority = random.random_range(-1..=1);
                let bound_at = random.random_range(0..1_000);
                let size = Size { gpu_millis: size, cpu_millis: 1_000 * random.random_range(0..=4) };
                let budget = random.random_range(0..6);
                let draws = if budget < allowances.len() { vec![(budget, 1)] } else { Vec::new() };
                all.push(Candidate { priority, bound_at, gpus: 1 << gpu, size, draws, pods: 1 });
            }
        }
        Case {
            candidates: Candidates { all, allowances },
            gpus: random.random_range(1..=3),
            each: 250 * random.random_range(1..=4),
            cpu: 1_000 * random.random_range(0..=8),
        }
    }

    fn fits_without(&self, set: Set) -> bool {
        let gone = || members(set).map(|position| &self.candidates.all[position]);
        let freed = |gpu: &u32| gone().filter(|pod| pod.gpus == 1 << gpu).map(|pod| pod.size.gpu_millis).sum::<u32>();
        (0..8).filter(|gpu| freed(gpu) >= self.each).count() >= self.gpus
            && gone().map(|pod| pod.size.cpu_millis).sum::<i64>() >= self.cpu
    }

    fn keeps_budgets(&self, set: Set) -> bool {
        let evicted = |budget| {
            members(set).filter(|position| self.candidates.all[*position].draws == [(budget, 1)]).count() as i64
        };
        self.candidates.allowances.iter().enumerate().all(|(budget, allowed)| evicted(budget) <= *allowed)
    }

    fn cheapest(&self, to_beat: Option<Cost>) -> Option<Set> {
        self.candidates.cheapest(to_beat, &mut |set| Ok(self.fits_without(set))).unwrap()
    }
}

#[test]
fn the_victims_make_room_within_their_budgets_and_are_nearly_always_those_of_a_brute_force_search() {
    let mut possible = 0;
    let mut best_found = 0;
    for seed in 0..400 {
        let case = Case::random(&mut StdRng::seed_from_u64(seed));
        let sets =
            (0..1 << case.candidates.all.len()).filter(|set| case.fits_without(*set) && case.keeps_budgets(*set));
        let best = sets.map(|set| case.candidates.cost(set)).min();
        let found = case.cheapest(None);
        if let Some(set) = found {
            assert!(case.fits_without(set) && case.keeps_budgets(set), "seed {seed}");
            assert!(members(set).all(|spared| !case.fits_without(set & !(1 << spared))), "seed {seed}");
        }
        assert_eq!(best.and_then(|cost| case.cheapest(Some(cost))), None, "seed {seed}");
        if best.is_some() {
            possible += 1;
            if found.map(|set| case.candidates.cost(set)) == best {
                best_found += 1;
            }
        }
    }
    assert!(possible >= 300 && 100 * best_found >= 95 * possible, "{best_found} of {possible}");
}

#[test]
fn among_many_small_pods_the_least_crowded_gpus_are_emptied() {
    let mut all = Vec::new();
    for (gpu, pods) in [10, 8, 5, 10, 10, 4, 8, 10].into_iter().enumerate() {
        let pod = Candidate {
            pods: 1,
            gpus: 1 << gpu,
            size: Size { gpu_millis: 1_000 / pods, cpu_millis: 0 },
            ..Default::default()
        };
        all.extend((0..pods).map(|number| Candidate { bound_at: number.into(), ..pod.clone() }));
    }
    let case = Case { candidates: Candidates { all, allowances: Vec::new() }, gpus: 2, each: 1_000, cpu: 0 };
    assert_eq!(case.cheapest(None).map(Set::count_ones), Some(9));
}
