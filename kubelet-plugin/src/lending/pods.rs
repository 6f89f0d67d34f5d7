//! Follows this node's pods and the namespaces, and keeps the terms in the records up to date.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::core::PartialObjectMeta;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::terms;
use crate::plugin::Plugin;
use crate::record::{Record, Terms};

const READ_LIMIT: Duration = Duration::from_secs(3);
/// A burst of changes is taken in as one.
const SETTLE: Duration = Duration::from_millis(100);
const RESYNC_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Caches {
    pods: Store<Pod>,
    namespaces: Store<PartialObjectMeta<Namespace>>,
}

fn cache<K>(plugin: &Plugin, config: watcher::Config, changed: watch::Sender<()>) -> Store<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let trim = |object: &mut K| {
        object.meta_mut().managed_fields = None;
        object.annotations_mut().retain(|key, _| key.starts_with("tessera.dev/"));
        object.labels_mut().retain(|key, _| key.starts_with("tessera.dev/"));
    };
    let events = watcher(Api::<K>::all(plugin.client.clone()), config).default_backoff().modify(trim);
    tokio::spawn(events.reflect(writer).for_each(move |event| {
        match event {
            Ok(_) => changed.send_replace(()),
            Err(error) => tracing::warn!("watching {}: {error}", K::plural(&())),
        }
        std::future::ready(())
    }));
    store
}

impl Caches {
    /// `None` if no pod of the claim is known.
    fn terms_of(&self, record: &Record) -> Option<Terms> {
        let uses_claim = |pod: &&Pod| {
            pod.metadata.namespace.as_ref() == Some(&record.namespace)
                && terms::claims_of(pod).any(|claim| claim == record.name)
        };
        let all = self.pods.state();
        let pods = Vec::from_iter(all.iter().map(Arc::as_ref).filter(uses_claim));
        terms::of_claim(&pods, &self.namespaces.get(&ObjectRef::new(&record.namespace))?.metadata)
    }
}

async fn read_terms(plugin: &Plugin, record: &Record) -> anyhow::Result<Option<Terms>> {
    let Some(named) = record.pods.first() else { return Ok(None) };
    let pods: Api<Pod> = Api::namespaced(plugin.client.clone(), &record.namespace);
    let namespaces: Api<Namespace> = Api::all(plugin.client.clone());
    let both = async { tokio::try_join!(pods.get(&named.name), namespaces.get(&record.namespace)) };
    let (pod, namespace) = timeout(READ_LIMIT, both).await.context("no answer")??;
    Ok(terms::of_claim(&[&pod], &namespace.metadata))
}

/// A pod that cannot be read starts all the same, and is told later if it has missed its gate.
pub async fn terms_of_new(plugin: &Plugin, record: &Record) -> Terms {
    if !plugin.options.lend {
        return Terms::default();
    }
    let caches = plugin.loans.caches.lock().clone();
    if let Some(terms) = caches.and_then(|caches| caches.terms_of(record)) {
        return terms;
    }
    let read = read_terms(plugin, record).await;
    read.inspect_err(|error| tracing::warn!("reading the claim's pod: {error:#}")).ok().flatten().unwrap_or_default()
}

fn update_records(plugin: &Plugin, caches: &Caches) {
    for record in plugin.records.all() {
        let Some(terms) = caches.terms_of(&record) else { continue };
        let takes_part = terms.offers_gpu() || terms.command.is_some();
        let is_news = record.lending.as_ref().map_or(takes_part, |lending| lending.terms != terms);
        if is_news && let Err(error) = plugin.records.change_lending(&record.uid, |lending| lending.terms = terms) {
            tracing::warn!(claim = record.name, namespace = record.namespace, "{error:#}");
        }
    }
    plugin.loans.note_current_terms();
}

pub async fn follow(plugin: &Arc<Plugin>) -> anyhow::Result<()> {
    if !plugin.options.lend {
        return Ok(());
    }
    // A node without GPUs costs the API server nothing.
    let mut inventory = plugin.changed.subscribe();
    while plugin.inventory.lock().gpus.is_empty() {
        inventory.changed().await?;
    }
    let (sender, mut changed) = watch::channel(());
    let own = format!("spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed", plugin.settings.node);
    let caches = Caches {
        pods: cache(plugin, watcher::Config::default().fields(&own), sender.clone()),
        namespaces: cache(plugin, watcher::Config::default(), sender),
    };
    tokio::try_join!(caches.pods.wait_until_ready(), caches.namespaces.wait_until_ready())?;
    *plugin.loans.caches.lock() = Some(caches.clone());
    loop {
        changed.mark_unchanged();
        let (shared, current) = (plugin.clone(), caches.clone());
        tokio::task::spawn_blocking(move || update_records(&shared, &current)).await?;
        tokio::select! {
            () = sleep(RESYNC_EVERY) => {}
            signal = changed.changed() => signal?,
        }
        sleep(SETTLE).await;
    }
}
