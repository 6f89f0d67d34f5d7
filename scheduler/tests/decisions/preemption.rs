//! Pods for which kube-scheduler preempts others.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::whole;
use tessera_scheduler::Obstacle::Gpus;

use crate::harness::Waiting::Helps;
use crate::harness::{Cluster, NOBODY};
use crate::objects::*;

fn nominated(node: &str) -> Value {
    json!({"status": {"nominatedNodeName": node}})
}

fn preempting_on(node: &str) -> Value {
    merged([unschedulable("Insufficient cpu"), nominated(node)])
}

#[test]
fn a_pod_that_needs_preemption_is_allocated_on_its_nominated_node() {
    let mut cluster = Cluster::new(&["a"], 8);
    for name in ["x", "y", "late"] {
        cluster.submit(name, whole(1), &[cpus("3")]);
    }
    assert_eq!(cluster.settle().len(), 2);
    cluster.patch::<Pod>("late", preempting_on("a"));
    assert_eq!(cluster.settle(), ["late@a"]);
}

#[test]
fn a_nomination_counts_only_on_an_unschedulable_pod() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    cluster.start_without_gpu("hungry", "a", &[cpus("8")]);
    assert_eq!(cluster.start("p", whole(1), &[cpus("3"), nominated("a")]), "b");
}

#[test]
fn a_share_or_a_slice_is_allocated_where_only_lower_priorities_are_in_the_way() {
    for devices in [small_share(), small_slice()] {
        for part in [cpus("8"), requesting("memory", "64Gi"), host_port(80)] {
            let mut cluster = Cluster::new(&["a", "b"], 1);
            cluster.start_without_gpu("equal", "a", &[part.clone(), priority(9)]);
            cluster.start_without_gpu("lower", "b", std::slice::from_ref(&part));
            cluster.submit("p", devices.clone(), &[part, priority(9)]);
            assert_eq!(cluster.settle(), ["p@b"]);
        }
    }
}

#[test]
fn a_whole_gpu_waits_for_kube_scheduler_to_nominate_a_node() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start_without_gpu("lower", "a", &[cpus("8")]);
    cluster.submit("p", whole(1), &[cpus("3"), priority(9)]);
    cluster.assert_waits("p", Gpus(Reason::NoCpuOrMemory), Helps, "node a has the GPUs");
    assert!(!cluster.is_gated("p"));
}

#[test]
fn a_share_that_may_not_preempt_waits() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start_without_gpu("lower", "a", &[cpus("8")]);
    cluster.submit("p", small_share(), &[cpus("3"), priority(9), spec(json!({"preemptionPolicy": "Never"}))]);
    cluster.assert_waits("p", Gpus(Reason::NoCpuOrMemory), Helps, "node a has the GPUs");
}

#[test]
fn no_gpu_is_taken_from_a_pod_of_lower_priority() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start("lower", whole(1), &[cpus("8")]);
    cluster.submit("p", small_share(), &[cpus("3"), priority(9)]);
    cluster.assert_waits("p", Gpus(Reason::Busy), Helps, "busy");
}

#[test]
fn an_allocation_that_is_erased_during_preemption_is_no_refusal_of_the_node() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start_without_gpu("lower", "a", &[cpus("8")]);
    cluster.submit("p", small_share(), &[cpus("3"), priority(9)]);
    assert_eq!(cluster.settle(), ["p@a"]);
    cluster.patch::<Pod>("p", preempting_on("a"));
    assert_eq!(cluster.run(100), NOBODY);
    assert_eq!(cluster.node_of("p").as_deref(), Some("a"));
    cluster.erase_allocation("p");
    assert_eq!(cluster.run(3), ["p@a"]);
    assert_eq!(cluster.scheduler.scheduler_refusals(), 0);
}

#[test]
fn the_room_that_is_made_for_a_nominated_pod_is_left_to_it() {
    let mut cluster = Cluster::new(&["a"], 1);
    let without_gpu = spec(json!({"resourceClaims": null, "schedulingGates": null}));
    cluster.create_pod("nominee", &[without_gpu, cpus("8"), priority(9), preempting_on("a")]);
    cluster.submit("p", whole(1), &[cpus("3")]);
    cluster.assert_waits("p", Gpus(Reason::NoCpuOrMemory), Helps, "a pod that is preempting needs the rest");
    cluster.finish("nominee");
    assert_eq!(cluster.settle(), ["p@a"]);
}
