//! The commands that writable attributes stand for.

use crate::pci::Part;

/// What writing to an attribute does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Control(pub(super) Action);

/// GPUs are named by index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Bind(&'static str),
    Unbind(&'static str),
    Probe,
    Override(usize, Part),
    Functions(usize),
    Create { gpu: usize, parent: Option<u32>, id: u32 },
    Remove(usize, String),
    CurrentType(usize, u32),
}
