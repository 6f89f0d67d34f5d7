//! The steps for one pod: its holders, its allocations, and its gate.

use std::time::Instant;

use anyhow::Context;
use tessera_scheduler::{Failure, Outcome, Serve, Ungate};
use tracing::Instrument;

use super::pods::WithUngating;
use super::sequence::Place;
use super::{claims, holders, is_outdated, pods};
use crate::Controller;

async fn allocate(controller: &Controller, serve: &Serve, place: &mut Place) -> anyhow::Result<()> {
    let start = Instant::now();
    for gpu in &serve.holders {
        holders::sync(controller, gpu).await?;
    }
    // Without a gate, it is the allocation that sends the pod to kube-scheduler.
    if serve.ungate == Ungate::Never {
        place.wait().await;
    }
    for write in &serve.writes {
        let name = write.claim.key.name();
        let span = tracing::info_span!("claim", name, namespace = write.claim.key.namespace(), uid = &*write.claim.uid);
        claims::allocate(controller, write).instrument(span).await.with_context(|| format!("writing claim {name}"))?;
    }
    if !serve.writes.is_empty() {
        controller.metrics.writing.observe(start.elapsed().as_secs_f64());
        controller.metrics.waited.observe(serve.since.elapsed().as_secs_f64());
    }
    Ok(())
}

/// Returns the pod's new version. Steering is only a preference, so a policy that forbids it must not keep the gate on.
async fn ungate(controller: &Controller, serve: &Serve) -> anyhow::Result<u64> {
    let changes =
        WithUngating { steer: serve.steer.as_deref(), pin: serve.pin.as_ref(), starts_gang: serve.starts_gang };
    let ungated = match pods::ungate(&controller.client, &serve.pod, changes).await {
        Err(error) if serve.steer.is_some() && error.is_refusal() && !error.is_outdated() => {
            tracing::warn!("steering pod {}: {error}", serve.pod.key);
            pods::ungate(&controller.client, &serve.pod, WithUngating { steer: None, ..changes }).await
        }
        answer => answer,
    };
    ungated.context("taking the gate off")
}

fn failure(error: &anyhow::Error) -> Failure {
    if is_outdated(error) { Failure::Outdated } else { Failure::Refused(format!("{error:#}")) }
}

/// Always ends by reporting [`Outcome::Served`].
pub async fn perform(controller: &Controller, serve: &Serve, mut place: Place) -> anyhow::Result<()> {
    let mut result = allocate(controller, serve, &mut place).await;
    // A pod that has failed waits too, or the one behind it would overtake those ahead.
    place.wait().await;
    let mut ungated = None;
    if serve.ungate == Ungate::Always || (serve.ungate == Ungate::AfterWrites && result.is_ok()) {
        match ungate(controller, serve).await {
            Ok(version) => ungated = Some(version),
            Err(error) if result.is_ok() => result = Err(error),
            Err(error) => tracing::warn!("serving pod {}: {error:#}", serve.pod.key),
        }
    }
    let failure = result.as_ref().err().map(failure);
    controller.planner.complete(Outcome::Served { ticket: serve.ticket, ungated, failure });
    result
}
