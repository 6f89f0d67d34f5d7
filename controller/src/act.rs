//! Performs the scheduler's effects. A write to a user's pod or claim names its UID, and a claim's version too.

mod budgets;
mod claims;
mod evictions;
pub mod holders;
mod placeholders;
pub mod pods;
mod protobuf;
mod records;
mod sequence;
mod serve;
mod templates;

use std::sync::Arc;

use anyhow::{Context, bail};
use tessera_scheduler::Effect;
use tokio::sync::mpsc::UnboundedReceiver;

use self::sequence::{Place, Sequences};
use crate::{Controller, request};

fn is_outdated(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(request::Error::is_outdated)
}

async fn perform(controller: &Controller, effect: Effect, place: Place) -> anyhow::Result<()> {
    match effect {
        Effect::Serve(serve) => {
            serve::perform(controller, &serve, place).await.with_context(|| format!("serving pod {}", serve.pod.key))
        }
        Effect::Unreserve(claim) => {
            claims::unreserve(controller, &claim).await.with_context(|| format!("unreserving claim {}", claim.key))
        }
        Effect::Deallocate(claim) => {
            claims::deallocate(controller, &claim).await.with_context(|| format!("deallocating claim {}", claim.key))
        }
        Effect::Fence(claim) => {
            claims::fence(controller, &claim).await.with_context(|| format!("fencing claim {}", claim.key))
        }
        Effect::SyncHolder(gpu) => holders::sync(controller, &gpu).await,
        Effect::Confirm(mismatch) => claims::confirm(controller, &mismatch)
            .await
            .with_context(|| format!("reading claim {}", mismatch.claim.key)),
        Effect::Evict(pod) => {
            evictions::evict(controller, &pod).await.with_context(|| format!("evicting pod {}", pod.key))
        }
        Effect::EvictTogether(evictions) => {
            evictions::evict_together(controller, &evictions).await.with_context(|| match &evictions.preemptor {
                Some(pod) => format!("making room for pod {}", pod.key),
                None => "ending a gang".into(),
            })
        }
        Effect::WriteBudgetStatus(name, status) => budgets::write_status(controller, &name, &status)
            .await
            .with_context(|| format!("writing the status of GpuBudget {name}")),
        Effect::ListClaims(pod, claims) => pods::list_claims(&controller.client, &pod, &claims)
            .await
            .with_context(|| format!("listing the claims of pod {} in its status", pod.key)),
        Effect::CreateTemplate(key, template) => {
            templates::create(controller, &key, &template).await.with_context(|| format!("creating template {key}"))
        }
        Effect::DeleteTemplate(key) => {
            templates::delete(controller, &key).await.with_context(|| format!("deleting template {key}"))
        }
        Effect::CreatePlaceholder(placeholder) => {
            placeholders::create(controller, &placeholder).await.context("making a placeholder")
        }
        Effect::DeletePlaceholder(name) => {
            placeholders::delete(controller, &name).await.context("deleting a placeholder")
        }
        Effect::CreateRecord(record) => records::create(controller, &record).await.context("recording a reservation"),
        Effect::DeleteRecord(name) => {
            records::delete(controller, &name).await.context("deleting the record of a reservation")
        }
        unknown => bail!("the controller cannot perform {unknown:?}"),
    }
}

/// Gives each effect a task, until the planner ends. A failure is only logged, since the scheduler asks again.
pub async fn perform_all(controller: Arc<Controller>, mut effects: UnboundedReceiver<Effect>) {
    let mut sequences = Sequences::default();
    while let Some(effect) = effects.recv().await {
        let place = match &effect {
            Effect::Serve(serve) => sequences.join(serve.sequence),
            _ => Place::default(),
        };
        let controller = controller.clone();
        tokio::spawn(async move {
            match perform(&controller, effect, place).await {
                Ok(()) => {}
                Err(error) if is_outdated(&error) => tracing::debug!("{error:#}"),
                Err(error) => tracing::warn!("{error:#}"),
            }
        });
    }
    tracing::error!("the planner has ended");
}
