//! Leader election on a Lease, whose holder is `<pod>_<address>` so that standbys can forward to it.
//!
//! No clocks are compared: a standby takes over when the Lease has not changed for [`LEASE`] by its own clock, and
//! a leader stops by itself well before that.

mod election;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use parking_lot::Mutex;
use tessera_api::names::CONTROLLER;

use self::election::{Decision, Election};
use crate::Controller;
use crate::request::{self, bounded};

const LEASE: Duration = Duration::from_secs(10);
const LEAD_FOR: Duration = Duration::from_secs(7);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_millis(500);
/// Time for what the last leader approved to show up in this replica's watch.
const SETTLE: Duration = Duration::from_millis(500);
/// A failover is over well within this time.
const LEADERLESS_AFTER: Duration = Duration::from_secs(15);

/// One unbroken time of leading, named by its start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term(Instant);

#[derive(Clone, Copy, Default)]
enum Role {
    #[default]
    Unknown,
    Leading {
        term: Term,
        until: Instant,
    },
    Following(IpAddr),
}

#[derive(Default)]
pub struct Leadership {
    role: Mutex<Role>,
    /// When any replica was last seen to renew the Lease, or else when the campaign began.
    last_renewal: Mutex<Option<Instant>>,
}

impl Leadership {
    fn term(&self) -> Option<Term> {
        match *self.role.lock() {
            Role::Leading { term, until } if Instant::now() < until => Some(term),
            _ => None,
        }
    }

    pub fn is_leader(&self) -> bool {
        self.term().is_some()
    }

    /// This replica's term, once it may allocate.
    pub fn settled_term(&self) -> Option<Term> {
        self.term().filter(|Term(start)| start.elapsed() >= SETTLE)
    }

    /// The address of the leader, if it is another replica.
    pub fn other(&self) -> Option<IpAddr> {
        if let Role::Following(address) = *self.role.lock() { Some(address) } else { None }
    }

    /// Whether no replica has led for longer than a failover takes.
    pub fn is_leaderless(&self) -> bool {
        self.last_renewal.lock().is_some_and(|renewal| renewal.elapsed() > LEADERLESS_AFTER)
    }

    fn follow(&self, address: Option<IpAddr>, renewed: Instant) {
        *self.role.lock() = address.map_or(Role::Unknown, Role::Following);
        *self.last_renewal.lock() = Some(renewed);
    }

    fn lead(&self, until: Instant) {
        let now = Instant::now();
        let term = self.term().unwrap_or_else(|| {
            tracing::info!("leading");
            Term(now)
        });
        *self.role.lock() = Role::Leading { term, until };
        *self.last_renewal.lock() = Some(now);
    }
}

fn identity(controller: &Controller) -> String {
    format!("{}_{}", controller.settings.pod, controller.settings.address)
}

fn held_by(holder: String, mut lease: Lease) -> Lease {
    lease.metadata.name = Some(CONTROLLER.into());
    let spec = lease.spec.get_or_insert_default();
    spec.holder_identity = Some(holder);
    spec.lease_duration_seconds = Some(LEASE.as_secs() as i32);
    spec.renew_time = Some(MicroTime(Timestamp::now()));
    lease
}

/// Reads the Lease, and takes, renews or creates it if that is allowed.
async fn round(controller: &Controller, election: &mut Election) -> request::Result<()> {
    let leadership = &controller.leadership;
    let leases = controller.own::<Lease>();
    // The time of leading counts from before the read, so that it ends before any standby's wait does.
    let began = Instant::now();
    let lease = leases.get_opt(CONTROLLER).await?;
    match election.decide(lease.as_ref(), leadership.is_leader(), Instant::now()) {
        Decision::Wait => {}
        Decision::Follow { address, renewed } => leadership.follow(address, renewed),
        Decision::Take => {
            let params = PostParams::default();
            match lease {
                Some(lease) => leases.replace(CONTROLLER, &params, &held_by(identity(controller), lease)).await?,
                None => leases.create(&params, &held_by(identity(controller), Lease::default())).await?,
            };
            leadership.lead(began + LEAD_FOR);
        }
    }
    Ok(())
}

pub async fn campaign(controller: Arc<Controller>) {
    *controller.leadership.last_renewal.lock() = Some(Instant::now());
    let mut election = Election::new(identity(&controller));
    loop {
        let mut pause = POLL_EVERY;
        match tokio::time::timeout(LEAD_FOR / 2, round(&controller, &mut election)).await {
            Ok(Ok(())) if controller.leadership.is_leader() => pause = RENEW_EVERY,
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!("leader election: {error}"),
            Err(late) => tracing::warn!("leader election: {late}"),
        }
        tokio::time::sleep(pause).await;
    }
}

async fn release(controller: &Controller) -> request::Result<()> {
    let leases = controller.own::<Lease>();
    let mut lease = bounded(leases.get(CONTROLLER)).await?;
    let holder = lease.spec.get_or_insert_default().holder_identity.take();
    if holder == Some(identity(controller)) {
        bounded(leases.replace(CONTROLLER, &PostParams::default(), &lease)).await?;
    }
    Ok(())
}

/// Gives the Lease up, so that a standby need not wait for it to expire.
pub async fn resign(controller: &Controller) {
    if !controller.leadership.is_leader() {
        return;
    }
    *controller.leadership.role.lock() = Role::Unknown;
    if let Err(error) = release(controller).await {
        tracing::warn!("giving up the Lease: {error}");
    }
}
