//! What the scheduler wants done in the cluster, and what it is told of the result.

use std::collections::BTreeMap;
use std::time::Instant;

use k8s_openapi::api::core::v1::{NodeSelector, PreferredSchedulingTerm};
use k8s_openapi::api::resource::v1::{AllocationResult, ResourceClaim};
use tessera_api::gpubudget::GpuBudgetStatus;
use tessera_api::template::Template;

use crate::cache::nodes::Holder;
use crate::cache::reservation_record::ReservationRecord;
use crate::object::{GpuKey, Key, Version};
use crate::placeholder::Placeholder;

/// Names one [`Serve`], so that a late answer cannot be taken for that of a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub(crate) u64);

/// An allocation to write.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClaimWrite {
    pub ticket: Ticket,
    pub claim: Version,
    pub has_finalizer: bool,
    /// Its timestamp is for the writer to set.
    pub allocation: AllocationResult,
    /// The pod to enter in `reservedFor` in the same write, which saves kube-scheduler a write of its own.
    pub reserve_for: Option<Version>,
}

/// When a pod's gate is to come off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ungate {
    /// It has none.
    Never,
    AfterWrites,
    /// Even if a write fails, since the pod has waited too long.
    Always,
}

/// The steps for one pod, in the order of the fields. Each write ends in [`Outcome::Written`], and the whole in
/// [`Outcome::Served`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Serve {
    pub ticket: Ticket,
    pub pod: Version,
    /// Since when the pod has waited.
    pub since: Instant,
    /// The holders to create or delete, as for [`Effect::SyncHolder`].
    pub holders: Vec<GpuKey>,
    pub writes: Vec<ClaimWrite>,
    /// Pods of one sequence pass kube-scheduler's filters only in the order in which they were placed. The last step
    /// of each must wait for that of the one before.
    pub sequence: Option<u64>,
    /// The preferred node affinity to give the pod as its gate comes off.
    pub steer: Option<Vec<PreferredSchedulingTerm>>,
    /// The required node affinity to give it then.
    pub pin: Option<NodeSelector>,
    /// Whether it is then to be marked as started with its gang.
    pub starts_gang: bool,
    pub ungate: Ungate,
}

/// Pods to evict together: all of them, or none if a dry run shows that one must stay.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evictions {
    /// The pod that needs their room, if one does.
    pub preemptor: Option<Version>,
    /// In the order in which they are to go. None may go before all that are ahead of it.
    pub victims: Vec<Version>,
    /// The last victim of each gang. It is marked before any goes, so that a new leader can finish the eviction.
    pub marks: Vec<Version>,
    /// The victims that have had their grace. Each is deleted if its disruption budget forbids the eviction.
    pub overridden: Vec<Version>,
}

/// A pod that seems to be bound to another node than its claim is allocated on.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mismatch {
    pub pod: Version,
    pub claim: Version,
}

/// Something to do in the cluster. Apart from [`Serve`], one that fails is asked for again if it is still needed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Effect {
    Serve(Serve),
    /// Clear a claim's `reservedFor`, so that kube-scheduler must write the claim before it binds.
    Unreserve(Version),
    /// Clear a claim's allocation.
    Deallocate(Version),
    /// Change a claim, so that a write that was based on this version can no longer succeed.
    Fence(Version),
    /// Create or delete a GPU's holder claim, as [`Scheduler::needs_holder`](crate::Scheduler::needs_holder) says.
    SyncHolder(GpuKey),
    /// Read the claim, since its watch may be behind. If it is still at this version, report [`Outcome::Confirmed`].
    Confirm(Mismatch),
    Evict(Version),
    EvictTogether(Evictions),
    /// Replace the status of the GpuBudget of this name.
    WriteBudgetStatus(String, GpuBudgetStatus),
    /// Write the claim of each of a pod's templates into its status.
    ListClaims(Version, BTreeMap<String, String>),
    CreateTemplate(Key, Template),
    DeleteTemplate(Key),
    CreatePlaceholder(Placeholder),
    DeletePlaceholder(String),
    /// Create the Lease that shows a reservation.
    CreateRecord(ReservationRecord),
    DeleteRecord(String),
}

/// How a write of an allocation ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum WriteOutcome {
    Stored(Box<ResourceClaim>),
    /// It was refused, or never sent.
    Failed,
    /// It was based on this version of the claim, and no answer came.
    Unknown(u64),
}

/// Why a [`Serve`] did not reach its end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// An object had changed or gone, which the watch will show.
    Outdated,
    /// What was being done, and what the API server said.
    Refused(String),
}

/// What came of an effect.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    Written(Box<ClaimWrite>, WriteOutcome),
    /// Writes that have had no [`Outcome::Written`] were never sent. `ungated` is the pod's version without its gate.
    Served {
        ticket: Ticket,
        ungated: Option<u64>,
        failure: Option<Failure>,
    },
    /// The answer to another write of a claim.
    ClaimChanged(Box<ResourceClaim>),
    /// A fence found that the claim no longer exists.
    ClaimGone(Version),
    Confirmed(Mismatch),
    /// What the API server said to the eviction of a pod.
    EvictionRefused(Version, String),
    HolderChanged(GpuKey, Holder),
    /// What the API server said to the creation of a template.
    TemplateRefused(Key, String),
}
