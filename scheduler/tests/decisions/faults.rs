//! Pods on GPUs that have a fault.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::{Value, json};
use tessera_allocator::requests::whole;
use tessera_api::fixtures::h100_node;
use tessera_api::gpunode::{CORDONED, GpuNode};
use tessera_scheduler::{FaultEviction, Obstacle, Outcome, Settings, Version};

use crate::harness::Waiting::Helps;
use crate::harness::{Cluster, NOBODY, OWN_NAMESPACE, key};
use crate::objects::*;

fn with_policy(policy: FaultEviction) -> Cluster {
    let mut settings = Settings::new(OWN_NAMESPACE);
    settings.fault_eviction = policy;
    Cluster::with_settings(&["a"], 2, settings)
}

/// Gives the GPU of a pod this reason not to be offered, and makes the other GPU sound.
fn set_unhealthy(cluster: &mut Cluster, pod: &str, why: Option<&str>) {
    let device = cluster.devices_of(pod).remove(0);
    let mut status = h100_node("a", 2);
    for gpu in status.gpus.iter_mut().filter(|gpu| gpu.name == gpu_of(&device)) {
        gpu.unhealthy = why.map(String::from);
    }
    cluster.put::<GpuNode>("a", json!({"spec": {}, "status": status}));
}

/// A replica of a Deployment whose container `main` has the GPU, and whose container `logs` has none.
fn server() -> Value {
    let containers = json!([{"name": "main", "resources": {"claims": [{"name": "gpu"}]}}, {"name": "logs"}]);
    merged([replica("Deployment", "1"), spec(json!({"containers": containers}))])
}

fn exited(code: i32) -> Value {
    json!({"terminated": {"exitCode": code}})
}

fn backing_off() -> Value {
    json!({"waiting": {"reason": "CrashLoopBackOff"}})
}

fn set_container(cluster: &mut Cluster, list: &str, name: &str, state: Value, last_state: Value) {
    let status = json!({
        "name": name, "state": state, "lastState": last_state, "image": "", "imageID": "", "ready": false,
        "restartCount": 1,
    });
    cluster.patch::<Pod>("p", json!({"status": {list: [status]}}));
}

fn crash(cluster: &mut Cluster) {
    set_container(cluster, "containerStatuses", "main", backing_off(), exited(1));
}

#[test]
fn a_pod_that_crashed_on_a_faulty_gpu_is_evicted_and_its_replacement_gets_a_sound_one() {
    for devices in each_kind() {
        let mut cluster = Cluster::new(&["a"], 2);
        cluster.start("p", devices.clone(), &[server()]);
        set_unhealthy(&mut cluster, "p", Some("XID 79"));
        crash(&mut cluster);
        cluster.run(9);
        assert_eq!(cluster.evicted(), NOBODY);
        cluster.run(2);
        assert_eq!(cluster.evicted(), ["p"]);
        let pod_event = cluster.last_event("p").pod_event;
        assert!(
            pod_event.reason == "GpuEvicted" && pod_event.message.contains("has a fault (XID 79)"),
            "{pod_event:?}"
        );
        cluster.start("next", devices, &[server()]);
        assert_ne!(gpu_of(&cluster.devices_of("next")[0]), gpu_of(&cluster.devices_of("p")[0]));
    }
}

#[test]
fn only_a_failed_container_that_has_the_gpu_counts_as_a_crash() {
    for (name, state, last_state, is_evicted) in [
        ("main", exited(1), json!({}), true),
        ("main", backing_off(), exited(137), true),
        ("main", json!({"running": {}}), exited(1), false),
        ("main", exited(0), exited(1), false),
        ("main", json!({"waiting": {"reason": "ImagePullBackOff"}}), json!({}), false),
        ("logs", backing_off(), exited(1), false),
    ] {
        let mut cluster = Cluster::new(&["a"], 2);
        cluster.start("p", whole(1), &[server()]);
        set_unhealthy(&mut cluster, "p", Some("XID 79"));
        set_container(&mut cluster, "containerStatuses", name, state.clone(), last_state);
        cluster.run(15);
        assert_eq!(!cluster.evicted().is_empty(), is_evicted, "{name} is {state}");
    }
}

