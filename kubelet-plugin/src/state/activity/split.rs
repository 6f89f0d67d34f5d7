//! Divides one reading of a GPU among the pods that hold it. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tessera_api::MIB;
use tessera_api::activity::{Activity, IDLE_BELOW};
use tessera_api::device_id::Part;
use tessera_api::gpunode::PodRef;
use tessera_lending::Intent;

use crate::host::nvml::Load;
use crate::host::processes::Process;
use crate::record::{Device, Record};

/// Where the driver reports no load, a pod whose GPU processes used this much CPU between two readings is busy.
const BUSY_TICKS: u64 = 15;

/// What a GPU said at one moment.
#[derive(Default)]
pub struct Reading {
    pub processes: Vec<Process>,
    pub load: Load,
    /// The ID of the MIG instance that starts at each memory slice.
    pub instances: BTreeMap<u32, u32>,
    /// As [`device_users`](crate::host::processes::device_users) gives them. Empty unless pods share a claim that has
    /// several requests.
    pub device_users: BTreeMap<String, BTreeSet<String>>,
}

impl Reading {
    /// Each of the record's devices on `gpu`, with each pod that has it. One that no pod is known to have is everyone's.
    fn devices_and_pods<'a>(
        &'a self,
        record: &'a Record,
        gpu: &'a str,
    ) -> impl Iterator<Item = (&'a Device, &'a PodRef)> {
        let held =
            record.devices.iter().enumerate().filter(move |(_, device)| device.id.gpu == gpu && !device.admin_access);
        held.flat_map(move |(position, device)| {
            let users = self.device_users.get(&format!("{}.{position}", record.uid));
            let pods = record.pods.iter().filter(move |pod| users.is_none_or(|users| users.contains(&pod.uid)));
            pods.map(move |pod| (device, pod))
        })
    }
}

/// One pod on one device, with no history.
pub struct User {
    pub key: String,
    pub activity: Activity,
    pub busy: bool,
}

/// What decides a user's part of the work that is booked to no pod.
struct Weight {
    /// The CPU time that its GPU processes spent since the last reading.
    cpu_ticks: u64,
    weight: u64,
}

/// `spent` gives the CPU time that a process used since the last reading.
///
/// NVML can book the work of MPS clients to their server. Work that is booked to no pod is therefore divided among
/// the MPS clients, or the pods of a whole GPU, by the CPU time that they spent.
pub fn users(gpu: &str, records: &[Arc<Record>], reading: &Reading, spent: impl Fn(u32) -> u64) -> Vec<User> {
    let Load { gpu: whole, by_pid, by_instance } = &reading.load;
    let booked = |process: &Process| by_pid.as_ref().and_then(|loads| loads.get(&process.pid)).copied().unwrap_or(0);
    let mut users = Vec::new();
    let mut weights = Vec::new();
    for record in records.iter().filter(|record| !record.releasing) {
        for (device, pod) in reading.devices_and_pods(record, gpu) {
            let instance = match device.id.part {
                Part::Vfio | Part::Vgpu { .. } => continue,
                Part::Slice { start, .. } | Part::Static { start, .. } => reading.instances.get(&start).copied(),
                Part::Whole | Part::Share(_) => None,
            };
            let is_own = |process: &&Process| {
                process.claims.contains(&record.uid)
                    && process.instance == instance
                    && process.pod.as_ref().is_none_or(|uid| *uid == pod.uid)
            };
            let own = Vec::from_iter(reading.processes.iter().filter(is_own));
            let ticks: u64 = own.iter().map(|process| spent(process.pid)).sum();
            let utilization = match instance {
                _ if own.is_empty() => Some(0),
                Some(id) => by_instance.get(&id).copied(),
                None if whole.is_none() && by_pid.is_none() => None,
                None => Some(own.iter().map(|process| booked(process)).sum()),
            };
            let is_alone = device.id.part == Part::Whole && record.pods.len() == 1;
            let takes_rest =
                instance.is_none() && (device.mps.is_some() || by_pid.is_none() || device.id.part == Part::Whole);
            let weight = if record.intent() != Intent::Present {
                0
            } else if is_alone {
                1
            } else if takes_rest {
                ticks
            } else {
                0
            };
            weights.push(Weight { cpu_ticks: ticks, weight });
            let memory_mib = (own.iter().map(|process| process.bytes).sum::<u64>() / MIB) as u32;
            let activity = Activity {
                namespace: record.namespace.clone(),
                pod: pod.name.clone(),
                claim: record.name.clone(),
                device: device.id.known().clone(),
                instance,
                memory_mib,
                peak_memory_mib: memory_mib,
                utilization,
                peak_utilization: None,
                idle_seconds: None,
                watched_seconds: 0,
            };
            users.push(User { key: format!("{}/{}/{}", record.uid, device.id, pod.uid), activity, busy: false });
        }
    }
    let of_pods: u32 = reading.processes.iter().filter(|process| !process.claims.is_empty()).map(booked).sum();
    let rest = u64::from(whole.unwrap_or(0).saturating_sub(of_pods));
    let total = weights.iter().map(|user| user.weight).sum::<u64>().max(1);
    for (User { activity, busy, .. }, Weight { cpu_ticks, weight }) in users.iter_mut().zip(weights) {
        activity.utilization = activity.utilization.map(|own| (own + (rest * weight / total) as u32).min(100));
        activity.peak_utilization = activity.utilization;
        *busy = activity.utilization.map_or(cpu_ticks >= BUSY_TICKS, |percent| percent >= IDLE_BELOW);
    }
    users
}
