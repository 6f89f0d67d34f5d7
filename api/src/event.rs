//! Events on pods.

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::core::ObjectMeta;

use crate::gpunode::PodRef;
use crate::names::{ANNOTATION_OBSTACLE, object_name};

const MAX_MESSAGE: usize = 1024;

/// Something to tell a pod's owner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodEvent {
    pub namespace: String,
    pub pod: PodRef,
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
    /// For a pod that waits, what stands in its way, in one word.
    pub obstacle: Option<String>,
}

#[deprecated(note = "it is now called PodEvent")]
pub type Notice = PodEvent;

impl PodEvent {
    /// The event to apply. Its name depends only on the pod and the reason, so a later message replaces an earlier one.
    pub fn event(&self, source: &str, now: Timestamp) -> Event {
        let uid: String = self.pod.uid.chars().take(8).collect();
        Event {
            metadata: ObjectMeta {
                name: Some(object_name(&self.pod.name, &format!("{uid}-{}", self.reason.to_ascii_lowercase()))),
                namespace: Some(self.namespace.clone()),
                annotations: self.obstacle.clone().map(|word| [(ANNOTATION_OBSTACLE.into(), word)].into()),
                ..Default::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Pod".into()),
                namespace: Some(self.namespace.clone()),
                name: Some(self.pod.name.clone()),
                uid: Some(self.pod.uid.clone()),
                ..Default::default()
            },
            type_: Some(if self.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(self.reason.into()),
            message: Some(self.message[..self.message.floor_char_boundary(MAX_MESSAGE)].into()),
            source: Some(EventSource { component: Some(source.into()), host: None }),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            count: Some(1),
            ..Default::default()
        }
    }
}
