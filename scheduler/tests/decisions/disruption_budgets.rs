//! Preemption under PodDisruptionBudgets, and evictions that are refused.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::whole;
use tessera_scheduler::Obstacle::Gpus;
use tessera_scheduler::{Effect, Evictions, Outcome};

use crate::harness::Waiting::Helps;
use crate::harness::{Cluster, NOBODY};
use crate::objects::*;
use crate::priorities::{preempting, urgent};

/// A budget for the app `web`.
pub fn allowing(disruptions: u32) -> Value {
    let status =
        json!({"disruptionsAllowed": disruptions, "currentHealthy": 1, "desiredHealthy": 2, "expectedPods": 2});
    json!({"spec": {"selector": {"matchLabels": {"app": "web"}}}, "status": status})
}

#[test]
fn a_protected_pod_is_passed_over_for_a_more_important_one() {
    let mut cluster = preempting(&["a"], 2);
    cluster.put::<PodDisruptionBudget>("web", allowing(0));
    cluster.start("web", whole(1), &[app("web")]);
    cluster.start("other", whole(1), &[priority(5)]);
    cluster.submit("p", whole(1), &[urgent()]);
    cluster.settle();
    assert_eq!(cluster.evicted(), ["other"]);
}

#[test]
fn nobody_is_evicted_until_the_budget_lets_all_victims_go() {
    let mut cluster = preempting(&["a"], 2);
    cluster.put::<PodDisruptionBudget>("web", allowing(1));
    cluster.start("x", whole(1), &[app("web")]);
    cluster.start("y", whole(1), &[app("web")]);
    cluster.submit("p", whole(2), &[urgent()]);
    cluster.run(10);
    assert_eq!(cluster.evicted(), NOBODY);
    cluster.assert_explained("p", Gpus(Reason::Busy), Helps, "a PodDisruptionBudget protects them");
    cluster.put::<PodDisruptionBudget>("web", allowing(2));
    cluster.run(3);
    assert_eq!(cluster.evicted(), ["x", "y"]);
}

#[test]
fn an_eviction_that_is_under_way_counts_against_its_budget() {
    let mut cluster = preempting(&["a", "b"], 1);
    cluster.put::<PodDisruptionBudget>("web", allowing(1));
    cluster.start("x", whole(1), &[app("web")]);
    cluster.start("y", whole(1), &[app("web")]);
    cluster.submit("p", whole(1), &[urgent()]);
    cluster.submit("q", whole(1), &[urgent()]);
    let effects = cluster.plan(0);
    assert_eq!(effects.iter().filter(|effect| matches!(effect, Effect::EvictTogether(_))).count(), 1);
}

#[test]
fn budgets_are_read_as_the_api_server_reads_them() {
    let unready = || json!({"status": {"conditions": []}});
    let changed = |change: Value| merged([allowing(0), change]);
    for (budgets, pod, is_evicted) in [
        (vec![allowing(1), allowing(1)], json!({}), false),
        (vec![merged([allowing(1), json!({"metadata": {"generation": 2}})])], json!({}), false),
        (vec![changed(spec(json!({"selector": {"matchLabels": null}})))], json!({}), false),
        (vec![changed(spec(json!({"selector": null})))], json!({}), true),
        (vec![allowing(0)], json!({"status": {"phase": "Pending"}}), true),
        (vec![allowing(0)], unready(), false),
        (vec![changed(json!({"status": {"currentHealthy": 2}}))], unready(), true),
        (vec![changed(spec(json!({"unhealthyPodEvictionPolicy": "AlwaysAllow"})))], unready(), true),
        (vec![changed(spec(json!({"unhealthyPodEvictionPolicy": "AlwaysAllow"})))], json!({}), false),
    ] {
        let mut cluster = preempting(&["a"], 1);
        cluster.put::<PodDisruptionBudget>("elsewhere/web", allowing(0));
        for (number, budget) in budgets.iter().enumerate() {
            cluster.put::<PodDisruptionBudget>(&format!("web-{number}"), budget.clone());
        }
        cluster.start("web", whole(1), &[app("web")]);
        cluster.patch::<Pod>("web", pod.clone());
        cluster.submit("p", whole(1), &[urgent()]);
        cluster.settle();
        assert_eq!(!cluster.evicted().is_empty(), is_evicted, "{budgets:?} and {pod}");
    }
}

/// Refuses each eviction that is asked for in the next seconds, and returns the victims.
fn refuse_for(cluster: &mut Cluster, seconds: u64) -> Vec<String> {
    let mut names = Vec::new();
    for _ in 0..seconds {
        for effect in cluster.plan(1) {
            let Effect::EvictTogether(Evictions { victims, .. }) = effect else {
                cluster.perform(vec![effect]);
                continue;
            };
            names.push(victims[0].key.name().into());
            cluster.scheduler.complete(Outcome::EvictionRefused(victims[0].clone(), "denied".into()), cluster.now);
        }
    }
    names
}

#[test]
fn a_victim_whose_eviction_is_refused_three_times_is_spared_for_a_while() {
    let mut cluster = preempting(&["a", "b"], 1);
    cluster.start("old", whole(1), &[]);
    cluster.start("new", whole(1), &[]);
    cluster.submit("p", whole(1), &[urgent()]);
    assert_eq!(refuse_for(&mut cluster, 50), ["new", "new", "new", "old", "old", "old"]);
    assert!(cluster.last_message("p").contains("the API server has refused to evict them"));
    assert_eq!(refuse_for(&mut cluster, 100), ["new"]);
}
