//! Volumes: their reach, their binding, and how many pods and nodes can have them.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::{CSIDriver, CSINode, CSIStorageCapacity, StorageClass, VolumeAttachment};
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::whole;
use tessera_api::fixtures::h100_node;
use tessera_scheduler::Obstacle::{Gpus, Volume};

use crate::harness::Waiting::{Helps, HelpsOnlyIf, IsInVain};
use crate::harness::{Cluster, NOBODY};
use crate::objects::*;

const CSI: &str = "disk.example.com";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

/// A volume and a claim of one name, bound to each other.
fn add_bound(cluster: &mut Cluster, name: &str, volume: Value) {
    let taken = json!({"spec": {"claimRef": {"namespace": "ns", "name": name}}, "status": {"phase": "Bound"}});
    cluster.put::<PersistentVolume>(name, merged([volume, taken]));
    cluster.put::<PersistentVolumeClaim>(name, bound_to(name));
}

/// The nodes `a` and `b`, and the claim `data` of the class `late`, which waits for its first pod.
fn binding_late(provisioner: &str) -> Cluster {
    let mut cluster = Cluster::new(&["a", "b"], 4);
    let class = json!({"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"});
    cluster.put::<StorageClass>("late", class);
    cluster.put::<PersistentVolumeClaim>("data", volume_claim("late"));
    cluster
}

/// One node that can attach one volume, and the claims `one` and `two`.
fn attaching_one() -> Cluster {
    let mut cluster = Cluster::new(&["a"], 4);
    cluster.put::<CSINode>("a", attaching(1));
    for name in ["one", "two"] {
        let source = spec(json!({"csi": {"driver": CSI, "volumeHandle": name}}));
        add_bound(&mut cluster, name, merged([volume(""), source]));
    }
    cluster
}

fn attaching(count: u32) -> Value {
    spec(json!({"drivers": [{"name": CSI, "nodeID": "a", "allocatable": {"count": count}}]}))
}

#[test]
fn a_pod_with_a_local_volume_is_allocated_on_its_node_at_the_first_try() {
    let names = Vec::from_iter((0..60).map(|number| format!("n{number}")));
    let mut cluster = Cluster::new(&Vec::from_iter(names.iter().map(String::as_str)), 4);
    add_bound(&mut cluster, "data", local_volume("", "n59"));
    for (name, devices) in ["whole", "share", "slice"].into_iter().zip(each_kind()) {
        assert_eq!(cluster.start(name, devices, &[mounting(&["data"])]), "n59");
        assert_eq!(cluster.serves(name).len(), 1);
        assert_eq!(cluster.events(name).len(), 1);
        assert!(cluster.last_message(name).starts_with("Node n59."));
    }
}

