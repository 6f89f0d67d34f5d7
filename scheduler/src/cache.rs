//! What the API server has shown, as slim records. It holds only observed facts, so every replica can rebuild it.

pub mod budgets;
pub mod claims;
pub mod departures;
pub mod disruption_budgets;
pub mod gangs;
mod interner;
pub mod labels;
pub mod nodes;
pub mod pod;
pub mod reservation_record;
pub mod selector;
pub mod slices;
pub mod storage;
pub mod taint_rules;

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use self::budgets::Budget;
use self::claims::Claims;
use self::departures::Departures;
use self::disruption_budgets::DisruptionBudgets;
use self::gangs::Gangs;
use self::labels::Labels;
use self::nodes::Nodes;
use self::pod::{PodInfo, Shared};
use self::reservation_record::ReservationRecord;
use self::slices::ForeignSlices;
use self::storage::Storage;
use self::taint_rules::TaintRule;
use crate::index::Index;
use crate::object::{Key, Version};

#[derive(Default)]
pub struct ClusterCache {
    pub nodes: Nodes,
    /// Every pod that has not ended, but for placeholders.
    pub pods: FxHashMap<Key, Arc<PodInfo>>,
    /// The unbound pods that use each claim.
    pub users: Index<Key, Key>,
    /// The parts of pods that replicas have in common.
    pub shared: Shared,
    pub departures: Departures,
    pub disruption_budgets: DisruptionBudgets,
    pub gangs: Gangs,
    pub budgets: BTreeMap<String, Budget>,
    pub claims: Claims,
    pub templates: FxHashSet<Key>,
    /// Those for shares that version 0.1 made. Their claims do not say how the pod asked, so they get no view.
    pub outdated_templates: FxHashSet<Key>,
    pub namespaces: BTreeMap<String, Labels>,
    pub storage: Storage,
    pub foreign_slices: ForeignSlices,
    pub taint_rules: BTreeMap<String, TaintRule>,
    /// By DeviceClass, the extended resource that it stands for.
    pub extended_resources: BTreeMap<String, String>,
    /// The names of the placeholder pods.
    pub placeholders: FxHashSet<String>,
    /// The names of the Leases that record reservations.
    pub reservation_records: FxHashSet<String>,
    /// Those of them that an administrator made, to keep GPUs from every pod.
    pub records_by_hand: BTreeMap<String, ReservationRecord>,
}

impl ClusterCache {
    /// The pod as it is now, unless it has gone or another has its name.
    pub fn pod_at(&self, pod: &Version) -> Option<&Arc<PodInfo>> {
        self.pods.get(&pod.key).filter(|known| known.version.uid == pod.uid)
    }

    fn index_users(&mut self, key: &Key, pod: &PodInfo, present: bool) {
        if pod.pending.is_some() {
            for claim in &pod.claims {
                self.users.set(claim.clone(), key, present);
            }
        }
    }

    /// Stores or removes a pod, and returns what was there.
    pub fn set_pod(&mut self, key: &Key, pod: Option<Arc<PodInfo>>) -> Option<Arc<PodInfo>> {
        let old = match &pod {
            Some(pod) => self.pods.insert(key.clone(), pod.clone()),
            None => self.pods.remove(key),
        };
        if let Some(old) = &old {
            self.index_users(key, old, false);
        }
        if let Some(pod) = &pod {
            self.index_users(key, pod, true);
        }
        if let Some(pod) = &pod {
            self.gangs.add(pod);
        }
        if let Some(old) = &old {
            self.gangs.remove(old, pod.as_deref());
        }
        if let Some(pod) = &pod {
            self.gangs.note_if_whole(pod);
        }
        old
    }
}
