//! What an administrator has chosen.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::jiff::Timestamp;
use kube::core::ObjectMeta;
use tessera_allocator::pod::ZONE_LABEL;
use tessera_allocator::policy::Policy;
use tessera_api::gang::controller_of;
use tessera_api::names::{ANNOTATION_MOVABLE, LABEL_CLIQUE};
use tessera_api::pods::{has_controller, is_movable, scheduler};

/// Which pods are evicted from a GPU that has a fault. One that has no controller never is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
#[non_exhaustive]
pub enum FaultEviction {
    /// None.
    Off,
    /// Those in which a container that has the GPU has failed.
    #[default]
    Crashed,
    /// All that have a part of the GPU.
    All,
}

/// Whether pods are evicted so that one of a higher priority gets their GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
#[non_exhaustive]
pub enum Preemption {
    /// No.
    Off,
    /// No, but the pod that waits is told what that would take.
    #[default]
    Report,
    /// Yes.
    On,
}

/// Which labels and annotations make a gang.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GangKeys {
    None,
    /// Tessera's own, and those of Kueue, coscheduling and Volcano.
    #[default]
    Usual,
    AlsoLeaderWorkerSet,
}

/// Which pods may be evicted to make room if they fit elsewhere. One that has no controller never is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Moves {
    None,
    /// Those that agree to it.
    #[default]
    Movable,
    /// Also the replicas of Deployments and StatefulSets that do not object, as when an administrator asks.
    All,
}

impl Moves {
    pub(crate) fn covers(self, pod: &ObjectMeta) -> bool {
        let has_annotation = pod.annotations.as_ref().is_some_and(|all| all.contains_key(ANNOTATION_MOVABLE));
        let is_covered = match self {
            Moves::None => false,
            Moves::Movable => is_movable(pod),
            Moves::All if has_annotation => is_movable(pod),
            // Other owners may take an eviction for a failure.
            Moves::All => controller_of(pod)
                .is_some_and(|owner| ["ReplicaSet", "ReplicationController", "StatefulSet"].contains(&&*owner.kind)),
        };
        is_covered && has_controller(pod)
    }
}

/// The node labels that name network domains on NVIDIA's racks, EKS and GKE.
pub const TOPOLOGY_LABELS: [&str; 9] = [
    LABEL_CLIQUE,
    "topology.k8s.aws/network-node-layer-4",
    "topology.k8s.aws/network-node-layer-3",
    "topology.k8s.aws/network-node-layer-2",
    "topology.k8s.aws/network-node-layer-1",
    "cloud.google.com/gce-topology-host",
    "cloud.google.com/gce-topology-subblock",
    "cloud.google.com/gce-topology-block",
    ZONE_LABEL,
];

/// How long a pod is safe from preemption after it has got its node.
#[derive(Clone, Copy, Debug)]
pub struct MinimumRun {
    seconds: u32,
    /// One moment by the scheduler's clock and by the calendar, which pods' conditions go by.
    moment: (Instant, Timestamp),
}

impl MinimumRun {
    /// `time` is the time of day at `now`.
    pub fn new(seconds: u32, now: Instant, time: Timestamp) -> MinimumRun {
        MinimumRun { seconds, moment: (now, time) }
    }

    /// When a pod that was bound at this second has run for long enough. `None` if it has by now.
    pub(crate) fn end_for(self, bound_at: i64, now: Instant) -> Option<Instant> {
        let (instant, time) = self.moment;
        let seconds = u64::try_from(bound_at + i64::from(self.seconds) - time.as_second()).ok()?;
        Some(instant + Duration::from_secs(seconds)).filter(|end| now < *end)
    }
}

/// The settings that decisions depend on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Tessera's own namespace.
    pub namespace: String,
    /// The schedulers whose pods are served.
    pub schedulers: Vec<String>,
    pub policy: Policy,
    /// How long a pod keeps its gate while its claims are missing or cannot be written.
    pub gate_limit: Duration,
    /// Whether a pod that can never fit keeps its gate if kube-scheduler would take long to refuse it.
    pub gate_costly_pods: bool,
    /// How long a pod waits before GPUs are reserved for it. Zero reserves none.
    pub reserve_after: Duration,
    /// How long a reservation lasts.
    pub reserve_for: Duration,
    /// How long a node's plugin may go without a heartbeat before the node gets no new claims.
    pub heartbeat_limit: Duration,
    /// How many of `nvidia.com/gpu.shared` make one GPU.
    pub shared_replicas: u32,
    /// Whether placeholder pods show autoscalers the demand for unpublished devices.
    pub placeholders: bool,
    pub fault_eviction: FaultEviction,
    pub preemption: Preemption,
    pub minimum_run: Option<MinimumRun>,
    pub gang_keys: GangKeys,
    /// Whether placeholder pods show autoscalers what waiting gangs lack.
    pub gang_placeholders: bool,
    /// The node labels that name network domains, in any order.
    pub topology_labels: Vec<String>,
    /// How long borrowed work that a disruption budget protects may run on after it has been warned.
    pub reclaim_grace: Duration,
    pub moves: Moves,
}

impl Settings {
    /// The chart's defaults, but with no minimum run, which takes a clock.
    pub fn new(namespace: &str) -> Settings {
        Settings {
            namespace: namespace.into(),
            schedulers: vec!["default-scheduler".into()],
            policy: Policy::Tessera,
            gate_limit: Duration::from_secs(30),
            gate_costly_pods: true,
            reserve_after: Duration::from_secs(30),
            reserve_for: Duration::from_secs(1800),
            heartbeat_limit: Duration::from_secs(30),
            shared_replicas: 4,
            placeholders: false,
            fault_eviction: FaultEviction::default(),
            preemption: Preemption::default(),
            minimum_run: None,
            gang_keys: GangKeys::default(),
            gang_placeholders: true,
            topology_labels: TOPOLOGY_LABELS.map(String::from).into(),
            reclaim_grace: Duration::from_secs(120),
            moves: Moves::default(),
        }
    }

    /// Whether the pod is unbound and its scheduler is one that Tessera works with.
    pub(crate) fn serves(&self, spec: &PodSpec) -> bool {
        spec.node_name.as_deref().is_none_or(str::is_empty)
            && self.schedulers.iter().any(|name| name == scheduler(spec))
    }
}
