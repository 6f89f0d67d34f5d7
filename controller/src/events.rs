//! Writes the scheduler's events, slowly while allocations have more need of the API server.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Api, Patch, PatchParams};
use tessera_api::names::CONTROLLER;
use tessera_scheduler::PodEvent;

use crate::Controller;
use crate::request::{self, bounded};

const WHILE_BUSY: Duration = Duration::from_millis(500);
const WHILE_IDLE: Duration = Duration::from_millis(20);
const TRIES: u32 = 5;
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// An explanation that has not changed is not given again for long, so a write that may have been lost is repeated.
async fn apply(controller: &Controller, next: &PodEvent) -> request::Result<()> {
    let params = PatchParams::apply(CONTROLLER).force();
    let api: Api<Event> = Api::namespaced(controller.client.clone(), &next.notice.namespace);
    let event = next.event(Timestamp::now());
    let mut tries = 1;
    loop {
        match bounded(api.patch_metadata(&event.name_any(), &params, &Patch::Apply(&event))).await {
            Err(error) if !error.is_refusal() && tries < TRIES => tokio::time::sleep(RETRY_AFTER).await,
            answer => return answer.map(drop),
        }
        tries += 1;
    }
}

pub async fn write(controller: Arc<Controller>) {
    loop {
        let next = controller.planner.next_event().await;
        if let Err(error) = apply(&controller, &next).await {
            tracing::warn!("writing an event for pod {}/{}: {error}", next.notice.namespace, next.notice.pod.name);
        }
        let is_busy = controller.planner.ask(|scheduler, _| scheduler.is_serving()).await;
        tokio::time::sleep(if is_busy { WHILE_BUSY } else { WHILE_IDLE }).await;
    }
}
