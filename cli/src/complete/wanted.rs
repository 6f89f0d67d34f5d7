//! Says what can stand in the place of the word that is being typed. Nothing here does I/O.

use clap::{Arg, Command};

use crate::usage;

#[derive(Debug, PartialEq)]
pub enum Wanted {
    Words(Vec<String>),
    Files,
    Namespaces,
    Pods,
    Deployments,
    Jobs,
    StatefulSets,
    Nodes,
    GpusOfNode(String),
    MigProfiles,
    Models,
}

/// The candidates are the prefix followed by each of what is wanted, if they start with `partial`.
#[derive(Debug, PartialEq)]
pub struct Completion<'a> {
    pub prefix: &'a str,
    /// Of `--flag=value` this is the value alone, as kubectl's scripts expect.
    pub partial: &'a str,
    pub wanted: Wanted,
}

fn words(words: &[&str]) -> Wanted {
    Wanted::Words(words.iter().copied().map(String::from).collect())
}

fn flag_with_value<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().filter(|flag| flag.get_action().takes_values()).find(|flag| {
        flag.get_long().is_some_and(|long| word == format!("--{long}"))
            || flag.get_short().is_some_and(|short| word == format!("-{short}"))
    })
}

fn value_of(argument: &Arg) -> Wanted {
    match argument.get_long().unwrap_or_default() {
        "namespace" | "tessera-namespace" => Wanted::Namespaces,
        "mig" => Wanted::MigProfiles,
        "model" => Wanted::Models,
        "by" => words(&usage::Arguments::GROUPINGS),
        "since" => words(&["24h", "7d", "30d"]),
        "filename" | "kubeconfig" | "nodes" | "pods" | "placements" => Wanted::Files,
        _ => Wanted::Words(argument.get_possible_values().iter().map(|value| value.get_name().into()).collect()),
    }
}

/// The words that are neither flags nor their values. The first is the command.
fn positionals<'a>(root: &Command, typed: &'a [String]) -> Vec<&'a str> {
    let mut command = root;
    let mut positionals = Vec::new();
    let mut typed = typed.iter();
    while let Some(word) = typed.next() {
        if flag_with_value(command, word).is_some() {
            typed.next();
        } else if !word.starts_with('-') {
            if positionals.is_empty() {
                command = root.find_subcommand(word).unwrap_or(root);
            }
            positionals.push(word.as_str());
        }
    }
    positionals
}

fn workloads(kind: &str) -> Wanted {
    match kind {
        "deploy" | "deployment" | "deployments" => Wanted::Deployments,
        "job" | "jobs" => Wanted::Jobs,
        "sts" | "statefulset" | "statefulsets" => Wanted::StatefulSets,
        "po" | "pod" | "pods" => Wanted::Pods,
        _ => words(&[]),
    }
}

/// `root` must have been built, so that its commands have the global flags.
pub fn after<'a>(root: &Command, typed: &[String], partial: &'a str) -> Completion<'a> {
    let positionals = positionals(root, typed);
    let command = positionals.first().and_then(|name| root.find_subcommand(name)).unwrap_or(root);
    let whole_word = |wanted| Completion { prefix: "", partial, wanted };
    if let Some((name, value)) = partial.split_once('=')
        && let Some(flag) = flag_with_value(command, name)
    {
        return Completion { prefix: "", partial: value, wanted: value_of(flag) };
    }
    if let Some(flag) = typed.last().and_then(|word| flag_with_value(command, word)) {
        return whole_word(value_of(flag));
    }
    if partial.starts_with('-') {
        let flags = command.get_arguments().filter_map(Arg::get_long).map(|long| format!("--{long}"));
        return whole_word(Wanted::Words(flags.collect()));
    }
    if let (["why"], Some((kind, _))) = (&positionals[..], partial.split_once('/')) {
        return Completion { prefix: &partial[..=kind.len()], partial, wanted: workloads(kind) };
    }
    whole_word(match positionals[..] {
        [] => {
            let commands = root.get_subcommands().filter(|command| !command.is_hide_set());
            Wanted::Words(commands.map(|command| command.get_name().into()).collect())
        }
        ["why" | "suspend" | "resume"] | ["top", ..] => Wanted::Pods,
        ["cordon" | "uncordon" | "drain" | "release"] | ["status" | "doctor", ..] => Wanted::Nodes,
        ["cordon" | "uncordon" | "drain", node] => Wanted::GpusOfNode(node.into()),
        ["fit" | "defrag"] => Wanted::MigProfiles,
        ["lint", ..] => Wanted::Files,
        [_] => command.get_positionals().next().map_or(words(&[]), value_of),
        _ => words(&[]),
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn each_place_has_its_own_candidates() {
        let mut root = crate::Arguments::command();
        root.build();
        for (line, expected) in [
            ("usage --by ", words(&["namespace", "budget", "model", "label:"])),
            ("usage --output=h", words(&["table", "csv", "json", "yaml", "html"])),
            ("usage ", words(&[])),
            ("-n status why ", Wanted::Pods),
            ("why job/tr", Wanted::Jobs),
            ("suspend --timeout 1m ", Wanted::Pods),
            ("suspend notebook ", words(&[])),
            ("status -w node-1 ", Wanted::Nodes),
            ("drain --force node-1 ", Wanted::GpusOfNode("node-1".into())),
            ("defrag ", Wanted::MigProfiles),
            ("defrag --model ", Wanted::Models),
            ("fit -f ", Wanted::Files),
            ("completion ", words(&["kubectl", "bash", "zsh", "fish", "powershell"])),
        ] {
            let mut typed: Vec<String> = line.split(' ').map(String::from).collect();
            let partial = typed.pop().unwrap();
            assert_eq!(after(&root, &typed, &partial).wanted, expected, "{line}");
        }
    }
}
