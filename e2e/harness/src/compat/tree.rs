//! The files of the released commit, unpacked below `.dev/compat`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::machine::{Machine, Run};

pub struct ReleasedTree {
    /// The full hash.
    pub commit: String,
    pub source: PathBuf,
    /// For what is made from the source and can be kept.
    pub cache: PathBuf,
}

/// Where the comparison keeps its files.
pub fn work_folder(machine: &Machine) -> PathBuf {
    machine.repo.join(".dev/compat")
}

fn git(machine: &Machine) -> Command {
    let mut git = Command::new("git");
    git.current_dir(&machine.repo);
    git
}

impl ReleasedTree {
    pub fn unpack(machine: &Machine, commit: &str) -> Result<ReleasedTree> {
        let missing =
            format!("the released commit {commit} is not in this clone; if it is shallow, run `git fetch --unshallow`");
        let revision = format!("{commit}^{{commit}}");
        let hash = git(machine).args(["rev-parse", "--verify", &revision]).output_of().context(missing)?;
        let commit = hash.trim().to_owned();
        let cache = work_folder(machine).join(&commit);
        let source = cache.join("source");
        if !source.exists() {
            // The folder gets its name only once it is whole.
            let partial = cache.join("partial");
            let archive = cache.join("source.tar");
            fs::create_dir_all(&partial)?;
            git(machine).args(["archive", "--output"]).arg(&archive).arg(&commit).output_of()?;
            Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(&partial).output_of()?;
            fs::remove_file(archive)?;
            fs::rename(partial, &source)?;
        }
        Ok(ReleasedTree { commit, source, cache })
    }

    /// Builds the programs, and returns their folder. They share nothing with the checkout's, which have the same names.
    pub fn build(&self) -> Result<PathBuf> {
        let target = self.cache.join("target");
        Command::new("cargo")
            .args(["build", "--workspace", "--locked"])
            .env("CARGO_TARGET_DIR", &target)
            .env("CARGO_BUILD_BUILD_DIR", &target)
            .current_dir(&self.source)
            .shown()?;
        Ok(target.join("debug"))
    }

    /// The files right in one folder of the tree, sorted, as paths from the tree's root.
    pub fn files_in(&self, folder: &str) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(self.source.join(folder)).with_context(|| format!("listing the released {folder}"))? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                files.push(Path::new(folder).join(entry.file_name()));
            }
        }
        files.sort();
        Ok(files)
    }
}

/// Reads a file of either tree that holds YAML or JSON.
pub fn read_document<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let text = fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?;
    serde_saphyr::from_str(&text).with_context(|| format!("parsing {}", path.display()))
}
