//! The vGPU types of each model. The ids of the L4's types are stand-ins.

use crate::model::Model;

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

/// How a host offers this model's vGPUs, if it has any.
pub(crate) fn framework(model: Model) -> Option<Framework> {
    card(model).map(|card| card.framework)
}

/// How many virtual functions a host can enable on this model.
pub(crate) fn total_functions(model: Model) -> u32 {
    card(model).map_or(0, |card| card.functions)
}

/// A kind of vGPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Type {
    pub id: u32,
    /// The size of its frame buffer.
    pub gib: u32,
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

    /// The type that a guest's GPU is: the Q type that fills the card.
    pub fn of_guest(model: Model) -> Option<Self> {
        Self::all(model).find(|kind| kind.series == 'Q' && kind.max_instances() == 1)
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
        let mib = self.gib << 10;
        let most = self.max_instances();
        format!(
            "num_heads={heads}, frl_config=60, framebuffer={mib}M, max_resolution={resolution}, max_instance={most}"
        )
    }
}
