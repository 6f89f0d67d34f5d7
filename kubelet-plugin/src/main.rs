//! `tessera-kubelet-plugin`: parses flags and hands over to the library.

use clap::{Parser, Subcommand};
use tessera_kubelet_plugin::settings::{Host, Settings};
use tracing_subscriber::EnvFilter;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    /// Which messages to log, such as `info` or `warn,tessera_kubelet_plugin=debug`.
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
    /// Publish this node's GPUs and prepare them for pods.
    Serve(Box<Settings>),
    /// Run the MPS daemons that the plugin asks for.
    Mps(Host),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let logs = tracing_subscriber::fmt().with_env_filter(EnvFilter::try_new(&arguments.log_level)?).with_ansi(false);
    if arguments.log_json {
        logs.json().init()
    } else {
        logs.init()
    }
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
