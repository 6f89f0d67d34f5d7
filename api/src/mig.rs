//! MIG geometry, as NVML reports it.
//!
//! A GPU's memory is cut into a few equal memory slices. An instance covers a run of them, and two instances can
//! coexist exactly when their [`Footprint`]s do not intersect.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One bit for each memory slice that an instance covers, and [`MEDIA`].
pub type Footprint = u16;

/// The media engines, of which a GPU has one set.
pub const MEDIA: Footprint = 1 << 15;

/// A GPU's MIG state and abilities.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Mig {
    /// Whether MIG mode is on now.
    pub enabled: bool,
    /// The kinds of instance that the GPU can hold.
    pub profiles: Vec<Profile>,
    /// Instances that Tessera did not make. It offers them as they are and never destroys them.
    pub instances: Vec<StaticInstance>,
}

/// A kind of GPU instance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Profile {
    /// NVML's profile ID.
    pub id: u32,
    /// Such as `1g.10gb`.
    pub name: String,
    pub compute_slices: u32,
    /// How many memory slices one instance covers.
    pub memory_slices: u32,
    /// The memory slices at which an instance can start.
    pub starts: Vec<u32>,
    pub max_instances: u32,
    #[serde(flatten)]
    pub capacity: Capacity,
}

/// What an instance has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Capacity {
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
    pub multiprocessors: u32,
    pub copy_engines: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg_engines: u32,
    pub ofa_engines: u32,
}

/// A GPU instance that an administrator made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct StaticInstance {
    pub profile_id: u32,
    pub start: u32,
    /// Its compute instances, each a device. There may be none.
    pub devices: Vec<MigDevice>,
}

/// A compute instance, which is what a container opens.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct MigDevice {
    /// NVML's compute instance ID.
    pub id: u32,
    pub uuid: String,
    pub compute_slices: u32,
    pub multiprocessors: u32,
}

impl Profile {
    /// The footprint of an instance at `start`.
    pub fn footprint(&self, start: u32) -> Footprint {
        let slices = (start..start.saturating_add(self.memory_slices).min(15)).fold(0, |bits, slice| bits | 1 << slice);
        // A profile with several placements that may exist only once is one that takes the media engines.
        if self.max_instances == 1 && self.starts.len() > 1 { slices | MEDIA } else { slices }
    }

    /// The name in the characters that a device name allows: `1g10gb-me` for `1g.10gb+me`.
    pub fn slug(&self) -> String {
        crate::device_id::slug(&self.name)
    }
}

impl Mig {
    /// Looks a profile up by NVML's ID.
    pub fn profile(&self, id: u32) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.id == id)
    }

    /// Everything that any instance could cover.
    pub fn extent(&self) -> Footprint {
        self.profiles.iter().flat_map(|p| p.starts.iter().map(|&start| p.footprint(start))).fold(0, |a, b| a | b)
    }

    /// What the administrator's instances cover.
    pub fn static_footprint(&self) -> Footprint {
        let of = |i: &StaticInstance| self.profile(i.profile_id).map_or(Footprint::MAX, |p| p.footprint(i.start));
        self.instances.iter().map(of).fold(0, |a, b| a | b)
    }

    /// The compute slices of the whole GPU.
    pub fn compute_slices(&self) -> u32 {
        self.profiles.iter().map(|profile| profile.compute_slices).max().unwrap_or(1).max(1)
    }
}
