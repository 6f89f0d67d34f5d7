//! The programs that hold a context on a device.
//!
//! Each has a file in the kernel folder's `processes` that says what it holds, and keeps a POSIX lock on a hidden one
//! beside it. `F_GETLK` then tells any other process whether it lives, and its pid in the asker's own namespace. Deleting
//! the first file takes the context away.
//!
//! A process loses a POSIX lock when it closes any descriptor of the file, so it knows its own by their names.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context as _, bail, ensure};
use nvml_wrapper_sys::bindings::{
    nvmlComputeMode_enum_NVML_COMPUTEMODE_EXCLUSIVE_PROCESS as EXCLUSIVE_PROCESS,
    nvmlComputeMode_enum_NVML_COMPUTEMODE_PROHIBITED as PROHIBITED,
};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::{Flock, FlockType, fcntl_getlk};
use serde::{Deserialize, Serialize};

use crate::cuda_error::Failure;
use crate::machine::{Machine, create_readable};
use crate::state::{GpuState, Instance, State};

pub(crate) const FOLDER: &str = "processes";

/// How a process reaches the device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Direct,
    MpsServer,
    /// Works through the server that has this registration name.
    MpsClient(String),
}

/// What a process holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Context {
    /// UUIDs of GPUs or MIG devices. Only an MPS server has several.
    pub devices: Vec<String>,
    /// Bytes on each device.
    pub memory: u64,
    /// The percentage of the time for which it has work on the device.
    pub utilization: u32,
    pub role: Role,
}

impl Context {
    pub(crate) fn uses(&self, uuid: &str) -> bool {
        self.devices.iter().any(|device| device == uuid)
    }

    /// Whether this is on `instance`, or with none given, anywhere on `gpu`.
    pub(crate) fn is_on(&self, gpu: &GpuState, instance: Option<&Instance>) -> bool {
        match instance {
            Some(instance) => instance.compute.iter().any(|compute| self.uses(&compute.uuid)),
            None => self.uses(&gpu.uuid) || gpu.mig_devices().any(|(_, compute)| self.uses(&compute.uuid)),
        }
    }
}

/// A live process, as another one sees it.
#[derive(Clone, Debug)]
pub struct Process {
    /// The name of its registration.
    pub name: String,
    /// None when it is outside the caller's PID namespace.
    pub pid: Option<u32>,
    pub context: Context,
}

impl Process {
    /// Frees the process's memory and makes its further work fail. The process itself lives on.
    pub fn revoke(&self, kernel: &Path) -> io::Result<()> {
        fs::remove_file(kernel.join(FOLDER).join(&self.name))
    }
}

/// The live processes, oldest first.
pub fn list(kernel: &Path) -> anyhow::Result<Vec<Process>> {
    let folder = kernel.join(FOLDER);
    let entries = fs::read_dir(&folder).with_context(|| format!("list {}", folder.display()))?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut live: Vec<_> = names.filter(|name| !name.starts_with('.')).filter_map(|name| find(kernel, &name)).collect();
    live.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(live)
}

/// The process with this registration name, if it lives. A dead one's file is removed.
pub fn find(kernel: &Path, name: &str) -> Option<Process> {
    let path = kernel.join(FOLDER).join(name);
    let context = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
    if name.ends_with(&own_suffix()) {
        return Some(Process { name: name.to_owned(), pid: Some(std::process::id()), context });
    }
    let lock = File::open(hidden(&path, "lock")).ok()?;
    let Some(holder) = fcntl_getlk(&lock, &Flock::from(FlockType::WriteLock)).ok()? else {
        remove_files(&path);
        return None;
    };
    Some(Process { name: name.to_owned(), pid: holder.pid.map(|pid| pid.as_raw_pid().cast_unsigned()), context })
}

/// A hidden file beside a registration's.
pub(crate) fn hidden(registration: &Path, kind: &str) -> PathBuf {
    registration.with_file_name(format!(".{}.{kind}", registration.file_name().unwrap_or_default().display()))
}

/// Either file may be gone already, if the context was revoked or another process has found it dead.
fn remove_files(registration: &Path) {
    let _ = fs::remove_file(registration);
    let _ = fs::remove_file(hidden(registration, "lock"));
}

