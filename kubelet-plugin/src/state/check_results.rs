//! The latest results of the checks of the node, which the task `node_checks` makes.

use parking_lot::Mutex;
use tessera_api::gpunode::{Check, Level};

/// The name of the check of whether the container runtime applies CDI specs.
pub const CHECK_CDI: &str = "cdi";

#[derive(Default)]
pub struct CheckResults(Mutex<Vec<Check>>);

impl CheckResults {
    pub fn all(&self) -> Vec<Check> {
        self.0.lock().clone()
    }

    /// Returns the earlier results.
    pub fn replace(&self, checks: Vec<Check>) -> Vec<Check> {
        std::mem::replace(&mut *self.0.lock(), checks)
    }

    /// Whether the checks that take a while have been made too.
    pub fn are_complete(&self) -> bool {
        self.0.lock().iter().any(|check| check.name == CHECK_CDI)
    }

    /// The failed check for which the node takes no new work, if there is one.
    pub fn blocker(&self) -> Option<Check> {
        self.0.lock().iter().find(|check| check.level == Level::Error).cloned()
    }
}
