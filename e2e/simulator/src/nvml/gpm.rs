//! GPU performance monitoring, which from Hopper on gives the utilisation of a GPU instance.
//!
//! Samples live in the calling process. A metric is the load at the second of its two samples.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nvml_wrapper_sys::bindings::{
    NVML_DEVICE_ARCH_HOPPER, NVML_GPM_METRICS_GET_VERSION, NVML_GPM_SUPPORT_VERSION,
    nvmlGpmMetricId_t_NVML_GPM_METRIC_GRAPHICS_UTIL as GRAPHICS_UTIL,
    nvmlGpmMetricId_t_NVML_GPM_METRIC_SM_UTIL as SM_UTIL, nvmlGpmMetricsGet_t, nvmlGpmSupport_t,
};

use super::handle::{Handle, Target};
use super::pointers::{InOut, Out};
use crate::error::{Error, Result};
use crate::{mig, processes};

#[derive(Clone, Copy)]
struct Sample {
    /// The GPU's index and the instance's serial number.
    source: (usize, u32),
    percent: u32,
}

/// The samples by handle. One that has only been allocated is empty.
fn samples() -> MutexGuard<'static, BTreeMap<usize, Option<Sample>>> {
    static SAMPLES: Mutex<BTreeMap<usize, Option<Sample>>> = Mutex::new(BTreeMap::new());
    SAMPLES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn taken(handle: usize) -> Result<Sample> {
    samples().get(&handle).copied().flatten().ok_or(Error::InvalidArgument)
}

fn is_supported(target: &Target) -> bool {
    target.sheet().architecture >= NVML_DEVICE_ARCH_HOPPER
}

export!(
    fn nvmlGpmQueryDeviceSupport(device: Handle, support: InOut<nvmlGpmSupport_t>) {
        let target = device.device()?;
        let version = support.get()?.version;
        if version != NVML_GPM_SUPPORT_VERSION {
            return Err(Error::ArgumentVersionMismatch);
        }
        support.put(nvmlGpmSupport_t { version, isSupportedDevice: is_supported(&target).into() })
    }

    fn nvmlGpmSampleAlloc(out: Out<usize>) {
        static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(1);
        let sample = NEXT_HANDLE.fetch_add(1, Ordering::Relaxed);
        out.put(sample)?;
        samples().insert(sample, None);
        Ok(())
    }

    fn nvmlGpmSampleFree(sample: usize) {
        samples().remove(&sample).ok_or(Error::InvalidArgument)?;
        Ok(())
    }

    fn nvmlGpmMigSampleGet(device: Handle, id: u32, sample: usize) {
        let target = device.gpu()?;
        if !is_supported(&target) {
            return Err(Error::NotSupported);
        }
        let gpu = target.gpu();
        mig::require_enabled(gpu)?;
        let instance = gpu.instances.iter().find(|instance| instance.id == id).ok_or(Error::InvalidArgument)?;
        let percent = processes::utilization(&processes::list(target.machine.kernel())?, gpu, Some(instance));
        let source = (target.index, instance.serial);
        *samples().get_mut(&sample).ok_or(Error::InvalidArgument)? = Some(Sample { source, percent });
        Ok(())
    }

    fn nvmlGpmMetricsGet(query: InOut<nvmlGpmMetricsGet_t>) {
        let mut answer = query.get()?;
        if answer.version != NVML_GPM_METRICS_GET_VERSION {
            return Err(Error::ArgumentVersionMismatch);
        }
        let first = taken(answer.sample1.addr())?;
        let second = taken(answer.sample2.addr())?;
        if first.source != second.source {
            return Err(Error::InvalidArgument);
        }
        for metric in answer.metrics.get_mut(..answer.numMetrics as usize).ok_or(Error::InvalidArgument)? {
            if matches!(metric.metricId, GRAPHICS_UTIL | SM_UTIL) {
                metric.nvmlReturn = 0;
                metric.value = second.percent.into();
            } else {
                metric.nvmlReturn = Error::NotSupported as u32;
                metric.value = 0.0;
            }
        }
        query.put(answer)
    }
);
