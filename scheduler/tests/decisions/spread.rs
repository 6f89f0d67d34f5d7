//! Topology spread constraints that must hold.

use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};
use tessera_allocator::requests::whole;
use tessera_api::fixtures::h100_node;
use tessera_scheduler::Obstacle::TopologySpread;

use crate::harness::Cluster;
use crate::harness::Waiting::{Helps, HelpsOnlyIf, IsInVain};
use crate::objects::*;

fn web(changes: Value) -> [Value; 2] {
    [app("web"), spread_over(HOST, changes)]
}

#[test]
fn twelve_replicas_are_spread_over_six_nodes_at_once() {
    let nodes = ["a", "b", "c", "d", "e", "f"];
    for kind in ["Deployment", "StatefulSet"] {
        for devices in each_kind() {
            let mut cluster = Cluster::new(&nodes, 8);
            for number in 0..12 {
                let parts = [replica(kind, "v1"), spread_over(HOST, json!({}))];
                cluster.submit(&format!("web{number}"), devices.clone(), &parts);
            }
            let placed = cluster.settle();
            let count_on = |node| placed.iter().filter(|pod| pod.ends_with(&format!("@{node}"))).count();
            assert_eq!(nodes.map(count_on), [2; 6]);
            assert!(cluster.turns <= 2 * 12 + 2, "{} turns", cluster.turns);
            assert!(cluster.serves("web11")[0].sequence.is_some());
        }
    }
}

#[test]
fn a_pod_is_told_of_the_skew_and_starts_when_the_emptiest_node_has_room() {
    for devices in each_kind() {
        let mut cluster = Cluster::new(&["a", "b"], 2);
        cluster.start("large", whole(2), &[only_on("b")]);
        cluster.start("first", devices.clone(), &web(json!({})));
        cluster.submit("second", devices, &web(json!({})));
        let words = "topology spread over kubernetes.io/hostname: a has 1 of the pods, the emptiest has 0";
        cluster.assert_waits("second", TopologySpread, Helps, words);
        cluster.finish("large");
        assert_eq!(cluster.settle(), ["second@b"]);
    }
}

#[test]
fn a_pod_that_is_ending_no_longer_counts() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    cluster.start("large", whole(2), &[only_on("b")]);
    cluster.start("first", whole(1), &web(json!({})));
    cluster.submit("second", whole(1), &web(json!({})));
    cluster.assert_waits("second", TopologySpread, Helps, "maxSkew is 1");
    cluster.patch::<Pod>("first", ending());
    assert_eq!(cluster.settle(), ["second@a"]);
}

#[test]
fn a_spread_over_a_label_that_no_node_has_waits_for_the_label() {
    let mut cluster = Cluster::new(&["a", "b"], 1);
    cluster.submit("p", whole(1), &[app("web"), spread_over(ZONE, json!({}))]);
    cluster.assert_waits("p", TopologySpread, IsInVain, "lacks the label topology.kubernetes.io/zone");
    cluster.label_node("b", ZONE, "east");
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn a_spread_with_too_few_domains_waits_for_another_node() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.start("first", whole(1), &web(json!({"minDomains": 2})));
    cluster.submit("second", whole(1), &web(json!({"minDomains": 2})));
    cluster.assert_waits("second", TopologySpread, HelpsOnlyIf, "minDomains 2");
    cluster.add_gpu_node("b", &h100_node("b", 1));
    assert_eq!(cluster.settle(), ["second@b"]);
}

#[test]
fn a_node_without_gpus_is_a_domain_that_the_pod_cannot_fill() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.add_node("cpu-only");
    cluster.start("first", whole(1), &web(json!({})));
    cluster.submit("second", whole(1), &web(json!({})));
    cluster.assert_waits("second", TopologySpread, HelpsOnlyIf, "needs the next pod in cpu-only");
    assert!(cluster.last_event("second").next_step.unwrap().contains("nodeSelector"));
    cluster.delete::<Node>("cpu-only");
    assert_eq!(cluster.settle(), ["second@a"]);
}

#[test]
fn a_pod_that_cannot_reach_the_emptiest_domain_starts_when_a_counted_pod_ends() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    cluster.patch::<Node>("b", spec(json!({"unschedulable": true})));
    cluster.start("first", whole(1), &web(json!({})));
    cluster.submit("second", whole(1), &web(json!({})));
    cluster.assert_waits("second", TopologySpread, HelpsOnlyIf, "a pod that the spread counts ends");
    cluster.finish("first");
    assert_eq!(cluster.settle(), ["second@a"]);
}

#[test]
fn a_matching_pod_on_a_node_without_gpus_lowers_the_skew() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.add_node("cpu-only");
    cluster.start("first", whole(1), &web(json!({})));
    cluster.submit("second", whole(1), &web(json!({})));
    cluster.start_without_gpu("other/stranger", "cpu-only", &[app("web")]);
    cluster.assert_waits("second", TopologySpread, HelpsOnlyIf, "cpu-only");
    cluster.start_without_gpu("frontend", "cpu-only", &[app("web")]);
    assert_eq!(cluster.settle(), ["second@a"]);
}

#[test]
fn the_node_policies_say_which_nodes_are_domains() {
    let tainted = spec(json!({"taints": [{"key": "system", "effect": "NoSchedule"}]}));
    for (selector, policies, placed) in [
        (only_on("a"), json!({}), 2),
        (only_on("a"), json!({"nodeAffinityPolicy": "Ignore"}), 1),
        (json!({}), json!({}), 1),
        (json!({}), json!({"nodeTaintsPolicy": "Honor"}), 2),
    ] {
        let mut cluster = Cluster::new(&["a"], 2);
        cluster.add_node("system");
        cluster.patch::<Node>("system", tainted.clone());
        for name in ["x", "y"] {
            cluster.submit(name, whole(1), &[app("web"), spread_over(HOST, policies.clone()), selector.clone()]);
        }
        assert_eq!(cluster.settle().len(), placed, "{selector} {policies}");
    }
}

#[test]
fn match_label_keys_leave_the_pods_of_another_revision_out() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    cluster.start("large", whole(2), &[only_on("b")]);
    let by_revision = spread_over(HOST, json!({"matchLabelKeys": ["pod-template-hash"]}));
    cluster.start("old", small_share(), &[replica("Deployment", "v1"), by_revision.clone()]);
    cluster.submit("also-old", small_share(), &[replica("Deployment", "v1"), by_revision.clone()]);
    cluster.submit("new", small_share(), &[replica("Deployment", "v2"), by_revision]);
    assert_eq!(cluster.settle(), ["new@a"]);
}
