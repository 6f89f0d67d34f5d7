//! Subcommands, flags and positional arguments, as the programs' own `-h` shows them.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result};
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::Break;
use crate::machine::{Machine, Run};

const PROGRAMS: [&str; 3] = ["tessera-controller", "tessera-kubelet-plugin", "kubectl-gpu"];

/// By the words that start each, such as `kubectl-gpu status`.
pub type Commands = BTreeMap<String, Arguments>;
/// By name, such as `--output` or `argument 1`.
type Arguments = BTreeMap<String, Argument>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Argument {
    #[serde(skip_serializing_if = "Option::is_none")]
    short: Option<String>,
    takes: Takes,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    many: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    required: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    env: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    default: Option<String>,
    /// Empty if the help lists none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Takes {
    #[default]
    NoValue,
    Value,
    OptionalValue,
}

impl Takes {
    fn words(self) -> &'static str {
        match self {
            Takes::NoValue => "no value",
            Takes::Value => "a value",
            Takes::OptionalValue => "an optional value",
        }
    }
}

#[derive(Default)]
struct Help {
    subcommands: Vec<String>,
    arguments: Arguments,
}

/// The entries under all headings, each with its heading. A description on lines of its own is joined to its entry.
fn entries(page: &str) -> Vec<(&str, String)> {
    // A flag with no short form is indented by 6, and a description by 10.
    const DESCRIPTION_INDENT: usize = 10;
    let mut entries: Vec<(&str, String)> = Vec::new();
    let mut heading = "";
    for line in page.lines().filter(|line| !line.trim().is_empty()) {
        let words = line.trim_start();
        let indent = line.len() - words.len();
        match entries.last_mut() {
            _ if indent == 0 => heading = line,
            Some((_, entry)) if indent >= DESCRIPTION_INDENT => entry.push_str(&format!("  {words}")),
            _ => entries.push((heading, words.to_owned())),
        }
    }
    entries
}

/// What follows the label in a note such as `[default: 4]`.
fn note(entry: &str, label: &str) -> Option<String> {
    let (_, rest) = entry.split_once(&format!("[{label}: "))?;
    let end = rest.find("] [").or(rest.rfind(']'))?;
    Some(rest[..end].to_owned())
}

/// An argument with what its notes say.
fn noted(entry: &str) -> Argument {
    let values = note(entry, "possible values");
    Argument {
        // The help shows `NAME=value`, with the value that the variable has now.
        env: note(entry, "env").map(|setting| setting.chars().take_while(|&letter| letter != '=').collect()),
        default: note(entry, "default"),
        values: values.iter().flat_map(|list| list.split(", ")).map(String::from).collect(),
        ..Argument::default()
    }
}

fn parse(page: &str) -> Result<Help> {
    let flag = Regex::new(r"^(?:(?<short>-\w), )?(?<name>--?[\w-]+)(?<value> ?\[?=?<[^>]+>\S*)?")?;
    let positional = Regex::new(r"^(?<bracket>[<\[])[^>\]]+[>\]](?<many>\.\.\.)?")?;
    let usage = page.lines().find(|line| line.starts_with("Usage:")).context("it has no usage line")?;
    let mut help = Help::default();
    let mut position = 0;
    for (heading, entry) in entries(page) {
        if heading == "Commands:" {
            help.subcommands.extend(entry.split_whitespace().next().map(String::from));
        } else if let Some(found) = flag.captures(&entry) {
            let value = found.name("value").map_or("", |value| value.as_str().trim());
            let takes = match value.chars().next() {
                None => Takes::NoValue,
                Some('[') => Takes::OptionalValue,
                Some(_) => Takes::Value,
            };
            let argument = Argument {
                short: found.name("short").map(|short| short.as_str().to_owned()),
                takes,
                many: value.contains("..."),
                required: usage.split(' ').any(|word| word == &found["name"]),
                ..noted(&entry)
            };
            help.arguments.insert(found["name"].to_owned(), argument);
        } else if let Some(found) = positional.captures(&entry) {
            position += 1;
            let argument = Argument {
                takes: Takes::Value,
                many: found.name("many").is_some(),
                required: &found["bracket"] == "<",
                ..noted(&entry)
            };
            help.arguments.insert(format!("argument {position}"), argument);
        }
    }
    // The argument parser adds this one, and it takes no `-h`.
    help.subcommands.retain(|name| name != "help");
    Ok(help)
}

/// Asks each program, and each of its subcommands, for help.
pub fn read(machine: &Machine) -> Result<Commands> {
    let mut commands = Commands::new();
    let mut unasked = Vec::from(PROGRAMS.map(String::from));
    while let Some(command) = unasked.pop() {
        let words: Vec<&str> = command.split(' ').collect();
        let page = Command::new(machine.programs.join(words[0]))
            .args(&words[1..])
            .arg("-h")
            .env("NO_COLOR", "1")
            .output_of()?;
        let help = parse(&page).with_context(|| format!("reading the help of `{command}`"))?;
        unasked.extend(help.subcommands.iter().map(|name| format!("{command} {name}")));
        commands.insert(command, help.arguments);
    }
    Ok(commands)
}

