//! The task that shows the [counters of use](crate::state::usage) what the node looks like, once a second.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::plugin::Plugin;
use crate::state::usage::Node;

const COUNT_EVERY: Duration = Duration::from_secs(1);

fn count(plugin: &Plugin) -> anyhow::Result<()> {
    let mut gpus = BTreeMap::new();
    let mut answering_gpus = BTreeSet::new();
    {
        let inventory = plugin.inventory.lock();
        for (name, entry) in &inventory.gpus {
            gpus.insert(name.clone(), entry.observed.gpu.clone());
            if entry.why_unresponsive.is_none() && !inventory.is_paused() {
                answering_gpus.insert(name.clone());
            }
        }
    }
    let unread_gpus = answering_gpus.iter().filter(|gpu| !plugin.activity.is_current(gpu)).cloned().collect();
    let records = plugin.records.all();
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
