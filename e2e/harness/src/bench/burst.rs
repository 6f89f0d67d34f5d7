//! A burst of pods on a real control plane with hollow nodes: Tessera beside kube-scheduler alone.
//!
//! Packing is measured with pods arriving one after another through the webhook. Speed is measured on a backlog
//! that was created while nothing allocated, since creating pods takes the same processor as serving them.

mod figures;
mod provisioner;
mod stage;
mod writes;

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, ValueEnum};

use self::figures::Figures;
use self::stage::{Contender, Gating, Stage};
use self::writes::Writes;
use super::bindings::Bindings;
use super::mix::{self, Mix, Replica, SLICES_PER_NODE};
use super::{Target, mean, targets};
use crate::cluster::{self, Options};
use crate::machine::Machine;

const SPEED_NODES: u32 = 64;
const SPEED_LIMIT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Packing,
    Speed,
}

#[derive(Args)]
pub struct Flags {
    /// Run only this half.
    #[arg(long)]
    only: Option<Part>,
    /// Use only this mix. Without this, packing is measured on both and speed on the bare one.
    #[arg(long)]
    mix: Option<Mix>,
    /// Measure packing on this many nodes.
    #[arg(long, default_value_t = 16, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=SPEED_NODES.into()))]
    nodes: u32,
    /// Measure packing on this many seeds.
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// Run kube-scheduler, which takes minutes, on only the first N seeds. 0 leaves it out of both halves.
    #[arg(long, value_name = "N")]
    baseline_seeds: Option<u64>,
}

impl Flags {
    fn seeds_of(&self, contender: Contender) -> u64 {
        match self.baseline_seeds {
            Some(seeds) if contender != Contender::Tessera => seeds.min(self.seeds),
            _ => self.seeds,
        }
    }
}

/// The percent allocated on each seed.
fn pack(stage: &mut Stage, contender: Contender, mix: Mix, seeds: u64) -> Result<Vec<f64>> {
    let start = Instant::now();
    let mut percents = Vec::new();
    let mut rates = Vec::new();
    for seed in 1..=seeds {
        let pods = mix::fill(mix, stage.nodes, seed);
        stage.prepare(&pods)?;
        let figures = provisioner::during(stage.cluster, || {
            let bindings = Bindings::watch(stage.cluster);
            stage.create(&pods, Gating::ByWebhook)?;
            Figures::collect(stage.cluster, &bindings, &pods, Duration::MAX)
        })?;
        percents.push(figures.percent);
        rates.push(figures.rate);
    }
    println!(
        "  {:32} {:10} {:5.1}% {percents:.1?}  {:5.1} pods/s  (took {:.0?})",
        contender.name(),
        mix.name(),
        mean(&percents),
        mean(&rates),
        start.elapsed()
    );
    Ok(percents)
}

fn packing(stage: &mut Stage, flags: &Flags) -> Result<Vec<Target>> {
    let mixes = flags.mix.map_or(vec![Mix::Bare, Mix::Realistic], |mix| vec![mix]);
    println!(
        "{} nodes, seeds 1 to {}: percent of the {} compute slices allocated, and pods bound a second as they arrive",
        flags.nodes,
        flags.seeds,
        flags.nodes * SLICES_PER_NODE
    );
    if mixes.contains(&Mix::Realistic) {
        let pods = Vec::from_iter((1..=flags.seeds).flat_map(|seed| mix::fill(Mix::Realistic, flags.nodes, seed)));
        println!("The realistic mix: {}", mix::describe(&pods));
    }
    stage.install(Contender::Tessera)?;
    let own = mixes.iter().map(|mix| pack(stage, Contender::Tessera, *mix, flags.seeds)).collect::<Result<Vec<_>>>()?;
    for baseline in [Contender::Default, Contender::MostAllocated] {
        let seeds = flags.seeds_of(baseline);
        if seeds == 0 {
            continue;
        }
        stage.install(baseline)?;
        for (mix, own) in mixes.iter().zip(&own) {
            let theirs = pack(stage, baseline, *mix, seeds)?;
            println!(
                "    Tessera allocates {:.2} times that on the same seeds",
                mean(&own[..theirs.len()]) / mean(&theirs)
            );
        }
    }
    let target = |(mix, percents): (&Mix, &Vec<f64>)| match mix {
        Mix::Bare => (mean(percents) >= 98.5, "at least 98.5% of compute slices are allocated on the bare mix"),
        Mix::Realistic => (mean(percents) >= 98.0, "at least 98% of compute slices are allocated on the realistic mix"),
    };
    Ok(mixes.iter().zip(&own).map(target).collect())
}

