//! Follows the driver and each GPU: what it is, whether it answers, its faults, and its shares' memory.

mod discovery;
mod faults;
mod inspect;
mod mps_faults;
mod pause;
mod share_limits;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tessera_api::device_id::gpu_name;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use self::discovery::note_undescribed;
use self::inspect::{Sight, inspect};
use crate::host::nvml;
use crate::plugin::Plugin;
use crate::record::ClaimUid;
use crate::state::locks::Held;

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
            if let std::collections::btree_map::Entry::Vacant(slot) = followers.entry(address.clone()) {
                look(&plugin, &address, true).await;
                slot.insert(tokio::spawn(follow(plugin.clone(), address)));
            }
        }
        if !std::mem::replace(&mut plugin.inventory.lock().scanned, true) {
            plugin.changed.send_replace(());
        }
        sleep(DRIVER_EVERY).await;
    }
}

/// Ends when the GPU has left the inventory.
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
        let sight = look(&plugin, &address, describe).await;
        if sight.has_programs_fault || describe {
            let mut witnesses = Vec::new();
            if sight.has_programs_fault {
                witnesses.extend(processes.iter().chain(sight.processes.iter().flatten()).cloned());
            }
            mps_faults::look(&plugin, &name, &witnesses).await;
        }
        let Some(seen) = sight.processes else { continue };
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

/// Takes one look at a GPU and brings the inventory up to date.
async fn look(plugin: &Arc<Plugin>, address: &str, describe: bool) -> Sight {
    let Ok(driver) = plugin.driver() else { return Sight::default() };
    let name = gpu_name(address);
    let before = plugin.unhealthy(&name);
    let (shared, address) = (plugin.clone(), address.to_owned());
    let work = move |held: &mut Held| Ok(inspect(&shared, &driver, held, &address, describe));
    let start = Instant::now();
    let result = plugin.locks.run(std::slice::from_ref(&name), ANSWER_LIMIT, work).await;
    if describe {
        tracing::debug!(took = ?start.elapsed(), "described {name}");
    }

    let hung = plugin.locks.busy_for(&name).as_secs() >= plugin.settings.hang_seconds;
    let in_use = || plugin.records.all().into_iter().filter(|record| record.gpus().contains(&name));
    let set_trouble = |why: String| plugin.inventory.lock().gpus.get_mut(&name).map(|entry| entry.trouble = Some(why));
    let is_known = plugin.inventory.lock().gpus.contains_key(&name);
    let mut sight = Sight::default();
    match result {
        Ok(Ok(found)) => sight = found,
        Ok(Err(error)) if !is_known => note_undescribed(plugin, name.clone(), format!("{error:#}")),
        Ok(Err(error)) if nvml::is_absent(&error) && in_use().next().is_none() => {
            plugin.inventory.lock().gpus.remove(&name);
            plugin.changed.send_replace(());
        }
        Ok(Err(error)) => drop(set_trouble(error.root_cause().to_string())),
        Err(_) if hung && !is_known => note_undescribed(plugin, name.clone(), "calls to the GPU hang".into()),
        Err(_) if hung => drop(set_trouble("calls to the GPU hang".into())),
        Err(_) => {}
    }
    let after = plugin.unhealthy(&name);
    if after != before {
        let (reason, message) = match &after {
            Some(why) => ("GpuUnhealthy", format!("{name} is unhealthy and takes no new work: {why}")),
            None => ("GpuRecovered", format!("{name} has recovered")),
        };
        tracing::warn!("{message}");
        for record in in_use() {
            if after.is_some() {
                plugin.events.record_warning(&record, reason, &message);
            } else {
                plugin.events.record_normal(&record, reason, &message);
            }
        }
        plugin.changed.send_replace(());
    }
    sight
}
