//! `kubectl gpu doctor`: checks the cluster, Tessera's own parts and each GPU node. Each finding names its fix.

mod control;
mod leader;
mod nodes;
mod quota;
mod smoke;
mod teams;
mod webhooks;

use clap::Args;
use serde::Serialize;
use tessera_api::gpunode::{Check, Level};

use crate::Passed;
use crate::cluster::Cluster;
use crate::output::{Output, count, level, plain, table};

const MOST_NAMED: usize = 3;

#[derive(Args)]
#[command(after_help = "It changes nothing, unless --smoke is given.")]
pub struct Arguments {
    /// Check only these nodes, beside the cluster
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Also make a CUDA context in a pod with a whole GPU on each node, in the current namespace, or in Tessera's if its image
    /// needs a pull secret
    #[arg(long)]
    smoke: bool,
    #[command(flatten)]
    output: Output,
}

/// One outcome, with all the nodes that have it.
#[derive(Serialize)]
struct Finding {
    #[serde(flatten)]
    check: Check,
    nodes: Vec<String>,
}

fn not_tried(name: &str, error: &anyhow::Error) -> Check {
    Check::warning(
        name,
        format!("not tried: {error}"),
        "pass -n with a namespace in which you may create pods and claims",
    )
}

fn grouped(of_cluster: Vec<Check>, of_nodes: Vec<(String, Check)>) -> Vec<Finding> {
    let mut findings = Vec::from_iter(of_cluster.into_iter().map(|check| Finding { check, nodes: Vec::new() }));
    for (node, check) in of_nodes {
        match findings.iter_mut().find(|finding| finding.check == check) {
            Some(finding) => finding.nodes.push(node),
            None => findings.push(Finding { check, nodes: vec![node] }),
        }
    }
    findings
}

/// A row that adds a line to the finding above it.
fn continuation(line: String) -> Vec<String> {
    vec![String::new(), String::new(), String::new(), line]
}

fn text(findings: &[Finding], wide: bool) -> String {
    let mut rows = Vec::new();
    for Finding { check, nodes } in findings {
        let place = match nodes.len() {
            0 => "cluster".into(),
            1 => nodes[0].clone(),
            many => count(many, "node"),
        };
        rows.push(vec![level(check.level), plain(&check.name), place, plain(&check.message)]);
        if nodes.len() > 1 && (wide || check.level != Level::Ok) {
            let shown = if wide { nodes.len() } else { nodes.len().min(MOST_NAMED) };
            let more = if shown < nodes.len() { ", ..." } else { "" };
            rows.push(continuation(format!("on {}{more}", nodes[..shown].join(", "))));
        }
        if !check.fix.is_empty() {
            rows.push(continuation(format!("fix: {}", plain(&check.fix))));
        }
    }
    let number = |level| findings.iter().filter(|finding| finding.check.level == level).count();
    table(&["RESULT", "CHECK", "WHERE", "FINDING"], rows)
        + &format!("\n{}, {}\n", count(number(Level::Error), "error"), count(number(Level::Warning), "warning"))
}

pub async fn run(cluster: &Cluster, arguments: &Arguments) -> anyhow::Result<Passed> {
    let (mut of_cluster, installed) = control::check(cluster).await?;
    let mut of_nodes = Vec::new();
    if let Some(control::Installed { plugin, controller }) = installed {
        if let Some(controller) = controller {
            of_cluster.extend(leader::check(cluster).await?);
            of_cluster.extend(quota::check(cluster).await?);
            of_cluster.extend(teams::check(cluster).await?);
            of_cluster.push(webhooks::check(cluster, &controller).await);
        }
        let (overall, mut each) = nodes::check(cluster, &arguments.nodes).await?;
        if arguments.smoke {
            each.extend(smoke::check(cluster, &plugin, nodes::usable(&each)).await);
        }
        of_cluster.extend(overall);
        of_nodes = each;
    }
    let findings = grouped(of_cluster, of_nodes);
    arguments.output.format.show(&serde_json::json!({"findings": findings}), |wide| text(&findings, wide))?;
    Ok(findings.iter().all(|finding| finding.check.level != Level::Error))
}