/// The file that lists the clients which a fault of this MPS server has harmed.
pub(crate) fn fault_file(kernel: &Path, server: &str) -> PathBuf {
    hidden(&kernel.join(FOLDER).join(server), "fault")
}

fn is_harmed(kernel: &Path, server: &str, client: &str) -> bool {
    fs::read_to_string(fault_file(kernel, server)).is_ok_and(|names| names.lines().any(|name| name == client))
}

/// What the names of this process's registrations end with. Its start tells it from an earlier one with its PID.
pub(crate) fn own_suffix() -> String {
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |metadata| metadata.ino());
    let stat = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let start = stat.rsplit(") ").next().and_then(|fields| fields.split(' ').nth(19)).unwrap_or_default();
    format!("-{namespace}-{}-{start}", std::process::id())
}

/// The bytes that `processes` hold on `instance`, or with none given, on all of `gpu`.
pub(crate) fn memory_used(processes: &[Process], gpu: &GpuState, instance: Option<&Instance>) -> u64 {
    let contexts = processes.iter().map(|process| &process.context);
    contexts.filter(|context| context.is_on(gpu, instance)).map(|context| context.memory).sum()
}

/// The percentage of the time for which `processes` keep `instance` busy, or with none given, `gpu`.
pub(crate) fn utilization(processes: &[Process], gpu: &GpuState, instance: Option<&Instance>) -> u32 {
    let contexts = processes.iter().map(|process| &process.context);
    contexts.filter(|context| context.is_on(gpu, instance)).map(|context| context.utilization).sum::<u32>().min(100)
}

/// This process's own context, which lasts until this is dropped or the process ends.
#[derive(Debug)]
pub struct Registration {
    _locked: File,
    name: String,
    path: PathBuf,
    context: Context,
}

impl Registration {
    /// Takes a context, or fails as CUDA would.
    pub fn new(machine: &Machine, context: Context) -> anyhow::Result<Self> {
        // The state lock keeps other newcomers out, and the device from going away, between the check and the claim.
        machine.update(|state| {
            admit(state, &list(machine.kernel())?, &context)?;
            let folder = machine.kernel().join(FOLDER);
            Self::write(&folder, context).with_context(|| format!("register in {}", folder.display()))
        })?
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Changes what the process holds and how hard it works, or fails if the device has no room for that.
    pub(crate) fn change(&mut self, machine: &Machine, memory: u64, utilization: u32) -> anyhow::Result<()> {
        let context = Context { memory, utilization, ..self.context.clone() };
        machine.update(|state| {
            ensure!(self.path.exists(), Failure::ContextDestroyed);
            let mut others = list(machine.kernel())?;
            others.retain(|other| other.name != self.name);
            if memory > self.context.memory {
                ensure!(memory <= room(state, &others, &context.devices[0]), Failure::OutOfMemory);
            }
            Self::store(&self.path, &context)
        })??;
        self.context = context;
        Ok(())
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// Fails as the next piece of work on the device would.
    pub fn step(&self, machine: &Machine) -> anyhow::Result<()> {
        let state = machine.snapshot()?;
        for uuid in &self.context.devices {
            let answers = locate(&state, uuid).is_some_and(|(gpu, _)| !gpu.lost);
            ensure!(answers, Failure::LaunchFailed);
        }
        if let Role::MpsClient(server) = &self.context.role {
            ensure!(self.path.exists(), Failure::MpsClientTerminated);
            ensure!(find(machine.kernel(), server).is_some(), Failure::MpsServerGone);
            ensure!(!is_harmed(machine.kernel(), server, &self.name), Failure::IllegalAddress);
        }
        ensure!(self.path.exists(), Failure::ContextDestroyed);
        Ok(())
    }

    fn write(folder: &Path, context: Context) -> anyhow::Result<Self> {
        let name = format!("{}{}", SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos(), own_suffix());
        let path = folder.join(&name);
        // One that is not locked counts as dead, so the lock comes first.
        let lock = create_readable(&hidden(&path, "lock"))?;
        fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive)?;
        Self::store(&path, &context)?;
        Ok(Self { _locked: lock, name, path, context })
    }

    fn store(path: &Path, context: &Context) -> anyhow::Result<()> {
        let draft = hidden(path, "draft");
        create_readable(&draft)?.write_all(&serde_json::to_vec(context)?)?;
        Ok(fs::rename(draft, path)?)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        remove_files(&self.path);
    }
}

/// The bytes of a device that none of `running` holds.
pub(crate) fn room(state: &State, running: &[Process], uuid: &str) -> u64 {
    let Some((gpu, instance)) = locate(state, uuid) else { return 0 };
    let memory = gpu.memory(instance);
    memory.total.saturating_sub(memory.reserved + memory_used(running, gpu, instance))
}

pub(crate) fn locate<'a>(state: &'a State, uuid: &str) -> Option<(&'a GpuState, Option<&'a Instance>)> {
    let mut bound = state.gpus.iter().filter(|gpu| gpu.is_on_nvidia());
    bound.find_map(|gpu| match gpu.mig_devices().find(|(_, compute)| compute.uuid == uuid) {
        Some((instance, _)) => Some((gpu, Some(instance))),
        None if gpu.uuid == uuid && !gpu.mig_enabled => Some((gpu, None)),
        None => None,
    })
}

