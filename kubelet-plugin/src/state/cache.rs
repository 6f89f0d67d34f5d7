//! Keeps a cache of Kubernetes objects up to date.

use std::pin::pin;

use futures::{Stream, StreamExt};
use kube::Resource;
use kube::runtime::reflector::{self, Store};
use kube::runtime::{WatchStreamExt, watcher};
use tokio::sync::watch;

/// A cache that a task of its own fills from a watch. Each change signals `changed`.
pub fn follow<K>(
    events: impl Stream<Item = watcher::Result<watcher::Event<K>>> + Send + 'static,
    changed: watch::Sender<()>,
) -> Store<K>
where
    K: Resource<DynamicType = ()> + Clone + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let events = events.default_backoff().reflect(writer);
    tokio::spawn(async move {
        let mut events = pin!(events);
        while let Some(event) = events.next().await {
            match event {
                Ok(_) => changed.send_replace(()),
                Err(error) => tracing::warn!("watching {}: {error}", K::plural(&())),
            }
        }
    });
    store
}
