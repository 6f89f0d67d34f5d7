//! Keeps the terms in the records up to date with the pods and their namespaces.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::Api;
use tokio::time::{sleep, timeout};

use super::terms;
use crate::plugin::Plugin;
use crate::record::{Record, Terms};
use crate::state::node_pods::Caches;

const READ_LIMIT: Duration = Duration::from_secs(3);
/// A burst of changes is taken in as one.
const SETTLE: Duration = Duration::from_millis(100);
const RESYNC_EVERY: Duration = Duration::from_secs(10);

/// `None` if no pod of the claim is known.
fn cached_terms(caches: &Caches, record: &Record) -> Option<Terms> {
    let pods = caches.pods_of(record);
    let pods = Vec::from_iter(pods.iter().map(Arc::as_ref));
    terms::of_claim(&pods, &caches.namespace(&record.namespace)?.metadata)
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
    if let Some(terms) = plugin.pods.caches().and_then(|caches| cached_terms(&caches, record)) {
        return terms;
    }
    match read_terms(plugin, record).await {
        Ok(terms) => terms.unwrap_or_default(),
        Err(error) => {
            tracing::warn!("reading the claim's pod: {error:#}");
            Terms::default()
        }
    }
}

fn update_records(plugin: &Plugin, caches: &Caches) {
    for record in plugin.records.all() {
        let Some(terms) = cached_terms(caches, &record) else { continue };
        let takes_part = terms.offers_gpu() || terms.command.is_some();
        let has_changed = record.lending.as_ref().map_or(takes_part, |lending| lending.terms != terms);
        if !has_changed {
            continue;
        }
        if let Err(error) = plugin.records.change_lending(&record.uid, |lending| lending.terms = terms) {
            tracing::warn!(claim = record.name, namespace = record.namespace, "{error:#}");
        }
    }
    plugin.loans.note_current_terms();
}

pub async fn follow(plugin: &Arc<Plugin>) -> anyhow::Result<()> {
    if !plugin.options.lend {
        return Ok(());
    }
    let mut changed = plugin.pods.changed.subscribe();
    loop {
        changed.mark_unchanged();
        if let Some(caches) = plugin.pods.caches() {
            let shared = plugin.clone();
            tokio::task::spawn_blocking(move || update_records(&shared, &caches)).await?;
        }
        tokio::select! {
            () = sleep(RESYNC_EVERY) => {}
            signal = changed.changed() => signal?,
        }
        sleep(SETTLE).await;
    }
}
