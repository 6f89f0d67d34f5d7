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

use crate::driver::{Driver, Nodes};
use crate::inventory::Entry;
use crate::plugin::Plugin;
use crate::processes;

const EVERY: Duration = Duration::from_secs(1);
const RUNTIME_EVERY: Duration = Duration::from_secs(10);

/// What the API says of this node.
#[derive(Clone, Default)]
pub struct Surroundings {
    pub node: Option<Arc<Node>>,
    /// The names of the driver's ResourceSlices that Tessera did not publish.
    pub foreign_slices: Vec<String>,
}

/// NVML works without `nvidia-uvm`, and CUDA does not.
fn modules(plugin: &Plugin) -> Option<Check> {
    let has_cuda = plugin.inventory.lock().has_cuda();
    let driver = plugin.driver().ok().filter(|_| has_cuda)?;
    let why = Nodes::read(&driver.root).and_then(|nodes| nodes.common()).err()?.to_string();
    let (message, fix) = why.split_once("; ").unwrap_or((&why, "see the plugin's log"));
    Some(Check::error("modules", message, fix))
}

/// An A100 does not say whether it has its fabric, so the daemon is looked for.
fn fabric_manager(plugin: &Plugin, driver: &Driver) -> Option<Check> {
    let needs_it = |entry: &Entry| entry.observed.on_nvswitch && entry.observed.gpu.architecture == "Ampere";
    let is_needed = plugin.inventory.lock().gpus.values().any(needs_it);
    let is_absent = is_needed
        && driver.root.kernel_file("run/nvidia-fabricmanager/socket").is_none()
        && !processes::any_is_named("nv-fabricmanage");
    is_absent.then(|| {
        Check::warning(
            "fabric",
            "the GPUs are on an NVSwitch and no Fabric Manager was found, so CUDA may fail with error 802",
            "start nvidia-fabricmanager on the node, unless the host of this virtual machine runs it",
        )
    })
}

/// What containers should get beside the driver, and may lack.
fn companions(plugin: &Plugin) -> Vec<Check> {
    let Ok(driver) = plugin.driver() else { return Vec::new() };
    let has_cuda = plugin.inventory.lock().has_cuda();
    let extras = plugin.options.extra_devices.iter().map(|kind| kind.check(&driver.root));
    let own = [fabric_manager(plugin, &driver), if has_cuda { driver.container_files.check() } else { None }];
    own.into_iter().chain(extras).flatten().collect()
}

/// Whether the checks that take a while have been made too.
pub fn are_complete(checks: &[Check]) -> bool {
    checks.iter().any(|check| check.name == runtime::CDI)
}

pub async fn run(plugin: Arc<Plugin>) {
    let (mut of_runtime, mut due) = (Vec::new(), Instant::now());
    let mut of_companions = Vec::new();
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
            of_companions = companions(&plugin);
            due = Instant::now() + RUNTIME_EVERY;
        }
        let checks = Vec::from_iter(
            [rival].into_iter().chain(modules(&plugin)).chain(of_runtime.iter().chain(&of_companions).cloned()),
        );
        let before = std::mem::replace(&mut *plugin.checks.lock(), checks.clone());
        if before != checks {
            let news = checks.iter().filter(|it| it.level != Level::Ok && !before.contains(it));
            news.for_each(|it| tracing::warn!("{}; {}", it.message, it.fix));
            plugin.changed.send_replace(());
        }
        tokio::time::sleep(if of_runtime.is_empty() && plugin.driver().is_ok() { EVERY / 20 } else { EVERY }).await;
    }
}
