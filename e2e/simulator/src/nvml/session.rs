//! Initialisation, which is counted for the whole process, and what every call does first.

use std::ffi::c_char;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{event_sets, family};
use crate::error::{self, Error, Result};
use crate::machine::{Lock, Machine};
use crate::nodes::visible_gpus;

pub(super) const INIT: &str = "nvmlInit";
/// The flag with which a session has no GPU, whatever later calls of `nvmlInit` ask for.
const NO_ATTACH: u32 = 2;

struct Session {
    users: usize,
    machine: Machine,
    /// Whether each GPU was bound to the driver when the session began. One that comes later stays unknown to it.
    attached: Vec<bool>,
    /// The GPUs that it keeps open until it ends, which keeps them from being reset.
    _open_gpus: Vec<Lock>,
    _open: Lock,
}

fn session() -> MutexGuard<'static, Option<Session>> {
    static SESSION: Mutex<Option<Session>> = Mutex::new(None);
    SESSION.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn machine() -> Result<Machine> {
    session().as_ref().map(|session| session.machine.clone()).ok_or(Error::Uninitialized)
}

pub(super) fn is_attached(index: usize) -> bool {
    session().as_ref().is_some_and(|session| session.attached.get(index) == Some(&true))
}

pub(super) fn enter(function: &str) -> Result<()> {
    let machine = machine()?;
    machine.begin_call(family(function))?;
    inject_failure(&machine, family(function))
}

fn inject_failure(machine: &Machine, family: &str) -> Result<()> {
    if machine.snapshot()?.failures.get(family).is_none_or(|left| *left == 0) {
        return Ok(());
    }
    machine.update(|state| match state.failures.get_mut(family) {
        Some(left @ 1..) => {
            *left -= 1;
            Err(Error::Unknown)
        }
        _ => Ok(()),
    })?
}

fn init(flags: u32) -> Result<()> {
    let machine = machine().unwrap_or_else(|_| Machine::from_env());
    machine.snapshot().map_err(|_| Error::DriverNotLoaded)?;
    inject_failure(&machine, INIT)?;
    let open = machine.hold_session()?;
    let state = machine.snapshot()?;
    let attached = Vec::from_iter(state.gpus.iter().map(|gpu| gpu.is_on_nvidia() && flags & NO_ATTACH == 0));
    let opened = visible_gpus(machine.kernel(), &state).into_iter().filter(|index| attached[*index]);
    let gpus = opened.map(|index| machine.hold_gpu(index)).collect::<anyhow::Result<_>>()?;
    let mut session = session();
    let current = session.get_or_insert(Session { users: 0, machine, attached, _open_gpus: gpus, _open: open });
    current.users += 1;
    Ok(())
}

fn shutdown() -> Result<()> {
    let mut session = session();
    let current = session.as_mut().ok_or(Error::Uninitialized)?;
    current.users -= 1;
    if current.users == 0 {
        *session = None;
        event_sets::free_all();
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> u32 {
    error::code(init(0))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInitWithFlags(flags: u32) -> u32 {
    error::code(init(flags))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> u32 {
    error::code(shutdown())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    error::message(code).as_ptr()
}
