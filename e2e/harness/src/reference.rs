//! Keeps the reference pages in step with the code. The page on metrics is checked by its scenario.

pub mod other_stacks;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde_json::Value;
use tessera_api::config::FIELDS;
use tessera_api::devices::samples;

use crate::machine::Machine;

const CHART: &str = "deploy/helm/tessera";

fn read(machine: &Machine, path: &str) -> Result<String> {
    fs::read_to_string(machine.repo.join(path)).with_context(|| format!("reading {path}"))
}

/// The paths of the values that the schema does not look into.
fn leaves(prefix: &str, schema: &Value) -> Vec<String> {
    let mut paths = Vec::new();
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        if property["properties"].is_null() {
            paths.push(format!("{prefix}{name}"));
        } else {
            paths.extend(leaves(&format!("{prefix}{name}."), property));
        }
    }
    paths.retain(|path| path != "global");
    paths
}

/// The page on Helm values, from the chart's defaults and their comments.
pub fn values_page(machine: &Machine) -> Result<String> {
    let text = read(machine, &format!("{CHART}/values.yaml"))?;
    let values: Value = serde_saphyr::from_str(&text)?;
    let mut left = leaves("", &read(machine, &format!("{CHART}/values.schema.json"))?.parse()?);
    let mut page = String::from(
        "# Helm values\n\n`./dev generate` makes this page from the chart. A value that is not listed here is an error. The\n[glossary](glossary.md) explains the terms.\n\n",
    );
    page += "| Value | Default | Meaning |\n|---|---|---|\n";
    let mut section = "";
    let mut comment = Vec::new();
    for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with("   ")) {
        if let Some(words) = line.trim_start().strip_prefix("# ") {
            comment.push(words);
            continue;
        }
        let key = line.trim_start().split(':').next().unwrap_or_default();
        let path = if line.starts_with(' ') { format!("{section}.{key}") } else { key.into() };
        section = if line.starts_with(' ') { section } else { key };
        let default = values.pointer(&format!("/{}", path.replace('.', "/"))).context("a key has no value")?;
        if let Some(position) = left.iter().position(|leaf| *leaf == path) {
            left.remove(position);
            page += &format!("| `{path}` | `{default}` | {} |\n", std::mem::take(&mut comment).join(" "));
        } else {
            ensure!(!line.starts_with(' ') && default.is_object(), "{path} is not in values.schema.json");
        }
    }
    ensure!(left.is_empty(), "values.yaml lacks {left:?}");
    Ok(page)
}

/// The names in backticks in one column of the tables whose header starts with `header`.
fn column(page: &str, header: &str, at: usize) -> Result<BTreeSet<String>> {
    let name = Regex::new("`([^`]+)`")?;
    let rows = page.split("\n\n").filter(|block| block.starts_with(header)).flat_map(str::lines);
    Ok(rows
        .filter_map(|row| row.split('|').nth(at))
        .flat_map(|cell| name.captures_iter(cell))
        .map(|found| found[1].into())
        .collect())
}

fn same(what: &str, code: BTreeSet<String>, page: BTreeSet<String>) -> Result<()> {
    holds!(code == page, "the {what} in the docs lack {:?}, and the code lacks {:?}", &code - &page, &page - &code)
}

pub fn check(machine: &Machine) -> Result<()> {
    let page = read(machine, "docs/reference.md")?;
    let devices = Vec::from_iter(samples().into_iter().map(|(_, device)| device));
    let numbered = |name: &String| if name.starts_with("memorySlice") { "memorySlice<N>".into() } else { name.clone() };
    same(
        "attributes",
        devices.iter().flat_map(|device| device.attributes.iter().flat_map(BTreeMap::keys)).cloned().collect(),
        column(&page, "| Attribute |", 1)?,
    )?;
    same(
        "capacities",
        devices.iter().flat_map(|device| device.capacity.iter().flat_map(BTreeMap::keys)).map(numbered).collect(),
        column(&page, "| Device | Capacities", 2)?,
    )?;
    let paths = column(&page, "| Field |", 1)?;
    let named = paths
        .iter()
        .flat_map(|path| path.split('.'))
        .chain(FIELDS[0].iter().copied().filter(|kind| page.contains(kind)))
        .chain(["apiVersion", "kind"]);
    same("config fields", FIELDS.concat().into_iter().map(String::from).collect(), named.map(String::from).collect())?;

    // What the manual shows of a command is what a scenario saw.
    let golden = ["status", "why", "top", "fit", "doctor", "lint", "drain"]
        .map(|name| read(machine, &format!("e2e/golden/{name}.txt")));
    let golden = golden.into_iter().collect::<Result<String>>()?;
    for name in ["README.md", "docs/cli.md"] {
        for shown in read(machine, name)?
            .split("```console\n")
            .skip(1)
            .filter_map(|rest| rest.split("```").next())
            .flat_map(|block| block.split("$ "))
        {
            ensure!(golden.contains(shown.trim_end()), "{name} shows output that is not in e2e/golden: {shown}");
        }
    }
    Ok(())
}
