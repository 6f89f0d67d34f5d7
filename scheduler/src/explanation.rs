//! Why a pod waits. Events, metrics, `kubectl gpu why` and `kubectl gpu fit` all show this.

use std::fmt;

use serde::{Deserialize, Serialize};
use tessera_allocator::Reason;

/// What stands in a pod's way, in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Obstacle {
    PodAffinity,
    PodAntiAffinity,
    TopologySpread,
    HostPort,
    Volume,
    /// Ephemeral storage, huge pages or an extended resource.
    NoResource,
    /// A claim on another driver.
    OtherDevices,
    /// The pod needs what the pods that it replaces have, and those stay until it runs.
    RolloutStuck,
    /// The API server refuses a write that the pod needs.
    WriteRefused,
    /// kube-scheduler has refused every node that Tessera found.
    RefusedByScheduler,
    /// A claim that it shares with other pods has to give up its GPUs first.
    ClaimMoving,
    /// Room is being made for it.
    Preempting,
    /// Its gang has too few pods.
    GangIncomplete,
    /// There is no room for all of its gang.
    Gang,
    /// A GpuBudget's limit, or what is guaranteed to others.
    Budget,
    #[serde(untagged)]
    Gpus(Reason),
}

/// Whether waiting helps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outlook {
    /// With what to do instead.
    Never(&'static str),
    OnlyIf(&'static str),
    Helps,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Explanation {
    pub obstacle: Obstacle,
    pub message: String,
    /// Whether the pod can come to fit only because other pods end.
    pub waiting_helps: bool,
    /// What to do, where that is not the obstacle's usual [`next_step`](Obstacle::next_step).
    pub next_step: Option<String>,
}

impl Explanation {
    pub(crate) fn new(obstacle: Obstacle, message: String, waiting_helps: bool) -> Explanation {
        Explanation { obstacle, message, waiting_helps, next_step: None }
    }

    pub(crate) fn advising(self, next_step: impl Into<String>) -> Explanation {
        Explanation { next_step: Some(next_step.into()), ..self }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Obstacle::Gpus(reason) => write!(f, "{reason:?}"),
            other => write!(f, "{other:?}"),
        }
    }
}

impl fmt::Display for Outlook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Outlook::Never(fix) => write!(f, "Waiting will not help; {fix}."),
            Outlook::OnlyIf(condition) => write!(f, "Waiting helps only if {condition}."),
            Outlook::Helps => f.write_str("Waiting can help."),
        }
    }
}

