//! Access to the state file, which all of a node's processes share.
//!
//! A writer takes an `flock` and renames a new file into place, so one that is killed leaves no torn state and readers
//! need no lock. A reader keeps the file that it parsed open: while it does, the inode number cannot be reused, and an
//! unchanged number means an unchanged state.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Context;

use crate::error::{Error, Result};
use crate::state::{GpuState, State};

const STATE: &str = "state.json";
/// Has a line for each call, while calls are counted.
const CALLS: &str = "calls";
const STATE_LOCK: &str = "state.lock";
/// Every NVML session holds this shared, which shows in all namespaces and ends with the process.
const SESSIONS_LOCK: &str = "sessions.lock";

/// How often a blocked call looks at the state again.
pub(crate) const POLL: Duration = Duration::from_millis(20);

/// The simulated hardware behind one kernel folder.
#[derive(Clone, Debug)]
pub struct Machine {
    kernel: PathBuf,
    parsed: Arc<Mutex<Option<Parsed>>>,
}

#[derive(Debug)]
struct Parsed {
    _file: File,
    inode: u64,
    state: Arc<State>,
}

/// An `flock`, released explicitly because a child that another thread is starting shares the descriptor.
pub(crate) struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Machine {
    pub fn open(kernel: &Path) -> Self {
        Self { kernel: kernel.to_owned(), parsed: Arc::default() }
    }

    /// The machine at `$GPUSIM_DIR`, or else at `/var/lib/gpusim`.
    pub fn from_env() -> Self {
        Self::open(Path::new(&std::env::var_os("GPUSIM_DIR").unwrap_or_else(|| "/var/lib/gpusim".into())))
    }

    pub fn kernel(&self) -> &Path {
        &self.kernel
    }

    pub fn read(&self) -> anyhow::Result<State> {
        self.snapshot().map(Arc::unwrap_or_clone)
    }

    /// What every call of the driver does first. `name` is that of an NVML function with no version, or `compute-policy`.
    pub fn begin_call(&self, name: &str) -> Result<()> {
        let conditions = &self.snapshot()?.conditions;
        if conditions.counts_calls {
            let log = File::options().create(true).append(true).open(self.kernel.join(CALLS));
            log.and_then(|mut log| log.write_all(format!("{name}\n").as_bytes())).context("count a call")?;
        }
        if conditions.unsupported.contains(name) { Err(Error::NotSupported) } else { Ok(()) }
    }

    /// Joins the GPUs that are on an NVSwitch to an NVLink clique that spans nodes.
    pub fn join_clique(&self, id: u32) -> anyhow::Result<()> {
        self.update(|state| state.clique = Some(id))?;
        Ok(())
    }

    /// The current state, for the price of a `stat` while it is unchanged.
    pub fn snapshot(&self) -> anyhow::Result<Arc<State>> {
        let path = self.kernel.join(STATE);
        let mut parsed = self.parsed.lock().unwrap_or_else(PoisonError::into_inner);
        let mut load = || -> io::Result<_> {
            let current = fs::metadata(&path)?.ino();
            if let Some(parsed) = parsed.as_ref().filter(|parsed| parsed.inode == current) {
                return Ok(parsed.state.clone());
            }
            let file = File::open(&path)?;
            let state = Arc::new(serde_json::from_str::<State>(&io::read_to_string(&file)?)?);
            *parsed = Some(Parsed { inode: file.metadata()?.ino(), _file: file, state: state.clone() });
            Ok(state)
        };
        load().with_context(|| format!("read {}", path.display()))
    }

    /// Makes one call that changes GPU `index`, subject to privilege and to the injected faults.
    ///
    /// The latency is spent under a lock of the GPU's own, so calls on one GPU queue and calls on several overlap.
    pub fn change<T>(&self, index: usize, change: impl FnOnce(&mut GpuState) -> Result<T>) -> Result<T> {
        let latency = self.reach(index)?.latency_millis;
        if latency > 0 {
            let _turn = self.lock(&gpu_lock(index))?;
            sleep(Duration::from_millis(latency));
        }
        self.update(|state| {
            state.changes += 1;
            match state.gpus.get_mut(index) {
                None => Err(Error::InvalidArgument),
                Some(gpu) if gpu.lost => Err(Error::GpuIsLost),
                Some(_) if !rustix::process::geteuid().is_root() => Err(Error::NoPermission),
                Some(gpu) => change(gpu),
            }
        })?
    }

    /// The state, once GPU `index` answers: this fails if it is lost and blocks while it hangs.
    pub(crate) fn reach(&self, index: usize) -> Result<Arc<State>> {
        loop {
            let state = self.snapshot()?;
            match state.gpus.get(index) {
                None => return Err(Error::InvalidArgument),
                Some(gpu) if gpu.lost => return Err(Error::GpuIsLost),
                Some(gpu) if gpu.hung => sleep(POLL),
                Some(_) => return Ok(state),
            }
        }
    }

    /// Runs `edit` under the state lock, and stores whatever it changed.
    pub(crate) fn update<T>(&self, edit: impl FnOnce(&mut State) -> T) -> anyhow::Result<T> {
        let _lock = self.lock(STATE_LOCK)?;
        let before = self.snapshot()?;
        let mut state = State::clone(&before);
        let outcome = edit(&mut state);
        if state != *before {
            self.store(&state)?;
        }
        Ok(outcome)
    }

    /// Makes the lock files and the first state in an empty kernel folder.
    pub(crate) fn create(&self, state: &State) -> anyhow::Result<()> {
        let of_gpus = (0..state.gpus.len()).flat_map(|index| [gpu_lock(index), open_lock(index)]);
        for name in of_gpus.chain([STATE_LOCK, SESSIONS_LOCK].map(String::from)) {
            let path = self.kernel.join(name);
            create_readable(&path).with_context(|| format!("create {}", path.display()))?;
        }
        self.store(state)
    }

    fn store(&self, state: &State) -> anyhow::Result<()> {
        let draft = self.kernel.join("state.draft");
        let path = self.kernel.join(STATE);
        // A killed writer may have left a draft that belongs to another user.
        let _ = fs::remove_file(&draft);
        let store = || -> io::Result<()> {
            create_readable(&draft)?.write_all(&serde_json::to_vec(state)?)?;
            fs::rename(&draft, &path)
        };
        store().with_context(|| format!("write {}", path.display()))
    }

    /// Marks an NVML session as open until the result is dropped.
    pub(crate) fn hold_session(&self) -> anyhow::Result<Lock> {
        self.wait_for(SESSIONS_LOCK, File::lock_shared)
    }

    /// Marks a GPU as open until the result is dropped.
    pub(crate) fn hold_gpu(&self, index: usize) -> anyhow::Result<Lock> {
        self.wait_for(&open_lock(index), File::lock_shared)
    }

    /// Keeps NVML sessions from opening a GPU until the result is dropped, or gives none if one has it open.
    pub(crate) fn exclude_sessions_from(&self, index: usize) -> anyhow::Result<Option<Lock>> {
        self.try_to_lock(&open_lock(index))
    }

    /// Keeps NVML sessions from starting until the result is dropped, or gives none if one is open.
    pub(crate) fn exclude_sessions(&self) -> anyhow::Result<Option<Lock>> {
        self.try_to_lock(SESSIONS_LOCK)
    }

    fn try_to_lock(&self, name: &str) -> anyhow::Result<Option<Lock>> {
        let path = self.kernel.join(name);
        let file = File::open(&path).with_context(|| format!("open {}", path.display()))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Lock(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("lock {}", path.display())),
        }
    }

    fn lock(&self, name: &str) -> anyhow::Result<Lock> {
        self.wait_for(name, File::lock)
    }

    fn wait_for(&self, name: &str, take: fn(&File) -> io::Result<()>) -> anyhow::Result<Lock> {
        let path = self.kernel.join(name);
        let file = File::open(&path).with_context(|| format!("open {}", path.display()))?;
        loop {
            match take(&file) {
                Ok(()) => return Ok(Lock(file)),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error).with_context(|| format!("lock {}", path.display())),
            }
        }
    }
}

fn gpu_lock(index: usize) -> String {
    format!("gpu{index}.lock")
}

fn open_lock(index: usize) -> String {
    format!("gpu{index}-open.lock")
}

/// Creates a file that every user can read, whatever the umask.
pub(crate) fn create_readable(path: &Path) -> io::Result<File> {
    let file = File::create(path)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Spec;

    #[test]
    fn concurrent_updates_are_all_kept_and_seen_by_an_earlier_reader() {
        let kernel = tempfile::tempdir().unwrap();
        let reader = Machine::open(kernel.path());
        reader.create(&State::new(&Spec::parse("n", "t4").unwrap())).unwrap();
        assert_eq!(reader.read().unwrap().changes, 0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                let writer = Machine::open(kernel.path());
                scope.spawn(move || {
                    for _ in 0..10 {
                        writer.update(|state| state.changes += 1).unwrap();
                    }
                });
            }
        });
        assert_eq!(reader.read().unwrap().changes, 40);
    }
}
