//! Counts who holds this node's GPUs and for how long, for `kubectl gpu usage`.
//!
//! The counters are kept in the run folder. So they go on through a restart of the plugin, whose time they count too,
//! and start anew when the node boots.

mod observe;
mod totals;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tessera_api::accounting::{self, LabelKey};
use tessera_runtime::metrics::{Registry, Series, counters, gauges};

pub use self::observe::Node;
use self::totals::{Measure, Total, Totals};
use crate::storage;

pub struct Counters {
    path: PathBuf,
    totals: Mutex<Totals>,
}

/// Refuses keys that would be one label of the metrics.
pub fn check_label_keys(keys: &[LabelKey]) -> anyhow::Result<()> {
    let mut by_name = BTreeMap::new();
    for key in keys {
        if let Some(other) = by_name.insert(key.in_metrics(), key) {
            bail!("--usage-labels: {} and {} are the same in metrics; leave one out", other.as_str(), key.as_str());
        }
    }
    Ok(())
}

fn read(path: &Path) -> anyhow::Result<Totals> {
    match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Totals::default()),
        bytes => Ok(serde_json::from_slice(&bytes?)?),
    }
}

fn series(node: &str, total: &Total) -> Series {
    let mut labels = vec![
        ("Hostname".into(), node.into()),
        ("modelName".into(), total.tenant.model.clone()),
        ("namespace".into(), total.tenant.namespace.clone()),
        (accounting::LABEL_ID.into(), total.id.clone()),
    ];
    if let Measure::GpuSeconds(state) = total.measure {
        labels.push(("state".into(), state.name().into()));
    }
    labels.extend(total.tenant.labels.clone());
    (labels, total.value)
}

impl Counters {
    /// If the file cannot be read the counters start anew. Prometheus keeps what it has scraped of the old ones.
    pub fn open(path: PathBuf) -> Counters {
        let totals = read(&path).unwrap_or_else(|error| {
            tracing::warn!("reading {}: {error:#}", path.display());
            Totals::default()
        });
        Counters { path, totals: Mutex::new(totals) }
    }

    /// Counts the time since the last call.
    pub fn count(&self, node: &Node) -> anyhow::Result<()> {
        let observation = node.observe(Timestamp::now());
        let mut totals = self.totals.lock();
        if totals.is_empty() && observation.holdings.is_empty() {
            return Ok(());
        }
        totals.observe(observation);
        let bytes = serde_json::to_vec(&*totals)?;
        storage::replace(&self.path, &bytes).with_context(|| format!("writing {}", self.path.display()))
    }

    pub fn register(&self, node: &str, registry: &mut Registry) {
        let totals = self.totals.lock();
        let all = |is_wanted: fn(Measure) -> bool| {
            totals.all().iter().filter(move |total| is_wanted(total.measure)).map(|total| series(node, total))
        };
        let counting = (vec![("Hostname".into(), node.into())], 1.0);
        gauges(registry, accounting::COUNTING, "Whether the node counts the use of its GPUs", [counting]);
        let held = all(|measure| matches!(measure, Measure::GpuSeconds(_)));
        counters(registry, accounting::GPU_SECONDS, "The time for which GPUs were held", held);
        let pods = all(|measure| measure == Measure::Pods);
        counters(registry, accounting::PODS, "Pods that have got their GPUs", pods);
        let waits = all(|measure| measure == Measure::WaitSeconds);
        counters(registry, accounting::WAIT_SECONDS, "The time that they took to get a node", waits);
        let longest = all(|measure| measure == Measure::LongestWaitSeconds);
        gauges(registry, accounting::LONGEST_WAIT_SECONDS, "The longest such time of the last minutes", longest);
    }
}
