//! Required pod affinity and anti-affinity.

use k8s_openapi::api::core::v1::{Namespace, Pod};
use serde_json::json;
use tessera_allocator::Reason;
use tessera_allocator::lint::MAX_JUDGED_TERMS;
use tessera_allocator::requests::whole;
use tessera_scheduler::Obstacle::{Gpus, PodAffinity, PodAntiAffinity};

use crate::harness::Cluster;
use crate::harness::Waiting::{Helps, HelpsOnlyIf, IsInVain};
use crate::objects::*;

/// The GPU node `a` and the node `cpu-only`, in one zone.
fn one_zone() -> Cluster {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.add_node("cpu-only");
    cluster.label_node("a", ZONE, "east");
    cluster.label_node("cpu-only", ZONE, "east");
    cluster
}

#[test]
fn anti_affinity_is_named_and_the_pod_starts_as_soon_as_the_other_goes() {
    for devices in each_kind() {
        let mut cluster = Cluster::new(&["a", "b"], 2);
        let parts = [app("web"), only_on("a"), away_from(term("web", HOST))];
        cluster.start("old", devices.clone(), &parts);
        cluster.submit("new", devices, &parts);
        cluster.assert_waits("new", PodAntiAffinity, Helps, "a pod that the pod's anti-affinity rules out");
        cluster.finish("old");
        assert_eq!(cluster.settle(), ["new@a"]);
    }
}

#[test]
fn anti_affinity_counts_pods_that_are_only_allocated() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    for name in ["x", "y", "z"] {
        cluster.submit(name, small_share(), &[app("web"), away_from(term("web", HOST))]);
    }
    assert_eq!(cluster.settle(), ["x@a", "y@b"]);
}

#[test]
fn the_anti_affinity_of_a_pod_on_a_node_without_gpus_closes_its_zone() {
    let mut cluster = one_zone();
    cluster.start_without_gpu("shy", "cpu-only", &[away_from(term("web", ZONE))]);
    cluster.submit("p", whole(1), &[app("web")]);
    cluster.assert_waits("p", PodAntiAffinity, Helps, "a pod whose anti-affinity rules this one out");
    cluster.finish("shy");
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_pod_is_woken_when_the_one_that_it_avoids_loses_its_label() {
    let mut cluster = one_zone();
    cluster.start_without_gpu("db", "cpu-only", &[app("db")]);
    cluster.submit("p", whole(1), &[away_from(term("db", ZONE))]);
    cluster.assert_waits("p", PodAntiAffinity, Helps, ZONE);
    cluster.patch::<Pod>("db", app("retired"));
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_pod_is_woken_when_the_node_of_the_one_that_it_avoids_leaves_the_zone() {
    let mut cluster = one_zone();
    cluster.start_without_gpu("db", "cpu-only", &[app("db")]);
    cluster.submit("p", whole(1), &[away_from(term("db", ZONE))]);
    cluster.assert_waits("p", PodAntiAffinity, Helps, ZONE);
    cluster.label_node("cpu-only", ZONE, "west");
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_term_covers_other_namespaces_only_where_it_selects_them() {
    let mut cluster = one_zone();
    let team = |name: &str| json!({"metadata": {"labels": {"team": name}}});
    cluster.put::<Namespace>("other", team("red"));
    cluster.start_without_gpu("other/db", "a", &[app("db")]);
    cluster.start("own-namespace", whole(1), &[away_from(term("db", HOST))]);
    let selecting = merged([term("db", HOST), json!({"namespaceSelector": {"matchLabels": {"team": "red"}}})]);
    cluster.submit("p", whole(1), &[away_from(selecting)]);
    cluster.assert_waits("p", PodAntiAffinity, Helps, HOST);
    assert!(!cluster.last_message("p").contains("db"));
    cluster.patch::<Namespace>("other", team("blue"));
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_pod_waits_for_the_one_that_it_must_run_beside() {
    for devices in each_kind() {
        let mut cluster = Cluster::new(&["a", "b"], 1);
        cluster.submit("p", devices, &[near(term("cache", HOST))]);
        cluster.assert_waits("p", PodAffinity, HelpsOnlyIf, "no pod that matches the pod's affinity has a node");
        cluster.start_without_gpu("cache", "b", &[app("cache")]);
        assert_eq!(cluster.settle(), ["p@b"]);
    }
}

#[test]
fn a_pod_waits_for_the_one_that_it_must_run_beside_to_be_in_a_zone_with_gpus() {
    let mut cluster = one_zone();
    cluster.add_node("far");
    cluster.label_node("far", ZONE, "west");
    cluster.start_without_gpu("far-cache", "far", &[app("cache")]);
    cluster.submit("p", whole(1), &[near(term("cache", ZONE))]);
    cluster.assert_waits("p", PodAffinity, HelpsOnlyIf, "with no pod that the pod's affinity asks for");
    cluster.start_without_gpu("near-cache", "cpu-only", &[app("cache")]);
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_pod_whose_neighbour_is_on_a_busy_node_waits_for_a_gpu_there() {
    let mut cluster = Cluster::new(&["a", "b"], 1);
    cluster.start_without_gpu("cache", "b", &[app("cache")]);
    cluster.start("running", whole(1), &[only_on("b")]);
    cluster.submit("p", whole(1), &[near(term("cache", HOST))]);
    cluster.assert_waits("p", Gpus(Reason::Busy), Helps, "1 ruled out by pod affinity, 1 busy");
    cluster.finish("running");
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn the_first_pod_of_a_group_goes_anywhere_and_the_rest_follow_it_in_order() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    for name in ["x", "y", "z"] {
        cluster.submit(name, whole(1), &[app("web"), near(term("web", HOST))]);
    }
    assert_eq!(cluster.settle(), ["x@a", "y@a"]);
    assert!(cluster.serves("x")[0].sequence.is_some());
    assert_eq!(cluster.serves("x")[0].sequence, cluster.serves("y")[0].sequence);
}

#[test]
fn an_affinity_over_a_label_that_no_node_has_waits_for_the_label() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start_without_gpu("cache", "a", &[app("cache")]);
    cluster.submit("p", whole(1), &[near(term("cache", "rack"))]);
    cluster.assert_waits("p", PodAffinity, IsInVain, "lacks the label rack");
    cluster.label_node("a", "rack", "1");
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn terms_past_the_limit_are_left_to_kube_scheduler() {
    for (harmless_terms, placed) in [(MAX_JUDGED_TERMS - 1, 0), (MAX_JUDGED_TERMS, 1)] {
        let mut cluster = Cluster::new(&["a"], 2);
        cluster.start("first", whole(1), &[app("web")]);
        let mut terms = vec![term("absent", HOST); harmless_terms];
        terms.push(term("web", HOST));
        let affinity = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}});
        cluster.submit("second", whole(1), &[spec(json!({"affinity": affinity}))]);
        assert_eq!(cluster.settle().len(), placed);
    }
}
