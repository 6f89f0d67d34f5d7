//! Makes the hardware match a record, and undoes that. Every step looks before it acts, so it can be repeated.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, bail, ensure};
use tessera_api::device_id::{Part, Share, Strategy};
use tessera_api::gpunode;

use super::{Found, Refusal};
use crate::cdi::{self, Edits};
use crate::driver::{Driver, Mount, Nodes};
use crate::locks::Held;
use crate::mps::{self, Daemon};
use crate::nvml::{self, COMPUTE_DEFAULT, Nvml};
use crate::plugin::Plugin;
use crate::record::{Device, GpuSettings, Record};

/// Work under the locks of one claim's GPUs.
pub struct Job<'a> {
    plugin: &'a Plugin,
    driver: &'a Driver,
    nvml: &'a Nvml,
    held: &'a mut Held,
}

fn wanted(record: &Record, gpu: &str) -> GpuSettings {
    record.held_on(gpu).fold(GpuSettings::default(), |all, device| all.or(device.settings))
}

impl<'a> Job<'a> {
    pub fn new(plugin: &'a Plugin, driver: &'a Driver, nvml: &'a Nvml, held: &'a mut Held) -> Self {
        Job { plugin, driver, nvml, held }
    }

    fn open(&self, name: &str) -> anyhow::Result<(gpunode::Gpu, nvml::Gpu<'a>)> {
        let known = self.plugin.inventory.lock().gpus.get(name).map(|entry| entry.observed.gpu.clone());
        let known = known.with_context(|| format!("this node has no GPU {name}"))?;
        let gpu = self.nvml.gpu(&known.pci_bus_id)?;
        Ok((known, gpu))
    }

    /// Prepares a claim. If it is new here and a step fails, the earlier steps are undone.
    pub fn prepare(&mut self, mut record: Record, found: Found) -> anyhow::Result<Record> {
        let gpus = record.gpus();
        for other in self.plugin.records.all().iter().filter(|other| other.releasing && !other.is_for_vm()) {
            if other.gpus().iter().all(|gpu| gpus.contains(gpu)) {
                self.release(other).context("an earlier claim's work on this GPU could not be undone yet")?;
            }
        }
        if let Some(stored) = super::stored(self.plugin, &record)? {
            return self.converge(stored, false);
        }
        for name in &gpus {
            let (known, gpu) = self.open(name)?;
            super::admit(self.plugin, &record, &known, found)?;
            if found == Found::Foreign {
                self.check_new(&record, &known, &gpu)?;
            } else {
                record.restore.extend(presumed_original(&record, name).map(|settings| (name.clone(), settings)));
            }
        }
        let uid = record.uid.clone();
        let result = self.converge(record, true);
        if result.is_err() && found == Found::Foreign {
            super::undo(self.plugin, &uid, |record| self.release(record))?;
        }
        result
    }

    /// Refuses new work where an instance stands that someone else made.
    fn check_new(&self, record: &Record, known: &gpunode::Gpu, gpu: &nvml::Gpu) -> anyhow::Result<()> {
        let name = &known.name;
        let Some(mig) = &known.mig else { return Ok(()) };
        for device in record.held_on(name) {
            let (Part::Slice { start, .. }, Some(profile)) = (device.id.part, known.profile_of(device.id.part)) else {
                continue;
            };
            ensure!(!self.plugin.settings.read_only, "this node's GPUs are read-only, so no slice can be made");
            let covers = |it: &nvml::Instance| mig.profile(it.profile).map_or(0, |theirs| theirs.footprint(it.start));
            if gpu.instances(&mig.profiles)?.iter().any(|it| covers(it) & profile.footprint(start) != 0) {
                bail!(Refusal::new(format!("{} overlaps a MIG instance that Tessera did not make", device.id)));
            }
        }
        Ok(())
    }

