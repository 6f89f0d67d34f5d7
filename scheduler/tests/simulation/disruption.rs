//! The Eviction API, with PodDisruptionBudgets and grace periods.

use std::rc::Rc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;
use tessera_scheduler::{Key, Version};

use crate::api::{Error, same_pod};
use crate::checker::is_guest;
use crate::objects::is_running;
use crate::workload::App;
use crate::world::{World, trace};

const GRACE_SECONDS: u32 = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    DryRun,
    Real,
    /// The pod is deleted if its budget forbids the eviction.
    Forced,
}

pub fn create_budget(world: &World, app: &App) {
    let Some(allowed) = app.most_disrupted else { return };
    let budget = json!({
        "metadata": {"namespace": app.namespace, "name": app.name},
        "spec": {"selector": {"matchLabels": {"app": app.name}}},
        "status": {"disruptionsAllowed": allowed, "currentHealthy": 0, "desiredHealthy": 0, "expectedPods": 0},
    });
    world.api.budgets.put(world, serde_json::from_value(budget).expect("a budget"));
}

fn change_allowance(world: &World, budget: &Key, change: i32) {
    world.api.budgets.edit(world, budget, |budget| {
        *budget.status.get_or_insert_default().disruptions_allowed.get_or_insert(0) += change
    });
}

/// A budget counts a pod as disrupted until it has gone.
pub fn evict(world: &Rc<World>, version: &Version, mode: Mode) -> Result<(), Error> {
    let pod = same_pod(world, version)?;
    if pod.metadata.deletion_timestamp.is_some() {
        return Ok(());
    }
    let budget = Key::new(version.key.namespace(), &world.apps.of(&pod).name);
    let allowed = world.api.budgets.get(&budget).and_then(|budget| budget.status.as_ref()?.disruptions_allowed);
    let mut counts = allowed.is_some() && is_running(&pod);
    if counts && allowed == Some(0) && mode == Mode::Forced {
        if !is_guest(world, &pod) {
            world.checker.budgets.check_grace(world, &pod);
        }
        world.checker.count(|tally| tally.deleted_after_grace += 1);
        counts = false;
    }
    if counts && allowed == Some(0) {
        world.checker.count(|tally| tally.evictions_against_budgets += 1);
        return Err(Error::Refused("it would violate the pod's disruption budget".into()));
    }
    if mode == Mode::DryRun {
        return Ok(());
    }
    trace!(world, "{} is preempted", version.key);
    world.checker.count(|tally| tally.victims += 1);
    if counts {
        change_allowance(world, &budget, -1);
    }
    world.api.pods.edit(world, &version.key, |pod| {
        pod.metadata.deletion_timestamp = Some(Time(Default::default()));
        pod.metadata.deletion_grace_period_seconds = Some(GRACE_SECONDS.into());
    });
    let shared = world.clone();
    let version = version.clone();
    world.clock.spawn(async move {
        shared.pause(0..=1_000 * GRACE_SECONDS).await;
        if same_pod(&shared, &version).is_ok() {
            shared.api.pods.remove(&shared, &version.key);
        }
        if counts {
            change_allowance(&shared, &budget, 1);
        }
    });
    Ok(())
}
