//! Pods with old resource names that the webhook did not translate, in namespaces that ask for it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::ResourceExt;

use super::chores::EVICT_AGAIN_AFTER;
use super::{Action, Key, Observed, Version, World, notice};

/// The first listings of pods and of namespaces end within this time of each other.
const SAME_TIME: Duration = Duration::from_secs(10);

/// A pod with an old name that kube-scheduler finds no node for.
struct Stuck {
    pod: Version,
    seen: Instant,
    /// Whether its owner makes a new pod at no cost. A Job would count a failure.
    replaceable: bool,
    handled: Option<Instant>,
}

#[derive(Default)]
pub struct Missed {
    /// The namespaces that ask for translation, and since when that is known.
    namespaces: HashMap<String, Instant>,
    pods: HashMap<Key, Stuck>,
}

impl Missed {
    pub fn note(&mut self, version: &Version, pod: &Pod, now: Instant) {
        let replaceable =
            pod.owner_references().iter().any(|it| ["ReplicaSet", "StatefulSet", "DaemonSet"].contains(&&*it.kind));
        self.pods.entry(version.key.clone()).or_insert(Stuck {
            pod: version.clone(),
            seen: now,
            replaceable,
            handled: None,
        });
    }

    pub fn forget(&mut self, pod: &Key) {
        self.pods.remove(pod);
    }
}

impl World {
    /// Replaces the pods that were created while no controller ran, or before their namespace had its label. A later
    /// one is only told, since its replacement might be missed again, and so on for good.
    pub(super) fn mend_missed_pods(&mut self, now: Instant) {
        let mut notices = Vec::new();
        for stuck in self.missed.pods.values_mut().filter(|it| now - it.seen >= SAME_TIME) {
            let Some(&labelled) = self.missed.namespaces.get(stuck.pod.key.namespace()) else { continue };
            let replace = stuck.replaceable && stuck.seen < labelled + SAME_TIME;
            if stuck.handled.is_none() {
                let outcome = if replace { "It is being replaced." } else { "Create it again." };
                let message =
                    format!("The pod was created while Tessera did not translate its GPU resources. {outcome}");
                notices.push(notice(&stuck.pod, true, "GpuNotTranslated", message));
            }
            if stuck.handled.is_none_or(|when| now - when >= EVICT_AGAIN_AFTER) {
                self.actions.extend(replace.then(|| Action::Evict(stuck.pod.clone())));
                stuck.handled = Some(now);
            }
        }
        notices.into_iter().for_each(|notice| self.tell(notice));
    }
}

/// Only the namespaces with the label are watched.
impl Observed for Namespace {
    fn apply(&self, world: &mut World, key: Key, now: Instant) {
        world.missed.namespaces.entry(key.name().into()).or_insert(now);
    }

    fn remove(world: &mut World, key: &Key, _: Instant) {
        world.missed.namespaces.remove(key.name());
    }
}
