//! `cuda-probe STEP...`: tries what a container can have of its GPU, on the simulator or on the real driver.
//!
//! | Step | Does |
//! |---|---|
//! | `info` | Prints the memory that CUDA and NVML report, in MiB |
//! | `ways` | Fills the GPU in each way that CUDA has, frees it again, and prints what it got |
//! | `take=SIZE` | Allocates until it has this much or is refused, and keeps it |
//! | `threads`, `forks` | Allocates and frees from several threads, and forks meanwhile |
//! | `child` | Leaves a child behind that only waits |
//! | `times=LIBRARY` | Compares the time of calls with those of the driver's own library |
//! | `stray` | Makes an illegal access |
//! | `device=N` | Moves to another device |
//! | `by-address`, `per-thread` | Takes functions from `cuGetProcAddress` from here on |
//! | `wait` | Waits for good, and calls nothing |

mod concurrency;
mod times;
mod ways;

use anyhow::{Result, bail};
use nvml_wrapper::Nvml;
use tessera_simulator::parse_size;

use crate::cuda::{self, Cuda, Source, at};

/// The free and the total MiB.
fn memory(cuda: &Cuda) -> Result<(u64, u64)> {
    let mut total = 0u64;
    let free = cuda.get("cuMemGetInfo_v2", &[at(&mut total)])?;
    Ok((free >> 20, total >> 20))
}

fn info(cuda: &Cuda, device: u64) -> Result<()> {
    let (free, total) = memory(cuda)?;
    println!("cuda: {free} free of {total}, device {}", cuda.get("cuDeviceTotalMem_v2", &[device])? >> 20);
    let memory = Nvml::init()?.device_by_index(device as u32)?.memory_info()?;
    println!("nvml: {} free and {} used of {}", memory.free >> 20, memory.used >> 20, memory.total >> 20);
    Ok(())
}

fn take(cuda: &Cuda, most: u64) -> Result<()> {
    const STEP: u64 = 64 << 20;
    let got = ways::until_refused(most / STEP, |_| cuda.get("cuMemAlloc_v2", &[STEP]))?;
    println!("took {} MiB", (got.len() as u64 * STEP) >> 20);
    Ok(())
}

pub fn run(steps: &[&str]) -> Result<()> {
    let mut cuda = Cuda::load(cuda::LIBRARY)?;
    let mut device = 0;
    let mut is_started = false;
    for step in steps {
        let (name, value) = step.split_once('=').unwrap_or((step, ""));
        match name {
            "by-address" => cuda.source = Source::ProcAddress(0),
            "per-thread" => cuda.source = Source::ProcAddress(2),
            "device" => {
                device = value.parse()?;
                is_started = false;
            }
            _ => {
                if !is_started {
                    cuda.start(device)?;
                    is_started = true;
                }
                perform(&cuda, device, name, value)?;
            }
        }
    }
    Ok(())
}

fn perform(cuda: &Cuda, device: u64, name: &str, value: &str) -> Result<()> {
    match name {
        "info" => info(cuda, device),
        "ways" => ways::try_all(cuda),
        "take" => take(cuda, parse_size(value)?),
        "threads" => concurrency::churn(cuda, 0),
        "forks" => concurrency::churn(cuda, 50),
        "child" => concurrency::leave_child(),
        "times" => times::compare(cuda, &Cuda::load(value)?),
        "stray" => {
            cuda.call("cuLaunchKernel", &cuda::launch(cuda.kernel("stray")?, 1))?;
            cuda.call("cuCtxSynchronize", &[])
        }
        "wait" => loop {
            std::thread::park();
        },
        _ => bail!("there is no step {name}"),
    }
}
