//! `kubectl gpu defrag`: the fewest moves that would free a request. A move is an eviction, after which the pod's
//! controller makes it again.

mod apply;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use clap::Args;
use kube::ResourceExt;
use serde::Serialize;
use tessera_api::names::ANNOTATION_GANG_SIZE;
use tessera_scheduler::{Defragmentation, Examination, Version};

use crate::Passed;
use crate::cluster::Cluster;
use crate::fit::{self, Candidate, Request};
use crate::output::{Format, Output, count, duration, plain, table};
use crate::world::{Purpose, World};

#[derive(Args)]
#[command(
    after_help = "It moves the replicas of Deployments and StatefulSets, and other owned pods with tessera.dev/movable: \"true\". It moves none of a gang, or with \"false\".\n\nExamples:\n  kubectl gpu defrag 8\n  kubectl gpu defrag -f pod.yaml --apply"
)]
pub struct Arguments {
    #[command(flatten)]
    request: Request,
    /// Make the moves
    #[arg(long)]
    apply: bool,
    /// Stop waiting for the moved pods after this long
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "5m", requires = "apply")]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Move {
    namespace: String,
    pod: String,
    /// A node that has room for its replacement.
    to: String,
    #[serde(skip)]
    version: Version,
}

#[derive(Default, Serialize)]
struct Report {
    request: String,
    /// Where the request then fits. `None` if no moves can free it.
    node: Option<String>,
    /// The device names of the GPUs that it then uses.
    gpus: BTreeSet<String>,
    moves: Vec<Move>,
    /// Why no moves can free it.
    explanation: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

fn plan(mut candidate: Candidate, mut world: World) -> anyhow::Result<Report> {
    anyhow::ensure!(
        !candidate.pod.annotations().contains_key(ANNOTATION_GANG_SIZE),
        "{} is a gang, and defrag frees room for one pod; submit the gang, and the controller moves the pods that have tessera.dev/movable",
        candidate.title
    );
    fit::prepare(&mut candidate, &mut world)?;
    let found = world.scheduler.defragment(&candidate.pod, &candidate.claims, Instant::now());
    let mut report =
        Report { request: candidate.title, notes: [candidate.notes, world.notes].concat(), ..Report::default() };
    match found {
        Defragmentation::Possible(placement, moves) => {
            report.gpus = placement.picks.iter().map(|pick| placement.device_id(pick).gpu).collect();
            report.node = Some(placement.node);
            for planned in moves {
                let namespace = planned.pod.key.namespace().into();
                let pod = planned.pod.key.name().into();
                report.moves.push(Move { namespace, pod, to: planned.to, version: planned.pod });
            }
        }
        Defragmentation::Protected => {
            report.explanation = Some("PodDisruptionBudgets protect the pods that are in the way.".into())
        }
        Defragmentation::Impossible(Examination::Waits(explanation, _)) => {
            report.explanation = Some(explanation.message)
        }
        Defragmentation::Impossible(Examination::Delegated(why)) => report.explanation = Some(why),
        _ => anyhow::bail!("{} asks for no GPU", report.request),
    }
    Ok(report)
}

fn text(report: &Report, applies: bool) -> String {
    let request = &report.request;
    let mut text = match &report.node {
        None => format!("No moves can free {request}.\n{}\n", plain(report.explanation.as_deref().unwrap_or_default())),
        Some(node) if report.moves.is_empty() => format!("No move is needed: {node} has room for {request}.\n"),
        Some(node) => {
            let rows = report
                .moves
                .iter()
                .map(|planned| vec![format!("{}/{}", planned.namespace, planned.pod), planned.to.clone()]);
            let hint = if applies { "" } else { "Nothing was changed. Pass --apply to evict these pods.\n" };
            format!(
                "{} would free {request} on {node}.\n{}{hint}",
                count(report.moves.len(), "move"),
                table(&["POD", "HAS ROOM ON"], rows)
            )
        }
    };
    text.extend(report.notes.iter().map(|note| format!("Note: {}\n", plain(note))));
    text
}

pub async fn run(cluster: &Cluster, arguments: &Arguments) -> anyhow::Result<Passed> {
    let candidate = arguments.request.candidate(cluster).await?;
    let world = World::read(cluster, &[&candidate.pod], &Vec::from_iter(&candidate.claims), Purpose::Moving).await?;
    if arguments.apply {
        anyhow::ensure!(world.notes.is_empty(), "nothing is moved on a partial view. {}", world.notes.join(" "));
    }
    let report = plan(candidate, world)?;
    let format = arguments.output.format;
    format.show(&report, |_wide| text(&report, arguments.apply))?;
    match &report.node {
        Some(node) if arguments.apply && !report.moves.is_empty() => {
            let is_text = matches!(format, Format::Text | Format::Wide);
            apply::make_moves(cluster, node, &report, arguments.timeout, is_text).await
        }
        node => Ok(node.is_some()),
    }
}
