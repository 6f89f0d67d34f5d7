//! Why a demand has no placement. Nothing in a refusal names another pod, claim or namespace.

mod gaps;
mod survey;
mod verdict;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::survey::{Diagnosis, Standing, Survey};
pub use self::verdict::Verdicts;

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

    /// The first words of an explanation.
    pub fn headline(self) -> &'static str {
        self.words().0
    }

    /// What follows a count of the nodes for which the reason holds.
    pub fn of_nodes(self) -> &'static str {
        self.words().1
    }

    /// The last sentence of an explanation, which says whether waiting helps.
    pub fn advice(self) -> &'static str {
        self.words().2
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

impl Refusal {
    /// The last sentence of the explanation, which says whether waiting helps.
    pub fn advice(&self) -> &'static str {
        if self.reason == Reason::Unhealthy && self.waiting_helps {
            Reason::Busy.advice()
        } else {
            self.reason.advice()
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let headline = self.reason.headline();
        let advice = self.advice();
        let counts: Vec<_> =
            self.nodes.iter().rev().map(|(reason, count)| format!("{count} {}", reason.words().1)).collect();
        match self.nodes.values().sum::<usize>() {
            0 => write!(f, "{headline}. {advice}"),
            total => write!(f, "{headline}: {}. GPU nodes: {total} ({}). {advice}", self.nearest, counts.join(", ")),
        }
    }
}
