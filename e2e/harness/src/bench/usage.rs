//! `./dev bench usage`: whether `kubectl gpu usage` is right, and whether a large fleet's month fits Prometheus's limits.

mod month;
mod remote_write;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use self::month::Month;
use super::targets;
use crate::cluster::{self, Options, items};
use crate::machine::{Machine, Run};
use crate::prometheus::{Prometheus, Scraping};
use crate::scripted_usage::{self, Comparison};

/// A tenth of Prometheus's default limit on the samples that one query holds. A query that needs more fails.
const MOST_SAMPLES: &str = "--query.max-samples=5000000";
/// Its default limit on one query's time.
const MOST_SECONDS: f64 = 120.0;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// A workload of known GPU time on a real cluster, while the leader and the plugin restart
    Scripted,
    /// A made-up month, written into a real Prometheus
    Month,
}

#[derive(Args)]
pub struct Flags {
    #[arg(long, value_enum)]
    only: Option<Part>,
    /// The month's nodes, of eight GPUs each
    #[arg(long, default_value_t = 625)]
    nodes: usize,
    /// Write the month's report by budget into this HTML file
    #[arg(long)]
    page: Option<PathBuf>,
}

fn scripted(machine: &Machine) -> Result<()> {
    let comparisons = cluster::with(machine, &Options::of(&["--gpus=h100:4"]), |cluster| {
        cluster.clear()?;
        scripted_usage::run(cluster, &Prometheus::scraping(cluster, Scraping::Twice, &[])?)
    })?;
    for comparison in &comparisons {
        let Comparison { what, known, reported } = comparison;
        println!("{what}: {reported:.1} s against {known:.1} s, off by {:.1}%", comparison.error_percent());
    }
    targets(&[(comparisons.iter().all(|comparison| comparison.error_percent() <= 5.0), "each figure is within 5%")])
}

fn month(machine: &Machine, flags: &Flags) -> Result<()> {
    let config = json!({"global": {"query_log_file": "queries.log"}});
    let settings = ["--web.enable-remote-write-receiver", "--storage.tsdb.retention.time=40d", MOST_SAMPLES];
    let prometheus = Prometheus::start(machine, "127.0.0.1", &config, &settings)?;
    let month = Month::before(Timestamp::now(), flags.nodes);
    println!("Writing 30 days of {} GPUs into Prometheus", 8 * flags.nodes);
    let known = month.write(&prometheus)?;
    println!("{} million samples", known.samples / 1_000_000);
    // It would otherwise still be compacting.
    prometheus.wait_until_idle()?;

    let usage = |flags: &[&str]| {
        let mut command = machine.command("kubectl-gpu");
        command.args(["usage", "--prometheus", &prometheus.url()]).args(month.flags()).args(flags).output_of()
    };
    let mut worst_error: f64 = 0.0;
    let mut counts_the_gpus = true;
    let mut shows_the_outage = true;
    for by in ["namespace", "label:app"] {
        let began = Instant::now();
        let report: Value = usage(&["-o=json", "--by", by])?.parse()?;
        println!("by {by}: {} rows in {:.0} s", items(&report["rows"]).len(), began.elapsed().as_secs_f64());
        for (figure, seconds) in [("allocatedHours", known.held_seconds), ("busyHours", known.busy_seconds)] {
            let reported = report["total"][figure].as_f64().context("no total")?;
            let comparison = Comparison { what: figure.into(), known: seconds / 3600.0, reported };
            println!(
                "  {figure}: {reported:.0} against {:.0}, off by {:.2}%",
                comparison.known,
                comparison.error_percent()
            );
            worst_error = worst_error.max(comparison.error_percent());
        }
        let capacity = |figure: &str| report["capacity"][figure].as_f64().context("no capacity");
        let gpus = capacity("hours")? * 3600.0 / capacity("measuredSeconds")?;
        println!("  the cluster had {gpus:.2} GPUs");
        counts_the_gpus &= gpus.round() as usize == 8 * flags.nodes;
        let days_without_data = items(&report["periods"]).iter().filter(|period| period["total"].is_null()).count();
        shows_the_outage &= days_without_data == 1;
    }
    if let Some(page) = &flags.page {
        std::fs::write(
            page,
            usage(&["-o=html", "--by=budget", "--price=h100=2.50", "--price=l4=0.70", "--currency=USD"])?,
        )?;
    }

    let queries = prometheus.read("queries.log")?.lines().map(str::parse).collect::<Result<Vec<Value>, _>>()?;
    let times = queries.iter().filter_map(|query| query["stats"]["timings"]["execTotalTime"].as_f64());
    let seconds = times.reduce(f64::max).context("the log of queries has no times")?;
    println!("the slowest query took {seconds:.1} s: {:.1}% of the limit", 100.0 * seconds / MOST_SECONDS);
    targets(&[
        (seconds < MOST_SECONDS, "every query is within Prometheus's limit of time, and a tenth of that of samples"),
        (worst_error <= 5.0, "the totals are within 5% of what was used outside the outage"),
        (counts_the_gpus, "the capacity is that of the cluster's GPUs"),
        (shows_the_outage, "the day on which Prometheus was down has no figures"),
    ])
}

pub fn run(machine: &Machine, flags: &Flags) -> Result<()> {
    machine.fetch("scenarios")?;
    if flags.only != Some(Part::Month) {
        scripted(machine)?;
    }
    if flags.only != Some(Part::Scripted) {
        month(machine, flags)?;
    }
    Ok(())
}
