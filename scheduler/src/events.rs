//! The events that have yet to be written: the latest for each pod and reason, warnings first.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use rustc_hash::FxHashMap;
use tessera_api::event::PodEvent;
use tessera_api::gpunode::PodRef;
use tessera_api::names::{ANNOTATION_NEXT_STEP, CONTROLLER};

use crate::explanation::{Explanation, Obstacle};
use crate::object::{Key, Version};

const PENDING: &str = "GpuPending";
const DELEGATED: &str = "GpuLeftToScheduler";
const ALLOCATED: &str = "GpuAllocated";
/// These say how far a pod has come, so only the latest of them is true.
const PROGRESS: [&str; 3] = [PENDING, DELEGATED, ALLOCATED];

/// An event that has yet to be written.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QueuedEvent {
    pub pod_event: PodEvent,
    /// What to do, where that is not the obstacle's usual [`next_step`](Obstacle::next_step).
    pub next_step: Option<String>,
}

impl QueuedEvent {
    pub(crate) fn warning(pod: &Version, reason: &'static str, message: String) -> QueuedEvent {
        let pod_event = PodEvent {
            namespace: pod.key.namespace().into(),
            pod: PodRef { name: pod.key.name().into(), uid: pod.uid.to_string() },
            warning: true,
            reason,
            message,
            obstacle: None,
        };
        QueuedEvent { pod_event, next_step: None }
    }

    pub(crate) fn allocated(pod: &Version, message: String) -> QueuedEvent {
        let mut event = QueuedEvent::warning(pod, ALLOCATED, message);
        event.pod_event.warning = false;
        event
    }

    pub(crate) fn explaining(pod: &Version, explanation: &Explanation) -> QueuedEvent {
        let is_delegated = explanation.obstacle == Obstacle::Gpus(tessera_allocator::Reason::Unjudged);
        let mut event =
            QueuedEvent::warning(pod, if is_delegated { DELEGATED } else { PENDING }, explanation.message.clone());
        event.pod_event.warning = !is_delegated;
        event.pod_event.obstacle = Some(explanation.obstacle.to_string());
        event.next_step = explanation.next_step.clone();
        event
    }

    /// A later event for the same pod on the same topic outdates this one.
    pub fn topic(&self) -> &'static str {
        if PROGRESS.contains(&self.pod_event.reason) { "progress" } else { self.pod_event.reason }
    }

    /// The event to apply. A later one for the same pod and reason replaces it.
    pub fn event(&self, now: Timestamp) -> Event {
        let mut event = self.pod_event.event(CONTROLLER, now);
        if let Some(next_step) = &self.next_step {
            event.annotations_mut().insert(ANNOTATION_NEXT_STEP.into(), next_step.clone());
        }
        event
    }
}

/// An event's place in line. Fields are compared in order, so warnings come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    is_normal: bool,
    /// How many events had been recorded when it came.
    number: u64,
}

#[derive(Default)]
pub struct Events {
    in_order: BTreeMap<Place, (Key, QueuedEvent)>,
    by_pod: FxHashMap<Key, Vec<(&'static str, Place)>>,
    recorded: u64,
}

impl Events {
    /// An event that replaces an unwritten one keeps that one's place.
    pub fn record(&mut self, pod: &Key, event: QueuedEvent) {
        let reason = event.pod_event.reason;
        if PROGRESS.contains(&reason) {
            self.drop_where(pod, |other| other != reason && PROGRESS.contains(&other));
        }
        let places = self.by_pod.entry(pod.clone()).or_default();
        let place = match places.iter().find(|(other, _)| *other == reason) {
            Some((_, place)) => *place,
            None => {
                self.recorded += 1;
                let place = Place { is_normal: !event.pod_event.warning, number: self.recorded };
                places.push((reason, place));
                place
            }
        };
        self.in_order.insert(place, (pod.clone(), event));
    }

    fn drop_where(&mut self, pod: &Key, is_untrue: impl Fn(&str) -> bool) {
        let Some(places) = self.by_pod.get_mut(pod) else { return };
        for (_, place) in places.extract_if(.., |(reason, _)| is_untrue(reason)) {
            self.in_order.remove(&place);
        }
        if places.is_empty() {
            self.by_pod.remove(pod);
        }
    }

    /// For a pod that no longer waits.
    pub fn drop_explanation(&mut self, pod: &Key) {
        self.drop_where(pod, |reason| reason == PENDING);
    }

    /// For a pod that is gone. Why it was evicted is still worth knowing.
    pub fn drop_progress(&mut self, pod: &Key) {
        self.drop_where(pod, |reason| PROGRESS.contains(&reason));
    }

    pub fn take(&mut self) -> Option<QueuedEvent> {
        let (_, (pod, event)) = self.in_order.pop_first()?;
        self.drop_where(&pod, |reason| reason == event.pod_event.reason);
        Some(event)
    }
}
