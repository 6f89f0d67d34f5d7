//! Pods for which Tessera evicts others.

use std::time::Instant;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::{share, slice, whole};
use tessera_scheduler::Obstacle::{ClaimMoving, Gpus, Preempting};
use tessera_scheduler::{Force, MinimumRun, Preemption, Settings, Writer};

use crate::harness::Waiting::Helps;
use crate::harness::{Cluster, NOBODY, OWN_NAMESPACE};
use crate::objects::*;

pub fn settings(preemption: Preemption) -> Settings {
    let mut settings = Settings::new(OWN_NAMESPACE);
    settings.preemption = preemption;
    settings
}

pub fn preempting(nodes: &[&str], gpus: u32) -> Cluster {
    Cluster::with_settings(nodes, gpus, settings(Preemption::On))
}

pub fn urgent() -> Value {
    priority(100)
}

pub fn share_of(gib: u32) -> Value {
    share(json!({"memory": format!("{gib}Gi")}), &[])
}

#[test]
fn each_kind_of_pod_takes_the_place_of_each_other_kind() {
    for wanted in each_kind() {
        for held in [whole(1), share_of(75), slice("7g.80gb")] {
            let mut cluster = preempting(&["a"], 1);
            cluster.start("batch", held.clone(), &[]);
            cluster.submit("p", wanted.clone(), &[urgent()]);
            assert_eq!(cluster.settle(), NOBODY);
            assert_eq!(cluster.evicted(), ["batch"]);
            cluster.assert_explained("p", Preempting, Helps, "evicting 1 pod of a lower priority on node a");
            assert!(cluster.is_gated("p"));

            cluster.submit("replacement", held, &[]);
            cluster.finish("batch");
            assert_eq!(cluster.settle(), ["p@a"]);
            cluster.bind("p");
            cluster.run(2);
            assert!(cluster.all::<Lease>().is_empty());
        }
    }
}

#[test]
fn by_default_the_pod_is_only_told_what_would_make_room() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.start("x", whole(1), &[]);
    cluster.start("y", whole(1), &[]);
    cluster.submit("p", whole(2), &[urgent()]);
    cluster.run(20);
    assert_eq!(cluster.evicted(), NOBODY);
    cluster.assert_explained(
        "p",
        Gpus(Reason::Busy),
        Helps,
        "Evicting 2 pods of a lower priority on node a would make room",
    );
    assert!(!cluster.is_gated("p"));
}

#[test]
fn nobody_is_evicted_unless_that_is_allowed_and_helps() {
    let never = spec(json!({"preemptionPolicy": "Never"}));
    for (preemption, devices, parts) in [
        (Preemption::Off, whole(1), vec![urgent()]),
        (Preemption::On, whole(1), vec![]),
        (Preemption::On, whole(1), vec![urgent(), never]),
        (Preemption::On, whole(2), vec![urgent()]),
        (Preemption::On, whole(1), vec![urgent(), cpus("6")]),
        (Preemption::On, whole(1), vec![urgent(), only_on("elsewhere")]),
        (Preemption::On, whole(1), vec![urgent(), away_from(term("peer", HOST))]),
        (Preemption::On, whole(1), vec![urgent(), near(term("batch", HOST))]),
        (Preemption::On, whole(1), vec![urgent(), mounting(&["missing"])]),
        (Preemption::On, delegated_claim(), vec![urgent()]),
    ] {
        let mut cluster = Cluster::with_settings(&["a"], 2, settings(preemption));
        cluster.start("batch", whole(1), &[app("batch")]);
        cluster.start("peer", whole(1), &[urgent(), app("peer"), cpus("4")]);
        cluster.submit("p", devices, &parts);
        assert_eq!(cluster.run(10), NOBODY);
        assert_eq!(cluster.evicted(), NOBODY, "{parts:?}");
        assert!(!cluster.last_message("p").contains("lower priority"), "{parts:?}");
    }
}

