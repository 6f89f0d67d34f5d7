//! A trace of several teams' jobs in simulated time: through the scheduler with budgets that lend, and under fixed quotas.

mod lending;
mod quotas;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{mean, quantile, targets};

const NODES: u32 = 160;
const GPUS: u32 = 8 * NODES;
const PROMPT_SECONDS: f64 = 300.0;

/// One row of the trace.
#[derive(Deserialize)]
struct Job {
    team: String,
    arrival_s: u64,
    duration_s: u64,
    gpus: u32,
}

/// By team, in GPUs.
type Guarantees<'a> = BTreeMap<&'a str, u32>;

impl Job {
    fn gpu_seconds(&self) -> f64 {
        f64::from(self.gpus) * self.duration_s as f64
    }
}

fn read(trace: &Path) -> Result<Vec<Job>> {
    let mut jobs: Vec<Job> = csv::Reader::from_path(trace)?.deserialize().collect::<Result<_, _>>()?;
    ensure!(
        !jobs.is_empty() && jobs.iter().all(|job| job.gpus > 0 && job.duration_s > 0),
        "give jobs that have GPUs and a duration"
    );
    jobs.sort_by_key(|job| job.arrival_s);
    Ok(jobs)
}

/// Each team gets its largest job, and a share of the rest by its GPU hours.
fn guarantees(jobs: &[Job]) -> Result<Guarantees<'_>> {
    let mut teams: BTreeMap<&str, (u32, f64)> = BTreeMap::new();
    for job in jobs {
        let (largest, work) = teams.entry(&job.team).or_default();
        *largest = job.gpus.max(*largest);
        *work += job.gpu_seconds();
    }
    let rest = GPUS.checked_sub(teams.values().map(|(largest, _)| largest).sum());
    let rest = f64::from(rest.with_context(|| format!("the teams' largest jobs need more than {GPUS} GPUs together"))?);
    let all_work: f64 = teams.values().map(|(_, work)| work).sum();
    Ok(teams.into_iter().map(|(team, (largest, work))| (team, largest + (rest * work / all_work) as u32)).collect())
}

pub fn run(trace: &Path) -> Result<()> {
    let jobs = read(trace).with_context(|| format!("reading {}", trace.display()))?;
    let guarantees = guarantees(&jobs)?;
    let fixed = quotas::delays(&jobs, &guarantees);
    let lent = lending::replay(&jobs, &guarantees)?;
    println!(
        "{} jobs of {} teams on {NODES} nodes. Hours of delay, mean (95th percentile):",
        jobs.len(),
        guarantees.len()
    );
    for (name, delays) in [("budgets that lend", &lent.delays), ("fixed quotas", &fixed)] {
        println!("  {name:20} {:8.1} ({:.1})", mean(delays) / 3600.0, quantile(delays, 0.95) / 3600.0);
    }
    let within = lent.waits_within_guarantee.len();
    let prompt =
        lent.waits_within_guarantee.iter().filter(|wait| **wait <= PROMPT_SECONDS).count() as f64 / within as f64;
    let lost = lent.lost_gpu_seconds / jobs.iter().map(Job::gpu_seconds).sum::<f64>();
    println!("Of {within} jobs within their team's guarantee, {:.1}% start within five minutes.", 100.0 * prompt);
    println!("{} evictions lose {:.2}% of the GPU hours.", lent.evictions, 100.0 * lost);
    targets(&[
        (20.0 * mean(&lent.delays) <= mean(&fixed), "the mean delay is at most a twentieth of that under fixed quotas"),
        (prompt >= 0.95, "95% of the jobs within a guarantee start within five minutes"),
        (lost < 0.01, "evictions lose under 1% of the GPU hours"),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_borrower_starts_at_once_and_pays_for_its_eviction() -> Result<()> {
        let job = |team: &str, arrival_s, gpus| Job { team: team.into(), arrival_s, duration_s: 10_000, gpus };
        let jobs = [job("a", 0, 640), job("a", 100, 640), job("b", 5_000, 640)];
        let guarantees = Guarantees::from([("a", 640), ("b", 640)]);
        assert_eq!(quotas::delays(&jobs, &guarantees), [0.0, 9_900.0, 0.0]);
        let lent = lending::replay(&jobs, &guarantees)?;
        assert_eq!((lent.evictions, lent.lost_gpu_seconds), (1, 640.0 * 1_830.0));
        assert_eq!(lent.waits_within_guarantee, [0.0, 30.0]);
        assert_eq!(lent.delays, [0.0, 6_800.0, 30.0]);
        Ok(())
    }
}
