//! Offers generated pods, one at a time, to the controller and the real kube-scheduler in generated clusters. They
//! must agree on whether each fits, and kube-scheduler must bind it where the controller put it.
//!
//! `TESSERA_PODS` sets the number of pods, and `TESSERA_SEED` the seed of the first cluster. Each further cluster has
//! the next seed, so a cluster's own seed replays it.

mod dice;
mod names;
mod nodes;
mod plan;
mod pods;
mod provisioner;
mod rules;
mod stage;
mod storage;
mod tally;
mod verdict;

use std::env::{self, VarError};

use anyhow::{Context, Result};

use self::plan::Plan;
use self::tally::Tally;
use self::verdict::Comparison;
use super::{Scenario, scenario};
use crate::cluster::{Cluster, hollow};
use crate::workloads::nics;

const PODS: usize = 120;
const PODS_PER_CLUSTER: usize = 40;
const SEED: usize = 1;

pub fn all() -> Vec<Scenario> {
    vec![scenario!(generated_pods_fit_where_kube_scheduler_says, "h100:2")]
}

fn setting(name: &str, default: usize) -> Result<usize> {
    match env::var(name) {
        Err(VarError::NotPresent) => Ok(default),
        value => value?.parse().with_context(|| format!("{name} must be a whole number")),
    }
}

fn play(cluster: &Cluster, plan: &Plan, tally: &mut Tally) -> Result<()> {
    stage::build(cluster, plan)?;
    let mut comparison = Comparison::start(cluster)?;
    stage::wait_until_seen(cluster, &mut comparison, plan)?;
    for pod in &plan.offered {
        let verdicts = comparison.offer(pod)?;
        if !verdicts.is_bound() {
            stage::withdraw(cluster, pod)?;
        }
        tally.record(plan.seed, pod, &verdicts);
    }
    Ok(())
}

fn generated_pods_fit_where_kube_scheduler_says(cluster: &Cluster) -> Result<()> {
    let pods = setting("TESSERA_PODS", PODS)?;
    let first_seed = setting("TESSERA_SEED", SEED)? as u64;
    let mut tally = Tally::default();
    stage::create_namespaces(cluster)?;
    nics::with_class(cluster, || {
        for (seed, offered) in (first_seed..).zip((0..pods).step_by(PODS_PER_CLUSTER)) {
            let plan = Plan::generate(seed, PODS_PER_CLUSTER.min(pods - offered));
            hollow::with_heartbeats(cluster, || play(cluster, &plan, &mut tally))
                .with_context(|| format!("with seed {seed}"))?;
            stage::clear(cluster)?;
        }
        Ok(())
    })?;
    stage::remove_namespaces(cluster)?;
    tally.print();
    tally.check()
}
