//! The task that shows the [counters of use](crate::state::usage) what the node looks like, once a second.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::plugin::Plugin;
use crate::state::usage::Node;

const COUNT_EVERY: Duration = Duration::from_secs(1);

fn count(plugin: &Plugin) -> anyhow::Result<()> {
    let records = plugin.records.all();
    let mut gpus = BTreeMap::new();
    let mut answering_gpus = BTreeSet::new();
    {
        let inventory = plugin.inventory.lock();
        let is_held = |gpu: &str| records.iter().any(|record| record.held_on(gpu).next().is_some());
        for (name, entry) in inventory.gpus.iter().filter(|(name, _)| is_held(name)) {
            gpus.insert(name.clone(), entry.observed.gpu.clone());
            if inventory.is_answering(name) {
                answering_gpus.insert(name.clone());
            }
        }
    }
    let unread_gpus = answering_gpus.iter().filter(|gpu| !plugin.activity.is_current(gpu)).cloned().collect();
    plugin.usage.count(&Node {
        records: &records,
        gpus,
        answering_gpus,
        unread_gpus,
        activity: plugin.activity.all(&records),
        loans: plugin.loans.report().pods,
        caches: plugin.pods.caches(),
        label_keys: &plugin.options.usage_labels,
    })
}

pub async fn run(plugin: Arc<Plugin>) -> anyhow::Result<()> {
    plugin.scanned().await;
    let mut is_failing = false;
    loop {
        let shared = plugin.clone();
        let outcome = tokio::task::spawn_blocking(move || count(&shared)).await?;
        if let Err(error) = &outcome
            && !is_failing
        {
            tracing::warn!("counting the use of GPUs: {error:#}");
        }
        is_failing = outcome.is_err();
        tokio::time::sleep(COUNT_EVERY).await;
    }
}
