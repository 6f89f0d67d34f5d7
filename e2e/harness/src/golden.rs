//! Golden files: transcripts of commands, in `e2e/golden`. With `TESSERA_UPDATE_GOLDEN=1` they are rewritten.

use std::fs;

use anyhow::{Result, ensure};
use regex::Regex;

use crate::cluster::Cluster;

/// What differs from run to run, and what stands for it.
const VARYING: [(&str, &str); 5] = [
    (r"idle \d+[sm] *", "idle 0s  "),
    (r"STATE +WOULD", "STATE    WOULD"),
    (r"(idleSeconds|watchedSeconds): \d+", "$1: 0"),
    (r"(Kubernetes v|containerd )\d\S*", "${1}VERSION"),
    (r"\b(web)-[a-z0-9]{6,10}-[a-z0-9]{5}\b", "$1-RANDOM"),
];

pub struct Transcript<'a> {
    cluster: &'a Cluster,
    text: String,
}

/// What `kubectl` prints for these words, with the exit status unless that is 0.
pub fn output(cluster: &Cluster, words: &str) -> Result<String> {
    let output = cluster.command("kubectl").args(words.split(' ')).current_dir(&cluster.machine.repo).output()?;
    let mut text = String::from_utf8([output.stdout, output.stderr].concat())?;
    for (pattern, fixed) in VARYING {
        text = Regex::new(pattern)?.replace_all(&text, fixed).into();
    }
    let status = output.status.code().filter(|&code| code != 0).map(|code| format!("[exit {code}]\n"));
    Ok(text.lines().map(|line| format!("{}\n", line.trim_end())).chain(status).collect())
}

impl<'a> Transcript<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Transcript { cluster, text: String::new() }
    }

    /// Runs `kubectl` with each line's words.
    pub fn run(&mut self, lines: &[&str]) -> Result<&mut Self> {
        for words in lines {
            self.text += &format!("$ kubectl {words}\n{}\n", output(self.cluster, words)?);
        }
        Ok(self)
    }

    /// Compares what has been run with a file, and starts anew.
    pub fn compare_with(&mut self, name: &str) -> Result<()> {
        let path = self.cluster.machine.repo.join(format!("e2e/golden/{name}.txt"));
        let text = std::mem::take(&mut self.text);
        if std::env::var_os("TESSERA_UPDATE_GOLDEN").is_some() {
            fs::write(&path, text.trim_end().to_owned() + "\n")?;
        }
        ensure!(fs::read_to_string(&path)?.trim_end() == text.trim_end(), "{} does not hold:\n{text}", path.display());
        Ok(())
    }
}
