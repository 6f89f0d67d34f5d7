//! Follows the driver and each GPU: what it is, whether it answers, its faults, and its shares' memory.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use tessera_api::device_id::{Part, gpu_name};
use tessera_api::mig::StaticInstance;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::driver::{Driver, Root};
use crate::enforce::{self, Process};
use crate::health::{Evidence, Mark, verdict};
use crate::locks::Held;
use crate::nvml::{self, Instance, Observed};
use crate::plugin::Plugin;
use crate::record::ClaimUid;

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
        let old = std::mem::replace(&mut *plugin.driver.lock(), Err("the GPU driver is being replaced".into()));
        let gpus: Vec<String> = plugin.inventory.lock().gpus.keys().cloned().collect();
        for gpu in gpus {
            let name = gpu.clone();
            let release = move |held: &mut Held| Ok(held.handles(&name).map(|handles| handles.events = None));
            let _ = plugin.locks.run(&[gpu], ANSWER_LIMIT, release).await;
        }
        let _ = tokio::time::timeout(ANSWER_LIMIT, tokio::task::spawn_blocking(move || drop(old))).await;
    }
    let next = if idle {
        Err("the node is cordoned and no GPU is in use, so the plugin has let go of the GPU driver".to_owned())
    } else {
        let host = plugin.settings.host.clone();
        let opened =
            plugin.locks.run(&[DRIVER_LOCK.into()], Duration::from_secs(60), move |_| Driver::open(&host)).await;
        opened.map(Arc::new).map_err(|error| format!("{error:#}"))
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
    let nvml = driver.nvml.clone();
    let count = plugin.locks.run(&[DRIVER_LOCK.into()], ANSWER_LIMIT, move |_| nvml.count()).await.unwrap_or(0);
    let answering = plugin.inventory.lock().gpus.values().filter(|it| it.trouble.is_none()).count();
    if answering != count as usize {
        let ask = |index| {
            let nvml = driver.nvml.clone();
            async move { plugin.locks.run(&[format!("GPU {index}")], ANSWER_LIMIT, move |_| nvml.address_of(index)).await }
        };
        known.extend(futures::future::join_all((0..count).map(ask)).await.into_iter().flatten());
    }
    known
}

/// Ends when the GPU has left the inventory.
async fn follow(plugin: Arc<Plugin>, address: String) {
    let name = gpu_name(&address);
    let mut described = Instant::now();
    let mut reported: HashMap<ClaimUid, Instant> = HashMap::new();
    while plugin.inventory.lock().gpus.contains_key(&name) {
        let shares = enforce::shares(&plugin.records.all(), &name);
        sleep(if shares.is_empty() { FAULTS_EVERY } else { SHARES_EVERY }).await;
        let describe = described.elapsed() >= DESCRIBE_EVERY;
        if describe {
            described = Instant::now();
        }
        let processes = look(&plugin, &address, describe).await;
        reported.retain(|_, when| when.elapsed() < REPORT_OVERRUN_EVERY);
        for overrun in enforce::overruns(&enforce::shares(&plugin.records.all(), &name), &processes) {
            if plugin.settings.report_overruns_only {
                if reported.contains_key(&overrun.claim) {
                    continue;
                }
                reported.insert(overrun.claim.clone(), Instant::now());
            }
            enforce::punish(&plugin, &name, overrun).await;
        }
    }
}

