//! Completion: scripts for shells that run `kubectl-gpu`, and the answers that kubectl asks a plugin for.

mod wanted;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::Duration;

use clap::{Args, CommandFactory, FromArgMatches, ValueEnum};
use clap_complete::Shell;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::api::ListParams;
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tessera_api::gpunode::{Gpu, GpuNode};

use self::wanted::{Completion, Wanted};
use crate::cluster::{Cluster, Connection, list};
use crate::output::{hyphenated, print};

pub const COMMAND: &str = "__complete";
/// The last line of an answer tells kubectl's script what else to do.
const COMPLETE_FILES: &str = ":0";
const ADD_A_SPACE: &str = ":4";
const ADD_NO_SPACE: &str = ":6";
const ANSWER_LIMIT: Duration = Duration::from_secs(3);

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

fn generated(shell: Shell, program: &str) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Arguments::command(), program, &mut script);
    String::from_utf8_lossy(&script).into()
}

/// clap's script for bash knows no subcommand of a program that has a hyphen in its name, so it is made for another name.
fn for_bash() -> String {
    generated(Shell::Bash, "kubectl_gpu")
        .replace(" kubectl_gpu\n", " kubectl-gpu\n")
        .replace(&format!(" {COMMAND}"), "")
}

pub fn script(arguments: &Arguments) -> anyhow::Result<()> {
    print(&match arguments.shell {
        Target::Kubectl => format!("#!/bin/sh\nexec kubectl-gpu {COMMAND} -- \"$@\"\n"),
        Target::Bash => for_bash(),
        Target::Zsh => generated(Shell::Zsh, "kubectl-gpu"),
        Target::Fish => generated(Shell::Fish, "kubectl-gpu"),
        Target::Powershell => generated(Shell::PowerShell, "kubectl-gpu"),
    })
}

/// The cluster that the flags name which have been typed so far.
async fn cluster_of(typed: &[String]) -> anyhow::Result<Cluster> {
    let words = std::iter::once("gpu").chain(typed.iter().map(String::as_str));
    let flags = crate::Arguments::command().ignore_errors(true).try_get_matches_from(words)?;
    Connection::from_arg_matches(&flags)?.open().await
}

async fn names<K>(api: Api<K>) -> anyhow::Result<Vec<String>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    list(&api, ListParams::default(), |object| Some(object.name_any())).await
}

/// The GPUs of one node, or of all.
async fn gpus(cluster: &Cluster, only: Option<&str>) -> anyhow::Result<Vec<Gpu>> {
    let of_node = |node: GpuNode| {
        if only.is_some_and(|name| name != node.name_any()) { None } else { Some(node.status?.gpus) }
    };
    Ok(list(&cluster.all(), ListParams::default(), of_node).await?.concat())
}

/// As people start to type it.
fn model_without_brand(gpu: &Gpu) -> String {
    hyphenated(&gpu.product_name).trim_start_matches("nvidia-").trim_start_matches("tesla-").into()
}

async fn look_up(wanted: &Wanted, typed: &[String]) -> anyhow::Result<Vec<String>> {
    let cluster = || cluster_of(typed);
    match wanted {
        Wanted::Words(words) => Ok(words.clone()),
        Wanted::Files => Ok(Vec::new()),
        Wanted::Namespaces => names(cluster().await?.all::<Namespace>()).await,
        Wanted::Pods => names(cluster().await?.scoped::<Pod>()).await,
        Wanted::Deployments => names(cluster().await?.scoped::<Deployment>()).await,
        Wanted::Jobs => names(cluster().await?.scoped::<Job>()).await,
        Wanted::StatefulSets => names(cluster().await?.scoped::<StatefulSet>()).await,
        Wanted::Nodes => names(cluster().await?.all::<GpuNode>()).await,
        Wanted::GpusOfNode(node) => {
            let count = gpus(&cluster().await?, Some(node)).await?.len();
            Ok((0..count).map(|number| number.to_string()).collect())
        }
        Wanted::MigProfiles => {
            let gpus = gpus(&cluster().await?, None).await?;
            let profiles = gpus.into_iter().flat_map(|gpu| gpu.mig).flat_map(|mig| mig.profiles);
            Ok(profiles.map(|profile| profile.name).collect::<BTreeSet<_>>().into_iter().collect())
        }
        Wanted::Models => {
            let gpus = gpus(&cluster().await?, None).await?;
            Ok(gpus.iter().map(model_without_brand).collect::<BTreeSet<_>>().into_iter().collect())
        }
    }
}

/// Prints what could stand in the place of the last word.
pub async fn candidates(words: &[String]) -> anyhow::Result<()> {
    let (last, typed) = words.split_last().map_or(("", words), |(last, typed)| (last, typed));
    let mut root = crate::Arguments::command();
    root.build();
    let Completion { prefix, partial, wanted } = wanted::after(&root, typed, last);
    // An error would land in the line that is being typed, so a cluster that does not answer has no names.
    let found = match tokio::time::timeout(ANSWER_LIMIT, look_up(&wanted, typed)).await {
        Ok(Ok(found)) => found,
        Ok(Err(_)) | Err(_) => Vec::new(),
    };
    let mut lines: Vec<String> = found.iter().map(|name| format!("{prefix}{name}")).collect();
    lines.retain(|candidate| candidate.starts_with(partial));
    let directive = match &lines[..] {
        _ if wanted == Wanted::Files => COMPLETE_FILES,
        [only] if only.ends_with(':') => ADD_NO_SPACE,
        _ => ADD_A_SPACE,
    };
    lines.push(directive.into());
    print(&(lines.join("\n") + "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bash_completes_the_flags_of_a_command() {
        let press_tab = r#"
            function=$(complete -p kubectl-gpu | sed 's/.* -F //; s/ .*//')
            COMP_WORDS=(kubectl-gpu usage --sin) COMP_CWORD=2
            "$function" kubectl-gpu --sin usage
            echo "${COMPREPLY[@]}""#;
        let script = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&script, for_bash() + press_tab).unwrap();
        let output = std::process::Command::new("bash").arg(script.path()).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), "--since\n", "{output:?}");
    }
}
