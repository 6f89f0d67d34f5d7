//! Tessera's node agent.
//!
//! State is intent and hardware is truth. Each claim has one durable `record`, written before anything is done for
//! it. `prepare` makes the hardware and the claim's `cdi` spec match the record, and does so again at start-up and
//! on a timer. `monitor` follows each GPU, `checks` the node around them, and `publish` tells the cluster. All work
//! on a GPU happens under that GPU's lock, so one that hangs delays only its own claims. Passthrough is the exception:
//! it takes the locks of all GPUs.

mod activity;
mod cdi;
mod checks;
mod driver;
mod enforce;
mod health;
mod inventory;
pub mod kubelet;
mod locks;
mod metrics;
mod monitor;
mod mps;
mod nvml;
mod plugin;
mod prepare;
mod processes;
mod publish;
mod record;
pub mod settings;
pub mod storage;
mod sweep;
mod vm;

use std::sync::Arc;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use crate::plugin::Plugin;
use crate::settings::{Host, Settings};

async fn terminated() -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(())
}

/// Runs the plugin until it is told to stop or one of its tasks fails.
pub async fn serve(settings: Settings) -> anyhow::Result<()> {
    let client = kube::Client::try_default().await.context("connecting to the API server")?;
    let plugin = Arc::new(Plugin::open(settings, client)?);
    let outcome = tokio::select! {
        result = kubelet::serve(plugin.clone()) => result.context("serving the kubelet"),
        result = monitor::run(plugin.clone()) => result.context("following the GPUs"),
        result = publish::run(plugin.clone()) => result.context("publishing"),
        result = metrics::serve(plugin.clone()) => result.context("serving the metrics"),
        () = checks::run(plugin.clone()) => Ok(()),
        () = sweep::run(plugin.clone()) => Ok(()),
        result = terminated() => result,
    };
    publish::heartbeat::stop(&plugin).await;
    outcome
}

/// Runs the MPS supervisor until it is told to stop.
pub async fn supervise_mps(host: Host) -> anyhow::Result<()> {
    tokio::select! {
        result = mps::supervise(host) => result,
        result = terminated() => result,
    }
}
