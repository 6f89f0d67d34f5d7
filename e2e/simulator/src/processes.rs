//! The programs that hold a context on a device.
//!
//! Each has a file in the kernel folder's `processes`, on which it keeps a POSIX lock. `F_GETLK` then tells any other
//! process whether it lives, and its pid in the asker's own namespace. Deleting the file takes the context away.
//!
//! A process loses a POSIX lock when it closes any descriptor of the file, so one that holds a [`Registration`] must
//! not call [`list`].

use std::fs::{self, File};
use std::io::{self, Write};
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
    live.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(live)
}

/// The process with this registration name, if it lives. A dead one's file is removed.
pub fn find(kernel: &Path, name: &str) -> Option<Process> {
    let path = kernel.join(FOLDER).join(name);
    let file = File::open(&path).ok()?;
    let Some(holder) = fcntl_getlk(&file, &Flock::from(FlockType::WriteLock)).ok()? else {
        let _ = fs::remove_file(&path);
        return None;
    };
    let context = serde_json::from_str(&io::read_to_string(&file).ok()?).ok()?;
    Some(Process { name: name.to_owned(), pid: holder.pid.map(|pid| pid.as_raw_pid().cast_unsigned()), context })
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

    /// Fails as the next piece of work on the device would.
    pub fn step(&self, machine: &Machine) -> anyhow::Result<()> {
        let state = machine.snapshot()?;
        for uuid in &self.context.devices {
            let answers = locate(&state, uuid).is_some_and(|(gpu, _)| !gpu.lost);
            ensure!(answers, "CUDA error 719: unspecified launch failure");
        }
        if let Role::MpsClient(server) = &self.context.role {
            ensure!(self.path.exists(), "CUDA error 810: the MPS server terminated this client");
            ensure!(find(machine.kernel(), server).is_some(), "CUDA error 806: the MPS server is gone");
        }
        ensure!(self.path.exists(), "CUDA error 709: context is destroyed");
        Ok(())
    }

    fn write(folder: &Path, context: Context) -> anyhow::Result<Self> {
        let name = format!("{}-{}", SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos(), std::process::id());
        // An unlocked file counts as dead, so this one is hidden until it is locked and complete.
        let (draft, path) = (folder.join(format!(".{name}")), folder.join(&name));
        let mut file = create_readable(&draft)?;
        fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)?;
        file.write_all(&serde_json::to_vec(&context)?)?;
        fs::rename(draft, &path)?;
        Ok(Self { _locked: file, name, path, context })
    }
}

fn locate<'a>(state: &'a State, uuid: &str) -> Option<(&'a GpuState, Option<&'a Instance>)> {
    let mut bound = state.gpus.iter().filter(|gpu| gpu.is_on_nvidia());
    bound.find_map(|gpu| match gpu.mig_devices().find(|(_, compute)| compute.uuid == uuid) {
        Some((instance, _)) => Some((gpu, Some(instance))),
        None => (gpu.uuid == uuid && !gpu.mig_enabled).then_some((gpu, None)),
    })
}

/// Decides whether a new context fits beside the `running` ones.
fn admit(state: &State, running: &[Process], new: &Context) -> anyhow::Result<()> {
    for uuid in &new.devices {
        let Some((gpu, instance)) = locate(state, uuid).filter(|(gpu, _)| !gpu.lost) else {
            bail!("CUDA error 100: no CUDA-capable device is detected");
        };
        // MPS clients work within their server's context, so they are not a second process to the GPU.
        let second = !matches!(new.role, Role::MpsClient(_)) && running.iter().any(|other| other.context.uses(uuid));
        let refused = gpu.compute_mode == PROHIBITED || (gpu.compute_mode == EXCLUSIVE_PROCESS && second);
        ensure!(!refused, "CUDA error 46: the device is busy or unavailable");
        let memory = gpu.memory(instance);
        let free = memory.total.saturating_sub(memory.reserved + memory_used(running, gpu, instance));
        ensure!(new.memory <= free, "CUDA error 2: out of memory");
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
