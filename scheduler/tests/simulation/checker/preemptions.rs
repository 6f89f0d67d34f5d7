//! The invariants of preemption: who may be a victim, and that a pod takes victims once unless the cluster changes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tessera_scheduler::Version;

use crate::api::same_pod;
use crate::objects::node_of;
use crate::replica::MINIMUM_RUN_SECONDS;
use crate::world::{World, trace};

/// A decision may not have known of a change this long before it: the longest stall of a watch, and the slowest write.
const UNSEEN_FOR: Duration = Duration::from_secs(30);
/// Room that is still not free after this long is stuck, on a claim that kube-controller-manager has missed.
const STUCK_AFTER: Duration = Duration::from_secs(55);

/// The victims that a pod has last chosen.
struct Round {
    at: Duration,
    node: String,
    victims: Vec<Arc<str>>,
}

/// Something that may take room from the pods of a priority below `priority`.
struct Upset {
    at: Duration,
    priority: i32,
}

#[derive(Default)]
pub struct Preemptions {
    /// By the UID of the pod that preempts.
    rounds: RefCell<BTreeMap<Arc<str>, Round>>,
    /// By node.
    upsets: RefCell<BTreeMap<String, Vec<Upset>>>,
    /// When reservations were last lost.
    lost_at: Cell<Option<Duration>>,
}

impl Preemptions {
    pub fn note_lost_reservations(&self, world: &World) {
        self.lost_at.set(Some(world.clock.elapsed()));
    }

    pub fn note_upset(&self, world: &World, node: &str, priority: i32) {
        self.upsets.borrow_mut().entry(node.into()).or_default().push(Upset { at: world.clock.elapsed(), priority });
    }

    fn was_spoilt(&self, round: &Round, priority: i32, now: Duration) -> bool {
        let upsets = self.upsets.borrow();
        let mut on_node = upsets.get(&round.node).into_iter().flatten();
        on_node.any(|upset| upset.priority > priority && upset.at + UNSEEN_FOR >= round.at)
            || self.lost_at.get().is_some_and(|lost_at| lost_at + UNSEEN_FOR >= round.at)
            || now - round.at > STUCK_AFTER
    }

    /// Judges a leader's decision. A pod that has gone meanwhile is left out.
    pub fn check(&self, world: &World, preemptor: &Version, victims: &[Version]) {
        let now = world.clock.elapsed();
        let Ok(pod) = same_pod(world, preemptor) else { return };
        let app = world.apps.of(&pod);
        assert!(app.may_preempt, "{} preempts against its policy", preemptor.key);
        let mut node = None;
        for victim in victims.iter().filter_map(|victim| same_pod(world, victim).ok()) {
            let name = victim.name_any();
            assert!(world.apps.of(&victim).priority < app.priority, "{name} is evicted for no higher priority");
            let conditions = victim.status.iter().flat_map(|status| status.conditions.iter().flatten());
            let bound_at = conditions.filter_map(|condition| condition.last_transition_time.as_ref()).next_back();
            let ran_for = now.as_secs() as i64 - bound_at.expect("a victim is bound").0.as_second();
            assert!(ran_for >= MINIMUM_RUN_SECONDS.into(), "{name} is evicted after {ran_for} s");
            node = node_of(&victim).map(String::from);
        }
        let Some(node) = node else { return };
        let mut rounds = self.rounds.borrow_mut();
        if let Some(last) = rounds.get(&preemptor.uid) {
            if victims.iter().all(|victim| last.victims.contains(&victim.uid)) {
                return;
            }
            trace!(world, "{} takes victims again", preemptor.key);
            world.checker.count(|tally| tally.second_preemptions += 1);
            assert!(self.was_spoilt(last, app.priority, now), "needless victims of {} on {}", preemptor.key, last.node);
        }
        self.note_upset(world, &node, app.priority);
        let victims = victims.iter().map(|victim| victim.uid.clone()).collect();
        rounds.insert(preemptor.uid.clone(), Round { at: now, node, victims });
    }
}
