//! ResourceQuotas on the resource names from before DRA.

use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::translated;
use tessera_api::config::Memory;
use tessera_api::fixtures::h100_node;
use tessera_api::legacy::{Ask, Kind};
use tessera_api::names::GATE;
use tessera_scheduler::Obstacle;

use crate::gangs::member_of;
use crate::harness::Waiting::{Helps, IsInVain};
use crate::harness::{Cluster, NOBODY};
use crate::objects::*;

const QUOTA: Obstacle = Obstacle::Gpus(Reason::Quota);
const ONE_GPU: Ask = Ask { kind: Kind::Whole, count: 1 };
const HALF: Ask = Ask { kind: Kind::Share(Memory::BasisPoints(5000), 0), count: 1 };

fn from_template(ask: &Ask) -> Value {
    spec(json!({"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": ask.template_name()}]}))
}

/// Does what kube-controller-manager does for a pod that names a template.
fn make_claim(cluster: &mut Cluster, name: &str, ask: &Ask) {
    cluster.create_claim(name, translated(ask));
    let statuses = json!([{"name": "gpu", "resourceClaimName": name}]);
    cluster.patch::<Pod>(name, json!({"status": {"resourceClaimStatuses": statuses}}));
}

fn submit(cluster: &mut Cluster, name: &str, ask: &Ask) {
    cluster.create_pod(name, &[from_template(ask)]);
    make_claim(cluster, name, ask);
}

fn limit_gpus(cluster: &mut Cluster, gpus: &str) {
    cluster.put::<ResourceQuota>("gpus", spec(json!({"hard": {"requests.nvidia.com/gpu": gpus}})));
}

#[test]
fn a_translated_pod_keeps_its_gate_until_its_quota_has_room() {
    let mut cluster = Cluster::new(&["a"], 8);
    limit_gpus(&mut cluster, "1");
    let scope = json!({"scopeName": "PriorityClass", "operator": "NotIn", "values": ["free"]});
    cluster.patch::<ResourceQuota>("gpus", spec(json!({"scopeSelector": {"matchExpressions": [scope]}})));
    for (name, class) in [("first", ""), ("second", ""), ("exempt", "free")] {
        cluster.create_pod(name, &[from_template(&ONE_GPU), spec(json!({"priorityClassName": class}))]);
        make_claim(&mut cluster, name, &ONE_GPU);
    }
    assert_eq!(cluster.settle(), ["first@a", "exempt@a"]);
    cluster.assert_explained(
        "second",
        QUOTA,
        Helps,
        "quota gpus: it asks for 1 of requests.nvidia.com/gpu, and 1 of 1",
    );
    cluster.run(100);
    assert!(cluster.serves("second").is_empty());
    cluster.finish("first");
    assert_eq!(cluster.settle(), ["second@a"]);
}

#[test]
fn a_pod_that_alone_exceeds_its_quota_is_not_told_to_end_another() {
    let mut cluster = Cluster::new(&["a"], 8);
    limit_gpus(&mut cluster, "0");
    submit(&mut cluster, "first", &ONE_GPU);
    assert!(cluster.settle().is_empty());
    assert!(cluster.last_event("first").next_step.unwrap().starts_with("ask for a higher quota"));
}

#[test]
fn a_quota_that_is_too_small_is_named_before_one_that_is_full() {
    let mut cluster = Cluster::new(&["a"], 8);
    limit_gpus(&mut cluster, "2");
    submit(&mut cluster, "first", &ONE_GPU);
    assert_eq!(cluster.settle(), ["first@a"]);
    cluster.put::<ResourceQuota>("small", spec(json!({"hard": {"requests.nvidia.com/gpu": "1"}})));
    submit(&mut cluster, "second", &Ask { kind: Kind::Whole, count: 2 });
    assert!(cluster.settle().is_empty());
    assert!(cluster.last_event("second").next_step.unwrap().starts_with("ask for a higher quota"));
}

