//! What a large fleet costs the scheduler, in process, and what costly pods cost a bystander, on a real cluster.

mod bystander;
mod costly;
mod fleet;

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::targets;
use crate::machine::Machine;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Decisions and memory, with no cluster
    Fleet,
    /// A plain pod's time to bind, on a real cluster
    Bystander,
}

#[derive(Args)]
pub struct Flags {
    /// Run only this half.
    #[arg(long)]
    only: Option<Part>,
    /// The size of the large fleet. The small one has a tenth of that, and there are 20 claims for each node.
    #[arg(long, default_value_t = 5000, value_name = "N", value_parser = clap::value_parser!(u32).range(100..=50_000))]
    nodes: u32,
}

pub fn run(machine: &Machine, flags: &Flags) -> Result<()> {
    let mut results = Vec::new();
    if flags.only != Some(Part::Bystander) {
        results.extend(fleet::run(flags.nodes)?);
    }
    if flags.only != Some(Part::Fleet) {
        results.extend(bystander::run(machine)?);
    }
    targets(&results)
}
