//! Writes the CDI spec of a claim whose devices are ready: what its containers get.

use anyhow::{Context, bail};
use tessera_api::device_id::{Part, Share, Strategy};

use crate::devices::NodeState;
use crate::host::cdi::{self, Edits, Mount};
use crate::host::container_files::{accounts, marks};
use crate::host::driver::{Nodes, Root, Sysfs};
use crate::host::mps;
use crate::host::vm::{Handover, metadata, vgpu};
use crate::lending;
use crate::plugin::Plugin;
use crate::record::{Device, Record};

/// Has the size of a container's share.
pub const SIZE_VARIABLE: &str = "TESSERA_GPU_MEMORY_MIB";

/// Shares of a GPU use one daemon, so their limits are set in each client.
fn mps_environment(part: Part) -> Vec<String> {
    let mut env = vec![format!("CUDA_MPS_PIPE_DIRECTORY={}", mps::CONTAINER_PIPES)];
    if let Part::Share(Share { strategy: Strategy::Mps, memory_mib, compute }) = part {
        env.push(format!("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0={memory_mib}M"));
        if compute > 0 {
            env.push(format!("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={compute}"));
        }
    }
    env
}

fn of_device(plugin: &Plugin, device: &Device, state: &NodeState, nodes: &Nodes) -> anyhow::Result<Edits> {
    let gpu = state.gpus.get(&device.id.gpu).context("its GPU has gone")?;
    let mut edits = Edits { nodes: vec![nodes.gpu(gpu.minor)?], ..Default::default() };
    match device.id.part {
        Part::Whole | Part::Share(_) => edits.nodes.extend(nodes.graphics(&plugin.address_of(&device.id.gpu)?)),
        Part::Slice { profile, start } => {
            let slice = gpu.slice_at(profile, start).context("its MIG instance has gone")?;
            let compute = slice.compute.first().context("its compute instance has gone")?;
            edits.nodes.extend(nodes.mig(gpu.minor, slice.id, *compute)?);
        }
        Part::Static { profile, start, compute } => {
            let slice = gpu.slice_at(profile, start).context("its MIG instance has gone")?;
            edits.nodes.extend(nodes.mig(gpu.minor, slice.id, compute)?);
        }
        Part::Vfio | Part::Vgpu { .. } => bail!("it is for a virtual machine"),
    }
    if let Part::Share(share) = device.id.part {
        edits.env.push(format!("{SIZE_VARIABLE}={}", share.memory_mib));
    }
    if let Some(mps) = &device.mps {
        let host = mps::pipes(&plugin.settings.host.run_dir, &mps.daemon);
        edits.mounts.push(Mount { host, container: mps::CONTAINER_PIPES.into() });
        edits.env.extend(mps_environment(device.id.part));
    }
    Ok(edits)
}

/// What all of the claim's containers get, and what those of each device get.
fn for_containers(plugin: &Plugin, record: &Record, state: &NodeState) -> anyhow::Result<(Edits, Vec<Edits>)> {
    let driver = plugin.driver()?;
    let nodes = Nodes::read(&driver.root)?;
    let mut common = Edits::bare(&record.uid, marks::path(&plugin.settings, &record.uid));
    let has_view = record.devices.iter().any(|device| device.view);
    let view = if record.has_gate() {
        common.mounts.push(lending::gate_mount(plugin, record)?);
        Some(driver.container_files.gated_view(has_view)?)
    } else if has_view {
        driver.container_files.view()
    } else {
        None
    };
    driver.add_to(&mut common, view, record.driver_first);
    common.nodes = nodes.common()?;
    common.nodes.extend(plugin.options.extra_devices.iter().flat_map(|kind| nodes.extra(*kind)));
    common.mounts.extend(plugin.options.extra_devices.iter().flat_map(|kind| kind.mounts(&driver.root)));

    let mut devices = Vec::new();
    for (position, device) in record.devices.iter().enumerate() {
        let mut edits = of_device(plugin, device, state, &nodes).with_context(|| format!("preparing {}", device.id))?;
        if device.view && view.is_some() {
            edits.mounts.push(accounts::open(&plugin.settings, &record.uid, position, device)?);
        }
        if record.has_several_requests() {
            edits.mounts.push(cdi::device_mark(&record.uid, position, plugin.empty_file()));
        }
        devices.push(edits);
    }
    if !plugin.settings.read_only {
        nodes.make_on_node(devices.iter().chain([&common]).flat_map(|edits| &edits.nodes));
    }
    Ok((common, devices))
}

fn for_machine(plugin: &Plugin, record: &Record) -> anyhow::Result<(Edits, Vec<Edits>)> {
    let sysfs = Sysfs::of(&Root::find(&plugin.settings.host)?);
    let machines = || record.devices.iter().filter_map(|device| Some((device, device.vm.as_ref()?)));
    let mut handovers = Vec::new();
    for (device, vm) in machines() {
        handovers.push(match device.id.part {
            Part::Vgpu { slot, .. } => vgpu::find(&sysfs, &vm.address, slot, &vgpu::uuid(&record.uid, &device.id))
                .with_context(|| format!("{} has gone", device.id))?,
            _ => Handover::Function(vm.address.clone()),
        });
    }
    let files = metadata::write(&plugin.settings, record, &handovers)?;
    let mut devices = Vec::new();
    for (((_, vm), handover), file) in machines().zip(&handovers).zip(files) {
        devices.push(Edits { nodes: handover.nodes(&sysfs, vm)?, mounts: vec![file], ..Default::default() });
    }
    Ok((Edits::bare(&record.uid, marks::path(&plugin.settings, &record.uid)), devices))
}

/// A claim that the kubelet has unprepared has no spec, nor has a guest that has been ended. Either can happen meanwhile.
pub fn write_spec(plugin: &Plugin, record: &Record, state: &NodeState) -> anyhow::Result<()> {
    let (common, devices) =
        if record.is_for_vm() { for_machine(plugin, record) } else { for_containers(plugin, record, state) }?;
    let folder = &plugin.settings.cdi_dir;
    let uid = &record.uid;
    let is_usable = || {
        !plugin.deferred_releases.contains(uid)
            && plugin.records.get(uid).is_some_and(|stored| !stored.releasing && stored.ending().is_none())
    };
    if is_usable() {
        marks::make(&plugin.settings, uid)?;
        cdi::write(folder, uid, &cdi::spec(uid, &common, &devices)?)?;
    }
    if is_usable() { Ok(()) } else { cdi::remove(folder, uid).and(marks::remove(&plugin.settings, uid)) }
}
