//! What the rows of a report stand for.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use tessera_api::accounting::LabelKey;

pub const FORMS: [&str; 4] = ["namespace", "budget", "model", "label:"];

/// The value that each namespace now has for the label by which a report is grouped.
pub type NamespaceLabels = BTreeMap<String, Option<String>>;

#[derive(Clone, Debug, PartialEq)]
pub enum Grouping {
    Namespace,
    Budget,
    Model,
    Label(LabelKey),
}

impl Grouping {
    pub fn label_key(&self) -> Option<&LabelKey> {
        match self {
            Grouping::Label(key) => Some(key),
            _ => None,
        }
    }
}

impl FromStr for Grouping {
    type Err = String;

    fn from_str(text: &str) -> Result<Grouping, String> {
        match text.split_once(':') {
            Some((kind, key)) if kind.eq_ignore_ascii_case("label") => key.parse().map(Grouping::Label),
            _ => match text.to_ascii_lowercase().as_str() {
                "namespace" | "namespaces" | "ns" => Ok(Grouping::Namespace),
                "budget" | "budgets" => Ok(Grouping::Budget),
                "model" | "models" => Ok(Grouping::Model),
                _ => Err("use namespace, budget, model, or label:KEY as in label:team".into()),
            },
        }
    }
}

impl fmt::Display for Grouping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Grouping::Namespace => f.write_str("namespace"),
            Grouping::Budget => f.write_str("budget"),
            Grouping::Model => f.write_str("model"),
            Grouping::Label(key) => write!(f, "label:{}", key.as_str()),
        }
    }
}
