//! Whose a process on a GPU is, as `/proc` tells.
//!
//! It belongs to the claims whose marks are mounted in its container, and to the pod whose files the kubelet mounted
//! there.

use std::collections::BTreeSet;
use std::fs;

use crate::cdi::CLAIM_MARKS;
use crate::nvml;
use crate::record::ClaimUid;
use crate::storage::names_in;

#[derive(Clone, Debug, Default)]
pub struct Process {
    pub pid: u32,
    pub bytes: u64,
    /// The ID of the MIG instance that it runs in.
    pub instance: Option<u32>,
    pub claims: BTreeSet<ClaimUid>,
    /// Its pod's UID.
    pub pod: Option<String>,
}

fn claims_in(mountinfo: &str) -> BTreeSet<ClaimUid> {
    let claim =
        |line: &str| line.split(' ').nth(4)?.strip_prefix(CLAIM_MARKS)?.strip_prefix('/')?.to_owned().try_into().ok();
    mountinfo.lines().filter_map(claim).collect()
}

fn pod_in(mountinfo: &str) -> Option<String> {
    mountinfo.lines().find_map(|line| {
        let (uid, file) = line.split(' ').nth(3)?.rsplit_once("/pods/")?.1.split_once('/')?;
        (file == "etc-hosts" || file.starts_with("containers/")).then(|| uid.into())
    })
}

/// Looks up the claims and the pod of each process.
pub fn attribute(processes: Vec<nvml::Process>) -> Vec<Process> {
    let look_up = |nvml::Process { pid, bytes, instance }| {
        let mountinfo = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
        Process { pid, bytes, instance, claims: claims_in(&mountinfo), pod: pod_in(&mountinfo) }
    };
    processes.into_iter().map(look_up).collect()
}

/// The CPU time that a process has used, in hundredths of a second.
pub fn cpu_ticks(pid: u32) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
    fields.skip(11).take(2).filter_map(|ticks| ticks.parse::<u64>().ok()).sum()
}

fn pids() -> impl Iterator<Item = String> {
    names_in("/proc".as_ref()).into_iter().filter(|name| name.parse::<u32>().is_ok())
}

/// Whether any process of the node runs in a container that has the claim.
pub fn any_has(claim: &ClaimUid) -> bool {
    pids()
        .any(|pid| claims_in(&fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default()).contains(claim))
}

/// The name and PID of a process that has the device node `path` open, in any container.
pub fn holder_of(path: &str) -> Option<String> {
    pids().find_map(|pid| {
        let mut files =
            fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten().filter_map(|it| fs::read_link(it.path()).ok());
        let name = || fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        files.any(|file| file.ends_with(path.trim_start_matches('/'))).then(|| format!("{} (PID {pid})", name().trim()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_claims_and_the_pod_are_read_from_mounts() {
        let uid = "a".repeat(36);
        let mountinfo = format!(
            "1 2 8:1 /mark {CLAIM_MARKS}/{uid} ro - ext4 /dev/vda rw\n3 2 8:1 /data/pods/x/y /data rw - ext4 /dev/vda rw\n\
             4 2 8:1 /var/lib/kubelet/pods/p-1/etc-hosts /etc/hosts rw - ext4 /dev/vda rw"
        );
        assert_eq!((claims_in(&mountinfo), pod_in(&mountinfo)), ([uid.try_into().unwrap()].into(), Some("p-1".into())));
    }

    #[test]
    fn a_process_that_holds_a_file_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let holder = holder_of(file.path().to_str().unwrap()).unwrap();
        assert!(holder.ends_with(&format!("(PID {})", std::process::id())), "{holder}");
    }
}
