//! Starts and stops MPS daemons on request.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, ensure};
use parking_lot::Mutex;

use super::daemon::Running;
use super::{Daemon, Request, pipes, socket};
use crate::host::driver::{Root, Tools};
use crate::host::selinux;
use crate::settings::Host;

const MAX_REQUEST: u64 = 64 << 10;

struct Supervisor {
    host: Host,
    daemons: Mutex<HashMap<String, Arc<Mutex<Option<Running>>>>>,
}

impl Supervisor {
    fn start(&self, daemon: &Daemon) -> anyhow::Result<Running> {
        let root = Root::find(&self.host)?;
        let pipes = pipes(&self.host.run_dir, &daemon.name);
        fs::create_dir_all(&pipes)?;
        selinux::open_to_containers(&root, &pipes);
        let (running, users) = Running::start(&Tools::new(&root, &self.host.run_dir)?, &pipes, daemon)?;
        tracing::info!(daemon = daemon.name, ?users, "started");
        Ok(running)
    }

    fn handle(&self, request: Request) -> anyhow::Result<()> {
        let (Request::Ensure(Daemon { name, .. }) | Request::Check(Daemon { name, .. }) | Request::Stop(name)) =
            &request;
        ensure!(
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'),
            "bad daemon name"
        );
        let shared_slot = self.daemons.lock().entry(name.clone()).or_default().clone();
        let mut slot = shared_slot.lock();
        let mut runs = |daemon| slot.as_mut().is_some_and(|running| running.runs_as(daemon));
        match &request {
            Request::Check(daemon) => ensure!(runs(daemon), "it does not run"),
            Request::Ensure(daemon) => {
                if !runs(daemon) {
                    *slot = None;
                    *slot = Some(self.start(daemon)?);
                }
            }
            Request::Stop(name) => {
                if let Some(running) = slot.take() {
                    running.quit()?;
                    tracing::info!(daemon = name, "stopped");
                }
                // A request that waits for the slot may start a daemon in it, which would end with the slot.
                let mut daemons = self.daemons.lock();
                if Arc::strong_count(&shared_slot) == 2 {
                    daemons.remove(name);
                }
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
        let (stream, _) = listener.accept().await?;
        let stream = stream.into_std()?;
        let supervisor = supervisor.clone();
        thread::spawn(move || {
            if let Err(error) = supervisor.answer(stream) {
                tracing::warn!("{error:#}");
            }
        });
    }
}
