//! The calls with which one process suspends another.
//!
//! As in the real driver, a thread of the suspended process does the work. So a step goes on if its caller dies, a later call
//! waits for it, and a process that a signal has stopped never answers. The moves take about as long as on an H100. The
//! memory does not become the process's RAM.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::driver::{self, Driver};
use crate::Machine;
use crate::cuda_error::{self, Failure};
use crate::nvml::pointers::{In, Out};
use crate::processes::{self, Role};

const FIRST_DRIVER: u32 = 580;
const SUFFIX: &str = ".checkpoints";
const FIXED_SECONDS: f64 = 0.3;
const OUT_SECONDS_PER_GIB: f64 = 0.7;
const IN_SECONDS_PER_GIB: f64 = 0.24;

/// Discriminants are those of `CUprocessState`.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running = 0,
    Locked = 1,
    Checkpointed = 2,
    Failed = 3,
}

#[derive(Clone, Copy)]
enum Call {
    GetState,
    Lock,
    Checkpoint,
    Restore,
    Unlock,
}

const CALLS: [Call; 5] = [Call::GetState, Call::Lock, Call::Checkpoint, Call::Restore, Call::Unlock];

static PHASE: Mutex<Phase> = Mutex::new(Phase::Running);
static UNLOCKED: Condvar = Condvar::new();

fn phase() -> MutexGuard<'static, Phase> {
    PHASE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What each of the process's own calls does first. No lock takes effect until the result is dropped.
///
/// The real driver holds most calls of a locked process. Those that wait for the GPU or ask about its work crash one that is checkpointed.
pub fn wait_until_running(name: &str) -> impl Drop {
    let phase = phase();
    if matches!(*phase, Phase::Checkpointed | Phase::Failed)
        && (name.contains("Synchronize") || name.ends_with("Query") || name.ends_with("_ptsz"))
    {
        std::process::abort();
    }
    UNLOCKED.wait_while(phase, |phase| *phase != Phase::Running).unwrap_or_else(PoisonError::into_inner)
}

fn held(driver: &mut Driver) -> Result<u64> {
    Ok((0..driver.devices.len()).map(|device| driver.held(device)).sum())
}

fn sleep_for_transfer(seconds_per_gib: f64) -> Result<()> {
    let gib = driver::with(held)? as f64 / f64::from(1 << 30);
    sleep(Duration::from_secs_f64(FIXED_SECONDS + seconds_per_gib * gib));
    Ok(())
}

/// Sets how busy the process keeps its devices to what its kernels ask for, or to nothing.
fn let_kernels_run(driver: &mut Driver, may_run: bool) -> Result<()> {
    let utilization = if may_run { driver.utilization } else { 0 };
    for presence in driver.presences.values_mut() {
        presence.registration.change(&driver.machine, presence.registration.context().memory, utilization)?;
    }
    Ok(())
}

fn lock(limit: Duration) -> Result<()> {
    let is_endless = driver::with(|driver| {
        let is_mps_client =
            |presence: &driver::Presence| matches!(presence.registration.context().role, Role::MpsClient(_));
        let is_on_mig = driver.devices.iter().any(|uuid| uuid.starts_with("MIG-"));
        ensure!(!is_on_mig && !driver.presences.values().any(is_mps_client), Failure::NotSupported);
        Ok(driver.has_endless_kernel)
    })?;
    if is_endless {
        sleep(if limit.is_zero() { Duration::MAX } else { limit });
        bail!(Failure::NotReady);
    }
    *phase() = Phase::Locked;
    driver::with(|driver| let_kernels_run(driver, false))
}

fn checkpoint() -> Result<()> {
    ensure!(!driver::with(|driver| Ok(driver.has_managed_memory))?, Failure::NotSupported);
    *phase() = Phase::Checkpointed;
    sleep_for_transfer(OUT_SECONDS_PER_GIB)?;
    driver::with(|driver| {
        for device in 0..driver.devices.len() {
            driver.hold(device, 0)?;
        }
        Ok(())
    })
}

/// The memory is taken after a moment, so that another process has time to take it first.
fn restore() -> Result<()> {
    sleep(Duration::from_secs_f64(FIXED_SECONDS / 2.0));
    let taken = driver::with(|driver| {
        for device in 0..driver.devices.len() {
            driver.hold(device, driver.held(device))?;
        }
        Ok(())
    });
    if taken.is_err() {
        *phase() = Phase::Failed;
        return taken;
    }
    sleep_for_transfer(IN_SECONDS_PER_GIB)?;
    *phase() = Phase::Locked;
    Ok(())
}