#[test]
fn the_victims_are_the_least_important_then_the_fewest_then_the_newest() {
    for (priority_of_large, wanted, victims) in [(0, 2, &["large"][..]), (1, 2, &["new", "old"]), (1, 1, &["new"])] {
        let mut cluster = preempting(&["a", "b"], 2);
        cluster.start("old", whole(1), &[only_on("a")]);
        cluster.start("new", whole(1), &[only_on("a")]);
        cluster.start("large", whole(2), &[priority(priority_of_large)]);
        cluster.submit("p", whole(wanted), &[urgent()]);
        cluster.run(5);
        assert_eq!(cluster.evicted(), victims);
    }
}

#[test]
fn small_pods_share_the_room_of_one_victim() {
    for devices in [small_share(), small_slice()] {
        let mut cluster = preempting(&["a", "b"], 2);
        for name in ["w", "x", "y", "z"] {
            cluster.start(name, whole(1), &[]);
        }
        for number in 0..7 {
            cluster.submit(&format!("p{number}"), devices.clone(), &[urgent()]);
        }
        cluster.run(5);
        assert_eq!(cluster.evicted(), ["z"]);
        cluster.finish("z");
        assert_eq!(cluster.settle().len(), 7);
        assert_eq!(cluster.evicted(), ["z"]);
    }
}

#[test]
fn large_pods_each_take_victims_of_their_own() {
    let mut cluster = preempting(&["a"], 3);
    for name in ["x", "y", "z"] {
        cluster.start(name, whole(1), &[]);
    }
    cluster.submit("p", whole(1), &[urgent()]);
    cluster.submit("q", whole(1), &[urgent()]);
    cluster.run(5);
    assert_eq!(cluster.evicted(), ["y", "z"]);
    cluster.finish("y");
    cluster.finish("z");
    assert_eq!(cluster.settle(), ["p@a", "q@a"]);
    assert_eq!(cluster.evicted(), ["y", "z"]);
}

#[test]
fn the_room_is_kept_from_other_pods_and_from_kube_scheduler_until_the_pod_is_bound() {
    let mut cluster = preempting(&["a"], 3);
    cluster.start("x", whole(1), &[cpus("4")]);
    cluster.start("y", whole(1), &[cpus("4")]);
    cluster.submit("p", whole(2), &[urgent(), cpus("8")]);
    cluster.settle();
    assert_eq!(cluster.evicted(), ["x", "y"]);
    cluster.submit("replacement", whole(1), &[cpus("4")]);
    cluster.finish("x");
    assert_eq!(cluster.run(20), NOBODY);
    let refused = [GPU_0, GPU_1, GPU_2].map(|gpu| cluster.review("other", ("a", gpu), Writer::Other, Force::Advisory));
    assert!(refused.iter().filter(|verdict| verdict.is_err()).count() >= 2);

    cluster.refusal = Some("denied");
    cluster.finish("y");
    cluster.run(3);
    cluster.refusal = None;
    assert_eq!(cluster.run(10), ["p@a"]);
}

#[test]
fn a_pod_that_is_ending_spares_the_others_until_it_is_stuck() {
    let mut cluster = preempting(&["a", "b"], 1);
    cluster.start("ending", whole(1), &[priority(500)]);
    cluster.start("batch", whole(1), &[]);
    cluster.patch::<Pod>("ending", merged([ending(), json!({"metadata": {"deletionGracePeriodSeconds": 30}})]));
    cluster.submit("p", whole(1), &[urgent()]);
    cluster.run(85);
    assert_eq!(cluster.evicted(), NOBODY);
    cluster.assert_explained("p", Preempting, Helps, "pods are ending");
    cluster.run(10);
    assert_eq!(cluster.evicted(), ["batch"]);
}

