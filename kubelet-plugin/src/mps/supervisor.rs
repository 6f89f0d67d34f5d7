//! Starts and stops MPS daemons on request.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};

use super::{Daemon, Request, pipes, socket};
use crate::driver::{Root, Tools};
use crate::settings::Host;

const START_LIMIT: Duration = Duration::from_secs(10);
const COMMAND_LIMIT: Duration = Duration::from_secs(5);
const MAX_REQUEST: u64 = 64 << 10;

struct Running {
    daemon: Daemon,
    child: Child,
    tools: Tools,
    /// Ends with the daemon's output, and gives its last line.
    output: Option<JoinHandle<String>>,
}

impl Drop for Running {
    /// The daemon's servers are in its process group.
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}

struct Supervisor {
    host: Host,
    daemons: Mutex<HashMap<String, Arc<Mutex<Option<Running>>>>>,
}

impl Supervisor {
    fn start(&self, daemon: Daemon) -> anyhow::Result<Running> {
        let tools = Tools::new(&Root::find(&self.host)?, &self.host.run_dir)?;
        // The folder stays when a daemon is replaced, because containers have it mounted.
        let pipes = pipes(&self.host.run_dir, &daemon.name);
        fs::create_dir_all(&pipes)?;
        for name in crate::storage::names_in(&pipes) {
            fs::remove_file(pipes.join(name))?;
        }
        let (reader, writer) = std::io::pipe()?;
        let child = (tools.mps(&pipes)?.args(["-f", "-multiuser-server"]))
            .env("CUDA_VISIBLE_DEVICES", daemon.devices.join(","))
            .env("CUDA_MPS_LOG_DIRECTORY", &pipes)
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .process_group(0)
            .spawn()
            .context("running nvidia-cuda-mps-control")?;
        let name = daemon.name.clone();
        let output = thread::spawn(move || {
            let lines = BufReader::new(reader).lines().map_while(Result::ok);
            lines.inspect(|line| tracing::debug!(daemon = name, "{line}")).last().unwrap_or_default()
        });
        let mut running = Running { daemon, child, tools, output: Some(output) };

        let start = Instant::now();
        while running.tools.tell_mps(&pipes, "get_server_list", COMMAND_LIMIT).is_err() {
            if let Some(status) = running.child.try_wait()? {
                let output = running.output.take();
                drop(running);
                bail!("the daemon ended ({status}): {}", output.and_then(|it| it.join().ok()).unwrap_or_default());
            }
            ensure!(start.elapsed() < START_LIMIT, "the daemon did not answer within {START_LIMIT:?}");
            thread::sleep(Duration::from_millis(10));
        }
        let Daemon { threads, memory, name, .. } = &running.daemon;
        let threads = threads.map(|percent| format!("set_default_active_thread_percentage {percent}"));
        let memory = memory.iter().map(|(uuid, mib)| format!("set_default_device_pinned_mem_limit {uuid} {mib}M"));
        for line in memory.chain(threads) {
            running.tools.tell_mps(&pipes, &line, COMMAND_LIMIT)?;
        }
        tracing::info!(daemon = name, "started");
        Ok(running)
    }

    fn handle(&self, request: Request) -> anyhow::Result<()> {
        let (Request::Ensure(Daemon { name, .. }) | Request::Stop(name)) = &request;
        ensure!(!name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-'), "bad daemon name");
        let slot = self.daemons.lock().entry(name.clone()).or_default().clone();
        let mut slot = slot.lock();
        match request {
            Request::Ensure(daemon) => {
                if !slot.as_mut().is_some_and(|it| it.daemon == daemon && matches!(it.child.try_wait(), Ok(None))) {
                    *slot = None;
                    *slot = Some(self.start(daemon)?);
                }
            }
            Request::Stop(name) => {
                if let Some(mut running) = slot.take() {
                    let quit = running.tools.tell_mps(&pipes(&self.host.run_dir, &name), "quit", COMMAND_LIMIT);
                    let start = Instant::now();
                    while quit.is_ok() && running.child.try_wait()?.is_none() && start.elapsed() < COMMAND_LIMIT {
                        thread::sleep(Duration::from_millis(5));
                    }
                    tracing::info!(daemon = name, "stopped");
                }
                self.daemons.lock().remove(&name);
            }
        }
        Ok(())
    }

    fn answer(&self, mut stream: UnixStream) -> anyhow::Result<()> {
        stream.set_nonblocking(false)?;
        let mut line = String::new();
        BufReader::new(&stream).take(MAX_REQUEST).read_line(&mut line)?;
        let result =
            serde_json::from_str(&line).context("reading the request").and_then(|request| self.handle(request));
        let reply = serde_json::to_string(&result.map_err(|error| format!("{error:#}")))?;
        Ok(stream.write_all(format!("{reply}\n").as_bytes())?)
    }
}

/// Serves requests for good.
pub async fn supervise(host: Host) -> anyhow::Result<()> {
    let path = socket(&host.run_dir);
    fs::create_dir_all(&host.run_dir)?;
    crate::storage::remove(&path)?;
    let listener = tokio::net::UnixListener::bind(&path).with_context(|| format!("listening on {}", path.display()))?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    let supervisor = Arc::new(Supervisor { host, daemons: Mutex::default() });
    loop {
        let (stream, supervisor) = (listener.accept().await?.0.into_std()?, supervisor.clone());
        thread::spawn(move || supervisor.answer(stream).unwrap_or_else(|error| tracing::warn!("{error:#}")));
    }
}
