//! The NVML adapter. NVML's types stay in here.
//!
//! Calls go through `nvml-wrapper` where it has a sound one, and to the C library where it has none.
#![allow(unsafe_code)]

/// Calls an NVML function by name, giving `Result<(), NvmlError>`. A driver that lacks it gives an error.
/// The caller vouches for the arguments.
macro_rules! raw {
    ($nvml:expr, $name:ident($($argument:expr),* $(,)?)) => {
        nvml_wrapper::error::nvml_sym($nvml.lib().$name.as_ref())
            .and_then(|function| nvml_wrapper::error::nvml_try(function($($argument),*)))
    };
}

mod describe;
mod events;
mod mig;
mod usage;

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
pub use describe::{Fabric, Observed, Virtualization};
pub use events::{EventSet, Fault};
pub use mig::{Instance, Slice};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings as sys;
use tessera_api::gpunode::Driver;
pub use usage::{Load, Meter, Process};

/// NVML's number for the compute mode in which any number of processes may use the GPU.
pub const COMPUTE_DEFAULT: u32 = 0;
/// NVML's number for the compute mode in which only one may, such as an MPS server.
pub const COMPUTE_EXCLUSIVE: u32 = 3;

/// A session. It ends when the last clone and the last [`EventSet`] are dropped.
#[derive(Clone)]
pub struct Nvml(Arc<nvml_wrapper::Nvml>);

/// One GPU, for the length of one operation.
pub struct Gpu<'a> {
    session: &'a Nvml,
    device: nvml_wrapper::Device<'a>,
}

/// Turns "this GPU or driver cannot do that" into `None`.
fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => Ok(None),
        Err(error) => Err(error),
    }
}

/// NVML writes the domain with eight digits, sysfs and Kubernetes with four.
fn pci_address(bus_id: &str) -> String {
    let bus_id = bus_id.to_ascii_lowercase();
    match bus_id.split_once(':').and_then(|(domain, rest)| Some((u32::from_str_radix(domain, 16).ok()?, rest))) {
        Some((domain, rest)) => format!("{domain:04x}:{rest}"),
        None => bus_id,
    }
}

/// Whether `error` says that there is no GPU at an address, rather than a broken one.
pub fn is_absent(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(NvmlError::NotFound))
}

/// Whether `error` says that the GPU cannot do what was asked.
pub fn is_unsupported(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(NvmlError::NotSupported))
}

/// Whether `error` says that a MIG instance does not fit beside the GPU's others.
pub fn lacks_resources(error: &anyhow::Error) -> bool {
    // The wrapper has no name for this code.
    matches!(
        error.downcast_ref(),
        Some(NvmlError::UnexpectedVariant(sys::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_RESOURCES))
    )
}

impl Nvml {
    pub fn open(library: &Path) -> anyhow::Result<Nvml> {
        Ok(Nvml(Arc::new(nvml_wrapper::Nvml::builder().lib_path(library.as_os_str()).init()?)))
    }

    /// Whether something else keeps the session open too.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn driver(&self) -> anyhow::Result<Driver> {
        // The wrapper's call needs libcuda on the loader's path, which the plugin's container lacks. This one does not.
        let mut cuda = 0;
        // SAFETY: the pointer is to a number that outlives the call.
        unsafe { raw!(self.0, nvmlSystemGetCudaDriverVersion(&mut cuda)) }.context("reading the CUDA version")?;
        Ok(Driver {
            version: self.0.sys_driver_version().context("reading the driver's version")?,
            cuda_version: format!("{}.{}", cuda / 1000, cuda % 1000 / 10),
        })
    }

    pub fn count(&self) -> anyhow::Result<u32> {
        self.0.device_count().context("counting GPUs")
    }

    /// The PCI address of the GPU with this index.
    pub fn address_of(&self, index: u32) -> anyhow::Result<String> {
        Ok(pci_address(&self.0.device_by_index(index)?.pci_info()?.bus_id))
    }

    /// The GPU at a PCI address.
    pub fn gpu(&self, address: &str) -> anyhow::Result<Gpu<'_>> {
        let device = self.0.device_by_pci_bus_id(address).with_context(|| format!("opening the GPU at {address}"))?;
        Ok(Gpu { session: self, device })
    }
}

impl Gpu<'_> {
    fn nvml(&self) -> &nvml_wrapper::Nvml {
        &self.session.0
    }

    fn handle(&self) -> sys::nvmlDevice_t {
        // SAFETY: the handle is only passed to the session that gave it, which outlives `self`.
        unsafe { self.device.handle() }
    }

    pub fn uuid(&self) -> anyhow::Result<String> {
        self.device.uuid().context("reading the GPU's UUID")
    }

    pub fn product_name(&self) -> anyhow::Result<String> {
        self.device.name().context("reading the GPU's name")
    }

    pub fn minor(&self) -> anyhow::Result<u32> {
        self.device.minor_number().context("reading the GPU's minor number")
    }

    pub fn compute_mode(&self) -> anyhow::Result<Option<u32>> {
        Ok(optional(self.device.compute_mode()).context("reading the compute mode")?.map(|mode| mode.as_c()))
    }

    pub fn set_compute_mode(&self, mode: u32) -> anyhow::Result<()> {
        // SAFETY: the handle is valid, and NVML checks the mode.
        unsafe { raw!(self.nvml(), nvmlDeviceSetComputeMode(self.handle(), mode)) }.context("setting the compute mode")
    }

    pub fn is_persistent(&self) -> anyhow::Result<bool> {
        Ok(optional(self.device.is_in_persistent_mode()).context("reading the persistence mode")? == Some(true))
    }

    pub fn set_persistent(&mut self, enabled: bool) -> anyhow::Result<()> {
        self.device.set_persistent(enabled).context("setting the persistence mode")
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn addresses_are_written_as_sysfs_does() {
        assert_eq!(super::pci_address("00000000:6A:00.0"), "0000:6a:00.0");
        assert_eq!(super::pci_address("00010000:01:00.0"), "10000:01:00.0");
    }
}
