//! Completes the list of a pod's claims in its status where Kubernetes cannot.
//!
//! Once that list is partial, kube-controller-manager replaces the entries that are there with those that are missing,
//! for good, and the pod is never scheduled or started (kubernetes/kubernetes#138407). Entries that another manager
//! owns too stay.

use std::collections::BTreeMap;
use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;
use rustc_hash::FxHashMap;

use crate::effect::Effect;
use crate::leader::LeaderState;
use crate::object::{Key, Version};

/// What the partial lists of one pod have had between them.
struct Pieces {
    pod: Version,
    list: BTreeMap<String, String>,
    templated_claims: usize,
}

/// The pods whose list became partial after they were bound. The kubelet cannot prepare their claims.
#[derive(Default)]
pub struct BoundPods(FxHashMap<Key, Pieces>);

impl BoundPods {
    pub fn note(&mut self, version: &Version, pod: &Pod) {
        let bound = pod.spec.iter().filter(|spec| spec.node_name.is_some());
        let entries = bound.flat_map(|spec| spec.resource_claims.iter().flatten());
        let templated_claims = entries.filter(|entry| entry.resource_claim_template_name.is_some()).count();
        let statuses =
            pod.status.as_ref().and_then(|status| status.resource_claim_statuses.as_deref()).unwrap_or_default();
        if statuses.len() >= templated_claims {
            return self.forget(&version.key);
        }
        let pieces = Pieces { pod: version.clone(), list: BTreeMap::new(), templated_claims };
        let named =
            statuses.iter().filter_map(|status| Some((status.name.clone(), status.resource_claim_name.clone()?)));
        self.0.entry(version.key.clone()).or_insert(pieces).list.extend(named);
    }

    pub fn forget(&mut self, pod: &Key) {
        self.0.remove(pod);
    }

    pub fn repair(&self, leader: &mut LeaderState, now: Instant) {
        for (key, Pieces { pod, list, templated_claims }) in &self.0 {
            if list.len() == *templated_claims && leader.status_writes.is_over(key, now) {
                leader.status_writes.start(key, now);
                leader.effects.push(Effect::ListClaims(pod.clone(), list.clone()));
            }
        }
    }
}
