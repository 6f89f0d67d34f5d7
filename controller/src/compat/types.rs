//! The types of version 0.1, and their conversions to and from the scheduler's.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::resource::v1::{AllocationResult, ResourceClaim};
use kube::core::ObjectMeta;
use tessera_allocator::pod::{NodeRules, Resources};
use tessera_api::event::PodEvent;
use tessera_api::legacy::Ask;
use tessera_scheduler::{self as scheduler, Effect, Serve, Ungate};

/// An object's namespace and name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(super) scheduler::Key);

impl Key {
    pub fn new(namespace: &str, name: &str) -> Key {
        Key(scheduler::Key::new(namespace, name))
    }

    pub fn of(metadata: &ObjectMeta) -> Key {
        Key(scheduler::Key::of(metadata))
    }

    pub fn namespace(&self) -> &str {
        self.0.namespace()
    }

    pub fn name(&self) -> &str {
        self.0.name()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One object at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    pub key: Key,
    pub uid: Arc<str>,
    /// Its `resourceVersion`, which grows with each write.
    pub number: u64,
}

impl Version {
    pub fn of(key: Key, metadata: &ObjectMeta) -> Version {
        Version { key, ..Version::of_scheduler(scheduler::Version::of(metadata)) }
    }

    fn of_scheduler(version: scheduler::Version) -> Version {
        Version { key: Key(version.key), uid: version.uid, number: version.number }
    }

    pub(super) fn for_scheduler(&self) -> scheduler::Version {
        scheduler::Version::new(self.key.0.clone(), self.uid.clone(), self.number)
    }
}

/// One GPU of one node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GpuKey {
    pub node: String,
    pub gpu: String,
}

impl GpuKey {
    fn of_scheduler(key: scheduler::GpuKey) -> GpuKey {
        GpuKey { node: key.node, gpu: key.gpu }
    }

    pub(super) fn for_scheduler(&self) -> scheduler::GpuKey {
        scheduler::GpuKey::new(&self.node, &self.gpu)
    }
}

/// A pod that stands in, for autoscalers, for pods that wait for a piece of a GPU.
#[derive(Clone, Debug)]
pub struct Placeholder {
    pub name: String,
    pub rules: Arc<NodeRules>,
    pub resources: Resources,
    /// Any model if empty.
    pub models: BTreeSet<String>,
}

/// How a write of an allocation ended.
pub enum Fate<'a> {
    Stored(&'a ResourceClaim),
    /// It was refused, or never sent.
    Failed,
    /// It was based on this version, and no answer came.
    Unknown(u64),
}

/// An allocation to write.
#[derive(Debug)]
pub struct ClaimWrite {
    pub claim: Version,
    pub has_finalizer: bool,
    pub allocation: AllocationResult,
}

/// Something to do in the cluster.
#[derive(Debug)]
pub enum Action {
    /// In this order: create or delete the holders, write the allocations, take the gate off, tell the pod. Each
    /// write's fate goes to [`World::settle_write`](super::World::settle_write), and the end to
    /// [`World::served`](super::World::served).
    Serve {
        pod: Version,
        /// Since when the pod has waited.
        since: Instant,
        holders: Vec<GpuKey>,
        writes: Vec<ClaimWrite>,
        ungate: bool,
        /// Always `None`: the world queues the notice of an allocation by itself.
        notice: Option<PodEvent>,
    },
    /// Clear allocations that no pod has reserved.
    Deallocate(Vec<Version>),
    /// Change a claim, so that a write that was based on this version can no longer succeed.
    Fence(Version),
    /// Create or delete a GPU's holder claim, as [`World::holder`](super::World::holder) says.
    SyncHolder(GpuKey),
    Evict(Version),
    /// Write the claim of each of a pod's templates into its status.
    ListClaims(Version, BTreeMap<String, String>),
    /// Make the template that translated pods name.
    CreateTemplate(Key, Ask),
    DeleteTemplate(Key),
    CreatePlaceholder(Placeholder),
    DeletePlaceholder(String),
}

impl Action {
    fn of_serve(serve: Serve) -> Action {
        let write = |write: scheduler::ClaimWrite| ClaimWrite {
            claim: Version::of_scheduler(write.claim),
            has_finalizer: write.has_finalizer,
            allocation: write.allocation,
        };
        Action::Serve {
            pod: Version::of_scheduler(serve.pod),
            since: serve.since,
            holders: serve.holders.into_iter().map(GpuKey::of_scheduler).collect(),
            writes: serve.writes.into_iter().map(write).collect(),
            ungate: serve.ungate != Ungate::Never,
            notice: None,
        }
    }

    /// `None` for an effect that no action stands for.
    pub(super) fn of(effect: Effect) -> Option<Action> {
        Some(match effect {
            Effect::Serve(serve) => Action::of_serve(serve),
            Effect::Deallocate(claim) => Action::Deallocate(vec![Version::of_scheduler(claim)]),
            Effect::Fence(claim) => Action::Fence(Version::of_scheduler(claim)),
            Effect::SyncHolder(gpu) => Action::SyncHolder(GpuKey::of_scheduler(gpu)),
            Effect::Evict(pod) => Action::Evict(Version::of_scheduler(pod)),
            Effect::ListClaims(pod, claims) => Action::ListClaims(Version::of_scheduler(pod), claims),
            Effect::CreateTemplate(key, _) => {
                let ask = Ask::of_template(key.name())?;
                Action::CreateTemplate(Key(key), ask)
            }
            Effect::DeleteTemplate(key) => Action::DeleteTemplate(Key(key)),
            Effect::CreatePlaceholder(scheduler::Placeholder { name, rules, resources, models, .. }) => {
                Action::CreatePlaceholder(Placeholder { name, rules, resources, models })
            }
            Effect::DeletePlaceholder(name) => Action::DeletePlaceholder(name),
            _ => return None,
        })
    }
}