#[test]
fn an_init_container_and_an_extended_resource_count_too() {
    let init = spec(json!({"initContainers": [{"name": "other", "resources": {"claims": [{"name": "gpu"}]}}]}));
    let mapping = json!({"containerName": "other", "requestName": "gpu", "resourceName": "nvidia.com/gpu"});
    let extended = json!({
        "spec": {"resourceClaims": null, "containers": [{"name": "other"}]},
        "status": {"extendedResourceClaimStatus": {"resourceClaimName": "p", "requestMappings": [mapping]}},
    });
    for (list, change) in [("initContainerStatuses", init), ("containerStatuses", extended)] {
        let mut cluster = Cluster::new(&["a"], 2);
        cluster.start("p", whole(1), &[server()]);
        cluster.patch::<Pod>("p", change);
        set_unhealthy(&mut cluster, "p", Some("XID 79"));
        set_container(&mut cluster, list, "other", backing_off(), exited(1));
        cluster.run(15);
        assert_eq!(cluster.evicted(), ["p"], "{list}");
    }
}

#[test]
fn each_policy_evicts_what_it_says() {
    for (policy, working, crashed) in
        [(FaultEviction::Off, 0, 0), (FaultEviction::Crashed, 0, 1), (FaultEviction::All, 1, 1)]
    {
        let mut cluster = with_policy(policy);
        cluster.start("p", whole(1), &[server()]);
        cluster.start("neighbour", whole(1), &[server()]);
        set_unhealthy(&mut cluster, "p", Some("XID 79"));
        cluster.run(15);
        assert_eq!(cluster.evicted().len(), working, "{policy:?}");
        crash(&mut cluster);
        cluster.run(15);
        assert_eq!(cluster.evicted().len(), crashed, "{policy:?}");
    }
}

#[test]
fn a_pod_that_nothing_would_make_again_stays() {
    let owned_by = |kind: &str, is_controller: bool| json!([{"apiVersion": "v1", "kind": kind, "name": "owner", "uid": "owner", "controller": is_controller}]);
    for owners in [Value::Null, owned_by("ConfigMap", false), owned_by("Node", true)] {
        let mut cluster = with_policy(FaultEviction::All);
        cluster.start("p", whole(1), &[server(), json!({"metadata": {"ownerReferences": owners}})]);
        set_unhealthy(&mut cluster, "p", Some("XID 79"));
        crash(&mut cluster);
        cluster.run(30);
        assert_eq!(cluster.evicted(), NOBODY);
    }
}

#[test]
fn neither_a_cordon_nor_a_fault_that_passes_costs_a_pod() {
    let mut cluster = with_policy(FaultEviction::All);
    cluster.start("p", whole(1), &[server()]);
    crash(&mut cluster);
    for (why, seconds) in [(Some(CORDONED), 30), (Some("no answer"), 8), (None, 1), (Some("no answer"), 8)] {
        set_unhealthy(&mut cluster, "p", why);
        cluster.run(seconds);
    }
    assert_eq!(cluster.evicted(), NOBODY);
}

#[test]
fn a_pod_is_told_why_its_eviction_is_refused() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.start("p", whole(1), &[server()]);
    let pod = Version::new(key::<Pod>("p"), "p".into(), 1);
    cluster.scheduler.complete(Outcome::EvictionRefused(pod, "it would violate the budget".into()), cluster.now);
    let pod_event = cluster.last_event("p").pod_event;
    assert!(
        pod_event.reason == "GpuEvictionRefused" && pod_event.message.contains("violate the budget"),
        "{pod_event:?}"
    );
}

#[test]
fn a_replacement_does_not_keep_a_shared_claim_on_a_faulty_gpu() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.start("p", whole(1), &[server()]);
    let faulty = cluster.devices_of("p");
    set_unhealthy(&mut cluster, "p", Some("XID 79"));
    cluster.create_claim("next", whole(1));
    cluster.create_pod("next", &[server(), using_claim("p")]);
    cluster.run(60);
    assert!(cluster.is_gated("next"));
    cluster.assert_explained("next", Obstacle::ClaimMoving, Helps, "has a fault (XID 79)");
    assert!(!cluster.last_message("next").contains("take long"));

    cluster.delete::<Pod>("p");
    cluster.patch::<ResourceClaim>("p", json!({"status": null}));
    assert_eq!(cluster.settle(), ["p@a"]);
    assert_ne!(cluster.devices_of("p"), faulty);
}

#[test]
fn a_pod_joins_a_shared_claim_once_its_gpu_has_recovered() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.start("p", whole(1), &[server()]);
    set_unhealthy(&mut cluster, "p", Some("XID 79"));
    cluster.create_pod("next", &[server(), using_claim("p")]);
    cluster.settle();
    set_unhealthy(&mut cluster, "p", None);
    cluster.settle();
    assert!(!cluster.is_gated("next"));
}
