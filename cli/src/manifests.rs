//! Reads Kubernetes manifests in YAML or JSON.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

const MAX_MIB: u64 = 16;
/// Enough for any document of that size that people write or programs generate.
const MAX_NODES: usize = 4_000_000;

/// One object, and the line at which its document starts.
pub struct Manifest {
    pub line: usize,
    pub object: Value,
    /// Whether a map in its document has a key twice, so that the first value was lost.
    pub repeats_a_key: bool,
}

/// Why a document could not be parsed, and the line of the file at which that showed.
pub struct SyntaxError {
    pub line: usize,
    pub message: String,
}

impl Manifest {
    pub fn kind(&self) -> &str {
        self.object["kind"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// Whether its kind is none of Kubernetes' own workloads, whose groups have no dot.
    pub fn is_custom(&self) -> bool {
        self.object["apiVersion"].as_str().is_some_and(|version| version.contains('.'))
    }

    /// The pods and pod templates in it, at any depth, each with the path of its parent and a dot.
    pub fn pods(&self) -> Vec<(String, &Value)> {
        let mut found = Vec::new();
        let mut pending = vec![(String::new(), &self.object)];
        while let Some((path, value)) = pending.pop() {
            match value {
                _ if value["spec"]["containers"].is_array() => found.push((path, value)),
                Value::Object(members) => {
                    for (key, member) in members.iter().rev() {
                        pending.push((format!("{path}{key}."), member));
                    }
                }
                Value::Array(items) => {
                    for (index, item) in items.iter().enumerate().rev() {
                        pending.push((format!("{}[{index}].", path.trim_end_matches('.')), item));
                    }
                }
                _ => {}
            }
        }
        found
    }
}

/// `value` as the API server would return it: with amounts as text, whole numbers as integers, and no null in a list or map.
pub fn with_quantities_as_text(mut value: Value) -> Value {
    let mut pending = vec![(false, &mut value)];
    while let Some((is_amount, value)) = pending.pop() {
        match value {
            Value::Number(number) if is_amount => *value = number.to_string().into(),
            Value::Number(number) if number.is_f64() => {
                if let Some(whole) = number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < 1e15) {
                    *value = (whole as i64).into();
                }
            }
            Value::Object(members) => {
                members.retain(|_, member| !member.is_null());
                pending.extend(members.iter_mut().map(|(key, member)| {
                    let holds_amounts =
                        ["limits", "requests", "overhead", "sizeLimit", "divisor"].contains(&key.as_str());
                    (holds_amounts || (is_amount && member.is_number()), member)
                }));
            }
            Value::Array(items) => {
                items.retain(|item| !item.is_null());
                pending.extend(items.iter_mut().map(|item| (false, item)));
            }
            _ => {}
        }
    }
    value
}

/// Reads a part of a manifest. The error names the field.
pub fn typed<T: DeserializeOwned>(value: Value) -> anyhow::Result<T> {
    Ok(serde_path_to_error::deserialize(with_quantities_as_text(value))?)
}

/// Reads YAML 1.1, as kubectl does. The parser limits nesting to 64 levels, and what aliases may expand to.
fn yaml(document: &str, duplicate_keys: DuplicateKeyPolicy) -> Result<Value, serde_saphyr::Error> {
    let budget =
        serde_saphyr::budget! { max_nodes: MAX_NODES, max_events: 2 * MAX_NODES, enforce_alias_anchor_ratio: false };
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        // A short commit such as 123e456 is text to kubectl.
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        duplicate_keys: duplicate_keys,
        budget: budget,
    };
    serde_saphyr::from_str_with_options(document, options)
}

/// The objects of a document, with each list replaced by its items.
fn objects(line: usize, document: Value, repeats_a_key: bool) -> Vec<Manifest> {
    let mut manifests = Vec::new();
    let mut pending = vec![document];
    while let Some(mut object) = pending.pop() {
        if object.is_null() {
            continue;
        }
        let kind_of_items = object["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(String::from);
        let version = object["apiVersion"].clone();
        match object.get_mut("items") {
            Some(Value::Array(items)) => {
                // The API server leaves the type out of the items of a list such as PodList.
                for item in items.iter_mut().filter(|item| item.is_object() && item["kind"].is_null()) {
                    item["kind"] = kind_of_items.clone().into();
                    item["apiVersion"] = version.clone();
                }
                pending.extend(items.drain(..).rev());
            }
            Some(Value::Null) if kind_of_items.is_some() => {}
            _ => manifests.push(Manifest { line, object, repeats_a_key: repeats_a_key && manifests.is_empty() }),
        }
    }
    manifests
}

/// The objects of a text that has nothing but JSON objects and nulls, one after another, as `jq` prints them.
fn json_stream(text: &str) -> Option<Vec<Manifest>> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Option<serde_json::Map<String, Value>>>();
    let mut manifests = Vec::new();
    let mut line = 1;
    let mut counted = 0;
    loop {
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        let Some(object) = stream.next() else { return Some(manifests) };
        line += text[counted..start].matches('\n').count();
        counted = start;
        manifests.extend(objects(line, object.ok()?.into(), false));
    }
}

