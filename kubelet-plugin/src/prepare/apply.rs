//! Carries out a plan. The record is on disk before the first step, so a plugin that is killed anywhere can go on.

use std::collections::BTreeMap;

use anyhow::Context;
use tessera_api::gpunode::Gpu;

use super::plan::{self, TimeSlices};
use crate::devices::{Devices, NodeState, Refusal, Step};
use crate::record::{Record, Store};

pub struct Applier<'a, D> {
    pub devices: D,
    pub records: &'a Store,
    pub read_only: bool,
}

/// Where a record comes from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// A claim that is new here, with what is known of its GPUs.
    New(&'a [Gpu]),
    /// A claim that was prepared before, and whose record was lost.
    Rebuilt,
    Stored(TimeSlices),
}

pub struct Converged {
    pub record: Record,
    pub state: NodeState,
    /// A message about each card that has taken another's place.
    pub replacements: Vec<String>,
}

/// What to do about a step of a release that fails.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    TryAgain,
    /// It has failed for so long that it is left out, unless it frees a device.
    Exhausted,
}

/// A step that failed, as the context of its error.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FailedStep(pub Step);

impl<D: Devices> Applier<'_, D> {
    fn perform(&mut self, record: &Record, step: &Step) -> anyhow::Result<()> {
        tracing::debug!("{step}");
        self.devices.perform(record, step).with_context(|| FailedStep(step.clone()))
    }

    /// Stores the record, with the settings that it is about to change, and then makes it true.
    pub fn converge(&mut self, mut record: Record, origin: Origin) -> anyhow::Result<Converged> {
        let mut state = self.devices.observe(&record)?;
        match origin {
            Origin::New(known) => plan::check_vacant(&record, known, &state)?,
            Origin::Rebuilt => plan::presume_originals(&mut record),
            Origin::Stored(_) => {}
        }
        let replacements = plan::adopt_replacements(&mut record, &state)?;
        if !replacements.is_empty() {
            state = self.devices.observe(&record)?;
        }
        plan::note_originals(&mut record, &self.records.all(), &state);
        let time_slices = if let Origin::Stored(time_slices) = origin { time_slices } else { TimeSlices::Unknown };
        let mut steps = plan::to_prepare(&record, &state, time_slices)?;
        if self.read_only {
            steps = plan::within_read_only(steps)?;
        }
        match origin {
            Origin::Stored(_) => self.records.amend(&record)?,
            Origin::New(_) | Origin::Rebuilt => self.records.put(&record)?,
        }
        for step in &steps {
            self.perform(&record, step)?;
        }
        if !steps.is_empty() {
            state = self.devices.observe(&record)?;
        }
        Ok(Converged { record, state, replacements })
    }

    fn undo(&mut self, record: &Record, patience: Patience) -> anyhow::Result<Vec<anyhow::Error>> {
        // An MPS daemon is stopped even if its GPU does not answer, since it would be in the way of a reset.
        let (state, failure) = match self.devices.observe(record) {
            Ok(state) => (state, None),
            Err(error) => (NodeState::default(), Some(error)),
        };
        let mut steps = plan::to_release(record, &self.records.all(), &state);
        steps.retain(|step| !self.read_only || !step.changes_gpu());
        let mut left_out = Vec::new();
        for step in &steps {
            match self.perform(record, step) {
                Ok(()) => {}
                Err(error) if step.frees_device() => return Err(error),
                Err(error) if error.is::<Refusal>() || patience == Patience::Exhausted => left_out.push(error),
                Err(error) => return Err(error),
            }
        }
        failure.map_or(Ok(left_out), Err)
    }

    /// Undoes what was made for a claim, on each GPU by itself. After a failure the stored record has only what is left.
    /// The result has the error of each step that had to be left out.
    pub fn release(&mut self, record: &Record, patience: Patience) -> anyhow::Result<Vec<anyhow::Error>> {
        if record.is_for_vm() {
            return self.undo(record, patience);
        }
        let mut left_out = Vec::new();
        let mut failures = BTreeMap::new();
        for gpu in record.gpus() {
            match self.undo(&record.only_on(|name| name == gpu), patience) {
                Ok(errors) => left_out.extend(errors),
                Err(error) => {
                    failures.insert(gpu, error);
                }
            }
        }
        if !failures.is_empty() {
            self.records.put(&record.only_on(|name| failures.contains_key(name)))?;
        }
        failures.into_values().next().map_or(Ok(left_out), Err)
    }
}

#[cfg(test)]
mod tests;
