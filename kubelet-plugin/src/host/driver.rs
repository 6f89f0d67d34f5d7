//! The GPU driver's files on the node.
//!
//! Three things stay apart: a path as the node sees it, which goes into CDI specs; the same path under the plugin's
//! mount of the node's root, which the plugin opens; and the path in a container.

mod extras;
pub mod files;
mod nodes;
mod root;
mod sysfs;
mod tools;

pub use nodes::Nodes;
pub use root::{Root, on_node, release_of};
pub use sysfs::Sysfs;
pub use tools::{Tools, Unsupported};
