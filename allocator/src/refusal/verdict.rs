//! What one node's devices, CPU and memory say to a pod.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};
use tessera_api::devices::is_published;

use super::Reason;
use crate::budget::{Budget, Unfinished};
use crate::finder::Finder;
use crate::hardware::{GpuSet, members, set_of};
use crate::offers::{Miss, Offers};
use crate::search::{self, MAX_RESULTS, Outcome, Room};
use crate::{Node, PlacementOptions, PodRequest};

const MAX_CACHED: usize = 50_000;
/// kube-scheduler tries every order of a node's devices before it refuses a claim. This many orders take it a second.
const ORDERS_THAT_STALL: f64 = 5_000.0;

/// What a verdict's words are about.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    /// They follow the node's name.
    Node,
    /// The same, and a GPU has enough free, though not in the right shape.
    Gap,
    /// The node can take the pod now.
    Room,
    /// The node is too small, and kube-scheduler would take long to find that out.
    Oversized,
    /// A GPU is out of service, and the healthy ones could hold the pod too if they were free.
    UnhealthyOrBusy,
    Claim,
    /// A kind of device that an administrator could turn on.
    Settings,
}

/// What one node says. Among equal reasons a higher `closeness` is nearer.
#[derive(Clone)]
pub struct Verdict {
    pub reason: Reason,
    pub closeness: f64,
    pub detail: Arc<str>,
    pub subject: Subject,
    /// The free capacity of its matching GPUs, and what the pod takes there, in GPUs.
    pub free: f64,
    pub wanted: f64,
}

impl Verdict {
    pub fn new(reason: Reason, closeness: f64, detail: impl Into<Arc<str>>) -> Verdict {
        Verdict { reason, closeness, detail: detail.into(), subject: Subject::Node, free: 0.0, wanted: 0.0 }
    }

    fn about(self, subject: Subject) -> Verdict {
        Verdict { subject, ..self }
    }
}

/// Verdicts by request and state of the node.
#[derive(Default)]
pub struct Verdicts(FxHashMap<(u64, u64), Verdict>);

impl Verdicts {
    pub(crate) fn of(
        &mut self,
        finder: &mut Finder,
        node: &Node,
        pod: &PodRequest,
        budget: &mut Budget,
    ) -> Result<Verdict, Unfinished> {
        if pod.reads_identity() {
            return judge(finder, node, pod, budget);
        }
        let key = (FxBuildHasher.hash_one((&pod.needs, pod.resources, node.facts.allocatable)), node.state);
        if let Some(known) = self.0.get(&key) {
            return Ok(known.clone());
        }
        let verdict = judge(finder, node, pod, budget)?;
        if self.0.len() >= MAX_CACHED {
            self.0.clear();
        }
        self.0.insert(key, verdict.clone());
        Ok(verdict)
    }
}

pub fn rounded(gpus: f64) -> f64 {
    (gpus * 100.0).round() / 100.0
}

/// The verdict on a node where a selector fails, or where some request has no candidate at all.
fn unmatched(offers: &[Arc<Offers>]) -> Option<Verdict> {
    let of_claim = |reason, closeness, text: &str| Verdict::new(reason, closeness, text).about(Subject::Claim);
    if let Some(failure) = offers.iter().find_map(|offers| offers.failure.as_ref()) {
        let reason = if failure.unsupported { Reason::Unjudged } else { Reason::SelectorFailed };
        return Some(of_claim(reason, 0.0, &failure.message));
    }
    let mut requests = offers.iter().flat_map(|offers| &offers.choices);
    let hopeless = requests.find(|request| request.iter().all(|choices| choices.candidates.is_empty()))?;
    Some(match hopeless.iter().filter_map(|choices| choices.nearest_miss.as_ref()).max() {
        None => Verdict::new(Reason::NoDevices, 0.0, "offers no device"),
        Some(Miss::NotOffered(text)) => of_claim(Reason::NoMatch, 0.5, text).about(Subject::Settings),
        Some(Miss::Selector(position, text)) => of_claim(Reason::NoMatch, *position as f64, text),
        Some(Miss::Lacks(text)) => of_claim(Reason::NoMatch, 100.0, text),
        Some(Miss::SelectorFailed(text)) => of_claim(Reason::SelectorFailed, 0.0, text),
        Some(Miss::TooSmall(mib, text)) => {
            Verdict::new(Reason::TooLarge, f64::from(*mib), format!("comes nearest, but {text}"))
        }
        Some(Miss::Config(text)) => of_claim(Reason::InvalidConfig, 0.0, text),
    })
}

