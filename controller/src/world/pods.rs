//! Pods: what each charges its node, and the queue of those that wait for one.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use tessera_allocator::pod::{self, NodeRules, Resources};
use tessera_api::names::{GATE, LABEL_PLACEHOLDER};
use tessera_api::pods::{is_gated, scheduler};

use super::claims::Place;
use super::telling::Told;
use super::{Key, Observed, Placeholder, Version, World};

/// Higher priority first, then the older pod. The last number is the pod's version when it was first seen.
pub type Order = (Reverse<i32>, i64, u64, Key);

pub struct Pod {
    pub version: Version,
    pub resources: Resources,
    /// The node that it is bound to.
    pub node: Option<String>,
    /// The node whose account has its resources: the one that it is bound to, or allocated on.
    pub charged: Option<String>,
    /// Its claims, as far as their names are known.
    pub claims: Vec<Key>,
    pub deleting: bool,
    pub learned: bool,
    pub order: Option<Order>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    Open,
    /// Ours is the only one.
    Ours,
    /// Another controller, such as Kueue, still holds the pod back.
    Others,
}

/// What a waiting pod's object says.
pub struct Wishes {
    pub gate: Gate,
    /// Whether the names of all its claims are known.
    pub named: bool,
    /// How many of them come from templates.
    pub templates: usize,
    pub rules: Arc<NodeRules>,
    /// What only kube-scheduler can judge of it.
    pub unjudged: Option<&'static str>,
    /// kube-scheduler's message, if it has found the pod unschedulable.
    pub unschedulable: Option<String>,
    pub nominated: Option<String>,
}

/// An allocation that kube-scheduler has yet to bind.
pub struct Attempt {
    pub node: String,
    pub at: Instant,
    /// kube-scheduler's message at the time, by which a fresh one is recognised.
    pub unschedulable: Option<String>,
}

/// A pod that waits for a node.
pub struct Waiter {
    pub key: Key,
    pub wishes: Wishes,
    /// Since when no other controller has held it back.
    pub since: Instant,
    /// When its status was last completed.
    pub mended: Option<Instant>,
    /// When a quota last held it back. The deadline of its gate runs from then.
    pub gate_from: Instant,
    /// Whether a `Serve` action for it is under way.
    pub in_flight: bool,
    /// It needs no look before this time, unless room opens after this count of openings.
    pub rest: Option<(Instant, Option<u64>)>,
    pub attempt: Option<Attempt>,
    /// The nodes on which kube-scheduler refused it, and until when they are avoided.
    pub avoid: Vec<(String, Instant)>,
    /// From when GPUs may be saved for it.
    pub save_from: Option<Instant>,
    pub told: Option<Told>,
    pub placeholder: Option<Box<Placeholder>>,
}

/// The pod's claims, and whether that is all of them.
fn claims(pod: &core::Pod, spec: &core::PodSpec, namespace: &str) -> (Vec<Key>, bool) {
    let statuses = || pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
    let (mut keys, mut named) = (Vec::new(), true);
    for entry in spec.resource_claims.iter().flatten() {
        let generated = statuses().find(|status| status.name == entry.name).map(|status| &status.resource_claim_name);
        named &= entry.resource_claim_name.is_some() || generated.is_some();
        let key = entry
            .resource_claim_name
            .as_ref()
            .or(generated.and_then(Option::as_ref))
            .map(|name| Key::new(namespace, name));
        keys.extend(key.filter(|key| !keys.contains(key)));
    }
    // kube-scheduler makes this one for extended resources.
    let extended = pod.status.iter().flat_map(|status| &status.extended_resource_claim_status);
    keys.extend(
        extended.filter(|_| spec.node_name.is_some()).map(|status| Key::new(namespace, &status.resource_claim_name)),
    );
    keys.shrink_to_fit();
    (keys, named)
}

/// kube-scheduler's message, if it has found the pod unschedulable.
pub fn unschedulable(pod: &core::Pod) -> Option<String> {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let found = conditions.find(|it| it.type_ == "PodScheduled" && it.reason.as_deref() == Some("Unschedulable"));
    found.map(|it| it.message.clone().unwrap_or_default())
}

fn wishes(pod: &core::Pod, spec: &core::PodSpec, named: bool) -> Wishes {
    let gate = match spec.scheduling_gates.as_deref().unwrap_or_default() {
        [] => Gate::Open,
        [only] if only.name == GATE => Gate::Ours,
        _ => Gate::Others,
    };
    Wishes {
        gate,
        named,
        templates: spec.resource_claims.iter().flatten().filter(|it| it.resource_claim_template_name.is_some()).count(),
        rules: Arc::new(NodeRules::of(&pod.metadata, spec)),
        unjudged: pod::unjudged(spec),
        unschedulable: unschedulable(pod),
        nominated: pod
            .status
            .as_ref()
            .and_then(|status| status.nominated_node_name.clone())
            .filter(|it| !it.is_empty()),
    }
}

impl World {
    /// Whether a new pod should get the gate. Claims and templates that are not known yet count as ours.
    pub fn wants_gate(&self, namespace: &str, spec: &core::PodSpec) -> bool {
        let may_be_ours = |entry: &core::PodResourceClaim| {
            let classes = match (&entry.resource_claim_name, &entry.resource_claim_template_name) {
                (Some(name), _) => self.claims.by_key.get(&Key::new(namespace, name)).map(|claim| &claim.spec.classes),
                (_, Some(name)) => self.templates.get(&Key::new(namespace, name)),
                _ => None,
            };
            classes.is_none_or(|classes| classes.iter().any(|class| !self.catalog.is_foreign(class)))
        };
        namespace != self.namespace
            && self.serves(spec)
            && !is_gated(spec)
            && spec.resource_claims.iter().flatten().any(may_be_ours)
    }

