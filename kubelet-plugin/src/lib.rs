//! Tessera's node agent.
//!
//! State is intent and hardware is truth. Each claim has one durable `record`, written before anything is done for
//! it. `prepare` makes the `devices` and the claim's `cdi` spec match the record, and does so again at start-up and
//! on a timer. `monitor` follows each GPU, `checks` the node around them, and `publish` tells the cluster. All work
//! on a GPU happens under that GPU's lock, so one that hangs delays only its own claims. Passthrough is the exception:
//! it takes the locks of all GPUs. `lending` changes no GPU's settings, and takes no lock.

mod activity;
mod backoff;
mod cdi;
mod checks;
mod container_files;
mod count_usage;
mod cuda;
mod devices;
mod driver;
mod enforce;
mod health;
mod inventory;
pub mod kubelet;
mod lending;
mod locks;
mod metrics;
mod monitor;
mod mps;
mod node_pods;
mod nvml;
mod plugin;
mod prepare;
mod processes;
mod publish;
mod record;
mod selinux;
pub mod settings;
pub mod storage;
mod sweep;
mod unclaimed;
mod usage;
mod vm;

use std::sync::Arc;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

#[doc(hidden)]
pub use crate::container_files::front::write as write_front_library;
#[doc(hidden)]
pub use crate::container_files::relay_front::write as write_gated_library;
pub use crate::cuda::make_context;
#[doc(hidden)]
pub use crate::lending::answer_checkpoint_calls;
use crate::plugin::Plugin;
#[doc(hidden)]
pub use crate::record::rewrite as rewrite_record;
use crate::settings::{Host, Options, Settings};

async fn terminated() -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(())
}

/// As [`serve_with`], with the default options.
pub async fn serve(settings: Settings) -> anyhow::Result<()> {
    serve_with(settings, Options::default()).await
}

/// Runs the plugin until it is told to stop or one of its tasks fails.
pub async fn serve_with(settings: Settings, options: Options) -> anyhow::Result<()> {
    let client = kube::Client::try_default().await.context("connecting to the API server")?;
    let plugin = Arc::new(Plugin::open(settings, options, client)?);
    let serving = async {
        let outcome = tokio::select! {
            result = kubelet::serve(plugin.clone()) => result.context("serving the kubelet"),
            result = publish::run(plugin.clone()) => result.context("publishing"),
            result = metrics::serve(plugin.clone()) => result.context("serving the metrics"),
            () = checks::run(plugin.clone()) => Ok(()),
            () = sweep::run(plugin.clone()) => Ok(()),
            result = terminated() => result,
        };
        tokio::join!(publish::heartbeat::stop(&plugin), lending::restore_owners(&plugin));
        outcome
    };
    // These go on until the owners are restored.
    let failure = tokio::select! {
        outcome = serving => return outcome,
        result = monitor::run(plugin.clone()) => result.context("following the GPUs"),
        result = lending::run(plugin.clone()) => result.context("lending GPUs"),
        result = count_usage::run(plugin.clone()) => result.context("counting the use of GPUs"),
        Err(error) = plugin.follow_pods() => Err(error).context("following the node's pods"),
    };
    publish::heartbeat::stop(&plugin).await;
    failure
}

/// Runs the MPS supervisor until it is told to stop.
pub async fn supervise_mps(host: Host) -> anyhow::Result<()> {
    tokio::select! {
        result = mps::supervise(host) => result,
        result = terminated() => result,
    }
}
