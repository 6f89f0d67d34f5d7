//! Why a demand has no placement. Nothing in a refusal names another pod, claim or namespace.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::hardware::{GpuSet, members};
use crate::offers::{self, Miss, Offers};
use crate::search::{self, Outcome, Room};
use crate::{Demand, Leeway, Node};

/// What stands in the way on a node. A later variant is nearer to a fit, and the nearest speaks for the fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Reason {
    NoDevices,
    NoMatch,
    TooLarge,
    InvalidConfig,
    NodeOffline,
    NodeExcluded,
    Unhealthy,
    Busy,
    Fragmented,
    GaveUp,
    Saved,
    NoCpuOrMemory,
    SelectorFailed,
    /// Only kube-scheduler can evaluate the claim.
    Unjudged,
    /// A ResourceQuota on an old resource name is used up. Only the controller knows this one.
    Quota,
    /// A claim of the pod does not exist yet. Only the controller knows this one.
    NoClaim,
}

impl Reason {
    /// Whether the demand can come to fit with no change to it or to the nodes.
    pub fn waiting_helps(self) -> bool {
        matches!(
            self,
            Reason::Quota | Reason::Busy | Reason::Fragmented | Reason::GaveUp | Reason::Saved | Reason::NoCpuOrMemory
        )
    }

    /// The headline, the words for a count of nodes, and what to do.
    fn words(self) -> (&'static str, &'static str, &'static str) {
        let wait = "Waiting can help.";
        match self {
            Reason::NoDevices => (
                "No node publishes GPUs",
                "without GPUs on offer",
                "Waiting will not help unless a GPU node is starting; see `kubectl get gpunodes`.",
            ),
            Reason::NoMatch => {
                ("No device matches the claim", "with no match", "Waiting will not help; change the claim.")
            }
            Reason::TooLarge => {
                ("The request is larger than any node can hold", "too small", "Waiting will not help; ask for less.")
            }
            Reason::InvalidConfig => {
                ("The claim's config cannot be used", "refused by the config", "Waiting will not help.")
            }
            Reason::NodeOffline => (
                "The nodes that could hold it are out of service",
                "out of service",
                "Waiting helps only if they come back; see `kubectl get gpunodes`.",
            ),
            Reason::NodeExcluded => (
                "The pod cannot go to the nodes that could hold it",
                "excluded",
                "Waiting will not help; change the pod or the nodes.",
            ),
            Reason::Unhealthy => (
                "The GPUs that it needs are unhealthy or cordoned",
                "unhealthy or cordoned",
                "Waiting helps only if they come back.",
            ),
            Reason::Busy => ("All matching GPUs are busy", "busy", wait),
            Reason::Fragmented => ("There is enough free GPU capacity, but it is fragmented", "fragmented", wait),
            Reason::GaveUp => (
                "The search gave up, so a fit may exist",
                "not fully searched",
                "Fewer requests or constraints make it easier.",
            ),
            Reason::Saved => {
                ("The free GPUs are being saved for a pod that is ahead in the queue", "saved for another pod", wait)
            }
            Reason::NoCpuOrMemory => {
                ("GPUs are free, but their nodes lack CPU or memory", "short of CPU or memory", wait)
            }
            Reason::SelectorFailed => {
                ("A selector failed", "with a failing selector", "Waiting will not help; correct the expression.")
            }
            Reason::Unjudged => {
                ("Left to kube-scheduler", "not judged", "It allocates whole GPUs and published slices only.")
            }
            Reason::Quota => ("The namespace's quota is used up", "over quota", wait),
            Reason::NoClaim => ("A claim does not exist yet", "without a claim", "See the pod's events."),
        }
    }
}

/// An explanation.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Refusal {
    pub reason: Reason,
    /// How many nodes each reason holds for.
    pub nodes: BTreeMap<Reason, usize>,
    /// What the nearest node lacks.
    pub nearest: String,
    pub waiting_helps: bool,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (headline, _, advice) = self.reason.words();
        let counts: Vec<_> =
            self.nodes.iter().rev().map(|(reason, count)| format!("{count} {}", reason.words().1)).collect();
        match self.nodes.values().sum::<usize>() {
            0 => write!(f, "{headline}. {advice}"),
            total => write!(f, "{headline}: {}. GPU nodes: {total} ({}). {advice}", self.nearest, counts.join(", ")),
        }
    }
}

