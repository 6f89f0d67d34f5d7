//! `kubectl-gpu`: parses flags and hands over to one module for each command.

mod budgets;
mod cluster;
mod complete;
mod cordon;
mod defrag;
mod doctor;
mod drain;
mod evict;
mod files;
mod fit;
mod heartbeats;
mod holdings;
mod lint;
mod loans;
mod manifests;
mod output;
mod release;
mod reservations;
mod simulate;
mod snapshot;
mod status;
mod suspend;
mod taint_rules;
mod top;
mod usage;
mod why;
mod world;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Shows who has which GPUs, what is free, why a pod waits and what is wasted.
#[derive(Parser)]
#[command(name = "kubectl-gpu", bin_name = "kubectl gpu", version)]
#[command(after_help = "Exit status: 0 on success, 1 if a check failed or a command did not finish, 2 on any error.")]
struct Arguments {
    #[command(flatten)]
    connection: cluster::Connection,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show each GPU with its slices and shares, their owners, and what is free
    Status(status::Arguments),
    /// Explain why a pod or a workload waits, and what to do
    Why(why::Arguments),
    /// Count how many more of a request would fit now
    Fit(fit::Arguments),
    /// Show the fewest moves that would free a request, and make them with --apply
    Defrag(defrag::Arguments),
    /// Show each pod's use against its allocation, and what idle pods could do with
    Top(top::Arguments),
    /// Report who held which GPUs over some time, how much they used, and the cost
    Usage(usage::Arguments),
    /// Move an idle pod's GPU memory to its RAM, until it calls CUDA again
    Suspend(suspend::Suspend),
    /// Give a suspended pod its GPU back, or end every loan
    Resume(suspend::Resume),
    /// Keep new work off one GPU
    Cordon(cordon::Target),
    /// Cordon one GPU and evict its pods, within their disruption budgets
    Drain(drain::Arguments),
    /// Let a GPU take work again
    Uncordon(cordon::Target),
    /// Release the GPUs of a node that are saved for waiting pods
    Release(release::Arguments),
    /// Check the cluster, Tessera and each GPU node
    Doctor(doctor::Arguments),
    /// Check manifests, with no cluster
    Lint(lint::Arguments),
    /// Place the pods of a CSV file on the nodes of another, with the controller's own allocator
    Simulate(simulate::Arguments),
    /// Print a script that completes commands
    Completion(complete::Arguments),
    #[command(name = complete::COMMAND, hide = true)]
    Complete {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<String>,
    },
}

/// Whether a command that ran to its end found things as they should be.
type Passed = bool;

async fn run(Arguments { connection, command }: Arguments) -> anyhow::Result<Passed> {
    let cluster = || connection.open();
    match command {
        Command::Status(arguments) => status::run(&cluster().await?, &arguments).await?,
        Command::Why(arguments) => why::run(&cluster().await?, &arguments).await?,
        Command::Fit(arguments) => return fit::run(&cluster().await?, &arguments).await,
        Command::Defrag(arguments) => return defrag::run(&cluster().await?, &arguments).await,
        Command::Top(arguments) => top::run(&cluster().await?, &arguments).await?,
        Command::Usage(arguments) => usage::run(&connection, &arguments).await?,
        Command::Suspend(arguments) => return suspend::suspend(&cluster().await?, &arguments).await,
        Command::Resume(arguments) => return suspend::resume(&cluster().await?, &arguments).await,
        Command::Cordon(arguments) => cordon::set(&cluster().await?, &arguments, true).await.map(drop)?,
        Command::Drain(arguments) => return drain::run(&cluster().await?, &arguments).await,
        Command::Uncordon(arguments) => cordon::set(&cluster().await?, &arguments, false).await.map(drop)?,
        Command::Release(arguments) => release::run(&cluster().await?, &arguments).await?,
        Command::Doctor(arguments) => return doctor::run(&cluster().await?, &arguments).await,
        Command::Lint(arguments) => return lint::run(&arguments),
        Command::Simulate(arguments) => simulate::run(&arguments)?,
        Command::Completion(arguments) => complete::script(&arguments)?,
        Command::Complete { words } => complete::candidates(&words).await?,
    }
    Ok(true)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Arguments::parse()).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {}", output::plain(&format!("{error:#}")));
            ExitCode::from(2)
        }
    }
}
