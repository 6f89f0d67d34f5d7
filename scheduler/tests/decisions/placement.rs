//! Which of the places that fit a pod gets.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Node, PersistentVolumeClaim};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::whole;
use tessera_api::fixtures::h100_node;
use tessera_api::gpunode::GpuNodeStatus;
use tessera_api::names::{ANNOTATION_MODEL, ANNOTATION_PLACEMENT};
use tessera_scheduler::Obstacle::Gpus;

use crate::harness::Cluster;
use crate::harness::Waiting::IsInVain;
use crate::objects::*;

const NODES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

/// A node with some H100s and then some T4s.
fn mixed(name: &str, h100s: u32, t4s: u32) -> GpuNodeStatus {
    let mut status = h100_node(name, h100s + t4s);
    for gpu in &mut status.gpus[h100s as usize..] {
        gpu.product_name = "Tesla T4".into();
        gpu.memory_mib = 15360;
        gpu.usable_mib = 14912;
        gpu.mig = None;
    }
    for gpu in &mut status.gpus {
        gpu.nvlink_group = None;
    }
    status
}

fn preferring(kind: &str, term: Value) -> Value {
    let terms = json!([{"weight": 1, "podAffinityTerm": term}]);
    spec(json!({"affinity": {kind: {"preferredDuringSchedulingIgnoredDuringExecution": terms}}}))
}

/// Submits three equal pods at once, and counts the nodes and the GPUs that they get.
fn nodes_and_gpus(cluster: &mut Cluster, devices: &Value, parts: &[Value]) -> (usize, usize) {
    let names = ["x", "y", "z"];
    for name in names {
        cluster.submit(name, devices.clone(), parts);
    }
    assert_eq!(cluster.settle().len(), 3);
    let nodes = names.map(|name| cluster.node_of(name));
    let gpus = names.map(|name| (cluster.node_of(name), gpu_of(&cluster.devices_of(name)[0]).to_owned()));
    (BTreeSet::from(nodes).len(), BTreeSet::from(gpus).len())
}

#[test]
fn two_gpus_of_a_mixed_node_are_of_one_model() {
    let mut cluster = Cluster::new(&[], 0);
    cluster.add_gpu_node("a", &mixed("a", 1, 2));
    cluster.start("pair", whole(2), &[]);
    assert_eq!(cluster.devices_of("pair"), [GPU_1, GPU_2]);
}

#[test]
fn a_node_with_a_matching_pair_comes_before_a_fuller_one_without() {
    let mut cluster = Cluster::new(&["large"], 8);
    cluster.add_gpu_node("mixed", &mixed("mixed", 1, 1));
    assert_eq!(cluster.start("pair", whole(2), &[]), "large");
}

#[test]
fn models_are_mixed_where_nothing_else_fits() {
    let mut cluster = Cluster::new(&[], 0);
    cluster.add_gpu_node("a", &mixed("a", 1, 2));
    cluster.start("all", whole(3), &[]);
}

#[test]
fn a_pod_gets_only_the_models_that_it_names() {
    let mut cluster = Cluster::new(&[], 0);
    cluster.add_gpu_node("a", &mixed("a", 1, 1));
    cluster.start("t4", small_share(), &[annotated(ANNOTATION_MODEL, "t4")]);
    assert_eq!(gpu_of(&cluster.devices_of("t4")[0]), GPU_1);
    cluster.start("h100", small_share(), &[annotated(ANNOTATION_MODEL, "H100, h200")]);
    assert_eq!(gpu_of(&cluster.devices_of("h100")[0]), GPU_0);
    cluster.submit("b200", whole(1), &[annotated(ANNOTATION_MODEL, "b200")]);
    cluster.assert_waits("b200", Gpus(Reason::NoMatch), IsInVain, ANNOTATION_MODEL);
}

#[test]
fn pods_without_preferences_are_packed() {
    for (devices, gpus) in [(whole(1), 3), (small_share(), 1), (small_slice(), 1)] {
        assert_eq!(nodes_and_gpus(&mut Cluster::new(&NODES, 4), &devices, &[app("web")]), (1, gpus));
    }
}

#[test]
fn pods_with_volumes_are_packed_too() {
    let mut cluster = Cluster::new(&NODES, 8);
    let class = json!({"provisioner": "disk.example.com", "volumeBindingMode": "WaitForFirstConsumer"});
    cluster.put::<StorageClass>("disks", class);
    for name in (0..24).map(|number| format!("p{number}")) {
        cluster.put::<PersistentVolumeClaim>(&name, volume_claim("disks"));
        cluster.submit(&name, whole(1), &[mounting(&[&name])]);
    }
    assert_eq!(cluster.settle().len(), 24);
    assert_eq!(BTreeSet::from_iter((0..24).map(|number| cluster.node_of(&format!("p{number}")))).len(), 3);
}

