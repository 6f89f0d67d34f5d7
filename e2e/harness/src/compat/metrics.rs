//! The names, types and labels of the metrics that the programs serve.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::Break;

/// By program.
pub type Metrics = BTreeMap<String, Families>;
/// By name. A counter's is without `_total`, as in OpenMetrics.
pub type Families = BTreeMap<String, Family>;

#[derive(Serialize, Deserialize)]
pub struct Family {
    r#type: String,
    /// Those of all its series together.
    labels: BTreeSet<String>,
}

/// Reads OpenMetrics text, such as the pages of several replicas one after another. A family with no series is left out.
pub fn parse(text: &str) -> Result<Families> {
    let label = Regex::new(r#"(\w+)="(?:[^"\\]|\\.)*""#)?;
    let mut families = Families::new();
    let mut declared = None;
    for line in text.lines() {
        if let Some(declaration) = line.strip_prefix("# TYPE ") {
            declared = declaration.split_once(' ');
        } else if !line.starts_with('#') && !line.is_empty() {
            let (name, r#type) = declared.with_context(|| format!("the series `{line}` has no type"))?;
            let family = families
                .entry(name.to_owned())
                .or_insert_with(|| Family { r#type: r#type.to_owned(), labels: BTreeSet::new() });
            family.labels.extend(label.captures_iter(line).map(|found| found[1].to_owned()));
        }
    }
    Ok(families)
}

pub fn breaks(released: &Metrics, today: &Metrics) -> Vec<Break> {
    let mut breaks = Vec::new();
    for (program, families) in released {
        for (name, before) in families {
            let metric = format!("the metric {name} of {program}");
            let Some(now) = today.get(program).and_then(|served| served.get(name)) else {
                breaks.push(format!("{metric} is gone"));
                continue;
            };
            if now.r#type != before.r#type {
                breaks.push(format!("{metric} was a {}, and is now a {}", before.r#type, now.r#type));
            }
            breaks
                .extend(before.labels.difference(&now.labels).map(|label| format!("{metric} lost the label {label}")));
        }
    }
    breaks
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASED: &str =
        "# HELP up Whether.\n# TYPE up gauge\nup{node=\"a,b=\\\"c\\\"\"} 1\nup{gpu=\"0\"} 1\n# EOF\n";

    fn breaks_of(today: &str) -> Vec<Break> {
        let metrics = |text: &str| Metrics::from([("plugin".into(), parse(text).unwrap())]);
        breaks(&metrics(RELEASED), &metrics(today))
    }

    #[test]
    fn each_change_of_a_metric_is_named() {
        for (today, expected) in [
            (RELEASED.replace("up", "online"), "is gone"),
            ("# TYPE up gauge\n".into(), "is gone"),
            (RELEASED.replace("gauge", "counter"), "was a gauge, and is now a counter"),
            (RELEASED.replace("gpu=", "index="), "lost the label gpu"),
        ] {
            assert_eq!(breaks_of(&today), [format!("the metric up of plugin {expected}")]);
        }
    }

    #[test]
    fn new_metrics_and_labels_break_nothing() {
        let today = "# TYPE up gauge\nup{node=\"a\",gpu=\"1\",zone=\"z\"} 0\n# TYPE new counter\nnew_total 3\n";
        assert_eq!(breaks_of(today), [""; 0]);
    }
}
