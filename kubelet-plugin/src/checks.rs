//! Checks the node around the GPUs: who else hands them out, and what the container runtime does.
//!
//! The outcomes go into the `GpuNode`, where `kubectl gpu doctor` reads them.

mod rivals;
mod runtime;

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Node;
pub use rivals::forget_nvidias_claim;
use tessera_api::gpunode::{Check, Level};

use crate::driver::Nodes;
use crate::nvml::Virtualization;
use crate::plugin::Plugin;

const EVERY: Duration = Duration::from_secs(1);
const RUNTIME_EVERY: Duration = Duration::from_secs(10);

/// What the API says of this node.
#[derive(Clone, Default)]
pub struct Surroundings {
    pub node: Option<Arc<Node>>,
    /// The names of the driver's ResourceSlices that Tessera did not publish.
    pub foreign_slices: Vec<String>,
}

/// NVML works without `nvidia-uvm`, and CUDA does not. A host of vGPUs has no CUDA.
fn modules(plugin: &Plugin) -> Option<Check> {
    let has_cuda = plugin.inventory.lock().gpus.values().any(|it| it.observed.virtualization != Virtualization::Host);
    let driver = plugin.driver().ok().filter(|_| has_cuda)?;
    let why = Nodes::read(&driver.root).and_then(|nodes| nodes.common()).err()?.to_string();
    let (message, fix) = why.split_once("; ").unwrap_or((&why, "see the plugin's log"));
    Some(Check::error("modules", message, fix))
}

/// Whether the checks that take a while have been made too.
pub fn are_complete(checks: &[Check]) -> bool {
    checks.iter().any(|check| check.name == runtime::CDI)
}

pub async fn run(plugin: Arc<Plugin>) {
    let (mut of_runtime, mut due) = (Vec::new(), Instant::now());
    loop {
        let surroundings = plugin.surroundings.lock().clone();
        let (rival, yields) = rivals::check(&rivals::look(&plugin.settings, &surroundings));
        plugin.yields.send_if_modified(|known| known.replace(yields) != Some(yields));
        if let Some(node) = surroundings.node.filter(|_| Instant::now() >= due && plugin.driver().is_ok()) {
            // A runtime that is restarting keeps the last verdict.
            match runtime::check(&plugin.settings, &node).await {
                Ok(checks) => of_runtime = checks,
                Err(unknown) if of_runtime.is_empty() => of_runtime = vec![unknown],
                Err(_) => {}
            }
            due = Instant::now() + RUNTIME_EVERY;
        }
        let checks = Vec::from_iter([rival].into_iter().chain(modules(&plugin)).chain(of_runtime.iter().cloned()));
        let before = std::mem::replace(&mut *plugin.checks.lock(), checks.clone());
        if before != checks {
            let news = checks.iter().filter(|it| it.level != Level::Ok && !before.contains(it));
            news.for_each(|it| tracing::warn!("{}; {}", it.message, it.fix));
            plugin.changed.send_replace(());
        }
        tokio::time::sleep(if of_runtime.is_empty() && plugin.driver().is_ok() { EVERY / 20 } else { EVERY }).await;
    }
}
