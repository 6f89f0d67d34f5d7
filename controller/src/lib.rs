//! Tessera's controller.
//!
//! Every replica feeds its `watch`es into one [`tessera_scheduler::Scheduler`], which does no I/O and lives on the
//! `planner`'s thread. On the leader it decides what to do, and `act` does it. The `webhook`s rewrite and gate new
//! pods, check new claims, and pass every allocation, whoever makes it, through the leader's ledger.

mod act;
mod certificates;
mod compat;
mod events;
mod extended_resource;
mod gpu_nodes;
mod leader;
mod metrics;
mod mps_pods;
mod namespace;
mod planner;
mod request;
pub mod settings;
mod uninstall;
pub mod watch;
mod webhook;

/// The scheduler behind the interface of version 0.1. New code should use [`tessera_scheduler`].
pub mod world {
    pub use crate::compat::{Action, ClaimWrite, Fate, GpuKey, Key, Observed, Placeholder, Version, World};
}

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::NamespaceResourceScope;
use kube::{Api, Resource};
use tessera_scheduler::{Admission, Scheduler};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
pub use uninstall::uninstall;

use crate::leader::Leadership;
use crate::metrics::Metrics;
use crate::planner::Planner;
use crate::settings::{Options, Settings};

/// The API server goes on sending reviews until it sees that a replica is going.
const SERVE_AFTER_STOP: Duration = Duration::from_secs(2);

/// What the controller's tasks share.
struct Controller {
    settings: Settings,
    options: Options,
    placeholder_image: Option<String>,
    client: kube::Client,
    evicting_client: kube::Client,
    planner: Planner,
    admission: Admission,
    leadership: Arc<Leadership>,
    tls: certificates::Current,
    holder_locks: act::holders::Locks,
    metrics: Metrics,
}

impl Controller {
    /// The objects of one kind in Tessera's own namespace.
    fn own<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.settings.release.namespace)
    }
}

/// As [`serve_with`], with the default options.
pub async fn serve(settings: Settings) -> anyhow::Result<()> {
    serve_with(settings, Options::default()).await
}

/// Runs the controller until it is told to stop or one of its tasks fails.
pub async fn serve_with(settings: Settings, options: Options) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let (client, evicting_client) = request::connect().await.context("connecting to the API server")?;
    let scheduler = Scheduler::new(settings.rules.for_scheduler(&settings.release.namespace, &options));
    let admission = scheduler.admission();
    let leadership = Arc::new(Leadership::default());
    let metrics = Metrics::default();
    let (planner, effects) =
        Planner::start(scheduler, leadership.clone(), metrics.planning.clone()).context("starting the planner")?;
    let controller = Arc::new(Controller {
        placeholder_image: settings.rules.placeholder_image.clone().or(options.image.clone()),
        tls: certificates::Current::new(options.webhook_client_ca.as_deref()).context("--webhook-client-ca")?,
        settings,
        options,
        client,
        evicting_client,
        planner,
        admission,
        leadership,
        holder_locks: Default::default(),
        metrics,
    });

    let mut tasks = JoinSet::new();
    // This task ends if the planner's thread does.
    tasks.spawn(act::perform_all(controller.clone(), effects));
    tasks.spawn(certificates::keep(controller.clone()));
    if controller.settings.label_namespace {
        tokio::spawn(namespace::allow_privileged(controller.clone()));
    }
    let watches = watch::start(&controller, &mut tasks);
    let filled = async {
        watches.listed().await;
        controller.planner.ask(Scheduler::reconcile).await;
    };
    tokio::select! {
        () = filled => tracing::info!("the caches are filled"),
        ended = tasks.join_next() => bail!("a background task ended: {ended:?}"),
        _ = terminate.recv() => return Ok(()),
    }

    tasks.spawn(events::write(controller.clone()));
    tasks.spawn(gpu_nodes::keep(controller.clone()));
    if let Some(is_wanted) = controller.options.extended_resource {
        tasks.spawn(extended_resource::keep(controller.clone(), is_wanted));
    }
    tasks.spawn(mps_pods::renew(controller.clone()));
    tasks.spawn(webhook::probe::run(controller.clone()));
    let campaign = tasks.spawn(leader::campaign(controller.clone()));
    let serving = webhook::serve(controller.clone());
    tokio::pin!(serving);
    tokio::select! {
        result = &mut serving => return result.context("serving the webhooks"),
        result = metrics::serve(controller.clone()) => return result.context("serving the metrics"),
        ended = tasks.join_next() => bail!("a background task ended: {ended:?}"),
        _ = terminate.recv() => campaign.abort(),
    }
    let leave = async { tokio::join!(leader::resign(&controller), serving) };
    match tokio::time::timeout(SERVE_AFTER_STOP, leave).await {
        Ok(((), served)) => served.context("serving the webhooks"),
        Err(_time_is_up) => Ok(()),
    }
}
