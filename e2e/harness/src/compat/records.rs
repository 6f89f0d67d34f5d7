//! What outlives an upgrade: the plugin's files on a node, and `GpuNode` objects.
//!
//! The plugin's readers are private, so its own unit tests open the fixtures. This checks that the fixtures are still
//! the released bytes, and that those tests still exist and pass.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::tree::{ReleasedTree, read_document};
use super::{Break, schema};
use crate::cluster::{items, text};
use crate::machine::Machine;

const FIXTURES: &str = "kubelet-plugin/fixtures";
const CRD: &str = "deploy/helm/tessera/files/gpunodes.json";
/// Each fixture, and the test that opens it.
const READERS: [(&str, &str); 3] = [
    ("health-v1.json", "version_1_marks_open"),
    ("record-v1.json", "a_version_1_record_opens_whole"),
    ("record-v1-vm.json", "a_version_1_record_of_a_virtual_machine_opens_whole"),
];

/// `report` is what `cargo test` printed.
fn reader_break(fixture: &Path, report: &str) -> Option<Break> {
    let shown = fixture.display();
    let Some((_, test)) = READERS.iter().find(|(name, _)| fixture.ends_with(name)) else {
        return Some(format!("no test is known to open {shown}; name one in {}", file!()));
    };
    match report.lines().find_map(|line| line.split_once(&format!("::{test} ... "))) {
        Some((_, "ok")) => None,
        Some((_, outcome)) => Some(format!("{shown} is not seen to open whole: the test {test} says {outcome}")),
        None => Some(format!("{shown} is not seen to open whole: the test {test} is gone")),
    }
}

fn run_readers(machine: &Machine) -> Result<String> {
    // With the whole workspace, the features are those that the unit tests were built with already.
    let output = Command::new("cargo")
        .args(["test", "--workspace", "--lib", "--locked", "--no-fail-fast", "--", "--color=never"])
        .args(READERS.map(|(_, test)| test))
        .current_dir(&machine.repo)
        .output()
        .context("starting cargo test")?;
    let report = String::from_utf8(output.stdout)?;
    ensure!(report.contains("test result:"), "cargo test ran no tests: {}", String::from_utf8_lossy(&output.stderr));
    Ok(report)
}

fn crd_breaks(released: &Value, today: &Value) -> Vec<Break> {
    let mut breaks = Vec::new();
    for place in ["/spec/group", "/spec/scope", "/spec/names/kind", "/spec/names/plural"] {
        if released.pointer(place) != today.pointer(place) {
            breaks.push(format!("the GpuNode CRD changed its {place}"));
        }
    }
    for version in items(&released["spec"]["versions"]) {
        let name = format!("GpuNode/{}", text(&version["name"]));
        let serves_it = |other: &&Value| other["name"] == version["name"] && other["served"] == true;
        match items(&today["spec"]["versions"]).iter().find(serves_it) {
            Some(kept) => breaks.extend(schema::breaks(
                &name,
                &version["schema"]["openAPIV3Schema"],
                &kept["schema"]["openAPIV3Schema"],
            )),
            None => breaks.push(format!("{name} is no longer served")),
        }
    }
    breaks
}

pub fn check(machine: &Machine, tree: &ReleasedTree) -> Result<Vec<Break>> {
    let mut breaks = crd_breaks(&read_document(&tree.source.join(CRD))?, &read_document(&machine.repo.join(CRD))?);
    let report = run_readers(machine)?;
    for fixture in tree.files_in(FIXTURES)? {
        let kept = machine.repo.join(&fixture);
        if !kept.exists() || fs::read(&kept)? != fs::read(tree.source.join(&fixture))? {
            breaks.push(format!("{} is not as it was released; restore it, and add a new fixture", fixture.display()));
        }
        breaks.extend(reader_break(&fixture, &report));
    }
    Ok(breaks)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_fixture_needs_a_test_that_ran_and_passed() {
        let fixture = Path::new("fixtures/health-v1.json");
        let report =
            |outcome: &str| format!("running 1 test\ntest health::tests::version_1_marks_open ... {outcome}\n");
        assert_eq!(reader_break(fixture, &report("ok")), None);
        assert!(reader_break(fixture, &report("FAILED")).unwrap().ends_with("says FAILED"));
        assert!(reader_break(fixture, &report("ignored")).unwrap().ends_with("says ignored"));
        assert!(reader_break(fixture, "running 0 tests").unwrap().ends_with("is gone"));
        assert!(reader_break(Path::new("new.json"), &report("ok")).unwrap().starts_with("no test is known"));
    }

    #[test]
    fn a_crd_keeps_its_names_versions_and_fields() {
        let crd = |scope: &str, version: &str, field: &str| {
            let schema = json!({"openAPIV3Schema": {"properties": {field: {}}}});
            json!({"spec": {"scope": scope, "versions": [{"name": version, "served": true, "schema": schema}]}})
        };
        let released = crd("Cluster", "v1", "spec");
        assert_eq!(crd_breaks(&released, &released), [""; 0]);
        assert_eq!(crd_breaks(&released, &crd("Cluster", "v1", "other")), ["GpuNode/v1.spec is gone"]);
        assert_eq!(crd_breaks(&released, &crd("Cluster", "v2", "spec")), ["GpuNode/v1 is no longer served"]);
        assert_eq!(
            crd_breaks(&released, &crd("Namespaced", "v1", "spec")),
            ["the GpuNode CRD changed its /spec/scope"]
        );
    }
}
