//! Holds shares to their memory.
//!
//! MPS limits each process, and a process can step outside MPS. So the memory that NVML reports for each process is
//! also added up for each claim.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use k8s_openapi::api::resource::v1::ResourceClaim;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};
use tessera_api::MIB;
use tessera_api::device_id::Part;

use crate::driver::{Driver, Tools};
use crate::mps;
use crate::plugin::Plugin;
use crate::processes::Process;
use crate::record::{ClaimUid, Record};

const TERMINATE_LIMIT: Duration = Duration::from_millis(700);
/// NVML reports a few MiB more for a process than MPS counts against its limit.
const SLACK_MIB: u64 = 16;

/// A claim that holds more than its share.
#[derive(Debug, PartialEq)]
pub struct Overrun {
    pub claim: ClaimUid,
    pub used_mib: u64,
    pub share_mib: u64,
    pub pids: Vec<u32>,
}

/// The MiB that each claim has as shares of `gpu`.
pub fn shares(records: &[Arc<Record>], gpu: &str) -> BTreeMap<ClaimUid, u64> {
    let mut shares = BTreeMap::new();
    for record in records {
        for device in record.held_on(gpu) {
            if let Part::Share(share) = device.id.part {
                *shares.entry(record.uid.clone()).or_default() += u64::from(share.memory_mib);
            }
        }
    }
    shares
}

/// A container with several shares of one GPU may use their sum.
pub fn overruns(shares: &BTreeMap<ClaimUid, u64>, processes: &[Process]) -> Vec<Overrun> {
    let check = |claim: &ClaimUid| {
        let own = || processes.iter().filter(|process| process.claims.contains(claim));
        let together: BTreeSet<&ClaimUid> = own().flat_map(|process| &process.claims).collect();
        let share_mib = together.into_iter().filter_map(|claim| shares.get(claim)).sum();
        let used_mib = own().map(|process| process.bytes).sum::<u64>() / MIB;
        let pids = own().map(|process| process.pid).collect();
        (used_mib > share_mib + SLACK_MIB).then(|| Overrun { claim: claim.clone(), used_mib, share_mib, pids })
    };
    shares.keys().filter_map(check).collect()
}

/// Has MPS end its clients among `pids`. One that is killed in the middle of a kernel can harm its neighbours.
fn drain(tools: &Tools, pipes: &Path, pids: &[u32]) {
    if !pipes.exists() {
        return;
    }
    let numbers_in_answer = |line: &str| match tools.tell_mps(pipes, line, TERMINATE_LIMIT) {
        Ok(answer) => answer.split_whitespace().filter_map(|word| word.parse().ok()).collect(),
        Err(error) => {
            tracing::warn!("draining MPS clients before they are killed: {error:#}");
            Vec::<u32>::new()
        }
    };
    for server in numbers_in_answer("get_server_list") {
        for client in numbers_in_answer(&format!("get_client_list {server}")).iter().filter(|pid| pids.contains(pid)) {
            numbers_in_answer(&format!("terminate_client {server} {client}"));
        }
    }
}

/// Tries every process, and fails if any is left. One that has ended by itself counts as stopped.
fn kill_all(pids: &[u32], mut kill: impl FnMut(Pid) -> Result<(), Errno>) -> anyhow::Result<()> {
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

async fn stop(driver: Arc<Driver>, pipes: PathBuf, pids: Vec<u32>) -> anyhow::Result<()> {
    let work = move || {
        drain(&driver.tools, &pipes, &pids);
        kill_all(&pids, |pid| kill_process(pid, Signal::KILL))
    };
    tokio::task::spawn_blocking(work).await?
}

/// What the pods are told of an attempt to stop their processes.
fn outcome_of(stopped: anyhow::Result<()>) -> String {
    match stopped {
        Ok(()) => "Its processes were stopped.".into(),
        Err(error) => format!("Its processes could not be stopped ({error:#}), so they run until the pod is evicted."),
    }
}

/// Stops the claim's processes unless that is switched off, and tells its pods.
pub async fn enforce_limit(plugin: &Arc<Plugin>, gpu: &str, overrun: Overrun) {
    let (Some(record), Ok(driver)) = (plugin.records.get(&overrun.claim), plugin.driver()) else { return };
    let Overrun { used_mib, share_mib, pids, .. } = overrun;
    plugin.metrics.overruns.inc();
    let stopping = !plugin.settings.report_overruns_only;
    let outcome = if stopping {
        outcome_of(stop(driver, mps::pipes(&plugin.settings.host.run_dir, gpu), pids).await)
    } else {
        "It keeps running.".into()
    };
    let message = format!(
        "Claim {} used {used_mib} MiB of GPU memory, over its share of {share_mib} MiB. {outcome} Raise memory in its \
         GpuShare, or use less.",
        record.name
    );
    let plugin = plugin.clone();
    tokio::spawn(async move {
        // More pods may have joined the claim since it was prepared.
        let mut record = Record::clone(&record);
        let claims: kube::Api<ResourceClaim> = kube::Api::namespaced(plugin.client.clone(), &record.namespace);
        if let Ok(claim) = claims.get(&record.name).await
            && claim.metadata.uid == Some(record.uid.to_string())
        {
            record.pods = crate::prepare::pods_of(&claim);
        }
        plugin.warn_pods(&record, "GpuMemoryExceeded", &message);
        if stopping {
            plugin.request_eviction(&record, &message, None);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uid(digit: char) -> ClaimUid {
        digit.to_string().repeat(36).try_into().unwrap()
    }

    #[test]
    fn a_claims_processes_count_together() {
        let process = |pid, mib: u64, claims: &str| Process {
            pid,
            bytes: mib * MIB,
            claims: claims.chars().map(uid).collect(),
            ..Default::default()
        };
        let shares = [(uid('a'), 100), (uid('b'), 100), (uid('c'), 100), (uid('d'), 100)].into();
        let processes = [
            process(1, 60, "a"),
            process(2, 60, "a"),
            process(3, 102, "b"),
            process(4, 150, "cd"),
            process(5, 999, ""),
        ];
        assert_eq!(
            overruns(&shares, &processes),
            [Overrun { claim: uid('a'), used_mib: 120, share_mib: 100, pids: vec![1, 2] }]
        );
    }

    #[test]
    fn a_kill_that_fails_is_told_and_spares_no_other_process() {
        let mut tried = Vec::new();
        let stopped = kill_all(&[10, 11, 12], |pid| {
            tried.push(pid.as_raw_pid());
            if pid.as_raw_pid() == 10 { Err(Errno::PERM) } else { Ok(()) }
        });
        assert_eq!(tried, [10, 11, 12]);
        let outcome = outcome_of(stopped);
        assert!(outcome.contains("could not be stopped (killing 1 of 3 failed: Operation not permitted"), "{outcome}");
        assert_eq!(outcome_of(kill_all(&[10], |_| Err(Errno::SRCH))), "Its processes were stopped.");
    }
}