    /// Whether the pod is unbound and its scheduler is one that we work with.
    pub(super) fn serves(&self, spec: &core::PodSpec) -> bool {
        spec.node_name.as_deref().is_none_or(str::is_empty)
            && self.rules.schedulers.iter().any(|it| it == scheduler(spec))
    }

    /// Charges a pod's resources to `node`, and no longer to the one that had them.
    pub(super) fn charge(&mut self, key: &Key, node: Option<&str>) {
        let Some(pod) = self.pods.get_mut(key).filter(|pod| pod.charged.as_deref() != node) else { return };
        let (before, resources) = (std::mem::replace(&mut pod.charged, node.map(String::from)), pod.resources);
        self.move_charge(before.as_deref().zip(Some(resources)), node.zip(Some(resources)));
    }

    /// Lets the policy learn from pods that it did not place: kube-scheduler's, and all of them after a restart.
    pub(super) fn learn_from_bound_pods(&mut self) {
        for key in std::mem::take(&mut self.unlearned) {
            let Some(pod) = self.pods.get_mut(&key) else { continue };
            let Some(node) = pod.node.as_ref().and_then(|name| self.allocator.fleet.node(name)) else { continue };
            let here = pod
                .claims
                .iter()
                .filter_map(|it| self.claims.by_key.get(it))
                .filter(|it| matches!(it.place, Some(Place::Node(_))));
            let devices = here.flat_map(|claim| self.ledger.held_by(&claim.version.uid, &node.name));
            let parts: Vec<_> = devices.filter_map(|device| Some((node.gpu_of(device)?, device.part))).collect();
            if !parts.is_empty() && !std::mem::replace(&mut pod.learned, true) {
                self.allocator.learn(&node.name.clone(), &parts, pod.resources);
            }
        }
    }
}

impl Observed for core::Pod {
    fn apply(&self, world: &mut World, key: Key, now: Instant) {
        let Some(spec) = &self.spec else { return };
        if key.namespace() == world.namespace && self.labels().contains_key(LABEL_PLACEHOLDER) {
            world.placeholders.existing.insert(key.name().into());
            return;
        }
        let version = Version::of(key.clone(), &self.metadata);
        match world.pods.get(&key) {
            Some(known) if version.precedes(&known.version) => return,
            Some(known) if known.version.uid != version.uid => Self::remove(world, &key, now),
            _ => {}
        }
        world.note_old_names(&version, self, spec, now);
        let old = world.pods.remove(&key);
        let (claims, named) = claims(self, spec, key.namespace());
        let (node, deleting) =
            (spec.node_name.clone().filter(|it| !it.is_empty()), self.metadata.deletion_timestamp.is_some());
        let gated = is_gated(spec);
        let waits = !deleting && (gated || (world.serves(spec) && spec.resource_claims.is_some()));

        let mut order = old.as_ref().and_then(|old| old.order.clone());
        if waits {
            let created = self.metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second());
            let order = order
                .get_or_insert_with(|| (Reverse(spec.priority.unwrap_or(0)), created, version.number, key.clone()));
            let wishes = wishes(self, spec, named);
            match world.queue.get_mut(order) {
                Some(waiter) => {
                    waiter.since = if waiter.wishes.gate == Gate::Others { now } else { waiter.since };
                    (waiter.wishes, waiter.rest) = (wishes, waiter.rest.filter(|(_, openings)| openings.is_none()));
                }
                None => {
                    let (key, avoid) = (key.clone(), Vec::new());
                    let waiter = Waiter {
                        key,
                        wishes,
                        since: now,
                        gate_from: now,
                        mended: None,
                        in_flight: false,
                        rest: None,
                        attempt: None,
                        avoid,
                        save_from: None,
                        told: None,
                        placeholder: None,
                    };
                    world.queue.insert(order.clone(), waiter);
                }
            }
        } else if let Some(order) = order.take() {
            world.queue.remove(&order);
            world.stop_saving(&key);
        }

        let learned = old.as_ref().is_some_and(|old| old.learned);
        let has_devices = node.is_some() && !claims.is_empty();
        if has_devices && !learned {
            world.unlearned.insert(key.clone());
        }
        let pending = self.status.as_ref().is_none_or(|status| status.phase.as_deref() == Some("Pending"));
        world.chores.set_starting(&key, has_devices && pending && !deleting, now);
        let charged = node.clone().or_else(|| old.as_ref().filter(|_| waits)?.charged.clone());
        let pod = Pod { version, resources: Resources::of_pod(spec), node, charged, claims, deleting, learned, order };
        let before = old.as_ref().and_then(|old| old.charged.as_deref().zip(Some(old.resources)));
        world.move_charge(before, pod.charged.as_deref().zip(Some(pod.resources)));
        world.pods.insert(key, pod);
    }

    fn remove(world: &mut World, key: &Key, now: Instant) {
        if key.namespace() == world.namespace {
            world.placeholders.existing.remove(key.name());
        }
        world.forget_old_names(key);
        world.charge(key, None);
        world.stop_saving(key);
        world.chores.set_starting(key, false, now);
        world.unlearned.remove(key);
        if let Some(order) = world.pods.remove(key).and_then(|pod| pod.order) {
            world.queue.remove(&order);
        }
    }
}
