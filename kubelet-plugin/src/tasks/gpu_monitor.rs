//! Follows the driver and each GPU: what it is, whether it answers, its faults, and its shares' memory.
//!
//! `discovery` finds the GPUs, and each gets a task that calls `inspect` at least once a second. That runs the checks in
//! `faults`. `mps_faults` and `share_limits` then act on the processes that were seen.

mod discovery;
mod faults;
mod inspect;
mod mps_faults;
mod pause;
mod share_limits;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tessera_api::device_id::gpu_name;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use self::discovery::note_undescribed;
use self::inspect::{Inspection, inspect};
use crate::host::nvml;
use crate::plugin::Plugin;
use crate::record::{ClaimUid, Record, Store};
use crate::state::inventory::Inventory;
use crate::state::locks::HeldLocks;

const DRIVER_EVERY: Duration = Duration::from_secs(2);
const DESCRIBE_EVERY: Duration = Duration::from_secs(3);
const FAULTS_EVERY: Duration = Duration::from_secs(1);
const SHARES_EVERY: Duration = Duration::from_millis(250);
const REPORT_OVERRUN_EVERY: Duration = Duration::from_secs(300);
const ANSWER_LIMIT: Duration = Duration::from_secs(2);

/// Keeps a driver loaded and one task on each GPU.
pub async fn run(plugin: Arc<Plugin>) -> anyhow::Result<()> {
    let mut followers: BTreeMap<String, JoinHandle<()>> = BTreeMap::new();
    loop {
        discovery::refresh_driver(&plugin).await;
        pause::review(&plugin).await;
        followers.retain(|_, task| !task.is_finished());
        for address in discovery::addresses(&plugin).await {
            if let Entry::Vacant(slot) = followers.entry(address.clone()) {
                poll_gpu(&plugin, &address, true).await;
                slot.insert(tokio::spawn(follow(plugin.clone(), address)));
            }
        }
        let was_scanned = std::mem::replace(&mut plugin.inventory.lock().scanned, true);
        if !was_scanned {
            plugin.changed.send_replace(());
        }
        sleep(DRIVER_EVERY).await;
    }
}

/// Watches one GPU, until it has left the inventory.
async fn follow(plugin: Arc<Plugin>, address: String) {
    let name = gpu_name(&address);
    let mut described = Instant::now();
    let mut reported: HashMap<ClaimUid, Instant> = HashMap::new();
    let mut processes = Vec::new();
    while plugin.inventory.lock().gpus.contains_key(&name) {
        let shares = share_limits::shares(&plugin.records.all(), &name);
        sleep(if shares.is_empty() { FAULTS_EVERY } else { SHARES_EVERY }).await;
        let describe = described.elapsed() >= DESCRIBE_EVERY;
        if describe {
            described = Instant::now();
        }
        let inspection = poll_gpu(&plugin, &address, describe).await;
        if inspection.has_programs_fault || describe {
            let mut recent_processes = Vec::new();
            if inspection.has_programs_fault {
                recent_processes.extend(processes.iter().chain(inspection.processes.iter().flatten()).cloned());
            }
            mps_faults::check(&plugin, &name, &recent_processes).await;
        }
        let Some(seen) = inspection.processes else { continue };
        processes = seen;
        reported.retain(|_, when| when.elapsed() < REPORT_OVERRUN_EVERY);
        for overrun in share_limits::overruns(&share_limits::shares(&plugin.records.all(), &name), &processes) {
            if plugin.settings.report_overruns_only {
                if reported.contains_key(&overrun.claim) {
                    continue;
                }
                reported.insert(overrun.claim.clone(), Instant::now());
            }
            share_limits::enforce_limit(&plugin, &name, overrun).await;
        }
    }
}

/// Inspects a GPU under its lock, and brings the inventory up to date.
async fn poll_gpu(plugin: &Arc<Plugin>, address: &str, describe: bool) -> Inspection {
    let Ok(driver) = plugin.driver() else { return Inspection::default() };
    let name = gpu_name(address);
    let before = plugin.unhealthy(&name);
    let shared = plugin.clone();
    let address = address.to_owned();
    let work = move |held: &mut HeldLocks| Ok(inspect(&shared, &driver, held, &address, describe));
    let start = Instant::now();
    let result = plugin.locks.run(std::slice::from_ref(&name), ANSWER_LIMIT, work).await;
    if describe {
        tracing::debug!(took = ?start.elapsed(), "described {name}");
    }

    let is_hung = plugin.locks.busy_for(&name).as_secs() >= plugin.settings.hang_seconds;
    let is_known = plugin.inventory.lock().gpus.contains_key(&name);
    let mut inspection = Inspection::default();
    match result {
        Ok(Ok(found)) => inspection = found,
        Ok(Err(error)) if !is_known => note_undescribed(plugin, name.clone(), format!("{error:#}")),
        Ok(Err(error)) if nvml::is_absent(&error) && records_on(&plugin.records, &name).is_empty() => {
            plugin.inventory.lock().gpus.remove(&name);
            plugin.changed.send_replace(());
        }
        Ok(Err(error)) => set_unresponsive(&plugin.inventory, &name, error.root_cause().to_string()),
        Err(_) if is_hung && !is_known => note_undescribed(plugin, name.clone(), "calls to the GPU hang".into()),
        Err(_) if is_hung => set_unresponsive(&plugin.inventory, &name, "calls to the GPU hang".into()),
        Err(_) => {}
    }
    let after = plugin.unhealthy(&name);
    if after != before {
        report_health(plugin, &name, after);
    }
    inspection
}

fn set_unresponsive(inventory: &Mutex<Inventory>, gpu: &str, why: String) {
    if let Some(entry) = inventory.lock().gpus.get_mut(gpu) {
        entry.why_unresponsive = Some(why);
    }
}

fn records_on(records: &Store, gpu: &str) -> Vec<Arc<Record>> {
    let mut on_gpu = records.all();
    on_gpu.retain(|record| record.devices.iter().any(|device| device.id.gpu == gpu));
    on_gpu
}

/// Logs a change of the GPU's health, and records it on the pods that use the GPU.
fn report_health(plugin: &Plugin, gpu: &str, why_unhealthy: Option<String>) {
    let message = match &why_unhealthy {
        Some(why) => format!("{gpu} is unhealthy and takes no new work: {why}"),
        None => format!("{gpu} has recovered"),
    };
    tracing::warn!("{message}");
    for record in records_on(&plugin.records, gpu) {
        if why_unhealthy.is_some() {
            plugin.events.record_warning(&record, "GpuUnhealthy", &message);
        } else {
            plugin.events.record_normal(&record, "GpuRecovered", &message);
        }
    }
    plugin.changed.send_replace(());
}
