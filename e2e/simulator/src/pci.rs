//! The PCI functions around a GPU, and the kernel's rules for binding drivers to them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use rustix::io::{Errno, Result};

use crate::pci_function::{AUDIO_DRIVER, BRIDGE_DRIVER, Function, NVIDIA, VFIO};
use crate::state::{GpuState, State};
use crate::topology::Address;
use crate::vgpu;

/// Virtual functions are numbered on from this function of the GPU's device.
const FIRST_VIRTUAL: u32 = 4;

/// One of the PCI functions that belong to a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Gpu,
    Audio,
    Bridge,
    Virtual(u32),
}

impl Part {
    pub fn all(gpu: &GpuState) -> impl Iterator<Item = Self> {
        let mut parts = vec![Self::Gpu];
        if gpu.audio.is_some() {
            parts.push(Self::Audio);
        }
        if gpu.bridge.is_some() {
            parts.push(Self::Bridge);
        }
        parts.extend((0..gpu.functions.len() as u32).map(Self::Virtual));
        parts.into_iter()
    }

    /// The driver that lists its ids. `vfio-pci` lists none.
    const fn own_driver(self) -> &'static str {
        match self {
            Self::Gpu | Self::Virtual(_) => NVIDIA,
            Self::Audio => AUDIO_DRIVER,
            Self::Bridge => BRIDGE_DRIVER,
        }
    }

    /// Its vendor, device and class. The device ids of the audio function and the bridge are stand-ins.
    pub fn ids(self, gpu: &GpuState) -> [u32; 3] {
        let ids = gpu.sheet().pci_info.device;
        match self {
            Self::Gpu | Self::Virtual(_) => [ids & 0xffff, ids >> 16, 0x03_0200],
            Self::Audio => [ids & 0xffff, 0x1aef, 0x04_0300],
            Self::Bridge => [0x10b5, 0x8747, 0x06_0400],
        }
    }

    pub fn address(self, gpu: &GpuState) -> String {
        let Address { bus, device } = gpu.slot.address;
        let function = match self {
            Self::Gpu => 0,
            Self::Audio => 1,
            Self::Bridge => return gpu.slot.bridge().to_string(),
            Self::Virtual(index) => FIRST_VIRTUAL + index,
        };
        format!("0000:{bus:02x}:{:02x}.{}", device + function / 8, function % 8)
    }

    /// Its folder, relative to `/sys`.
    pub fn path(self, gpu: &GpuState) -> PathBuf {
        let own = gpu.slot.sysfs_path();
        let address = self.address(gpu);
        let above = own.ancestors().find(|folder| folder.ends_with(&address));
        above.map_or_else(|| own.with_file_name(&address), PathBuf::from)
    }

    /// Its IOMMU group on GPU `index`. A virtual function is alone in its group; the others share the GPU's.
    pub fn group(self, index: usize) -> u32 {
        match self {
            Self::Virtual(function) => 100 + 32 * index as u32 + function,
            _ => 10 + index as u32,
        }
    }

    pub fn binding(self, gpu: &GpuState) -> Function {
        let other = match self {
            Self::Gpu => None,
            Self::Audio => gpu.audio.clone(),
            Self::Bridge => gpu.bridge.clone(),
            Self::Virtual(index) => gpu.functions.get(index as usize).cloned(),
        };
        other.unwrap_or_else(|| Function { driver: gpu.driver.clone(), driver_override: gpu.driver_override.clone() })
    }

    pub fn edit(self, gpu: &mut GpuState, edit: impl FnOnce(&mut Function)) {
        let mut binding = self.binding(gpu);
        edit(&mut binding);
        match self {
            Self::Gpu => {
                gpu.driver = binding.driver;
                gpu.driver_override = binding.driver_override;
            }
            Self::Audio => gpu.audio = Some(binding),
            Self::Bridge => gpu.bridge = Some(binding),
            Self::Virtual(index) => gpu.functions[index as usize] = binding,
        }
    }

    /// The only driver that the bus would give it to.
    fn matching_driver(self, gpu: &GpuState) -> String {
        self.binding(gpu).driver_override.unwrap_or_else(|| self.own_driver().to_owned())
    }
}

pub(crate) fn bind(gpu: &mut GpuState, part: Part, driver: &str) -> Result<()> {
    if part.matching_driver(gpu) != driver {
        return Err(Errno::NODEV);
    }
    if part.binding(gpu).driver.is_some() {
        return Err(Errno::BUSY);
    }
    match (driver, part) {
        (VFIO, Part::Bridge) => return Err(Errno::INVAL),
        (VFIO, _) => {}
        _ if driver == part.own_driver() => {}
        _ => return Err(Errno::NODEV),
    }
    part.edit(gpu, |binding| binding.driver = Some(driver.to_owned()));
    Ok(())
}

/// Binds the matching driver if it can. As in the kernel, the caller is not told when it cannot.
pub(crate) fn probe(gpu: &mut GpuState, part: Part) {
    let _ = bind(gpu, part, &part.matching_driver(gpu));
}

