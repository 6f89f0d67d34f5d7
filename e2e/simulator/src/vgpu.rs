//! vGPU types, and the host driver's rules for making vGPUs, as pure functions on one GPU.
//!
//! All vGPUs on a GPU have the same frame buffer, and a virtual function carries at most one. The ids of the L4's types
//! are stand-ins.

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::model::Model;
use crate::spec::Virtualization;
use crate::state::{GpuState, uuid};

/// A vGPU on a host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vgpu {
    /// Such as `T4-4Q`, without the `GRID ` or `NVIDIA ` that the driver puts first.
    pub type_name: String,
    /// The mediated device's name. A vGPU of the vendor-specific framework has none.
    pub uuid: Option<String>,
    /// The index of its virtual function, unless it sits on the physical one.
    pub function: Option<u32>,
}

/// How a host driver offers a card's vGPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framework {
    MdevOnGpu,
    MdevOnFunctions,
    VendorVfio,
}

#[derive(Debug)]
struct Card {
    framework: Framework,
    brand: &'static str,
    board: &'static str,
    gib: u32,
    functions: u32,
    /// The id, frame buffer in GiB and series of each type.
    types: &'static [(u32, u32, char)],
}

#[rustfmt::skip]
const T4: Card = Card {
    framework: Framework::MdevOnGpu, brand: "GRID", board: "T4", gib: 16, functions: 0,
    types: &[
        (225, 1, 'A'), (226, 2, 'A'), (227, 4, 'A'), (228, 8, 'A'), (229, 16, 'A'),
        (230, 1, 'Q'), (231, 2, 'Q'), (232, 4, 'Q'), (233, 8, 'Q'), (234, 16, 'Q'),
    ],
};

#[rustfmt::skip]
const A10: Card = Card {
    framework: Framework::MdevOnFunctions, brand: "NVIDIA", board: "A10", gib: 24, functions: 32,
    types: &[(591, 2, 'Q'), (593, 4, 'Q'), (595, 8, 'Q'), (596, 12, 'Q'), (597, 24, 'Q'), (601, 4, 'A')],
};

#[rustfmt::skip]
const L4: Card = Card {
    framework: Framework::VendorVfio, brand: "NVIDIA", board: "L4", gib: 24, functions: 32,
    types: &[(911, 2, 'Q'), (913, 4, 'Q'), (915, 8, 'Q'), (916, 12, 'Q'), (917, 24, 'Q'), (921, 4, 'A')],
};

fn card(model: Model) -> Option<&'static Card> {
    match model {
        Model::T4 => Some(&T4),
        Model::A10g => Some(&A10),
        Model::L4 => Some(&L4),
        Model::H100 | Model::H200 | Model::A100 => None,
    }
}

fn hosted(gpu: &GpuState) -> Option<&'static Card> {
    card(gpu.model).filter(|_| gpu.virtualization == Virtualization::Host)
}

/// A kind of vGPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Type {
    pub id: u32,
    gib: u32,
    series: char,
    card: &'static Card,
}

impl Type {
    pub fn all(model: Model) -> impl Iterator<Item = Self> {
        let of = |card: &'static Card| card.types.iter().map(move |&(id, gib, series)| Self { id, gib, series, card });
        card(model).into_iter().flat_map(of)
    }

    pub fn with_id(id: u32) -> Option<Self> {
        Model::ALL.into_iter().flat_map(Self::all).find(|kind| kind.id == id)
    }

    /// Such as `T4-4Q`.
    pub fn short_name(self) -> String {
        format!("{}-{}{}", self.card.board, self.gib, self.series)
    }

    /// Such as `GRID T4-4Q`.
    pub fn name(self) -> String {
        format!("{} {}", self.card.brand, self.short_name())
    }

    pub fn bytes(self) -> u64 {
        u64::from(self.gib) << 30
    }

    pub fn max_instances(self) -> u32 {
        self.card.gib / self.gib
    }

    /// The text of an mdev type's `description`.
    pub fn description(self) -> String {
        let (heads, resolution) = match (self.series, self.gib) {
            ('A', _) => (1, "1280x1024"),
            (_, 1) => (4, "5120x2880"),
            _ => (4, "7680x4320"),
        };
        let (mib, most) = (self.gib << 10, self.max_instances());
        format!(
            "num_heads={heads}, frl_config=60, framebuffer={mib}M, max_resolution={resolution}, max_instance={most}"
        )
    }
}

pub(crate) fn framework(gpu: &GpuState) -> Option<Framework> {
    hosted(gpu).map(|card| card.framework)
}

/// How many virtual functions the driver can enable.
pub(crate) fn total_functions(gpu: &GpuState) -> u32 {
    hosted(gpu).map_or(0, |card| card.functions)
}

/// The types that a host offers on this GPU.
pub(crate) fn supported(gpu: &GpuState) -> impl Iterator<Item = Type> + use<> {
    hosted(gpu).map(|_| gpu.model).into_iter().flat_map(Type::all)
}

/// The type that a guest's GPU is: the Q type that fills the card.
pub(crate) fn guest_type(gpu: &GpuState) -> Option<Type> {
    let guest = gpu.virtualization == Virtualization::Guest;
    Type::all(gpu.model).find(|kind| guest && kind.series == 'Q' && kind.max_instances() == 1)
}

pub(crate) fn named(gpu: &GpuState, name: &str) -> Option<Type> {
    supported(gpu).find(|kind| kind.short_name() == name)
}

pub(crate) fn on_function(gpu: &GpuState, function: u32) -> Option<&Vgpu> {
    gpu.vgpus.iter().find(|vgpu| vgpu.function == Some(function))
}

/// The functions that vGPUs can be made on, where none is the physical one.
pub(crate) fn parents(gpu: &GpuState) -> Vec<Option<u32>> {
    match framework(gpu).filter(|_| gpu.is_on_nvidia()) {
        None => Vec::new(),
        Some(Framework::MdevOnGpu) => vec![None],
        Some(_) => (0..).zip(&gpu.functions).filter(|(_, one)| one.is_on_nvidia()).map(|(at, _)| Some(at)).collect(),
    }
}

/// How many more vGPUs of a type one of the [`parents`] can take.
pub(crate) fn available(gpu: &GpuState, parent: Option<u32>, kind: Type) -> u32 {
    let size = gpu.vgpus.first().and_then(|vgpu| named(gpu, &vgpu.type_name)).map_or(kind.gib, |first| first.gib);
    let left = if size == kind.gib { kind.max_instances().saturating_sub(gpu.vgpus.len() as u32) } else { 0 };
    parent.map_or(left, |function| left.min(on_function(gpu, function).is_none().into()))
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
    create(gpu, parent, kind.id, (framework(gpu) != Some(Framework::VendorVfio)).then_some(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Spec, State};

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
        let (plain, guest) = (gpu("t4", Virtualization::None), gpu("t4", Virtualization::Guest));
        assert_eq!(supported(&plain).chain(supported(&guest)).count(), 0);
        assert!(guest_type(&plain).is_none());
        assert_eq!(guest_type(&guest).unwrap().name(), "GRID T4-16Q");
    }
}