#[test]
fn a_soft_spread_and_a_preferred_anti_affinity_come_before_packing() {
    let soft_spread = spread_over(HOST, json!({"whenUnsatisfiable": "ScheduleAnyway"}));
    for part in [soft_spread, preferring("podAntiAffinity", term("web", HOST))] {
        for kind in ["Deployment", "StatefulSet"] {
            for devices in each_kind() {
                let parts = [replica(kind, "v1"), part.clone()];
                assert_eq!(nodes_and_gpus(&mut Cluster::new(&NODES, 4), &devices, &parts), (3, 3), "{part}");
                assert_eq!(nodes_and_gpus(&mut Cluster::new(&["only"], 4), &devices, &parts).0, 1, "{part}");
            }
        }
    }
}

#[test]
fn within_the_skew_that_a_soft_spread_allows_pods_are_packed() {
    let parts = [app("web"), spread_over(HOST, json!({"whenUnsatisfiable": "ScheduleAnyway", "maxSkew": 2}))];
    assert_eq!(nodes_and_gpus(&mut Cluster::new(&NODES, 4), &whole(1), &parts).0, 2);
}

#[test]
fn a_preferred_node_or_neighbour_comes_before_packing() {
    for part in [preferring_node("e"), preferring("podAffinity", term("cache", HOST))] {
        for devices in each_kind() {
            let mut cluster = Cluster::new(&NODES, 2);
            cluster.start("running", devices.clone(), &[only_on("b")]);
            cluster.start_without_gpu("cache", "e", &[app("cache")]);
            assert_eq!(cluster.start("p", devices, std::slice::from_ref(&part)), "e");
        }
    }
}

#[test]
fn another_pods_preferred_anti_affinity_comes_before_packing() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    cluster.start("shy", whole(1), &[only_on("a"), preferring("podAntiAffinity", term("web", HOST))]);
    assert_eq!(cluster.start("p", whole(1), &[app("web")]), "b");
}

#[test]
fn a_node_with_a_soft_taint_is_the_last_resort_unless_that_is_tolerated() {
    let mut cluster = Cluster::new(&["a", "b"], 4);
    cluster.start("running", whole(1), &[only_on("a")]);
    cluster.patch::<Node>("a", spec(json!({"taints": [{"key": "old", "effect": "PreferNoSchedule"}]})));
    let toleration = spec(json!({"tolerations": [{"key": "old", "operator": "Exists"}]}));
    assert_eq!(cluster.start("tolerant", whole(1), &[toleration]), "a");
    assert_eq!(cluster.start("first", whole(2), &[]), "b");
    assert_eq!(cluster.start("second", whole(2), &[]), "b");
    assert_eq!(cluster.start("third", whole(2), &[]), "a");
}

#[test]
fn the_placement_annotation_of_a_pod_spreads_it() {
    for devices in [small_share(), small_slice()] {
        let parts = [annotated(ANNOTATION_PLACEMENT, "spread")];
        assert_eq!(nodes_and_gpus(&mut Cluster::new(&["a"], 8), &devices, &parts), (1, 3));
        assert_eq!(nodes_and_gpus(&mut Cluster::new(&NODES, 8), &devices, &parts), (3, 3));
    }
}

#[test]
fn the_placement_of_a_claim_comes_before_that_of_its_pod() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    cluster.start("running", whole(1), &[only_on("b")]);
    cluster.submit("p", whole(1), &[annotated(ANNOTATION_PLACEMENT, "spread")]);
    cluster.patch::<ResourceClaim>("p", annotated(ANNOTATION_PLACEMENT, "pack"));
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn replicas_avoid_sharing_a_gpu_where_another_one_in_use_has_room() {
    for kind in ["Deployment", "StatefulSet"] {
        for devices in [small_share(), small_slice()] {
            let mut cluster = Cluster::new(&["a"], 8);
            for name in ["one", "two", "three"] {
                cluster.start(name, devices.clone(), &[annotated(ANNOTATION_PLACEMENT, "spread")]);
            }
            assert_eq!(nodes_and_gpus(&mut cluster, &devices, &[replica(kind, "v1")]), (1, 3));
            assert_eq!(nodes_and_gpus(&mut Cluster::new(&["a"], 8), &devices, &[replica(kind, "v1")]), (1, 1));
        }
    }
}
