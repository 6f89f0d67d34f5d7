//! One GPU at one moment.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Call, Pace, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Owner,
    Guest,
}

/// Where a side is to be, as its record says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    /// On the GPU, with all of its processes running.
    #[default]
    Present,
    Leaving,
    /// Off the GPU. What its processes held is on record.
    Away,
    /// A guest that has lost the GPU for good.
    Ended,
    /// An intent of a later version counts as this one.
    #[serde(other)]
    Returning,
}

/// What a claim's calls of CUDA find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Open,
    /// New processes wait, and so does a call that runs out of memory.
    Crowded,
    Closed,
}

/// A process that has started CUDA.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process {
    pub pid: u32,
    pub state: State,
    /// What it holds on the GPU, or will hold once it is restored.
    pub bytes: u64,
}

/// The guest, or all the claims that own a part of the GPU.
#[derive(Clone, Debug, Default)]
pub struct Side {
    pub intent: Intent,
    /// For how long it has not been `Present`.
    pub absent_for: Duration,
    /// One for each claim that has a gate.
    pub gates: Vec<Gate>,
    pub processes: Vec<Process>,
    /// Whether a thread is in a call of CUDA.
    pub is_in_call: bool,
    /// For how long a thread has waited at the gate.
    pub waited: Option<Duration>,
    /// Whether one of its processes is on the GPU without having passed the gate.
    pub has_strays: bool,
    /// What a restore is to leave free.
    pub spare_bytes: u64,
}

/// Where the owners may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wish {
    /// On the GPU. They are busy, cannot be suspended, or have been told to resume.
    Stay,
    /// Away, if a guest wants the GPU.
    Lend,
    /// Away, guest or none.
    Suspend,
}

/// Why a guest loses the GPU for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The owner is back, and the guest may not be suspended.
    Evicted,
    /// To suspend it would keep the owner waiting for too long.
    TooSlow,
    SuspendedTooLong,
    /// One of its processes does not pass the gate.
    Stray,
    /// The driver has lost its state, or refuses to move it.
    Failed,
    /// An ordinary claim has been allocated on the GPU.
    Displaced,
    /// Its namespace or the node takes no guests any more.
    Barred,
    Rebooted,
}

/// A call that the driver has yet to answer.
#[derive(Clone, Copy, Debug)]
pub struct Underway {
    pub role: Role,
    pub pid: u32,
    pub call: Call,
    pub elapsed: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A guest is ended if the owner would otherwise wait for longer.
    pub longest_return: Duration,
    pub longest_suspension: Duration,
}

#[derive(Clone, Debug)]
pub struct Situation {
    /// `None` if no ordinary claim is on the GPU.
    pub owner: Option<Side>,
    pub guest: Option<Side>,
    pub wish: Wish,
    /// Whether the guest has agreed to be suspended, and can be.
    pub may_suspend_guest: bool,
    /// A cause to end the guest that does not show in the two sides.
    pub verdict: Option<Ending>,
    /// For how long no guest has wanted the GPU.
    pub unwanted_for: Duration,
    /// What a restore can count on.
    pub free_bytes: u64,
    /// Whether a process of neither side is on the GPU.
    pub has_strangers: bool,
    /// Whether processes that pass no gate are [taking more](crate::Growth) of the free memory.
    pub is_room_shrinking: bool,
    /// Whether a guest's process that is ending still holds memory.
    pub has_guests_remains: bool,
    pub underway: Option<Underway>,
    pub pace: Pace,
    pub limits: Limits,
}

impl Side {
    pub(crate) fn first_in(&self, state: State) -> Option<u32> {
        self.processes.iter().find(|process| process.state == state).map(|process| process.pid)
    }

    pub(crate) fn all_in(&self, states: &[State]) -> bool {
        self.processes.iter().all(|process| states.contains(&process.state))
    }

    pub fn is_closed(&self) -> bool {
        self.gates.iter().all(|gate| *gate == Gate::Closed)
    }

    /// Whether it has nothing on the GPU, and can put nothing there.
    pub fn is_off_gpu(&self) -> bool {
        self.is_still() && self.all_in(&[State::Checkpointed])
    }

    /// Whether what it has on the GPU cannot grow.
    pub(crate) fn is_still(&self) -> bool {
        // A call that finds the gate closed counts as under way for a moment, so that matters only before the lock.
        let has_stopped = self.intent == Intent::Away || !self.is_in_call;
        self.is_closed() && has_stopped && !self.has_strays && self.all_in(&[State::Locked, State::Checkpointed])
    }

    /// Its processes that are not known to be on the GPU.
    pub(crate) fn to_restore(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(|process| matches!(process.state, State::Checkpointed | State::Unknown))
    }
}
