//! The log flags.

use anyhow::Context;
use clap::Args;
use tracing_subscriber::EnvFilter;

#[derive(Args)]
pub struct Logs {
    /// Which messages to log, such as `info` or `warn,tessera_controller=debug`.
    #[arg(long, global = true, default_value = "info")]
    log_level: String,
    /// Log one JSON object a line.
    #[arg(long, global = true)]
    log_json: bool,
}

impl Logs {
    /// Sends the program's messages to standard output.
    pub fn start(&self) -> anyhow::Result<()> {
        let filter = EnvFilter::try_new(&self.log_level).context("--log-level: use a level such as info or debug")?;
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
        if self.log_json {
            logs.json().init()
        } else {
            logs.init()
        }
        Ok(())
    }
}
