//! A simulated NVIDIA driver, which unmodified programs use as they use the real one.
//!
//! It lives in two folders, both made by [`install`]:
//!
//! - The *driver root* is what the product sees: libraries, programs, device nodes, `proc` and `sys`. Its
//!   `libnvidia-ml.so.1` and `libcuda.so.1` are this crate built as a shared library, and its programs are `gpusim`.
//! - The *kernel folder* stands for the kernel module and the hardware. It holds the [`State`], the running
//!   [`processes`] and a second set of device [`nodes`]. Every process that uses the driver, in a container or not,
//!   needs it writable at `$GPUSIM_DIR`, or else at `/var/lib/gpusim`.
//!
//! The driver root's `sys` is static. `gpusim sysfs` mounts a [`sysfs`] over it that reacts to writes.
//!
//! Tests look at the hardware and inject a [`Fault`] or a [`Condition`] through a [`Machine`].

mod condition;
mod cuda;
mod cuda_error;
mod driver_files;
mod environment;
mod error;
mod fault;
mod install;
mod machine;
mod majors;
mod mig;
pub mod model;
pub mod mps;
pub mod nodes;
mod nvml;
mod pci;
mod pci_function;
pub mod processes;
mod reset;
mod spec;
mod state;
pub mod sysfs;
mod topology;
mod vfio;
mod vgpu;
mod vgpu_types;

pub use condition::Condition;
pub use environment::parse_size;
pub use error::Error;
pub use fault::Fault;
pub use install::{install, reboot};
pub use machine::Machine;
pub use model::Model;
pub use pci_function::Function;
pub use spec::{Spec, Virtualization};
pub use state::{ComputeInstance, Fabric, GpuState, Instance, State, Vgpu};
