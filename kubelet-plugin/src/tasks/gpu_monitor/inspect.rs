//! One look at one GPU, under its lock: its faults, what it is, and what runs on it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use tessera_api::device_id::{Part, gpu_name};
use tessera_api::mig::StaticInstance;

use super::faults::FaultChecks;
use super::share_limits;
use crate::host::driver::Sysfs;
use crate::host::loaded_driver::Driver;
use crate::host::nvml::{self, Instance, Observed, Virtualization};
use crate::host::processes::{self, Process};
use crate::host::vm;
use crate::plugin::Plugin;
use crate::record::{ClaimUid, Record, Store};
use crate::state::activity::Reading;
use crate::state::health::is_programs_fault;
use crate::state::locks::{Handles, HeldLocks};
use crate::state::unclaimed;

/// To walk the MIG devices can take seconds on a busy GPU. Tessera's own changes have them listed at once.
const LIST_INSTANCES_EVERY: Duration = Duration::from_secs(9);

/// What one look found.
#[derive(Default)]
pub struct Inspection {
    /// The GPU's processes. They are read only if the GPU has shares, or was described.
    pub processes: Option<Vec<Process>>,
    pub has_programs_fault: bool,
}

/// With `describe` it also reads what changes seldom, and the load.
pub fn inspect(
    plugin: &Plugin,
    driver: &Driver,
    held: &mut HeldLocks,
    address: &str,
    describe: bool,
) -> anyhow::Result<Inspection> {
    let name = gpu_name(address);
    let known = plugin
        .inventory
        .lock()
        .gpus
        .get(&name)
        .map(|entry| (entry.observed.gpu.uuid.clone(), entry.why_unresponsive.is_some()));
    let (known_uuid, was_unresponsive) = known.unwrap_or_default();
    let fault_checks = FaultChecks { gpu_name: &name, marks: &plugin.fault_marks, settings: &plugin.settings };
    let Some(handles) = held.handles(&name) else { return Ok(Inspection::default()) };
    let is_paused = plugin.inventory.lock().is_paused();
    if is_paused || plugin.is_passed_through(&name) {
        return Ok(Inspection::default());
    }
    let faults = handles.events.as_mut().map(|events| events.drain()).unwrap_or_default();
    fault_checks.check_events(&faults, &known_uuid)?;
    let has_programs_fault = faults.iter().any(|fault| is_programs_fault(*fault));

    let nvml = driver.nvml()?;
    let gpu = nvml.gpu(address)?;
    // A subscription does not outlive the GPU's reset.
    if handles.events.is_none() || was_unresponsive {
        *handles = Handles { events: Some(gpu.subscribe()?), ..Default::default() };
    }
    let mut instances = Vec::new();
    if describe || was_unresponsive {
        let (observed, listed) = observe(&plugin.records, driver, &gpu, handles)?;
        instances = listed;
        fault_checks.check_recovery(&gpu, &observed.gpu.uuid)?;
        let mut inventory = plugin.inventory.lock();
        inventory.undescribed.remove(&name);
        let entry = inventory.gpus.entry(name.clone()).or_default();
        let has_recovered = entry.why_unresponsive.take().is_some();
        if has_recovered || entry.observed != observed {
            entry.observed = observed;
            plugin.changed.send_replace(());
        }
    }
    let records = plugin.records.all();
    if !describe && share_limits::shares(&records, &name).is_empty() {
        return Ok(Inspection { processes: None, has_programs_fault });
    }
    let processes =
        processes::attribute(gpu.processes().inspect_err(|error| tracing::debug!("{error:#}")).unwrap_or_default());
    if describe {
        let load = gpu.load(&mut handles.meter, &Vec::from_iter(instances.iter().map(|instance| instance.id)));
        let reading = Reading {
            processes: processes.clone(),
            load,
            instances: instances.iter().map(|instance| (instance.start, instance.id)).collect(),
            device_users: device_users(&records, &name),
        };
        plugin.activity.note(&name, &records, &reading, processes::cpu_ticks, Timestamp::now().as_second());
        note_unclaimed(plugin, &name, &gpu, &processes, &instances);
    }
    Ok(Inspection { processes: Some(processes), has_programs_fault })
}

