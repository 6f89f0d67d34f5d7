//! What a pod is told when the GPUs, or its claim, are in the way.

use k8s_openapi::api::resource::v1::DeviceClass;
use serde_json::json;
use tessera_allocator::Reason;
use tessera_allocator::requests::{request, share, slice, standard_classes, whole};
use tessera_api::fixtures::h100_node;
use tessera_api::gpunode::{CHECK_MIG, CHECK_MPS, Check, Level, Use};
use tessera_api::names::{CLASS_MIG, CLASS_VFIO};
use tessera_scheduler::Obstacle::{Gpus, PodAffinity};

use crate::harness::Cluster;
use crate::harness::Waiting::{Helps, HelpsOnlyIf, IsInVain};
use crate::objects::*;

/// Fills the one GPU with small slices, and keeps those that start at `starts`. Returns their pods.
fn keep_slices_at(cluster: &mut Cluster, starts: &[&str]) -> Vec<String> {
    let names = Vec::from_iter((0..7).map(|number| format!("small{number}")));
    for name in &names {
        cluster.start(name, small_slice(), &[]);
    }
    let is_kept = |name: &String| starts.iter().any(|start| cluster.devices_of(name)[0].ends_with(start));
    let (kept, others): (Vec<_>, Vec<_>) = names.into_iter().partition(is_kept);
    for name in &others {
        cluster.finish(name);
    }
    kept
}

#[test]
fn a_fragmented_gpu_is_named_with_the_slices_in_the_way_and_ending_either_makes_room() {
    for ended in 0..2 {
        let mut cluster = Cluster::new(&["a"], 1);
        let kept = keep_slices_at(&mut cluster, &["-1", "-5"]);
        cluster.submit("large", slice("3g.40gb"), &[]);
        let words = "GPU 0 has the slices 1g.10gb at 1 and 1g.10gb at 5 in the way; ending either makes room";
        cluster.assert_waits("large", Gpus(Reason::Fragmented), Helps, words);
        cluster.finish(&kept[ended]);
        assert_eq!(cluster.settle(), ["large@a"]);
    }
}

#[test]
fn a_share_is_told_what_is_in_the_way_on_a_gpu_with_enough_memory() {
    let with_compute = |percent: u32| share(json!({"memory": "10Gi", "compute": percent}), &[]);
    let time_sliced = share(json!({"memory": "10Gi", "strategy": "TimeSlicing"}), &[]);
    for (running, waiting, words) in [
        (small_slice(), small_share(), "GPU 0 is cut into MIG slices"),
        (small_share(), small_slice(), "GPU 0 is shared by MPS"),
        (small_share(), time_sliced, "GPU 0 is shared by MPS, and the claim asks for TimeSlicing"),
        (with_compute(80), with_compute(30), "20%"),
    ] {
        let mut cluster = Cluster::new(&["a"], 1);
        cluster.start("running", running, &[]);
        cluster.submit("p", waiting, &[]);
        cluster.settle();
        let message = cluster.last_message("p");
        assert!(message.contains(words) && message.contains("Waiting can help"), "{message}");
        cluster.finish("running");
        assert_eq!(cluster.settle(), ["p@a"]);
    }
}

#[test]
fn a_slice_is_told_of_the_setting_that_keeps_mig_off() {
    for devices in [request(CLASS_MIG, 1, &[]), small_slice()] {
        let mut cluster = Cluster::new(&[], 0);
        let mut status = h100_node("a", 1);
        status.gpus[0].uses = vec![Use::Whole];
        status.checks = vec![Check {
            name: CHECK_MIG.into(),
            level: Level::Warning,
            message: "MIG is off, and hardware.readOnly keeps Tessera from switching it".into(),
            fix: "turn hardware.readOnly off".into(),
        }];
        cluster.add_gpu_node("a", &status);
        cluster.submit("p", devices, &[]);
        cluster.assert_waits("p", Gpus(Reason::NoMatch), IsInVain, "MIG is off, and hardware.readOnly");
        assert!(cluster.last_event("p").next_step.unwrap().contains("ask an administrator"));
        assert!(!cluster.last_message("p").contains("change the claim"), "{}", cluster.last_message("p"));
        cluster.add_gpu_node("a", &h100_node("a", 1));
        assert_eq!(cluster.settle(), ["p@a"]);
    }
}

#[test]
fn a_share_is_told_why_the_node_offers_no_mps() {
    let mut cluster = Cluster::new(&[], 0);
    let mut status = h100_node("a", 1);
    status.gpus[0].uses = vec![Use::Whole, Use::TimeSlicing];
    status.checks = vec![Check::warning(CHECK_MPS, "MPS serves one user at a time", "upgrade the driver")];
    cluster.add_gpu_node("a", &status);
    cluster.submit("p", tessera_allocator::requests::share(json!({"memory": "1Gi"}), &[]), &[]);
    cluster.assert_waits("p", Gpus(Reason::NoMatch), IsInVain, "one user at a time; upgrade the driver");
    cluster.add_gpu_node("a", &h100_node("a", 1));
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_claim_for_passthrough_is_told_of_the_setting_that_offers_it() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.submit("p", request(CLASS_VFIO, 1, &[]), &[]);
    cluster.assert_waits("p", Gpus(Reason::NoMatch), IsInVain, "gpus.uses");
}

