//! Virtualisation modes, and the vGPU types that a host offers.

use nvml_wrapper_sys::bindings::{
    nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU as HOST,
    nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_VGPU as GUEST,
};

use super::handle::Handle;
use super::pointers::{InOut, Out};
use crate::error::{Error, Result};
use crate::spec::Virtualization;
use crate::vgpu;
use crate::vgpu_types::Type;

fn with_id(id: u32) -> Result<Type> {
    Type::with_id(id).ok_or(Error::InvalidArgument)
}

export!(
    fn nvmlDeviceGetVirtualizationMode(device: Handle, out: Out<u32>) {
        let target = device.gpu()?;
        out.put(match target.gpu().virtualization {
            Virtualization::None => target.sheet().virtualization_mode,
            Virtualization::Host => HOST,
            Virtualization::Guest => GUEST,
        })
    }

    fn nvmlDeviceGetSupportedVgpus(device: Handle, count: InOut<u32>, out: Out<u32>) {
        let ids: Vec<_> = vgpu::supported(device.gpu()?.gpu()).map(|kind| kind.id).collect();
        if ids.is_empty() { Err(Error::NotSupported) } else { out.put_counted(&count, &ids) }
    }

    fn nvmlVgpuTypeGetName(id: u32, out: Out<u8>, size: InOut<u32>) {
        out.put_counted(&size, format!("{}\0", with_id(id)?.name()).as_bytes())
    }

    fn nvmlVgpuTypeGetFramebufferSize(id: u32, out: Out<u64>) {
        out.put(with_id(id)?.bytes())
    }

    fn nvmlVgpuTypeGetMaxInstances(device: Handle, id: u32, out: Out<u32>) {
        let kind = vgpu::supported(device.gpu()?.gpu()).find(|kind| kind.id == id);
        out.put(kind.ok_or(Error::InvalidArgument)?.max_instances())
    }
);
