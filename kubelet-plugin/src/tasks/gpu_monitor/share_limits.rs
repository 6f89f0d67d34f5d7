//! Holds shares to their memory.
//!
//! MPS limits each process, and a process can step outside MPS. So the memory that NVML reports for each process is
//! also added up for each claim.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::resource::v1::ResourceClaim;
use tessera_api::device_id::Part;
use tessera_api::{MIB, legacy};

use crate::host::loaded_driver::Driver;
use crate::host::mps::{self, Control};
use crate::host::processes::{self, Process};
use crate::plugin::Plugin;
use crate::prepare::SIZE_VARIABLE;
use crate::record::{ClaimUid, Record};

const TERMINATE_LIMIT: Duration = Duration::from_millis(700);
/// NVML reports a few MiB more for a process than MPS counts against its limit.
const SLACK_MIB: u64 = 16;
/// A program with a view fills its share to the brim, and the driver may then load more kernels for it unasked.
const SLACK_WITH_VIEW_MIB: u64 = 256;

/// What a claim has of one GPU as shares, in MiB.
#[derive(Clone, Copy, Default)]
pub struct Allowance {
    share_mib: u64,
    slack_mib: u64,
}

/// A claim that holds more than its share.
#[derive(Debug, PartialEq)]
pub struct Overrun {
    pub claim: ClaimUid,
    pub used_mib: u64,
    pub share_mib: u64,
    pub pids: Vec<u32>,
}

/// The claims that have shares of `gpu`.
pub fn shares(records: &[Arc<Record>], gpu: &str) -> BTreeMap<ClaimUid, Allowance> {
    let mut shares: BTreeMap<ClaimUid, Allowance> = BTreeMap::new();
    for record in records {
        for device in record.held_on(gpu) {
            if let Part::Share(share) = device.id.part {
                let allowance = shares.entry(record.uid.clone()).or_default();
                allowance.share_mib += u64::from(share.memory_mib);
                allowance.slack_mib =
                    allowance.slack_mib.max(if device.view { SLACK_WITH_VIEW_MIB } else { SLACK_MIB });
            }
        }
    }
    shares
}

/// The claims that hold more than their shares. A container with several shares of one GPU may use their sum.
pub fn overruns(shares: &BTreeMap<ClaimUid, Allowance>, processes: &[Process]) -> Vec<Overrun> {
    let mut overruns = Vec::new();
    for (claim, allowance) in shares {
        let own = Vec::from_iter(processes.iter().filter(|process| process.claims.contains(claim)));
        let together: BTreeSet<&ClaimUid> = own.iter().flat_map(|process| &process.claims).collect();
        let share_mib: u64 = together.into_iter().filter_map(|claim| Some(shares.get(claim)?.share_mib)).sum();
        let used_mib = own.iter().map(|process| process.bytes).sum::<u64>() / MIB;
        if used_mib > share_mib + allowance.slack_mib {
            let pids = own.iter().map(|process| process.pid).collect();
            overruns.push(Overrun { claim: claim.clone(), used_mib, share_mib, pids });
        }
    }
    overruns
}

async fn stop(driver: Arc<Driver>, pipes: PathBuf, pids: Vec<u32>) -> anyhow::Result<()> {
    let work = move || {
        if pipes.exists()
            && let Err(error) = (Control { tools: &driver.tools, pipes, limit: TERMINATE_LIMIT }).drain(&pids)
        {
            tracing::warn!("draining MPS clients before they are killed: {error:#}");
        }
        processes::kill(&pids)
    };
    tokio::task::spawn_blocking(work).await?
}

/// How to get more memory, in the words that the pod asked in.
fn advice(record: &Record) -> String {
    let more = match record.asked_by.as_deref() {
        None => "Raise memory in its GpuShare".into(),
        Some(legacy::REPLICA) => format!("Ask for more with {} in place of {}", legacy::MEMORY, legacy::REPLICA),
        Some(name) => format!("Raise the pod's {name}"),
    };
    format!("{more}, or keep to the size in the variable {SIZE_VARIABLE}.")
}

/// What the pods are told of an attempt to stop their processes.
pub fn outcome_of(stopped: anyhow::Result<()>) -> String {
    match stopped {
        Ok(()) => "Its processes were stopped.".into(),
        Err(error) => format!("Its processes could not be stopped ({error:#}), so they run until the pod is evicted."),
    }
}

/// Stops the claim's processes unless that is switched off, and records an event on its pods.
pub async fn enforce_limit(plugin: &Arc<Plugin>, gpu: &str, overrun: Overrun) {
    let Some(record) = plugin.records.get(&overrun.claim) else { return };
    let Ok(driver) = plugin.driver() else { return };
    let Overrun { used_mib, share_mib, pids, .. } = overrun;
    plugin.metrics.overruns.inc();
    let stopping = !plugin.settings.report_overruns_only;
    let outcome = if stopping {
        outcome_of(stop(driver, mps::pipes(&plugin.settings.host.run_dir, gpu), pids).await)
    } else {
        "It keeps running.".into()
    };
    let message = format!(
        "Claim {} used {used_mib} MiB of GPU memory, over its share of {share_mib} MiB. {outcome} {}",
        record.name,
        advice(&record)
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
        plugin.events.record_warning(&record, "GpuMemoryExceeded", &message);
        if stopping {
            plugin.evictions.request(&record, &message, None);
        }
    });
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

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
        let shares =
            ['a', 'b', 'c', 'd'].map(|digit| (uid(digit), Allowance { share_mib: 100, slack_mib: SLACK_MIB })).into();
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
        let stopped = processes::kill_with(&[10, 11, 12], |pid| {
            tried.push(pid.as_raw_pid());
            if pid.as_raw_pid() == 10 { Err(Errno::PERM) } else { Ok(()) }
        });
        assert_eq!(tried, [10, 11, 12]);
        let outcome = outcome_of(stopped);
        assert!(outcome.contains("could not be stopped (killing 1 of 3 failed: Operation not permitted"), "{outcome}");
        assert_eq!(outcome_of(processes::kill_with(&[10], |_| Err(Errno::SRCH))), "Its processes were stopped.");
    }
}
