//! The reset of one GPU, as `nvidia-smi -r` does it.

use crate::error::{Error, Result};
use crate::machine::Machine;
use crate::processes;

impl Machine {
    /// Resets a GPU, unless a process or an NVML session has it open.
    pub fn reset(&self, index: usize) -> Result<()> {
        let no_sessions = self.exclude_sessions_from(index)?.ok_or(Error::InUse)?;
        self.update(|state| {
            let gpu = state.gpus.get_mut(index).ok_or(Error::InvalidArgument)?;
            if gpu.busy || processes::list(self.kernel())?.iter().any(|process| process.context.is_on(gpu, None)) {
                return Err(Error::InUse);
            }
            gpu.recover();
            gpu.forget_settings();
            drop(no_sessions);
            Ok(())
        })?
    }
}
