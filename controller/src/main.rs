//! `tessera-controller`: parses flags and hands over to the library.

use clap::{Parser, Subcommand};
use tessera_controller::settings::{Options, Release, Settings};
use tessera_runtime::logs::Logs;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(flatten)]
    logs: Logs,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Allocate claims and serve the webhooks.
    Serve {
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        options: Options,
    },
    /// Take Tessera out of the cluster's way before its chart is deleted. Refuses while pods hold GPUs.
    Uninstall(Release),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    arguments.logs.start()?;
    match arguments.command {
        Command::Serve { settings, options } => tessera_controller::serve_with(settings, options).await,
        Command::Uninstall(release) => tessera_controller::uninstall(release).await,
    }
}
