//! Reads and changes the machine: the GPU driver, its daemons, sysfs, `/proc`, and the files that containers get.
//!
//! Nothing here knows the plugin's state or the API server.

pub mod cdi;
pub mod container_files;
pub mod cuda;
pub mod driver;
pub mod loaded_driver;
pub mod mps;
pub mod nvml;
pub mod processes;
pub mod ram_census;
pub mod selinux;
pub mod vm;