#[test]
fn a_gang_is_told_what_all_of_it_asks_for_and_whether_that_can_ever_fit() {
    let mut cluster = Cluster::new(&["a"], 8);
    limit_gpus(&mut cluster, "2");
    submit(&mut cluster, "other", &ONE_GPU);
    assert_eq!(cluster.settle(), ["other@a"]);
    for name in ["train-0", "train-1", "train-2"] {
        cluster.create_pod(name, &[from_template(&ONE_GPU), member_of("train", 3)]);
        make_claim(&mut cluster, name, &ONE_GPU);
    }
    assert_eq!(cluster.run(100), NOBODY);
    let figures = "The gang would exceed quota gpus: it asks for 3 of requests.nvidia.com/gpu, and 1 of";
    cluster.assert_explained("train-0", QUOTA, IsInVain, figures);
    assert!(cluster.last_event("train-0").next_step.unwrap().starts_with("ask for a higher quota"));

    limit_gpus(&mut cluster, "3");
    assert_eq!(cluster.run(100), NOBODY);
    cluster.assert_explained("train-0", QUOTA, Helps, figures);
    cluster.finish("other");
    assert_eq!(cluster.settle(), ["train-0@a", "train-1@a", "train-2@a"]);
}

#[test]
fn with_no_gpu_node_a_memory_quota_lets_in_one_percentage() {
    let mut cluster = Cluster::new(&[], 0);
    cluster.put::<ResourceQuota>("memory", spec(json!({"hard": {"limits.nvidia.com/gpumem": "50000"}})));
    submit(&mut cluster, "first", &HALF);
    submit(&mut cluster, "second", &HALF);
    cluster.settle();
    assert!(!cluster.is_gated("first"));
    cluster.assert_explained("second", QUOTA, Helps, "once there is a GPU node");

    let node_with = |mib| {
        let mut status = h100_node("a", 2);
        for gpu in &mut status.gpus {
            gpu.memory_mib = mib;
            gpu.usable_mib = mib;
        }
        status
    };
    cluster.add_gpu_node("a", &node_with(80000));
    assert_eq!(cluster.run(30), ["first@a"]);
    cluster.assert_explained("second", QUOTA, Helps, "40000 of 50000");
    cluster.add_gpu_node("a", &node_with(40000));
    assert_eq!(cluster.settle(), ["second@a"]);
}

#[test]
fn a_pod_whose_claim_is_refused_takes_no_room_from_one_that_has_its_claim() {
    let mut cluster = Cluster::new(&["a"], 8);
    limit_gpus(&mut cluster, "1");
    let held_back = spec(json!({"schedulingGates": [{"name": "kueue"}, {"name": GATE}]}));
    cluster.create_pod("with-claim", &[from_template(&ONE_GPU), held_back]);
    make_claim(&mut cluster, "with-claim", &ONE_GPU);
    cluster.create_pod("without-claim", &[from_template(&ONE_GPU)]);
    assert_eq!(cluster.run(100), NOBODY);
    assert!(cluster.is_gated("without-claim"));
    cluster.patch::<Pod>("with-claim", spec(json!({"schedulingGates": [{"name": GATE}]})));
    assert_eq!(cluster.settle(), ["with-claim@a"]);
    cluster.finish("with-claim");
    make_claim(&mut cluster, "without-claim", &ONE_GPU);
    assert_eq!(cluster.settle(), ["without-claim@a"]);
}

#[test]
fn a_pod_that_is_larger_than_its_quota_starts_when_that_is_raised_or_deleted() {
    let mut cluster = Cluster::new(&["a"], 8);
    let two = Ask { kind: Kind::Whole, count: 2 };
    limit_gpus(&mut cluster, "1");
    submit(&mut cluster, "first", &two);
    submit(&mut cluster, "second", &two);
    cluster.settle();
    cluster.assert_explained("first", QUOTA, IsInVain, "raise the quota");
    limit_gpus(&mut cluster, "2");
    assert_eq!(cluster.settle(), ["first@a"]);
    cluster.delete::<ResourceQuota>("gpus");
    assert_eq!(cluster.settle(), ["second@a"]);
}

#[test]
fn a_new_leader_counts_the_pods_that_the_last_one_let_in() {
    let mut cluster = Cluster::new(&["a"], 8);
    limit_gpus(&mut cluster, "1");
    submit(&mut cluster, "first", &ONE_GPU);
    assert_eq!(cluster.settle(), ["first@a"]);
    cluster.scheduler.stand_down();
    submit(&mut cluster, "second", &ONE_GPU);
    cluster.scheduler.lead(cluster.now);
    assert_eq!(cluster.settle(), NOBODY);
}
