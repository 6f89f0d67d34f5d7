//! GpuBudgets: limits, lending, and taking back.

use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::{Value, json};
use tessera_allocator::requests::{slice, whole};
use tessera_api::gpubudget::GpuBudget;
use tessera_api::names::{ANNOTATION_GANG_EVICTED, DRIVER};
use tessera_scheduler::Obstacle::{Budget, Preempting};
use tessera_scheduler::{Effect, Force, Writer};

use crate::devices::claiming;
use crate::disruption_budgets::allowing;
use crate::harness::Waiting::{Helps, IsInVain};
use crate::harness::{Cluster, NAMESPACE, NOBODY};
use crate::objects::*;
use crate::priorities::{preempting, share_of, urgent};

impl Cluster {
    /// A namespace, and a budget of the same name for it.
    pub fn add_team(&mut self, name: &str, fields: Value) {
        self.put::<Namespace>(name, json!({"metadata": {"labels": {"team": name}}}));
        let selector = json!({"namespaceSelector": {"matchLabels": {"team": name}}});
        self.put::<GpuBudget>(name, spec(merged([selector, fields])));
    }

    fn status_of(&mut self, budget: &str) -> Value {
        self.run(4);
        self.get::<GpuBudget>(budget)["status"].clone()
    }
}

/// One node of four GPUs, of which the teams `a` and `b` are guaranteed two each.
fn two_teams(mut cluster: Cluster) -> Cluster {
    cluster.add_team("a", json!({"guaranteed": 2}));
    cluster.add_team("b", json!({"guaranteed": 2}));
    cluster
}

fn start_all(cluster: &mut Cluster, team: &str, count: usize, parts: &[Value]) {
    for number in 0..count {
        cluster.start(&format!("{team}/{team}{number}"), whole(1), parts);
    }
}

#[test]
fn a_limit_counts_every_form_of_request_in_gpus() {
    for (devices, fit) in [(whole(1), 1), (slice("7g.80gb"), 1), (slice("2g.20gb"), 3), (share_of(19), 4)] {
        let mut cluster = Cluster::new(&["n"], 4);
        cluster.add_team(NAMESPACE, json!({"guaranteed": 0, "limit": 1}));
        for number in 0..fit {
            cluster.start(&format!("p{number}"), devices.clone(), &[]);
        }
        cluster.submit("over", devices, &[]);
        cluster.assert_waits("over", Budget, Helps, "has a limit of 1");
        cluster.run(60);
        assert!(cluster.is_gated("over"));
        cluster.finish("p0");
        assert_eq!(cluster.settle(), ["over@n"]);
    }
}

#[test]
fn the_limit_holds_for_kube_scheduler_and_for_a_gang() {
    let mut cluster = Cluster::new(&["n"], 4);
    cluster.add_team(NAMESPACE, json!({"guaranteed": 1, "limit": 1}));
    cluster.submit_gang("g", 2, &whole(1), &[]);
    cluster.run(5);
    cluster.assert_explained("g-0", Budget, IsInVain, "this takes 2 more");
    for (name, gpu, is_allowed) in [("first", GPU_0, true), ("second", GPU_1, false)] {
        cluster.submit(name, delegated_claim(), &[]);
        cluster.settle();
        assert_eq!(cluster.review(name, ("n", gpu), Writer::Other, Force::Binding).is_ok(), is_allowed);
    }
}

#[test]
fn a_claim_that_kube_scheduler_allocated_is_freed_if_the_pods_other_one_is_over_the_limit() {
    let mut cluster = Cluster::new(&["n"], 4);
    cluster.add_team(NAMESPACE, json!({"guaranteed": 1, "limit": 1}));
    cluster.create_claim("second", whole(1));
    cluster.submit("p", whole(1), &[claiming(&["p", "second"]), spec(json!({"schedulingGates": null}))]);
    let results = json!([{"request": "gpu", "driver": DRIVER, "pool": "n", "device": GPU_0}]);
    let consumers = json!([{"resource": "pods", "name": "p", "uid": "p"}]);
    let status = json!({"allocation": {"devices": {"results": results}}, "reservedFor": consumers});
    cluster.patch::<ResourceClaim>("p", json!({"status": status}));
    cluster.run(15);
    cluster.assert_explained("p", Budget, IsInVain, "this takes 2 more");
}

