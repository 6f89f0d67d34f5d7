//! `/sys`, as a pure function of the state, and what writes to it do.
//!
//! The driver root has a copy of the part that never changes. `gpusim sysfs` serves all of it.

mod control;
mod devices;
mod tree;
mod vgpus;

pub use control::Control;
pub use devices::describe;
pub(crate) use devices::describe_fixed;
pub use tree::{Node, Tree};
