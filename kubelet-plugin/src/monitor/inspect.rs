//! One look at one GPU, under its lock: its faults, what it is, and what runs on it.

use k8s_openapi::jiff::Timestamp;
use tessera_api::device_id::{Part, gpu_name};
use tessera_api::mig::StaticInstance;

use crate::activity::Reading;
use crate::driver::{Driver, Sysfs};
use crate::health::{Evidence, Mark, verdict};
use crate::locks::Held;
use crate::nvml::{self, Instance, Observed};
use crate::plugin::Plugin;
use crate::processes::{self, Process};
use crate::{enforce, vm};

/// With `describe` it also reads what changes seldom, and the load. Returns the GPU's processes if it has shares.
pub fn inspect(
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
    if plugin.is_passed_through(&name) {
        return Ok(Vec::new());
    }
    let faults = handles.events.as_mut().map(|events| events.drain()).unwrap_or_default();
    if let Some(reason) = faults.iter().find_map(|&it| verdict(it, &settings.fatal_xids, &settings.ignored_xids)) {
        mark(reason, &known_uuid)?;
    }

    let nvml = driver.nvml()?;
    let gpu = nvml.gpu(address)?;
    // A subscription does not outlive the GPU's reset.
    if handles.events.is_none() || troubled {
        handles.events = Some(gpu.subscribe()?);
    }
    let mut instances = Vec::new();
    if describe || troubled {
        let observed;
        (observed, instances) = observe(plugin, driver, &gpu)?;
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
    let records = plugin.records.all();
    if !describe && enforce::shares(&records, &name).is_empty() {
        return Ok(Vec::new());
    }
    let processes =
        processes::attribute(gpu.processes().inspect_err(|error| tracing::debug!("{error:#}")).unwrap_or_default());
    if describe {
        let load = gpu.load(&mut handles.meter, &Vec::from_iter(instances.iter().map(|it| it.id)));
        let reading = Reading {
            processes: processes.clone(),
            load,
            instances: instances.iter().map(|it| (it.start, it.id)).collect(),
        };
        plugin.activity.note(&name, &records, &reading, processes::cpu_ticks, Timestamp::now().as_second());
    }
    Ok(processes)
}

/// The GPU, and all of its MIG instances.
fn observe(plugin: &Plugin, driver: &Driver, gpu: &nvml::Gpu) -> anyhow::Result<(Observed, Vec<Instance>)> {
    let (mut observed, sysfs, records) = (gpu.describe()?, Sysfs::of(&driver.root), plugin.records.all());
    let it = &mut observed.gpu;
    (it.pcie_root, it.numa_node) = sysfs.position(&it.pci_bus_id);
    let instances = it.mig.as_ref().map_or(Ok(Vec::new()), |mig| gpu.instances(&mig.profiles))?;
    let held = Vec::from_iter(records.iter().flat_map(|record| record.held_on(&it.name)).map(|device| device.id.part));
    if let Some(mig) = &mut it.mig {
        let foreign =
            instances.iter().filter(|it| !held.contains(&Part::Slice { profile: it.profile, start: it.start }));
        mig.instances = foreign
            .map(|it| StaticInstance { profile_id: it.profile, start: it.start, devices: it.devices.clone() })
            .collect();
    }
    vm::observe(&sysfs, &mut observed, held.iter().filter(|part| matches!(part, Part::Vgpu { .. })).count());
    Ok((observed, instances))
}
