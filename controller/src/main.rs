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
        settings: Box<Settings>,
        #[command(flatten)]
        options: Options,
    },
    /// Take Tessera out of the cluster's way before its chart is deleted. Refuses while pods hold GPUs.
    Uninstall {
        #[command(flatten)]
        release: Release,
        /// The command that makes the release usable again after a refusal.
        #[arg(long, env = "TESSERA_WAY_BACK", value_name = "COMMAND")]
        way_back: Option<String>,
    },
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    arguments.logs.start()?;
    match arguments.command {
        Command::Serve { settings, options } => tessera_controller::serve_with(*settings, options).await,
        Command::Uninstall { release, way_back } => match (tessera_controller::uninstall(release).await, way_back) {
            (Err(error), Some(command)) => anyhow::bail!(
                "{error:#}\nHelm now counts the release as uninstalling, and will not upgrade it. To keep it, run `{command}`."
            ),
            (result, _) => result,
        },
    }
}
