//! Runs the commands of docs/tutorial.md as they are written, and compares their output with what the page shows.
//!
//! Each `sh` block runs in a new shell. A `text` block shows lines that the block before it prints, in that order. In them
//! several spaces count as one, and `...` stands for any text.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use regex::Regex;

use crate::cluster;
use crate::machine::Machine;

#[derive(Debug, PartialEq)]
struct Step<'a> {
    commands: &'a str,
    shown: &'a str,
}

fn steps(page: &str) -> Result<Vec<Step<'_>>> {
    let mut steps: Vec<Step> = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match (block.split_once('\n'), steps.last_mut()) {
            (Some(("sh", commands)), _) => steps.push(Step { commands, shown: "" }),
            (Some(("text", shown)), Some(step)) if step.shown.is_empty() => step.shown = shown,
            _ => bail!("this block is neither commands nor their output, so nothing would check it: {block}"),
        }
    }
    Ok(steps)
}

fn with_single_spaces(line: &str) -> String {
    line.split_whitespace().join(" ")
}

fn compare(shown: &str, printed: &str) -> Result<()> {
    let mut lines = printed.lines().map(with_single_spaces);
    for line in shown.lines().filter(|line| !line.trim().is_empty()) {
        let pattern = Regex::new(&with_single_spaces(line).split("...").map(regex::escape).join(".*"))?;
        ensure!(
            lines.any(|printed| pattern.is_match(&printed)),
            "the page shows `{line}`, but they printed:\n{printed}"
        );
    }
    Ok(())
}

fn follow(machine: &Machine, step: &Step) -> Result<()> {
    // Not a pipe, which the cluster's processes would keep open.
    let file = tempfile::NamedTempFile::new()?;
    let output = File::options().append(true).open(&file)?;
    let mut shell = Command::new("bash");
    shell
        .args(["-euo", "pipefail", "-c", step.commands])
        .current_dir(&machine.repo)
        .env("TESSERA_STATE", &machine.state);
    let status = shell.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).status()?;
    let printed = fs::read_to_string(&file)?;
    ensure!(status.success(), "they ended with {status}:\n{printed}");
    compare(step.shown, &printed)
}

pub fn run(machine: &Machine) -> Result<()> {
    println!("== the tutorial");
    // A cluster that the developer has up is left alone.
    let mut machine = machine.clone();
    machine.state.as_mut_os_string().push("-tutorial");
    let page = fs::read_to_string(machine.repo.join("docs/tutorial.md"))?;
    let steps = steps(&page)?;
    ensure!(!steps.is_empty(), "the tutorial has no commands");
    let outcome = steps.iter().try_for_each(|step| {
        follow(&machine, step).with_context(|| format!("these commands of docs/tutorial.md:\n{}", step.commands))
    });
    if outcome.is_err() {
        cluster::keep_logs(&machine);
    }
    outcome.and(cluster::down(&machine))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_block_is_run_or_compared() {
        let page = "```sh\na\n```\nwords\n```text\nb\n```\n```sh\nc\n```\n";
        assert_eq!(steps(page).unwrap(), [Step { commands: "a\n", shown: "b\n" }, Step { commands: "c\n", shown: "" }]);
        assert!(steps("```text\nb\n```").is_err());
        assert!(steps("```bash\na\n```").is_err());
    }

    #[test]
    fn shown_lines_must_come_in_order() {
        let printed = "one  (1)\ntwo-x7   ok\nthree\n";
        assert!(compare("one (1)\n\ntwo-... ok\n", printed).is_ok());
        assert!(compare("three\none\n", printed).is_err());
        assert!(compare("two-... failed\n", printed).is_err());
    }
}