#[test]
fn raising_or_deleting_a_budget_wakes_its_pods() {
    let mut cluster = Cluster::new(&["n"], 4);
    cluster.add_team(NAMESPACE, json!({"guaranteed": 0, "limit": 0}));
    cluster.submit("p", whole(1), &[]);
    cluster.submit("q", whole(1), &[]);
    assert_eq!(cluster.settle(), NOBODY);
    cluster.patch::<GpuBudget>(NAMESPACE, spec(json!({"limit": 1})));
    assert_eq!(cluster.settle(), ["p@n"]);
    cluster.delete::<GpuBudget>(NAMESPACE);
    assert_eq!(cluster.settle(), ["q@n"]);
}

#[test]
fn a_guarantee_takes_back_the_least_important_and_newest_borrowed_work() {
    let mut cluster = two_teams(Cluster::new(&["n"], 4));
    start_all(&mut cluster, "a", 3, &[priority(1000)]);
    cluster.start("a/important", whole(1), &[priority(2000)]);
    let status = cluster.status_of("a");
    assert_eq!((&status["used"], &status["borrowed"], &status["summary"]), (&json!(4.0), &json!(2.0), &json!("Ready")));
    for name in ["b/first", "b/second", "b/third"] {
        cluster.submit(name, whole(1), &[]);
    }
    cluster.run(10);
    assert_eq!(cluster.evicted().len(), 2);
    assert!(!cluster.evicted().contains(&"important"));
    cluster.assert_explained("b/first", Preempting, Helps, "1 pod on borrowed GPUs");
    let victim = format!("a/{}", cluster.evicted()[0]);
    let message = cluster.last_message(&victim);
    assert!(message.contains("another team") && !message.contains("first"), "{message}");
    assert_eq!(cluster.status_of("b")["waiting"], 3);
}

#[test]
fn no_priority_takes_a_teams_guarantee() {
    let mut cluster = two_teams(preempting(&["n"], 4));
    start_all(&mut cluster, "a", 2, &[]);
    start_all(&mut cluster, "b", 2, &[urgent()]);
    cluster.submit("b/more", whole(1), &[urgent()]);
    cluster.put::<Namespace>(NAMESPACE, json!({}));
    cluster.submit("outsider", whole(1), &[urgent()]);
    cluster.run(10);
    assert_eq!(cluster.evicted(), NOBODY);
    cluster.submit("a/own", whole(1), &[urgent()]);
    cluster.run(10);
    assert_eq!(cluster.evicted(), ["a1"]);
}

#[test]
fn priority_makes_room_within_a_teams_limit() {
    let mut cluster = preempting(&["n"], 4);
    cluster.add_team("a", json!({"guaranteed": 1, "limit": 1}));
    start_all(&mut cluster, "a", 1, &[]);
    cluster.submit("a/urgent", whole(1), &[urgent()]);
    cluster.run(5);
    assert_eq!(cluster.evicted(), ["a0"]);
    cluster.submit("a/replacement", whole(1), &[]);
    cluster.finish("a/a0");
    assert_eq!(cluster.run(5), ["urgent@n"]);
}

#[test]
fn the_team_that_has_borrowed_least_for_its_size_goes_first() {
    let mut cluster = Cluster::new(&["n"], 8);
    cluster.add_team("small", json!({"guaranteed": 1}));
    cluster.add_team("large", json!({"guaranteed": 4}));
    start_all(&mut cluster, "small", 2, &[]);
    start_all(&mut cluster, "large", 6, &[]);
    cluster.submit("small/earlier", whole(1), &[]);
    cluster.submit("large/later", whole(1), &[]);
    cluster.settle();
    cluster.finish("large/large0");
    assert_eq!(cluster.settle(), ["later@n"]);
}

#[test]
fn pods_outside_every_budget_get_only_what_nobody_is_guaranteed() {
    let mut cluster = Cluster::new(&["n"], 4);
    cluster.add_team("a", json!({"guaranteed": 3}));
    cluster.start("first", whole(1), &[]);
    cluster.submit("second", whole(1), &[]);
    cluster.assert_waits("second", Budget, Helps, "guaranteed to nobody");
    cluster.patch::<GpuBudget>("a", spec(json!({"guaranteed": 4})));
    cluster.submit("a/all", whole(4), &[]);
    cluster.run(10);
    assert_eq!(cluster.evicted(), NOBODY);
}

