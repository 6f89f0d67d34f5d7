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

fn running(device: Handle, wanted: impl Fn(&Role) -> bool) -> Result<Vec<nvmlProcessInfo_t>> {
    let target = device.device()?;
    let (gpu, only) = (target.gpu(), target.mig_device()?);
    let mut places: Vec<_> = gpu.mig_devices().map(|(outer, inner)| (&inner.uuid, outer.id, inner.id)).collect();
    places.push((&gpu.uuid, NO_INSTANCE, NO_INSTANCE));
    places.retain(|(uuid, ..)| only.is_none_or(|(_, compute)| compute.uuid == **uuid));

    let mut found = Vec::new();
    for Process { pid, context, .. } in processes::list(target.machine.kernel())? {
        let Some(pid) = pid.filter(|_| wanted(&context.role)) else { continue };
        for &(_, gpuInstanceId, computeInstanceId) in places.iter().filter(|(uuid, ..)| context.uses(uuid)) {
            found.push(nvmlProcessInfo_t { pid, usedGpuMemory: context.memory, gpuInstanceId, computeInstanceId });
        }
    }
    Ok(found)
}

/// Looks up a device for a query of utilisation, which MIG mode rules out.
fn undivided(device: Handle) -> Result<Target> {
    Some(device.device()?).filter(|target| !target.gpu().mig_enabled).ok_or(Error::NotSupported)
}

/// The latest sample of each process at work, unless that is no newer than `seen`, in microseconds since 1970.
fn samples(target: &Target, seen: u64) -> Result<Vec<nvmlProcessUtilizationSample_t>> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    let timeStamp = now - now % SAMPLE_MICROS;
    let sample = |Process { pid, context, .. }| {
        let smUtil = context.utilization;
        let sample = nvmlProcessUtilizationSample_t {
            pid: pid?,
            timeStamp,
            smUtil,
            memUtil: smUtil / 2,
            encUtil: 0,
            decUtil: 0,
        };
        (timeStamp > seen && smUtil > 0 && context.is_on(target.gpu(), None)).then_some(sample)
    };
    Ok(processes::list(target.machine.kernel())?.into_iter().filter_map(sample).collect())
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