/// How an argument has changed for the worse, as the ends of sentences about it.
fn changes(released: &Argument, today: &Argument) -> Vec<String> {
    let mut changes = Vec::new();
    if let Some(short) = &released.short
        && today.short != released.short
    {
        changes.push(format!("lost its short form {short}"));
    }
    if let Some(env) = &released.env
        && today.env != released.env
    {
        changes.push(format!("no longer reads {env}"));
    }
    if today.default != released.default {
        let before = released.default.as_deref().unwrap_or("none");
        let now = today.default.as_deref().unwrap_or("none");
        changes.push(format!("changed its default from {before} to {now}"));
    }
    let value_became_optional = released.takes == Takes::Value && today.takes == Takes::OptionalValue;
    if today.takes != released.takes && !value_became_optional {
        changes.push(format!("took {}, and now takes {}", released.takes.words(), today.takes.words()));
    }
    if released.many && !today.many {
        changes.push("no longer takes several values".into());
    }
    if today.required && !released.required {
        changes.push("is now required".into());
    }
    if !today.values.is_empty() {
        if released.values.is_empty() {
            changes.push(format!("now accepts only {}", today.values.join(", ")));
        }
        let lost = released.values.iter().filter(|value| !today.values.contains(value));
        changes.extend(lost.map(|value| format!("no longer accepts {value}")));
    }
    changes
}

pub fn breaks(released: &Commands, today: &Commands) -> Vec<Break> {
    let mut breaks = Vec::new();
    for (command, released_arguments) in released {
        let Some(arguments) = today.get(command) else {
            breaks.push(format!("`{command}` is gone"));
            continue;
        };
        for (name, released_argument) in released_arguments {
            let changes = match arguments.get(name) {
                Some(argument) => changes(released_argument, argument),
                None => vec!["is gone".into()],
            };
            breaks.extend(changes.iter().map(|change| format!("`{command}`: {name} {change}")));
        }
        for (name, argument) in arguments {
            if argument.required && !released_arguments.contains_key(name) {
                breaks.push(format!("`{command}`: {name} is new and required"));
            }
        }
    }
    breaks
}

#[cfg(test)]
mod tests {
    use clap::{Arg, ArgAction};

    use super::*;

    fn released() -> clap::Command {
        clap::Command::new("top")
            .arg(Arg::new("pod").num_args(1..))
            .arg(Arg::new("output").short('o').long("output").default_value("text").value_parser(["text", "json"]))
            .arg(Arg::new("home").long("home").env("COMPAT_TEST_HOME").default_value("here").help("Its [own] place"))
            .arg(Arg::new("idle").long("idle").num_args(0..=1))
            .arg(Arg::new("strict").long("strict").action(ArgAction::SetTrue))
            .after_help("Examples:\n  top --idle")
    }

    fn commands(mut command: clap::Command) -> Commands {
        Commands::from([("top".into(), parse(&command.render_help().to_string()).unwrap().arguments)])
    }

    fn breaks_of(today: clap::Command) -> Vec<Break> {
        breaks(&commands(released()), &commands(today))
    }

    #[test]
    fn each_change_of_an_argument_is_named() {
        type Change = fn(Arg) -> Arg;
        let cases: [(&str, Change, &str); 10] = [
            ("output", |flag| flag.long("format"), "--output is gone"),
            ("output", |flag| flag.short('f'), "--output lost its short form -o"),
            ("output", |flag| flag.default_value("json"), "--output changed its default from text to json"),
            ("output", |flag| flag.value_parser(["text", "yaml"]), "--output no longer accepts json"),
            ("home", |flag| flag.env("COMPAT_TEST_PLACE"), "--home no longer reads COMPAT_TEST_HOME"),
            ("home", |flag| flag.value_parser(["here"]), "--home now accepts only here"),
            ("idle", |flag| flag.num_args(1), "--idle took an optional value, and now takes a value"),
            ("strict", |flag| flag.required(true), "--strict is now required"),
            ("pod", |pod| pod.num_args(1), "argument 1 no longer takes several values"),
            ("pod", |pod| pod.required(true), "argument 1 is now required"),
        ];
        for (name, change, expected) in cases {
            assert_eq!(breaks_of(released().mut_arg(name, change)), [format!("`top`: {expected}")]);
        }
    }

    #[test]
    fn additions_and_another_layout_break_nothing() {
        let today = released()
            .next_line_help(true)
            .arg(Arg::new("new").long("new"))
            .mut_arg("strict", |flag| flag.short('s').env("COMPAT_TEST_STRICT"))
            .mut_arg("output", |flag| flag.value_parser(["text", "json", "yaml"]));
        assert_eq!(breaks_of(today), [""; 0]);
    }

    #[test]
    fn a_new_required_flag_is_a_break() {
        let today = released().arg(Arg::new("new").long("new").required(true));
        assert_eq!(breaks_of(today), ["`top`: --new is new and required"]);
    }

    #[test]
    fn subcommands_are_found_and_missed() {
        let page = clap::Command::new("gpu").subcommand(released().about("Show use")).render_help().to_string();
        assert_eq!(parse(&page).unwrap().subcommands, ["top"]);
        assert_eq!(breaks(&commands(released()), &Commands::new()), ["`top` is gone"]);
    }
}