/// The GPUs that have a candidate.
pub fn matching(offers: &[Arc<Offers>]) -> GpuSet {
    let choices = offers.iter().flat_map(|offers| offers.choices.iter().flatten());
    set_of(choices.flat_map(|choices| &choices.candidates).map(|candidate| candidate.gpu))
}

/// An alternative that nothing on the node matches does not count.
fn fewest_devices(pod: &PodRequest, offers: &[Arc<Offers>]) -> usize {
    let requests = pod.needs.iter().zip(offers).flat_map(|(claim, offers)| claim.requests.iter().zip(&offers.choices));
    let fewest = requests.filter_map(|(alternatives, choices)| {
        let possible = alternatives.iter().zip(choices).filter(|(_, choices)| !choices.candidates.is_empty());
        possible.map(|(alternative, _)| alternative.count.unwrap_or(1)).min()
    });
    fewest.fold(0, usize::saturating_add)
}

/// [`Subject::Oversized`] if kube-scheduler would stall on a pod that the node cannot hold.
fn subject_of_too_many(node: &Node, pod: &PodRequest, offers: &[Arc<Offers>]) -> Subject {
    let published = |choices: &crate::offers::Choices| {
        choices.candidates.iter().filter(|candidate| is_published(candidate.part, node.partitionable())).count()
    };
    let devices = offers.iter().flat_map(|offers| offers.choices.iter().flatten()).map(published).max().unwrap_or(0);
    let wanted = fewest_devices(pod, offers);
    let orders: f64 = (0..wanted.min(devices)).map(|taken| (devices - taken) as f64).product();
    if wanted > 1 && orders > ORDERS_THAT_STALL { Subject::Oversized } else { Subject::Node }
}

fn too_large(node: &Node, pod: &PodRequest, offers: &[Arc<Offers>]) -> Verdict {
    let count = f64::from(matching(offers).count_ones());
    let wanted = search::least(offers);
    let devices = fewest_devices(pod, offers);
    let why = if wanted > count + 1e-6 && wanted >= devices as f64 {
        format!("the pod needs {devices}")
    } else if wanted > count + 1e-6 {
        format!("the pod's {devices} devices add up to {} GPUs", rounded(wanted))
    } else if pod.needs.iter().any(|claim| claim.fewest_devices() > MAX_RESULTS) {
        format!("Kubernetes allows one claim at most {MAX_RESULTS} devices")
    } else {
        "they cannot meet all requests and constraints at once".into()
    };
    Verdict::new(Reason::TooLarge, count, format!("comes nearest with {count} matching GPUs, but {why}"))
        .about(subject_of_too_many(node, pod, offers))
}

fn busy(node: &Node, offers: &[Arc<Offers>]) -> Verdict {
    let healthy = matching(offers) & node.hardware.healthy;
    let wanted = search::least(offers);
    let free: f64 = members(healthy).map(|gpu| node.free_of(gpu)).sum();
    let roomiest = members(healthy).map(|gpu| node.free_of(gpu)).fold(0.0, f64::max);
    let untouched = (healthy & node.untouched()).count_ones();
    let percent = roomiest * 100.0;
    let verdict = if wanted >= 1.0 && f64::from(untouched) >= wanted {
        let detail = format!("has {untouched} free GPUs, but they cannot meet all requests and constraints at once");
        Verdict::new(Reason::Busy, untouched.into(), detail)
    } else if wanted >= 1.0 {
        let detail = format!("comes nearest with {untouched} of the {} free GPUs needed", rounded(wanted));
        Verdict::new(Reason::Busy, untouched.into(), detail)
    } else if roomiest + 1e-6 >= wanted {
        Verdict::new(Reason::Busy, roomiest, format!("comes nearest with {percent:.0}% of a GPU free"))
            .about(Subject::Gap)
    } else {
        let needed = wanted * 100.0;
        let detail =
            format!("comes nearest with {percent:.0}% of a GPU free, where {needed:.0}% is needed in one piece");
        Verdict::new(Reason::Busy, roomiest, detail)
    };
    Verdict { free, wanted, ..verdict }
}

