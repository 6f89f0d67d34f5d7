//! Which parts of one GPU can be in use together.
//!
//! The allocator, the ledger's webhook and the plugin all ask [`Usage::admits`], so they cannot disagree.

use crate::device_id::{Part, Share, Strategy};
use crate::gpunode::{Gpu, Use};
use crate::mig::Footprint;
use crate::vgpu::{MAX_SLOTS, VgpuType};

/// The most shares on one GPU: an MPS server takes no more clients.
pub const MAX_SHARES: u8 = 48;

/// What is taken of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Usage {
    /// By a container, or passed through.
    pub whole: bool,
    /// What slices made on demand cover.
    pub slices: Footprint,
    /// Their compute slices.
    pub compute_slices: u8,
    /// One bit for each of the administrator's MIG devices: eight for each memory slice at which one may start.
    pub statics: u64,
    pub shares: u8,
    pub share_mib: u32,
    pub share_compute: u32,
    /// The strategy of the shares, if there are any.
    pub strategy: Strategy,
    /// One bit for each slot that has a vGPU.
    pub vgpus: u64,
    /// The memory of each of those.
    pub vgpu_mib: u32,
}

fn static_bit(start: u32, compute: u32) -> u64 {
    1 << ((start % 8) * 8 + compute % 8)
}

fn slot_bit(slot: u32) -> u64 {
    1 << (slot % MAX_SLOTS)
}

/// A profile that the GPU does not list is taken to cover everything.
fn footprint(gpu: &Gpu, profile: u32, start: u32) -> Footprint {
    gpu.mig.as_ref().and_then(|mig| Some(mig.footprint(mig.profile(profile)?, start))).unwrap_or(Footprint::MAX)
}

impl Usage {
    /// The usage of `gpu` by `parts`, whether or not they fit together.
    pub fn of(gpu: &Gpu, parts: impl IntoIterator<Item = Part>) -> Usage {
        parts.into_iter().fold(Usage::default(), |usage, part| usage.with(gpu, part))
    }

    /// Whether nothing is taken.
    pub fn is_free(&self) -> bool {
        !self.whole && self.slices == 0 && self.statics == 0 && self.shares == 0 && self.vgpus == 0
    }

    /// Whether `part` fits beside what is taken.
    pub fn admits(&self, gpu: &Gpu, part: Part) -> bool {
        match part {
            Part::Whole | Part::Vfio => self.is_free(),
            Part::Slice { profile, start } => self.admits_slice(footprint(gpu, profile, start)),
            Part::Static { profile, start, compute } => {
                self.admits_slice(footprint(gpu, profile, start)) && self.statics & static_bit(start, compute) == 0
            }
            Part::Share(share) => self.room_for_shares(gpu.usable_mib, share) > 0,
            Part::Vgpu { kind, slot } => {
                let alike =
                    |vgpu: &VgpuType| vgpu.memory_mib == self.vgpu_mib && self.vgpus.count_ones() < vgpu.max_instances;
                let only_vgpus = Usage { vgpus: 0, ..*self }.is_free();
                only_vgpus
                    && self.vgpus & slot_bit(slot) == 0
                    && (self.vgpus == 0 || gpu.vgpu_type(kind).is_some_and(alike))
            }
        }
    }

    /// Whether a guest may stand beside what these owners have taken. Only one may, and nothing else fits until it has gone.
    pub fn admits_guest(&self, gpu: &Gpu) -> bool {
        let is_time_sliced = self.shares > 0 && self.strategy == Strategy::TimeSlicing;
        (self.whole || is_time_sliced) && gpu.uses.contains(&Use::TimeSlicing)
    }

    /// Whether a slice with this footprint fits.
    pub fn admits_slice(&self, footprint: Footprint) -> bool {
        !self.whole && self.shares == 0 && self.vgpus == 0 && self.slices & footprint == 0
    }

