//! `gpu-load`, a stand-in for a CUDA program: it takes memory on its first device and keeps working there.
//!
//! It runs only on the simulator. Where no driver is mounted it loads the node's, as a program on the host would.

use std::convert::Infallible;
use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::Parser;
use tessera_simulator::{Machine, parse_size};

use crate::cuda::{self, Cuda, at};

const STEP: Duration = Duration::from_millis(100);

/// Hold memory on the first visible GPU or MIG device
#[derive(Parser)]
#[command(name = "gpu-load")]
struct Options {
    /// How much to hold with the context, such as 3Gi
    #[arg(long, value_parser = parse_size)]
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
    /// Call CUDA only when this file appears, as a notebook does, and then remove the file
    #[arg(long, value_name = "FILE")]
    on_demand: Option<PathBuf>,
    /// Use some managed memory too
    #[arg(long)]
    managed: bool,
    /// Launch a kernel that never ends
    #[arg(long)]
    endless: bool,
    /// With --on-demand, have another thread ask about a stream again and again, as JAX does
    #[arg(long, requires = "on_demand")]
    polls: bool,
}

fn poll(cuda: &Cuda, context: u64, stream: u64) -> anyhow::Result<Infallible> {
    loop {
        let mut is_capturing = u32::MAX;
        cuda.call("cuCtxSetCurrent", &[context])?;
        cuda.call("cuStreamIsCapturing", &[stream, at(&mut is_capturing)])?;
        anyhow::ensure!(is_capturing == 0, "the stream's capture status is {is_capturing}");
        cuda.call("cuStreamQuery", &[stream])?;
        sleep(STEP);
    }
}

fn start_polling(cuda: Arc<Cuda>) -> anyhow::Result<()> {
    let context = cuda.get("cuCtxGetCurrent", &[])?;
    let stream = cuda.get("cuStreamCreate", &[0])?;
    std::thread::spawn(move || {
        let Err(error) = poll(&cuda, context, stream);
        eprintln!("{error:#}");
        std::process::exit(1)
    });
    Ok(())
}

fn work_on_demand(cuda: &Cuda, file: &Path) -> anyhow::Result<()> {
    for round in 1.. {
        while !file.exists() {
            sleep(STEP / 5);
        }
        std::fs::remove_file(file)?;
        cuda.call("cuCtxSynchronize", &[])?;
        let mut held = 0u64;
        cuda.call("gpusimDescribeContext", &[at(&mut [0u8; 128]), 128, at(&mut held)])?;
        println!("round {round} with {} MiB", held >> 20);
    }
    Ok(())
}

pub fn run() -> anyhow::Result<()> {
    let Options { memory, utilization, seconds, ignore_errors, on_demand, managed, endless, polls } = Options::parse();
    let cuda = Cuda::load(cuda::LIBRARY).or_else(|_| Cuda::load(Machine::from_env().kernel().join(cuda::LIBRARY)))?;
    let cuda = Arc::new(cuda);
    cuda.start(0)?;
    let kernel = cuda.kernel("busy")?;
    let mut place = [0u8; 128];
    let mut held = 0u64;
    cuda.call("gpusimDescribeContext", &[at(&mut place), 128, at(&mut held)])?;
    if memory > held {
        cuda.get("cuMemAlloc_v2", &[memory - held])?;
    }
    if managed {
        cuda.get("cuMemAllocManaged", &[1 << 20, 1])?;
    }
    if endless {
        cuda.call("cuLaunchKernel", &cuda::launch(cuda.kernel("endless")?, 1))?;
    }
    let utilization = if on_demand.is_some() { 0 } else { utilization };
    cuda.call("cuLaunchKernel", &cuda::launch(kernel, u64::from(utilization) + 1))?;
    println!("holding {} MiB on {}", memory.max(held) >> 20, CStr::from_bytes_until_nul(&place)?.to_string_lossy());

    if polls {
        start_polling(cuda.clone())?;
    }
    if let Some(file) = on_demand {
        return work_on_demand(&cuda, &file);
    }
    let start = Instant::now();
    let mut failed = false;
    while seconds.is_none_or(|seconds| start.elapsed().as_secs() < seconds) {
        sleep(STEP);
        match cuda.call("cuCtxSynchronize", &[]) {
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
