//! MPS daemons.
//!
//! They are children of a supervisor in a DaemonSet of its own, so they outlive the plugin. The supervisor keeps no
//! state: the plugin asks again for every daemon that it needs. It may be older than the plugin, so the protocol
//! (one JSON line each way on a Unix socket) may only gain optional fields, and requests whose refusal does no harm.

mod control;
mod daemon;
mod supervisor;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::{Deserialize, Serialize};

pub use self::control::Control;
pub use self::daemon::{Users, probe};
pub use self::supervisor::supervise;

/// Where a container finds its daemon.
pub const CONTAINER_PIPES: &str = "/run/tessera/mps";

/// What the driver's MPS can do.
#[derive(Clone, Copy, PartialEq)]
pub enum MpsSupport {
    Absent,
    /// Pods with different user IDs would wait for each other, so it serves no shares.
    SingleUser,
    Full,
}

/// One daemon.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Daemon {
    pub name: String,
    /// The UUIDs of its GPUs or MIG devices.
    pub devices: Vec<String>,
    /// The percentage of threads that a client may use.
    pub threads: Option<u32>,
    /// The MiB that a client may use, by UUID.
    pub memory: Vec<(String, u32)>,
}

#[derive(Serialize, Deserialize)]
enum Request {
    Ensure(Daemon),
    Stop(String),
    /// Succeeds if the daemon runs as described.
    Check(Daemon),
}

fn socket(run_dir: &Path) -> PathBuf {
    run_dir.join("mps.sock")
}

/// The folder with a daemon's sockets.
pub fn pipes(run_dir: &Path, name: &str) -> PathBuf {
    run_dir.join("mps").join(name)
}

fn ask(mut stream: UnixStream, request: &Request) -> anyhow::Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(20)))?;
    stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line).context("waiting for the MPS supervisor")?;
    serde_json::from_str::<Result<(), String>>(&line)
        .context("the MPS supervisor ended")?
        .map_err(|error| anyhow!(error))
}

/// Returns once the daemon answers.
pub fn ensure(run_dir: &Path, daemon: Daemon) -> anyhow::Result<()> {
    let stream = UnixStream::connect(socket(run_dir)).context("the tessera-mps pod of this node is not running")?;
    ask(stream, &Request::Ensure(daemon))
}

/// Whether the daemon is known to run. The supervisor of version 0.1 does not say.
pub fn is_running(run_dir: &Path, daemon: Daemon) -> bool {
    UnixStream::connect(socket(run_dir)).is_ok_and(|stream| ask(stream, &Request::Check(daemon)).is_ok())
}

/// Returns once the daemon is gone. Its folder stays, for the containers that have it mounted.
pub fn stop_for_restart(run_dir: &Path, name: &str) -> anyhow::Result<()> {
    // Daemons end with their supervisor's container.
    UnixStream::connect(socket(run_dir)).map_or(Ok(()), |stream| ask(stream, &Request::Stop(name.into())))
}

/// Returns once the daemon and its folder are gone.
pub fn stop(run_dir: &Path, name: &str) -> anyhow::Result<()> {
    stop_for_restart(run_dir, name)?;
    match std::fs::remove_dir_all(pipes(run_dir, name)) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error).context("removing the MPS sockets"),
        _ => Ok(()),
    }
}

/// Stops the daemons whose names start with `prefix`.
pub fn stop_all(run_dir: &Path, prefix: &str) -> anyhow::Result<()> {
    let names = crate::storage::names_in(&pipes(run_dir, ""));
    for name in names.iter().filter(|name| name.starts_with(prefix)) {
        stop(run_dir, name)?;
    }
    Ok(())
}
