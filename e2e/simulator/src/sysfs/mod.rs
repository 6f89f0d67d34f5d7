//! `/sys`, as a pure function of the state, and what writes to it do.
//!
//! The driver root has a copy of the part that never changes. `gpusim sysfs` serves all of it.

mod action;
mod control;
mod devices;
mod iommu;
mod tree;
mod vgpus;

pub use action::Control;
pub use devices::describe;
pub(crate) use devices::describe_fixed;
pub use tree::{Node, Tree};
