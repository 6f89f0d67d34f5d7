//! Checks the node around the GPUs: who else hands them out, what the container runtime does, and what the driver lacks.
//!
//! The results go into the `GpuNode`, where `kubectl gpu doctor` reads them. One of level `Error` keeps all new work off
//! the node. A new check is a function in one of this folder's files, called from [`run`].

mod container_runtime;
mod driver;
mod other_plugins;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tessera_api::gpunode::{Check, Level};

use crate::plugin::Plugin;

const EVERY: Duration = Duration::from_secs(1);
const SLOW_CHECKS_EVERY: Duration = Duration::from_secs(10);

fn set_yields_kubelet(plugin: &Plugin, yields: bool) {
    plugin.yields_kubelet.send_if_modified(|known| {
        let before = known.replace(yields);
        before != Some(yields)
    });
}

/// Stores the results, and logs each problem that is new.
fn store(plugin: &Plugin, checks: &[Check]) {
    let before = plugin.checks.replace(checks.to_vec());
    if before == checks {
        return;
    }
    for check in checks.iter().filter(|check| check.level != Level::Ok && !before.contains(check)) {
        tracing::warn!("{}; {}", check.message, check.fix);
    }
    plugin.changed.send_replace(());
}

pub async fn run(plugin: Arc<Plugin>) {
    let mut runtime_checks = Vec::new();
    let mut extras_checks = Vec::new();
    let mut slow_checks_due = Instant::now();
    loop {
        let objects = plugin.node_objects.lock().clone();
        let traces = other_plugins::find_traces(&plugin.settings, &objects);
        set_yields_kubelet(&plugin, traces.has_dra_driver());
        if let Some(node) = objects.node
            && Instant::now() >= slow_checks_due
            && plugin.driver().is_ok()
        {
            // While the runtime restarts, the last results stand.
            match container_runtime::check(&plugin.settings, &node).await {
                Ok(checks) => runtime_checks = checks,
                Err(unknown) if runtime_checks.is_empty() => runtime_checks = vec![unknown],
                Err(_) => {}
            }
            extras_checks = match plugin.driver() {
                Ok(loaded) => driver::check_extras(&loaded, &plugin.inventory, &plugin.options.extra_devices),
                Err(_) => Vec::new(),
            };
            slow_checks_due = Instant::now() + SLOW_CHECKS_EVERY;
        }

        let mut checks = vec![other_plugins::check(&traces)];
        if let Ok(loaded) = plugin.driver() {
            checks.extend(driver::check_kernel_modules(&loaded, &plugin.inventory));
        }
        checks.extend_from_slice(&runtime_checks);
        checks.extend_from_slice(&extras_checks);
        store(&plugin, &checks);

        // Nothing is published before the runtime has been checked.
        let is_awaited = runtime_checks.is_empty() && plugin.driver().is_ok();
        tokio::time::sleep(if is_awaited { EVERY / 20 } else { EVERY }).await;
    }
}
