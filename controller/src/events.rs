//! Writes the scheduler's events, slowly while allocations have more need of the API server.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, Patch, PatchParams};
use kube::{Client, ResourceExt};
use tessera_api::event::PodEvent;
use tessera_api::names::CONTROLLER;
use tessera_scheduler::QueuedEvent;
use tokio::task::JoinHandle;

use crate::Controller;
use crate::request::{self, bounded};

const WHILE_BUSY: Duration = Duration::from_millis(500);
const WHILE_IDLE: Duration = Duration::from_millis(20);
/// The next event waits this long for a write, unless that many are unfinished.
const PATIENCE: Duration = Duration::from_millis(200);
const MAX_SLOW_WRITES: usize = 32;
const TRIES: u32 = 5;
const RETRY_AFTER: Duration = Duration::from_secs(2);

async fn apply(client: &Client, next: &QueuedEvent, at: Timestamp) -> request::Result<()> {
    let params = PatchParams::apply(CONTROLLER).force();
    let api: Api<Event> = Api::namespaced(client.clone(), &next.pod_event.namespace);
    let event = next.event(at);
    bounded(api.patch_metadata(&event.name_any(), &params, &Patch::Apply(&event))).await?;
    Ok(())
}

/// An explanation that has not changed is not given again for long, so a write that may have been lost is repeated.
async fn deliver(controller: Arc<Controller>, next: QueuedEvent) {
    let at = Timestamp::now();
    let mut tries = 1;
    // A new leader gives its own explanations, which an older one must not replace.
    while controller.leadership.other().is_none() {
        match apply(&controller.client, &next, at).await {
            Ok(()) => return,
            // No other event could be written either, so waiting holds up nothing.
            Err(error) if error.is_unreachable() => tracing::debug!("writing an event: {error}"),
            Err(error) if !error.is_refusal() && tries < TRIES => tries += 1,
            Err(error) => {
                let PodEvent { namespace, pod, .. } = &next.pod_event;
                return tracing::warn!("writing an event for pod {namespace}/{}: {error}", pod.name);
            }
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

/// The writes that are slow or are being tried again, by the UID of the pod and the event's topic.
#[derive(Default)]
struct SlowWrites(HashMap<(String, &'static str), JoinHandle<()>>);

impl SlowWrites {
    /// Runs a write, and returns when it has ended or has been left to go on by itself.
    async fn run(&mut self, key: (String, &'static str), write: impl Future<Output = ()> + Send + 'static) {
        // It would put the older text back.
        if let Some(earlier) = self.0.remove(&key) {
            earlier.abort();
        }
        self.0.retain(|_, task| !task.is_finished());
        let patience = if self.0.len() < MAX_SLOW_WRITES { PATIENCE } else { Duration::MAX };
        let mut task = tokio::spawn(write);
        match tokio::time::timeout(patience, &mut task).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::error!("writing an event: {error}"),
            Err(_elapsed) => {
                self.0.insert(key, task);
            }
        }
    }
}

pub async fn write(controller: Arc<Controller>) {
    let mut slow_writes = SlowWrites::default();
    loop {
        let next = controller.planner.next_event().await;
        let key = (next.pod_event.pod.uid.clone(), next.topic());
        slow_writes.run(key, deliver(controller.clone(), next)).await;
        let is_busy = controller.planner.ask(|scheduler, _| scheduler.is_serving()).await;
        tokio::time::sleep(if is_busy { WHILE_BUSY } else { WHILE_IDLE }).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn a_write_that_hangs_holds_up_no_other_and_ends_with_the_next_for_its_pod() {
        let mut slow_writes = SlowWrites::default();
        let (alive, mut ended) = oneshot::channel::<()>();
        let hanging = async move {
            std::future::pending::<()>().await;
            drop(alive);
        };
        slow_writes.run(("a".into(), "progress"), hanging).await;
        slow_writes.run(("b".into(), "progress"), async {}).await;
        assert_eq!(ended.try_recv(), Err(oneshot::error::TryRecvError::Empty));
        slow_writes.run(("a".into(), "progress"), async {}).await;
        assert!(ended.await.is_err());
    }
}
