//! A GPU's identity, fixed properties, health and settings.

use nvml_wrapper_sys::bindings::{
    NVML_GSP_FIRMWARE_VERSION_BUF_SIZE, field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
    nvmlComputeMode_enum_NVML_COMPUTEMODE_DEFAULT as DEFAULT,
    nvmlComputeMode_enum_NVML_COMPUTEMODE_EXCLUSIVE_PROCESS as EXCLUSIVE_PROCESS,
    nvmlComputeMode_enum_NVML_COMPUTEMODE_PROHIBITED as PROHIBITED, nvmlDeviceAddressingMode_v1_t, nvmlFieldValue_t,
    nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_UNCORRECTED as UNCORRECTED, nvmlValue_t,
};

use super::handle::Handle;
use super::pointers::{InOut, Out, Versioned};
use crate::error::Error;
use crate::mig;

const CELSIUS: u32 = 35;

export!(
    fn nvmlDeviceGetName(device: Handle, out: Out<u8>, capacity: u32) {
        let target = device.device()?;
        let part = target.mig_device()?.map(|(instance, compute)| mig::device_name(instance, compute.slices));
        let name = match target.gpu().guest_type() {
            Some(kind) => kind.name(),
            None => target.sheet().name.clone(),
        };
        match part {
            Some(part) => out.put_text(capacity, &format!("{name} MIG {part}")),
            None => out.put_text(capacity, &name),
        }
    }

    fn nvmlDeviceGetUUID(device: Handle, out: Out<u8>, capacity: u32) {
        let target = device.device()?;
        out.put_text(capacity, target.mig_device()?.map_or(&target.gpu().uuid, |(_, compute)| &compute.uuid))
    }

    fn nvmlDeviceGetMinorNumber(device: Handle, out: Out<u32>) {
        out.put(device.gpu()?.gpu().minor)
    }

    fn nvmlDeviceGetBrand(device: Handle, out: Out<u32>) {
        out.put(device.sheet()?.brand)
    }

    fn nvmlDeviceGetArchitecture(device: Handle, out: Out<u32>) {
        out.put(device.sheet()?.architecture)
    }

    fn nvmlDeviceGetCudaComputeCapability(device: Handle, major: Out<i32>, minor: Out<i32>) {
        let capability = device.sheet()?.cuda_compute_capability;
        major.put(capability.0)?;
        minor.put(capability.1)
    }

    fn nvmlDeviceGetNumGpuCores(device: Handle, out: Out<u32>) {
        out.put(device.sheet()?.num_gpu_cores)
    }

    fn nvmlDeviceGetAddressingMode(device: Handle, out: Versioned<nvmlDeviceAddressingMode_v1_t>) {
        let value = device.sheet()?.addressing_mode;
        out.put(1, |version| nvmlDeviceAddressingMode_v1_t { version, value })
    }

    fn nvmlDeviceGetVbiosVersion(device: Handle, out: Out<u8>, capacity: u32) {
        out.put_text(capacity, &device.sheet()?.vbios_version)
    }

    fn nvmlDeviceGetGspFirmwareVersion(device: Handle, out: Out<u8>) {
        out.put_text(NVML_GSP_FIRMWARE_VERSION_BUF_SIZE, &device.gpu()?.state.driver_version)
    }

    fn nvmlDeviceGetPowerManagementLimit(device: Handle, out: Out<u32>) {
        out.put(device.sheet()?.power_management_limit)
    }

    fn nvmlDeviceGetPowerUsage(device: Handle, out: Out<u32>) {
        out.put(device.sheet()?.power_usage)
    }

    fn nvmlDeviceGetTemperature(device: Handle, _sensor: u32, out: Out<u32>) {
        device.gpu()?;
        out.put(CELSIUS)
    }

    fn nvmlDeviceGetEccMode(device: Handle, current: Out<u32>, pending: Out<u32>) {
        let modes = device.physical()?.sheet().ecc_mode;
        current.put(modes.0)?;
        pending.put(modes.1)
    }

    fn nvmlDeviceGetTotalEccErrors(device: Handle, kind: u32, _counter: u32, out: Out<u64>) {
        let errors = device.physical()?.gpu().ecc_errors;
        out.put(if kind == UNCORRECTED { errors.into() } else { 0 })
    }

    fn nvmlDeviceGetFieldValues(device: Handle, count: i32, fields: InOut<nvmlFieldValue_t>) {
        let target = device.gpu()?;
        let mut field = fields.get()?;
        if count != 1 || field.fieldId != NVML_FI_DEV_GET_GPU_RECOVERY_ACTION {
            return Err(Error::NotSupported);
        }
        field.nvmlReturn = 0;
        // 0 is no action and 1 a reset.
        field.value = nvmlValue_t { uiVal: target.gpu().needs_reset.into() };
        fields.put(field)
    }

    fn nvmlDeviceGetRemappedRows(
        device: Handle,
        correctable: Out<u32>,
        uncorrectable: Out<u32>,
        pending: Out<u32>,
        failed: Out<u32>,
    ) {
        let target = device.physical()?;
        let idle = target.sheet().remapped_rows.get()?;
        correctable.put(idle[0])?;
        uncorrectable.put(idle[1] + target.gpu().ecc_errors)?;
        pending.put(if target.gpu().remap_pending { 1 } else { idle[2] })?;
        failed.put(idle[3])
    }

    fn nvmlDeviceGetComputeMode(device: Handle, out: Out<u32>) {
        out.put(device.gpu()?.gpu().compute_mode)
    }

    fn nvmlDeviceSetComputeMode(device: Handle, mode: u32) {
        device.physical()?.change(|gpu| {
            match mode {
                DEFAULT | PROHIBITED | EXCLUSIVE_PROCESS if gpu.mig_enabled => return Err(Error::NotSupported),
                DEFAULT | PROHIBITED | EXCLUSIVE_PROCESS => {}
                _ => return Err(Error::InvalidArgument),
            }
            gpu.compute_mode = mode;
            Ok(())
        })
    }

    fn nvmlDeviceGetPersistenceMode(device: Handle, out: Out<u32>) {
        out.put(device.gpu()?.gpu().persistence_mode)
    }

    fn nvmlDeviceSetPersistenceMode(device: Handle, mode: u32) {
        device.gpu()?.change(|gpu| {
            if mode > 1 {
                return Err(Error::InvalidArgument);
            }
            gpu.set_persistence(mode == 1);
            Ok(())
        })
    }
);
