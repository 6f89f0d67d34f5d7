//! The labels of an object.

use std::collections::BTreeMap;

/// Whatever a selector can be matched against.
pub trait Labelled {
    fn label(&self, key: &str) -> Option<&str>;
}

impl Labelled for BTreeMap<String, String> {
    fn label(&self, key: &str) -> Option<&str> {
        self.get(key).map(String::as_str)
    }
}

/// Keys and values, in the order of the keys. A `BTreeMap` would take over 500 bytes for a single label.
#[derive(Debug, PartialEq, Hash)]
pub struct Labels(Box<[(Box<str>, Box<str>)]>);

impl Labels {
    pub fn new(labels: &BTreeMap<String, String>) -> Labels {
        Labels(labels.iter().map(|(key, value)| (key.as_str().into(), value.as_str().into())).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }
}

impl Labelled for Labels {
    fn label(&self, key: &str) -> Option<&str> {
        let position = self.0.binary_search_by(|(own, _)| (**own).cmp(key)).ok()?;
        Some(&self.0[position].1)
    }
}
