//! Pods with old resource names that the webhook did not translate, in namespaces that ask for it.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rustc_hash::FxHashMap;

use crate::effect::Effect;
use crate::events::QueuedEvent;
use crate::leader::LeaderState;
use crate::object::{Key, Version};

/// The first listings of pods and of namespaces end within this time of each other.
const SAME_TIME: Duration = Duration::from_secs(10);

/// A pod with an old name that kube-scheduler finds no node for.
struct Stuck {
    pod: Version,
    seen: Instant,
    /// Whether its owner makes a new pod at no cost. A Job would count a failure.
    is_replaceable: bool,
    has_had_event: bool,
}

#[derive(Default)]
pub struct Untranslated {
    /// The namespaces that ask for translation, and since when that is known.
    namespaces: FxHashMap<String, Instant>,
    pods: FxHashMap<Key, Stuck>,
}

impl Untranslated {
    pub fn set_namespace(&mut self, name: &str, translates: bool, now: Instant) {
        if translates {
            self.namespaces.entry(name.into()).or_insert(now);
        } else {
            self.namespaces.remove(name);
        }
    }

    pub fn note(&mut self, version: &Version, pod: &Pod, now: Instant) {
        let mut kinds = pod.owner_references().iter().map(|owner| owner.kind.as_str());
        let is_replaceable = kinds.any(|kind| ["ReplicaSet", "StatefulSet", "DaemonSet"].contains(&kind));
        let stuck = Stuck { pod: version.clone(), seen: now, is_replaceable, has_had_event: false };
        self.pods.entry(version.key.clone()).or_insert(stuck);
    }

    /// In any namespace. kube-scheduler may serve such a name from a DeviceClass.
    pub fn pods(&self) -> impl Iterator<Item = &Key> {
        self.pods.keys()
    }

    pub fn forget(&mut self, pod: &Key) {
        self.pods.remove(pod);
    }

    /// Replaces the pods that were created while no controller ran, or before their namespace had its label. A later
    /// one only gets an event, since its replacement might be missed again, and so on for good.
    pub fn repair(&mut self, leader: &mut LeaderState, now: Instant) {
        for stuck in self.pods.values_mut().filter(|stuck| now - stuck.seen >= SAME_TIME) {
            let Some(&labelled) = self.namespaces.get(stuck.pod.key.namespace()) else { continue };
            let replaces = stuck.is_replaceable && stuck.seen < labelled + SAME_TIME;
            if !stuck.has_had_event {
                stuck.has_had_event = true;
                let outcome = if replaces { "It is being replaced." } else { "Create it again." };
                let message =
                    format!("The pod was created while Tessera did not translate its GPU resources. {outcome}");
                leader.events.record(&stuck.pod.key, QueuedEvent::warning(&stuck.pod, "GpuNotTranslated", message));
            }
            if replaces && leader.evictions.is_over(&stuck.pod.uid, now) {
                leader.evictions.start(&stuck.pod.uid, now);
                leader.effects.push(Effect::Evict(stuck.pod.clone()));
            }
        }
    }
}
