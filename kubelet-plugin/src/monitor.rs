//! Follows the driver and each GPU: what it is, whether it answers, its faults, and its shares' memory.

mod inspect;
mod mps_faults;
mod pause;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tessera_api::device_id::gpu_name;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use self::inspect::{Sight, inspect};
use crate::driver::{Driver, NoDriver, Root};
use crate::locks::Held;
use crate::plugin::Plugin;
use crate::record::ClaimUid;
use crate::{enforce, nvml};

/// Calls that are about no single GPU take this lock.
const DRIVER_LOCK: &str = "the GPU driver";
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
        refresh_driver(&plugin).await;
        pause::review(&plugin).await;
        followers.retain(|_, task| !task.is_finished());
        for address in addresses(&plugin).await {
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

/// Loads the driver when it appears or is replaced, and lets go of it when it is not needed or has gone.
async fn refresh_driver(plugin: &Arc<Plugin>) {
    let idle = plugin.inventory.lock().cordoned && plugin.records.all().is_empty();
    let current = plugin.driver().ok().map(|driver| driver.root.clone());
    let wanted = if idle { None } else { Root::find(&plugin.settings.host).ok() };
    if current.is_some() && current == wanted {
        return;
    }
    if current.is_some() {
        let replacing = NoDriver::Unavailable("the GPU driver is being replaced".into());
        let old = std::mem::replace(&mut *plugin.driver.lock(), Err(replacing));
        let gpus: Vec<String> = plugin.inventory.lock().gpus.keys().cloned().collect();
        for gpu in gpus {
            let release = |held: &mut Held| {
                held.close_all();
                Ok(())
            };
            let _ = plugin.locks.run(&[gpu], ANSWER_LIMIT, release).await;
        }
        let _ = tokio::time::timeout(ANSWER_LIMIT, tokio::task::spawn_blocking(move || drop(old))).await;
    }
    let next = if idle {
        Err(NoDriver::Released)
    } else {
        let host = plugin.settings.host.clone();
        let folders = plugin.container_folders();
        let opened = plugin
            .locks
            .run(&[DRIVER_LOCK.into()], Duration::from_secs(60), move |_| Driver::open(&host, &folders))
            .await;
        opened.map(Arc::new).map_err(|error| NoDriver::Unavailable(format!("{error:#}")))
    };
    let mut driver = plugin.driver.lock();
    match (&*driver, &next) {
        (Err(before), Err(now)) if before == now => return,
        (_, Err(why)) => tracing::info!("{why}"),
        (_, Ok(it)) => {
            tracing::info!(root = %it.root.path.display(), version = it.info.version, "loaded the GPU driver")
        }
    }
    *driver = next;
    plugin.changed.send_replace(());
}

/// The PCI addresses of the GPUs that answer, and of those known from before.
async fn addresses(plugin: &Arc<Plugin>) -> Vec<String> {
    let Ok(driver) = plugin.driver() else { return Vec::new() };
    let mut known: Vec<String> =
        plugin.inventory.lock().gpus.values().map(|it| it.observed.gpu.pci_bus_id.clone()).collect();
    if plugin.inventory.lock().is_paused() {
        return known;
    }
    let shared = driver.clone();
    let count = match plugin.locks.run(&[DRIVER_LOCK.into()], ANSWER_LIMIT, move |_| shared.nvml()?.count()).await {
        Ok(count) => count,
        Err(error) if known.is_empty() => {
            note_undescribed(plugin, "each GPU".into(), format!("{error:#}"));
            return known;
        }
        // What is wrong shows in the look at each GPU.
        Err(error) => {
            tracing::debug!("{error:#}");
            return known;
        }
    };
    let (present, troubled) = {
        let inventory = plugin.inventory.lock();
        let present = Vec::from_iter(inventory.gpus.iter().filter(|(name, _)| !plugin.is_passed_through(name)));
        (present.len(), present.iter().filter(|(_, entry)| entry.trouble.is_some()).count())
    };
    let mut failures = Vec::new();
    // Addresses are asked for only while a GPU is unknown.
    if count as usize > present {
        let ask = |index| {
            let driver = driver.clone();
            async move {
                let name = format!("GPU {index}");
                let ask = move |_: &mut Held| driver.nvml()?.address_of(index);
                let address = plugin.locks.run(std::slice::from_ref(&name), ANSWER_LIMIT, ask).await;
                address.map_err(|error| (format!("the driver's {name}"), format!("reading its PCI address: {error:#}")))
            }
        };
        for answer in futures::future::join_all((0..count).map(ask)).await {
            match answer {
                Ok(address) => known.push(address),
                Err(failure) => failures.push(failure),
            }
        }
    }
    // Those that are known and do not answer have been told of.
    let failures = BTreeMap::from_iter(failures.into_iter().skip(troubled));
    let is_still_there =
        |gpu: &String| failures.contains_key(gpu) || known.iter().any(|address| gpu_name(address) == *gpu);
    let gone = plugin.inventory.lock().undescribed.extract_if(.., |gpu, _| !is_still_there(gpu)).count();
    if gone > 0 {
        plugin.changed.send_replace(());
    }
    failures.into_iter().for_each(|(gpu, error)| note_undescribed(plugin, gpu, error));
    known
}

fn note_undescribed(plugin: &Plugin, gpu: String, error: String) {
    if plugin.inventory.lock().undescribed.insert(gpu.clone(), error.clone()).as_ref() != Some(&error) {
        tracing::warn!("{gpu} is not offered: {error}");
        plugin.changed.send_replace(());
    }
}

/// Ends when the GPU has left the inventory.
async fn follow(plugin: Arc<Plugin>, address: String) {
    let name = gpu_name(&address);
    let mut described = Instant::now();
    let mut reported: HashMap<ClaimUid, Instant> = HashMap::new();
    let mut processes = Vec::new();
    while plugin.inventory.lock().gpus.contains_key(&name) {
        let shares = enforce::shares(&plugin.records.all(), &name);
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
        for overrun in enforce::overruns(&enforce::shares(&plugin.records.all(), &name), &processes) {
            if plugin.settings.report_overruns_only {
                if reported.contains_key(&overrun.claim) {
                    continue;
                }
                reported.insert(overrun.claim.clone(), Instant::now());
            }
            enforce::enforce_limit(&plugin, &name, overrun).await;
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
        in_use().for_each(|record| plugin.tell_pods(&record, after.is_some(), reason, &message));
        plugin.changed.send_replace(());
    }
    sight
}
