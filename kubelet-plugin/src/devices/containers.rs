//! Reads and changes the devices of containers, through NVML, `nvidia-smi` and the MPS supervisor.

use std::time::Instant;

use anyhow::{Context, anyhow, bail};
use tessera_api::device_id::Part;
use tessera_api::gpunode;

use super::{GpuState, NodeState, Refusal};
use crate::host::driver::Unsupported;
use crate::host::mps::{self, Daemon};
use crate::host::nvml;
use crate::plugin::Plugin;
use crate::record::{Device, GpuSettings, Record};
use crate::state::locks::HeldLocks;

/// Runs `work` with what is known of a GPU, and the GPU itself.
pub fn with_gpu<T>(
    plugin: &Plugin,
    name: &str,
    work: impl FnOnce(&gpunode::Gpu, &nvml::Gpu) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let known = plugin.known_gpu(name)?;
    let nvml = plugin.driver()?.nvml()?;
    work(&known, &nvml.gpu(&known.pci_bus_id)?)
}

fn read(record: &Record, known: &gpunode::Gpu, gpu: &nvml::Gpu) -> anyhow::Result<GpuState> {
    let devices = || record.devices.iter().filter(|device| device.id.gpu == known.name);
    let places = Vec::from_iter(devices().filter_map(|device| device.place()));
    let has_mode = devices().any(|device| device.settings.compute_mode.is_some())
        || record.restore.get(&known.name).is_some_and(|original| original.compute_mode.is_some());
    let settings = GpuSettings {
        mig: gpu.mig_enabled()?,
        compute_mode: if has_mode { gpu.compute_mode()? } else { None },
        time_slice: None,
    };
    let slices = match &known.mig {
        Some(mig) if settings.mig == Some(true) && !places.is_empty() => gpu.slices(&mig.profiles, &places)?,
        _ => Vec::new(),
    };
    let uuid = gpu.uuid()?;
    let product_name = if uuid == known.uuid { known.product_name.clone() } else { gpu.product_name()? };
    Ok(GpuState { uuid, product_name, minor: gpu.minor()?, settings, slices })
}

pub fn observe(plugin: &Plugin, record: &Record) -> anyhow::Result<NodeState> {
    plugin.driver()?;
    let mut state = NodeState::default();
    for name in record.gpus() {
        match with_gpu(plugin, &name, |known, gpu| read(record, known, gpu)) {
            Ok(gpu) => {
                state.gpus.insert(name, gpu);
            }
            Err(error) if nvml::is_absent(&error) || plugin.known_gpu(&name).is_err() => {}
            Err(error) => return Err(error),
        }
    }
    if !record.releasing {
        // A daemon whose slice does not exist yet cannot be described, and does not run.
        let runs = |name: &String| {
            daemon(plugin, record, name).is_ok_and(|daemon| mps::is_running(&plugin.settings.host.run_dir, daemon))
        };
        state.daemons = record.daemons().into_iter().filter(runs).collect();
    }
    Ok(state)
}

/// The UUID by which CUDA knows the device.
fn uuid_of(plugin: &Plugin, device: &Device) -> anyhow::Result<String> {
    let Some((_, start)) = device.place() else { return Ok(device.gpu_uuid.clone()) };
    with_gpu(plugin, &device.id.gpu, |known, gpu| {
        let profile = known.profile_of(device.id.part).context("the GPU has no such MIG profile")?;
        let instances = gpu.instances(std::slice::from_ref(profile))?;
        let mut found = instances.into_iter().filter(|instance| instance.start == start).flat_map(|own| own.devices);
        let own = match device.id.part {
            Part::Static { compute, .. } => found.find(|mig| mig.id == compute),
            _ => found.next(),
        };
        Ok(own.with_context(|| format!("the MIG device {} does not exist", device.id))?.uuid)
    })
}

/// The record's MPS daemon of this name.
pub fn daemon(plugin: &Plugin, record: &Record, name: &str) -> anyhow::Result<Daemon> {
    let mut daemon = Daemon { name: name.into(), ..Default::default() };
    for device in &record.devices {
        let Some(mps) = device.mps.as_ref().filter(|mps| mps.daemon == name) else { continue };
        let uuid = uuid_of(plugin, device)?;
        daemon.threads = mps.threads;
        daemon.memory.extend(mps.memory_mib.map(|mib| (uuid.clone(), mib)));
        if !daemon.devices.contains(&uuid) {
            daemon.devices.push(uuid);
        }
    }
    Ok(daemon)
}

pub fn switch_mig(plugin: &Plugin, held: &mut HeldLocks, name: &str, enabled: bool) -> anyhow::Result<()> {
    let is_live = plugin.inventory.lock().gpus.get(name).is_some_and(|entry| entry.observed.switches_mig_live);
    if let Some(handles) = held.handles(name) {
        *handles = Default::default();
    }
    let result = with_gpu(plugin, name, |_, gpu| {
        Ok(if is_live { gpu.set_mig(enabled) } else { Err(anyhow!("this model needs a reset for that")) })
    })?;
    if let Some(entry) = plugin.inventory.lock().gpus.get_mut(name) {
        entry.mig_switch_failed = if result.is_err() { Some(Instant::now()) } else { None };
        if let Some(mig) = &mut entry.observed.gpu.mig {
            mig.enabled = if result.is_ok() { enabled } else { !enabled };
        }
    }
    plugin.changed.send_replace(());
    let state = if enabled { "on" } else { "off" };
    Ok(result.map_err(|why| Refusal::new(format!("MIG mode of {name} could not be switched {state}: {why:#}")))?)
}

pub fn set_compute_mode(plugin: &Plugin, name: &str, mode: u32) -> anyhow::Result<()> {
    match with_gpu(plugin, name, |_, gpu| gpu.set_compute_mode(mode)) {
        Err(error) if nvml::is_unsupported(&error) => {
            bail!(Refusal::new(format!("{name} does not support a change of its compute mode")))
        }
        other => other,
    }
}

pub fn set_time_slice(plugin: &Plugin, name: &str, interval: u32) -> anyhow::Result<()> {
    match plugin.driver()?.tools.set_time_slice(&with_gpu(plugin, name, |_, gpu| gpu.uuid())?, interval) {
        // Such a GPU has never had anything but the default.
        Err(error) if error.is::<Unsupported>() && interval == 0 => Ok(()),
        Err(error) if error.is::<Unsupported>() => bail!(Refusal::new(format!(
            "sharing.timeSlicingConfig.interval: {name} does not support a time slice; use Default, or select another model"
        ))),
        other => other,
    }
}

pub fn create_slice(plugin: &Plugin, name: &str, profile: u32, start: u32) -> anyhow::Result<()> {
    let created = with_gpu(plugin, name, |known, gpu| {
        let profile = known.profile_of(Part::Slice { profile, start }).context("the GPU has no such MIG profile")?;
        gpu.ensure_instance(profile, start)
    });
    match created {
        Err(error) if nvml::lacks_resources(&error) => {
            bail!(Refusal::new(format!("{name} lacks the resources for this MIG slice beside its others")))
        }
        other => other,
    }
}
