//! The driver's versions, and finding devices.
//!
//! A process finds only the devices that it may open and that its session began with, and indexes count only those.

use std::ffi::c_char;

use super::handle::{Handle, Kind};
use super::pointers::{In, Out};
use super::session::{is_attached, machine};
use crate::error::{Error, Result};
use crate::nodes::{visible_gpus, visible_mig_devices};
use crate::state::GpuState;
use crate::topology::Address;

fn visible() -> Result<Vec<usize>> {
    let machine = machine()?;
    Ok(visible_gpus(machine.kernel(), &*machine.snapshot()?).into_iter().filter(|index| is_attached(*index)).collect())
}

/// Gives out the first handle that `pick` finds on a visible GPU, once that GPU answers.
fn look_up(out: &Out<Handle>, pick: impl Fn(usize, &GpuState) -> Option<Handle>) -> Result<()> {
    let machine = machine()?;
    let state = machine.snapshot()?;
    let mut candidates = visible()?.into_iter();
    let handle = candidates.find_map(|index| pick(index, &state.gpus[index])).ok_or(Error::NotFound)?;
    handle.device()?;
    out.put(handle)
}

export!(
    fn nvmlSystemGetDriverVersion(out: Out<u8>, capacity: u32) {
        out.put_text(capacity, &machine()?.snapshot()?.driver_version)
    }

    fn nvmlSystemGetNVMLVersion(out: Out<u8>, capacity: u32) {
        let state = machine()?.snapshot()?;
        out.put_text(capacity, &format!("{}.{}", state.cuda_version / 1000, state.driver_version))
    }

    fn nvmlSystemGetCudaDriverVersion(out: Out<i32>) {
        out.put(machine()?.snapshot()?.cuda_version)
    }

    fn nvmlSystemGetCudaDriverVersion_v2(out: Out<i32>) {
        out.put(machine()?.snapshot()?.cuda_version)
    }

    fn nvmlDeviceGetCount_v2(out: Out<u32>) {
        out.put(visible()?.len() as u32)
    }

    fn nvmlDeviceGetHandleByIndex_v2(position: u32, out: Out<Handle>) {
        let handle = Handle::of_gpu(*visible()?.get(position as usize).ok_or(Error::InvalidArgument)?);
        handle.gpu()?;
        out.put(handle)
    }

    fn nvmlDeviceGetHandleByUUID(uuid: In<c_char>, out: Out<Handle>) {
        let uuid = uuid.text()?;
        let machine = machine()?;
        look_up(&out, |index, gpu| {
            if gpu.uuid == uuid {
                return Some(Handle::of_gpu(index));
            }
            let (_, compute) = visible_mig_devices(machine.kernel(), gpu).find(|(_, compute)| compute.uuid == uuid)?;
            Some(Handle::new(Kind::MigDevice, index, compute.serial))
        })
    }

    fn nvmlDeviceGetHandleByPciBusId_v2(bus_id: In<c_char>, out: Out<Handle>) {
        let address = Address::parse(bus_id.text()?).ok_or(Error::InvalidArgument)?;
        look_up(&out, |index, gpu| (gpu.slot.address == address).then(|| Handle::of_gpu(index)))
    }

    fn nvmlDeviceGetIndex(device: Handle, out: Out<u32>) {
        let index = device.gpu()?.index;
        out.put(visible()?.into_iter().position(|other| other == index).ok_or(Error::NoPermission)? as u32)
    }
);