    /// Stores the record, with the settings that it is about to change, and then makes it true.
    pub fn converge(&mut self, mut record: Record, is_new: bool) -> anyhow::Result<Record> {
        let gpus = record.gpus().iter().map(|name| self.open(name)).collect::<anyhow::Result<Vec<_>>>()?;
        let others = self.plugin.records.all();
        for (known, gpu) in &gpus {
            self.check_identity(&mut record, &known.name, gpu)?;
            let recorded =
                others.iter().filter_map(|other| other.restore.get(&known.name)).chain(record.restore.get(&known.name));
            let wanted = wanted(&record, &known.name);
            let original = recorded
                .fold(GpuSettings::default(), |all, it| all.or(*it))
                .or(current(gpu, wanted)?.changed_by(wanted));
            if original != GpuSettings::default() && record.held_on(&known.name).next().is_some() {
                record.restore.insert(known.name.clone(), original);
            }
        }
        if is_new { self.plugin.records.put(&record) } else { self.plugin.records.amend(&record) }?;

        // The time slice cannot be read back, so it is set once in each run of the plugin.
        let first_time = self.plugin.inventory.lock().converged.insert(record.uid.clone()) || is_new;
        for (known, gpu) in &gpus {
            let wanted = wanted(&record, &known.name);
            self.set(&known.name, gpu, GpuSettings { time_slice: wanted.time_slice.filter(|_| first_time), ..wanted })?;
        }
        let nodes = Nodes::read(&self.driver.root)?;
        let mut daemons: BTreeMap<String, Daemon> = BTreeMap::new();
        let mut edits = Vec::new();
        for device in &record.devices {
            let (known, gpu) =
                gpus.iter().find(|(known, _)| known.name == device.id.gpu).context("a GPU is missing")?;
            let (uuid, mut edit) =
                realise(device, known, gpu, &nodes).with_context(|| format!("preparing {}", device.id))?;
            if let Some(mps) = &device.mps {
                let daemon = daemons.entry(mps.daemon.clone()).or_default();
                (daemon.name, daemon.threads) = (mps.daemon.clone(), mps.threads);
                daemon.memory.extend(mps.memory_mib.map(|mib| (uuid.clone(), mib)));
                if !daemon.devices.contains(&uuid) {
                    daemon.devices.push(uuid);
                }
                let host = mps::pipes(&self.plugin.settings.host.run_dir, &mps.daemon);
                edit.mounts.push(Mount { host, container: mps::CONTAINER_PIPES.into() });
                edit.env.extend(mps_environment(device.id.part));
            }
            edits.push(edit);
        }
        daemons.into_values().try_for_each(|daemon| mps::ensure(&self.plugin.settings.host.run_dir, daemon))?;
        let common = Edits::common(&record.uid, nodes.common()?, &self.driver.mounts, self.plugin.claim_mark());
        if first_time && !self.plugin.settings.read_only {
            edits.iter().chain([&common]).for_each(|it| nodes.link_by_number(&it.nodes));
        }
        super::write_spec(self.plugin, &record.uid, &common, &edits)?;
        Ok(record)
    }

    /// A cloud machine can come back with other cards at the same addresses. One of the same model will do.
    fn check_identity(&self, record: &mut Record, name: &str, gpu: &nvml::Gpu) -> anyhow::Result<()> {
        let uuid = gpu.uuid()?;
        let Some(old) = record.devices.iter().find(|it| it.id.gpu == name && it.gpu_uuid != uuid) else {
            return Ok(());
        };
        let model = gpu.product_name()?;
        if model != old.product_name {
            bail!(Refusal::new(format!("{name} was a {} and is now a {model}", old.product_name)));
        }
        let message = format!("{name} was {} and is now {uuid}, a GPU of the same model", old.gpu_uuid);
        self.plugin.warn_pods(record, "GpuReplaced", &message);
        record.devices.iter_mut().filter(|it| it.id.gpu == name).for_each(|it| it.gpu_uuid = uuid.clone());
        Ok(())
    }

    fn set(&mut self, name: &str, gpu: &nvml::Gpu, wanted: GpuSettings) -> anyhow::Result<()> {
        let wrong = current(gpu, wanted)?.changed_by(wanted);
        if self.plugin.settings.read_only {
            if wrong.mig.is_some() {
                bail!(Refusal::new(format!("{name} is in the wrong MIG mode, and this node's GPUs are read-only")));
            }
            return Ok(());
        }
        if let Some(enabled) = wrong.mig.map(|now| !now) {
            self.switch_mig(name, gpu, enabled)?;
        }
        if let (Some(_), Some(mode)) = (wrong.compute_mode, wanted.compute_mode) {
            gpu.set_compute_mode(mode)?;
        }
        wanted.time_slice.map_or(Ok(()), |interval| self.driver.tools.set_time_slice(&gpu.uuid()?, interval))
    }

    fn switch_mig(&mut self, name: &str, gpu: &nvml::Gpu, enabled: bool) -> anyhow::Result<()> {
        let live = self.plugin.inventory.lock().gpus.get(name).is_some_and(|entry| entry.observed.switches_mig_live);
        if let Some(handles) = self.held.handles(name) {
            *handles = Default::default();
        }
        let result =
            if live { gpu.set_mig(enabled) } else { Err(anyhow::anyhow!("this model needs a reset for that")) };
        if let Some(entry) = self.plugin.inventory.lock().gpus.get_mut(name) {
            entry.mig_switch_failed = result.is_err().then(Instant::now);
            entry.observed.gpu.mig.iter_mut().for_each(|mig| mig.enabled = enabled == result.is_ok());
        }
        self.plugin.changed.send_replace(());
        let state = if enabled { "on" } else { "off" };
        Ok(result.map_err(|why| Refusal::new(format!("MIG mode of {name} could not be switched {state}: {why:#}")))?)
    }

