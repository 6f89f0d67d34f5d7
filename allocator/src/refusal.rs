//! Why a pod has no placement. Nothing in a refusal names another pod, claim or namespace.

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

/// How an explanation words one reason. [`Reason`]'s methods of the same names say where each part stands.
struct Words {
    headline: &'static str,
    of_nodes: &'static str,
    advice: &'static str,
}

impl Reason {
    /// Whether the pod can come to fit with no change to it or to the nodes.
    pub fn waiting_helps(self) -> bool {
        matches!(
            self,
            Reason::Quota | Reason::Busy | Reason::Fragmented | Reason::GaveUp | Reason::Saved | Reason::NoCpuOrMemory
        )
    }

    /// The first words of an explanation.
    pub fn headline(self) -> &'static str {
        self.words().headline
    }

    /// What follows a count of the nodes for which the reason holds.
    pub fn of_nodes(self) -> &'static str {
        self.words().of_nodes
    }

    /// The last sentence of an explanation, which says whether waiting helps.
    pub fn advice(self) -> &'static str {
        self.words().advice
    }

    fn words(self) -> Words {
        let wait = "Waiting can help.";
        match self {
            Reason::NoDevices => Words {
                headline: "No node publishes GPUs",
                of_nodes: "without GPUs on offer",
                advice: "Waiting will not help unless a GPU node is starting; see `kubectl get gpunodes`.",
            },
            Reason::NoMatch => Words {
                headline: "No device matches the claim",
                of_nodes: "with no match",
                advice: "Waiting will not help; change the claim.",
            },
            Reason::TooLarge => Words {
                headline: "The request is larger than any node can hold",
                of_nodes: "too small",
                advice: "Waiting will not help; ask for less.",
            },
            Reason::InvalidConfig => Words {
                headline: "The claim's config cannot be used",
                of_nodes: "refused by the config",
                advice: "Waiting will not help.",
            },
            Reason::NodeOffline => Words {
                headline: "The nodes that could hold it are out of service",
                of_nodes: "out of service",
                advice: "Waiting helps only if they come back; see `kubectl get gpunodes`.",
            },
            Reason::NodeExcluded => Words {
                headline: "The pod cannot go to the nodes that could hold it",
                of_nodes: "excluded",
                advice: "Waiting will not help; change the pod or the nodes.",
            },
            Reason::Unhealthy => Words {
                headline: "The GPUs that it needs are unhealthy or cordoned",
                of_nodes: "unhealthy or cordoned",
                advice: "Waiting helps only if they come back.",
            },
            Reason::Busy => Words { headline: "All matching GPUs are busy", of_nodes: "busy", advice: wait },
            Reason::Fragmented => Words {
                headline: "There is enough free GPU capacity, but it is fragmented",
                of_nodes: "fragmented",
                advice: wait,
            },
            Reason::GaveUp => Words {
                headline: "The search gave up, so a fit may exist",
                of_nodes: "not fully searched",
                advice: "Fewer requests or constraints make it easier.",
            },
            Reason::Saved => Words {
                headline: "The free GPUs are being saved for a pod that is ahead in the queue",
                of_nodes: "saved for another pod",
                advice: wait,
            },
            Reason::NoCpuOrMemory => Words {
                headline: "GPUs are free, but their nodes lack CPU or memory",
                of_nodes: "short of CPU or memory",
                advice: wait,
            },
            Reason::SelectorFailed => Words {
                headline: "A selector failed",
                of_nodes: "with a failing selector",
                advice: "Waiting will not help; correct the expression.",
            },
            Reason::Unjudged => Words {
                headline: "Left to kube-scheduler",
                of_nodes: "not judged",
                advice: "It allocates whole GPUs and published slices only.",
            },
            Reason::Quota => {
                Words { headline: "The namespace's quota is used up", of_nodes: "over quota", advice: wait }
            }
            Reason::NoClaim => Words {
                headline: "A claim does not exist yet",
                of_nodes: "without a claim",
                advice: "See the pod's events.",
            },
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
            self.nodes.iter().rev().map(|(reason, count)| format!("{count} {}", reason.of_nodes())).collect();
        match self.nodes.values().sum::<usize>() {
            0 => write!(f, "{headline}. {advice}"),
            total => write!(f, "{headline}: {}. GPU nodes: {total} ({}). {advice}", self.nearest, counts.join(", ")),
        }
    }
}
