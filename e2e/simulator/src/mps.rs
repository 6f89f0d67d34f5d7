//! What the MPS control daemon and its clients have in common.
//!
//! They talk over the socket `control` in the pipe directory. A connection carries one line of command, and then the
//! reply until it closes. A server's fault is a hidden file beside its registration, which lists the clients it harmed.

use std::fs;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::sleep;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

use crate::cuda_error::Failure;
pub use crate::environment::{devices, find_device, parse_percentage};
use crate::machine::{Machine, POLL, create_readable};
use crate::processes::{self, Role, fault_file};

/// The simulator's own command, `attach UUID UID`, with which a client joins. The reply is an [`Attachment`] in JSON.
pub const ATTACH: &str = "attach";

#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub enum Attachment {
    Granted(Grant),
    /// The server is busy with another user's clients.
    Wait,
    /// The server has a fault.
    NotReady,
    Refused(String),
}

/// A client's server, and the limits that it imposes.
#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct Grant {
    pub(crate) server: String,
    pub(crate) threads: f64,
    pub(crate) memory: Option<u64>,
}

impl Grant {
    pub fn new(server: String, threads: f64, memory: Option<u64>) -> Grant {
        Grant { server, threads, memory }
    }
}

pub fn socket_path() -> PathBuf {
    let folder = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|| "/tmp/nvidia-mps".into());
    PathBuf::from(folder).join("control")
}

/// Sends one command to the daemon and returns its reply.
pub fn send(command: &str) -> io::Result<String> {
    let mut stream = UnixStream::connect(socket_path())?;
    stream.write_all(format!("{command}\n").as_bytes())?;
    io::read_to_string(stream)
}

/// Whether the driver's daemon knows `-multiuser-server`.
pub fn has_multiuser(machine: &Machine) -> anyhow::Result<bool> {
    let state = machine.snapshot()?;
    Ok(state.driver_release() >= vec![551] && !state.conditions.no_multiuser_mps)
}

/// Joins the MPS server, or gives none if no daemon answers.
pub(crate) fn attach(device: &str) -> anyhow::Result<Option<Grant>> {
    let request = format!("{ATTACH} {device} {}", rustix::process::geteuid().as_raw());
    while let Ok(reply) = send(&request) {
        match serde_json::from_str(&reply).context(Failure::MpsConnection)? {
            Attachment::Granted(grant) => return Ok(Some(grant)),
            Attachment::Wait => sleep(POLL),
            Attachment::NotReady => bail!(Failure::MpsNotReady),
            Attachment::Refused(reason) => {
                eprintln!("gpusim: {reason}");
                bail!(Failure::MpsConnection)
            }
        }
    }
    Ok(None)
}

/// Spoils the contexts of all of the server's clients, as one client's illegal access does.
pub(crate) fn harm_clients(kernel: &Path, server: &str) -> anyhow::Result<()> {
    let role = Role::MpsClient(server.to_owned());
    let clients = processes::list(kernel)?.into_iter().filter(|process| process.context.role == role);
    let names = Vec::from_iter(clients.map(|client| client.name)).join("\n");
    // That of an earlier fault may be another user's.
    let _ = fs::remove_file(fault_file(kernel, server));
    Ok(create_readable(&fault_file(kernel, server))?.write_all(names.as_bytes())?)
}

/// Whether the server with this registration name refuses new clients.
pub fn has_fault(machine: &Machine, server: &str) -> anyhow::Result<bool> {
    let Ok(names) = fs::read_to_string(fault_file(machine.kernel(), server)) else { return Ok(false) };
    let is_any_left = names.lines().any(|name| processes::find(machine.kernel(), name).is_some());
    Ok(is_any_left || machine.snapshot()?.conditions.mps_stays_faulted)
}