#[test]
fn a_pod_whose_volume_is_on_a_busy_node_waits_for_that_node() {
    let mut cluster = Cluster::new(&["a", "b"], 1);
    add_bound(&mut cluster, "data", local_volume("", "b"));
    cluster.start("running", whole(1), &[only_on("b")]);
    cluster.submit("p", small_share(), &[mounting(&["data"])]);
    cluster.assert_waits("p", Gpus(Reason::Busy), Helps, "node b");
    cluster.finish("running");
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn a_pod_whose_volume_is_on_a_node_without_gpus_waits_in_vain() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.add_node("b");
    add_bound(&mut cluster, "data", local_volume("", "b"));
    cluster.submit("p", whole(1), &[mounting(&["data"])]);
    cluster.assert_waits("p", Volume, IsInVain, "node a cannot reach the volume of PersistentVolumeClaim data");
    cluster.add_gpu_node("b", &h100_node("b", 1));
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn the_zone_label_of_a_volume_keeps_a_pod_in_those_zones() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.label_node("a", ZONE, "north");
    add_bound(&mut cluster, "data", merged([volume(""), json!({"metadata": {"labels": {ZONE: "east__west"}}})]));
    cluster.submit("p", whole(1), &[mounting(&["data"])]);
    cluster.assert_waits("p", Volume, IsInVain, "cannot reach the volume");
    cluster.label_node("a", ZONE, "west");
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_pod_waits_for_a_missing_volume_claim() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.submit("p", whole(1), &[mounting(&["data"])]);
    cluster.assert_waits("p", Volume, IsInVain, "there is no PersistentVolumeClaim data");
    add_bound(&mut cluster, "data", volume(""));
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_pod_keeps_its_gate_for_a_while_as_its_volume_is_being_bound() {
    let mut cluster = Cluster::new(&["a", "b"], 1);
    cluster.put::<PersistentVolumeClaim>("data", volume_claim(""));
    cluster.submit("p", whole(1), &[mounting(&["data"])]);
    cluster.assert_waits("p", Volume, HelpsOnlyIf, "PersistentVolumeClaim data is not bound yet");
    cluster.run(29);
    assert!(cluster.is_gated("p"));
    cluster.run(3);
    assert!(!cluster.is_gated("p"));
    add_bound(&mut cluster, "data", local_volume("", "b"));
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn a_volume_claim_that_cannot_be_used_must_be_made_anew() {
    for (state, words) in [
        (json!({"status": {"phase": "Lost"}}), "has lost its volume"),
        (ending(), "is being deleted"),
        (bound_to("gone"), "is bound to a volume that does not exist"),
    ] {
        let mut cluster = Cluster::new(&["a"], 1);
        add_bound(&mut cluster, "data", volume(""));
        cluster.patch::<PersistentVolumeClaim>("data", state);
        cluster.submit("p", whole(1), &[mounting(&["data"])]);
        cluster.assert_waits("p", Volume, IsInVain, words);
        add_bound(&mut cluster, "data", volume(""));
        assert_eq!(cluster.settle(), ["p@a"]);
    }
}

#[test]
fn an_ephemeral_volume_waits_for_a_claim_that_was_made_for_its_pod() {
    let mut cluster = binding_late(CSI);
    let scratch = json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": volume_claim("late")}});
    cluster.submit("p", whole(1), &[spec(json!({"volumes": [scratch]}))]);
    cluster.assert_waits("p", Volume, HelpsOnlyIf, "p-scratch is not bound yet");
    cluster.put::<PersistentVolumeClaim>("p-scratch", volume_claim("late"));
    cluster.run(3);
    cluster.assert_waits("p", Volume, IsInVain, "was not made for this pod");
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "p", "controller": true});
    cluster.patch::<PersistentVolumeClaim>("p-scratch", json!({"metadata": {"ownerReferences": [owner]}}));
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_claim_that_binds_late_waits_for_a_volume_that_suits_it() {
    let mut cluster = binding_late(NO_PROVISIONER);
    for (name, flaw) in [
        ("small", json!({"capacity": {"storage": "1Gi"}})),
        ("other-class", json!({"storageClassName": "other"})),
        ("block", json!({"volumeMode": "Block"})),
        ("read-only", json!({"accessModes": ["ReadOnlyMany"]})),
        ("promised", json!({"claimRef": {"namespace": "ns", "name": "another"}})),
    ] {
        cluster.put::<PersistentVolume>(name, merged([local_volume("late", "a"), spec(flaw)]));
    }
    cluster.submit("p", whole(1), &[mounting(&["data"])]);
    cluster.assert_waits("p", Volume, HelpsOnlyIf, "has no available volume for PersistentVolumeClaim data");
    cluster.put::<PersistentVolume>("suitable", local_volume("late", "b"));
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn two_pods_do_not_count_on_one_available_volume() {
    let mut cluster = binding_late(NO_PROVISIONER);
    cluster.put::<PersistentVolume>("on-a", local_volume("late", "a"));
    cluster.put::<PersistentVolume>("on-b", local_volume("late", "b"));
    for name in ["x", "y", "z"] {
        cluster.put::<PersistentVolumeClaim>(name, volume_claim("late"));
        cluster.submit(name, whole(1), &[mounting(&[name])]);
    }
    assert_eq!(cluster.settle(), ["x@a", "y@b"]);
    cluster.finish("x");
    assert_eq!(cluster.settle(), ["z@a"]);
}

#[test]
fn two_claims_of_a_pod_need_two_volumes_on_one_node() {
    let mut cluster = binding_late(NO_PROVISIONER);
    cluster.put::<PersistentVolumeClaim>("logs", volume_claim("late"));
    cluster.put::<PersistentVolume>("on-a", local_volume("late", "a"));
    cluster.put::<PersistentVolume>("on-b", local_volume("late", "b"));
    cluster.submit("p", whole(1), &[mounting(&["data", "logs"])]);
    assert_eq!(cluster.settle(), NOBODY);
    cluster.put::<PersistentVolume>("also-on-b", local_volume("late", "b"));
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn a_volume_is_made_only_in_the_topologies_that_its_class_allows() {
    let mut cluster = binding_late(CSI);
    let topologies = json!([{"matchLabelExpressions": [{"key": ZONE, "values": ["east"]}]}]);
    cluster.patch::<StorageClass>("late", json!({"allowedTopologies": topologies}));
    cluster.submit("p", whole(1), &[mounting(&["data"])]);
    cluster.assert_waits("p", Volume, HelpsOnlyIf, "none can be made there");
    cluster.label_node("b", ZONE, "east");
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn a_volume_is_made_only_where_its_driver_reports_the_capacity() {
    let mut cluster = binding_late(CSI);
    cluster.put::<CSIDriver>(CSI, spec(json!({"storageCapacity": true})));
    let capacity = json!({"storageClassName": "late", "nodeTopology": {"matchLabels": {HOST: "b"}}, "capacity": "1Gi"});
    cluster.put::<CSIStorageCapacity>("on-b", capacity);
    cluster.submit("p", whole(1), &[mounting(&["data"])]);
    cluster.assert_waits("p", Volume, HelpsOnlyIf, "none can be made there");
    cluster.patch::<CSIStorageCapacity>("on-b", json!({"capacity": "10Gi"}));
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn a_pod_goes_to_the_node_on_which_its_volume_is_being_made() {
    let mut cluster = binding_late(CSI);
    cluster.patch::<PersistentVolumeClaim>("data", annotated("volume.kubernetes.io/selected-node", "b"));
    cluster.submit("pinned", whole(1), &[mounting(&["data"]), only_on("a")]);
    cluster.assert_waits(
        "pinned",
        Volume,
        Helps,
        "is not where the volume of PersistentVolumeClaim data is being made",
    );
    assert_eq!(cluster.start("free", whole(1), &[mounting(&["data"])]), "b");
    add_bound(&mut cluster, "data", volume("late"));
    assert_eq!(cluster.settle(), ["pinned@a"]);
}

#[test]
fn an_allocation_is_not_taken_back_while_its_volume_is_being_made() {
    let mut cluster = binding_late(CSI);
    cluster.submit("p", whole(1), &[mounting(&["data"])]);
    assert_eq!(cluster.settle(), ["p@a"]);
    cluster.patch::<PersistentVolumeClaim>("data", annotated("volume.kubernetes.io/selected-node", "a"));
    cluster.patch::<Pod>("p", unschedulable("from an earlier try"));
    assert_eq!(cluster.run(300), NOBODY);
    assert_eq!(cluster.node_of("p").as_deref(), Some("a"));
}

#[test]
fn a_claim_for_one_pod_waits_for_the_other_pod_on_any_node() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.add_node("cpu-only");
    add_bound(&mut cluster, "data", volume(""));
    cluster.patch::<PersistentVolumeClaim>("data", spec(json!({"accessModes": ["ReadWriteOncePod"]})));
    cluster.start_without_gpu("loader", "cpu-only", &[mounting(&["data"])]);
    cluster.submit("p", whole(1), &[mounting(&["data"])]);
    cluster.assert_waits("p", Volume, Helps, "is ReadWriteOncePod, and another pod has it");
    cluster.finish("loader");
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_rollout_is_stuck_on_a_claim_for_one_pod() {
    let mut cluster = Cluster::new(&["a"], 2);
    add_bound(&mut cluster, "data", volume(""));
    cluster.patch::<PersistentVolumeClaim>("data", spec(json!({"accessModes": ["ReadWriteOncePod"]})));
    cluster.start("old", whole(1), &[replica("Deployment", "v1"), mounting(&["data"])]);
    cluster.submit("new", whole(1), &[replica("Deployment", "v2"), mounting(&["data"])]);
    cluster.assert_waits("new", tessera_scheduler::Obstacle::RolloutStuck, IsInVain, "Deployment web");
}

#[test]
fn a_disk_is_shared_on_a_node_only_by_pods_that_read_it() {
    let disk = |is_read_only: bool| {
        spec(
            json!({"volumes": [{"name": "disk", "gcePersistentDisk": {"pdName": "models", "readOnly": is_read_only}}]}),
        )
    };
    let mut cluster = Cluster::new(&["a"], 4);
    cluster.start("reader", whole(1), &[disk(true)]);
    cluster.start("another-reader", whole(1), &[disk(true)]);
    cluster.submit("writer", whole(1), &[disk(false)]);
    cluster.assert_waits("writer", Volume, Helps, "has a pod that uses the disk models");
    cluster.finish("reader");
    cluster.finish("another-reader");
    assert_eq!(cluster.settle(), ["writer@a"]);
}

#[test]
fn a_pod_waits_at_the_attach_limit_until_the_other_volume_is_detached() {
    let mut cluster = attaching_one();
    cluster.start("first", whole(1), &[mounting(&["one"])]);
    let attachment = json!({"attacher": CSI, "nodeName": "a", "source": {"persistentVolumeName": "one"}});
    cluster.put::<VolumeAttachment>("one-on-a", spec(attachment));
    cluster.start("same-volume", whole(1), &[mounting(&["one"])]);
    cluster.submit("p", whole(1), &[mounting(&["two"])]);
    cluster.assert_waits("p", Volume, Helps, "would pass its limit of 1 volumes of disk.example.com");
    cluster.finish("first");
    cluster.finish("same-volume");
    assert_eq!(cluster.settle(), NOBODY);
    cluster.delete::<VolumeAttachment>("one-on-a");
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn another_drivers_volumes_do_not_count_against_a_limit() {
    let mut cluster = attaching_one();
    let source = spec(json!({"csi": {"driver": "files.example.com", "volumeHandle": "files"}}));
    add_bound(&mut cluster, "files", merged([volume(""), source]));
    assert_eq!(cluster.start("first", whole(1), &[mounting(&["one", "files"])]), "a");
    cluster.submit("p", whole(1), &[mounting(&["two", "files"])]);
    cluster.assert_waits("p", Volume, Helps, "would pass its limit of 1 volumes of disk.example.com");
}

#[test]
fn a_pod_with_more_volumes_than_the_limit_waits_in_vain_even_if_some_are_attached() {
    for is_attached in [false, true] {
        let mut cluster = attaching_one();
        if is_attached {
            cluster.start_without_gpu("loader", "a", &[mounting(&["one"])]);
        }
        cluster.submit("p", whole(1), &[mounting(&["one", "two"])]);
        cluster.assert_waits("p", Volume, IsInVain, "use fewer volumes");
        cluster.put::<CSINode>("a", attaching(2));
        assert_eq!(cluster.settle(), ["p@a"]);
    }
}
