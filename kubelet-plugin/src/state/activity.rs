//! Follows how much of its devices each pod uses: now, at its peak, and since when it has been idle.
//!
//! The history is kept in the run folder, so it outlives the plugin but not the node's boot.

mod split;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
pub use split::Reading;
use tessera_api::activity::Activity;

use crate::record::{ClaimUid, Record};
use crate::storage;

#[derive(Clone, Serialize, Deserialize)]
struct History {
    activity: Activity,
    /// Seconds since 1970.
    watched_from: i64,
    last_busy: i64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct GpuHistory {
    /// By claim UID, device and pod UID.
    users: BTreeMap<String, History>,
    #[serde(skip)]
    cpu_ticks: BTreeMap<u32, u64>,
    #[serde(skip)]
    load: GpuLoad,
    /// How many this process has taken.
    #[serde(skip)]
    readings: u64,
}

/// The state of a whole GPU.
#[derive(Clone, Copy, Default)]
pub struct GpuLoad {
    pub utilization: Option<u32>,
    pub used_bytes: u64,
}

pub struct Tracker {
    path: PathBuf,
    gpus: Mutex<BTreeMap<String, GpuHistory>>,
}

impl Tracker {
    /// A file that cannot be read counts as empty: the peaks then start anew, as their time of watching shows.
    pub fn open(path: PathBuf) -> Tracker {
        let gpus = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Tracker { path, gpus: Mutex::new(gpus.unwrap_or_default()) }
    }

    /// Takes in one reading of `gpu`. `ticks` gives a process's CPU time so far.
    pub fn note(&self, gpu: &str, records: &[Arc<Record>], reading: &Reading, ticks: impl Fn(u32) -> u64, now: i64) {
        let cpu_ticks = BTreeMap::from_iter(reading.processes.iter().map(|process| (process.pid, ticks(process.pid))));
        let mut gpus = self.gpus.lock();
        let mut before = gpus.remove(gpu).unwrap_or_default();
        let spent = |pid| {
            cpu_ticks.get(&pid).zip(before.cpu_ticks.get(&pid)).map_or(0, |(now, then)| now.saturating_sub(*then))
        };
        let mut users = BTreeMap::new();
        for split::User { key, mut activity, busy } in split::users(gpu, records, reading, spent) {
            let old = before.users.remove(&key);
            if let Some(old) = &old {
                activity.peak_memory_mib = activity.memory_mib.max(old.activity.peak_memory_mib);
                activity.peak_utilization = activity.utilization.max(old.activity.peak_utilization);
            }
            let watched_from = old.as_ref().map_or(now, |old| old.watched_from);
            let last_busy = match &old {
                Some(old) if !busy => old.last_busy,
                _ => now,
            };
            activity.watched_seconds = (now - watched_from).max(0) as u64;
            activity.idle_seconds = if busy { None } else { Some((now - last_busy).max(0) as u64) };
            users.insert(key, History { activity, watched_from, last_busy });
        }
        let load = GpuLoad {
            utilization: reading.load.gpu,
            used_bytes: reading.processes.iter().map(|process| process.bytes).sum(),
        };
        gpus.insert(gpu.into(), GpuHistory { users, cpu_ticks, load, readings: before.readings + 1 });
    }

    /// Whether the GPU's pods have been measured since the plugin started. For some kinds of device that takes two readings.
    pub fn is_current(&self, gpu: &str) -> bool {
        self.gpus.lock().get(gpu).is_some_and(|history| history.readings >= 2)
    }

    pub fn load_of(&self, gpu: &str) -> Option<GpuLoad> {
        self.gpus.lock().get(gpu).map(|history| history.load)
    }

    /// For how long all of the claim's pods have been idle on `gpu`. `None` if one is busy, or none has been seen yet.
    pub fn idle_seconds(&self, gpu: &str, claim: &ClaimUid) -> Option<u64> {
        let claim = claim.to_string();
        let gpus = self.gpus.lock();
        let own = gpus.get(gpu)?.users.iter().filter(|(key, _)| key.starts_with(&claim));
        own.map(|(_, history)| history.activity.idle_seconds).min()?
    }