#[test]
fn a_new_leader_takes_no_further_victim() {
    for has_gone in [false, true] {
        let mut cluster = preempting(&["a", "b"], 1);
        cluster.start("old", whole(1), &[]);
        let node = cluster.start("new", whole(1), &[]);
        cluster.submit("p", whole(1), &[urgent()]);
        cluster.settle();
        cluster.scheduler.stand_down();
        if has_gone {
            cluster.delete::<Pod>("new");
        }
        cluster.scheduler.lead(cluster.now);
        cluster.run(20);
        assert_eq!(cluster.evicted(), ["new"]);
        cluster.finish("new");
        assert_eq!(cluster.settle(), [format!("p@{node}")]);
    }
}

#[test]
fn a_pod_of_a_still_higher_priority_takes_the_room_over() {
    let mut cluster = preempting(&["a"], 2);
    cluster.start("batch", whole(2), &[]);
    cluster.submit("p", whole(1), &[urgent()]);
    cluster.settle();
    cluster.submit("higher", whole(2), &[priority(200)]);
    cluster.settle();
    cluster.finish("batch");
    assert_eq!(cluster.run(5), ["higher@a"]);
    cluster.assert_explained("p", Gpus(Reason::Busy), Helps, "busy");
}

#[test]
fn the_pod_looks_elsewhere_if_its_node_is_cordoned_and_takes_room_that_appears() {
    let mut cluster = preempting(&["a", "b", "c"], 1);
    for (name, node) in [("x", "a"), ("y", "b"), ("z", "c")] {
        cluster.start(name, whole(1), &[only_on(node)]);
    }
    cluster.submit("p", whole(1), &[urgent()]);
    cluster.settle();
    cluster.patch::<Node>("c", spec(json!({"unschedulable": true})));
    cluster.settle();
    assert_eq!(cluster.evicted(), ["y", "z"]);
    cluster.finish("x");
    assert_eq!(cluster.settle(), ["p@a"]);
    cluster.run(2);
    assert!(cluster.all::<Lease>().is_empty());
}

#[test]
fn a_pod_is_safe_until_it_has_run_for_the_minimum() {
    let mut settings = settings(Preemption::On);
    let start = Timestamp::from_second(1_000).expect("a time");
    settings.minimum_run = Some(MinimumRun::new(20, Instant::now(), start));
    let mut cluster = Cluster::with_settings(&["a"], 1, settings);
    cluster.start("batch", whole(1), &[]);
    let bound = json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": start.to_string()});
    cluster.patch::<Pod>("batch", json!({"status": {"conditions": [bound]}}));
    cluster.submit("p", whole(1), &[urgent()]);
    cluster.run(10);
    assert_eq!(cluster.evicted(), NOBODY);
    cluster.assert_explained("p", Gpus(Reason::Busy), Helps, "they have only just started");
    cluster.run(11);
    assert_eq!(cluster.evicted(), ["batch"]);
}

#[test]
fn a_victim_learns_of_the_pod_only_in_its_own_namespace() {
    for (name, words) in [("secret", "pod secret has the higher priority 100"), ("other/secret", "another namespace")] {
        let mut cluster = preempting(&["a"], 1);
        cluster.start("batch", whole(1), &[]);
        cluster.submit(name, whole(1), &[urgent()]);
        cluster.settle();
        let pod_event = cluster.last_event("batch").pod_event;
        assert!(pod_event.reason == "GpuPreempted" && pod_event.message.contains(words), "{pod_event:?}");
        assert_eq!(pod_event.message.contains("secret"), name == "secret");
        assert!(!cluster.last_message(name).contains("batch"));
    }
}

