//! Finds the claims and the pod of a process in `/proc`, and kills processes.
//!
//! A process belongs to the claims whose marks are mounted in its container, and to the pod whose files the kubelet mounted
//! there.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs;

use anyhow::bail;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use crate::host::cdi::{CLAIM_MARKS, DEVICE_MARKS};
use crate::host::nvml;
use crate::record::ClaimUid;
use crate::storage::names_in;

#[derive(Clone, Debug, Default)]
pub struct Process {
    pub pid: u32,
    /// Its program's name. `None` if it has ended, or is outside the plugin's PID namespace.
    pub name: Option<String>,
    pub bytes: u64,
    /// The ID of the MIG instance that it runs in.
    pub instance: Option<u32>,
    pub claims: BTreeSet<ClaimUid>,
    /// Its pod's UID.
    pub pod: Option<String>,
}

/// Empty for a process that has ended.
pub fn mountinfo(pid: impl Display) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/mountinfo")).unwrap_or_default()).into_owned()
}

fn name_of(pid: impl Display) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/comm")).ok()?).trim().to_owned())
}

/// The names of the files that are mounted in a folder.
fn marks_in<'a>(mountinfo: &'a str, folder: &'a str) -> impl Iterator<Item = &'a str> {
    mountinfo.lines().filter_map(move |line| line.split(' ').nth(4)?.strip_prefix(folder)?.strip_prefix('/'))
}

pub fn claims_in(mountinfo: &str) -> BTreeSet<ClaimUid> {
    marks_in(mountinfo, CLAIM_MARKS).filter_map(|uid| uid.to_owned().try_into().ok()).collect()
}

pub fn claims_of(pid: u32) -> BTreeSet<ClaimUid> {
    claims_in(&mountinfo(pid))
}

pub fn pod_in(mountinfo: &str) -> Option<String> {
    mountinfo.lines().find_map(|line| {
        let (uid, file) = line.split(' ').nth(3)?.rsplit_once("/pods/")?.1.split_once('/')?;
        let is_kubelets = file == "etc-hosts" || file.starts_with("containers/");
        if is_kubelets { Some(uid.into()) } else { None }
    })
}

/// The container's name in its pod, which is in the path of its termination log.
pub fn container_in(mountinfo: &str) -> Option<String> {
    mountinfo.lines().find_map(|line| {
        let (_, file) = line.split(' ').nth(3)?.rsplit_once("/pods/")?.1.split_once('/')?;
        Some(file.strip_prefix("containers/")?.split_once('/')?.0.into())
    })
}

/// Looks up the claims and the pod of each process.
pub fn attribute(processes: Vec<nvml::Process>) -> Vec<Process> {
    let look_up = |nvml::Process { pid, bytes, instance }| {
        let mountinfo = mountinfo(pid);
        let name = if mountinfo.is_empty() { None } else { name_of(pid) };
        Process { pid, name, bytes, instance, claims: claims_in(&mountinfo), pod: pod_in(&mountinfo) }
    };
    processes.into_iter().map(look_up).collect()
}

/// The fields of the process's `stat` that follow its name.
fn stat(pid: u32) -> String {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    String::from_utf8_lossy(&stat).rsplit(") ").next().unwrap_or_default().into()
}

/// The CPU time that a process has used, in hundredths of a second.
pub fn cpu_ticks(pid: u32) -> u64 {
    stat(pid).split(' ').skip(11).take(2).filter_map(|ticks| ticks.parse::<u64>().ok()).sum()
}

/// Whether a signal has stopped it.
pub fn is_stopped(pid: u32) -> bool {
    stat(pid).starts_with('T')
}

/// Whether a debugger has stopped it.
pub fn is_traced(pid: u32) -> bool {
    stat(pid).starts_with('t')
}

/// A process that is ending lets go of its memory first, and of its GPU last.
pub fn is_alive(pid: u32) -> bool {
    stat(pid).split(' ').nth(20).is_some_and(|size| size != "0")
}

pub fn pids() -> impl Iterator<Item = String> {
    names_in("/proc".as_ref()).into_iter().filter(|name| name.parse::<u32>().is_ok())
}