/// Takes one look at a GPU and brings the inventory up to date. Returns its processes if it has shares.
async fn look(plugin: &Arc<Plugin>, address: &str, describe: bool) -> Vec<Process> {
    let Ok(driver) = plugin.driver() else { return Vec::new() };
    let name = gpu_name(address);
    let before = plugin.unhealthy(&name);
    let (shared, address) = (plugin.clone(), address.to_owned());
    let work = move |held: &mut Held| Ok(inspect(&shared, &driver, held, &address, describe));
    let result = plugin.locks.run(std::slice::from_ref(&name), ANSWER_LIMIT, work).await;

    let hung = plugin.locks.busy_for(&name).as_secs() >= plugin.settings.hang_seconds;
    let in_use = || plugin.records.all().into_iter().filter(|record| record.gpus().contains(&name));
    let set_trouble = |why: String| plugin.inventory.lock().gpus.get_mut(&name).map(|entry| entry.trouble = Some(why));
    let mut processes = Vec::new();
    match result {
        Ok(Ok(found)) => processes = found,
        Ok(Err(error)) if nvml::is_absent(&error) && in_use().next().is_none() => {
            plugin.inventory.lock().gpus.remove(&name);
            plugin.changed.send_replace(());
        }
        Ok(Err(error)) => drop(set_trouble(error.root_cause().to_string())),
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
    processes
}

fn inspect(
    plugin: &Plugin,
    driver: &Driver,
    held: &mut Held,
    address: &str,
    describe: bool,
) -> anyhow::Result<Vec<Process>> {
    let (name, settings) = (gpu_name(address), &plugin.settings);
    let boot_id = || std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned();
    let known = plugin.inventory.lock().gpus.get(&name).map(|it| (it.observed.gpu.uuid.clone(), it.trouble.is_some()));
    let (known_uuid, troubled) = known.unwrap_or_default();
    let mark = |reason, uuid: &str| {
        plugin
            .marks
            .set(&name, Some(Mark { reason, uuid: uuid.into(), boot_id: boot_id(), at: Timestamp::now().as_second() }))
    };
    let Some(handles) = held.handles(&name) else { return Ok(Vec::new()) };
    let faults = handles.events.as_mut().map(|events| events.drain()).unwrap_or_default();
    if let Some(reason) = faults.iter().find_map(|&it| verdict(it, &settings.fatal_xids, &settings.ignored_xids)) {
        mark(reason, &known_uuid)?;
    }

    let gpu = driver.nvml.gpu(address)?;
    // A subscription does not outlive the GPU's reset.
    if handles.events.is_none() || troubled {
        handles.events = Some(gpu.subscribe()?);
    }
    if describe || troubled {
        let observed = observe(plugin, driver, &gpu)?;
        let (uuid, needs_recovery) = (&observed.gpu.uuid, gpu.needs_recovery()?);
        let evidence = Evidence { uuid, boot_id: &boot_id(), now: Timestamp::now().as_second(), needs_recovery };
        match plugin.marks.get(&name) {
            Some(mark) if mark.is_cleared_by(&evidence, settings.quiet_seconds) => plugin.marks.set(&name, None)?,
            None if needs_recovery == Some(true) && settings.ignored_xids.is_empty() => {
                mark("the driver says that the GPU needs a reset".into(), uuid)?;
            }
            _ => {}
        }
        let mut inventory = plugin.inventory.lock();
        let entry = inventory.gpus.entry(name.clone()).or_default();
        if entry.trouble.take().is_some() || entry.observed != observed {
            entry.observed = observed;
            plugin.changed.send_replace(());
        }
    }
    if enforce::shares(&plugin.records.all(), &name).is_empty() {
        return Ok(Vec::new());
    }
    Ok(enforce::attribute(gpu.processes().inspect_err(|error| tracing::debug!("{error:#}")).unwrap_or_default()))
}

fn observe(plugin: &Plugin, driver: &Driver, gpu: &nvml::Gpu) -> anyhow::Result<Observed> {
    let mut observed = gpu.describe()?;
    let it = &mut observed.gpu;
    (it.pcie_root, it.numa_node) = driver.root.pci_position(&it.pci_bus_id);
    if let Some(mig) = &mut it.mig {
        let records = plugin.records.all();
        let ours = |Instance { profile, start, .. }: &Instance| {
            let part = Part::Slice { profile: *profile, start: *start };
            records.iter().flat_map(|record| record.held_on(&it.name)).any(|device| device.id.part == part)
        };
        let foreign = gpu.instances(&mig.profiles)?.into_iter().filter(|instance| !ours(instance));
        let describe = |it: Instance| StaticInstance { profile_id: it.profile, start: it.start, devices: it.devices };
        mig.instances = foreign.map(describe).collect();
    }
    Ok(observed)
}
