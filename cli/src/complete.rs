//! Completion: scripts for shells that run `kubectl-gpu`, and the answers that kubectl asks a plugin for.

use std::time::Duration;

use clap::{Args, CommandFactory, FromArgMatches, ValueEnum};
use clap_complete::Shell;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::ResourceExt;
use kube::api::ListParams;
use tessera_api::gpunode::GpuNode;

use crate::cluster::{Connection, list};
use crate::output::print;

pub const COMMAND: &str = "__complete";
/// kubectl's codes for completing file names, and for not doing so.
const DIRECTIVES: [&str; 2] = [":0", ":4"];

#[derive(Clone, Copy, ValueEnum)]
enum Target {
    /// Save it on PATH as an executable kubectl_complete-gpu, and kubectl's own completion covers `kubectl gpu`
    Kubectl,
    Bash,
    Zsh,
    Fish,
    Powershell,
}

#[derive(Args)]
pub struct Arguments {
    #[arg(value_enum, ignore_case = true)]
    shell: Target,
}

pub fn script(arguments: &Arguments) -> anyhow::Result<()> {
    let shell = match arguments.shell {
        Target::Kubectl => return print(&format!("#!/bin/sh\nexec kubectl-gpu {COMMAND} -- \"$@\"\n")),
        Target::Bash => Shell::Bash,
        Target::Zsh => Shell::Zsh,
        Target::Fish => Shell::Fish,
        Target::Powershell => Shell::PowerShell,
    };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Arguments::command(), "kubectl-gpu", &mut script);
    print(&String::from_utf8_lossy(&script))
}

/// The names of the objects that `what` takes, which is a command or the flag `namespace`.
async fn names(what: &str, before: &[String]) -> anyhow::Result<Vec<String>> {
    let typed = std::iter::once("gpu").chain(before.iter().map(String::as_str));
    let cluster =
        Connection::from_arg_matches(&crate::Arguments::command().ignore_errors(true).try_get_matches_from(typed)?)?
            .open()
            .await?;
    match what {
        "namespace" => list(&cluster.all(), ListParams::default(), |it: Namespace| Some(it.name_any())).await,
        "why" | "top" | "suspend" | "resume" => {
            list(&cluster.scoped(), ListParams::default(), |it: Pod| Some(it.name_any())).await
        }
        _ => list(&cluster.all(), ListParams::default(), |it: GpuNode| Some(it.name_any())).await,
    }
}

/// Prints what could stand in the place of the last word.
pub async fn candidates(words: &[String]) -> anyhow::Result<()> {
    let (last, before) = words.split_last().map_or(("", words), |(last, before)| (last, before));
    let mut root = crate::Arguments::command();
    root.build();
    let command = before.iter().find_map(|word| root.find_subcommand(word));
    let flags = || command.unwrap_or(&root).get_arguments();
    let is_typed = |flag: &&clap::Arg| {
        let spellings = [flag.get_long().map(|it| format!("--{it}")), flag.get_short().map(|it| format!("-{it}"))];
        flag.get_action().takes_values() && spellings.iter().flatten().any(|it| Some(it) == before.last())
    };
    let values =
        |flag: &clap::Arg| Vec::from_iter(flag.get_possible_values().iter().map(|it| it.get_name().to_owned()));
    let ask = async |what| {
        tokio::time::timeout(Duration::from_secs(3), names(what, before))
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default()
    };
    let all = match (flags().find(is_typed), command.map(clap::Command::get_name)) {
        (Some(flag), _) if flag.get_id() == "namespace" => ask("namespace").await,
        (Some(flag), _) => values(flag),
        _ if last.starts_with('-') => flags().filter_map(|flag| Some(format!("--{}", flag.get_long()?))).collect(),
        (_, None) => root.get_subcommands().filter(|it| !it.is_hide_set()).map(|it| it.get_name().into()).collect(),
        (
            _,
            Some(
                name @ ("why" | "top" | "suspend" | "resume" | "status" | "doctor" | "cordon" | "uncordon" | "drain"
                | "release"),
            ),
        ) => ask(name).await,
        _ => flags().filter(|flag| flag.is_positional()).flat_map(values).collect(),
    };
    let matching = all.iter().map(String::as_str).filter(|it| it.starts_with(last));
    print(&String::from_iter(matching.chain([DIRECTIVES[usize::from(!all.is_empty())]]).map(|it| format!("{it}\n"))))
}