#[test]
fn a_missing_class_of_the_chart_calls_for_helm_and_its_return_starts_the_pod() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.delete::<DeviceClass>(CLASS_MIG);
    cluster.submit("p", small_slice(), &[]);
    cluster.settle();
    let event = cluster.last_event("p");
    assert!(event.pod_event.message.contains("there is no DeviceClass mig.nvidia.com"));
    assert!(event.pod_event.message.contains("helm upgrade"));
    assert!(event.next_step.unwrap().contains("helm upgrade"));
    for class in standard_classes() {
        cluster.scheduler.observe(&class, cluster.now);
    }
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_huge_count_is_repeated_as_it_was_asked_for() {
    let mut cluster = Cluster::new(&["a"], 8);
    for count in [2_147_483_648, i64::MAX] {
        let name = format!("p{count}");
        let mut devices = whole(1);
        devices["requests"][0]["exactly"]["count"] = count.into();
        cluster.submit(&name, devices, &[]);
        cluster.assert_waits(&name, Gpus(Reason::TooLarge), IsInVain, &format!("the pod needs {count}."));
    }
}

#[test]
fn too_many_slices_are_counted_as_devices_and_as_gpus() {
    let mut cluster = Cluster::new(&["a"], 2);
    let mut devices = small_slice();
    devices["requests"][0]["exactly"]["count"] = 15.into();
    cluster.submit("p", devices, &[]);
    cluster.assert_waits("p", Gpus(Reason::TooLarge), IsInVain, "the pod's 15 devices add up to 2.14 GPUs");
}

#[test]
fn a_passing_obstacle_does_not_hide_a_lasting_one() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.start("running", whole(1), &[host_port(80)]);
    cluster.submit("p", whole(1), &[host_port(80), near(term("cache", HOST))]);
    cluster.assert_waits("p", PodAffinity, HelpsOnlyIf, "such a pod starts");
}

#[test]
fn a_claim_for_33_slices_is_told_of_the_limit_of_32() {
    let mut cluster = Cluster::new(&["a"], 8);
    let slices = |count: u32| {
        let mut devices = small_slice();
        devices["requests"][0]["exactly"]["count"] = count.into();
        devices
    };
    cluster.submit("too-many", slices(33), &[]);
    cluster.assert_waits("too-many", Gpus(Reason::TooLarge), IsInVain, "at most 32 devices");
    cluster.start("most", slices(32), &[]);
}

#[test]
fn a_share_of_petabytes_is_told_that_it_is_too_large() {
    for memory in ["4Pi", "8Ei"] {
        let mut cluster = Cluster::new(&["a"], 1);
        cluster.submit("p", share(json!({"memory": memory}), &[]), &[]);
        cluster.settle();
        assert!(cluster.last_message("p").contains("is too large"), "{}", cluster.last_message("p"));
    }
}

#[test]
fn a_compute_that_is_sent_as_a_float_is_accepted() {
    let mut cluster = Cluster::new(&["a"], 1);
    assert_eq!(cluster.start("p", share(json!({"memory": "10Gi", "compute": 50.0}), &[]), &[]), "a");
}

#[test]
fn a_pod_waits_for_a_sick_gpu_to_come_back() {
    let mut cluster = Cluster::new(&[], 0);
    let mut status = h100_node("a", 1);
    status.gpus[0].unhealthy = Some("XID 79".into());
    cluster.add_gpu_node("a", &status);
    cluster.submit("p", whole(1), &[]);
    cluster.assert_waits("p", Gpus(Reason::Unhealthy), HelpsOnlyIf, "GPU 0 out of service (XID 79)");
    cluster.add_gpu_node("a", &h100_node("a", 1));
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn the_nearest_node_speaks_and_the_others_are_counted() {
    let mut cluster = Cluster::new(&["busy", "port"], 1);
    cluster.start("running", whole(1), &[only_on("busy")]);
    cluster.start_without_gpu("server", "port", &[host_port(80)]);
    cluster.submit("p", whole(1), &[host_port(80)]);
    cluster.settle();
    assert_eq!(
        cluster.last_message("p"),
        "A host port is taken on the nodes that have room: node port has a pod on host port 80/TCP. \
         GPU nodes: 2 (1 with the port taken, 1 busy). Waiting can help."
    );
}

#[test]
fn a_pod_is_told_again_when_its_obstacle_changes_and_not_while_it_stays() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start_without_gpu("server", "a", &[host_port(80)]);
    cluster.submit("p", whole(1), &[host_port(80)]);
    for _ in 0..120 {
        cluster.run(1);
        assert_eq!(cluster.events("p").len(), 1);
    }
    cluster.start("running", whole(1), &[]);
    cluster.run(3);
    assert_eq!(cluster.last_event("p").pod_event.obstacle.as_deref(), Some("Busy"));
}

#[test]
fn a_pod_is_told_of_a_claim_that_stays_missing() {
    for gates in [json!({}), spec(json!({"schedulingGates": null}))] {
        let mut cluster = Cluster::new(&["a"], 1);
        cluster.create_pod("p", &[gates]);
        cluster.run(20);
        assert_eq!(cluster.events("p"), []);
        cluster.run(20);
        assert!(cluster.last_message("p").contains("there is no ResourceClaim p. Waiting helps only if"));
        cluster.create_claim("p", whole(1));
        assert_eq!(cluster.settle(), ["p@a"]);
    }
}
