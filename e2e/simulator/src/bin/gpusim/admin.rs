//! `gpusim` under its own name: sets up and inspects a simulated machine without a cluster.

use std::path::PathBuf;

use clap::Parser;
use tessera_simulator::{Fault, Machine, Spec, Virtualization, install, reboot};

use crate::mount;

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
        /// The node's part in NVIDIA vGPU
        #[arg(long, value_enum, default_value_t)]
        virtualization: Virtualization,
    },
    /// Reboot the machine that `install` made in FOLDER
    Reboot { folder: PathBuf },
    /// Mount a sysfs that reacts to writes, and serve it until SIGTERM
    Sysfs {
        /// The machine's kernel folder
        #[arg(long, value_name = "KERNEL_DIR")]
        kernel: PathBuf,
        mountpoint: PathBuf,
    },
    /// Print the state of the machine at $GPUSIM_DIR
    State,
    /// Make something happen to the machine at $GPUSIM_DIR
    #[command(subcommand)]
    Fault(Fault),
}

pub fn run() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Install { folder, gpus, node, driver_version, nvlink_pairs, virtualization } => {
            let spec = Spec::parse(&node, &gpus)?;
            let spec = Spec {
                driver_version: driver_version.unwrap_or(spec.driver_version),
                nvlink_pairs,
                virtualization,
                ..spec
            };
            let program = std::env::current_exe()?;
            let library = program.with_file_name("libtessera_simulator.so");
            install(&spec, &folder.join("kernel"), &folder.join("root"), &library, &program)
        }
        Command::Reboot { folder } => reboot(&folder.join("kernel"), &folder.join("root")),
        Command::Sysfs { kernel, mountpoint } => mount::run(&kernel, &mountpoint),
        Command::State => {
            println!("{}", serde_json::to_string_pretty(&Machine::from_env().read()?)?);
            Ok(())
        }
        Command::Fault(fault) => Machine::from_env().apply(&fault),
    }
}
