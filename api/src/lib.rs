//! What Tessera's programs agree on. Nothing here does I/O.
//!
//! A plugin describes its node in a [`gpunode::GpuNode`]. From that description [`devices`] derives what each GPU
//! offers and [`slices`] lays out what is published. An allocation refers to an offer by a [`device_id::DeviceId`],
//! and [`usage`] decides which of those can stand side by side. [`config`] reads the opaque config of claims,
//! [`legacy`] the resource names from before DRA, and [`one_line`] a request in a pod's annotations. The last two
//! become claims from a [`template::Template`], which a [`narrowing`] keeps to some GPUs.
//! [`gang`] reads which pods start together, and [`gpubudget`] has what
//! teams are promised. [`lending`] has the terms on which idle GPUs are lent.

pub mod accounting;
pub mod activity;
pub mod config;
pub mod cuda;
pub mod device_id;
pub mod devices;
pub mod event;
pub mod fixtures;
pub mod gang;
pub mod gpubudget;
pub mod gpunode;
pub mod kai;
pub mod legacy;
pub mod lending;
pub mod mig;
pub mod models;
pub mod names;
pub mod narrowing;
pub mod one_line;
pub mod placement;
pub mod pods;
pub mod quantity;
pub mod reapply;
pub mod size;
pub mod slices;
pub mod template;
pub mod usage;
pub mod vgpu;

/// Bytes in a mebibyte, the unit in which GPU memory is handed out.
pub const MIB: u64 = 1 << 20;
