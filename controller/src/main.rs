//! `tessera-controller`: parses flags and hands over to the library.

use clap::{Parser, Subcommand};
use tessera_controller::settings::{Release, Settings};
use tracing_subscriber::EnvFilter;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    /// Which messages to log, such as `info` or `warn,tessera_controller=debug`.
    #[arg(long, global = true, default_value = "info")]
    log_level: String,
    /// Log one JSON object a line.
    #[arg(long, global = true)]
    log_json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Allocate claims and serve the webhooks.
    Serve(Settings),
    /// Take Tessera out of the cluster's way before its chart is deleted. Refuses while pods hold GPUs.
    Uninstall(Release),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let logs = tracing_subscriber::fmt().with_env_filter(EnvFilter::try_new(&arguments.log_level)?).with_ansi(false);
    if arguments.log_json {
        logs.json().init()
    } else {
        logs.init()
    }
    match arguments.command {
        Command::Serve(settings) => tessera_controller::serve(settings).await,
        Command::Uninstall(release) => tessera_controller::uninstall(release).await,
    }
}
