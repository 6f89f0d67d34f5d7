//! Tessera's node agent.
//!
//! Each claim has one durable record of what it should have, written before anything is done for it. `prepare` makes the
//! hardware and the claim's CDI spec match the record, and does so again at start-up and on a timer. All work on a GPU
//! happens under that GPU's lock, so one that hangs delays only its own claims. Passthrough is the exception: it takes
//! the locks of all GPUs. `lending` changes no GPU's settings, and takes no lock.
//!
//! The modules are in layers, and each uses only those above it in this table:
//!
//! | Layer | Holds |
//! |---|---|
//! | `settings`, `storage`, `record` | The flags, atomic files, and the claims' records |
//! | `host` | What reads and changes the machine: NVML, CUDA, MPS, sysfs, `/proc`, CDI |
//! | `state` | The parts of what the plugin knows, such as the inventory and the GPUs' health, and the decisions on them |
//! | `plugin` | Wiring: one of each part |
//! | `devices`, then `lending`, then `prepare` | The work on a claim |
//! | `kubelet`, `tasks` | What sets that work going: the kubelet's calls, and the loops that watch, repair and publish |
//!
//! A new check for a GPU's faults belongs in `tasks/gpu_monitor/faults.rs`, and a new fatal XID in `state/health.rs`. A new
//! check of the node belongs in `tasks/node_checks`.

mod devices;
mod host;
pub mod kubelet;
mod lending;
mod plugin;
mod prepare;
mod record;
pub mod settings;
mod state;
pub mod storage;
mod tasks;

use std::sync::Arc;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

#[doc(hidden)]
pub use crate::host::container_files::front::write as write_front_library;
#[doc(hidden)]
pub use crate::host::container_files::relay_front::write as write_gated_library;
pub use crate::host::cuda::make_context;
#[doc(hidden)]
pub use crate::lending::answer_checkpoint_calls;
use crate::plugin::Plugin;
#[doc(hidden)]
pub use crate::record::rewrite as rewrite_record;
use crate::settings::{Host, Options, Settings};
use crate::tasks::{count_usage, gpu_monitor, node_checks, publish, serve_metrics, sweep};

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
            result = serve_metrics::run(plugin.clone()) => result.context("serving the metrics"),
            () = node_checks::run(plugin.clone()) => Ok(()),
            () = sweep::run(plugin.clone()) => Ok(()),
            result = terminated() => result,
        };
        tokio::join!(publish::heartbeat::stop(&plugin), lending::restore_owners(&plugin));
        outcome
    };
    // These go on until the owners are restored.
    let failure = tokio::select! {
        outcome = serving => return outcome,
        result = gpu_monitor::run(plugin.clone()) => result.context("following the GPUs"),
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
        result = host::mps::supervise(host) => result,
        result = terminated() => result,
    }
}
