//! What calls cost through the container's `libcuda.so.1`, as ratios to the driver's own in the same process.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::cuda::{Cuda, Failure, at, launch};

const PAIRS: usize = 101;
const BATCH: Duration = Duration::from_millis(10);

type Work<'a> = Box<dyn Fn() -> Result<(), Failure> + 'a>;

/// The seconds that one call took through each library.
struct Pair {
    ours: f64,
    bare: f64,
}

impl Pair {
    fn ratio(&self) -> f64 {
        self.ours / self.bare
    }
}

/// Runs batches of both in turns, so that what disturbs one disturbs the other, and prints the median ratio.
fn race<'a>(name: &str, [ours, bare]: [&'a Cuda; 2], prepare: impl Fn(&'a Cuda) -> Result<Work<'a>>) -> Result<()> {
    let our_work = prepare(ours)?;
    let bare_work = prepare(bare)?;
    let time = |work: &Work<'a>, calls: u32| {
        let start = Instant::now();
        for _ in 0..calls {
            work()?;
        }
        bare.call("cuCtxSynchronize", &[])?;
        anyhow::Ok(start.elapsed().as_secs_f64() / f64::from(calls))
    };
    time(&our_work, 20)?;
    let calls = (BATCH.as_secs_f64() / time(&bare_work, 20)?).ceil() as u32;
    let mut pairs = Vec::new();
    for round in 0..PAIRS {
        if round.is_multiple_of(2) {
            let ours = time(&our_work, calls)?;
            let bare = time(&bare_work, calls)?;
            pairs.push(Pair { ours, bare });
        } else {
            let bare = time(&bare_work, calls)?;
            let ours = time(&our_work, calls)?;
            pairs.push(Pair { ours, bare });
        }
    }
    pairs.sort_by(|left, right| left.ratio().total_cmp(&right.ratio()));
    let median = &pairs[PAIRS / 2];
    println!("time of {name}: {:.3} times the bare {:.2} µs", median.ratio(), median.bare * 1e6);
    Ok(())
}

pub fn compare(ours: &Cuda, bare: &Cuda) -> Result<()> {
    let kernel = ours.kernel("idle")?;
    race("a launch", [ours, bare], |cuda| {
        let function = cuda.function("cuLaunchKernel")?;
        Ok(Box::new(move || function.call(&launch(kernel, 1))))
    })?;
    race("a launch and a wait", [ours, bare], |cuda| {
        let function = cuda.function("cuLaunchKernel")?;
        let wait = cuda.function("cuCtxSynchronize")?;
        Ok(Box::new(move || function.call(&launch(kernel, 1)).and_then(|()| wait.call(&[]))))
    })?;
    let pair = |name, bytes, [allocate, free]: [&str; 2]| {
        race(name, [ours, bare], |cuda| {
            let allocate = cuda.function(allocate)?;
            let free = cuda.function(free)?;
            Ok(Box::new(move || {
                let mut address = 0u64;
                allocate.call(&[at(&mut address), bytes]).and_then(|()| free.call(&[address]))
            }))
        })
    };
    let plain = ["cuMemAlloc_v2", "cuMemFree_v2"];
    pair("allocating 256 MiB", 256 << 20, plain)?;
    pair("allocating 2 MiB", 2 << 20, plain)?;
    // With a neighbour in its block, a small allocation never reaches the kernel.
    ours.get("cuMemAlloc_v2", &[1024])?;
    pair("allocating 1 KiB", 1024, plain)?;
    let pooled = ["cuMemAllocAsync", "cuMemFreeAsync"];
    pair("taking 256 MiB from a pool", 256 << 20, pooled)?;
    pair("taking 1 MiB from a pool", 1 << 20, pooled)
}
