//! Asks a running MPS daemon about its servers and their clients.

use std::path::PathBuf;
use std::time::Duration;

use crate::host::driver::Tools;

pub struct Control<'a> {
    pub tools: &'a Tools,
    pub pipes: PathBuf,
    /// For each command.
    pub limit: Duration,
}

impl Control<'_> {
    fn send(&self, line: &str) -> anyhow::Result<String> {
        self.tools.send_to_mps(&self.pipes, line, self.limit)
    }

    fn numbers(&self, line: &str) -> anyhow::Result<Vec<u32>> {
        Ok(self.send(line)?.lines().filter_map(|line| line.trim().parse().ok()).collect())
    }

    /// Their PIDs.
    pub fn servers(&self) -> anyhow::Result<Vec<u32>> {
        self.numbers("get_server_list")
    }

    /// Their PIDs.
    pub fn clients(&self, server: u32) -> anyhow::Result<Vec<u32>> {
        self.numbers(&format!("get_client_list {server}"))
    }

    /// Whether the server refuses new clients because one has had a fatal error. Drivers before 550 do not say.
    pub fn has_fault(&self, server: u32) -> anyhow::Result<bool> {
        Ok(self.send(&format!("get_server_status {server}"))?.split_whitespace().any(|word| word == "FAULT"))
    }

    /// Ends those of `pids` that are clients. One that is killed in the middle of a kernel can harm its neighbours.
    pub fn drain(&self, pids: &[u32]) -> anyhow::Result<()> {
        for server in self.servers()? {
            for client in self.clients(server)?.iter().filter(|pid| pids.contains(pid)) {
                if let Err(error) = self.send(&format!("terminate_client {server} {client}")) {
                    tracing::warn!("{error:#}");
                }
            }
        }
        Ok(())
    }
}
