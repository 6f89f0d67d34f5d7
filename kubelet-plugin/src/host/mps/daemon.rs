//! One MPS control daemon, as a child of this process.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process_group};

use super::Daemon;
use crate::host::driver::Tools;

const START_LIMIT: Duration = Duration::from_secs(10);
const COMMAND_LIMIT: Duration = Duration::from_secs(5);
/// The last driver that is known to lack `-multiuser-server`.
const LAST_SINGLE_USER_DRIVER: u32 = 550;

/// Whom a daemon's server takes as clients.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Users {
    All,
    /// Those of one user ID, while the others wait.
    OneAtATime,
}

pub struct Running {
    pub daemon: Daemon,
    child: Child,
    tools: Tools,
    pipes: PathBuf,
    /// Ends with the daemon's output, and gives its last line.
    output: Option<JoinHandle<String>>,
}

impl Drop for Running {
    /// The daemon's servers are in its process group. It may have ended by itself.
    fn drop(&mut self) {
        match kill_process_group(Pid::from_child(&self.child), Signal::KILL) {
            Ok(()) | Err(Errno::SRCH) => {}
            Err(error) => tracing::warn!(daemon = self.daemon.name, "killing it: {error}"),
        }
        if let Err(error) = self.child.wait() {
            tracing::warn!(daemon = self.daemon.name, "waiting for it to end: {error}");
        }
    }
}

impl Running {
    /// Starts a daemon for all users if the driver can, and says which kind it is.
    pub fn start(tools: &Tools, pipes: &Path, daemon: &Daemon) -> anyhow::Result<(Running, Users)> {
        let start_for = |users| Ok((Running::start_for(users, tools, pipes, daemon)?, users));
        if tools.driver_release() <= [LAST_SINGLE_USER_DRIVER, u32::MAX] {
            return start_for(Users::OneAtATime);
        }
        let first_attempt = start_for(Users::All);
        if first_attempt.is_ok() {
            return first_attempt;
        }
        // A daemon that starts only without the option does not know it. This one is only a trial, and ends at once.
        let starts_without_option = start_for(Users::OneAtATime).is_ok();
        if !starts_without_option {
            return first_attempt;
        }
        // A second failure with the option rules out chance.
        start_for(Users::All).or_else(|_: anyhow::Error| start_for(Users::OneAtATime))
    }

    fn start_for(users: Users, tools: &Tools, pipes: &Path, daemon: &Daemon) -> anyhow::Result<Running> {
        // The folder stays when a daemon is replaced, because containers have it mounted.
        for name in crate::storage::names_in(pipes) {
            fs::remove_file(pipes.join(name))?;
        }
        let mut command = tools.mps(pipes)?;
        command.arg("-f");
        if users == Users::All {
            command.arg("-multiuser-server");
        }
        if !daemon.devices.is_empty() {
            command.env("CUDA_VISIBLE_DEVICES", daemon.devices.join(","));
        }
        let (reader, writer) = std::io::pipe()?;
        command.env("CUDA_MPS_LOG_DIRECTORY", pipes).stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let child = command.process_group(0).spawn().context("running nvidia-cuda-mps-control")?;
        drop(command);
        let name = daemon.name.clone();
        let output = thread::spawn(move || {
            let mut last_line = String::new();
            for line in BufReader::new(reader).lines().map_while(Result::ok) {
                tracing::debug!(daemon = name, "{line}");
                last_line = line;
            }
            last_line
        });
        let mut running =
            Running { daemon: daemon.clone(), child, tools: tools.clone(), pipes: pipes.into(), output: Some(output) };

        let start = Instant::now();
        while running.send("get_server_list").is_err() {
            if let Some(status) = running.child.try_wait()? {
                let output = running.output.take();
                drop(running);
                bail!("the daemon ended ({status}): {}", output.and_then(|last| last.join().ok()).unwrap_or_default());
            }
            ensure!(start.elapsed() < START_LIMIT, "the daemon did not answer within {START_LIMIT:?}");
            thread::sleep(Duration::from_millis(10));
        }
        let threads = daemon.threads.map(|percent| format!("set_default_active_thread_percentage {percent}"));
        let memory =
            daemon.memory.iter().map(|(uuid, mib)| format!("set_default_device_pinned_mem_limit {uuid} {mib}M"));
        for line in memory.chain(threads) {
            running.send(&line)?;
        }
        Ok(running)
    }

    fn send(&self, line: &str) -> anyhow::Result<String> {
        self.tools.send_to_mps(&self.pipes, line, COMMAND_LIMIT)
    }

    /// Whether it still runs, with these devices and limits.
    pub fn runs_as(&mut self, daemon: &Daemon) -> bool {
        self.daemon == *daemon && matches!(self.child.try_wait(), Ok(None))
    }

    /// Asks it to end, and kills it if it does not.
    pub fn quit(mut self) -> anyhow::Result<()> {
        let is_quitting = self.send("quit").is_ok();
        let start = Instant::now();
        while is_quitting && self.child.try_wait()?.is_none() && start.elapsed() < COMMAND_LIMIT {
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}

/// Finds out whom this driver's daemons serve, by starting one that gets no client.
pub fn probe(tools: &Tools, run_dir: &Path) -> anyhow::Result<Users> {
    if tools.driver_release() <= [LAST_SINGLE_USER_DRIVER, u32::MAX] {
        return Ok(Users::OneAtATime);
    }
    let pipes = run_dir.join("mps-probe");
    fs::create_dir_all(&pipes)?;
    let (running, users) = Running::start(tools, &pipes, &Daemon { name: "probe".into(), ..Default::default() })?;
    running.quit()?;
    fs::remove_dir_all(pipes)?;
    Ok(users)
}
