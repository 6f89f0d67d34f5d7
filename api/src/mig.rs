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

/// No GPU has more places at which an instance can start.
const MOST_PLACES: usize = 7;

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
    /// The footprint of an instance at `start`, by this profile alone. [`Mig::footprint`] knows the GPU's other rules.
    pub fn footprint(&self, start: u32) -> Footprint {
        let slices = (start..start.saturating_add(self.memory_slices).min(15)).fold(0, |bits, slice| bits | 1 << slice);
        // A profile with several placements that may exist only once is one that takes the media engines.
        if self.max_instances == 1 && self.starts.len() > 1 { slices | MEDIA } else { slices }
    }

    fn takes_all_engines(&self) -> bool {
        self.name.ends_with("+me.all")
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

    /// Where instances can start, in order, if the GPU has a profile that takes all of its media engines.
    fn places_with_engines(&self) -> Option<Vec<u32>> {
        if !self.profiles.iter().any(Profile::takes_all_engines) {
            return None;
        }
        let mut starts = Vec::from_iter(self.profiles.iter().flat_map(|profile| profile.starts.iter().copied()));
        starts.sort_unstable();
        starts.dedup();
        Some(starts)
    }

    /// The footprint of an instance of `profile` at `start`.
    ///
    /// Only a `-me` profile can stand beside a `+me.all` one. A GPU that has those gets two bits for each place at which
    /// an instance can start, in place of one for each memory slice: one for the memory there, and one for its engines.
    pub fn footprint(&self, profile: &Profile, start: u32) -> Footprint {
        let plain = profile.footprint(start);
        let Some(places) = self.places_with_engines() else { return plain };
        let bits = |covers: &dyn Fn(u32) -> bool| {
            let covered = places.iter().enumerate().filter(|(_, place)| covers(**place));
            covered.fold(0, |bits: Footprint, (position, _)| bits | 1 << position.min(MOST_PLACES - 1))
        };
        let memory = bits(&|place| (start..start.saturating_add(profile.memory_slices)).contains(&place));
        let engines = if profile.takes_all_engines() {
            bits(&|_| true)
        } else if profile.name.ends_with("-me") {
            0
        } else {
            memory
        };
        memory | engines << MOST_PLACES | plain & MEDIA
    }

    /// What the bit at this position of a footprint stands for.
    pub(crate) fn name_of_bit(&self, position: usize) -> String {
        match self.places_with_engines() {
            _ if 1 << position == MEDIA => "media-engines".into(),
            Some(_) if position >= MOST_PLACES => format!("media-engines-{}", position - MOST_PLACES),
            _ => format!("memory-slice-{position}"),
        }
    }

    /// Everything that any instance could cover.
    pub fn extent(&self) -> Footprint {
        let mut extent = 0;
        for profile in &self.profiles {
            for &start in &profile.starts {
                extent |= self.footprint(profile, start);
            }
        }
        extent
    }

    /// What the administrator's instances cover.
    pub fn static_footprint(&self) -> Footprint {
        let mut covered = 0;
        for instance in &self.instances {
            covered |= match self.profile(instance.profile_id) {
                Some(profile) => self.footprint(profile, instance.start),
                None => Footprint::MAX,
            };
        }
        covered
    }

    /// The compute slices of the whole GPU.
    pub fn compute_slices(&self) -> u32 {
        self.profiles.iter().map(|profile| profile.compute_slices).max().unwrap_or(1).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_profile_without_media_engines_fits_beside_one_with_all() {
        let profile = |(name, memory_slices, max_instances): (&str, u32, u32)| Profile {
            name: name.into(),
            memory_slices,
            starts: (0..12).step_by(memory_slices as usize).collect(),
            max_instances,
            ..Default::default()
        };
        let profiles =
            [("1g", 3, 4), ("1g+me", 3, 1), ("1g+gfx", 3, 4), ("1g-me", 3, 4), ("1g+me.all", 3, 1), ("2g-me", 6, 2)];
        let mig = Mig { profiles: profiles.map(profile).into(), ..Default::default() };
        let placed =
            || mig.profiles.iter().flat_map(|profile| profile.starts.iter().map(move |start| (profile, *start)));
        for ((one, start), (other, other_start)) in placed().flat_map(|one| placed().map(move |other| (one, other))) {
            let overlap = start < other_start + other.memory_slices && other_start < start + one.memory_slices;
            let starves =
                |taker: &Profile, victim: &Profile| taker.name == "1g+me.all" && !victim.name.ends_with("-me");
            let are_both_single = one.max_instances == 1 && other.max_instances == 1;
            assert_eq!(
                mig.footprint(one, start) & mig.footprint(other, other_start) != 0,
                overlap || starves(one, other) || starves(other, one) || are_both_single,
                "{} at {start} and {} at {other_start}",
                one.name,
                other.name
            );
        }
    }
}
