//! Finds the driver, and the addresses of its GPUs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tessera_api::device_id::gpu_name;

use super::ANSWER_LIMIT;
use crate::host::driver::Root;
use crate::host::loaded_driver::{Driver, NoDriver};
use crate::plugin::Plugin;
use crate::state::locks::Held;

/// Calls that are about no single GPU take this lock.
const DRIVER_LOCK: &str = "the GPU driver";
const OPEN_LIMIT: Duration = Duration::from_secs(60);

/// Loads the driver when it appears or is replaced, and lets go of it when it is not needed or has gone.
pub async fn refresh_driver(plugin: &Arc<Plugin>) {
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
pub async fn addresses(plugin: &Arc<Plugin>) -> Vec<String> {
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

pub fn note_undescribed(plugin: &Plugin, gpu: String, error: String) {
    if plugin.inventory.lock().undescribed.insert(gpu.clone(), error.clone()).as_ref() != Some(&error) {
        tracing::warn!("{gpu} is not offered: {error}");
        plugin.changed.send_replace(());
    }
}