/// What one node says. Among equal reasons a higher `closeness` is nearer.
#[derive(Clone)]
struct Verdict {
    reason: Reason,
    closeness: f64,
    /// Follows the node's name, unless `about_node` is false.
    detail: String,
    about_node: bool,
    /// The free capacity of its matching GPUs, and what the demand takes there, in GPUs.
    free: f64,
    wanted: f64,
}

fn verdict(reason: Reason, closeness: f64, detail: String) -> Verdict {
    Verdict { reason, closeness, detail, about_node: true, free: 0.0, wanted: 0.0 }
}

fn rounded(gpus: f64) -> f64 {
    (gpus * 100.0).round() / 100.0
}

/// The verdict on a node where some request has no candidate at all.
fn unmatched(offers: &[Arc<Offers>]) -> Option<Verdict> {
    let hopeless =
        offers.iter().flat_map(|it| &it.choices).find(|choices| choices.iter().all(|it| it.candidates.is_empty()))?;
    let of_claim =
        |reason, closeness, text: &String| Verdict { about_node: false, ..verdict(reason, closeness, text.clone()) };
    Some(match hopeless.iter().filter_map(|choices| choices.nearest_miss.as_ref()).max() {
        None => verdict(Reason::NoDevices, 0.0, "offers no device".into()),
        Some(Miss::Selector(position, text)) => of_claim(Reason::NoMatch, *position as f64, text),
        Some(Miss::Lacks(text)) => of_claim(Reason::NoMatch, 100.0, text),
        Some(Miss::SelectorFailed(text)) => of_claim(Reason::SelectorFailed, 0.0, text),
        Some(Miss::TooSmall(mib, text)) => {
            verdict(Reason::TooLarge, f64::from(*mib), format!("comes nearest, but {text}"))
        }
        Some(Miss::Config(text)) => of_claim(Reason::InvalidConfig, 0.0, text),
    })
}

/// The verdict on a node's devices and resources.
fn judge(node: &Node, demand: &Demand, offers: &[Arc<Offers>]) -> Verdict {
    if let Some(failure) = offers.iter().find_map(|offers| offers.failure.as_ref()) {
        let reason = if failure.unsupported { Reason::Unjudged } else { Reason::SelectorFailed };
        return Verdict { about_node: false, ..verdict(reason, 0.0, failure.message.clone()) };
    }
    if let Some(verdict) = unmatched(offers) {
        return verdict;
    }
    let candidates = offers.iter().flat_map(|it| it.choices.iter().flatten()).flat_map(|choices| &choices.candidates);
    let matching: GpuSet = candidates.fold(0, |set, candidate| set | 1 << candidate.gpu);
    let (healthy, wanted) = (matching & node.hardware.healthy, search::least(offers));
    let try_in = |room| search::any(node, demand, offers, room);
    let (now, emptied) = (Room::now(node, Leeway::default()), Room::emptied(node));

    if let Some(shortage) = node.facts.allocatable.lacks(demand.resources) {
        return verdict(Reason::TooLarge, f64::MAX, format!("has {shortage} even when empty"));
    }
    match try_in(now) {
        Outcome::Found(..) => {
            return match node.free().lacks(demand.resources) {
                Some(shortage) => verdict(
                    Reason::NoCpuOrMemory,
                    node.free().cpu_millis as f64,
                    format!("has the GPUs but {shortage}"),
                ),
                None => verdict(Reason::Busy, f64::MAX, "has just got room".into()),
            };
        }
        Outcome::GaveUp => return verdict(Reason::GaveUp, 0.0, "has too many combinations to try".into()),
        Outcome::Impossible | Outcome::Failed => {}
    }
    if node.saved != 0 && try_in(Room { blocked: 0, ..now }).is_found() {
        return verdict(Reason::Saved, 0.0, format!("is saving {} GPUs", node.saved.count_ones()));
    }
    let fits_when_empty = !matches!(try_in(emptied), Outcome::Impossible);
    let with_sick = Room { present: matching, ..if fits_when_empty { now } else { emptied } };
    // The emptiest is named, since its return helps most.
    let sick = members(matching & !healthy).min_by(|&a, &b| node.free_of(b).total_cmp(&node.free_of(a)));
    if let Some(gpu) = sick.filter(|_| try_in(with_sick).is_found()) {
        let (why, others) = (node.gpus()[gpu].unhealthy.as_deref(), (matching & !healthy).count_ones() - 1);
        let others = if others > 0 { format!(", and {others} more") } else { String::new() };
        return verdict(
            Reason::Unhealthy,
            0.0,
            format!("has GPU {gpu} out of service ({}){others}", why.unwrap_or_default()),
        );
    }
    if !fits_when_empty {
        let count = f64::from(matching.count_ones());
        let why = if wanted > count {
            format!("the pod needs {}", rounded(wanted))
        } else {
            "they cannot meet all requests and constraints at once".into()
        };
        return verdict(Reason::TooLarge, count, format!("comes nearest with {count} matching GPUs, but {why}"));
    }
    let free: f64 = members(healthy).map(|gpu| node.free_of(gpu)).sum();
    let roomiest = members(healthy).map(|gpu| node.free_of(gpu)).fold(0.0, f64::max);
    let untouched = members(healthy).filter(|&gpu| node.usage[gpu].is_free()).count();
    let (closeness, detail) = if wanted >= 1.0 {
        (untouched as f64, format!("comes nearest with {untouched} of the {} free GPUs needed", rounded(wanted)))
    } else if roomiest + 1e-6 >= wanted {
        let why = "its compute is taken, no MIG placement fits, or it is shared in another way";
        (roomiest, format!("comes nearest with {:.0}% of a GPU free, but {why}", roomiest * 100.0))
    } else {
        (
            roomiest,
            format!(
                "comes nearest with {:.0}% of a GPU free, where {:.0}% is needed in one piece",
                roomiest * 100.0,
                wanted * 100.0
            ),
        )
    };
    Verdict { free, wanted, ..verdict(Reason::Busy, closeness, detail) }
}

