//! Helm values: the schema, the defaults, and whether today's templates render with the values of the release.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use regex::Regex;
use serde_json::Value;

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

/// The lines that an absent value left a hole in, such as `- --limit=`. Helm itself minds none of them.
fn lines_with_holes<'a>(with_new_defaults: &str, without: &'a str) -> Result<Vec<&'a str>> {
    let hole = Regex::new(r#"--[\w-]+=($|["',\]])|<nil>"#)?;
    let is_intended = |line: &str| with_new_defaults.lines().any(|other| other == line);
    Ok(without.lines().filter(|line| hole.is_match(line) && !is_intended(line)).map(str::trim).collect())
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
                for line in lines_with_holes(&fresh, &reused)? {
                    breaks.push(format!("the chart renders `{line}` {reusing}; give the template a default"));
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
    breaks.extend(rendering_breaks(machine, tree)?);
    Ok(breaks)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
    fn a_hole_from_an_absent_value_is_found() {
        let fresh = "- --root=\n- --limit=5\nargs: [\"--size=1\", a]\nname: x\nkey: YQ==";
        let reused = "- --root=\n- --limit=\nargs: [\"--size=\", a]\nname: %!s(<nil>)\nkey: Yg==";
        assert_eq!(
            lines_with_holes(fresh, reused).unwrap(),
            ["- --limit=", "args: [\"--size=\", a]", "name: %!s(<nil>)"]
        );
    }

    #[test]
    fn only_switches_are_turned_on() {
        assert_eq!(switched_on(&json!({"a": {"b": false, "c": 0}})), json!({"a": {"b": true, "c": 0}}));
    }
}
