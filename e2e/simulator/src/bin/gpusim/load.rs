//! `gpu-load`, a stand-in for a CUDA program: it takes memory on its first device and keeps working there.
//!
//! As CUDA does, it joins the MPS server if a control daemon answers, and otherwise runs without MPS and its limits.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use clap::Parser;
use tessera_simulator::Machine;
use tessera_simulator::processes::{Context, Registration, Role};

use crate::mps_daemon::{ATTACH, Attachment, Grant};
use crate::{cuda, mps_control};

const STEP: Duration = Duration::from_millis(100);

/// Hold memory on the first visible GPU or MIG device
#[derive(Parser)]
#[command(name = "gpu-load")]
struct Options {
    /// How much to take, such as 3Gi
    #[arg(long, value_parser = cuda::parse_size)]
    memory: u64,
    /// The percentage of the time to keep the device busy; 0 holds the memory and does no work
    #[arg(long, value_name = "PERCENT", default_value_t = 100, value_parser = clap::value_parser!(u32).range(..=100))]
    utilization: u32,
    /// Exit after this long, and not only when killed
    #[arg(long)]
    seconds: Option<u64>,
    /// Stay alive when work on the device starts to fail, as a program that checks no return codes does
    #[arg(long)]
    ignore_errors: bool,
}

pub fn run() -> anyhow::Result<()> {
    let Options { memory, utilization, seconds, ignore_errors } = Options::parse();
    let machine = Machine::from_env();
    let devices = cuda::devices(&machine)?;
    let device = &devices[0];

    let (role, how) = match attach(device)? {
        Some(grant) => {
            let own_limit = cuda::memory_limit(&variable("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", ""), &devices)?;
            let limit = own_limit.into_iter().chain(grant.memory).min();
            ensure!(limit.is_none_or(|limit| memory <= limit), "CUDA error 2: out of memory");
            let threads = cuda::parse_percentage(&variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "100"))?;
            (Role::MpsClient(grant.server), format!("MPS, {}% of threads", threads.min(grant.threads)))
        }
        None => (Role::Direct, "no MPS".to_owned()),
    };
    let registration =
        Registration::new(&machine, Context { devices: vec![device.clone()], memory, utilization, role })?;
    println!("holding {} MiB on {device} ({how})", memory >> 20);

    let start = Instant::now();
    let mut failed = false;
    while seconds.is_none_or(|seconds| start.elapsed().as_secs() < seconds) {
        sleep(STEP);
        match registration.step(&machine) {
            Err(error) if !ignore_errors => return Err(error),
            Err(error) if !failed => {
                eprintln!("{error:#}");
                failed = true;
            }
            _ => {}
        }
    }
    Ok(())
}

fn variable(name: &str, default: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| default.to_owned())
}

/// Joins the MPS server, or gives none if no daemon answers.
fn attach(device: &str) -> anyhow::Result<Option<Grant>> {
    let request = format!("{ATTACH} {device} {}", rustix::process::geteuid().as_raw());
    while let Ok(reply) = mps_control::send(&request) {
        match serde_json::from_str(&reply).context("CUDA error 805: the MPS control daemon gave no answer")? {
            Attachment::Granted(grant) => return Ok(Some(grant)),
            Attachment::Wait => sleep(STEP),
            Attachment::Refused(reason) => bail!("CUDA error 805: cannot join the MPS server: {reason}"),
        }
    }
    Ok(None)
}
