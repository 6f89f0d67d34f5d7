//! Writes the world's notices as events, slowly while allocations have more need of the API server.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Api, Patch, PatchParams};
use tessera_api::names::CONTROLLER;

use crate::Controller;
use crate::act::bounded;

const WHILE_BUSY: Duration = Duration::from_millis(500);
const WHILE_IDLE: Duration = Duration::from_millis(20);

pub async fn write(controller: Arc<Controller>) {
    loop {
        let notice = controller.world.lock().take_notice();
        if let Some(notice) = notice {
            let api: Api<Event> = Api::namespaced(controller.client.clone(), &notice.namespace);
            let event = notice.event(CONTROLLER, Timestamp::now());
            if let Err(error) = bounded(api.patch_metadata(
                &event.name_any(),
                &PatchParams::apply(CONTROLLER).force(),
                &Patch::Apply(&event),
            ))
            .await
            {
                tracing::debug!("writing an event: {error}");
            }
        }
        let busy = controller.world.lock().is_busy();
        tokio::time::sleep(if busy { WHILE_BUSY } else { WHILE_IDLE }).await;
    }
}
