//! Keeps off the node's GPUs for a while after `kubectl gpu drain`, because nothing may have a GPU open while it is reset.
//!
//! An NVML session opens all GPUs or none. So during a pause no GPU is watched, and only a prepare or a release opens a
//! session, which is ended again here.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tessera_api::gpunode::PAUSE_AFTER_DRAIN;

use crate::plugin::Plugin;
use crate::state::inventory::Monitoring;
use crate::state::locks::HeldLocks;

const LIMIT: Duration = Duration::from_secs(2);

/// The time is that of another machine's clock, which may be ahead.
fn is_recent(drained_at: Option<Timestamp>, now: Timestamp) -> bool {
    drained_at.is_some_and(|then| now.duration_since(then).unsigned_abs() < PAUSE_AFTER_DRAIN)
}

/// Starts, keeps up or ends a pause.
pub async fn review(plugin: &Arc<Plugin>) {
    // A release that keeps failing may be what the reset is for.
    let records = plugin.records.all();
    let in_use =
        BTreeSet::from_iter(records.iter().filter(|record| !record.releasing).flat_map(|record| record.gpus()));
    let gpus;
    let is_wanted;
    {
        let inventory = plugin.inventory.lock();
        let has_drained_gpu = !inventory.cordoned_gpus().is_subset(&in_use);
        gpus = Vec::from_iter(inventory.gpus.keys().cloned());
        is_wanted = has_drained_gpu && is_recent(inventory.drained_at, Timestamp::now());
    }
    if !is_wanted {
        set_monitoring(plugin, Monitoring::Running);
    } else if let Err(error) = close_gpus(plugin, &gpus).await {
        tracing::warn!("letting go of the GPUs after a drain: {error:#}");
    }
}

fn set_monitoring(plugin: &Plugin, monitoring: Monitoring) {
    let before = std::mem::replace(&mut plugin.inventory.lock().monitoring, monitoring);
    if before != monitoring {
        plugin.changed.send_replace(());
    }
}

async fn close_gpus(plugin: &Arc<Plugin>, gpus: &[String]) -> anyhow::Result<()> {
    let Ok(driver) = plugin.driver() else { return Ok(()) };
    // To wait for a GPU that hangs would hold up all the others.
    if let Some(gpu) = gpus.iter().find(|gpu| plugin.locks.busy_for(gpu) > LIMIT) {
        anyhow::bail!("a call to {gpu} has not returned");
    }
    let shared = plugin.clone();
    let work = move |held: &mut HeldLocks| {
        held.close_all();
        driver.without_nvml(|| {
            // A look that waits for one of the locks must find the pause.
            set_monitoring(&shared, Monitoring::Paused);
            Ok(())
        })
    };
    plugin.locks.run(gpus, LIMIT, work).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_time_in_the_annotation_makes_a_pause_last() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let recent = [0, 881, 1000, 1119, 5000].map(|second| is_recent(Some(at(second)), at(1000)));
        assert_eq!(recent, [false, true, true, true, false]);
        assert!(!is_recent(None, at(1000)));
    }
}
