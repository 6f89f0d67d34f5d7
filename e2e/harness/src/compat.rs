//! `./dev compat`: whatever worked with the last release must work with the checkout. Additions are always fine.
//!
//! The release's side comes from its `tree` where that is cheap, and from a `recording` of its programs where they
//! would have to be built and run. Each part gathers the same facts of the checkout, and compares in a pure function.

mod chart;
mod flags;
mod metrics;
mod observation;
mod output;
mod recording;
mod records;
mod rust_items;
mod schema;
mod tree;
mod upgrade;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueEnum};

use self::recording::Recording;
use self::tree::ReleasedTree;
use crate::cluster::local;
use crate::machine::Machine;

/// One thing of the release that no longer works, in words.
type Break = String;

#[derive(Args)]
pub struct Options {
    /// Compare only these parts.
    parts: Vec<Part>,
    /// Make this commit the release: build it, run it, and write down what its programs do.
    #[arg(long, value_name = "COMMIT", conflicts_with = "parts")]
    record: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// The programs' subcommands and flags
    Flags,
    /// The chart's values
    Helm,
    /// The plugin's stored records, and the GpuNode CRD
    Records,
    /// The public items of the library crates
    Rust,
    /// The JSON of `kubectl gpu` and the metrics, in a cluster. This needs root
    Output,
    /// Pods that run through an upgrade and a rollback. This needs root and builds the release, so `./dev test` leaves it out
    Upgrade,
}

impl Part {
    fn title(self) -> &'static str {
        match self {
            Part::Flags => "subcommands and flags",
            Part::Helm => "Helm values",
            Part::Records => "stored records",
            Part::Rust => "public Rust items",
            Part::Upgrade => "running pods",
            Part::Output => "JSON output and metrics",
        }
    }

    fn breaks(self, machine: &Machine, recording: &Recording, tree: &ReleasedTree) -> Result<Vec<Break>> {
        match self {
            Part::Flags => Ok(flags::breaks(&recording.commands, &flags::read(machine)?)),
            Part::Helm => chart::check(machine, tree),
            Part::Records => records::check(machine, tree),
            Part::Rust => rust_items::check(machine, tree),
            Part::Upgrade => upgrade::check(machine, tree),
            Part::Output => {
                let today = observation::make(machine, &recording::folder(machine), tree)?;
                let mut breaks = output::breaks(&recording.output, &today.output);
                breaks.extend(metrics::breaks(&recording.metrics, &today.metrics));
                Ok(breaks)
            }
        }
    }
}

fn check(machine: &Machine, parts: &[Part]) -> Result<()> {
    let recording = Recording::read(machine)?;
    let tree = ReleasedTree::unpack(machine, &recording.commit)?;
    let mut count = 0;
    for part in parts {
        println!("== {} against the release {:.7}", part.title(), tree.commit);
        for found in part.breaks(machine, &recording, &tree)? {
            println!("BROKEN  {found}");
            count += 1;
        }
    }
    ensure!(count == 0, "the checkout breaks what was released; breaks named above: {count}");
    println!("compat: nothing is broken");
    Ok(())
}

/// Checks the parts that need no build of the release, and runs `work`. The Rust items take minutes of building and no
/// cluster, so they go beside it.
pub fn check_all_beside(machine: &Machine, work: impl FnOnce() -> Result<()>) -> Result<()> {
    local::check_machine()?;
    check(machine, &[Part::Flags, Part::Helm, Part::Records, Part::Output])?;
    std::thread::scope(|scope| {
        let comparing = scope.spawn(|| check(machine, &[Part::Rust]));
        let worked = work();
        let compared = comparing.join().map_err(|panic| anyhow!("comparing the Rust items panicked: {panic:?}"))?;
        worked.and(compared)
    })
}

fn check_all(machine: &Machine) -> Result<()> {
    local::check_machine()?;
    check(machine, Part::value_variants())
}

pub fn run(machine: &Machine, options: &Options) -> Result<()> {
    match &options.record {
        Some(commit) => Recording::make(machine, commit)?.write(machine),
        None if options.parts.is_empty() => check_all(machine),
        None => check(machine, &options.parts),
    }
}
