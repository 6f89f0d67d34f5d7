//! Helm values: the schema, the defaults, and whether today's templates render with the values of the release.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use super::tree::{ReleasedTree, read_document};
use super::{Break, schema};
use crate::machine::{Machine, Run};

const CHART: &str = "deploy/helm/tessera";

/// A value that the schema does not look into, such as `resources`, must stay as it is. Others may gain fields.
fn changed_defaults(path: &str, schema: &Value, released: &Value, today: &Value) -> Vec<Break> {
    match released.as_object() {
        Some(fields) if schema["properties"].is_object() => fields
            .iter()
            .flat_map(|(name, value)| {
                changed_defaults(&format!("{path}.{name}"), &schema["properties"][name], value, &today[name])
            })
            .collect(),
        _ if released == today => Vec::new(),
        _ => vec![format!("{path} changed its default from {released} to {today}")],
    }
}

/// The values with every switch turned on, which reaches the templates that are off by default.
fn switched_on(values: &Value) -> Value {
    match values {
        Value::Bool(_) => Value::Bool(true),
        Value::Object(fields) => fields.iter().map(|(name, value)| (name.clone(), switched_on(value))).collect(),
        other => other.clone(),
    }
}

/// The lines that only one of the two has. The controller's own default for the topology's labels is the chart's.
fn differing_lines<'a>(with_new_defaults: &'a str, without: &'a str) -> Vec<&'a str> {
    let lines = |text: &'a str| BTreeSet::from_iter(text.lines().map(str::trim));
    let of_fresh = lines(with_new_defaults);
    let of_reused = lines(without);
    of_fresh
        .symmetric_difference(&of_reused)
        .copied()
        .filter(|line| !line.contains("TESSERA_TOPOLOGY_LABELS"))
        .collect()
}

/// Nodes keep an image by its tag, so with the release's version an upgrade would start the old programs with new flags.
fn version_breaks(released: &Value, today: &Value) -> Vec<Break> {
    let mut breaks = Vec::new();
    for field in ["version", "appVersion"] {
        if today[field] == released[field] || today[field] != env!("CARGO_PKG_VERSION") {
            breaks.push(format!("Chart.yaml has {field} {}; give it and Cargo.toml one new version", today[field]));
        }
    }
    breaks
}

fn render(machine: &Machine, chart: &Path, values: &Path) -> Result<String> {
    let mut helm = machine.command("helm");
    helm.args(["template", "tessera", "--namespace=tessera-system", "--kube-version=1.34.0", "--is-upgrade"]);
    helm.arg(chart).arg("--values").arg(values).output_of()
}

fn rendering_breaks(machine: &Machine, tree: &ReleasedTree) -> Result<Vec<Break>> {
    let scratch = tempfile::tempdir()?;
    let chart = machine.repo.join(CHART);
    let released_defaults = tree.source.join(CHART).join("values.yaml");

    // `helm upgrade --reuse-values` puts the installed release's values in the place of the new chart's defaults.
    let reusing_chart = scratch.path().join("chart");
    Command::new("cp").arg("-r").arg(&chart).arg(&reusing_chart).output_of()?;
    fs::copy(&released_defaults, reusing_chart.join("values.yaml"))?;

    let all_on = scratch.path().join("all-on.json");
    fs::write(&all_on, switched_on(&read_document(&released_defaults)?).to_string())?;
    let mut cases: Vec<(String, PathBuf)> =
        vec![("values.yaml".into(), released_defaults), ("values.yaml and every switch on".into(), all_on)];
    let hardened = scratch.path().join("hardened.json");
    let mut values: Value = read_document(&machine.repo.join("deploy/values/hardened.yaml"))?;
    values["networkPolicy"]["apiServer"] = json!([{"ipBlock": {"cidr": "192.0.2.0/28"}}]);
    fs::write(&hardened, values.to_string())?;
    cases.push(("values.yaml and today's hardened.yaml".into(), hardened));
    cases.extend(
        tree.files_in("deploy/values")?.iter().map(|file| (file.display().to_string(), tree.source.join(file))),
    );

    let mut breaks = Vec::new();
    for (name, values) in cases {
        let reusing = format!("with the released {name} and --reuse-values");
        match (render(machine, &chart, &values), render(machine, &reusing_chart, &values)) {
            (Err(error), _) => breaks.push(format!("the chart does not render with the released {name}: {error:#}")),
            (_, Err(error)) => breaks.push(format!("the chart does not render {reusing}: {error:#}")),
            (Ok(fresh), Ok(reused)) => {
                for line in differing_lines(&fresh, &reused) {
                    breaks.push(format!("`{line}` comes or goes {reusing}; give the template the value's default"));
                }
            }
        }
    }
    Ok(breaks)
}

pub fn check(machine: &Machine, tree: &ReleasedTree) -> Result<Vec<Break>> {
    machine.fetch("cluster")?;
    let released = |name: &str| read_document::<Value>(&tree.source.join(CHART).join(name));
    let today = |name: &str| read_document::<Value>(&machine.repo.join(CHART).join(name));
    let released_schema = released("values.schema.json")?;
    let mut breaks = schema::breaks(".Values", &released_schema, &today("values.schema.json")?);
    breaks.extend(changed_defaults(".Values", &released_schema, &released("values.yaml")?, &today("values.yaml")?));
    breaks.extend(version_breaks(&released("Chart.yaml")?, &today("Chart.yaml")?));
    breaks.extend(rendering_breaks(machine, tree)?);
    Ok(breaks)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn breaks_of(today: &Value) -> Vec<Break> {
        let schema = json!({"properties": {"controller": {"properties": {"replicas": {}, "nodeSelector": {}}}}});
        let released = json!({"controller": {"replicas": 2, "nodeSelector": {}}});
        changed_defaults("", &schema, &released, &json!({"controller": today}))
    }

    #[test]
    fn a_changed_or_missing_default_is_named_and_a_new_one_is_not() {
        assert_eq!(breaks_of(&json!({"replicas": 2, "nodeSelector": {}, "new": 1})), [""; 0]);
        assert_eq!(
            breaks_of(&json!({"replicas": 2, "nodeSelector": {"os": "linux"}})),
            [r#".controller.nodeSelector changed its default from {} to {"os":"linux"}"#]
        );
        assert_eq!(
            breaks_of(&json!({"nodeSelector": {}})),
            [".controller.replicas changed its default from 2 to null"]
        );
    }

    #[test]
    fn what_an_absent_value_changes_is_found() {
        let fresh = "- --root=\n- --limit=5\n- --new";
        let reused = "- --root=\n- --limit=0";
        assert_eq!(differing_lines(fresh, reused), ["- --limit=0", "- --limit=5", "- --new"]);
    }

    #[test]
    fn the_chart_has_the_programs_version_which_is_not_the_releases() {
        let chart = |version: &str| json!({"version": version, "appVersion": version});
        let own = chart(env!("CARGO_PKG_VERSION"));
        assert_eq!(version_breaks(&chart("0.0.1"), &own), [""; 0]);
        assert_eq!(version_breaks(&own, &own).len(), 2);
        assert_eq!(version_breaks(&chart("0.0.1"), &chart("0.0.2")).len(), 2);
    }

    #[test]
    fn only_switches_are_turned_on() {
        assert_eq!(switched_on(&json!({"a": {"b": false, "c": 0}})), json!({"a": {"b": true, "c": 0}}));
    }
}
