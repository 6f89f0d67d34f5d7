//! Reads each pod's old resource names, and keeps the templates that translated pods name.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use tessera_api::legacy::{self, Amounts, Ask};
use tessera_api::pods::is_gated;

use super::quotas::Charge;
use super::{Action, Key, Version, World};

const CREATE_AGAIN_AFTER: Duration = Duration::from_secs(2);
const DELETE_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Translation {
    /// The templates that each unbound pod names.
    named: HashMap<Key, Vec<(Key, Ask)>>,
    /// The templates that are being made, and since when.
    creating: HashMap<Key, Instant>,
    /// Our templates, and when each was last needed.
    needed: HashMap<Key, Instant>,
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
        self.quotas.set(key, Charge::new(amounts, spec, untranslated || !is_gated(spec)));

        let unbound = spec.node_name.is_none() && pod.metadata.deletion_timestamp.is_none();
        if unbound && !templates.is_empty() {
            self.translation.named.insert(key.clone(), templates);
        } else {
            self.translation.named.remove(key);
        }
        if unbound && untranslated && self.serves(spec) && super::pods::unschedulable(pod).is_some() {
            self.missed.note(version, pod, now);
        } else {
            self.missed.forget(key);
        }
    }

    pub(super) fn forget_old_names(&mut self, pod: &Key) {
        self.quotas.set(pod, None);
        self.translation.named.remove(pod);
        self.missed.forget(pod);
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
}
