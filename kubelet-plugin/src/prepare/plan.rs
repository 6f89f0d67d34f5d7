//! Turns a record and the node's state into steps. Nothing here does I/O, and a node that matches a record needs none.

use std::sync::Arc;

use anyhow::{Context, bail};
use tessera_api::device_id::Part;
use tessera_api::gpunode::Gpu;

use crate::devices::{GpuState, MachineState, NodeState, Refusal, Step};
use crate::host::nvml::COMPUTE_DEFAULT;
use crate::record::{GpuSettings, Record};

/// What the driver starts with.
const DEFAULTS: GpuSettings =
    GpuSettings { mig: Some(false), compute_mode: Some(COMPUTE_DEFAULT), time_slice: Some(0) };

/// Whether the record's time slices are in force. They cannot be read, so they are set once in each run of the plugin.
#[derive(Clone, Copy, PartialEq)]
pub enum TimeSlices {
    Set,
    Unknown,
}

fn gpu_of<'a>(state: &'a NodeState, name: &str) -> anyhow::Result<&'a GpuState> {
    state.gpus.get(name).with_context(|| format!("this node has no GPU {name}"))
}

/// Refuses a new claim where an instance or a vGPU stands that someone else made.
pub fn check_vacant(record: &Record, known: &[Gpu], state: &NodeState) -> Result<(), Refusal> {
    for (position, device) in record.devices.iter().enumerate() {
        if let Some(MachineState::Vgpu { exists: true } | MachineState::Taken) = state.machines.get(&position) {
            return Err(Refusal::new(format!("{} is where a vGPU stands that Tessera did not make", device.id)));
        }
        let Part::Slice { profile, start } = device.id.part else { continue };
        let Some(mig) = known.iter().find(|gpu| gpu.name == device.id.gpu).and_then(|gpu| gpu.mig.as_ref()) else {
            continue;
        };
        let footprint = |profile, start| mig.profile(profile).map_or(0, |profile| mig.footprint(profile, start));
        let mut slices = state.gpus.get(&device.id.gpu).into_iter().flat_map(|gpu| &gpu.slices);
        if slices.any(|slice| footprint(slice.profile, slice.start) & footprint(profile, start) != 0) {
            return Err(Refusal::new(format!("{} overlaps a MIG instance that Tessera did not make", device.id)));
        }
    }
    Ok(())
}

/// A cloud machine can come back with other cards at the same addresses. One of the same model will do, and the result
/// has a message about each.
pub fn adopt_replacements(record: &mut Record, state: &NodeState) -> Result<Vec<String>, Refusal> {
    let mut messages = Vec::new();
    for device in &mut record.devices {
        let name = &device.id.gpu;
        let Some(gpu) = state.gpus.get(name).filter(|gpu| gpu.uuid != device.gpu_uuid) else { continue };
        if gpu.product_name != device.product_name {
            return Err(Refusal::new(format!(
                "{name} was a {} and is now a {}",
                device.product_name, gpu.product_name
            )));
        }
        messages.push(format!("{name} was {} and is now {}, a GPU of the same model", device.gpu_uuid, gpu.uuid));
        device.gpu_uuid = gpu.uuid.clone();
    }
    messages.dedup();
    Ok(messages)
}

/// When the record with the original settings is lost, the driver's defaults are the best guess.
pub fn presume_originals(record: &mut Record) {
    for name in record.gpus() {
        let original = DEFAULTS.changed_by(record.settings_of(&name));
        if original != GpuSettings::default() {
            record.restore.insert(name, original);
        }
    }
}

/// Enters what is to be put back after the claim: what it is about to change, and what `others` have changed.
pub fn note_originals(record: &mut Record, others: &[Arc<Record>], state: &NodeState) {
    for (name, gpu) in &state.gpus {
        let recorded = others.iter().filter_map(|other| other.restore.get(name)).chain(record.restore.get(name));
        let now = GpuSettings { time_slice: DEFAULTS.time_slice, ..gpu.settings };
        let original = recorded.fold(GpuSettings::default(), |all, settings| all.or(*settings));
        let original = original.or(now.changed_by(record.settings_of(name)));
        if original != GpuSettings::default() && record.held_on(name).next().is_some() {
            record.restore.insert(name.clone(), original);
        }
    }
    for (position, machine) in &state.machines {
        if let (MachineState::OnNvidia { is_persistent: true }, Some(vm)) = (machine, &mut record.devices[*position].vm)
        {
            vm.persistent = true;
        }
    }
}

/// The driver refuses every compute mode while MIG is on, so MIG goes off before that is set and on after it.
fn to_set(gpu: &str, now: GpuSettings, wanted: GpuSettings) -> Vec<Step> {
    let new_mode = wanted.compute_mode.filter(|mode| now.compute_mode.is_some_and(|current| current != *mode));
    let wants_mig = now.mig.is_some() && wanted.mig.or(now.mig) == Some(true);
    let has_mig = now.mig == Some(true);
    let keeps_mig = has_mig && wants_mig && new_mode.is_none();
    let mut steps = Vec::new();
    if has_mig && !keeps_mig {
        steps.push(Step::SetMig { gpu: gpu.into(), enabled: false });
    }
    steps.extend(new_mode.map(|mode| Step::SetComputeMode { gpu: gpu.into(), mode }));
    steps.extend(wanted.time_slice.map(|interval| Step::SetTimeSlice { gpu: gpu.into(), interval }));
    if wants_mig && !keeps_mig {
        steps.push(Step::SetMig { gpu: gpu.into(), enabled: true });
    }
    steps
}