fn perform(call: Call, limit: Duration) -> Result<()> {
    let before = *phase();
    match (call, before) {
        (Call::GetState, _) => Ok(()),
        (_, Phase::Failed) => bail!(Failure::OperatingSystem),
        (Call::Lock, Phase::Running) => lock(limit),
        (Call::Checkpoint, Phase::Locked) => checkpoint(),
        (Call::Restore, Phase::Checkpointed) => restore(),
        (Call::Unlock, Phase::Locked) => {
            driver::with(|driver| let_kernels_run(driver, true))?;
            *phase() = Phase::Running;
            UNLOCKED.notify_all();
            Ok(())
        }
        _ => bail!(Failure::IllegalState),
    }
}

fn read_words(stream: &mut UnixStream) -> std::io::Result<[u32; 2]> {
    let mut words = [[0; 4]; 2];
    stream.read_exact(words.as_flattened_mut())?;
    Ok(words.map(u32::from_ne_bytes))
}

fn write_words(stream: &mut UnixStream, words: [u32; 2]) -> std::io::Result<()> {
    stream.write_all(words.map(u32::to_ne_bytes).as_flattened())
}

fn answer(mut stream: UnixStream) -> std::io::Result<()> {
    let [call, millis] = read_words(&mut stream)?;
    let outcome = CALLS.get(call as usize).context(Failure::InvalidValue);
    let status = cuda_error::code(outcome.and_then(|call| perform(*call, Duration::from_millis(millis.into()))));
    write_words(&mut stream, [status, *phase() as u32])
}

/// Starts the thread that answers other processes.
pub fn listen(kernel: &Path) -> Result<()> {
    let path = kernel.join(processes::FOLDER).join(format!(".{}{SUFFIX}", processes::own_suffix()));
    // A program that has been replaced through `exec` has left its own.
    if path.exists() {
        std::fs::remove_file(&path)?;
    }
    let listener = UnixListener::bind(&path).with_context(|| format!("listen on {}", path.display()))?;
    // A caller that only looks for another process, or has died, is no concern of this one.
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let _ = answer(stream);
        }
    });
    Ok(())
}

fn peer_of(stream: &UnixStream) -> Option<i32> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: the option is such a structure, which outlives the call.
    let status = unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &raw mut size)
    };
    (status == 0).then_some(peer.pid)
}

/// The state that the call leaves the process in.
fn ask(pid: i32, call: Call, limit_millis: u32) -> Result<u32> {
    let machine: Machine = driver::with(|driver| Ok(driver.machine.clone()))?;
    ensure!(machine.snapshot()?.driver_release().first() >= Some(&FIRST_DRIVER), Failure::NotSupported);
    let entries = std::fs::read_dir(machine.kernel().join(processes::FOLDER))?.flatten();
    let sockets = entries.filter(|entry| entry.file_name().to_string_lossy().ends_with(SUFFIX));
    let mut streams = sockets.filter_map(|entry| UnixStream::connect(entry.path()).ok());
    let exists = Path::new(&format!("/proc/{pid}")).exists();
    let missing = if exists { Failure::NotInitialized } else { Failure::OperatingSystem };
    let mut stream = streams.find(|stream| peer_of(stream) == Some(pid)).context(missing)?;
    let answer = write_words(&mut stream, [call as u32, limit_millis]).and_then(|()| read_words(&mut stream));
    let [status, state] = answer.context(Failure::OperatingSystem)?;
    ensure!(status == 0, cuda_error::Relayed(status));
    Ok(state)
}

/// The same for a call that gives only its `CUresult`.
fn command(pid: i32, call: Call, limit_millis: u32) -> u32 {
    cuda_error::code(ask(pid, call, limit_millis).map(|_state| ()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessGetState(pid: i32, state: Out<u32>) -> u32 {
    cuda_error::code(ask(pid, Call::GetState, 0).and_then(|found| Ok(state.put(found)?)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessLock(pid: i32, limit_millis: In<u32>) -> u32 {
    command(pid, Call::Lock, limit_millis.get().unwrap_or(0))
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessCheckpoint(pid: i32, _options: usize) -> u32 {
    command(pid, Call::Checkpoint, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessRestore(pid: i32, _options: usize) -> u32 {
    command(pid, Call::Restore, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessUnlock(pid: i32, _options: usize) -> u32 {
    command(pid, Call::Unlock, 0)
}
