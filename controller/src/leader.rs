//! Leader election on a Lease, whose holder is `<pod>_<address>` so that standbys can forward to it.
//!
//! No clocks are compared: a standby takes over when the Lease has not changed for [`LEASE`] by its own clock, and
//! a leader stops by itself well before that.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, PostParams};
use parking_lot::Mutex;
use tessera_api::names::CONTROLLER;

use crate::Controller;

const LEASE: Duration = Duration::from_secs(10);
const LEAD_FOR: Duration = Duration::from_secs(7);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_millis(500);
/// Time for what the last leader approved to show up in this replica's watch.
const SETTLE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default)]
enum Role {
    #[default]
    Unknown,
    Leading {
        since: Instant,
        until: Instant,
    },
    Following(IpAddr),
}

#[derive(Default)]
pub struct Leadership(Mutex<Role>);

impl Leadership {
    fn led_for(&self) -> Option<Duration> {
        match *self.0.lock() {
            Role::Leading { since, until } if Instant::now() < until => Some(since.elapsed()),
            _ => None,
        }
    }

    pub fn is_leader(&self) -> bool {
        self.led_for().is_some()
    }

    pub fn may_allocate(&self) -> bool {
        self.led_for().is_some_and(|time| time >= SETTLE)
    }

    /// The address of the leader, if it is another replica.
    pub fn other(&self) -> Option<IpAddr> {
        if let Role::Following(address) = *self.0.lock() { Some(address) } else { None }
    }
}

fn api(controller: &Controller) -> Api<Lease> {
    Api::namespaced(controller.client.clone(), &controller.settings.release.namespace)
}

fn identity(controller: &Controller) -> String {
    format!("{}_{}", controller.settings.pod, controller.settings.address)
}

/// Reads the Lease, and takes or renews it if that is allowed. `seen` is its last version and when that appeared.
async fn round(controller: &Controller, seen: &mut Option<(Option<String>, Instant)>) -> kube::Result<()> {
    let (began, mut lease) = (Instant::now(), api(controller).get(CONTROLLER).await?);
    let version = lease.metadata.resource_version.clone();
    let unchanged_since =
        seen.take().filter(|(before, _)| *before == version).map_or_else(Instant::now, |(_, since)| since);
    *seen = Some((version, unchanged_since));
    let spec = lease.spec.get_or_insert_default();
    let holder = spec.holder_identity.clone().filter(|holder| !holder.is_empty() && *holder != identity(controller));
    if let Some(holder) = holder.filter(|_| unchanged_since.elapsed() < LEASE) {
        let address = holder.rsplit('_').next().and_then(|address| address.parse().ok());
        *controller.leadership.0.lock() = address.map_or(Role::Unknown, Role::Following);
        return Ok(());
    }
    spec.holder_identity = Some(identity(controller));
    spec.lease_duration_seconds = Some(LEASE.as_secs() as i32);
    spec.renew_time = Some(MicroTime(Timestamp::now()));
    api(controller).replace(CONTROLLER, &PostParams::default(), &lease).await?;
    let led_for = controller.leadership.led_for().unwrap_or_else(|| {
        tracing::info!("leading");
        Duration::ZERO
    });
    *controller.leadership.0.lock() = Role::Leading { since: Instant::now() - led_for, until: began + LEAD_FOR };
    Ok(())
}

pub async fn campaign(controller: Arc<Controller>) {
    let mut seen = None;
    loop {
        let result = tokio::time::timeout(LEAD_FOR / 2, round(&controller, &mut seen)).await;
        if let Ok(Err(error)) = &result {
            tracing::warn!("leader election: {error}");
        }
        let renewed = matches!(result, Ok(Ok(()))) && controller.leadership.is_leader();
        tokio::time::sleep(if renewed { RENEW_EVERY } else { POLL_EVERY }).await;
    }
}

/// Gives the Lease up, so that a standby need not wait for it to expire.
pub async fn resign(controller: &Controller) {
    if !controller.leadership.is_leader() {
        return;
    }
    *controller.leadership.0.lock() = Role::Unknown;
    if let Ok(mut lease) = api(controller).get(CONTROLLER).await
        && lease.spec.get_or_insert_default().holder_identity.take() == Some(identity(controller))
        && let Err(error) = api(controller).replace(CONTROLLER, &PostParams::default(), &lease).await
    {
        tracing::warn!("giving up the Lease: {error}");
    }
}
