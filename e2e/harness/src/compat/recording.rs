//! What the release's programs did when they ran. The file is also the one place that names the released commit.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::flags::{self, Commands};
use super::metrics::Metrics;
use super::observation;
use super::output::Shapes;
use super::tree::{ReleasedTree, read_document};
use crate::cluster::local;
use crate::machine::Machine;

const FILE: &str = "recording.yaml";
const HEADER: &str = "# `./dev compat --record COMMIT` makes this file by running that commit's programs.\n";

#[derive(Serialize, Deserialize)]
pub struct Recording {
    pub commit: String,
    pub commands: Commands,
    pub output: Shapes,
    pub metrics: Metrics,
}

/// The folder of the recording and of the inputs that the programs were given.
pub fn folder(machine: &Machine) -> PathBuf {
    machine.repo.join("e2e/released")
}

impl Recording {
    pub fn read(machine: &Machine) -> Result<Recording> {
        read_document(&folder(machine).join(FILE))
    }

    pub fn make(machine: &Machine, commit: &str) -> Result<Recording> {
        local::check_machine()?;
        machine.fetch("cluster")?;
        let tree = ReleasedTree::unpack(machine, commit)?;
        let released = machine.with_tree(tree.source.clone(), tree.build()?);
        let commands = flags::read(&released)?;
        let seen = observation::make(&released, &folder(machine), &tree)?;
        Ok(Recording { commit: tree.commit, commands, output: seen.output, metrics: seen.metrics })
    }

    pub fn write(&self, machine: &Machine) -> Result<()> {
        let path = folder(machine).join(FILE);
        fs::write(&path, format!("{HEADER}{}", serde_saphyr::to_string(self)?))?;
        println!("Wrote {}", path.display());
        Ok(())
    }
}
