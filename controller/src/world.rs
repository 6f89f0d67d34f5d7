//! Everything that the controller knows, and every decision that it makes. Nothing here does I/O or reads a clock.
//!
//! Objects come in through [`Observed`] and are kept as slim records. [`World::plan`] turns the state into
//! [`Action`]s, and whoever performs those reports back. What a decision takes is entered in the ledger at once, so
//! the next decision sees it although no write has happened yet.

mod chores;
mod claims;
mod ledger;
mod missed;
mod nodes;
mod placeholders;
mod planner;
mod pods;
mod quotas;
mod report;
mod savings;
mod statuses;
mod telling;
mod translation;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::resource::v1::{AllocationResult, DeviceClass, ResourceClaimTemplate};
use kube::core::ObjectMeta;
pub use ledger::Fate;
pub use placeholders::Placeholder;
use tessera_allocator::policy::Policy;
use tessera_allocator::{Allocator, Catalog};
use tessera_api::event::Notice;
use tessera_api::gpunode::PodRef;
use tessera_api::legacy::Ask;

use crate::settings::Rules;

/// More events than this are dropped, oldest first.
const MAX_NOTICES: usize = 20_000;

/// An object's namespace and name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Arc<str>);

impl Key {
    pub fn new(namespace: &str, name: &str) -> Key {
        Key(format!("{namespace}/{name}").into())
    }

    pub fn of(metadata: &ObjectMeta) -> Key {
        Key::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, name)| name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.trim_start_matches('/'))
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
        let number = metadata.resource_version.as_ref().and_then(|it| it.parse().ok()).unwrap_or(0);
        Version { key, uid: metadata.uid.as_deref().unwrap_or_default().into(), number }
    }

    /// Whether this is an earlier moment of the same object.
    fn precedes(&self, other: &Version) -> bool {
        self.uid == other.uid && self.number < other.number
    }
}

/// One GPU of one node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GpuKey {
    pub node: String,
    pub gpu: String,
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
    /// In this order: create or delete the holders, write the allocations, take the gate off, tell the pod. Each write's
    /// fate goes to [`World::settle_write`], and the end to [`World::served`].
    Serve {
        pod: Version,
        /// Since when the pod has waited.
        since: Instant,
        holders: Vec<GpuKey>,
        writes: Vec<ClaimWrite>,
        ungate: bool,
        notice: Option<Notice>,
    },
    /// Clear allocations that no pod has reserved.
    Deallocate(Vec<Version>),
    /// Change a claim, so that a write that was based on this version can no longer succeed.
    Fence(Version),
    /// Create or delete a GPU's holder claim, as [`World::holder`] says.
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

/// A kind of object that the world follows.
pub trait Observed {
    fn apply(&self, world: &mut World, key: Key, now: Instant);
    fn remove(world: &mut World, key: &Key, now: Instant);
}

pub struct World {
    namespace: String,
    rules: Rules,
    allocator: Allocator,
    catalog: Catalog,
    nodes: nodes::Nodes,
    claims: claims::Claims,
    ledger: ledger::Ledger,
    pods: HashMap<Key, pods::Pod>,
    /// The pods that wait for a node, in the order in which they are served.
    queue: BTreeMap<pods::Order, pods::Waiter>,
    /// The classes that each template uses.
    templates: HashMap<Key, Vec<String>>,
    /// Grows whenever something happens that may let a refused pod fit.
    openings: u64,
    /// Pods that are bound and whose devices the policy has yet to learn from.
    unlearned: HashSet<Key>,
    savings: savings::Savings,
    statuses: statuses::Statuses,
    quotas: quotas::Quotas,
    translation: translation::Translation,
    missed: missed::Missed,
    placeholders: placeholders::Placeholders,
    chores: chores::Chores,
    /// How many `Serve` actions are under way.
    serving: usize,
    actions: Vec<Action>,
    notices: VecDeque<Notice>,
}

impl World {
    /// `namespace` is the controller's own.
    pub fn new(namespace: String, rules: Rules) -> World {
        World {
            namespace,
            rules,
            allocator: Allocator::new(Policy::Tessera),
            catalog: Catalog::default(),
            nodes: Default::default(),
            claims: Default::default(),
            ledger: Default::default(),
            pods: HashMap::new(),
            queue: BTreeMap::new(),
            templates: HashMap::new(),
            openings: 0,
            unlearned: HashSet::new(),
            savings: Default::default(),
            statuses: Default::default(),
            quotas: Default::default(),
            translation: Default::default(),
            missed: Default::default(),
            placeholders: Default::default(),
            chores: Default::default(),
            serving: 0,
            actions: Vec::new(),
            notices: VecDeque::new(),
        }
    }

    /// The same world under another placement policy, for comparisons. It must not have seen a node yet.
    pub fn with_policy(self, policy: Policy) -> World {
        World { allocator: Allocator::new(policy), ..self }
    }

    /// Decides what to do next. Only the leader calls this.
    pub fn plan(&mut self, now: Instant) {
        self.learn_from_bound_pods();
        self.do_chores(now);
        self.serve_queue(now);
        self.sync_holders(now);
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// A catalog of the cluster's classes.
    pub fn classes(&self) -> Catalog {
        self.catalog.with_same_classes()
    }

    /// Whether allocations are being written.
    pub fn is_busy(&self) -> bool {
        self.serving > 0
    }

    /// Queues an event.
    pub fn tell(&mut self, notice: Notice) {
        if self.notices.len() == MAX_NOTICES {
            self.notices.pop_front();
        }
        self.notices.push_back(notice);
    }

    pub fn take_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }
}

fn notice(pod: &Version, warning: bool, reason: &'static str, message: String) -> Notice {
    let (namespace, name) = (pod.key.namespace().into(), pod.key.name().into());
    Notice { namespace, pod: PodRef { name, uid: pod.uid.to_string() }, warning, reason, message, obstacle: None }
}

impl Observed for DeviceClass {
    fn apply(&self, world: &mut World, _: Key, _: Instant) {
        world.catalog.set_class(self);
        world.openings += 1;
    }

    fn remove(world: &mut World, key: &Key, _: Instant) {
        world.catalog.retain_classes(|name| name != key.name());
    }
}

impl Observed for ResourceClaimTemplate {
    fn apply(&self, world: &mut World, key: Key, now: Instant) {
        world.translation.set_template(&key, true, now);
        let devices = self.spec.as_ref().and_then(|it| it.spec.as_ref()?.devices.as_ref());
        world.templates.insert(key, devices.map(Catalog::classes_of).unwrap_or_default());
    }

    fn remove(world: &mut World, key: &Key, now: Instant) {
        world.translation.set_template(key, false, now);
        world.templates.remove(key);
    }
}

#[cfg(test)]
mod tests;