    /// How many more such shares fit on a GPU with `usable_mib`.
    pub fn room_for_shares(&self, usable_mib: u32, share: Share) -> u32 {
        if !(Usage { shares: 0, ..*self }).is_free() || (self.shares > 0 && self.strategy != share.strategy) {
            return 0;
        }
        let by_memory = usable_mib.saturating_sub(self.share_mib) / share.memory_mib.max(1);
        let by_compute = 100u32.saturating_sub(self.share_compute).checked_div(share.compute).unwrap_or(u32::MAX);
        by_memory.min(by_compute).min(MAX_SHARES.saturating_sub(self.shares).into())
    }

    /// The usage with `part` taken too.
    #[must_use]
    pub fn with(mut self, gpu: &Gpu, part: Part) -> Usage {
        match part {
            Part::Whole | Part::Vfio => self.whole = true,
            Part::Slice { profile, start } => {
                self.slices |= footprint(gpu, profile, start);
                let profile = gpu.mig.as_ref().and_then(|mig| mig.profile(profile));
                let compute = profile.map_or(0, |profile| profile.compute_slices);
                self.compute_slices = self.compute_slices.saturating_add(compute as u8);
            }
            Part::Static { start, compute, .. } => self.statics |= static_bit(start, compute),
            Part::Share(share) => {
                self.shares = self.shares.saturating_add(1);
                self.share_mib = self.share_mib.saturating_add(share.memory_mib);
                self.share_compute = self.share_compute.saturating_add(share.compute);
                self.strategy = share.strategy;
            }
            Part::Vgpu { kind, slot } => {
                self.vgpus |= slot_bit(slot);
                self.vgpu_mib = gpu.vgpu_type(kind).map_or(gpu.memory_mib, |vgpu| vgpu.memory_mib);
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures;

    fn fits(parts: &[Part]) -> bool {
        let gpu = &fixtures::every_kind().gpus[0];
        let (last, earlier) = parts.split_last().unwrap();
        Usage::of(gpu, earlier.iter().copied()).admits(gpu, *last)
    }

    fn share(strategy: Strategy, memory_mib: u32, compute: u32) -> Part {
        Part::Share(Share { strategy, memory_mib, compute })
    }

    #[test]
    fn slices_fit_unless_they_overlap_or_both_take_the_media_engines() {
        let slice = |profile, start| Part::Slice { profile, start };
        assert!(fits(&[slice(5, 0), slice(9, 4)]));
        assert!(!fits(&[slice(9, 4), slice(19, 6)]));
        assert!(fits(&[slice(20, 0), slice(19, 1)]));
        assert!(!fits(&[slice(20, 0), slice(20, 1)]));
        assert!(!fits(&[slice(19, 0), Part::Whole]));
        assert!(!fits(&[Part::Whole, slice(19, 0)]));
    }

    #[test]
    fn vgpus_of_one_size_fit_together_and_beside_nothing_else() {
        let vgpu = |kind, slot| Part::Vgpu { kind, slot };
        assert!(fits(&[vgpu(1, 0), vgpu(2, 1)]));
        assert!(!fits(&[vgpu(1, 0), vgpu(2, 0)]) && !fits(&[vgpu(1, 0), vgpu(3, 1)]));
        assert!(!fits(&[vgpu(3, 0), vgpu(3, 1), vgpu(3, 2)]));
        for other in [Part::Whole, Part::Vfio, Part::Slice { profile: 19, start: 0 }, share(Strategy::Mps, 1, 0)] {
            for vm in [vgpu(1, 0), Part::Vfio] {
                assert!(!fits(&[vm, other]) && !fits(&[other, vm]), "{vm:?} {other:?}");
            }
        }
    }

    #[test]
    fn shares_fit_within_memory_and_compute_under_one_strategy() {
        use Strategy::{Mps, TimeSlicing};
        assert!(fits(&[share(Mps, 30720, 50), share(Mps, 30720, 50)]));
        assert!(!fits(&[share(Mps, 40960, 0), share(Mps, 40960, 0)]));
        assert!(!fits(&[share(Mps, 1, 60), share(Mps, 1, 50)]));
        assert!(!fits(&[share(Mps, 1, 0), share(TimeSlicing, 1, 0)]));
        assert!(!fits(&[share(Mps, 1, 0), Part::Slice { profile: 19, start: 0 }]));
        assert!(!fits(&[share(Mps, 1, 0); MAX_SHARES as usize + 1]));
    }
}
