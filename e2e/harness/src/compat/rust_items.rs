//! The public items of the library crates, judged by cargo-semver-checks as for a minor release.
//!
//! Left to itself, that tool checks every dependency again for each crate and each side. So the rustdoc JSON is made
//! here, in the checkout's build folder, where clippy has checked the dependencies already.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::Break;
use super::tree::{ReleasedTree, work_folder};
use crate::machine::{Machine, Run};

/// What cargo-semver-checks itself gives to rustdoc.
const RUSTDOC_FLAGS: &str =
    "-Z unstable-options --document-private-items --document-hidden-items --output-format=json --cap-lints=allow";
/// Its exit status when it ran to the end and found breaks.
const FOUND_BREAKS: i32 = 100;

/// A command that writes a JSON file for each library of the workspace in `source` into `target/doc`.
fn cargo_doc(machine: &Machine, source: &Path, target: &Path) -> Result<Command> {
    let build_folder = machine.programs.parent().context("the programs are in no target folder")?;
    let mut cargo = Command::new("cargo");
    cargo
        .args(["doc", "--workspace", "--lib", "--no-deps", "--locked", "--quiet"])
        .env("CARGO_BUILD_BUILD_DIR", build_folder)
        .env("CARGO_TARGET_DIR", target)
        .env("RUSTDOC", machine.repo.join("e2e/harness/src/compat/rustdoc.sh"))
        .env("RUSTDOCFLAGS", RUSTDOC_FLAGS)
        .current_dir(source);
    Ok(cargo)
}

/// The folder of the release's JSON. It is kept for as long as the toolchain stays the same.
fn document_release(machine: &Machine, tree: &ReleasedTree) -> Result<PathBuf> {
    let toolchain = Command::new("rustdoc").arg("-vV").current_dir(&machine.repo).output_of()?;
    let kept = tree.cache.join(format!("rustdoc-{:.8x}", Sha256::digest(toolchain)));
    if !kept.exists() {
        let target = tempfile::tempdir_in(&tree.cache)?;
        // The crates of both trees have the same names and versions. Cargo hashes the path of a workspace wrapper
        // into the names of the members' artefacts alone, so this one, which does nothing, keeps the trees apart.
        cargo_doc(machine, &tree.source, target.path())?.env("RUSTC_WORKSPACE_WRAPPER", "/usr/bin/env").shown()?;
        fs::rename(target.path().join("doc"), &kept)?;
    }
    Ok(kept)
}

/// One break for each place that a report of cargo-semver-checks lists under a failed lint.
fn breaks_in(library: &str, report: &str) -> Vec<Break> {
    let mut breaks = Vec::new();
    let failures = report.split("\n--- ").filter_map(|section| section.strip_prefix("failure "));
    for failure in failures {
        let heading = failure.lines().next().unwrap_or(failure).trim_end_matches(" ---");
        let meaning = heading.split_once(": ").map_or(heading, |(_lint, meaning)| meaning);
        let places = failure.lines().skip_while(|line| *line != "Failed in:").skip(1);
        let places = places.take_while(|line| !line.is_empty());
        breaks.extend(places.map(|place| format!("{library}: {meaning}: {}", place.trim())));
    }
    breaks
}

fn compare(machine: &Machine, library: &str, released: &Path, today: &Path) -> Result<Vec<Break>> {
    let output = machine
        .command("cargo-semver-checks")
        .args(["semver-checks", "--release-type=minor", "--color=never", "--baseline-rustdoc"])
        .arg(released)
        .arg("--current-rustdoc")
        .arg(today)
        .output()
        .context("starting cargo-semver-checks")?;
    let report = String::from_utf8(output.stdout)?;
    let breaks = breaks_in(library, &report);
    match output.status.code() {
        Some(0) => Ok(Vec::new()),
        Some(FOUND_BREAKS) if !breaks.is_empty() => Ok(breaks),
        _ => bail!(
            "cargo-semver-checks failed on {library} ({}); if the toolchain is too new for it, raise its version in \
             e2e/cluster/tools.sh: {report}{}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        ),
    }
}

/// The names of the libraries that have a JSON file in `folder`, sorted.
fn libraries_in(folder: &Path) -> Result<Vec<String>> {
    let mut libraries = Vec::new();
    for entry in fs::read_dir(folder)? {
        let file = entry?.file_name();
        libraries.extend(file.to_string_lossy().strip_suffix(".json").map(String::from));
    }
    ensure!(!libraries.is_empty(), "rustdoc wrote no JSON into {}", folder.display());
    libraries.sort();
    Ok(libraries)
}

pub fn check(machine: &Machine, tree: &ReleasedTree) -> Result<Vec<Break>> {
    machine.fetch("compat")?;
    let released_folder = document_release(machine, tree)?;
    // In a new folder, no file of an earlier run can stand in for a crate that has gone.
    let target = tempfile::tempdir_in(work_folder(machine))?;
    cargo_doc(machine, &machine.repo, target.path())?.shown()?;
    let mut breaks = Vec::new();
    for library in libraries_in(&released_folder)? {
        let file = format!("{library}.json");
        let today = target.path().join("doc").join(&file);
        if today.exists() {
            breaks.extend(compare(machine, &library, &released_folder.join(&file), &today)?);
        } else {
            breaks.push(format!("the library {library} is gone"));
        }
    }
    Ok(breaks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_place_of_a_failed_lint_is_a_break_and_a_warning_is_none() {
        let report = "
--- failure function_missing: pub fn removed or renamed ---

Description:
A publicly-visible function cannot be imported by its prior path.

Failed in:
  function api::one, previously in file api/src/lib.rs:1
  function api::two, previously in file api/src/lib.rs:2

--- warning function_must_use_added: function #[must_use] added ---

Failed in:
  function api::three in api/src/lib.rs:3
";
        assert_eq!(
            breaks_in("api", report),
            [
                "api: pub fn removed or renamed: function api::one, previously in file api/src/lib.rs:1",
                "api: pub fn removed or renamed: function api::two, previously in file api/src/lib.rs:2",
            ]
        );
    }
}
