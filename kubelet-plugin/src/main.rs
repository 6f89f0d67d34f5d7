//! `tessera-kubelet-plugin`: parses flags and hands over to the library.

use clap::{Parser, Subcommand};
use tessera_kubelet_plugin::settings::{Host, Options, Settings};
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
    Serve {
        #[command(flatten)]
        settings: Box<Settings>,
        #[command(flatten)]
        options: Options,
    },
    /// Run the MPS daemons that the plugin asks for.
    Mps(Host),
    /// Make a CUDA context on this container's first GPU, and end.
    Smoke,
    /// Make the driver's checkpoint calls that standard input asks for. The plugin starts this itself.
    #[command(hide = true)]
    Checkpoint,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    arguments.logs.start()?;
    let outcome = match arguments.command {
        Command::Serve { settings, options } => tessera_kubelet_plugin::serve_with(*settings, options).await,
        Command::Mps(host) => tessera_kubelet_plugin::supervise_mps(host).await,
        Command::Checkpoint => tessera_kubelet_plugin::answer_checkpoint_calls(),
        Command::Smoke => {
            // `kubectl gpu doctor` shows this output, so it is no log line.
            if let Err(error) = tessera_kubelet_plugin::make_context() {
                println!("{error}");
                std::process::exit(1);
            }
            std::process::exit(0)
        }
    };
    if let Err(error) = &outcome {
        tracing::error!("{error:#}");
    }
    // Returning would wait for threads that are stuck in a hung GPU.
    std::process::exit(if outcome.is_ok() { 0 } else { 1 })
}
