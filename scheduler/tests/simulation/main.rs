//! Runs two replicas of the scheduler in a simulated cluster, under faults, against one checker of invariants.
//!
//! Everything follows from a seed. `TESSERA_CLAIMS` sets how many claims to run, and `TESSERA_SEED` replays one run
//! with a log of all that happens.
//!
//! | Module | Stands for |
//! |---|---|
//! | `api`, `store`, `disruption` | The API server, its watches and its evictions |
//! | `replica`, `act` | The controller around the scheduler |
//! | `kube_scheduler`, `controller_manager`, `kubelet`, `lending` | The rest of Kubernetes, and Tessera's plugin |
//! | `fleet`, `teams`, `workload`, `owners` | The nodes, the budgets, the users and their workloads' controllers |
//! | `world`, `clock`, `run` | The network, time, and the course of a run |

mod act;
mod api;
mod checker;
mod clock;
mod controller_manager;
mod disruption;
mod fleet;
mod kube_scheduler;
mod kubelet;
mod lending;
mod objects;
mod owners;
mod replica;
mod run;
mod store;
mod teams;
mod workload;
mod world;

use std::env::VarError;

use self::checker::Tally;
use self::run::run;

const CLAIMS_BY_DEFAULT: u64 = 3_000;

fn setting(name: &str) -> Option<u64> {
    match std::env::var(name) {
        Ok(text) => Some(text.parse().unwrap_or_else(|error| panic!("{name} must be a whole number: {error}"))),
        Err(VarError::NotPresent) => None,
        Err(error) => panic!("{name}: {error}"),
    }
}

#[test]
fn invariants_hold_under_faults() {
    if let Some(seed) = setting("TESSERA_SEED") {
        return println!("{:#?}", run(seed, true));
    }
    let claims = setting("TESSERA_CLAIMS").unwrap_or(CLAIMS_BY_DEFAULT);
    let mut tally = Tally::default();
    let mut seeds = setting("TESSERA_FIRST_SEED").unwrap_or(0)..;
    while tally.claims < claims
        && let Some(seed) = seeds.next()
    {
        tally += std::panic::catch_unwind(|| run(seed, false)).unwrap_or_else(|_reported| {
            panic!("replay with: TESSERA_SEED={seed} cargo test --workspace --test simulation invariants")
        });
    }
    println!("up to seed {}: {tally:#?}", seeds.start - 1);
    let met = [
        tally.allocated_by_kube_scheduler,
        tally.erased,
        tally.reservations,
        tally.stalled_watches,
        tally.failovers,
        tally.victims,
        tally.members_started,
        tally.reclaimed,
        tally.loans,
        tally.guests_displaced,
    ];
    assert!(!met.contains(&0), "the runs were too tame: {tally:?}");
}

#[test]
fn a_seed_always_gives_the_same_run() {
    assert_eq!(run(1, false), run(1, false));
}
