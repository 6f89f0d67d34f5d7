//! Rolling updates that wait for themselves or for a reservation.

use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use tessera_allocator::Reason;
use tessera_allocator::requests::{share, slice, whole};
use tessera_scheduler::Obstacle::{Gpus, RolloutStuck};

use crate::harness::Waiting::{Helps, HelpsOnlyIf, IsInVain};
use crate::harness::{Cluster, NOBODY};
use crate::objects::*;
use crate::reservations::records;

#[test]
fn a_pod_is_told_that_the_one_it_replaces_has_its_gpu() {
    for devices in [whole(1), share(json!({"memory": "60%"}), &[]), slice("4g.40gb")] {
        let mut cluster = Cluster::new(&["a"], 1);
        cluster.start("old", devices.clone(), &[replica("Deployment", "v1")]);
        cluster.submit("new", devices, &[replica("Deployment", "v2")]);
        cluster.assert_waits("new", RolloutStuck, IsInVain, "held by the pod that it replaces");
        cluster.run(100);
        cluster.assert_waits("new", RolloutStuck, IsInVain, "Recreate, or maxSurge: 0");
        assert_eq!(records(&cluster), []);
        cluster.finish("old");
        assert_eq!(cluster.settle(), ["new@a"]);
    }
}

#[test]
fn a_rollout_is_stuck_on_a_port_on_cpu_or_on_anti_affinity_too() {
    for part in [host_port(80), cpus("5"), away_from(term("web", HOST))] {
        let mut cluster = Cluster::new(&["a"], 2);
        cluster.start("old", whole(1), &[replica("Deployment", "v1"), part.clone()]);
        cluster.submit("new", whole(1), &[replica("Deployment", "v2"), part]);
        cluster.assert_waits("new", RolloutStuck, IsInVain, "Deployment web");
    }
}

#[test]
fn a_daemon_set_that_surges_is_stuck_whatever_happens_on_other_nodes() {
    let mut cluster = Cluster::new(&["a", "b"], 1);
    cluster.start("old-a", whole(1), &[replica("DaemonSet", "v1"), only_on("a")]);
    cluster.start("old-b", whole(1), &[replica("DaemonSet", "v1"), only_on("b")]);
    cluster.patch::<Pod>("old-a", ending());
    cluster.submit("new-b", whole(1), &[replica("DaemonSet", "v2"), only_on("b")]);
    cluster.assert_waits("new-b", RolloutStuck, IsInVain, "DaemonSet web");
    let event = cluster.last_event("new-b");
    assert!(!event.pod_event.message.contains("Recreate"));
    assert!(event.next_step.unwrap().contains("DaemonSet's maxSurge to 0"));
}

#[test]
fn a_stateful_set_ends_its_old_pod_first_and_so_is_never_stuck() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start("web-0", whole(1), &[replica("StatefulSet", "v1")]);
    cluster.submit("web-1", whole(1), &[replica("StatefulSet", "v2")]);
    cluster.assert_waits("web-1", Gpus(Reason::Busy), Helps, "busy");
}

#[test]
fn a_replica_that_is_added_is_no_rollout() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start("first", whole(1), &[replica("Deployment", "v1")]);
    cluster.submit("second", whole(1), &[replica("Deployment", "v1")]);
    cluster.assert_waits("second", Gpus(Reason::Busy), Helps, "busy");
}

#[test]
fn a_rollout_is_no_longer_stuck_once_the_old_pod_is_ending() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start("old", whole(1), &[replica("Deployment", "v1")]);
    cluster.submit("new", whole(1), &[replica("Deployment", "v2")]);
    cluster.assert_waits("new", RolloutStuck, IsInVain, "Deployment web");
    cluster.patch::<Pod>("old", ending());
    cluster.run(3);
    cluster.assert_waits("new", Gpus(Reason::Busy), Helps, "busy");
}

#[test]
fn a_stuck_rollout_goes_on_if_another_workload_frees_a_gpu() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.start("old", whole(1), &[replica("Deployment", "v1")]);
    cluster.start("job", whole(1), &[]);
    cluster.submit("new", whole(1), &[replica("Deployment", "v2")]);
    cluster.assert_waits("new", RolloutStuck, HelpsOnlyIf, "another workload frees a GPU");
    cluster.finish("job");
    assert_eq!(cluster.settle(), ["new@a"]);
}

/// Six replicas hold six of eight GPUs, and four GPUs are reserved for `large`.
fn reserved_beside(kind: &str) -> Cluster {
    let mut cluster = Cluster::new(&["a"], 8);
    for number in 0..6 {
        cluster.start(&format!("old{number}"), whole(1), &[replica(kind, "v1")]);
    }
    cluster.submit("large", whole(4), &[]);
    cluster.run(40);
    assert_eq!(records(&cluster).len(), 1);
    cluster
}

#[test]
fn a_reservation_does_not_wedge_the_rollout_of_a_deployment_that_it_waits_for() {
    let mut cluster = reserved_beside("Deployment");
    for number in 0..6 {
        cluster.start(&format!("new{number}"), whole(1), &[replica("Deployment", "v2")]);
        // Long enough for GPUs to be reserved again.
        cluster.run(40);
        cluster.finish(&format!("old{number}"));
    }
}

#[test]
fn a_reservation_does_not_wedge_the_rollout_of_a_stateful_set_that_it_waits_for() {
    let mut cluster = reserved_beside("StatefulSet");
    for number in (0..6).rev() {
        cluster.finish(&format!("old{number}"));
        cluster.run(1);
        cluster.start(&format!("new{number}"), whole(1), &[replica("StatefulSet", "v2")]);
        cluster.run(40);
    }
}

#[test]
fn a_replica_that_is_added_does_not_take_reserved_gpus() {
    let mut cluster = reserved_beside("Deployment");
    cluster.submit("seventh", whole(1), &[replica("Deployment", "v1")]);
    assert_eq!(cluster.settle(), NOBODY);
}
