//! What runs on a device: processes, their memory, and utilisation.
//!
//! Processes outside the caller's PID namespace are not listed, but their memory and work count.

use std::time::UNIX_EPOCH;

use nvml_wrapper_sys::bindings::{
    nvmlMemory_t, nvmlMemory_v2_t, nvmlProcessInfo_t, nvmlProcessUtilizationSample_t, nvmlUtilization_t,
};

use super::handle::{Handle, NO_INSTANCE, Target};
use super::pointers::{InOut, Out, Versioned};
use crate::error::{Error, Result};
use crate::processes::{self, Process, Role};

/// How often the driver samples the processes.
const SAMPLE_MICROS: u64 = 200_000;

fn memory(device: Handle) -> Result<nvmlMemory_v2_t> {
    let target = device.device()?;
    let instance = target.mig_device()?.map(|(instance, _)| instance);
    let size = target.gpu().memory(instance);
    let used = processes::memory_used(&processes::list(target.machine.kernel())?, target.gpu(), instance);
    let free = size.total.saturating_sub(size.reserved + used);
    Ok(nvmlMemory_v2_t { version: 0, total: size.total, reserved: size.reserved, free, used })
}

/// A whole GPU or a MIG device, with the ids that NVML reports for a process on it.
struct Place<'a> {
    uuid: &'a str,
    instance: u32,
    compute: u32,
}

fn running(device: Handle, wanted: impl Fn(&Role) -> bool) -> Result<Vec<nvmlProcessInfo_t>> {
    let target = device.device()?;
    let gpu = target.gpu();
    let mut places = Vec::new();
    for (instance, compute) in gpu.mig_devices() {
        places.push(Place { uuid: &compute.uuid, instance: instance.id, compute: compute.id });
    }
    places.push(Place { uuid: &gpu.uuid, instance: NO_INSTANCE, compute: NO_INSTANCE });
    if let Some((_, only)) = target.mig_device()? {
        places.retain(|place| place.uuid == only.uuid);
    }

    let mut found = Vec::new();
    for Process { pid, context, .. } in processes::list(target.machine.kernel())? {
        if let Some(pid) = pid
            && wanted(&context.role)
        {
            for place in places.iter().filter(|place| context.uses(place.uuid)) {
                found.push(nvmlProcessInfo_t {
                    pid,
                    usedGpuMemory: context.memory,
                    gpuInstanceId: place.instance,
                    computeInstanceId: place.compute,
                });
            }
        }
    }
    Ok(found)
}

/// Looks up a device for a query of utilisation, which MIG mode rules out.
fn undivided(device: Handle) -> Result<Target> {
    let target = device.device()?;
    if target.gpu().mig_enabled { Err(Error::NotSupported) } else { Ok(target) }
}

/// The latest sample of each process at work, unless that is no newer than `seen`, in microseconds since 1970.
fn samples(target: &Target, seen: u64) -> Result<Vec<nvmlProcessUtilizationSample_t>> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    let timeStamp = now - now % SAMPLE_MICROS;
    let mut samples = Vec::new();
    for Process { pid, context, .. } in processes::list(target.machine.kernel())? {
        let smUtil = context.utilization;
        if let Some(pid) = pid
            && timeStamp > seen
            && smUtil > 0
            && context.is_on(target.gpu(), None)
        {
            samples.push(nvmlProcessUtilizationSample_t {
                pid,
                timeStamp,
                smUtil,
                memUtil: smUtil / 2,
                encUtil: 0,
                decUtil: 0,
            });
        }
    }
    Ok(samples)
}

export!(
    fn nvmlDeviceGetMemoryInfo(device: Handle, out: Out<nvmlMemory_t>) {
        let nvmlMemory_v2_t { total, free, .. } = memory(device)?;
        out.put(nvmlMemory_t { total, free, used: total - free })
    }

    fn nvmlDeviceGetMemoryInfo_v2(device: Handle, out: Versioned<nvmlMemory_v2_t>) {
        let memory = memory(device)?;
        out.put(2, |version| nvmlMemory_v2_t { version, ..memory })
    }

    fn nvmlDeviceGetUtilizationRates(device: Handle, out: Out<nvmlUtilization_t>) {
        let target = undivided(device)?;
        let gpu = processes::utilization(&processes::list(target.machine.kernel())?, target.gpu(), None);
        out.put(nvmlUtilization_t { gpu, memory: gpu / 2 })
    }

    fn nvmlDeviceGetProcessUtilization(
        device: Handle,
        out: Out<nvmlProcessUtilizationSample_t>,
        count: InOut<u32>,
        seen: u64,
    ) {
        let samples = samples(&undivided(device)?, seen)?;
        if samples.is_empty() { Err(Error::NotFound) } else { out.put_counted(&count, &samples) }
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(device: Handle, count: InOut<u32>, out: Out<nvmlProcessInfo_t>) {
        out.put_counted(&count, &running(device, |_| true)?)
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(device: Handle, count: InOut<u32>, out: Out<nvmlProcessInfo_t>) {
        out.put_counted(&count, &running(device, |role| matches!(role, Role::MpsClient(_)))?)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(device: Handle, count: InOut<u32>, out: Out<nvmlProcessInfo_t>) {
        device.device()?;
        out.put_counted(&count, &[])
    }
);
