//! Handles, which are numbers and never point to memory.
//!
//! A handle packs a kind, a GPU's index and an instance's serial number. So it is valid in any session, and one for an
//! instance that is gone gives an error even after the instance's id has been reused.

use std::sync::Arc;

use super::session;
use crate::error::{Error, Result};
use crate::machine::Machine;
use crate::model::Sheet;
use crate::spec::Virtualization;
use crate::state::{ComputeInstance, GpuState, Instance, State};

/// What NVML reports in place of an instance id where there is none.
pub(super) const NO_INSTANCE: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Gpu = 1,
    MigDevice,
    GpuInstance,
    ComputeInstance,
}

/// An `nvmlDevice_t`, `nvmlGpuInstance_t` or `nvmlComputeInstance_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(usize);

impl Handle {
    pub fn new(kind: Kind, gpu: usize, serial: u32) -> Self {
        Self((serial as usize) << 16 | gpu << 8 | kind as usize)
    }

    pub fn of_gpu(index: usize) -> Self {
        Self::new(Kind::Gpu, index, 0)
    }

    /// The handle as a structure's field holds it.
    pub fn pointer<T>(self) -> *mut T {
        std::ptr::without_provenance_mut(self.0)
    }

    pub fn is(self, kind: Kind) -> bool {
        self.0 & 0xff == kind as usize
    }

    /// Looks the handle up. This fails if its GPU is lost, and blocks while that hangs.
    pub fn open(self, kind: Kind) -> Result<Target> {
        if !self.is(kind) {
            return Err(Error::InvalidArgument);
        }
        let machine = session::machine()?;
        let index = (self.0 >> 8) & 0xff;
        if !session::is_attached(index) {
            return Err(Error::InvalidArgument);
        }
        Ok(Target { state: machine.reach(index)?, machine, index, serial: (self.0 >> 16) as u32 })
    }

    pub fn gpu(self) -> Result<Target> {
        self.open(Kind::Gpu)
    }

    /// Looks up a GPU for a call that a vGPU guest lacks.
    pub fn physical(self) -> Result<Target> {
        let target = self.gpu()?;
        if target.gpu().virtualization == Virtualization::Guest { Err(Error::NotSupported) } else { Ok(target) }
    }

    /// Looks up either a GPU or a MIG device.
    pub fn device(self) -> Result<Target> {
        self.open(if self.is(Kind::MigDevice) { Kind::MigDevice } else { Kind::Gpu })
    }

    pub fn sheet(self) -> Result<&'static Sheet> {
        Ok(self.gpu()?.sheet())
    }
}

/// What a handle names, at the time of the call.
pub(super) struct Target {
    pub machine: Machine,
    pub state: Arc<State>,
    pub index: usize,
    /// Zero for a whole GPU.
    pub serial: u32,
}

impl Target {
    pub fn gpu(&self) -> &GpuState {
        &self.state.gpus[self.index]
    }

    pub fn sheet(&self) -> &'static Sheet {
        self.gpu().sheet()
    }

    pub fn instance(&self) -> Result<&Instance> {
        self.gpu().instances.iter().find(|instance| instance.serial == self.serial).ok_or(Error::InvalidArgument)
    }

    pub fn compute(&self) -> Result<(&Instance, &ComputeInstance)> {
        self.gpu().mig_devices().find(|(_, compute)| compute.serial == self.serial).ok_or(Error::InvalidArgument)
    }

    /// The instances behind a MIG device, and none for a whole GPU.
    pub fn mig_device(&self) -> Result<Option<(&Instance, &ComputeInstance)>> {
        if self.serial == 0 { Ok(None) } else { self.compute().map(Some) }
    }

    /// A handle for something else on the same GPU.
    pub fn handle(&self, kind: Kind, serial: u32) -> Handle {
        Handle::new(kind, self.index, serial)
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut GpuState) -> Result<T>) -> Result<T> {
        self.machine.change(self.index, change)
    }
}
