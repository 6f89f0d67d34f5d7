//! `tessera-kubelet-plugin`: parses flags and hands over to the library.

use clap::{Parser, Subcommand};
use tessera_kubelet_plugin::settings::{Host, Settings};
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
    /// Publish this node's GPUs and prepare them for pods.
    Serve(Box<Settings>),
    /// Run the MPS daemons that the plugin asks for.
    Mps(Host),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    arguments.logs.start()?;
    let outcome = match arguments.command {
        Command::Serve(settings) => tessera_kubelet_plugin::serve(*settings).await,
        Command::Mps(host) => tessera_kubelet_plugin::supervise_mps(host).await,
    };
    if let Err(error) = &outcome {
        tracing::error!("{error:#}");
    }
    // Returning would wait for threads that are stuck in a hung GPU.
    std::process::exit(i32::from(outcome.is_err()))
}
