//! What `cuInit` does, and what every other call of the program's passes through.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};

use super::checkpoint;
use super::driver::{self, Driver};
use crate::cuda_error::{self, Failure};
use crate::state::Fabric;
use crate::topology::Peer;
use crate::{Machine, environment, processes};

/// The process that called `cuInit`, or 0. The child of a `fork` finds its parent here.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub fn start() -> Result<()> {
    ensure!([0, std::process::id()].contains(&OWNER.load(Ordering::SeqCst)), Failure::NotInitialized);
    let machine = Machine::from_env();
    let devices = environment::devices(&machine)?;
    let state = machine.snapshot()?;
    let is_on_switch =
        |uuid: &String| processes::locate(&state, uuid).is_some_and(|(gpu, _)| gpu.slot.nvlink == Some(Peer::Switch));
    ensure!(state.conditions.fabric == Fabric::Up || !devices.iter().any(is_on_switch), Failure::SystemNotReady);
    let earlier_owner = OWNER.swap(std::process::id(), Ordering::SeqCst);
    if earlier_owner == 0 {
        checkpoint::listen(machine.kernel())?;
    }
    driver::initialize(machine, devices);
    Ok(())
}

/// Makes the program's call of the function with this name.
pub fn enter(name: &str, call: impl FnOnce(&mut Driver) -> Result<()>) -> u32 {
    if OWNER.load(Ordering::SeqCst) != std::process::id() {
        return Failure::NotInitialized as u32;
    }
    let _running = checkpoint::wait_until_running(name);
    cuda_error::code(driver::with(call))
}