impl Obstacle {
    /// The first words of an explanation.
    pub(crate) fn headline(self) -> &'static str {
        self.words().0
    }

    /// What follows a count of the nodes that it holds for.
    pub(crate) fn of_nodes(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Obstacle::PodAffinity => ("The pod's affinity for other pods cannot be met", "ruled out by pod affinity"),
            Obstacle::PodAntiAffinity => {
                ("Pod anti-affinity keeps it off the nodes that could hold it", "ruled out by anti-affinity")
            }
            Obstacle::TopologySpread => ("A topology spread constraint cannot be met", "ruled out by the spread"),
            Obstacle::HostPort => ("A host port is taken on the nodes that have room", "with the port taken"),
            Obstacle::Volume => ("A volume keeps it off the nodes that could hold it", "ruled out by a volume"),
            Obstacle::NoResource => ("The nodes that have the GPUs lack another resource", "short of a resource"),
            Obstacle::OtherDevices => {
                ("The nodes that have the GPUs lack another driver's devices", "short of other devices")
            }
            Obstacle::RolloutStuck => ("The rollout is stuck", "held by the rollout"),
            Obstacle::WriteRefused => ("The API server refuses a write that the pod needs", "not written"),
            Obstacle::RefusedByScheduler => ("kube-scheduler has refused every node that has room", "refused"),
            Obstacle::ClaimMoving => ("A claim that it shares must move to other GPUs", "left by the claim"),
            Obstacle::Preempting => ("Room is being made for the pod", "being emptied"),
            Obstacle::GangIncomplete => ("The pod's gang is not complete", "not tried"),
            Obstacle::Gang => ("There is no room for the whole gang", "too full for the gang"),
            Obstacle::Budget => ("The GPU budgets do not allow it", "ruled out by a budget"),
            Obstacle::Gpus(reason) => (reason.headline(), reason.of_nodes()),
        }
    }

    /// What a user should do about it, as the rest of a sentence.
    pub fn next_step(self) -> &'static str {
        match self {
            Obstacle::PodAffinity => "start the pods that it must run beside, or make the affinity a preferred one.",
            Obstacle::PodAntiAffinity => {
                "wait for the other pod to end, add a GPU node, or make the anti-affinity a preferred one."
            }
            Obstacle::TopologySpread => "wait for room in the emptiest domain, raise maxSkew, or use ScheduleAnyway.",
            Obstacle::HostPort => "wait for the other pod to end, or use another hostPort.",
            Obstacle::Volume => "see `kubectl describe pvc`; the volume must be usable on a node that has the GPUs.",
            Obstacle::NoResource => "request less of it, or move other pods off the GPU nodes.",
            Obstacle::OtherDevices => "see that driver's devices with `kubectl get resourceslices`.",
            Obstacle::RolloutStuck => {
                "set the Deployment's strategy to Recreate, or to maxSurge: 0 with maxUnavailable: 1."
            }
            Obstacle::WriteRefused => {
                "show the API server's answer to an administrator; Tessera tries again by itself."
            }
            Obstacle::RefusedByScheduler => {
                "see the pod's FailedScheduling event for the rule that Tessera does not know."
            }
            Obstacle::ClaimMoving => "wait for the claim's other pods to end, or delete them.",
            Obstacle::Preempting => "wait for those pods to end, which takes their grace period at most.",
            Obstacle::GangIncomplete => {
                "see why the other pods are missing, with `kubectl describe` of their owner, or correct the gang's size."
            }
            Obstacle::Gang => "wait, since GPUs are saved for a gang that has waited long, or add nodes.",
            Obstacle::Budget => "end other pods, or ask an administrator for more; see `kubectl get gpubudgets`.",
            Obstacle::Gpus(reason) => next_step_for(reason),
        }
    }
}

fn next_step_for(reason: Reason) -> &'static str {
    match reason {
        Reason::NoDevices | Reason::NodeOffline => {
            "ask an administrator to run `kubectl gpu doctor`, or to add a GPU node."
        }
        Reason::NoMatch => {
            "ask for another device, in a new pod and claim or template; `kubectl gpu status` lists the models."
        }
        Reason::TooLarge => "ask for less, or split the work over several pods; `kubectl gpu fit` tries other sizes.",
        Reason::InvalidConfig | Reason::SelectorFailed => {
            "correct the field, then delete the pod and its claim or template, which cannot be changed, and apply again."
        }
        Reason::NodeExcluded => {
            "change the pod's nodeSelector, affinity, tolerations or CUDA version, or uncordon or add a node that suits them."
        }
        Reason::Unhealthy => "ask an administrator to repair or uncordon the GPUs; `kubectl gpu status` shows which.",
        Reason::Busy => "wait, or free a GPU; `kubectl gpu top -A` shows those that are held but idle.",
        Reason::Fragmented => "wait, since GPUs are saved for a pod that has waited long, or ask for smaller pieces.",
        Reason::GaveUp => "use fewer requests or constraints.",
        Reason::Saved => "wait, or give the pod a higher priorityClassName.",
        Reason::NoCpuOrMemory => "request less CPU or memory, or move other pods off the GPU nodes.",
        Reason::Unjudged => "see what kube-scheduler says, and `kubectl gpu status` for what is free.",
        Reason::Quota => "end another pod of the namespace, or ask for a higher quota; this one then starts by itself.",
        Reason::NoClaim => "create it in the pod's namespace, or correct its name in spec.resourceClaims.",
    }
}

/// Such as `1 pod` or `2 pods`.
pub(crate) fn count_pods(count: usize) -> String {
    format!("{count} pod{}", if count == 1 { "" } else { "s" })
}
