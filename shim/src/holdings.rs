//! What this process holds on its shares. Nothing here calls the driver.
//!
//! Each thing that it has asked for is counted. The driver takes memory for itself too, such as for a kernel's code, and
//! that is added from measurements.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use crate::sizes::BLOCK;

/// A position among the container's shares.
pub type ShareIndex = usize;
/// A `CUcontext`, or any other handle of CUDA's.
pub type Handle = u64;
/// Stands for the context of something that outlives contexts.
pub const NO_CONTEXT: Handle = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    /// A large allocation.
    Address(u64),
    /// The small allocations in the block with this number.
    Block(u64),
    Array(Handle),
    /// Memory from `cuMemCreate`.
    Physical(Handle),
    Pool(Handle),
    Context(Handle),
    /// What the driver has set aside for graphs.
    Graphs(ShareIndex),
    /// What graphs will take beyond that when they are launched.
    GraphsToCome(ShareIndex),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residence {
    /// The driver reports it as this process's.
    Measured,
    /// It does not, as with managed memory.
    Unmeasured,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holding {
    pub share: ShareIndex,
    pub bytes: u64,
    /// The context with which it goes.
    pub context: Handle,
    pub residence: Residence,
}

/// A holding that the driver reports as this process's.
pub fn measured(share: ShareIndex, bytes: u64, context: Handle) -> Holding {
    Holding { share, bytes, context, residence: Residence::Measured }
}

#[derive(Clone, Copy, Default)]
struct Totals {
    measurable: u64,
    unmeasurable: u64,
    /// The last measurement, less what was counted as measurable then.
    correction: i64,
    /// For calls that are under way.
    reserved: u64,
}

impl Totals {
    fn of(&mut self, residence: Residence) -> &mut u64 {
        match residence {
            Residence::Measured => &mut self.measurable,
            Residence::Unmeasured => &mut self.unmeasurable,
        }
    }
}

pub struct Holdings {
    /// With how many references each has.
    by_key: BTreeMap<Key, (Holding, u32)>,
    totals: Vec<Totals>,
}

impl Holdings {
    pub fn new(shares: usize) -> Holdings {
        Holdings { by_key: BTreeMap::new(), totals: alloc::vec![Totals::default(); shares] }
    }

    /// All that the process holds on the share, or is about to.
    pub fn bytes(&self, share: ShareIndex) -> u64 {
        let Totals { measurable, unmeasurable, correction, reserved } = self.totals[share];
        measurable.saturating_add_signed(correction).saturating_add(unmeasurable).saturating_add(reserved)
    }

    pub fn get(&self, key: Key) -> Option<&Holding> {
        self.by_key.get(&key).map(|(holding, _)| holding)
    }

    /// Adds a reference to something that is held. Returns whether it is.
    pub fn retain(&mut self, key: Key) -> bool {
        self.by_key.get_mut(&key).map(|(_, references)| *references += 1).is_some()
    }

    /// Drops a reference. Returns the holding, which no longer counts, if that was the last.
    pub fn release(&mut self, key: Key) -> Option<Holding> {
        let (_, references) = self.by_key.get_mut(&key)?;
        *references -= 1;
        if *references == 0 { self.remove(key) } else { None }
    }

    /// Enters a holding with one reference, in place of any with that key.
    pub fn set(&mut self, key: Key, holding: Holding) {
        self.remove(key);
        self.by_key.insert(key, (holding, 1));
        let total = self.totals[holding.share].of(holding.residence);
        *total = total.saturating_add(holding.bytes);
    }

    pub fn remove(&mut self, key: Key) -> Option<Holding> {
        let (holding, _) = self.by_key.remove(&key)?;
        let total = self.totals[holding.share].of(holding.residence);
        *total = total.saturating_sub(holding.bytes);
        Some(holding)
    }

    /// Removes a context and all that goes with it.
    pub fn remove_context(&mut self, context: Handle) {
        let own = self.by_key.iter().filter(|(_, (holding, _))| holding.context == context);
        for key in Vec::from_iter(own.map(|(key, _)| *key)) {
            self.remove(key);
        }
    }

    /// Covers the addresses under which something is held.
    pub fn addresses(&self) -> Range<u64> {
        let ends = |first, last| {
            let mut held = self.by_key.range(first..=last).map(|(key, _)| key);
            [held.next(), held.next_back()].into_iter().flatten()
        };
        let keys = ends(Key::Address(0), Key::Address(u64::MAX)).chain(ends(Key::Block(0), Key::Block(u64::MAX)));
        let starts = keys.filter_map(|key| match key {
            Key::Address(address) => Some(*address),
            Key::Block(number) => Some(number * BLOCK),
            _ => None,
        });
        let spans = starts.map(|start| start..start.saturating_add(BLOCK));
        spans.reduce(|all, span| all.start.min(span.start)..all.end.max(span.end)).unwrap_or(0..0)
    }

    /// The first pool whose handle is greater than `after`.
    pub fn next_pool(&self, after: Handle) -> Option<(Handle, Holding)> {
        match self.by_key.range(Key::Pool(after.checked_add(1)?)..).next()? {
            (Key::Pool(pool), (holding, _)) => Some((*pool, *holding)),
            _ => None,
        }
    }

    pub fn reserve(&mut self, share: ShareIndex, bytes: u64) {
        self.totals[share].reserved += bytes;
    }

    pub fn unreserve(&mut self, share: ShareIndex, bytes: u64) {
        self.totals[share].reserved = self.totals[share].reserved.saturating_sub(bytes);
    }

    /// While a call is under way, nobody can tell whether a measurement has its memory.
    pub fn can_be_measured(&self, share: ShareIndex) -> bool {
        self.totals[share].reserved == 0
    }

    /// Takes in what the driver reports for this process. Where it reports nothing, the count stands alone.
    pub fn correct(&mut self, share: ShareIndex, measured: Option<u64>) {
        let totals = &mut self.totals[share];
        totals.correction = measured.and_then(|bytes| bytes.checked_signed_diff(totals.measurable)).unwrap_or(0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn holding(bytes: u64, context: Handle, residence: Residence) -> Holding {
        Holding { share: 0, bytes, context, residence }
    }

    #[test]
    fn a_measurement_adds_the_drivers_own_memory_and_leaves_managed_memory_counted() {
        let mut holdings = Holdings::new(1);
        holdings.set(Key::Address(1), holding(100, 7, Residence::Measured));
        holdings.set(Key::Address(2), holding(30, 7, Residence::Unmeasured));
        holdings.correct(0, Some(160));
        assert_eq!(holdings.bytes(0), 190);
        holdings.release(Key::Address(1));
        assert_eq!(holdings.bytes(0), 90);
        holdings.correct(0, None);
        assert_eq!(holdings.bytes(0), 30);
    }

    #[test]
    fn a_context_takes_its_allocations_with_it_and_leaves_the_pools() {
        let mut holdings = Holdings::new(1);
        holdings.set(Key::Context(7), holding(500, 7, Residence::Measured));
        holdings.set(Key::Address(1), holding(100, 7, Residence::Measured));
        holdings.set(Key::Pool(3), holding(32, NO_CONTEXT, Residence::Measured));
        holdings.remove_context(7);
        assert_eq!(holdings.bytes(0), 32);
        assert_eq!([0, 3].map(|after| holdings.next_pool(after).map(|(pool, _)| pool)), [Some(3), None]);
    }

    #[test]
    fn the_addresses_cover_every_allocation_and_no_handle() {
        let mut holdings = Holdings::new(1);
        let mut add = |key| {
            holdings.set(key, holding(1, 7, Residence::Measured));
            holdings.addresses()
        };
        assert!(add(Key::Array(1)).is_empty());
        assert_eq!(add(Key::Block(5)), 5 * BLOCK..6 * BLOCK);
        assert_eq!(add(Key::Address(9 * BLOCK)), 5 * BLOCK..10 * BLOCK);
        assert_eq!(add(Key::Address(2 * BLOCK)), 2 * BLOCK..10 * BLOCK);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn something_counts_for_as_long_as_it_has_a_reference(steps in prop::collection::vec((0..4u64, any::<bool>()), 0..60)) {
            let mut holdings = Holdings::new(1);
            let mut references = [0u32; 4];
            for (number, is_release) in steps {
                let key = Key::Physical(number);
                let count = &mut references[number as usize];
                if is_release {
                    prop_assert_eq!(holdings.release(key).is_some(), *count == 1);
                    *count = count.saturating_sub(1);
                } else {
                    if !holdings.retain(key) {
                        holdings.set(key, holding(1 << number, NO_CONTEXT, Residence::Measured));
                    }
                    *count += 1;
                }
                let expected: u64 = (0..4).filter(|number| references[*number] > 0).map(|number| 1 << number).sum();
                prop_assert_eq!(holdings.bytes(0), expected);
            }
        }
    }
}
