//! The checks by which a GPU is marked as faulty, and by which its mark is cleared.
//!
//! Which XIDs are fatal, and what evidence clears a mark, is decided in [`health`].

use k8s_openapi::jiff::Timestamp;

use crate::host::nvml::{self, Fault};
use crate::settings::Settings;
use crate::state::health::{self, Evidence, FaultMarks, Mark};

/// The fault checks of one GPU.
pub struct FaultChecks<'a> {
    pub gpu_name: &'a str,
    pub marks: &'a FaultMarks,
    pub settings: &'a Settings,
}

fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

impl FaultChecks<'_> {
    fn mark(&self, reason: String, uuid: &str) -> anyhow::Result<()> {
        let mark = Mark { reason, uuid: uuid.into(), boot_id: boot_id(), at: Timestamp::now().as_second() };
        self.marks.set(self.gpu_name, Some(mark))
    }

    /// Marks the GPU if one of the faults that the driver has reported is fatal.
    pub fn check_events(&self, faults: &[Fault], uuid: &str) -> anyhow::Result<()> {
        let Settings { fatal_xids, ignored_xids, .. } = self.settings;
        match faults.iter().find_map(|&fault| health::fatal_reason(fault, fatal_xids, ignored_xids)) {
            Some(reason) => self.mark(reason, uuid),
            None => Ok(()),
        }
    }

    /// Asks the driver whether the GPU needs a reset, and sets or clears the mark by its answer.
    pub fn check_recovery(&self, gpu: &nvml::Gpu, uuid: &str) -> anyhow::Result<()> {
        let needs_recovery = gpu.needs_recovery()?;
        let evidence = Evidence { uuid, boot_id: &boot_id(), now: Timestamp::now().as_second(), needs_recovery };
        match self.marks.get(self.gpu_name) {
            Some(mark) if mark.is_cleared_by(&evidence, self.settings.quiet_seconds) => {
                self.marks.set(self.gpu_name, None)
            }
            None if needs_recovery == Some(true) && self.settings.ignored_xids.is_empty() => {
                self.mark("the driver says that the GPU needs a reset".into(), uuid)
            }
            _ => Ok(()),
        }
    }
}