fn to_prepare_machine(record: &Record, state: &NodeState) -> anyhow::Result<Vec<Step>> {
    let mut steps = Vec::new();
    for (device, own) in record.devices.iter().enumerate() {
        match state.machines.get(&device).with_context(|| format!("this node has no GPU {}", own.id.gpu))? {
            MachineState::OnVfio | MachineState::Vgpu { exists: true } => {}
            MachineState::Vgpu { exists: false } | MachineState::Taken => steps.push(Step::CreateVgpu { device }),
            MachineState::OnNvidia { is_persistent: true } => {
                steps.extend([Step::SetPersistence { device, enabled: false }, Step::BindToVfio { device }]);
            }
            MachineState::OnNvidia { is_persistent: false } | MachineState::Between => {
                steps.push(Step::BindToVfio { device });
            }
        }
    }
    Ok(steps)
}

/// The steps that make the record true.
pub fn to_prepare(record: &Record, state: &NodeState, time_slices: TimeSlices) -> anyhow::Result<Vec<Step>> {
    if record.is_for_vm() {
        return to_prepare_machine(record, state);
    }
    let mut steps = Vec::new();
    for name in record.gpus() {
        let mut wanted = record.settings_of(&name);
        if time_slices == TimeSlices::Set {
            wanted.time_slice = None;
        }
        steps.extend(to_set(&name, gpu_of(state, &name)?.settings, wanted));
    }
    for device in &record.devices {
        let gpu = gpu_of(state, &device.id.gpu)?;
        let compute_of = |profile, start| gpu.slice_at(profile, start).map_or(&[][..], |slice| &slice.compute);
        match device.id.part {
            Part::Slice { profile, start } if compute_of(profile, start).is_empty() => {
                steps.push(Step::CreateSlice { gpu: device.id.gpu.clone(), profile, start });
            }
            Part::Static { profile, start, compute } if !compute_of(profile, start).contains(&compute) => {
                bail!(Refusal::new(format!("the MIG device {} no longer exists", device.id)));
            }
            _ => {}
        }
    }
    steps.extend(record.daemons().difference(&state.daemons).map(|daemon| Step::StartMps { daemon: daemon.clone() }));
    Ok(steps)
}

/// The steps of a prepare that `hardware.readOnly` allows. A setting that the claim can do without is left as it is.
pub fn within_read_only(mut steps: Vec<Step>) -> Result<Vec<Step>, Refusal> {
    steps.retain(|step| !matches!(step, Step::SetComputeMode { .. } | Step::SetTimeSlice { .. }));
    match steps.iter().find(|step| step.changes_gpu()) {
        Some(step) => Err(Refusal::new(format!("the claim needs {step}, and this node's GPUs are read-only"))),
        None => Ok(steps),
    }
}

fn to_release_machine(record: &Record, state: &NodeState) -> Vec<Step> {
    let mut steps = Vec::new();
    for (&device, machine) in state.machines.iter().filter(|(device, _)| !record.devices[**device].id.is_unknown()) {
        match machine {
            MachineState::Vgpu { exists: true } => steps.push(Step::RemoveVgpu { device }),
            MachineState::Vgpu { exists: false } | MachineState::Taken => {}
            // Even with the GPU on NVIDIA's driver, another function of its card may have moved.
            MachineState::OnVfio | MachineState::Between | MachineState::OnNvidia { .. } => {
                steps.push(Step::BindToNvidia { device });
            }
        }
        let was_persistent = record.devices[device].vm.as_ref().is_some_and(|vm| vm.persistent);
        if was_persistent && *machine != (MachineState::OnNvidia { is_persistent: true }) {
            steps.push(Step::SetPersistence { device, enabled: true });
        }
    }
    steps
}

/// The steps that undo what was made for the record, as far as none of `others` needs it.
pub fn to_release(record: &Record, others: &[Arc<Record>], state: &NodeState) -> Vec<Step> {
    if record.is_for_vm() {
        return to_release_machine(record, state);
    }
    let others = || others.iter().filter(|other| other.uid != record.uid);
    let is_shared = |daemon: &String| others().any(|other| other.daemons().contains(daemon));
    let unused = record.daemons().into_iter().filter(|daemon| !is_shared(daemon));
    let mut steps = Vec::from_iter(unused.map(|daemon| Step::StopMps { daemon }));
    for (name, gpu) in &state.gpus {
        for device in record.held_on(name) {
            if let Part::Slice { profile, start } = device.id.part
                && gpu.slice_at(profile, start).is_some()
            {
                steps.push(Step::DestroySlice { gpu: name.clone(), profile, start });
            }
        }
        if let Some(original) = record.restore.get(name)
            && others().all(|other| other.held_on(name).next().is_none())
        {
            steps.extend(to_set(name, gpu.settings, *original));
        }
    }
    steps
}
