//! `gpusim` under its own name: sets up and inspects a simulated machine without a cluster.

use std::path::PathBuf;

use clap::Parser;
use tessera_simulator::{Fault, Machine, Spec, install, reboot};

/// Simulated NVIDIA GPUs
#[derive(Parser)]
enum Command {
    /// Make a machine in FOLDER/kernel (its $GPUSIM_DIR) and FOLDER/root (its driver root), replacing both
    Install {
        folder: PathBuf,
        /// Such as h100:8,t4:2
        gpus: String,
        #[arg(long, default_value = "node")]
        node: String,
        #[arg(long)]
        driver_version: Option<String>,
        /// Bridge the GPUs in pairs, in place of an NVSwitch
        #[arg(long)]
        nvlink_pairs: bool,
    },
    /// Reboot the machine that `install` made in FOLDER
    Reboot { folder: PathBuf },
    /// Print the state of the machine at $GPUSIM_DIR
    State,
    /// Make something happen to the machine at $GPUSIM_DIR
    #[command(subcommand)]
    Fault(Fault),
}

pub fn run() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Install { folder, gpus, node, driver_version, nvlink_pairs } => {
            let spec = Spec::parse(&node, &gpus)?;
            let spec = Spec { driver_version: driver_version.unwrap_or(spec.driver_version), nvlink_pairs, ..spec };
            let program = std::env::current_exe()?;
            let library = program.with_file_name("libtessera_simulator.so");
            install(&spec, &folder.join("kernel"), &folder.join("root"), &library, &program)
        }
        Command::Reboot { folder } => reboot(&folder.join("kernel"), &folder.join("root")),
        Command::State => {
            println!("{}", serde_json::to_string_pretty(&Machine::from_env().read()?)?);
            Ok(())
        }
        Command::Fault(fault) => Machine::from_env().apply(&fault),
    }
}