/// Decides whether a new context fits beside the `running` ones.
fn admit(state: &State, running: &[Process], new: &Context) -> anyhow::Result<()> {
    for uuid in &new.devices {
        let Some((gpu, _)) = locate(state, uuid).filter(|(gpu, _)| !gpu.lost) else {
            bail!(Failure::NoDevice);
        };
        // MPS clients work within their server's context, so they are not a second process to the GPU.
        let second = !matches!(new.role, Role::MpsClient(_)) && running.iter().any(|other| other.context.uses(uuid));
        let refused = gpu.compute_mode == PROHIBITED || (gpu.compute_mode == EXCLUSIVE_PROCESS && second);
        ensure!(!refused, Failure::Busy);
        ensure!(new.memory <= room(state, running, uuid), Failure::OutOfMemory);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Fault, Spec};

    fn context(uuid: &str, gib: u64, role: Role) -> Context {
        Context { devices: vec![uuid.to_owned()], memory: gib << 30, utilization: 60, role }
    }

    fn running(context: Context) -> [Process; 1] {
        [Process { name: "first".to_owned(), pid: None, context }]
    }

    #[test]
    fn exclusive_mode_admits_one_process_and_its_mps_clients() {
        let mut state = State::new(&Spec::parse("n", "t4").unwrap());
        state.gpus[0].compute_mode = EXCLUSIVE_PROCESS;
        let uuid = &state.gpus[0].uuid;
        let server = running(context(uuid, 0, Role::MpsServer));
        assert!(admit(&state, &[], &context(uuid, 1, Role::Direct)).is_ok());
        assert!(admit(&state, &server, &context(uuid, 1, Role::Direct)).is_err());
        assert!(admit(&state, &server, &context(uuid, 1, Role::MpsClient("first".to_owned()))).is_ok());
    }

    #[test]
    fn utilization_adds_up_to_at_most_100_on_each_gpu() {
        let state = State::new(&Spec::parse("n", "t4:2").unwrap());
        let [one] = running(context(&state.gpus[0].uuid, 1, Role::Direct));
        let two = [one.clone(), one];
        assert_eq!(utilization(&two[..1], &state.gpus[0], None), 60);
        assert_eq!([0, 1].map(|index| utilization(&two, &state.gpus[index], None)), [100, 0]);
    }

    #[test]
    fn each_instance_has_its_own_memory() {
        let mut state = State::new(&Spec::parse("n", "h100").unwrap());
        Fault::Mig { gpu: 0, on: true }.apply(&mut state).unwrap();
        for start in [0, 1] {
            Fault::Instance { gpu: 0, profile: "1g.10gb".to_owned(), start }.apply(&mut state).unwrap();
        }
        let six_gib = |index: usize| context(&state.gpus[0].instances[index].compute[0].uuid, 6, Role::Direct);
        assert!(admit(&state, &running(six_gib(0)), &six_gib(0)).is_err());
        assert!(admit(&state, &running(six_gib(0)), &six_gib(1)).is_ok());
        assert!(admit(&state, &[], &context(&state.gpus[0].uuid, 1, Role::Direct)).is_err());
    }
}
