//! `kubectl gpu fit`: how many more of a request would fit now.

mod request;

use std::collections::BTreeMap;

use clap::Args;
use serde::Serialize;
use tessera_allocator::{Allocator, Demand, Leeway, Reason};

use crate::Passed;
use crate::cluster::Cluster;
use crate::output::{Output, count, plain, table};
use crate::snapshot::{self, Snapshot};

const MOST_NODES: usize = 20;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  kubectl gpu fit 8\n  kubectl gpu fit 1g.10gb --cpu 2\n  kubectl gpu fit 10Gi --compute 25\n  kubectl gpu fit -f job.yaml"
)]
pub struct Arguments {
    #[command(flatten)]
    request: request::Request,
    /// Exit with 1 unless this many fit
    #[arg(long, value_name = "N", default_value_t = 0)]
    at_least: usize,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report {
    request: String,
    fits: usize,
    nodes: BTreeMap<String, usize>,
    /// What keeps the next one out.
    obstacle: Reason,
    explanation: String,
}

/// Nodes do not bear on each other, so each is filled by itself.
fn fill(allocator: &mut Allocator, demand: &Demand) -> BTreeMap<String, usize> {
    let mut nodes = BTreeMap::new();
    for name in Vec::from_iter(allocator.fleet.nodes().map(|node| node.name.clone())) {
        while let Some(placement) = allocator.place_on(&name, demand, Leeway::default()) {
            *nodes.entry(name.clone()).or_default() += 1;
            allocator.fleet.update(&name, |node| {
                node.requested += demand.resources;
                placement.held().into_iter().for_each(|(gpu, part)| node.take(gpu, part));
            });
        }
    }
    nodes
}

fn text(report: &Report, wide: bool) -> String {
    if report.fits == 0 {
        return format!("No room now for {}.\n{}\n", report.request, plain(&report.explanation));
    }
    let mut nodes = Vec::from_iter(&report.nodes);
    nodes.sort_by_key(|(_, fits)| std::cmp::Reverse(**fits));
    let shown = if wide { nodes.len() } else { nodes.len().min(MOST_NODES) };
    let more =
        if shown < nodes.len() { format!("and {}\n", count(nodes.len() - shown, "more node")) } else { String::new() };
    format!("Room for {} more, on {}, of this request: {}.\n", report.fits, count(nodes.len(), "node"), report.request)
        + &table(&["NODE", "FITS"], nodes[..shown].iter().map(|(node, fits)| vec![node.to_string(), fits.to_string()]))
        + &more
}

pub async fn run(cluster: &Cluster, arguments: &Arguments) -> anyhow::Result<Passed> {
    let (request, demand) = arguments.request.demand(cluster, &mut snapshot::catalog(cluster).await?).await?;
    let Snapshot { mut allocator, .. } = Snapshot::read(cluster).await?;
    let nodes = fill(&mut allocator, &demand);
    let refusal = allocator.explain(&demand, &[], None);
    let report = Report {
        request,
        fits: nodes.values().sum(),
        nodes,
        obstacle: refusal.reason,
        explanation: refusal.to_string(),
    };
    arguments.output.format.show(&report, |wide| text(&report, wide))?;
    Ok(report.fits >= arguments.at_least)
}