/// The PID and the mounts of one process of each container, and of the node itself.
fn mounts_of_each_namespace() -> impl Iterator<Item = (String, String)> {
    let mut seen = BTreeSet::new();
    pids().filter_map(move |pid| {
        // A process that has changed its root sees only the mounts below that.
        let link = |name| fs::read_link(format!("/proc/{pid}/{name}")).ok();
        let view = link("ns/mnt").zip(link("root")).filter(|view| !seen.contains(view))?;
        let mounts = mountinfo(&pid);
        if mounts.is_empty() {
            return None;
        }
        seen.insert(view);
        Some((pid, mounts))
    })
}

/// While the runtime sets a container up, its mounts are still below the folder that becomes its root.
fn has_or_is_getting(mountinfo: &str, claim: &ClaimUid) -> bool {
    let mark = format!("{CLAIM_MARKS}/{claim}");
    mountinfo.lines().filter_map(|line| line.split(' ').nth(4)).any(|mount_point| mount_point.ends_with(&mark))
}

/// The name and PID of a process in a container that has the claim.
pub fn user_of(claim: &ClaimUid) -> Option<String> {
    let (pid, _) = mounts_of_each_namespace().find(|(_, mountinfo)| has_or_is_getting(mountinfo, claim))?;
    Some(describe(&pid))
}

fn describe(pid: &str) -> String {
    format!("{} (PID {pid})", name_of(pid).unwrap_or_default())
}

/// All processes in the containers that have the claim.
pub fn all_of(claim: &ClaimUid) -> Vec<u32> {
    pids().filter(|pid| claims_in(&mountinfo(pid)).contains(claim)).filter_map(|pid| pid.parse().ok()).collect()
}

/// Whether the node runs a program whose name starts like this. The kernel keeps 15 characters of it.
pub fn any_is_named(start: &str) -> bool {
    pids().any(|pid| name_of(pid).is_some_and(|name| name.starts_with(start)))
}

/// The UIDs of the pods in whose containers each device is marked, by its claim's UID and its position.
pub fn device_users() -> BTreeMap<String, BTreeSet<String>> {
    let mut users: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (_, mountinfo) in mounts_of_each_namespace() {
        for mark in marks_in(&mountinfo, DEVICE_MARKS) {
            users.entry(mark.into()).or_default().extend(pod_in(&mountinfo));
        }
    }
    users
}

/// The name and PID of a process that has one of these device nodes open, in any container.
pub fn holder_of(paths: &[String]) -> Option<String> {
    pids().find_map(|pid| {
        let entries = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
        let mut files = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
        let is_holder = files.any(|file| paths.iter().any(|path| file.ends_with(path.trim_start_matches('/'))));
        if is_holder { Some(describe(&pid)) } else { None }
    })
}

/// Tries every process, and fails if any is left. One that has ended by itself counts as stopped.
pub fn kill_with(pids: &[u32], mut kill: impl FnMut(Pid) -> Result<(), Errno>) -> anyhow::Result<()> {
    let mut failures = Vec::new();
    for &pid in pids {
        match Pid::from_raw(pid.try_into().unwrap_or(0)).map_or(Err(Errno::INVAL), &mut kill) {
            Ok(()) | Err(Errno::SRCH) => {}
            Err(error) => failures.push(error),
        }
    }
    match failures.first() {
        Some(error) => bail!("killing {} of {} failed: {error}", failures.len(), pids.len()),
        None => Ok(()),
    }
}

pub fn kill(pids: &[u32]) -> anyhow::Result<()> {
    kill_with(pids, |pid| kill_process(pid, Signal::KILL))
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
    fn a_container_has_its_claim_before_it_has_its_root() {
        let own: ClaimUid = "a".repeat(36).try_into().unwrap();
        let other: ClaimUid = "b".repeat(36).try_into().unwrap();
        for root in ["", "/run/containerd/task/k8s.io/1f/rootfs"] {
            let mountinfo = format!("1 2 0:9 /tessera/marks/{own} {root}{CLAIM_MARKS}/{own} ro - tmpfs tmpfs rw");
            assert!(has_or_is_getting(&mountinfo, &own) && !has_or_is_getting(&mountinfo, &other));
        }
    }

    #[test]
    fn a_process_that_holds_a_file_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let holder = holder_of(&["/dev/none".into(), file.path().display().to_string()]).unwrap();
        assert!(holder.ends_with(&format!("(PID {})", std::process::id())), "{holder}");
    }
}
