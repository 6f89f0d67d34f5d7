//! The simulated driver's programs in one binary, which acts by the name that it is called with.

mod admin;
mod cuda;
mod load;
mod mount;
mod mps_control;
mod mps_daemon;
mod mps_server;
mod probe;
mod signals;
mod smi;
mod sysfs;

use std::path::Path;
use std::process::ExitCode;

use anyhow::anyhow;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().collect();
    let Some((program, arguments)) = arguments.split_first() else { return ExitCode::FAILURE };
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    signals::exit_on_termination();
    let outcome = match Path::new(program).file_name().and_then(|name| name.to_str()) {
        Some("nvidia-smi") => smi::run(&arguments),
        Some("nvidia-cuda-mps-control") => mps_control::run(&arguments),
        Some(mps_server::PROGRAM) => mps_server::run(&arguments),
        Some("nvidia-debugdump") => Err(anyhow!("simulated GPUs have nothing to dump")),
        Some("gpu-load") => load::run(),
        Some("cuda-probe") => probe::run(&arguments),
        _ => admin::run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
