//! The host driver's rules for making vGPUs, as pure functions on one GPU.
//!
//! All vGPUs on a GPU have the same frame buffer, and a virtual function carries at most one.

use rustix::io::{Errno, Result};

use crate::state::{GpuState, Vgpu, uuid};
use crate::vgpu_types::{self, Framework, Type};

pub(crate) fn framework(gpu: &GpuState) -> Option<Framework> {
    gpu.hosted_model().and_then(vgpu_types::framework)
}

/// The types that a host offers on this GPU.
pub(crate) fn supported(gpu: &GpuState) -> impl Iterator<Item = Type> + use<> {
    gpu.hosted_model().into_iter().flat_map(Type::all)
}

pub(crate) fn named(gpu: &GpuState, name: &str) -> Option<Type> {
    supported(gpu).find(|kind| kind.short_name() == name)
}

pub(crate) fn on_function(gpu: &GpuState, function: u32) -> Option<&Vgpu> {
    gpu.vgpus.iter().find(|vgpu| vgpu.function == Some(function))
}

/// The functions that vGPUs can be made on, where `None` is the physical one.
pub(crate) fn parents(gpu: &GpuState) -> Vec<Option<u32>> {
    if !gpu.is_on_nvidia() {
        return Vec::new();
    }
    match framework(gpu) {
        None => Vec::new(),
        Some(Framework::MdevOnGpu) => vec![None],
        Some(_) => {
            let bound = (0..).zip(&gpu.functions).filter(|(_, function)| function.is_on_nvidia());
            bound.map(|(index, _)| Some(index)).collect()
        }
    }
}

/// How many more vGPUs of a type one of the [`parents`] can take.
pub(crate) fn available(gpu: &GpuState, parent: Option<u32>, kind: Type) -> u32 {
    let size = gpu.vgpus.first().and_then(|vgpu| named(gpu, &vgpu.type_name)).map_or(kind.gib, |first| first.gib);
    let left = if size == kind.gib { kind.max_instances().saturating_sub(gpu.vgpus.len() as u32) } else { 0 };
    match parent {
        None => left,
        Some(function) if on_function(gpu, function).is_some() => 0,
        Some(_) => left.min(1),
    }
}

pub(crate) fn create(gpu: &mut GpuState, parent: Option<u32>, id: u32, uuid: Option<String>) -> Result<()> {
    let kind = supported(gpu).find(|kind| kind.id == id && available(gpu, parent, *kind) > 0).ok_or(Errno::INVAL)?;
    gpu.vgpus.push(Vgpu { type_name: kind.short_name(), uuid, function: parent });
    Ok(())
}

/// Makes a vGPU on the first function with room for it.
pub(crate) fn create_anywhere(gpu: &mut GpuState, kind: Type) -> Result<()> {
    let parent = parents(gpu).into_iter().find(|parent| available(gpu, *parent, kind) > 0).ok_or(Errno::NOSPC)?;
    gpu.serial += 1;
    let name = uuid("", &format!("{}/{}", gpu.uuid, gpu.serial)).split_off(1);
    let is_mdev = framework(gpu) != Some(Framework::VendorVfio);
    create(gpu, parent, kind.id, if is_mdev { Some(name) } else { None })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Spec, State, Virtualization};

    fn gpu(model: &str, virtualization: Virtualization) -> GpuState {
        State::new(&Spec { virtualization, ..Spec::parse("n", model).unwrap() }).gpus.remove(0)
    }

    #[test]
    fn series_mix_but_sizes_do_not() {
        let mut gpu = gpu("t4", Virtualization::Host);
        let kinds = ["T4-4Q", "T4-4A", "T4-2Q"].map(|name| named(&gpu, name).unwrap());
        assert_eq!(kinds.map(|kind| available(&gpu, None, kind)), [4, 4, 8]);
        create_anywhere(&mut gpu, kinds[0]).unwrap();
        assert_eq!(kinds.map(|kind| available(&gpu, None, kind)), [3, 3, 0]);
    }

    #[test]
    fn a_function_takes_one_vgpu_until_the_card_is_full() {
        for (model, name, mdev) in [("a10g", "A10-8Q", true), ("l4", "L4-8Q", false)] {
            let mut gpu = gpu(model, Virtualization::Host);
            let kind = named(&gpu, name).unwrap();
            assert_eq!([(); 4].map(|()| create_anywhere(&mut gpu, kind).is_ok()), [true, true, true, false]);
            let made: Vec<_> = gpu.vgpus.iter().map(|vgpu| (vgpu.function, vgpu.uuid.is_some())).collect();
            assert_eq!(made, [0, 1, 2].map(|function| (Some(function), mdev)));
        }
    }

    #[test]
    fn only_a_host_offers_types_and_only_a_guest_is_one() {
        let plain = gpu("t4", Virtualization::None);
        let guest = gpu("t4", Virtualization::Guest);
        assert_eq!(supported(&plain).chain(supported(&guest)).count(), 0);
        assert!(plain.guest_type().is_none());
        assert_eq!(guest.guest_type().unwrap().name(), "GRID T4-16Q");
    }
}