/// `held` says that a program has the GPU open. Where this gives `EBUSY`, the real driver would block.
pub(crate) fn unbind(gpu: &mut GpuState, part: Part, driver: &str, held: bool) -> Result<()> {
    if part.binding(gpu).driver.as_deref() != Some(driver) {
        return Err(Errno::NODEV);
    }
    match (driver, part) {
        (NVIDIA, Part::Gpu) => {
            if held || gpu.busy || gpu.persistence || !gpu.functions.is_empty() || !gpu.vgpus.is_empty() {
                return Err(Errno::BUSY);
            }
            gpu.forget_settings();
            gpu.remap_pending = false;
            gpu.needs_reset = false;
        }
        (NVIDIA, Part::Virtual(index)) if vgpu::on_function(gpu, index).is_some() => return Err(Errno::BUSY),
        _ => {}
    }
    part.edit(gpu, |binding| binding.driver = None);
    Ok(())
}

/// What a write to `sriov_numvfs` does.
pub(crate) fn set_functions(gpu: &mut GpuState, count: u32) -> Result<()> {
    let now = gpu.functions.len() as u32;
    if count > gpu.total_functions() {
        Err(Errno::RANGE)
    } else if count == now {
        Ok(())
    } else if !gpu.is_on_nvidia() {
        Err(Errno::NOENT)
    } else if (count != 0 && now != 0) || !gpu.vgpus.is_empty() {
        Err(Errno::BUSY)
    } else {
        gpu.enable_functions(count);
        Ok(())
    }
}

/// Tells VFIO which devices it has now: functions that are bound to it or carry a vendor-specific vGPU, and mdevs.
pub(crate) fn update_vfio(state: &mut State) {
    let mut functions = BTreeMap::new();
    let mut mdevs = BTreeSet::new();
    for (index, gpu) in state.gpus.iter().enumerate() {
        let bound = Part::all(gpu).filter(|part| part.binding(gpu).driver.as_deref() == Some(VFIO));
        let active = gpu.vgpus.iter().filter(|vgpu| vgpu.uuid.is_none()).filter_map(|vgpu| vgpu.function);
        functions.extend(bound.chain(active.map(Part::Virtual)).map(|part| (part.address(gpu), part.group(index))));
        mdevs.extend(gpu.vgpus.iter().filter_map(|vgpu| vgpu.uuid.clone()));
    }
    state.vfio.renumber(functions, mdevs);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Spec, Virtualization};

    fn idle(model: &str, virtualization: Virtualization) -> GpuState {
        let mut gpu = State::new(&Spec { virtualization, ..Spec::parse("n", model).unwrap() }).gpus.remove(0);
        gpu.set_persistence(false);
        gpu
    }

    #[test]
    fn the_override_decides_which_driver_binds() {
        let mut gpu = idle("t4", Virtualization::None);
        assert_eq!(bind(&mut gpu, Part::Gpu, NVIDIA), Err(Errno::BUSY));
        assert_eq!(unbind(&mut gpu, Part::Gpu, VFIO, false), Err(Errno::NODEV));
        unbind(&mut gpu, Part::Gpu, NVIDIA, false).unwrap();
        assert_eq!(bind(&mut gpu, Part::Gpu, VFIO), Err(Errno::NODEV));
        gpu.driver_override = Some("absent".to_owned());
        probe(&mut gpu, Part::Gpu);
        assert_eq!(bind(&mut gpu, Part::Gpu, NVIDIA), Err(Errno::NODEV));
        gpu.driver_override = Some(VFIO.to_owned());
        probe(&mut gpu, Part::Gpu);
        assert_eq!(gpu.driver.as_deref(), Some(VFIO));
    }

    #[test]
    fn a_gpu_in_any_use_stays_bound() {
        let free = idle("t4", Virtualization::None);
        assert_eq!(unbind(&mut free.clone(), Part::Gpu, NVIDIA, true), Err(Errno::BUSY));
        let mut mediated = idle("t4", Virtualization::Host);
        vgpu::create(&mut mediated, None, 232, None).unwrap();
        for mut gpu in [GpuState { persistence: true, ..free }, mediated, idle("l4", Virtualization::Host)] {
            assert_eq!(unbind(&mut gpu, Part::Gpu, NVIDIA, false), Err(Errno::BUSY));
        }
    }

    #[test]
    fn settings_leave_with_the_driver_but_ampere_keeps_mig_mode() {
        for (model, kept) in [("h100", false), ("a100", true)] {
            let mut gpu = idle(model, Virtualization::None);
            gpu.reset_into(true);
            gpu.time_slice = 2;
            unbind(&mut gpu, Part::Gpu, NVIDIA, false).unwrap();
            assert_eq!((gpu.mig_enabled, gpu.time_slice), (kept, 0));
        }
    }

    #[test]
    fn the_count_of_functions_changes_only_through_zero() {
        let mut gpu = idle("l4", Virtualization::Host);
        let outcomes = [33, 8, 0, 8].map(|count| set_functions(&mut gpu, count));
        assert_eq!(outcomes, [Err(Errno::RANGE), Err(Errno::BUSY), Ok(()), Ok(())]);
    }
}
