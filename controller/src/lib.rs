//! Tessera's controller.
//!
//! Every replica feeds its watches into one [`world::World`], which does no I/O. The leader asks the world what to
//! do and hands the answers to `act`. The `webhook`s translate and gate new pods, check new claims, and pass every allocation, whoever makes it,
//! through the leader's ledger.

mod act;
mod certificates;
mod events;
mod holders;
mod leader;
mod metrics;
mod namespace;
mod placeholders;
pub mod settings;
mod uninstall;
pub mod watch;
mod webhook;
pub mod world;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
pub use uninstall::uninstall;

use crate::settings::Settings;
use crate::world::World;

/// Changes that come within this time are planned for together.
const BATCH: Duration = Duration::from_millis(4);
const TICK: Duration = Duration::from_millis(250);

/// What the controller's tasks share.
struct Controller {
    settings: Settings,
    client: kube::Client,
    world: Mutex<World>,
    /// Signals that the world has changed.
    wake: Notify,
    leadership: leader::Leadership,
    tls: certificates::Current,
    holder_locks: holders::Locks,
    metrics: metrics::Metrics,
}

impl Controller {
    /// Changes the world and has the planner look at it.
    fn update<T>(&self, change: impl FnOnce(&mut World, Instant) -> T) -> T {
        let result = change(&mut self.world.lock(), Instant::now());
        self.wake.notify_one();
        result
    }
}

async fn plan(controller: Arc<Controller>) {
    loop {
        let _ = tokio::time::timeout(TICK, controller.wake.notified()).await;
        if controller.leadership.may_allocate() {
            let mut world = controller.world.lock();
            let start = Instant::now();
            world.plan(start);
            controller.metrics.planning.observe(start.elapsed().as_secs_f64());
            for action in world.take_actions() {
                tokio::spawn(act::perform(controller.clone(), action));
            }
        }
        tokio::time::sleep(BATCH).await;
    }
}

/// Runs the controller until it is told to stop or one of its tasks fails.
pub async fn serve(settings: Settings) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let controller = Arc::new(Controller {
        client: kube::Client::try_default().await.context("connecting to the API server")?,
        world: Mutex::new(World::new(settings.release.namespace.clone(), settings.rules.clone())),
        wake: Notify::new(),
        leadership: Default::default(),
        tls: Default::default(),
        holder_locks: Default::default(),
        metrics: Default::default(),
        settings,
    });
    let mut tasks = tokio::task::JoinSet::new();
    tasks.spawn(certificates::keep(controller.clone()));
    if controller.settings.label_namespace {
        tokio::spawn(namespace::allow_privileged(controller.clone()));
    }
    tokio::select! {
        () = watch::start(&controller, &mut tasks) => tracing::info!("the caches are filled"),
        _ = terminate.recv() => return Ok(()),
    }
    tasks.spawn(plan(controller.clone()));
    tasks.spawn(events::write(controller.clone()));
    let campaign = tasks.spawn(leader::campaign(controller.clone()));
    let serving = webhook::serve(controller.clone());
    tokio::pin!(serving);
    tokio::select! {
        result = &mut serving => return result.context("serving the webhooks"),
        result = metrics::serve(controller.clone()) => return result.context("serving the metrics"),
        ended = tasks.join_next() => anyhow::bail!("a background task ended: {ended:?}"),
        _ = terminate.recv() => campaign.abort(),
    }
    // The API server goes on sending reviews until it sees that this replica is going.
    let leave = async { tokio::join!(leader::resign(&controller), serving) };
    let _ = tokio::time::timeout(Duration::from_secs(2), leave).await;
    Ok(())
}
