//! What runs on a GPU, and how hard.

use std::collections::BTreeMap;

use anyhow::Context;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::gpm::{GpmSample, gpm_metrics_get};
use nvml_wrapper_sys::bindings as sys;

use super::{Gpu, Nvml};

/// A process that holds memory on the GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Process {
    pub pid: u32,
    pub bytes: u64,
    /// The ID of the MIG instance that it runs in.
    pub instance: Option<u32>,
}

/// Percentages of the time in which work ran, since the last reading. What the driver does not tell is absent.
#[derive(Clone, Debug, Default)]
pub struct Load {
    pub gpu: Option<u32>,
    /// Idle processes are left out.
    pub by_pid: Option<BTreeMap<u32, u32>>,
    pub by_instance: BTreeMap<u32, u32>,
}

/// What one reading of a GPU's load leaves for the next. It keeps the session open.
pub struct Meter {
    session: Nvml,
    newest: u64,
    samples: BTreeMap<u32, sys::nvmlGpmSample_t>,
}

// SAFETY: the samples are plain buffers, used only through their one owner.
unsafe impl Send for Meter {}

impl Drop for Meter {
    fn drop(&mut self) {
        for &handle in self.samples.values() {
            // SAFETY: each handle came from this session, and is not used again.
            drop(unsafe { GpmSample::from_handle(&self.session.0, handle) });
        }
    }
}

impl Gpu<'_> {
    /// MPS clients are listed one by one.
    pub fn processes(&self) -> anyhow::Result<Vec<Process>> {
        let compute = self.device.running_compute_processes().context("listing the GPU's processes")?;
        let graphics = self.device.running_graphics_processes().unwrap_or_default();
        let by_pid = compute.into_iter().chain(graphics).filter_map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => {
                Some((process.pid, Process { pid: process.pid, bytes, instance: process.gpu_instance_id }))
            }
            UsedGpuMemory::Unavailable => None,
        });
        Ok(BTreeMap::from_iter(by_pid).into_values().collect())
    }

    /// Those of the processes that draw, with or without CUDA beside it.
    pub fn graphics_pids(&self) -> Vec<u32> {
        self.device.running_graphics_processes().iter().flatten().map(|process| process.pid).collect()
    }

    /// What all processes hold, also those that are not listed.
    pub fn used_bytes(&self) -> Option<u64> {
        self.device.memory_info().ok().map(|memory| memory.used)
    }

    pub fn free_bytes(&self) -> anyhow::Result<u64> {
        Ok(self.device.memory_info().context("reading the GPU's free memory")?.free)
    }

    fn load_by_pid(&self, newest: &mut u64) -> Option<BTreeMap<u32, u32>> {
        let samples = match self.device.process_utilization_stats(*newest) {
            Err(NvmlError::NotFound) => Vec::new(),
            other => other.ok()?,
        };
        let mut sums: BTreeMap<u32, (u32, u32)> = BTreeMap::new();
        for sample in samples {
            let (sum, count) = sums.entry(sample.pid).or_default();
            *sum += sample.sm_util.max(sample.enc_util).max(sample.dec_util).min(100);
            *count += 1;
            *newest = sample.timestamp.max(*newest);
        }
        Some(sums.into_iter().map(|(pid, (sum, count))| (pid, sum / count)).collect())
    }

    /// The load of the GPU, of its processes, and of these MIG instances. The last needs Hopper or later.
    pub fn load(&self, meter: &mut Option<Meter>, instances: &[u32]) -> Load {
        let mut earlier = meter.take();
        let meter = meter.insert(Meter {
            session: self.session.clone(),
            newest: earlier.as_ref().map_or(0, |earlier| earlier.newest),
            samples: BTreeMap::new(),
        });
        let gpu = self.device.utilization_rates().ok().map(|rates| rates.gpu);
        let mut load = Load { gpu, by_pid: self.load_by_pid(&mut meter.newest), ..Default::default() };
        if instances.is_empty() || !self.device.gpm_support().unwrap_or(false) {
            return load;
        }
        for (id, now) in instances.iter().filter_map(|&id| Some((id, self.device.gpm_mig_sample(id).ok()?))) {
            if let Some(handle) = earlier.as_mut().and_then(|earlier| earlier.samples.remove(&id)) {
                // SAFETY: the handle came from this session, and has just been taken from its only other owner.
                let before = unsafe { GpmSample::from_handle(self.nvml(), handle) };
                let metric = gpm_metrics_get(self.nvml(), &before, &now, &[GpmMetricId::GraphicsUtil]);
                for utilization in metric.unwrap_or_default().into_iter().flatten() {
                    load.by_instance.insert(id, utilization.value.round() as u32);
                }
            }
            meter.samples.insert(id, now.into_handle());
        }
        load
    }
}
