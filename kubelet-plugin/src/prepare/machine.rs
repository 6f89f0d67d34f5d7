//! Makes a record of a virtual machine's devices true, and undoes that. Every step looks before it acts.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use tessera_api::device_id::Part;

use super::{Found, Refusal};
use crate::cdi::{self, Edits};
use crate::driver::{Root, Sysfs};
use crate::locks::Held;
use crate::plugin::Plugin;
use crate::processes::holder_of;
use crate::record::{Record, Vm};
use crate::vm::{Handover, metadata, passthrough, vgpu};

/// How long another process may take to close a GPU.
const HOLDER_LIMIT: Duration = Duration::from_secs(5);

/// Work under the locks that [`gpus_to_lock`] names.
pub struct Job<'a> {
    plugin: &'a Plugin,
    root: Root,
    sysfs: Sysfs,
    held: &'a mut Held,
}

fn machines(record: &Record) -> impl Iterator<Item = (&crate::record::Device, &Vm)> {
    record.devices.iter().filter_map(|device| Some((device, device.vm.as_ref()?)))
}

/// A GPU changes its kernel driver with NVML shut down, which concerns every GPU of the node.
pub fn gpus_to_lock(plugin: &Plugin, record: &Record) -> Vec<String> {
    let is_bound = |vm: &Vm| plugin.driver().is_ok_and(|it| passthrough::is_bound(&Sysfs::of(&it.root), &vm.address));
    let mut gpus = record.gpus();
    if machines(record).any(|(device, vm)| device.id.part == Part::Vfio && (record.releasing || !is_bound(vm))) {
        gpus.extend(plugin.inventory.lock().gpus.keys().cloned());
        gpus.sort();
        gpus.dedup();
    }
    gpus
}

impl<'a> Job<'a> {
    /// It needs no NVML session, so a GPU can come back when the driver has none left to serve.
    pub fn new(plugin: &'a Plugin, held: &'a mut Held) -> anyhow::Result<Self> {
        let root = Root::find(&plugin.settings.host)?;
        Ok(Job { plugin, sysfs: Sysfs::of(&root), root, held })
    }

    /// Prepares a claim. If it is new here and a step fails, the earlier steps are undone.
    pub fn prepare(&mut self, record: Record, found: Found) -> anyhow::Result<Record> {
        if let Some(stored) = super::stored(self.plugin, &record)? {
            return self.converge(stored);
        }
        for (device, vm) in machines(&record) {
            let known = self.plugin.inventory.lock().gpus.get(&device.id.gpu).map(|entry| entry.observed.gpu.clone());
            super::admit(self.plugin, &record, &known.context("the GPU has gone")?, found)?;
            if let (Part::Vgpu { slot, .. }, Found::Foreign) = (device.id.part, found)
                && vgpu::is_taken(&self.sysfs, &vm.address, slot)
            {
                bail!(Refusal::new(format!("{} is where a vGPU stands that Tessera did not make", device.id)));
            }
        }
        self.plugin.records.put(&record)?;
        let (uid, result) = (record.uid.clone(), self.converge(record));
        if result.is_err() && found == Found::Foreign {
            super::undo(self.plugin, &uid, |record| self.release(record))?;
        }
        result
    }

    pub fn converge(&mut self, mut record: Record) -> anyhow::Result<Record> {
        let mut handovers = Vec::new();
        for index in 0..record.devices.len() {
            let (id, vm) = (record.devices[index].id.clone(), record.devices[index].vm.clone().unwrap_or_default());
            let handover = match id.part {
                Part::Vgpu { slot, .. } => vgpu::create(&self.sysfs, &vm, slot, &vgpu::uuid(&record.uid, &id)),
                _ => {
                    self.pass_through(&mut record, index, &vm.address).map(|()| Handover::Function(vm.address.clone()))
                }
            };
            handovers.push(handover.with_context(|| format!("preparing {id}"))?);
        }
        self.plugin.records.amend(&record)?;
        let files = metadata::write(&self.plugin.settings, &record, &handovers)?;
        let edit = |(((_, vm), handover), file): (((_, &Vm), &Handover), _)| {
            Ok(Edits { nodes: handover.nodes(&self.sysfs, vm)?, mounts: vec![file], env: Vec::new() })
        };
        let edits = machines(&record).zip(&handovers).zip(files).map(edit).collect::<anyhow::Result<Vec<_>>>()?;
        super::write_spec(self.plugin, &record.uid, &Edits::bare(&record.uid, self.plugin.claim_mark()), &edits)?;
        Ok(record)
    }

    fn without_nvml(&mut self, work: impl FnOnce(&Sysfs) -> anyhow::Result<()>) -> anyhow::Result<()> {
        self.held.close_all();
        match self.plugin.driver() {
            Ok(driver) => driver.without_nvml(|| work(&self.sysfs)),
            Err(_) => work(&self.sysfs),
        }
    }

    fn pass_through(&mut self, record: &mut Record, index: usize, address: &str) -> anyhow::Result<()> {
        if passthrough::is_bound(&self.sysfs, address) {
            return Ok(());
        }
        if let Some(obstacle) = passthrough::obstacle(&self.sysfs, address) {
            bail!(Refusal::new(format!("{}; {}", obstacle.message, obstacle.fix)));
        }
        let mut node = None;
        if passthrough::is_on_nvidia(&self.sysfs, address) {
            let nvml = self.plugin.driver()?.nvml()?;
            let mut gpu = nvml.gpu(address)?;
            if gpu.is_persistent()? {
                record.devices[index].vm.iter_mut().for_each(|vm| vm.persistent = true);
                self.plugin.records.amend(record)?;
                passthrough::reach_persistence_daemon(&self.root, &self.plugin.settings.host)?;
                gpu.set_persistent(false)?;
            }
            node = Some(format!("/dev/nvidia{}", gpu.minor()?));
        }
        self.without_nvml(|sysfs| {
            // NVIDIA's driver does not refuse to let go of a GPU that is open: it waits for good.
            let start = Instant::now();
            while let Some(holder) = node.as_deref().and_then(holder_of) {
                anyhow::ensure!(
                    start.elapsed() < HOLDER_LIMIT,
                    "{holder} has the GPU open; keep it off GPUs that are for passthrough"
                );
                std::thread::sleep(Duration::from_millis(250));
            }
            passthrough::bind(sysfs, address)
        })
    }

    /// Removes the claim's vGPUs, gives its GPUs back to NVIDIA's driver, and removes its record.
    pub fn release(&mut self, record: &Record) -> anyhow::Result<()> {
        cdi::remove(&self.plugin.settings.cdi_dir, &record.uid)?;
        for (device, vm) in
            machines(record).filter(|(_, vm)| self.sysfs.has(Sysfs::device(&vm.address))).collect::<Vec<_>>()
        {
            if device.id.is_unknown() {
                tracing::warn!("{} was made by a later version of Tessera, and is left as it is", device.id);
                continue;
            }
            if let Part::Vgpu { slot, .. } = device.id.part {
                vgpu::remove(&self.sysfs, &vm.address, slot, &vgpu::uuid(&record.uid, &device.id))?;
                continue;
            }
            self.without_nvml(|sysfs| passthrough::unbind(sysfs, &vm.address))?;
            if vm.persistent {
                passthrough::reach_persistence_daemon(&self.root, &self.plugin.settings.host)?;
                self.plugin.driver()?.nvml()?.gpu(&vm.address)?.set_persistent(true)?;
            }
        }
        metadata::remove(&self.plugin.settings, &record.uid)?;
        self.plugin.changed.send_replace(());
        self.plugin.records.remove(&record.uid)
    }
}
