//! Asks the driver what it has set aside for graphs.

use alloc::vec::Vec;

use super::State;
use crate::driver::Device;
use crate::holdings::{Handle, Holding, Key, NO_CONTEXT, Residence, ShareIndex, measured};
use crate::queries::{outside_capture, query};
use crate::sizes::{self, GraphMemory};

const RESERVED: u32 = 2;

declare! { CUDA:
    fn cuDeviceGetGraphMemAttribute(device: Device, attribute: u32, value: *mut u64);
}

/// An executable graph that allocates.
pub struct Executable {
    /// The context with which it goes.
    pub context: Handle,
    pub needs: Vec<(ShareIndex, GraphMemory)>,
}

/// Enters what the driver has set aside for graphs on the share, and what the executable ones will take beyond that.
pub fn read(state: &mut State, share: ShareIndex) {
    let device = state.devices.iter().find(|(_, known)| **known == Some(share)).map(|(device, _)| *device);
    // SAFETY: the driver checks the device, and the attribute is a 64-bit number.
    let ask =
        |device| outside_capture(|| query(|bytes| unsafe { cuDeviceGetGraphMemAttribute(device, RESERVED, bytes) }));
    let reserved = device.and_then(ask).unwrap_or(0);
    let needs = || state.graphs.values().flat_map(|graph| &graph.needs);
    let all = || needs().filter(|(own, _)| *own == share).map(|(_, memory)| memory);
    let passing = all().map(|memory| memory.passing).max().unwrap_or(0);
    let needed = sizes::in_blocks(all().map(|memory| memory.kept).fold(passing, u64::saturating_add));
    let to_come = measured(share, needed.saturating_sub(reserved), NO_CONTEXT);
    state.holdings.set(Key::Graphs(share), measured(share, reserved, NO_CONTEXT));
    state.holdings.set(Key::GraphsToCome(share), Holding { residence: Residence::Unmeasured, ..to_come });
}

pub fn read_all(state: &mut State) {
    for share in 0..state.shares.len() {
        if state.holdings.get(Key::Graphs(share)).is_some() {
            read(state, share);
        }
    }
}
