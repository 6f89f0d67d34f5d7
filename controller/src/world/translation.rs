//! What follows a translation: the templates that translated pods name, and the pods that the webhook missed.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Namespace, Pod, PodSpec};
use kube::ResourceExt;
use tessera_api::legacy::{self, Amounts, Ask};
use tessera_api::names::GATE;

use super::quotas::Charge;
use super::{Action, Key, Observed, Version, World, notice};

const CREATE_AGAIN_AFTER: Duration = Duration::from_secs(2);
const DELETE_AFTER: Duration = Duration::from_secs(600);
/// The first listings of pods and of namespaces end within this time of each other.
const SAME_TIME: Duration = Duration::from_secs(10);

/// A pod that asks for an old name that no node has.
struct Missed {
    pod: Version,
    seen: Instant,
    /// Whether its owner makes a new pod at no cost. A Job would count a failure.
    replaceable: bool,
    handled: bool,
}

#[derive(Default)]
pub struct Translation {
    /// The namespaces that ask for it, and since when that is known.
    namespaces: HashMap<String, Instant>,
    /// The templates that each unbound pod names.
    named: HashMap<Key, Vec<(Key, Ask)>>,
    /// The templates that are being made, and since when.
    creating: HashMap<Key, Instant>,
    /// Our templates, and when each was last needed.
    needed: HashMap<Key, Instant>,
    missed: HashMap<Key, Missed>,
}

impl Translation {
    pub fn set_template(&mut self, key: &Key, exists: bool, now: Instant) {
        self.creating.remove(key);
        if exists && Ask::of_template(key.name()).is_some() {
            self.needed.insert(key.clone(), now);
        } else {
            self.needed.remove(key);
        }
    }
}

impl World {
    pub(super) fn note_old_names(&mut self, version: &Version, pod: &Pod, spec: &PodSpec, now: Instant) {
        let key = &version.key;
        let names = spec.resource_claims.iter().flatten().filter_map(|it| it.resource_claim_template_name.as_ref());
        let templates =
            Vec::from_iter(names.filter_map(|name| Some((Key::new(key.namespace(), name), Ask::of_template(name)?))));
        let mut amounts: Amounts = legacy::plan("spec", spec, self.rules.shared_replicas).unwrap_or_default().amounts();
        let untranslated = !amounts.is_empty();
        templates.iter().for_each(|(_, ask)| ask.charge(&mut amounts));
        let gated = spec.scheduling_gates.iter().flatten().any(|gate| gate.name == GATE);
        self.quotas.set(key, Charge::new(amounts, spec, untranslated || !gated));

        let unbound = spec.node_name.is_none() && pod.metadata.deletion_timestamp.is_none();
        if unbound && !templates.is_empty() {
            self.translation.named.insert(key.clone(), templates);
        } else {
            self.translation.named.remove(key);
        }
        if unbound && untranslated && self.serves(spec) && super::pods::unschedulable(pod).is_some() {
            let replaceable =
                pod.owner_references().iter().any(|it| ["ReplicaSet", "StatefulSet", "DaemonSet"].contains(&&*it.kind));
            self.translation.missed.entry(key.clone()).or_insert(Missed {
                pod: version.clone(),
                seen: now,
                replaceable,
                handled: false,
            });
        } else {
            self.translation.missed.remove(key);
        }
    }

    pub(super) fn forget_old_names(&mut self, pod: &Key) {
        self.quotas.set(pod, None);
        self.translation.named.remove(pod);
        self.translation.missed.remove(pod);
    }

    /// Makes the templates that a waiting pod names, if they do not exist.
    pub(super) fn create_templates(&mut self, pod: &Key, now: Instant) {
        let Translation { named, creating, .. } = &mut self.translation;
        for (key, ask) in named.get(pod).into_iter().flatten().filter(|(key, _)| !self.templates.contains_key(key)) {
            if creating.get(key).is_none_or(|since| now - *since >= CREATE_AGAIN_AFTER) {
                creating.insert(key.clone(), now);
                self.actions.push(Action::CreateTemplate(key.clone(), ask.clone()));
            }
        }
    }

    pub(super) fn collect_templates(&mut self, now: Instant) {
        let Translation { named, creating, needed, .. } = &mut self.translation;
        creating.retain(|_, since| now - *since < DELETE_AFTER);
        let in_use: HashSet<&Key> = named.values().flatten().map(|(key, _)| key).collect();
        for (key, when) in needed {
            if in_use.contains(key) {
                *when = now;
            } else if now - *when >= DELETE_AFTER {
                *when = now;
                self.actions.push(Action::DeleteTemplate(key.clone()));
            }
        }
    }

    /// Replaces the pods that were created while no controller ran, or before their namespace had its label. A later
    /// one is only told, since its replacement might be missed again, and so on for good.
    pub(super) fn mend_missed_pods(&mut self, now: Instant) {
        let mut notices = Vec::new();
        for missed in self.translation.missed.values_mut().filter(|it| !it.handled && now - it.seen >= SAME_TIME) {
            let Some(&labelled) = self.translation.namespaces.get(missed.pod.key.namespace()) else { continue };
            let replace = missed.replaceable && missed.seen < labelled + SAME_TIME;
            let outcome = if replace { "It is being replaced." } else { "Create it again." };
            let message = format!("The pod was created while Tessera did not translate its GPU resources. {outcome}");
            notices.push(notice(&missed.pod, true, "GpuNotTranslated", message));
            self.actions.extend(replace.then(|| Action::Evict(missed.pod.clone())));
            missed.handled = true;
        }
        notices.into_iter().for_each(|notice| self.tell(notice));
    }
}

/// Only the namespaces with the label are watched.
impl Observed for Namespace {
    fn apply(&self, world: &mut World, key: Key, now: Instant) {
        world.translation.namespaces.entry(key.name().into()).or_insert(now);
    }

    fn remove(world: &mut World, key: &Key, _: Instant) {
        world.translation.namespaces.remove(key.name());
    }
}
