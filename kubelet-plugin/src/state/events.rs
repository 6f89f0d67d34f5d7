//! Records Kubernetes events on the pods of a claim. They are written in the background.

use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, Patch, PatchParams};
use tessera_api::event::PodEvent;
use tessera_api::names::{ANNOTATION_TOLD_AT, PLUGIN};

use crate::record::Record;

#[derive(Clone, Copy, PartialEq)]
enum EventType {
    Normal,
    Warning,
}

pub struct EventRecorder {
    client: kube::Client,
    /// Events also come from threads that are not the runtime's.
    runtime: tokio::runtime::Handle,
}

impl EventRecorder {
    pub fn new(client: kube::Client) -> EventRecorder {
        EventRecorder { client, runtime: tokio::runtime::Handle::current() }
    }

    pub fn record_normal(&self, record: &Record, reason: &'static str, message: &str) {
        tracing::info!(claim = record.name, namespace = record.namespace, reason, "{message}");
        self.write(record, EventType::Normal, reason, message);
    }

    pub fn record_warning(&self, record: &Record, reason: &'static str, message: &str) {
        tracing::warn!(claim = record.name, namespace = record.namespace, reason, "{message}");
        self.write(record, EventType::Warning, reason, message);
    }

    fn write(&self, record: &Record, event_type: EventType, reason: &'static str, message: &str) {
        let warning = event_type == EventType::Warning;
        for pod in &record.pods {
            let namespace = record.namespace.clone();
            let api: Api<Event> = Api::namespaced(self.client.clone(), &namespace);
            let pod_event =
                PodEvent { namespace, pod: pod.clone(), warning, reason, message: message.into(), obstacle: None };
            let now = Timestamp::now();
            let mut event = pod_event.event(PLUGIN, now);
            // An event's own times are in seconds, and `kubectl gpu suspend` must see a repeated answer as a new one.
            event.metadata.annotations.get_or_insert_default().insert(ANNOTATION_TOLD_AT.into(), now.to_string());
            self.runtime.spawn(async move {
                let name = event.metadata.name.as_deref().unwrap_or_default();
                if let Err(error) = api.patch(name, &PatchParams::apply(PLUGIN).force(), &Patch::Apply(&event)).await {
                    tracing::warn!("writing an event: {error}");
                }
            });
        }
    }
}