#[test]
fn a_job_that_is_only_partly_borrowed_goes_if_nothing_else_helps() {
    let mut cluster = two_teams(Cluster::new(&["n"], 4));
    cluster.start_gang("a/g", 3, &whole(1), &[]);
    cluster.submit_gang("b/h", 2, &whole(1), &[]);
    cluster.settle();
    assert_eq!(cluster.evicted(), ["g-0", "g-1", "g-2"]);
    cluster.finish_gang("a/g", 3);
    cluster.submit_gang("a/again", 3, &whole(1), &[]);
    cluster.bind_gang("b/h", 2);
    cluster.run(100);
    assert_eq!(cluster.evicted().len(), 3);
}

#[test]
fn protected_borrowed_work_is_warned_and_goes_after_the_grace() {
    let mut cluster = two_teams(Cluster::new(&["n"], 4));
    cluster.put::<PodDisruptionBudget>("a/web", allowing(0));
    start_all(&mut cluster, "a", 4, &[app("web")]);
    cluster.submit("b/p", whole(1), &[]);
    cluster.run(115);
    assert_eq!(cluster.evicted(), NOBODY);
    cluster.run(10);
    let [victim] = cluster.evicted()[..] else { panic!("{:?}", cluster.evicted()) };
    let events = cluster.events(&format!("a/{victim}"));
    assert!(events.iter().any(|event| event.pod_event.message.contains("deleted in 120 s")));
    assert!(
        cluster
            .performed
            .iter()
            .any(|effect| matches!(effect, Effect::EvictTogether(all) if all.overridden == all.victims))
    );
}

#[test]
fn a_protected_gang_whose_deletion_was_cut_short_goes_after_another_grace() {
    let mut cluster = two_teams(Cluster::new(&["n"], 4));
    cluster.put::<PodDisruptionBudget>("a/web", allowing(0));
    cluster.start_gang("a/g", 2, &whole(2), &[app("web")]);
    cluster.patch::<Pod>("a/g-1", annotated(ANNOTATION_GANG_EVICTED, "g-1"));
    cluster.submit("b/p", whole(2), &[]);
    cluster.run(100);
    assert_eq!(cluster.evicted(), NOBODY);
    cluster.run(25);
    assert_eq!(cluster.evicted(), ["g-0", "g-1"]);
}

#[test]
fn a_teams_own_pods_do_not_take_the_room_that_its_gang_preempts_for() {
    let mut cluster = preempting(&["n"], 3);
    cluster.add_team("a", json!({"guaranteed": 2}));
    cluster.add_team("b", json!({"guaranteed": 0}));
    start_all(&mut cluster, "a", 3, &[]);
    cluster.submit_gang("a/g", 3, &whole(1), &[urgent()]);
    cluster.submit("a/small", whole(1), &[]);
    cluster.settle();
    for name in ["a/a0", "a/a1"] {
        cluster.finish(name);
        assert_eq!(cluster.run(3), NOBODY);
    }
    cluster.finish("a/a2");
    cluster.bind_gang("a/g", 3);
}

#[test]
fn a_namespace_that_two_budgets_select_counts_against_the_older() {
    let mut cluster = Cluster::new(&["n"], 4);
    cluster.add_team("old", json!({"guaranteed": 1}));
    cluster.put::<GpuBudget>("all", spec(json!({"namespaceSelector": {}, "guaranteed": 1, "limit": 1})));
    start_all(&mut cluster, "old", 2, &[]);
    for (budget, used) in [("old", 2.0), ("all", 0.0)] {
        let status = cluster.status_of(budget);
        assert_eq!((&status["used"], &status["summary"]), (&json!(used), &json!("NamespaceSelectedTwice")));
    }
}

#[test]
fn a_budget_that_has_no_effect_or_promises_too_much_says_so() {
    for (fields, summary) in [
        (json!({"guaranteed": 5}), "TooFewGpus"),
        (json!({"guaranteed": 1, "models": ["t4"]}), "NoSuchModel"),
        (json!({"guaranteed": 2, "limit": 1}), "Invalid"),
        (json!({"guaranteed": 1, "namespaceSelector": {"matchLabels": {"team": "other"}}}), "NoNamespace"),
    ] {
        let mut cluster = Cluster::new(&["n"], 4);
        cluster.add_team("a", fields);
        assert_eq!(cluster.status_of("a")["summary"], summary);
        start_all(&mut cluster, "a", 4, &[]);
    }
}
