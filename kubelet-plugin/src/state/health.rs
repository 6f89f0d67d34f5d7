//! Which faults take a GPU out of service, and the marks that remember them across restarts.

use std::collections::BTreeMap;
use std::path::PathBuf;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::host::nvml::Fault;
use crate::storage;

/// The XIDs after which a GPU is not fit for new work. Others are an application's fault, or contained, or notices.
const FATAL_XIDS: [(u64, &str); 18] = [
    (46, "the GPU stopped processing"),
    (48, "double-bit ECC error"),
    (62, "a microcontroller halted"),
    (64, "memory row remapping failed"),
    (74, "NVLink error"),
    (79, "the GPU fell off the bus"),
    (95, "uncontained memory error"),
    (109, "context switch timeout"),
    (110, "security fault"),
    (119, "GSP timeout"),
    (120, "GSP error"),
    (136, "link training failed"),
    (140, "unrecovered ECC error"),
    (143, "initialisation failed"),
    (154, "the driver asks for a recovery action"),
    (155, "NVLink software error"),
    (156, "resource retirement event"),
    (158, "fatal timeout"),
];

/// Whether `fault` is a program's own fatal error, such as an illegal access.
pub fn is_programs_fault(fault: Fault) -> bool {
    matches!(fault, Fault::Xid(13 | 31 | 43))
}

/// Why `fault` takes the GPU out of service, if it does.
pub fn fatal_reason(fault: Fault, also_fatal: &[u64], ignored: &[u64]) -> Option<String> {
    match fault {
        Fault::DoubleBitEcc => Some("double-bit ECC error".into()),
        Fault::Xid(code) if ignored.contains(&code) => None,
        Fault::Xid(code) => match FATAL_XIDS.iter().find(|(fatal, _)| *fatal == code) {
            Some((_, meaning)) => Some(format!("XID {code}, {meaning}")),
            None if also_fatal.contains(&code) => Some(format!("XID {code}")),
            None => None,
        },
    }
}

/// A fault that has not been seen to end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mark {
    pub reason: String,
    pub uuid: String,
    pub boot_id: String,
    /// Seconds since 1970.
    pub at: i64,
}

/// What is known of a marked GPU that answers.
pub struct Evidence<'a> {
    pub uuid: &'a str,
    pub boot_id: &'a str,
    pub now: i64,
    /// Whether the driver says that the GPU needs a reset or a repair. Older drivers do not say.
    pub needs_recovery: Option<bool>,
}

impl Mark {
    /// Time alone never clears a mark: the driver must call the GPU sound, or the GPU or the boot must be a new one.
    pub fn is_cleared_by(&self, evidence: &Evidence, quiet_seconds: u64) -> bool {
        let is_new_gpu_or_boot = evidence.uuid != self.uuid || evidence.boot_id != self.boot_id;
        match evidence.needs_recovery {
            Some(true) => false,
            Some(false) => is_new_gpu_or_boot || evidence.now - self.at >= quiet_seconds as i64,
            None => is_new_gpu_or_boot,
        }
    }
}

/// The marks by device name, in memory and on disk.
pub struct FaultMarks {
    path: PathBuf,
    marks: Mutex<BTreeMap<String, Mark>>,
}

impl FaultMarks {
    /// A file that cannot be read counts as empty: the driver is asked about every GPU at start-up anyway.
    pub fn open(path: PathBuf) -> FaultMarks {
        let marks = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        FaultMarks { path, marks: Mutex::new(marks.unwrap_or_default()) }
    }

    pub fn get(&self, gpu: &str) -> Option<Mark> {
        self.marks.lock().get(gpu).cloned()
    }

    pub fn set(&self, gpu: &str, mark: Option<Mark>) -> anyhow::Result<()> {
        let mut marks = self.marks.lock();
        match mark {
            Some(mark) => marks.insert(gpu.into(), mark),
            None => marks.remove(gpu),
        };
        Ok(storage::replace_durably(&self.path, &serde_json::to_vec(&*marks)?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn application_faults_leave_the_gpu_in_service_unless_overridden() {
        let fatal = |code, also: &[u64], ignored: &[u64]| fatal_reason(Fault::Xid(code), also, ignored).is_some();
        assert_eq!([43, 94, 109, 79].map(|code| fatal(code, &[], &[])), [false, false, true, true]);
        assert!(fatal(94, &[94], &[]) && !fatal(109, &[], &[109]));
    }

    #[test]
    fn a_mark_clears_only_on_evidence() {
        let mark = Mark { reason: "XID 79".into(), uuid: "a".into(), boot_id: "1".into(), at: 0 };
        let cleared = |boot_id, now, needs_recovery| {
            mark.is_cleared_by(&Evidence { uuid: "a", boot_id, now, needs_recovery }, 60)
        };
        assert!(cleared("1", 60, Some(false)) && cleared("2", 0, None));
        assert!(!cleared("1", 59, Some(false)) && !cleared("1", 9999, None) && !cleared("2", 9999, Some(true)));
    }

    #[test]
    fn version_1_marks_open() {
        let marks = FaultMarks::open(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/health-v1.json").into());
        assert_eq!(marks.get("gpu-0000-10-00-0").unwrap().reason, "XID 79, the GPU fell off the bus");
    }
}
