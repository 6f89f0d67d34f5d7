//! Finds the driver, and the addresses of its GPUs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tessera_api::device_id::gpu_name;

use super::ANSWER_LIMIT;
use crate::host::driver::Root;
use crate::host::loaded_driver::{Driver, NoDriver};
use crate::plugin::Plugin;
use crate::state::locks::{HeldLocks, Locks};

/// Calls that are about no single GPU take this lock.
const DRIVER_LOCK: &str = "the GPU driver";
const OPEN_LIMIT: Duration = Duration::from_secs(60);

/// Closes all that is open on the GPUs and drops the driver. A GPU that hangs is not waited for.
async fn unload_driver(plugin: &Plugin) {
    let replacing = NoDriver::Unavailable("the GPU driver is being replaced".into());
    let old = std::mem::replace(&mut *plugin.driver.lock(), Err(replacing));
    let gpus: Vec<String> = plugin.inventory.lock().gpus.keys().cloned().collect();
    for gpu in gpus {
        let release = |held: &mut HeldLocks| {
            held.close_all();
            Ok(())
        };
        if let Err(error) = plugin.locks.run(std::slice::from_ref(&gpu), ANSWER_LIMIT, release).await {
            tracing::warn!(gpu, "closing the GPU: {error:#}");
        }
    }
    if tokio::time::timeout(ANSWER_LIMIT, tokio::task::spawn_blocking(move || drop(old))).await.is_err() {
        tracing::warn!("shutting NVML down hangs");
    }
}

/// Loads the driver when it appears or is replaced, and lets go of it when it is not needed or has gone.
pub async fn refresh_driver(plugin: &Arc<Plugin>) {
    let idle = plugin.inventory.lock().cordoned && plugin.records.all().is_empty();
    let current = plugin.driver().ok().map(|driver| driver.root.clone());
    let wanted = if idle { None } else { Root::find(&plugin.settings.host).ok() };
    if current.is_some() && current == wanted {
        return;
    }
    if current.is_some() {
        unload_driver(plugin).await;
    }
    let next = if idle {
        Err(NoDriver::Released)
    } else {
        let host = plugin.settings.host.clone();
        let folders = plugin.container_folders();
        let opened = plugin.locks.run(&[DRIVER_LOCK.into()], OPEN_LIMIT, move |_| Driver::open(&host, &folders)).await;
        opened.map(Arc::new).map_err(|error| NoDriver::Unavailable(format!("{error:#}")))
    };
    let mut driver = plugin.driver.lock();
    match (&*driver, &next) {
        (Err(before), Err(now)) if before == now => return,
        (_, Err(why)) => tracing::info!("{why}"),
        (_, Ok(loaded)) => {
            tracing::info!(root = %loaded.root.path.display(), version = loaded.info.version, "loaded the GPU driver")
        }
    }
    *driver = next;
    plugin.changed.send_replace(());
}

/// Asks for the address of the driver's GPU with this index. The error has a name for the GPU, and what went wrong.
async fn ask_address(locks: &Locks, driver: Arc<Driver>, index: u32) -> Result<String, (String, String)> {
    let name = format!("GPU {index}");
    let ask = move |_: &mut HeldLocks| driver.nvml()?.address_of(index);
    let address = locks.run(std::slice::from_ref(&name), ANSWER_LIMIT, ask).await;
    address.map_err(|error| (format!("the driver's {name}"), format!("reading its PCI address: {error:#}")))
}

/// The PCI addresses of the GPUs that answer, and of those known from before.
pub async fn addresses(plugin: &Arc<Plugin>) -> Vec<String> {
    let Ok(driver) = plugin.driver() else { return Vec::new() };
    let mut known: Vec<String> =
        plugin.inventory.lock().gpus.values().map(|entry| entry.observed.gpu.pci_bus_id.clone()).collect();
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
    let mut present = 0;
    let mut unresponsive = 0;
    for (name, entry) in &plugin.inventory.lock().gpus {
        if !plugin.is_passed_through(name) {
            present += 1;
            if entry.why_unresponsive.is_some() {
                unresponsive += 1;
            }
        }
    }
    let mut failures = Vec::new();
    // Addresses are asked for only while a GPU is unknown.
    if count as usize > present {
        let questions = (0..count).map(|index| ask_address(&plugin.locks, driver.clone(), index));
        for answer in futures::future::join_all(questions).await {
            match answer {
                Ok(address) => known.push(address),
                Err(failure) => failures.push(failure),
            }
        }
    }
    // Known GPUs that do not answer fail here too, and are reported as unhealthy already.
    let failures = BTreeMap::from_iter(failures.into_iter().skip(unresponsive));
    let is_still_there =
        |gpu: &String| failures.contains_key(gpu) || known.iter().any(|address| gpu_name(address) == *gpu);
    let gone = plugin.inventory.lock().undescribed.extract_if(.., |gpu, _| !is_still_there(gpu)).count();
    if gone > 0 {
        plugin.changed.send_replace(());
    }
    for (gpu, error) in failures {
        note_undescribed(plugin, gpu, error);
    }
    known
}

/// Notes why a GPU that the driver lists cannot be described, and so is not offered.
pub fn note_undescribed(plugin: &Plugin, gpu: String, error: String) {
    let before = plugin.inventory.lock().undescribed.insert(gpu.clone(), error.clone());
    if before.as_ref() != Some(&error) {
        tracing::warn!("{gpu} is not offered: {error}");
        plugin.changed.send_replace(());
    }
}