/// The documents of a YAML text, each with its first line.
fn documents(text: &str) -> Vec<(usize, String)> {
    let mut documents = vec![(1, String::new())];
    for (index, row) in text.split_inclusive('\n').enumerate() {
        let after_separator =
            row.strip_prefix("---").filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '\n', '#']));
        match (after_separator, documents.last_mut()) {
            (None, Some((_, document))) => document.push_str(row),
            (rest, _) => documents.push((index + 1, rest.unwrap_or_default().into())),
        }
    }
    documents
}

/// The parser's message without its place, or the fix where kubectl would have taken the text.
fn explain(error: &serde_saphyr::Error) -> String {
    let message = error.without_snippet().to_string();
    let explanation = if matches!(error.without_snippet(), serde_saphyr::Error::MultipleDocuments { .. }) {
        "kubectl ignores what follows the end of a document; put a line --- before it"
    } else if message.starts_with("plain scalar cannot start with '-'") {
        "within brackets a lone - needs quotes; write \"-\""
    } else if message.starts_with("comments must be separated") {
        "a comment must stand apart; put a space before the #"
    } else {
        message.split(" at line ").next().unwrap_or_default()
    };
    explanation.into()
}

/// Each document by itself, so that one that does not parse hides no other.
pub fn parse(text: &str) -> Vec<Result<Manifest, SyntaxError>> {
    if let Some(manifests) = json_stream(text) {
        return manifests.into_iter().map(Ok).collect();
    }
    let mut manifests = Vec::new();
    for (first, document) in documents(text) {
        let is_blank = |row: &&str| row.trim().is_empty() || row.trim_start().starts_with('#');
        let line = first + document.lines().take_while(is_blank).count();
        let strict = yaml(&document, DuplicateKeyPolicy::Error);
        let repeats_a_key = strict
            .as_ref()
            .is_err_and(|error| matches!(error.without_snippet(), serde_saphyr::Error::DuplicateMappingKey { .. }));
        let parsed = if repeats_a_key { yaml(&document, DuplicateKeyPolicy::LastWins) } else { strict };
        match parsed {
            Ok(document) => manifests.extend(objects(line, document, repeats_a_key).into_iter().map(Ok)),
            Err(error) => {
                let line = error.location().map_or(line, |place| first + (place.line() as usize).saturating_sub(1));
                manifests.push(Err(SyntaxError { line, message: explain(&error) }));
            }
        }
    }
    manifests
}

/// As with kubectl, a comment may be in another encoding.
pub fn text_of(path: &Path) -> anyhow::Result<String> {
    crate::files::read_lossy(path, MAX_MIB).with_context(|| path.display().to_string())
}

/// The objects of a file, all of which must parse.
pub fn read(path: &Path) -> anyhow::Result<Vec<Manifest>> {
    parse(&text_of(path)?)
        .into_iter()
        .map(|parsed| parsed.map_err(|SyntaxError { line, message }| anyhow!("{}:{line}: {message}", path.display())))
        .collect()
}

fn collect_files(folder: &Path, recursive: bool, files: &mut Vec<PathBuf>) -> std::io::Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        let is_manifest = |end: &OsStr| ["yaml", "yml", "json"].iter().any(|known| end.eq_ignore_ascii_case(known));
        // As with kubectl, a link to a folder is not followed.
        if recursive && entry.file_type()?.is_dir() {
            collect_files(&path, recursive, files)?;
        } else if path.extension().is_some_and(is_manifest) && !path.is_dir() {
            files.push(path);
        }
    }
    Ok(())
}

/// The path itself, or the manifests in it if it is a folder.
pub fn files_in(path: &Path, recursive: bool) -> anyhow::Result<Vec<PathBuf>> {
    let is_address = ["http://", "https://"].iter().any(|scheme| path.to_string_lossy().starts_with(scheme));
    anyhow::ensure!(!is_address, "{} is not fetched; download it, or pipe it to -", path.display());
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = Vec::new();
    collect_files(path, recursive, &mut files).with_context(|| path.display().to_string())?;
    anyhow::ensure!(
        !files.is_empty(),
        "{} has no .yaml, .yml or .json file; -R reads the folders in it too",
        path.display()
    );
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
        let found = Vec::from_iter(parsed.iter().map(|document| match document {
            Ok(manifest) => Ok((manifest.line, manifest.kind())),
            Err(error) => Err(error.line >= 5),
        }));
        assert_eq!(found, [Ok((2, "A")), Err(true), Ok((9, "C"))]);
    }

    #[test]
    fn deep_nesting_and_alias_bombs_are_refused() {
        let bomb: String =
            (1..30).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1)).collect();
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
            for parsed in parse(&text) {
                let line = parsed.map_or_else(|error| error.line, |manifest| manifest.line);
                prop_assert!(line <= text.lines().count() + 2);
            }
        }
    }
}
