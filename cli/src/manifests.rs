//! Reads Kubernetes manifests in YAML or JSON.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde_json::Value;

const MAX_MIB: u64 = 16;

/// One object, and the line at which its document starts.
pub struct Manifest {
    pub line: usize,
    pub object: Value,
}

impl Manifest {
    pub fn kind(&self) -> &str {
        self.object["kind"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// The pods and pod templates in it, at any depth, each with the path of its parent and a dot.
    pub fn pods(&self) -> Vec<(String, &Value)> {
        let (mut found, mut pending) = (Vec::new(), vec![(String::new(), &self.object)]);
        while let Some((path, value)) = pending.pop() {
            match value {
                _ if value["spec"]["containers"].is_array() => found.push((path, value)),
                Value::Object(members) => {
                    pending.extend(members.iter().rev().map(|(key, it)| (format!("{path}{key}."), it)))
                }
                Value::Array(items) => pending.extend(
                    items
                        .iter()
                        .enumerate()
                        .rev()
                        .map(|(at, it)| (format!("{}[{at}].", path.trim_end_matches('.')), it)),
                ),
                _ => {}
            }
        }
        found
    }
}

/// `value` with the numbers in resource lists as text, as the API server would return it.
pub fn with_quantities_as_text(mut value: Value) -> Value {
    let mut pending = vec![(false, &mut value)];
    while let Some((is_amount, value)) = pending.pop() {
        match value {
            Value::Number(number) if is_amount => *value = number.to_string().into(),
            Value::Object(members) => pending.extend(members.iter_mut().map(|(key, it)| {
                (is_amount && it.is_number() || ["limits", "requests", "overhead"].contains(&key.as_str()), it)
            })),
            Value::Array(items) => pending.extend(items.iter_mut().map(|it| (false, it))),
            _ => {}
        }
    }
    value
}

/// Each document by itself, so that one that does not parse hides no other. The parser limits nesting to 64 levels,
/// and what aliases may expand to.
pub fn parse(text: &str) -> Vec<Result<Manifest, (usize, String)>> {
    let (mut documents, mut line) = (vec![(1, String::new())], 0);
    for row in text.split_inclusive('\n') {
        line += 1;
        match (
            row.strip_prefix("---").filter(|rest| rest.is_empty() || rest.starts_with(char::is_whitespace)),
            documents.last_mut(),
        ) {
            (None, Some((_, document))) => document.push_str(row),
            (rest, _) => documents.push((line, rest.unwrap_or_default().into())),
        }
    }
    let mut manifests = Vec::new();
    for (first, document) in documents {
        let line = first
            + document.lines().take_while(|row| row.trim().is_empty() || row.trim_start().starts_with('#')).count();
        match serde_saphyr::from_str::<Value>(&document) {
            Ok(Value::Null) => {}
            Ok(mut object) => match object.get_mut("items").filter(|it| it.is_array()).map(Value::take) {
                Some(Value::Array(items)) => {
                    manifests.extend(items.into_iter().map(|object| Ok(Manifest { line, object })))
                }
                _ => manifests.push(Ok(Manifest { line, object })),
            },
            Err(error) => {
                let line = error.location().map_or(line, |it| first + (it.line() as usize).saturating_sub(1));
                let message = error.without_snippet().to_string();
                manifests.push(Err((line, message.split(" at line ").next().unwrap_or_default().into())));
            }
        }
    }
    manifests
}

pub fn text_of(path: &Path) -> anyhow::Result<String> {
    crate::files::read(path, MAX_MIB).with_context(|| path.display().to_string())
}

/// The objects of a file, all of which must parse.
pub fn read(path: &Path) -> anyhow::Result<Vec<Manifest>> {
    parse(&text_of(path)?)
        .into_iter()
        .map(|it| it.map_err(|(line, why)| anyhow!("{}:{line}: {why}", path.display())))
        .collect()
}

/// The path itself, or the manifests directly in it if it is a folder.
pub fn files_in(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let is_manifest = |it: &PathBuf| {
        it.extension().is_some_and(|end| ["yaml", "yml", "json"].iter().any(|it| end.eq_ignore_ascii_case(it)))
    };
    let mut files = Vec::from_iter(std::fs::read_dir(path)?.flatten().map(|it| it.path()).filter(is_manifest));
    anyhow::ensure!(!files.is_empty(), "{} has no .yaml, .yml or .json file", path.display());
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_broken_document_is_named_by_its_line_and_hides_no_other() {
        let parsed = parse("# about\nkind: A\n---\nkind: B\na: [\n--- # next\n\n---\n{\"items\": [{\"kind\": \"C\"}]}");
        let found =
            Vec::from_iter(parsed.iter().map(|it| it.as_ref().map(|it| (it.line, it.kind())).map_err(|it| it.0 >= 5)));
        assert_eq!(found, [Ok((2, "A")), Err(true), Ok((9, "C"))]);
    }

    #[test]
    fn deep_nesting_and_alias_bombs_are_refused() {
        let bomb: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
        for text in
            ["[".repeat(100_000), format!("{}{}", "[".repeat(70), "]".repeat(70)), format!("a0: &a0 [x]\n{bomb}")]
        {
            assert!(matches!(&parse(&text)[..], [Err(_)]));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn every_line_number_is_within_the_text(text in "(---|items|spec|containers|: |- |\n|  |\\[|\\]|&a|\\*a|#|1){0,30}") {
            for it in parse(&text) {
                prop_assert!(it.map_or_else(|(line, _)| line, |it| it.line) <= text.lines().count() + 2);
            }
        }
    }
}
