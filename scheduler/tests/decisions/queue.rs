//! The order of pods, their gates, and what a new leader knows.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::whole;
use tessera_api::names::{GATE, LABEL_HEARTBEAT};
use tessera_scheduler::Obstacle::Gpus;
use tessera_scheduler::{Effect, Ungate};

use crate::harness::Waiting::{Helps, HelpsOnlyIf};
use crate::harness::{Cluster, NOBODY};
use crate::objects::*;

fn heartbeat(node: &str, second: u32) -> Value {
    let spec = json!({"holderIdentity": node, "renewTime": format!("2026-01-01T00:00:{second:02}.000000Z")});
    json!({"metadata": {"labels": {LABEL_HEARTBEAT: "true"}}, "spec": spec})
}

#[test]
fn pods_are_served_by_priority_then_age_and_charged_before_they_are_bound() {
    let mut cluster = Cluster::new(&["a"], 8);
    for (name, value) in [("old", 0), ("young", 0), ("urgent", 9)] {
        cluster.submit(name, whole(1), &[priority(value), cpus("3")]);
    }
    assert_eq!(cluster.settle(), ["urgent@a", "old@a"]);
    cluster.assert_waits("young", Gpus(Reason::NoCpuOrMemory), Helps, "2 of the 3 CPUs");
}

#[test]
fn a_gate_comes_off_at_its_deadline_but_not_before_other_gates() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.create_pod("queued", &[spec(json!({"schedulingGates": [{"name": "kueue"}, {"name": GATE}]}))]);
    assert!(cluster.plan(0).is_empty());
    assert!(cluster.plan(100).is_empty());
    cluster.patch::<Pod>("queued", spec(json!({"schedulingGates": [{"name": GATE}]})));
    assert!(cluster.plan(0).is_empty());
    assert!(cluster.plan(29).is_empty());
    let effects = cluster.plan(1);
    assert!(
        matches!(&effects[..], [Effect::Serve(serve)] if serve.ungate == Ungate::Always && serve.writes.is_empty())
    );
}

#[test]
fn a_pod_is_allocated_as_soon_as_its_claim_exists() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.create_pod("p", &[]);
    assert_eq!(cluster.run(5), NOBODY);
    assert!(cluster.is_gated("p"));
    cluster.create_claim("p", whole(1));
    assert_eq!(cluster.settle(), ["p@a"]);
    assert!(!cluster.is_gated("p"));
}

#[test]
fn a_refused_pod_loses_its_gate_and_is_still_allocated_when_room_appears() {
    for devices in each_kind() {
        let mut cluster = Cluster::new(&["a"], 1);
        cluster.start("running", whole(1), &[]);
        cluster.submit("p", devices, &[]);
        cluster.assert_waits("p", Gpus(Reason::Busy), Helps, "All matching GPUs are busy");
        assert!(!cluster.is_gated("p"));
        cluster.finish("running");
        assert_eq!(cluster.settle(), ["p@a"]);
    }
}

#[test]
fn a_node_whose_heartbeat_has_expired_is_avoided_and_an_unused_allocation_collected() {
    let mut cluster = Cluster::new(&["a", "b"], 1);
    cluster.put::<Lease>("own/a.plugin", heartbeat("a", 0));
    cluster.run(30);
    cluster.submit("p", whole(1), &[]);
    assert_eq!(cluster.settle(), ["p@b"]);
    cluster.delete::<Pod>("p");
    assert!(matches!(&cluster.plan(10)[..], [Effect::Deallocate(claim)] if claim.key.name() == "p"));
}

#[test]
fn a_pod_is_woken_when_an_expired_heartbeat_comes_back() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.put::<Lease>("own/a.plugin", heartbeat("a", 0));
    cluster.run(30);
    cluster.submit("p", whole(1), &[]);
    cluster.assert_waits("p", Gpus(Reason::NodeOffline), HelpsOnlyIf, "node a");
    cluster.put::<Lease>("own/a.plugin", heartbeat("a", 31));
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_new_leader_charges_an_allocated_pod_before_it_serves_one_that_is_ahead() {
    let mut cluster = Cluster::new(&["a"], 8);
    cluster.submit("allocated", whole(1), &[cpus("5")]);
    assert_eq!(cluster.settle(), ["allocated@a"]);
    cluster.scheduler.stand_down();
    cluster.submit("ahead", whole(1), &[cpus("5"), priority(9)]);
    cluster.scheduler.lead(cluster.now);
    cluster.assert_waits("ahead", Gpus(Reason::NoCpuOrMemory), Helps, "3 of the 5 CPUs");
}

#[test]
fn a_plan_that_was_never_written_ends_with_the_lease() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.submit("planned", whole(1), &[]);
    assert_eq!(cluster.plan(0).len(), 1);
    cluster.scheduler.stand_down();
    cluster.submit("urgent", whole(1), &[priority(9)]);
    cluster.scheduler.lead(cluster.now);
    assert_eq!(cluster.settle(), ["urgent@a"]);
}

#[test]
fn a_pod_that_has_been_allocated_is_not_told_that_it_waits() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start("running", whole(1), &[]);
    cluster.submit("served", whole(1), &[]);
    cluster.submit("deleted", whole(1), &[]);
    cluster.settle();
    cluster.finish("deleted");
    cluster.finish("running");
    assert_eq!(cluster.settle(), ["served@a"]);
    let reasons = Vec::from_iter(cluster.events("served").iter().map(|event| event.pod_event.reason));
    assert_eq!(reasons, ["GpuAllocated"]);
    assert_eq!(cluster.events("deleted"), []);
}

#[test]
fn of_the_unwritten_explanations_for_a_pod_only_the_latest_is_kept() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start("running", whole(1), &[]);
    cluster.submit("p", whole(1), &[cpus("5")]);
    cluster.run(3);
    cluster.start_without_gpu("hungry", "a", &[cpus("5")]);
    cluster.finish("running");
    cluster.run(3);
    assert_eq!(cluster.events("p").len(), 1);
    cluster.assert_explained("p", Gpus(Reason::NoCpuOrMemory), Helps, "3 of the 5 CPUs");
}

#[test]
fn a_refused_pod_keeps_its_gate_while_allocations_are_being_written() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.submit("fits", whole(1), &[]);
    cluster.submit("refused", whole(1), &[]);
    assert_eq!(cluster.settle(), ["fits@a"]);
    assert!(cluster.is_gated("refused"));
    assert!(cluster.last_message("refused").contains("busy"));
    cluster.run(3);
    assert!(!cluster.is_gated("refused"));
}