/// The verdict on a node that would have room if its GPUs were all healthy and untainted.
fn out_of_service(node: &Node, matching: GpuSet) -> Option<Verdict> {
    let tainted = set_of(node.taints.iter().map(|taint| taint.gpu));
    let lost = matching & (!node.hardware.healthy | tainted);
    // The emptiest is named, since its return helps most.
    let gpu = node.emptiest_of(lost)?;
    let why = node.gpus()[gpu].unhealthy.clone().or_else(|| {
        let taint = &node.taints.iter().find(|taint| taint.gpu == gpu)?.taint;
        Some(format!(
            "a DeviceTaintRule gives it the taint {}:{}, which the claim does not tolerate",
            taint.key, taint.effect
        ))
    })?;
    let others = match lost.count_ones() - 1 {
        0 => String::new(),
        more => format!(", and {more} more"),
    };
    Some(Verdict::new(Reason::Unhealthy, 0.0, format!("has GPU {gpu} out of service ({why}){others}")))
}

fn judge(finder: &mut Finder, node: &Node, pod: &PodRequest, budget: &mut Budget) -> Result<Verdict, Unfinished> {
    let offers = finder.offers(node, pod, budget)?;
    if let Some(verdict) = unmatched(&offers) {
        return Ok(verdict);
    }
    if let Some(shortage) = node.facts.allocatable.lacks(pod.resources) {
        return Ok(Verdict::new(Reason::TooLarge, f64::MAX, format!("has {shortage} even when empty")));
    }
    let mut try_in = |room| finder.any(node, pod, room, budget);
    let now = Room::now(node, PlacementOptions::default());
    match (try_in(now)?, node.free().lacks(pod.resources)) {
        (Outcome::Found(..), Some(shortage)) => {
            let closeness = node.free().cpu_millis as f64;
            return Ok(Verdict::new(Reason::NoCpuOrMemory, closeness, format!("has the GPUs but {shortage}")));
        }
        (Outcome::Found(..), None) => {
            return Ok(Verdict::new(Reason::Busy, f64::MAX, "has just got room").about(Subject::Room));
        }
        (Outcome::GaveUp, _) => {
            let verdict = Verdict::new(Reason::GaveUp, 0.0, "has too many combinations to try");
            return Ok(verdict.about(subject_of_too_many(node, pod, &offers)));
        }
        (Outcome::Impossible | Outcome::Failed, _) => {}
    }
    if node.saved != 0 && try_in(Room { blocked: 0, ..now })?.is_found() {
        return Ok(Verdict::new(Reason::Saved, 0.0, format!("is saving {} GPUs", node.saved.count_ones())));
    }
    let emptied = Room::emptied(node);
    let fits_when_empty = !matches!(try_in(emptied)?, Outcome::Impossible);
    let base = if fits_when_empty { now } else { emptied };
    let all_healthy = Room { present: matching(&offers), untainted: true, ..base };
    if let Some(verdict) = out_of_service(node, all_healthy.present)
        && try_in(all_healthy)?.is_found()
    {
        return Ok(if fits_when_empty {
            Verdict { closeness: 1.0, ..verdict.about(Subject::UnhealthyOrBusy) }
        } else {
            verdict
        });
    }
    Ok(if fits_when_empty { busy(node, &offers) } else { too_large(node, pod, &offers) })
}