/// This reads every process of the node, so it is done only where pods may have different devices of one claim.
fn device_users(records: &[Arc<Record>], gpu: &str) -> BTreeMap<String, BTreeSet<String>> {
    let is_divided = |record: &Arc<Record>| {
        record.pods.len() > 1 && record.has_several_requests() && record.held_on(gpu).next().is_some()
    };
    if records.iter().any(is_divided) { processes::device_users() } else { BTreeMap::new() }
}

fn note_unclaimed(plugin: &Plugin, name: &str, gpu: &nvml::Gpu, processes: &[Process], instances: &[Instance]) {
    // The GPU's own figure includes what MIG instances and vGPUs set aside.
    let is_undivided = plugin.inventory.lock().gpus.get(name).is_some_and(|entry| {
        let Observed { gpu, virtualization, .. } = &entry.observed;
        *virtualization == Virtualization::None && gpu.mig.as_ref().is_none_or(|mig| !mig.enabled)
    });
    let used_bytes = if is_undivided { gpu.used_bytes() } else { None };
    let start_of = |id| instances.iter().find(|instance| instance.id == id).map(|instance| instance.start);
    let is_lost = |uid: &ClaimUid| plugin.lost_records().contains(uid);
    let found = unclaimed::find(name, &plugin.records.all(), processes, used_bytes, start_of, is_lost);
    let mut inventory = plugin.inventory.lock();
    let Some(entry) = inventory.gpus.get_mut(name) else { return };
    let had_unclaimed = std::mem::replace(&mut entry.had_unclaimed, found.is_some());
    if had_unclaimed && entry.unclaimed != found {
        entry.unclaimed = found;
        plugin.changed.send_replace(());
    }
}

fn list_instances(gpu: &nvml::Gpu, observed: &Observed, handles: &mut Handles) -> anyhow::Result<Vec<Instance>> {
    let Some(mig) = observed.gpu.mig.as_ref().filter(|mig| mig.enabled) else {
        handles.instances = None;
        return Ok(Vec::new());
    };
    if let Some((instances, listed)) = &handles.instances
        && listed.elapsed() < LIST_INSTANCES_EVERY
    {
        return Ok(instances.clone());
    }
    let instances = gpu.instances(&mig.profiles)?;
    handles.instances = Some((instances.clone(), Instant::now()));
    Ok(instances)
}

/// The GPU, and all of its MIG instances.
fn observe(
    records: &Store,
    driver: &Driver,
    gpu: &nvml::Gpu,
    handles: &mut Handles,
) -> anyhow::Result<(Observed, Vec<Instance>)> {
    let mut observed = gpu.describe(handles.described.as_ref())?;
    handles.described = Some(observed.clone());
    let instances = list_instances(gpu, &observed, handles)?;
    let sysfs = Sysfs::of(&driver.root);
    let records = records.all();
    let described = &mut observed.gpu;
    (described.pcie_root, described.numa_node) = sysfs.position(&described.pci_bus_id);
    let held =
        Vec::from_iter(records.iter().flat_map(|record| record.held_on(&described.name)).map(|device| device.id.part));
    if let Some(mig) = &mut described.mig {
        let is_ours =
            |instance: &Instance| held.contains(&Part::Slice { profile: instance.profile, start: instance.start });
        let to_static = |instance: &Instance| StaticInstance {
            profile_id: instance.profile,
            start: instance.start,
            devices: instance.devices.clone(),
        };
        mig.instances = instances.iter().filter(|instance| !is_ours(instance)).map(to_static).collect();
    }
    let own_vgpus = held.iter().filter(|part| matches!(part, Part::Vgpu { .. })).count();
    vm::observe(&sysfs, &mut observed, own_vgpus, driver.root.version());
    Ok((observed, instances))
}