    /// The pods of the claims in `records`. A GPU that no longer answers leaves its last reading behind.
    pub fn all(&self, records: &[Arc<Record>]) -> Vec<Activity> {
        let live =
            Vec::from_iter(records.iter().filter(|record| !record.releasing).map(|record| record.uid.to_string()));
        let gpus = self.gpus.lock();
        let users =
            gpus.values().flat_map(|gpu| &gpu.users).filter(|(key, _)| live.iter().any(|uid| key.starts_with(uid)));
        users.map(|(_, history)| history.activity.clone()).collect()
    }

    pub fn save(&self) -> anyhow::Result<()> {
        let bytes = serde_json::to_vec(&*self.gpus.lock())?;
        Ok(storage::replace(&self.path, &bytes)?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::host::nvml::Load;
    use crate::host::processes::Process;

    const GPU: &str = "gpu-0000-10-00-0";

    fn record(digit: char, part: &str) -> Arc<Record> {
        let mps = if part.contains("mps") { Some(json!({"daemon": GPU})) } else { None };
        let device =
            json!({"request": "gpu", "id": format!("{GPU}{part}"), "gpuUuid": "", "productName": "", "mps": mps});
        let pods = json!([{"name": digit, "uid": digit}]);
        let uid = digit.to_string().repeat(36);
        Arc::new(
            serde_json::from_value(
                json!({"version": 1, "uid": uid, "namespace": "", "name": "", "pods": pods, "devices": [device]}),
            )
            .unwrap(),
        )
    }

    fn reading(records: &[Arc<Record>], mib: u64, load: Load) -> Reading {
        let process = |(record, pid): (&Arc<Record>, u32)| Process {
            pid,
            bytes: mib << 20,
            claims: [record.uid.clone()].into(),
            ..Default::default()
        };
        Reading { processes: records.iter().zip(1..).map(process).collect(), load, ..Default::default() }
    }

    #[test]
    fn peaks_and_idle_time_outlive_the_plugin() {
        let folder = tempfile::tempdir().unwrap();
        let records = [record('a', "")];
        let at = |percent| Load { gpu: Some(percent), ..Default::default() };
        let tracker = Tracker::open(folder.path().join("a.json"));
        tracker.note(GPU, &records, &reading(&records, 900, at(80)), |_| 0, 100);
        tracker.note(GPU, &records, &reading(&records, 300, at(2)), |_| 0, 110);
        tracker.save().unwrap();
        let tracker = Tracker::open(folder.path().join("a.json"));
        tracker.note(GPU, &records, &reading(&records, 300, at(0)), |_| 0, 160);
        let activity = tracker.all(&records).remove(0);
        assert_eq!(
            (activity.memory_mib, activity.peak_memory_mib, activity.peak_utilization, activity.idle_seconds),
            (300, 900, Some(80), Some(60))
        );
        assert!(tracker.all(&[]).is_empty());
    }

    #[test]
    fn the_work_of_an_mps_server_goes_to_the_clients_that_used_cpu() {
        let folder = tempfile::tempdir().unwrap();
        let records = [record('a', "-mps-1024-0"), record('b', "-mps-1024-0")];
        let tracker = Tracker::open(folder.path().join("a.json"));
        let by_server =
            reading(&records, 1, Load { gpu: Some(90), by_pid: Some([(99, 90)].into()), ..Default::default() });
        tracker.note(GPU, &records, &by_server, |_| 500, 0);
        tracker.note(GPU, &records, &by_server, |pid| if pid == 2 { 800 } else { 500 }, 3);
        assert_eq!(
            Vec::from_iter(tracker.all(&records).iter().map(|activity| activity.utilization)),
            [Some(0), Some(90)]
        );
    }
}
