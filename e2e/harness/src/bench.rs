//! Benchmarks. Each runs beside its baseline, prints the figures, and fails if their ratio misses its target.

mod bindings;
mod burst;
pub mod chaos;
mod churn;
mod gang;
mod idle;
mod mix;
mod prepare;
mod rig;
mod scale;
mod teams;
mod trace;
mod usage;
mod witness;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Subcommand;
pub use prepare::{PrepareTimes, prepare_times};

use crate::machine::Machine;

#[derive(Subcommand)]
pub enum Bench {
    /// Preparing a whole GPU, against one claim read and one synced write; and the plugin's memory
    Prepare,
    /// Preparing 56 slices on eight GPUs, against seven on one
    Slices,
    /// Packing and speed on a real control plane with hollow nodes, against kube-scheduler alone
    Burst(burst::Flags),
    /// Waiting times under arrivals and departures, against first fit and best fit
    Churn,
    /// A decision on 5,000 nodes against one on 500; memory for 100,000 claims; and a pod's wait beside costly ones
    Scale(scale::Flags),
    /// Claims of all kinds under kills, outages and forced deletes, with and without the ledger's webhook
    Chaos {
        #[arg(long, default_value_t = 5000)]
        claims: usize,
        /// How often each kind of fault is injected
        #[arg(long, default_value_t = 30)]
        faults: usize,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Placing a gang of 128 pods among 5,000 nodes, against placing its pods one by one
    Gang,
    /// Delays of teams that lend each other GPUs, against fixed quotas
    Teams {
        /// A CSV file with the columns team, arrival_s, duration_s and gpus.
        trace: PathBuf,
    },
    /// The GPU time that guests get from idle model servers, against all idle time, and what the servers pay
    Idle {
        /// The folder with genai_pods.csv and genai_busy.csv.
        folder: PathBuf,
    },
    /// The figures of `kubectl gpu usage` against known ones, and a month of 5,000 GPUs against Prometheus's limits
    Usage(usage::Flags),
    /// Packing of Alibaba's GPU trace and of mixes made from it, against FGD, best fit and first fit
    Trace {
        /// The folder with openb_node_list_gpu_node.csv and openb_pod_list_default.csv.
        folder: PathBuf,
        /// Draw the results into this SVG file.
        #[arg(long)]
        chart: Option<PathBuf>,
    },
}

pub fn run(machine: &Machine, bench: &Bench) -> anyhow::Result<()> {
    match bench {
        Bench::Prepare => prepare::whole(machine),
        Bench::Slices => prepare::slices(machine),
        Bench::Burst(flags) => burst::run(machine, flags),
        Bench::Churn => churn::run(),
        Bench::Scale(flags) => scale::run(machine, flags),
        Bench::Chaos { claims, faults, seed } => chaos::run(machine, *claims, *faults, *seed),
        Bench::Gang => gang::run(),
        Bench::Teams { trace } => teams::run(trace),
        Bench::Idle { folder } => idle::run(folder),
        Bench::Usage(flags) => usage::run(machine, flags),
        Bench::Trace { folder, chart } => trace::run(machine, folder, chart.as_deref()),
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len().max(1) as f64
}

fn quantile(values: &[f64], part: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() as f64 * part) as usize).or(sorted.last()).copied().unwrap_or(f64::NAN)
}

/// The MiB in a field, such as `VmRSS`, of a process's status file.
fn memory_mib(status: &str, field: &str) -> anyhow::Result<f64> {
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.trim_matches([':', '\t', ' ', 'k', 'B']).parse::<f64>().ok());
    Ok(kib.with_context(|| format!("no {field}"))? / 1024.0)
}

/// Whether a target was met, and what it is.
type Target = (bool, &'static str);

/// Prints each target with whether it was met, and fails if any was not.
fn targets(targets: &[(bool, &str)]) -> anyhow::Result<()> {
    for (met, target) in targets {
        println!("{} {target}", if *met { "met:   " } else { "MISSED:" });
    }
    ensure!(targets.iter().all(|(met, _)| *met), "a target was missed");
    Ok(())
}
