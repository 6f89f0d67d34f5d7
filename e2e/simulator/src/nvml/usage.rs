//! What runs on a device: processes, their memory, and utilisation.
//!
//! Processes outside the caller's PID namespace are not listed, but their memory counts.

use nvml_wrapper_sys::bindings::{nvmlMemory_t, nvmlMemory_v2_t, nvmlProcessInfo_t, nvmlUtilization_t};

use super::handle::{Handle, NO_INSTANCE};
use super::pointers::{InOut, Out, Versioned};
use crate::error::{Error, Result};
use crate::processes::{self, Process, Role};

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
        if device.device()?.gpu().mig_enabled {
            return Err(Error::NotSupported);
        }
        let idle = memory(device)?.used == 0;
        out.put(if idle { nvmlUtilization_t { gpu: 0, memory: 0 } } else { nvmlUtilization_t { gpu: 100, memory: 50 } })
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