    /// Undoes what was made for a claim, as far as no other claim needs it, and removes its record.
    pub fn release(&mut self, record: &Record) -> anyhow::Result<()> {
        cdi::remove(&self.plugin.settings.cdi_dir, &record.uid)?;
        let mut others = self.plugin.records.all();
        others.retain(|other| other.uid != record.uid);
        let daemons =
            |record: &Record| record.devices.iter().filter_map(|it| Some(it.mps.clone()?.daemon)).collect::<Vec<_>>();
        for daemon in daemons(record).iter().filter(|it| !others.iter().any(|other| daemons(other).contains(it))) {
            mps::stop(&self.plugin.settings.host.run_dir, daemon)?;
        }
        for name in record.gpus() {
            let gpu = match self.open(&name) {
                Err(error) if nvml::is_absent(&error) || !self.plugin.inventory.lock().gpus.contains_key(&name) => {
                    continue;
                }
                other => other?.1,
            };
            for device in record.held_on(&name).filter(|_| !self.plugin.settings.read_only) {
                if let Part::Slice { profile, start } = device.id.part {
                    gpu.destroy_instance(profile, start)?;
                }
            }
            let last = others.iter().all(|other| other.held_on(&name).next().is_none());
            if let Some(original) = record.restore.get(&name).filter(|_| last) {
                match self.set(&name, &gpu, *original) {
                    // Someone else uses the GPU in its present mode, which is now all that is offered.
                    Err(error) if error.is::<Refusal>() => {
                        tracing::warn!("{error}");
                        self.set(&name, &gpu, GpuSettings { mig: None, ..*original })?;
                    }
                    other => other?,
                }
            }
        }
        self.plugin.changed.send_replace(());
        self.plugin.records.remove(&record.uid)
    }
}

/// The GPU's values of the settings in `wanted`. The time slice cannot be read and is taken to be the default.
fn current(gpu: &nvml::Gpu, wanted: GpuSettings) -> anyhow::Result<GpuSettings> {
    Ok(GpuSettings {
        mig: if wanted.mig.is_some() { gpu.mig_enabled()? } else { None },
        compute_mode: if wanted.compute_mode.is_some() { gpu.compute_mode()? } else { None },
        time_slice: Some(0),
    })
}

/// When the record with the original settings is lost, the driver's defaults are the best guess.
fn presumed_original(record: &Record, gpu: &str) -> Option<GpuSettings> {
    let defaults = GpuSettings { mig: Some(false), compute_mode: Some(COMPUTE_DEFAULT), time_slice: Some(0) };
    Some(defaults.changed_by(wanted(record, gpu))).filter(|it| *it != GpuSettings::default())
}

/// Makes the device exist. Returns its UUID and the nodes that open it.
fn realise(device: &Device, known: &gpunode::Gpu, gpu: &nvml::Gpu, nodes: &Nodes) -> anyhow::Result<(String, Edits)> {
    let minor = gpu.minor()?;
    let mut edits = Edits { nodes: vec![nodes.gpu(minor)?], ..Default::default() };
    let (start, compute) = match device.id.part {
        Part::Whole | Part::Share(_) => {
            edits.nodes.extend(nodes.graphics(&known.pci_bus_id));
            return Ok((device.gpu_uuid.clone(), edits));
        }
        Part::Vfio | Part::Vgpu { .. } => bail!("it is for a virtual machine"),
        Part::Slice { start, .. } => (start, None),
        Part::Static { start, compute, .. } => (start, Some(compute)),
    };
    let profile = known.profile_of(device.id.part).context("the GPU has no such MIG profile")?;
    if compute.is_none() {
        gpu.ensure_instance(profile, start)?;
    }
    let instances = gpu.instances(std::slice::from_ref(profile))?;
    let found = instances.iter().filter(|instance| instance.start == start).find_map(|instance| {
        Some((instance.id, instance.devices.iter().find(|it| compute.is_none_or(|id| id == it.id))?))
    });
    let (instance, mig) =
        found.ok_or_else(|| Refusal::new(format!("the MIG device {} no longer exists", device.id)))?;
    edits.nodes.extend(nodes.mig(minor, instance, mig.id)?);
    Ok((mig.uuid.clone(), edits))
}

/// Shares of a GPU use one daemon, so their limits are set in each client.
fn mps_environment(part: Part) -> Vec<String> {
    let mut env = vec![format!("CUDA_MPS_PIPE_DIRECTORY={}", mps::CONTAINER_PIPES)];
    if let Part::Share(Share { strategy: Strategy::Mps, memory_mib, compute }) = part {
        env.push(format!("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0={memory_mib}M"));
        env.extend((compute > 0).then(|| format!("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={compute}")));
    }
    env
}
