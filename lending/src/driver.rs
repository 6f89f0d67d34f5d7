//! The GPU driver's checkpoint calls, and the states through which they take a process.

use serde::{Deserialize, Serialize};

/// A process's state in the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Unknown,
    Running,
    Locked,
    Checkpointed,
    /// What it had on the GPU is lost.
    Failed,
}

/// One of the driver's checkpoint calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    GetState,
    Lock,
    Checkpoint,
    Restore,
    Unlock,
}

impl Call {
    /// The state that a success leaves.
    pub fn result(self) -> State {
        match self {
            Call::GetState => State::Unknown,
            Call::Lock | Call::Restore => State::Locked,
            Call::Checkpoint => State::Checkpointed,
            Call::Unlock => State::Running,
        }
    }
}
