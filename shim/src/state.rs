//! The process's shares and holdings together: decides whether more fits, and keeps the accounts up to date.

pub mod graphs;
mod meter;
pub mod pools;

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::time::Duration;

use self::graphs::Executable;
use self::meter::Meter;
use crate::driver::Device;
use crate::holdings::{Handle, Holding, Holdings, Key, ShareIndex};
use crate::share::{self, Mode, Share};
use crate::system;

/// A measurement costs as much as several allocations, so it is made seldom while much is free.
const MEASURE_EVERY: Duration = Duration::from_secs(2);
const MEASURE_WHEN_NEARLY_FULL_EVERY: Duration = Duration::from_millis(100);
const NEARLY_FULL: u64 = 1 << 30;

/// Where a context comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// From `cuCtxCreate`.
    Created,
    /// The device's primary context, or one that is derived from it.
    Primary,
}

#[derive(Clone, Copy)]
pub struct Context {
    pub device: Device,
    pub share: Option<ShareIndex>,
    pub origin: Origin,
}

pub struct State {
    pub shares: Vec<Share>,
    pub holdings: Holdings,
    pub contexts: BTreeMap<Handle, Context>,
    /// The share on each device that has been looked at, if it has one.
    pub devices: BTreeMap<Device, Option<ShareIndex>>,
    /// The pool that each device's streams take from, once that has been asked.
    pub current_pools: BTreeMap<Device, Handle>,
    /// How many allocations from pools are being taken back.
    pub refusals: u32,
    /// The memory from `cuMemCreate` that is mapped at each address.
    pub mappings: BTreeMap<u64, Handle>,
    pub graphs: BTreeMap<Handle, Executable>,
    /// The devices whose primary context a thread is making.
    pub starting: BTreeSet<Device>,
    meter: Meter,
    measured_at: Vec<Duration>,
}

impl State {
    pub fn read() -> State {
        let shares = share::read_all();
        State {
            holdings: Holdings::new(shares.len()),
            measured_at: alloc::vec![Duration::ZERO; shares.len()],
            shares,
            contexts: BTreeMap::new(),
            devices: BTreeMap::new(),
            current_pools: BTreeMap::new(),
            refusals: 0,
            mappings: BTreeMap::new(),
            graphs: BTreeMap::new(),
            starting: BTreeSet::new(),
            meter: Meter::default(),
        }
    }

    pub fn share_with_uuid(&self, uuid: u128) -> Option<ShareIndex> {
        self.shares.iter().position(|share| share.uuid == uuid)
    }

    /// The share's size, and how much of it no process holds.
    pub fn total_and_free(&mut self, share: ShareIndex) -> (u64, u64) {
        (self.shares[share].size(), self.shares[share].ceiling().saturating_sub(self.holdings.bytes(share)))
    }

    /// What was free when the process last looked at the accounts.
    pub fn last_free(&self, share: ShareIndex) -> u64 {
        self.shares[share].last_ceiling.saturating_sub(self.holdings.bytes(share))
    }

    /// Enters the holdings in the share's accounts, whether or not they fit.
    pub fn publish(&mut self, share: ShareIndex) {
        self.shares[share].hold(self.holdings.bytes(share));
    }

    /// Pools and graphs take and free memory outside the calls that are overridden, so the driver is asked what they have.
    pub fn read_pools_and_graphs(&mut self) {
        pools::read_all(self);
        graphs::read_all(self);
    }

    /// Asks the driver what the process holds.
    pub fn measure(&mut self, share: ShareIndex) {
        self.read_pools_and_graphs();
        if self.holdings.can_be_measured(share) {
            self.holdings.correct(share, self.meter.own_memory(self.shares[share].uuid));
            self.measured_at[share] = system::now();
        }
    }

    fn is_measurement_due(&self, share: ShareIndex, more: u64) -> bool {
        let is_nearly_full = self.last_free(share).saturating_sub(more) < NEARLY_FULL;
        let interval = if is_nearly_full { MEASURE_WHEN_NEARLY_FULL_EVERY } else { MEASURE_EVERY };
        system::now().saturating_sub(self.measured_at[share]) >= interval
    }

    /// Whether the holdings fit with `more` bytes. If so they are entered in the accounts.
    pub fn has_room(&mut self, share: ShareIndex, more: u64) -> bool {
        let fits =
            |state: &mut State| state.shares[share].try_to_hold(state.holdings.bytes(share).saturating_add(more));
        if self.is_measurement_due(share, more) {
            self.measure(share);
        }
        if fits(self) {
            return true;
        }
        // The driver too takes back what lies unused in a process's pools before it refuses.
        pools::trim(self, share);
        self.measure(share);
        fits(self)
    }

    /// Whether the share's processes together hold more than they may.
    pub fn is_overdrawn(&mut self, share: ShareIndex) -> bool {
        self.shares[share].mode == Mode::Enforce && self.holdings.bytes(share) > self.shares[share].ceiling()
    }

    /// Sets bytes aside for a call that is about to be made, if they fit.
    pub fn reserve(&mut self, share: ShareIndex, bytes: u64) -> bool {
        // Where nothing is refused, an absurd size must still not wrap the totals around.
        let has_room = bytes < 1 << 50 && self.has_room(share, bytes);
        if has_room {
            self.holdings.reserve(share, bytes);
        } else {
            self.publish(share);
        }
        has_room
    }

    /// Ends a reservation, and enters what the call has left in its place.
    pub fn settle(&mut self, share: ShareIndex, reserved: u64, result: Option<(Key, Holding)>) {
        self.holdings.unreserve(share, reserved);
        if let Some((key, holding)) = result {
            self.holdings.set(key, holding);
        }
        self.publish(share);
    }
}