#[test]
fn a_shared_claim_is_freed_only_with_all_its_pods_and_their_replacements_wait() {
    for (priority_of_second, victims) in [(0, &["first", "second"][..]), (100, &[])] {
        let mut cluster = preempting(&["a"], 1);
        cluster.start("first", whole(1), &[]);
        cluster.start_without_gpu("second", "a", &[using_claim("first"), priority(priority_of_second)]);
        cluster.submit("p", whole(1), &[urgent()]);
        cluster.settle();
        assert_eq!(cluster.evicted(), victims);
        if victims.is_empty() {
            continue;
        }
        cluster.create_claim("next", whole(1));
        cluster.create_pod("next", &[using_claim("first")]);
        cluster.run(10);
        cluster.assert_explained("next", ClaimMoving, Helps, "a pod of a higher priority");
        assert!(cluster.is_gated("next"));
        cluster.delete::<Pod>("first");
        cluster.delete::<Pod>("second");
        cluster.run(5);
        cluster.patch::<ResourceClaim>("first", json!({"status": null}));
        assert_eq!(cluster.settle(), ["p@a"]);
    }
}

#[test]
fn pods_without_claims_are_left_to_kube_scheduler() {
    let mut cluster = preempting(&["a"], 1);
    cluster.start("batch", whole(1), &[]);
    cluster.start_without_gpu("hungry", "a", &[cpus("8")]);
    cluster.submit("p", whole(1), &[urgent(), cpus("4")]);
    cluster.run(5);
    cluster.finish("batch");
    assert_eq!(cluster.settle(), ["p@a"]);
    assert_eq!(cluster.evicted(), ["batch"]);
}

#[test]
fn no_gpu_is_taken_where_kube_scheduler_can_make_room_beside_a_free_one() {
    let mut cluster = preempting(&["a", "b"], 1);
    cluster.start("batch", whole(1), &[only_on("a")]);
    cluster.start_without_gpu("hungry", "b", &[cpus("8")]);
    cluster.submit("p", whole(1), &[urgent(), cpus("4")]);
    cluster.run(5);
    assert_eq!(cluster.evicted(), NOBODY);
    assert!(!cluster.is_gated("p"));
}

#[test]
fn a_pod_that_kube_scheduler_keeps_refusing_takes_no_further_victims() {
    let mut cluster = preempting(&["a", "b"], 1);
    cluster.start("old", whole(1), &[]);
    let node = cluster.start("new", whole(1), &[]);
    cluster.submit("p", small_share(), &[urgent()]);
    cluster.settle();
    cluster.finish("new");
    for _ in 0..3 {
        assert_eq!(cluster.settle(), [format!("p@{node}")]);
        cluster.erase_allocation("p");
    }
    cluster.submit("replacement", whole(1), &[]);
    assert_eq!(cluster.settle(), [format!("replacement@{node}")]);
    cluster.bind("replacement");
    cluster.run(300);
    assert_eq!(cluster.evicted(), ["new"]);
}

#[test]
fn an_administrator_can_release_the_room() {
    let mut cluster = preempting(&["a"], 1);
    cluster.start("batch", whole(1), &[]);
    cluster.submit("p", whole(1), &[urgent()]);
    cluster.run(2);
    let record = cluster.all::<Lease>().remove(0);
    cluster.delete::<Lease>(&format!("{OWN_NAMESPACE}/{}", record.name_any()));
    cluster.run(20);
    assert!(cluster.all::<Lease>().is_empty());
    cluster.assert_explained("p", Gpus(Reason::Busy), Helps, "busy");
}

#[test]
fn a_long_search_takes_several_turns_and_still_finds_the_least_important_pod() {
    let nodes = Vec::from_iter((0..40).map(|number| format!("n{number}")));
    let mut cluster = preempting(&Vec::from_iter(nodes.iter().map(String::as_str)), 8);
    for number in 0..8 * nodes.len() {
        cluster.start(&format!("x{number}"), whole(1), &[priority(if number / 2 == 50 { -1 } else { 0 })]);
    }
    cluster.submit("p", whole(4), &[urgent()]);
    let before = cluster.turns;
    cluster.settle();
    assert!(cluster.turns - before > 4, "{} turns", cluster.turns - before);
    let evicted = cluster.evicted();
    assert!(evicted.len() == 4 && evicted.contains(&"x100") && evicted.contains(&"x101"), "{evicted:?}");
}
