//! What `./dev` hands over to: development clusters, end-to-end scenarios and benchmarks.

/// `ensure!` as the last expression of a function or closure.
macro_rules! holds {
    ($($arguments:tt)*) => {{
        anyhow::ensure!($($arguments)*);
        anyhow::Ok(())
    }};
}

mod agreement;
mod bench;
mod checks;
mod cluster;
mod compat;
mod decoy;
mod demo;
mod direct;
mod fuzz;
mod golden;
mod gpu_check;
mod images;
mod machine;
mod probe;
mod prometheus;
mod reference;
mod release;
mod scenarios;
mod scripted_usage;
mod tutorial;
mod workloads;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};

use crate::cluster::local::Local;
use crate::cluster::{Cluster, Options};
use crate::machine::Machine;

#[derive(Parser)]
#[command(name = "./dev", bin_name = "./dev", about = "Tessera's development clusters, tests and benchmarks")]
enum Command {
    /// Start a cluster with simulated GPUs, run the examples, show who got what, and clean up.
    Demo,
    /// Run the format check, the linters, the unit tests, the tutorial, the comparison with the release, and the scenarios.
    Test {
        /// Run only the scenarios whose names contain one of these.
        only: Vec<String>,
        /// Run only the scenarios, all of them on kind.
        #[arg(long)]
        kind: bool,
        /// Run only the scenarios, in the order that this number stands for.
        #[arg(long, value_name = "SEED")]
        shuffle: Option<u64>,
        /// Run only the format check, the linters and the unit tests. They need no cluster and no root.
        #[arg(long, conflicts_with_all = ["only", "kind", "shuffle"])]
        quick: bool,
    },
    /// Run the commands of docs/tutorial.md, and compare their output with the page.
    Tutorial,
    /// Check that everything of the last release still works.
    Compat(compat::Options),
    /// Leave a cluster running with the chart installed.
    Up(Options),
    /// Run a command with KUBECONFIG set and kubectl, helm and kubectl-gpu on PATH.
    Exec {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Make something happen to a node or its simulated GPUs, which are named by index.
    Fault {
        /// The first node with GPUs, unless given.
        #[arg(long, global = true)]
        node: Option<String>,
        #[command(subcommand)]
        fault: Fault,
    },
    /// Run one benchmark beside its baseline.
    Bench {
        #[command(subcommand)]
        bench: bench::Bench,
    },
    /// Feed each parser made-up input, and look for panics, hangs and runaway memory.
    Fuzz(fuzz::Options),
    /// Check Tessera against this machine's real GPU, changing none of its settings.
    GpuCheck {
        /// Run only the checks whose names contain one of these.
        only: Vec<String>,
    },
    /// Copy the programs into a folder, for a machine with no Rust. There, set TESSERA_BUNDLE to it.
    Bundle { folder: PathBuf },
    /// Build the image archive, the packaged chart, plain manifests, and kubectl-gpu with its krew manifest.
    Release(release::Options),
    /// Rewrite the files that are generated from the code.
    Generate,
    /// Remove the cluster.
    Down,
}

#[derive(Subcommand)]
enum Fault {
    /// End every container, empty /run, and bring the GPUs back reset and with other device numbers
    Reboot,
    /// Restart the kubelet, which deletes the node's ResourceSlices
    RestartKubelet,
    #[command(flatten)]
    Gpu(tessera_simulator::Fault),
    #[command(flatten)]
    Condition(tessera_simulator::Condition),
}

fn inject_fault(cluster: &Cluster, node: Option<String>, fault: &Fault) -> anyhow::Result<()> {
    let node = node.as_deref().unwrap_or(cluster.node());
    anyhow::ensure!(
        cluster.nodes().iter().any(|known| known == node),
        "--node: use one of {}",
        cluster.nodes().join(", ")
    );
    match fault {
        Fault::Reboot => cluster.backend.reboot(node),
        Fault::RestartKubelet => cluster.backend.restart_kubelet(node),
        Fault::Gpu(fault) => cluster.backend.fault(node, fault),
        Fault::Condition(condition) => Local::find(&cluster.machine)?.impose(condition),
    }
}

fn run() -> anyhow::Result<()> {
    let command = Command::parse();
    let machine = Machine::find()?;
    match command {
        Command::Demo => demo::run(&machine),
        Command::Test { quick: true, .. } => checks::quick(&machine),
        Command::Test { only, kind, shuffle, quick: false } => {
            if only.is_empty() && !kind && shuffle.is_none() {
                checks::all(&machine)?;
                tutorial::run(&machine)?;
                return compat::check_all_beside(&machine, || scenarios::run(&machine, &only, kind, shuffle));
            }
            scenarios::run(&machine, &only, kind, shuffle)
        }
        Command::Tutorial => tutorial::run(&machine),
        Command::Compat(options) => compat::run(&machine, &options),
        Command::Up(options) => {
            cluster::up(&machine, &options)?;
            println!("Try: ./dev exec kubectl get gpunodes");
            Ok(())
        }
        Command::Exec { command } => cluster::enter(&machine, |cluster| {
            Err(cluster.command(&command[0]).args(&command[1..]).exec())
                .with_context(|| format!("running {}", command[0]))
        }),
        Command::Fault { node, fault } => cluster::enter(&machine, |cluster| inject_fault(cluster, node, &fault)),
        Command::Bench { bench } => bench::run(&machine, &bench),
        Command::Fuzz(options) => fuzz::run(&machine, &options),
        Command::GpuCheck { only } => gpu_check::run(&machine, &only),
        Command::Bundle { folder } => machine.bundle(&folder),
        Command::Release(options) => release::run(&machine, &options),
        Command::Generate => {
            for (path, content) in checks::generated(&machine)? {
                std::fs::write(path, content)?;
            }
            Ok(())
        }
        Command::Down => cluster::down(&machine),
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