fn serve_backlog(stage: &mut Stage, contender: Contender, pods: &[Replica]) -> Result<Figures> {
    stage.install(contender)?;
    stage.prepare(pods)?;
    let cluster = stage.cluster;
    let bindings = Bindings::watch(cluster);
    let before = stage.while_stopped(|gating| {
        stage.create(pods, gating)?;
        stage.wait_for_claims()?;
        Writes::read(cluster)
    })?;
    let figures = provisioner::during(cluster, || Figures::collect(cluster, &bindings, pods, SPEED_LIMIT))?;
    if figures.bound == pods.len() {
        // Events are written after the bindings.
        std::thread::sleep(Duration::from_secs(5));
    }
    let writes = Writes::read(cluster)?.since(&before);
    println!(
        "  {:32} {:5.1} pods/s, {:.1} with pauses left out; {} pods bound, {:.1}% allocated",
        contender.name(),
        figures.rate,
        figures.rate_between_pauses,
        figures.bound,
        figures.percent
    );
    if contender == Contender::Tessera {
        for (bound, seconds) in &figures.pauses {
            println!("    A pause of {seconds:.1} s after {bound} pods");
        }
    }
    writes.print_for_each(figures.bound);
    Ok(figures)
}

fn speed(machine: &Machine, flags: &Flags) -> Result<Vec<Target>> {
    let mix = flags.mix.unwrap_or(Mix::Bare);
    let pods = mix::fill(mix, SPEED_NODES, 1);
    println!("{SPEED_NODES} nodes, a backlog of {} {} pods, for at most {SPEED_LIMIT:?}:", pods.len(), mix.name());
    // What one contender leaves behind would slow the API server down for the next.
    let measure = |contender| on_new_cluster(machine, SPEED_NODES, |stage| serve_backlog(stage, contender, &pods));
    let own = measure(Contender::Tessera)?;
    if flags.seeds_of(Contender::Default) == 0 {
        return Ok(Vec::new());
    }
    let theirs = measure(Contender::Default)?;
    let ratio = own.rate_between_pauses / theirs.rate_between_pauses;
    println!("  ratio {ratio:.2} with the pauses of both left out");
    println!("  ratio {:.2} with only kube-scheduler's left out", own.rate / theirs.rate_between_pauses);
    println!("  ratio {:.2} with none left out", own.rate / theirs.rate);
    Ok(vec![(ratio >= 5.0, "at least 5 times the default scheduler's pods a second, with pauses left out")])
}

fn on_new_cluster<T: Send>(
    machine: &Machine,
    nodes: u32,
    work: impl FnOnce(&mut Stage) -> Result<T> + Send,
) -> Result<T> {
    let options = Options::of(&[&format!("--hollow-nodes={nodes}"), "--feature-gates=DRAPartitionableDevices=true"]);
    cluster::with(machine, &options, |cluster| work(&mut Stage::new(cluster)?))
}

pub fn run(machine: &Machine, flags: &Flags) -> Result<()> {
    let mut results = Vec::new();
    if flags.only != Some(Part::Speed) {
        results.extend(on_new_cluster(machine, flags.nodes, |stage| packing(stage, flags))?);
    }
    if flags.only != Some(Part::Packing) {
        results.extend(speed(machine, flags)?);
    }
    targets(&results)
}
