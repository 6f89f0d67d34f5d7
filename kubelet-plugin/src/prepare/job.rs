//! The work on one claim under the locks of its GPUs, and what the rest of the plugin learns from it.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, bail, ensure};
use tessera_api::gpunode::Gpu;

use super::apply::{Applier, FailedStep, Origin, Patience};
use super::plan::TimeSlices;
use super::{edits, wanted};
use crate::devices::{Node, Refusal};
use crate::host::cdi;
use crate::host::vm::metadata;
use crate::lending;
use crate::plugin::Plugin;
use crate::record::{ClaimHistory, ClaimUid, Record};
use crate::state::inventory::FailedRelease;
use crate::state::locks::HeldLocks;

pub struct Job<'a> {
    plugin: &'a Plugin,
    applier: Applier<'a, Node<'a>>,
}

/// Refuses a claim that overlaps a prepared one, and new work on an unhealthy GPU or a node that failed a check.
fn admit(plugin: &Plugin, record: &Record, gpu: &Gpu, history: ClaimHistory) -> anyhow::Result<()> {
    wanted::check_overlap(record, gpu, &plugin.records.all())?;
    if history == ClaimHistory::New && record.held_on(&gpu.name).next().is_some() {
        if let Some(mark) = plugin.fault_marks.get(&gpu.name) {
            bail!(Refusal::new(format!("{} is unhealthy: {}", gpu.name, mark.reason)));
        }
        if let Some(check) = plugin.checks.blocker() {
            bail!(Refusal::new(check.message));
        }
    }
    Ok(())
}

impl<'a> Job<'a> {
    pub fn new(plugin: &'a Plugin, held: &'a mut HeldLocks) -> Self {
        let devices = Node { plugin, held };
        Job { plugin, applier: Applier { devices, records: &plugin.records, read_only: plugin.settings.read_only } }
    }

    /// Prepares a claim. If it is new here and a step fails, the earlier steps are undone.
    pub fn prepare(&mut self, mut record: Record, history: ClaimHistory) -> anyhow::Result<Record> {
        let gpus = record.gpus();
        for other in self.plugin.records.all().iter().filter(|other| other.releasing && !other.is_for_vm()) {
            if !other.gpus().iter().all(|gpu| gpus.contains(gpu)) {
                continue;
            }
            let released = self.release(other);
            if let Err(error) = released
                && !self.plugin.inventory.lock().is_stuck(&other.uid)
            {
                return Err(error).context(super::NOT_UNDONE);
            }
        }
        if let Some(stored) = self.plugin.records.get(&record.uid) {
            let same = stored.devices.iter().map(|old| &old.id).eq(record.devices.iter().map(|new| &new.id));
            ensure!(
                same && !stored.releasing,
                "the claim's earlier devices are not released yet; this will be retried"
            );
            if let Some(ending) = stored.ending() {
                bail!(Refusal::new(ending.into()));
            }
            self.plugin.deferred_releases.remove(&record.uid);
            let repaired = self.repair(Record { pods: record.pods, ..Record::clone(&stored) })?;
            ensure!(
                self.plugin.records.is_live(&repaired.uid),
                "the claim was released meanwhile; this will be retried"
            );
            return Ok(repaired);
        }
        self.plugin.deferred_releases.remove(&record.uid);
        let known = gpus.iter().map(|name| self.plugin.known_gpu(name)).collect::<anyhow::Result<Vec<_>>>()?;
        for gpu in &known {
            admit(self.plugin, &record, gpu, history)?;
        }
        lending::enter(self.plugin, &mut record)?;
        if history == ClaimHistory::RecordLost {
            return self.converge(record, Origin::Rebuilt);
        }
        let uid = record.uid.clone();
        let result = self.converge(record, Origin::New(&known));
        if result.is_err() {
            self.undo_failed_prepare(&uid)?;
        }
        result
    }

    fn undo_failed_prepare(&mut self, uid: &ClaimUid) -> anyhow::Result<()> {
        let Some(record) = self.plugin.records.release(uid)? else { return Ok(()) };
        if let Err(error) = self.release(&record) {
            tracing::warn!("undoing a failed prepare will be retried: {error:#}");
        }
        Ok(())
    }

    /// Makes the hardware and the spec match a stored record again.
    pub fn repair(&mut self, record: Record) -> anyhow::Result<Record> {
        let has_converged = self.plugin.inventory.lock().converged.contains(&record.uid);
        self.converge(record, Origin::Stored(if has_converged { TimeSlices::Set } else { TimeSlices::Unknown }))
    }

    fn converge(&mut self, record: Record, origin: Origin) -> anyhow::Result<Record> {
        let converged = self.applier.converge(record, origin)?;
        let record = converged.record;
        self.plugin.inventory.lock().converged.insert(record.uid.clone());
        for message in &converged.replacements {
            self.plugin.events.record_warning(&record, "GpuReplaced", message);
        }
        edits::write_spec(self.plugin, &record, &converged.state)?;
        Ok(record)
    }

    /// Undoes what was made for a claim, and removes its record.
    pub fn release(&mut self, record: &Record) -> anyhow::Result<()> {
        let plugin = self.plugin;
        cdi::remove(&plugin.settings.cdi_dir, &record.uid)?;
        for device in record.devices.iter().filter(|device| device.id.is_unknown()) {
            tracing::warn!("{} was made by a later version of Tessera, and is left as it is", device.id);
        }
        let is_overdue = plugin.inventory.lock().is_stuck(&record.uid);
        let result = self.applier.release(record, if is_overdue { Patience::Exhausted } else { Patience::TryAgain });
        self.note_release(record, &result);
        plugin.changed.send_replace(());
        result?;
        if record.is_for_vm() {
            metadata::remove(&plugin.settings, &record.uid)?;
        }
        plugin.records.remove(&record.uid)
    }

    /// Tells the inventory what a release has left behind.
    fn note_release(&self, record: &Record, result: &anyhow::Result<Vec<anyhow::Error>>) {
        let mut inventory = self.plugin.inventory.lock();
        match result {
            Ok(left_out) => {
                inventory.failed_releases.remove(&record.uid);
                for error in left_out {
                    tracing::warn!("giving up on {error:#}");
                    inventory.left_behind.insert(record.gpus(), (format!("{error:#}"), Instant::now()));
                }
            }
            // A GPU that does not answer at all is out of service, and its release waits for as long.
            Err(error) if error.is::<FailedStep>() => {
                let since = inventory.failed_releases.get(&record.uid).map_or_else(Instant::now, |failed| failed.since);
                let left = self.plugin.records.get(&record.uid).map_or_else(|| record.clone(), Arc::unwrap_or_clone);
                let failed = FailedRelease { since, record: left, error: format!("{error:#}") };
                inventory.failed_releases.insert(record.uid.clone(), failed);
            }
            Err(_) => {}
        }
    }
}
