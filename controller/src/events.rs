//! Writes the scheduler's events, slowly while allocations have more need of the API server.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Api, Patch, PatchParams};
use tessera_api::names::CONTROLLER;

use crate::Controller;
use crate::request::bounded;

const WHILE_BUSY: Duration = Duration::from_millis(500);
const WHILE_IDLE: Duration = Duration::from_millis(20);

pub async fn write(controller: Arc<Controller>) {
    let params = PatchParams::apply(CONTROLLER).force();
    loop {
        let next = controller.planner.next_event().await;
        let api: Api<Event> = Api::namespaced(controller.client.clone(), &next.notice.namespace);
        let event = next.event(Timestamp::now());
        if let Err(error) = bounded(api.patch_metadata(&event.name_any(), &params, &Patch::Apply(&event))).await {
            tracing::debug!("writing an event: {error}");
        }
        let is_busy = controller.planner.ask(|scheduler, _| scheduler.is_serving()).await;
        tokio::time::sleep(if is_busy { WHILE_BUSY } else { WHILE_IDLE }).await;
    }
}
