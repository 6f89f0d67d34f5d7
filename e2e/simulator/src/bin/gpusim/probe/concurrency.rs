//! Threads and forks.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::{Result, anyhow, ensure};

use super::{memory, ways};
use crate::cuda::{Cuda, Function, at};

const PLAIN: [&str; 2] = ["cuMemAlloc_v2", "cuMemFree_v2"];
const POOLED: [&str; 2] = ["cuMemAllocAsync", "cuMemFreeAsync"];
/// How each thread allocates and frees.
const THREADS: [[&str; 2]; 5] = [PLAIN, PLAIN, POOLED, POOLED, POOLED];
const ROUNDS: usize = 20;

/// Returns the child's PID in the parent. The child runs `work`, which says whether it went well, and ends.
fn fork(work: impl FnOnce() -> bool) -> Result<libc::pid_t> {
    // SAFETY: the child only calls into the driver and the C library, and ends without running destructors.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error().into()),
        // SAFETY: as above.
        0 => unsafe { libc::_exit(if work() { 0 } else { 1 }) },
        child => Ok(child),
    }
}

pub fn leave_child() -> Result<()> {
    // SAFETY: it has no precondition.
    fork(|| unsafe { libc::pause() } == 0)?;
    Ok(())
}

/// The driver refuses a child of a process that uses CUDA. It must do so at once, whatever other threads were doing.
fn fork_and_allocate(allocate: Function, times: usize) -> Result<()> {
    for _ in 0..times {
        let child = fork(|| allocate.call(&[at(&mut 0u64), 4 << 20]).is_err())?;
        let mut status = 0;
        // SAFETY: the pointer is to a value that outlives the call.
        let ended = unsafe { libc::waitpid(child, &mut status, 0) };
        ensure!(ended == child && status == 0, "a child ended with {status}");
    }
    Ok(())
}

/// Several threads compete for all the memory, while this one forks so many times.
pub fn churn(cuda: &Cuda, forks: usize) -> Result<()> {
    let context = cuda.get("cuCtxGetCurrent", &[])?;
    let (before, _) = memory(cuda)?;
    let is_forking = AtomicBool::new(true);
    let held = AtomicU64::new(0);
    let compete = |[allocate, free]: [&str; 2]| {
        cuda.call("cuCtxSetCurrent", &[context])?;
        let size = |number: u64| if number.is_multiple_of(2) { 1024 } else { (before / 6) << 20 };
        for _ in (0..).take_while(|round| *round < ROUNDS || is_forking.load(Ordering::SeqCst)) {
            let got = ways::until_refused(8, |number| {
                let address = cuda.get(allocate, &[size(number)])?;
                let all = held.fetch_add(size(number), Ordering::SeqCst) + size(number);
                ensure!(all <= before << 20, "the threads got {} MiB of {before}", all >> 20);
                Ok(address)
            })?;
            for (number, address) in (0..).zip(got) {
                held.fetch_sub(size(number), Ordering::SeqCst);
                cuda.call(free, &[address])?;
            }
            cuda.call("cuCtxSynchronize", &[])?;
        }
        anyhow::Ok(())
    };
    let allocate = cuda.function("cuMemAlloc_v2")?;
    std::thread::scope(|scope| {
        let threads = THREADS.map(|functions| scope.spawn(move || compete(functions)));
        let forked = fork_and_allocate(allocate, forks);
        is_forking.store(false, Ordering::SeqCst);
        for thread in threads {
            thread.join().map_err(|_| anyhow!("a thread panicked"))??;
        }
        forked
    })?;
    println!("after {} threads and {forks} forks, {} MiB of {before} are free", THREADS.len(), memory(cuda)?.0);
    Ok(())
}
