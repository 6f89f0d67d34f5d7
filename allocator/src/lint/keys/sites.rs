//! Finds every `metadata` in an object: its own, and that of the templates in it.

use serde_json::Value;

use super::table::{CLAIM, POD, TEMPLATE};

/// Something that has labels and annotations.
pub struct Site<'a> {
    /// The path from the outermost object, with a dot at its end unless it is empty.
    pub path: String,
    /// The kind of object that gets this metadata, if that is known.
    pub kind: Option<&'a str>,
    /// What has the member `metadata`.
    pub object: &'a Value,
}

impl Site<'_> {
    pub fn contains(&self, other: &Site) -> bool {
        other.path.starts_with(&self.path)
    }
}

/// The sites in `object`, the outer ones first.
pub fn sites(object: &Value) -> Vec<Site<'_>> {
    let mut sites = Vec::new();
    let mut pending = vec![Site { path: String::new(), kind: None, object }];
    while let Some(Site { path, kind, object }) = pending.pop() {
        let has_containers = object["spec"]["containers"].is_array();
        let kind = if has_containers { Some(POD) } else { kind.or(object["kind"].as_str()) };
        match object {
            // A pod's spec has no metadata but that of its volumes' claims.
            _ if has_containers => {}
            Value::Object(members) => {
                for (name, object) in members.iter().rev().filter(|(name, _)| *name != "metadata") {
                    let kind = match (kind, name.as_str()) {
                        (Some(TEMPLATE), "spec") => Some(CLAIM),
                        (_, "jobTemplate") => Some("Job"),
                        _ => None,
                    };
                    pending.push(Site { path: format!("{path}{name:.60}."), kind, object });
                }
            }
            Value::Array(items) => {
                for (index, object) in items.iter().enumerate().rev() {
                    let path = format!("{}[{index}].", path.trim_end_matches('.'));
                    pending.push(Site { path, kind: None, object });
                }
            }
            _ => {}
        }
        if object["metadata"].is_object() || matches!(kind, Some(POD | CLAIM)) {
            sites.push(Site { path, kind, object });
        }
    }
    sites
}
