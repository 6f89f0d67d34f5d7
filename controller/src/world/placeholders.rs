//! Placeholder pods, which show autoscalers a demand that they cannot see.
//!
//! An autoscaler knows only published devices, so it finds that no node would help a pod that waits for a share. A
//! placeholder asks for a whole GPU that could hold the share, under the pod's own node rules. The ledger never lets it
//! have one, so the node that it brings up is left to the pod.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tessera_allocator::pod::{NodeRules, Resources};
use tessera_allocator::{Demand, Reason};

use super::{Action, World};

/// Each stands for all pods with the same rules, models, CPU and memory, and brings up one node at a time.
const MAX_PLACEHOLDERS: usize = 8;
const RETRY_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Placeholder {
    pub name: String,
    pub rules: Arc<NodeRules>,
    pub resources: Resources,
    /// Any model if empty.
    pub models: BTreeSet<String>,
}

#[derive(Default)]
pub struct Placeholders {
    pub existing: BTreeSet<String>,
    tried: HashMap<String, Instant>,
}

impl World {
    /// The placeholder for a pod that was refused for `reason`, if one more node could help it.
    pub(super) fn placeholder_for(&mut self, demand: &Demand, reason: Reason) -> Option<Placeholder> {
        self.rules.placeholder_image.as_ref()?;
        let lacks_room = reason.waiting_helps() || matches!(reason, Reason::Unhealthy | Reason::NodeOffline);
        let lacks_nodes = matches!(reason, Reason::NoDevices | Reason::NodeExcluded);
        let models = self.allocator.models_for_unpublished(demand).filter(|_| lacks_room || lacks_nodes)?;
        let mut hasher = DefaultHasher::new();
        (&demand.rules, &models, demand.resources).hash(&mut hasher);
        let name = format!("tessera-placeholder-{:08x}", hasher.finish() as u32);
        Some(Placeholder { name, rules: demand.rules.clone(), resources: demand.resources, models })
    }

    pub(super) fn sync_placeholders(&mut self, now: Instant) {
        let mut wanted: BTreeMap<&String, &Placeholder> = BTreeMap::new();
        for placeholder in self.queue.values().filter_map(|waiter| waiter.placeholder.as_deref()) {
            if wanted.len() < MAX_PLACEHOLDERS {
                wanted.entry(&placeholder.name).or_insert(placeholder);
            }
        }
        let Placeholders { existing, tried } = &mut self.placeholders;
        tried.retain(|_, when| now - *when < RETRY_AFTER);
        let mut is_due = |name: &String| !tried.contains_key(name) && tried.insert(name.clone(), now).is_none();
        let missing = wanted.values().filter(|it| !existing.contains(&it.name) && is_due(&it.name));
        self.actions.extend(missing.map(|&it| Action::CreatePlaceholder(it.clone())));
        let spare = existing.iter().filter(|name| !wanted.contains_key(name) && is_due(name));
        self.actions.extend(spare.cloned().map(Action::DeletePlaceholder));
    }
}
