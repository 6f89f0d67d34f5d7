//! `kubectl gpu fit`: how many more of a request would fit now.

mod candidate;
mod request;
mod volumes;

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, bail, ensure};
use clap::Args;
use kube::ResourceExt;
use serde::Serialize;
use tessera_allocator::{Problem, Reason};
use tessera_api::gang::parse_size;
use tessera_api::lending::Role;
use tessera_api::names::{ANNOTATION_GANG_SIZE, ANNOTATION_OPPORTUNISTIC, ANNOTATION_SAME};
use tessera_scheduler::{Examination, Obstacle};

pub use self::candidate::Candidate;
pub use self::request::Request;
use crate::Passed;
use crate::cluster::Cluster;
use crate::loans::Loans;
use crate::output::{Output, count, plain, table};
use crate::world::{Access, Purpose, World, has_pod_affinity};

const MOST_NODES: usize = 20;
/// Where the count stops, unless `--at-least` asks for more.
const MOST_COPIES: usize = 100_000;
/// The same for a pod each copy of which must be judged against all the earlier ones.
const MOST_INTERDEPENDENT_COPIES: usize = 2_000;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  kubectl gpu fit 8\n  kubectl gpu fit 1g.10gb --cpu 2\n  kubectl gpu fit 10Gi --compute 25\n  kubectl gpu fit -f job.yaml"
)]
pub struct Arguments {
    #[command(flatten)]
    request: Request,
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
    obstacle: Obstacle,
    explanation: String,
    /// What was not judged, and what else limits the answer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

/// Refuses a pod that nobody could allocate GPUs for.
fn check_claims(candidate: &Candidate, world: &mut World) -> anyhow::Result<()> {
    ensure!(!candidate.claims.iter().all(|claim| world.is_foreign(claim)), "{} asks for no GPU", candidate.title);
    for claim in &candidate.claims {
        let devices = serde_json::to_string(&claim.spec.as_ref().and_then(|spec| spec.devices.as_ref()))?;
        match world.classes.need(&devices, None) {
            Ok(_) | Err(Problem::NotOurs | Problem::Unjudged(_)) => {}
            Err(problem) => return Err(problem).with_context(|| format!("a claim of {}", candidate.title)),
        }
    }
    Ok(())
}

fn most_copies(candidate: &Candidate, world: &World) -> usize {
    let has_spread = candidate.pod.spec.as_ref().is_some_and(|spec| spec.topology_spread_constraints.is_some());
    let shares_more_than_nodes = [world.volumes, world.other_devices].contains(&Access::Read);
    if has_spread || has_pod_affinity(&candidate.pod) || shares_more_than_nodes {
        MOST_INTERDEPENDENT_COPIES
    } else {
        MOST_COPIES
    }
}

/// Checks the request, and makes the world ready to judge it.
pub fn prepare(candidate: &mut Candidate, world: &mut World) -> anyhow::Result<()> {
    check_claims(candidate, world)?;
    if world.other_devices == Access::Forbidden {
        candidate.drop_claims(|claim| world.is_foreign(claim));
    }
    volumes::prepare(&mut candidate.pod, &candidate.declared, world);
    world.apply_reservations(None);
    Ok(())
}

/// What a pod of a gang should know of the count.
fn gang_note(candidate: &Candidate) -> Option<String> {
    let annotations = candidate.pod.annotations();
    let size = parse_size(annotations.get(ANNOTATION_GANG_SIZE)?).ok()?;
    let same = if annotations.contains_key(ANNOTATION_SAME) { ", all in one domain of tessera.dev/same" } else { "" };
    Some(format!("The count is of single pods. The gang starts only where {size} of them fit{same}."))
}

/// What the count leaves out while GPUs are lent, or can be.
fn loans_note(candidate: &Candidate, loans: &Loans) -> Option<String> {
    if candidate.pod.annotations().contains_key(ANNOTATION_OPPORTUNISTIC) {
        let lendable: usize = loans.0.values().map(|report| report.lendable.len()).sum();
        if lendable > 0 {
            return Some(format!("The count leaves out {} that idle owners can lend.", count(lendable, "GPU")));
        }
    } else if loans.participants().any(|pod| pod.role == Role::Guest) {
        return Some("The count leaves out the room that guests on lent GPUs would give up to this pod.".into());
    }
    None
}

/// Places copies of the pod until one does not fit.
fn judge(mut candidate: Candidate, mut world: World, at_least: usize) -> anyhow::Result<Report> {
    prepare(&mut candidate, &mut world)?;
    candidate.notes.extend(gang_note(&candidate));
    let copies = most_copies(&candidate, &world).max(at_least);
    let fit = world.scheduler.fit(&candidate.pod, &candidate.claims, copies, Instant::now());

    let mut notes = [candidate.notes, world.notes].concat();
    let (obstacle, explanation) = match fit.rest {
        Some(Examination::Waits(explanation, _)) => (explanation.obstacle, explanation.message),
        Some(Examination::Delegated(why)) => {
            notes.push(format!("More may fit, but only kube-scheduler can tell. {why}"));
            (Obstacle::Gpus(Reason::Unjudged), why)
        }
        None => {
            let stopped = format!("The count stopped at {copies}, and more may fit; --at-least makes it go further.");
            notes.push(stopped.clone());
            (Obstacle::Gpus(Reason::GaveUp), stopped)
        }
        Some(_) => bail!("{} asks for no GPU", candidate.title),
    };
    let mut nodes = BTreeMap::new();
    for placement in &fit.placements {
        *nodes.entry(placement.node.clone()).or_default() += 1;
    }
    Ok(Report { request: candidate.title, fits: fit.placements.len(), nodes, obstacle, explanation, notes })
}

fn room(report: &Report, wide: bool) -> String {
    if report.fits == 0 && report.obstacle == Obstacle::Gpus(Reason::Unjudged) {
        return format!("Tessera cannot count the room for {}.\n", report.request);
    }
    if report.fits == 0 {
        return format!("No room now for {}.\n{}\n", report.request, plain(&report.explanation));
    }
    let mut nodes = Vec::from_iter(&report.nodes);
    nodes.sort_by_key(|(_, fits)| std::cmp::Reverse(**fits));
    let shown = if wide { nodes.len() } else { nodes.len().min(MOST_NODES) };
    let more =
        if shown < nodes.len() { format!("and {}\n", count(nodes.len() - shown, "more node")) } else { String::new() };
    let heading = format!(
        "Room for {} more, on {}, of this request: {}.\n",
        report.fits,
        count(nodes.len(), "node"),
        report.request
    );
    let rows = nodes[..shown].iter().map(|(node, fits)| vec![node.to_string(), fits.to_string()]);
    heading + &table(&["NODE", "FITS"], rows) + &more
}

fn text(report: &Report, wide: bool) -> String {
    room(report, wide) + &String::from_iter(report.notes.iter().map(|note| format!("Note: {}\n", plain(note))))
}

pub async fn run(cluster: &Cluster, arguments: &Arguments) -> anyhow::Result<Passed> {
    let mut candidate = arguments.request.candidate(cluster).await?;
    candidate.notes.extend(Loans::read(cluster).await?.and_then(|loans| loans_note(&candidate, &loans)));
    let world = World::read(cluster, &[&candidate.pod], &Vec::from_iter(&candidate.claims), Purpose::Placing).await?;
    let report = judge(candidate, world, arguments.at_least)?;
    arguments.output.format.show(&report, |wide| text(&report, wide))?;
    Ok(report.fits >= arguments.at_least)
}

#[cfg(test)]
mod tests;