pub fn explain<'a>(
    nodes: impl Iterator<Item = &'a Node>,
    demand: &Demand,
    avoid: &[String],
    offers: &mut offers::Cache,
) -> Refusal {
    let by_identity = demand.needs.iter().any(|need| need.reads_identity);
    let mut by_state: FxHashMap<u64, Verdict> = FxHashMap::default();
    let (mut counts, mut free) = (BTreeMap::new(), 0.0);
    let mut nearest: Option<(Verdict, &str)> = None;
    // The nearest of the nodes that the pod accepts.
    let mut accepted = nearest.clone();
    for node in nodes {
        if by_identity {
            by_state.clear();
        }
        let devices = by_state.entry(node.state).or_insert_with(|| judge(node, demand, &offers.of(demand, node)));
        let could_hold = devices.reason > Reason::InvalidConfig;
        let it = match (&node.offline, demand.rules.check(node)) {
            (Some(why), _) if devices.reason == Reason::NoDevices => verdict(Reason::NoDevices, 1.0, why.clone()),
            (Some(why), _) if could_hold => verdict(Reason::NodeOffline, 0.0, why.clone()),
            (_, Err(exclusion)) if could_hold => verdict(Reason::NodeExcluded, 0.0, exclusion.to_string()),
            _ if could_hold && avoid.contains(&node.name) => verdict(
                Reason::NodeExcluded,
                1.0,
                "was tried, and kube-scheduler refused the pod there (see its event)".into(),
            ),
            _ => devices.clone(),
        };
        if demand.rules.check(node).is_ok() && accepted.as_ref().is_none_or(|(best, _)| it.reason > best.reason) {
            accepted = Some((it.clone(), &node.name));
        }
        *counts.entry(it.reason).or_insert(0) += 1;
        free += it.free;
        if nearest.as_ref().is_none_or(|(best, _)| (it.reason, it.closeness) > (best.reason, best.closeness)) {
            nearest = Some((it, &node.name));
        }
    }
    let Some((it, node)) = nearest else {
        return Refusal { reason: Reason::NoDevices, nodes: counts, nearest: String::new(), waiting_helps: false };
    };
    let in_words =
        |it: &Verdict, node| if it.about_node { format!("node {node} {}", it.detail) } else { it.detail.clone() };
    let (mut nearest, mut reason) = (in_words(&it, node), it.reason);
    if let Some((other, node)) = accepted.filter(|(other, _)| reason == Reason::NodeExcluded && other.reason < reason) {
        nearest += &format!("; where the pod may go, {}", in_words(&other, node));
    }
    if reason == Reason::Busy && it.wanted > 0.0 && free + 1e-6 >= it.wanted {
        reason = Reason::Fragmented;
        nearest += &format!(", and {} GPUs' worth is free in all", rounded(free));
    }
    Refusal { reason, nodes: counts, nearest, waiting_helps: reason.waiting_helps() }
}
