//! `nvidia-cuda-mps-server`, the process that holds the context which MPS clients share.
//!
//! The control daemon starts it with the UUIDs to serve. It answers with one line, the name of its registration or the
//! reason that it has none, and lives until its standard input closes, so it never outlasts the daemon.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context as _, anyhow};
use tessera_simulator::Machine;
use tessera_simulator::processes::{Context, Registration, Role};

pub const PROGRAM: &str = "nvidia-cuda-mps-server";

/// What the server itself takes on each device.
const MEMORY: u64 = 30 << 20;

pub fn run(devices: &[&str]) -> anyhow::Result<()> {
    let devices = devices.iter().map(ToString::to_string).collect();
    let registration = Registration::new(
        &Machine::from_env(),
        Context { devices, memory: MEMORY, utilization: 0, role: Role::MpsServer },
    );
    let answer = registration.as_ref().map(Registration::name).map_err(|error| format!("{error:#}"));
    println!("{}", serde_json::to_string(&answer)?);
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

/// A server as its daemon holds it. Dropping this ends the server.
pub struct ServerProcess {
    child: Child,
    /// The name of its registration.
    pub name: String,
}

impl ServerProcess {
    pub fn start(devices: &[String]) -> anyhow::Result<Self> {
        // The real daemon too finds its server through PATH.
        let mut command = Command::new(PROGRAM);
        command.args(devices).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut server = Self { child: command.spawn().context("start the MPS server")?, name: String::new() };
        let mut line = String::new();
        BufReader::new(server.child.stdout.take().context("the MPS server has no output")?).read_line(&mut line)?;
        let answer: Result<String, String> = serde_json::from_str(&line).context("the MPS server gave no answer")?;
        server.name = answer.map_err(|reason| anyhow!(reason))?;
        Ok(server)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
