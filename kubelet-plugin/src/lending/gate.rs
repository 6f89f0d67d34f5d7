//! The plugin's side of a claim's gate, at which its processes' calls of CUDA wait. The processes' side is in
//! `shim/src/dispatch/relay/gate.rs`.
//!
//! A gate is a file of one byte in the run folder. Each process that has come to it keeps a lock on it, whose length tells
//! where in the process's memory its meter is.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};
use tessera_lending::Gate;

use crate::host::cdi::Mount;
use crate::host::container_files::VIEW;
use crate::record::ClaimUid;
use crate::settings::Settings;
use crate::storage;

const SLOT_SIZE: u64 = 1 << 42;
const SLOTS: u64 = 1 << 20;
const METER_ALIGNMENT: u64 = 64;
const MOST_PROCESSES: usize = 4096;
/// A gate is made a moment before its claim's record.
const ORPHAN_AFTER: Duration = Duration::from_secs(60);

const STARTED: u32 = 1;
pub const MANAGED: u32 = 2;
pub const SHARED: u32 = 4;
pub const UNGUARDED: u32 = 8;

/// What one process reports of its calls.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Meter {
    pub pid: u32,
    pub is_in_call: bool,
    pub is_waiting: bool,
    /// Changes as each call ends, but for those that only ask how things stand.
    pub calls: u32,
    pub marks: u32,
}

impl Meter {
    /// For a process whose meter cannot be read. It is taken to ask for its GPU, and to be unfit to suspend.
    pub fn presumed(pid: u32) -> Meter {
        Meter { pid, is_waiting: true, marks: STARTED | UNGUARDED, ..Default::default() }
    }

    /// Whether it has started CUDA.
    pub fn has_started(&self) -> bool {
        self.marks & STARTED != 0
    }
}

pub fn folder(settings: &Settings) -> PathBuf {
    settings.host.run_dir.join("gates")
}

pub fn path(settings: &Settings, uid: &ClaimUid) -> PathBuf {
    folder(settings).join(uid.to_string())
}

pub fn exists(settings: &Settings, uid: &ClaimUid) -> bool {
    path(settings, uid).exists()
}

pub fn mount(settings: &Settings, uid: &ClaimUid) -> Mount {
    Mount { host: path(settings, uid), container: format!("{VIEW}/gate").into() }
}

fn byte_of(state: Gate) -> u8 {
    match state {
        Gate::Open => b'o',
        Gate::Crowded => b'w',
        Gate::Closed => b'c',
    }
}

/// A gate that is there stays as it is, since containers may have it.
pub fn create(settings: &Settings, uid: &ClaimUid, state: Gate) -> anyhow::Result<()> {
    let make = || -> io::Result<()> {
        let draft = tempfile::NamedTempFile::new_in(folder(settings))?;
        draft.as_file().write_all_at(&[byte_of(state)], 0)?;
        draft.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
        draft.persist_noclobber(path(settings, uid))?;
        Ok(())
    };
    if exists(settings, uid) { Ok(()) } else { make().context("making the claim's gate") }
}

pub fn set(path: &Path, state: Gate) -> anyhow::Result<()> {
    File::options().write(true).open(path)?.write_all_at(&[byte_of(state)], 0).context("setting a gate")
}

/// `None` if the process has ended.
fn read_meter(pid: u32, address: u64) -> Option<Meter> {
    let mut words = [[0; 4]; 4];
    let read = File::open(format!("/proc/{pid}/mem"))
        .and_then(|memory| memory.read_exact_at(words.as_flattened_mut(), address));
    let [inside, waiting, calls, marks] = words.map(u32::from_ne_bytes);
    match read {
        Ok(()) => Some(Meter { pid, is_in_call: inside > 0, is_waiting: waiting > 0, calls, marks }),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => None,
        Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => None,
        Err(_) => Some(Meter::presumed(pid)),
    }
}

/// The meters of the gate's processes. The kernel reports only one lock in a range, so the rest of it is searched again.
fn meters(gate: &File) -> io::Result<Vec<Meter>> {
    let mut meters = Vec::new();
    let mut unsearched = Vec::from_iter(std::iter::once(0..SLOTS));
    while let Some(slots) = unsearched.pop()
        && meters.len() < MOST_PROCESSES
    {
        if slots.is_empty() {
            continue;
        }
        let length = (slots.end - slots.start) * SLOT_SIZE;
        let range = Flock { start: slots.start * SLOT_SIZE, length, ..Flock::from(FlockType::WriteLock) };
        let Some(lock) = fcntl_getlk(gate, &range)? else { continue };
        let slot = (lock.start / SLOT_SIZE).max(slots.start);
        // A process that is still taking its slot has a lock of one byte. No process has a lock as long as a slot.
        if (1..SLOT_SIZE).contains(&lock.length) {
            unsearched.extend([slots.start..slot, slot + 1..slots.end]);
        }
        if let Some(pid) = lock.pid
            && (2..SLOT_SIZE).contains(&lock.length)
        {
            meters.extend(read_meter(pid.as_raw_pid().cast_unsigned(), (lock.length - 1) * METER_ALIGNMENT));
        }
    }
    meters.sort_by_key(|meter| meter.pid);
    Ok(meters)
}

/// The gate's state and its processes. `None` if there is no gate.
pub fn read(path: &Path) -> anyhow::Result<Option<(Gate, Vec<Meter>)>> {
    let gate = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.context("opening a gate")?,
    };
    let mut byte = [0];
    gate.read_exact_at(&mut byte, 0).context("reading a gate")?;
    let state = [Gate::Open, Gate::Crowded].into_iter().find(|state| byte_of(*state) == byte[0]);
    Ok(Some((state.unwrap_or(Gate::Closed), meters(&gate).context("listing a gate's processes")?)))
}

/// Removes the gates of the claims that are no longer prepared.
/// A gate that still has processes stays, since they would pass it.
pub fn remove_unless(settings: &Settings, is_prepared: impl Fn(&ClaimUid) -> bool) -> anyhow::Result<()> {
    for name in storage::names_in(&folder(settings)) {
        let path = folder(settings).join(&name);
        if ClaimUid::try_from(name).is_ok_and(|uid| is_prepared(&uid)) {
            continue;
        }
        let age = fs::metadata(&path).and_then(|file| file.modified()).map(|time| time.elapsed().unwrap_or_default());
        if age.is_ok_and(|age| age > ORPHAN_AFTER) && meters(&File::open(&path)?)?.is_empty() {
            fs::remove_file(&path).context("removing a gate")?;
        }
    }
    Ok(())
}
