//! Replaces the MPS supervisors' pods after an upgrade, each once its node has no claim.
//!
//! To restart one ends the work of its clients, so their DaemonSet replaces none. It would count them as not updated
//! meanwhile, and `helm upgrade --wait` would wait for that. So each gets the label by which it counts as updated, and
//! one of Tessera's that says it is not.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::apps::v1::{DaemonSet, DaemonSetStatus};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, Patch};
use kube::runtime::controller::{Action, Config};
use kube::runtime::watcher;
use serde_json::json;
use tessera_api::names::LABEL_OUTDATED;
use tessera_api::pods;
use tessera_runtime::listing::list;
use tessera_scheduler::Scheduler;

use crate::Controller;
use crate::request::{self, bounded, params, unless_gone};

const NAME: &str = "tessera-mps";
/// Kubernetes numbers a DaemonSet's templates in this annotation, and labels each pod with the number of its own.
const GENERATION: &str = "deprecated.daemonset.template.generation";
const POD_GENERATION: &str = "pod-template-generation";
const LOOK_FOR_LEAD_EVERY: Duration = Duration::from_secs(1);
const LOOK_FOR_UNUSED_EVERY: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Ready,
    /// Its container is not running, so it has no clients.
    Down,
    /// Its node may be cut off, with clients at work.
    Unknown,
    Terminating,
}

fn standing(pod: &Pod) -> Standing {
    let status = pod.status.clone().unwrap_or_default();
    let mut states = status.container_statuses.iter().flatten().flat_map(|container| &container.state);
    if pod.metadata.deletion_timestamp.is_some() {
        Standing::Terminating
    } else if pods::is_ready(&status) {
        Standing::Ready
    } else if states.any(|state| state.waiting.is_some()) {
        Standing::Down
    } else {
        Standing::Unknown
    }
}

/// How many more of the `outdated` pods that are ready may go. A tenth of all may be in the course of being replaced.
fn allowance(status: &DaemonSetStatus, outdated: &[Standing]) -> usize {
    let count = |wanted: &[Standing]| outdated.iter().filter(|standing| wanted.contains(standing)).count();
    let unavailable = usize::try_from(status.number_unavailable.unwrap_or(0)).unwrap_or(0);
    let starting = unavailable.saturating_sub(count(&[Standing::Down, Standing::Unknown]));
    let most = usize::try_from(status.desired_number_scheduled / 10).unwrap_or(0).max(1);
    most.saturating_sub(starting + count(&[Standing::Terminating]))
}

async fn pods_with(controller: &Controller, label: &str) -> request::Result<Vec<Pod>> {
    let selector = ListParams::default().labels(&format!("app.kubernetes.io/name={NAME},{label}"));
    bounded(list(&controller.own(), selector, Some)).await
}

async fn reconcile(set: Arc<DaemonSet>, controller: Arc<Controller>) -> request::Result<Action> {
    if controller.planner.term().is_none() {
        return Ok(Action::requeue(LOOK_FOR_LEAD_EVERY));
    }
    let (Some(generation), Some(status)) = (set.annotations().get(GENERATION), &set.status) else {
        return Ok(Action::await_change());
    };
    let api = controller.own::<Pod>();
    // After a rollback a pod has the template of an earlier number, which the DaemonSet sees by itself.
    if status.updated_number_scheduled.unwrap_or(0) < status.current_number_scheduled {
        let labels =
            Patch::Merge(json!({"metadata": {"labels": {POD_GENERATION: generation, LABEL_OUTDATED: "true"}}}));
        for pod in pods_with(&controller, &format!("{POD_GENERATION}!={generation}")).await? {
            unless_gone(bounded(api.patch_metadata(&pod.name_any(), &params(), &labels)).await)?;
        }
    }

    let outdated = pods_with(&controller, LABEL_OUTDATED).await?;
    let standings = Vec::from_iter(outdated.iter().map(standing));
    let mut allowed = allowance(status, &standings);
    for (pod, standing) in outdated.iter().zip(standings) {
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default();
        let is_unused = move |scheduler: &mut Scheduler, _| scheduler.leads() && !scheduler.has_claims_on(&node);
        match standing {
            Standing::Down => {}
            Standing::Ready if allowed > 0 && controller.planner.ask(is_unused).await => allowed -= 1,
            _ => continue,
        }
        unless_gone(bounded(api.delete(&pod.name_any(), &DeleteParams::default())).await)?;
        tracing::info!(pod = pod.name_any(), "replaced an MPS supervisor that has no clients");
    }
    Ok(if outdated.is_empty() { Action::await_change() } else { Action::requeue(LOOK_FOR_UNUSED_EVERY) })
}

fn retry(_: Arc<DaemonSet>, error: &request::Error, _: Arc<Controller>) -> Action {
    tracing::warn!("renewing the MPS supervisors: {error}");
    Action::requeue(LOOK_FOR_LEAD_EVERY)
}

pub async fn renew(controller: Arc<Controller>) {
    let only_ours = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
    let watching = kube::runtime::Controller::new(controller.own(), only_ours);
    let results =
        watching.with_config(Config::default().debounce(Duration::from_millis(500))).run(reconcile, retry, controller);
    results.for_each(async |result| request::log_failed_watch("daemonsets", result)).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenth_of_the_pods_may_be_away_and_a_dead_node_holds_up_no_other() {
        use Standing::{Down, Ready, Terminating, Unknown};
        for (desired, unavailable, outdated, expected) in [
            (3, 0, &[Ready][..], 1),
            (3, 0, &[Ready, Terminating], 0),
            (3, 1, &[Ready], 0),
            (3, 2, &[Ready, Unknown, Down], 1),
            (100, 3, &[Terminating, Terminating], 5),
        ] {
            let status = DaemonSetStatus {
                desired_number_scheduled: desired,
                number_unavailable: Some(unavailable),
                ..Default::default()
            };
            assert_eq!(allowance(&status, outdated), expected);
        }
    }
}
