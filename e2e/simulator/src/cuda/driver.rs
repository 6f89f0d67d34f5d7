//! One process's state in the driver: its devices, and the objects that it has made on them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context as _, Result, bail, ensure};

use crate::cuda_error::Failure;
use crate::model::Sheet;
use crate::processes::{self, Context, Registration, Role};
use crate::{Machine, environment, mps};

/// The driver hands out memory in blocks of this size.
pub const BLOCK: u64 = 2 << 20;

/// An address, or the number that stands for any other object.
pub type Handle = u64;

#[derive(Clone, PartialEq)]
pub enum Kind {
    Context,
    PrimaryContext {
        references: u32,
    },
    /// An allocation, an array or a module.
    Plain,
    /// A block that small allocations share, with how many it has had and still has.
    Block {
        made: u64,
        live: u64,
    },
    Physical {
        references: u32,
    },
    Mapping {
        of: Handle,
        bytes: u64,
    },
    Pool {
        used: u64,
        threshold: u64,
        is_default: bool,
    },
    FromPool {
        pool: Handle,
        bytes: u64,
    },
    Graph {
        nodes: Vec<Handle>,
    },
    AllocationNode {
        bytes: u64,
    },
    FreeNode {
        address: Handle,
    },
    Executable {
        peak: u64,
    },
    GraphMemory,
}

#[derive(Clone)]
pub struct Object {
    pub kind: Kind,
    pub device: usize,
    /// The context with which it goes.
    pub context: Option<Handle>,
    /// What NVML reports for it.
    pub bytes: u64,
}

/// The process's registration on one device, which lasts while it holds memory there.
pub struct Presence {
    pub registration: Registration,
    /// What MPS allows it.
    pub limit: Option<u64>,
    /// The percentage of threads, under MPS.
    pub threads: Option<f64>,
    /// Whether one of its kernels has made an illegal access.
    pub has_faulted: bool,
}

pub struct Driver {
    pub machine: Machine,
    /// Their UUIDs.
    pub devices: Vec<String>,
    pub presences: BTreeMap<usize, Presence>,
    pub objects: BTreeMap<Handle, Object>,
    /// The graph that is being captured, for each stream.
    pub captures: BTreeMap<Handle, Handle>,
    pub is_capture_spoiled: bool,
    /// The percentage of the time for which its kernels keep a device busy, unless it is locked.
    pub utilization: u32,
    pub has_endless_kernel: bool,
    pub has_managed_memory: bool,
    next: Handle,
}

thread_local! {
    pub static CURRENT: Cell<Handle> = const { Cell::new(0) };
}

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);

/// Makes the process's driver, unless it has one.
pub fn initialize(machine: Machine, devices: Vec<String>) {
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(Driver {
        machine,
        devices,
        presences: BTreeMap::new(),
        objects: BTreeMap::new(),
        captures: BTreeMap::new(),
        is_capture_spoiled: false,
        utilization: 0,
        has_endless_kernel: false,
        has_managed_memory: false,
        next: 0x7f00_0000_0000,
    });
}

pub fn with<T>(work: impl FnOnce(&mut Driver) -> Result<T>) -> Result<T> {
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner).as_mut().context(Failure::NotInitialized).and_then(work)
}

pub fn in_blocks(bytes: u64) -> Result<u64> {
    ensure!(bytes > 0, Failure::InvalidValue);
    bytes.checked_next_multiple_of(BLOCK).filter(|bytes| *bytes < 1 << 44).context(Failure::OutOfMemory)
}

impl Driver {
    pub fn device(&self, ordinal: i32) -> Result<usize> {
        usize::try_from(ordinal).ok().filter(|device| *device < self.devices.len()).context(Failure::InvalidValue)
    }

    /// The device's sheet, and the memory that a program can have of it.
    pub fn describe(&self, device: usize) -> Result<(&'static Sheet, u64)> {
        let state = self.machine.snapshot()?;
        let (gpu, instance) = processes::locate(&state, &self.devices[device]).context(Failure::NoDevice)?;
        let memory = gpu.memory(instance);
        Ok((gpu.sheet(), memory.total - memory.reserved))
    }

    /// The calling thread's context and its device.
    pub fn current(&self) -> Result<(Handle, usize)> {
        let context = CURRENT.get();
        Ok((context, self.objects.get(&context).context(Failure::InvalidContext)?.device))
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut Object> {
        self.objects.get_mut(&handle).context(Failure::InvalidValue)
    }

    pub fn find(&self, device: usize, suits: impl Fn(&Kind) -> bool) -> Option<Handle> {
        self.objects
            .iter()
            .find(|(_, object)| object.device == device && suits(&object.kind))
            .map(|(handle, _)| *handle)
    }

    pub fn held(&self, device: usize) -> u64 {
        self.objects.values().filter(|object| object.device == device).map(|object| object.bytes).sum()
    }

    /// As CUDA does, it joins the MPS server if a control daemon answers, and otherwise runs without MPS and its limits.
    fn register(&self, device: usize) -> Result<Presence> {
        let variable = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.to_owned());
        let uuid = &self.devices[device];
        let mut role = Role::Direct;
        let mut limit = None;
        let mut threads = None;
        if let Some(grant) = mps::attach(uuid)? {
            let own_limit =
                environment::memory_limit(&variable("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", ""), &self.devices)?;
            let own_threads = environment::parse_percentage(&variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "100"))?;
            role = Role::MpsClient(grant.server);
            limit = own_limit.into_iter().chain(grant.memory).min();
            threads = Some(own_threads.min(grant.threads));
        }
        let context = Context { devices: vec![uuid.clone()], memory: 0, utilization: 0, role };
        Ok(Presence { registration: Registration::new(&self.machine, context)?, limit, threads, has_faulted: false })
    }

    /// Makes the process hold so much on the device, if it may.
    pub fn hold(&mut self, device: usize, bytes: u64) -> Result<()> {
        if bytes == 0 {
            self.presences.remove(&device);
            return Ok(());
        }
        let mut presence = match self.presences.remove(&device) {
            Some(presence) => presence,
            None => self.register(device)?,
        };
        let Context { memory: before, utilization, .. } = *presence.registration.context();
        let outcome = if bytes > before && presence.limit.is_some_and(|limit| bytes > limit) {
            Err(Failure::OutOfMemory.into())
        } else if bytes != before {
            presence.registration.change(&self.machine, bytes, utilization)
        } else {
            Ok(())
        };
        if presence.registration.context().memory > 0 {
            self.presences.insert(device, presence);
        }
        outcome
    }

    /// Makes an object whose handle is followed by `span` bytes of addresses.
    pub fn make(&mut self, object: Object, span: u64) -> Result<Handle> {
        self.hold(object.device, self.held(object.device) + object.bytes)?;
        let handle = self.addresses(span);
        self.objects.insert(handle, object);
        Ok(handle)
    }

    pub fn addresses(&mut self, span: u64) -> Handle {
        let start = self.next;
        self.next += span.max(1).next_multiple_of(BLOCK);
        start
    }

    pub fn resize(&mut self, handle: Handle, bytes: u64) -> Result<()> {
        let Object { device, bytes: before, .. } = *self.get(handle)?;
        self.hold(device, self.held(device) - before + bytes)?;
        self.get(handle)?.bytes = bytes;
        Ok(())
    }

    /// Removes an object, and those that go with it.
    pub fn destroy(&mut self, handle: Handle) -> Result<()> {
        let Some(object) = self.objects.remove(&handle) else { bail!(Failure::InvalidValue) };
        self.objects.retain(|_, other| other.context != Some(handle));
        self.hold(object.device, self.held(object.device))
    }
}
