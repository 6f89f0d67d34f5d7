//! Finds GPU memory that no claim accounts for, such as that of a program on the host. Nothing here does I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use tessera_api::MIB;

use crate::host::processes::Process;
use crate::record::{ClaimUid, Record};

/// Amounts are rounded down to this, so that a display server's few MiB are none, and the status seldom changes.
const STEP_MIB: u64 = 64;
/// As far as the kernel keeps a program's name.
const MPS_SERVER: &str = "nvidia-cuda-mps";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unclaimed {
    pub mib: u32,
    /// The name and the PID of the process that holds most, if it can be seen.
    pub holder: Option<(String, u32)>,
    /// Where the MIG instances start in which it is. With none, it is on the GPU as a whole.
    pub starts: BTreeSet<u32>,
}

/// `used_bytes` is what the GPU itself reports, which also has processes that the plugin cannot see. `start_of` gives where
/// the MIG instance with an ID starts. `is_lost` says whether a claim's record is being rebuilt.
pub fn find(
    gpu: &str,
    records: &[Arc<Record>],
    processes: &[Process],
    used_bytes: Option<u64>,
    start_of: impl Fn(u32) -> Option<u32>,
    is_lost: impl Fn(&ClaimUid) -> bool,
) -> Option<Unclaimed> {
    let here = Vec::from_iter(records.iter().filter(|record| record.devices.iter().any(|device| device.id.gpu == gpu)));
    let has_mps = here.iter().any(|record| record.held_on(gpu).any(|device| device.mps.is_some()));
    let is_unclaimed = |process: &&Process| {
        // A claim whose record is being rebuilt may be for any GPU.
        let is_elsewhere = |uid: &ClaimUid| here.iter().all(|own| own.uid != *uid) && !is_lost(uid);
        match &process.name {
            Some(name) => process.claims.iter().all(is_elsewhere) && !(has_mps && name.starts_with(MPS_SERVER)),
            None => here.is_empty(),
        }
    };
    let own = Vec::from_iter(processes.iter().filter(is_unclaimed));
    let listed: u64 = processes.iter().map(|process| process.bytes).sum();
    let unlisted = if here.is_empty() { used_bytes.unwrap_or(0).saturating_sub(listed) } else { 0 };
    let bytes = own.iter().map(|process| process.bytes).sum::<u64>() + unlisted;
    let largest = own.iter().max_by_key(|process| process.bytes);
    let mib = bytes / MIB / STEP_MIB * STEP_MIB;
    if mib == 0 {
        return None;
    }
    Some(Unclaimed {
        mib: mib as u32,
        holder: largest.and_then(|process| Some((process.name.clone()?, process.pid))),
        starts: own.iter().filter_map(|process| start_of(process.instance?)).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prepare::planned;

    const GPU: &str = "gpu-0000-10-00-0";

    fn process(name: Option<&str>, mib: u64, claim: Option<&Arc<Record>>) -> Process {
        let claims = claim.map(|record| record.uid.clone()).into_iter().collect();
        Process { pid: 7, name: name.map(String::from), bytes: mib * MIB, claims, ..Default::default() }
    }

    fn mib(records: &[Arc<Record>], processes: &[Process], used_mib: u64) -> u32 {
        find(GPU, records, processes, Some(used_mib * MIB), |_| None, |_| false).map_or(0, |unclaimed| unclaimed.mib)
    }

    #[test]
    fn a_claims_processes_and_its_mps_server_are_accounted_for() {
        let records = [Arc::new(planned('a', "one", "-mps-1024-0", false))];
        let known = [process(Some("python"), 900, Some(&records[0])), process(Some(MPS_SERVER), 128, None)];
        assert_eq!(mib(&records, &known, 2000), 0);
        assert_eq!(mib(&records, &[process(Some("miner"), 4100, None)], 4100), 4096);
        assert_eq!(mib(&[], &known, 1028), 1024, "the processes of a claim that was released count");
        let while_rebuilt = find(GPU, &[], &known[..1], None, |_| None, |uid| *uid == records[0].uid);
        assert_eq!(while_rebuilt, None);
    }

    #[test]
    fn what_cannot_be_seen_counts_only_on_a_gpu_with_no_claim() {
        let records = [Arc::new(planned('a', "one", "", false))];
        for processes in [vec![process(None, 2048, None)], vec![]] {
            assert_eq!((mib(&[], &processes, 2048), mib(&records, &processes, 2048)), (2048, 0));
        }
        assert_eq!(mib(&[], &[process(Some("Xorg"), 4, None)], 9), 0);
    }

    #[test]
    fn a_claim_for_another_gpu_accounts_for_nothing_here() {
        let records = [Arc::new(planned('a', "one", "", false))];
        let stray = [process(Some("python"), 1024, Some(&records[0]))];
        let found = find("gpu-0000-11-00-0", &records, &stray, None, |_| None, |_| false).unwrap();
        assert_eq!((found.mib, found.holder), (1024, Some(("python".into(), 7))));
    }
}
