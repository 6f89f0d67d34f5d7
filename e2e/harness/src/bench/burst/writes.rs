//! The writes that the API server has answered, from its own metrics. They are those of all its clients.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::cluster::Cluster;

const VERBS: [&str; 6] = ["POST", "PUT", "PATCH", "APPLY", "DELETE", "DELETECOLLECTION"];
/// Kinds of write that are rarer than this, for each pod, are in the total only.
const LEAST_SHOWN: f64 = 0.02;

/// Counts by verb and resource, and by the answer where that was a refusal.
#[derive(Debug, PartialEq)]
pub struct Writes(BTreeMap<String, f64>);

fn label<'a>(labels: &'a str, name: &str) -> &'a str {
    let value = labels.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    value.unwrap_or_default().trim_matches('"')
}

/// `None` for a read, a dry run or a Lease. Leases are written by the clock, and not for pods.
fn kind_of_write(labels: &str) -> Option<String> {
    let [verb, resource, subresource, code, dry_run] =
        ["verb", "resource", "subresource", "code", "dry_run"].map(|name| label(labels, name));
    if !VERBS.contains(&verb) || resource == "leases" || !dry_run.is_empty() {
        return None;
    }
    let slash = if subresource.is_empty() { "" } else { "/" };
    let refusal = if code.starts_with('2') { String::new() } else { format!(", answered {code}") };
    Some(format!("{verb} {resource}{slash}{subresource}{refusal}"))
}

impl Writes {
    fn parse(metrics: &str) -> Result<Writes> {
        let mut counts = BTreeMap::new();
        for sample in metrics.lines().filter_map(|line| line.strip_prefix("apiserver_request_total{")) {
            let (labels, count) = sample.rsplit_once("} ").with_context(|| format!("reading {sample}"))?;
            if let Some(kind) = kind_of_write(labels) {
                *counts.entry(kind).or_default() += count.parse::<f64>()?;
            }
        }
        ensure!(!counts.is_empty(), "the API server's metrics count no writes");
        Ok(Writes(counts))
    }

    pub fn read(cluster: &Cluster) -> Result<Writes> {
        Writes::parse(&cluster.api.get_text("/metrics")?)
    }

    pub fn since(mut self, earlier: &Writes) -> Writes {
        for (kind, count) in &mut self.0 {
            *count -= earlier.0.get(kind).unwrap_or(&0.0);
        }
        self
    }

    pub fn print_for_each(&self, pods: usize) {
        let mut rows = Vec::from_iter(self.0.iter().map(|(kind, count)| (kind, count / pods as f64)));
        rows.sort_by(|(_, left), (_, right)| right.total_cmp(left));
        let total: f64 = rows.iter().map(|(_, each)| each).sum();
        println!("    {total:5.2} API writes for each bound pod, from all clients, apart from Leases:");
        for (kind, each) in rows.iter().filter(|(_, each)| *each >= LEAST_SHOWN) {
            println!("    {each:5.2}   {kind}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_writes_by_verb_resource_and_refusal() -> Result<()> {
        let metrics = r#"
# TYPE apiserver_request_total counter
apiserver_request_total{code="200",dry_run="",resource="pods",subresource="",verb="GET"} 9
apiserver_request_total{code="200",dry_run="",resource="leases",subresource="",verb="PUT"} 8
apiserver_request_total{code="201",dry_run="All",resource="pods",subresource="",verb="POST"} 7
apiserver_request_total{code="201",dry_run="",resource="pods",subresource="binding",verb="POST"} 6
apiserver_request_total{code="200",dry_run="",resource="events",subresource="",verb="APPLY"} 1
apiserver_request_total{code="201",dry_run="",resource="events",subresource="",verb="APPLY"} 4
apiserver_request_total{code="409",dry_run="",resource="pods",subresource="",verb="PATCH"} 2"#;
        let expected = [("POST pods/binding", 6.0), ("APPLY events", 5.0), ("PATCH pods, answered 409", 2.0)];
        assert_eq!(Writes::parse(metrics)?, Writes(expected.map(|(kind, count)| (kind.into(), count)).into()));
        Ok(())
    }
}
