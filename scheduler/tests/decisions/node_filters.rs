//! Selectors, taints, resources and host ports.

use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::whole;
use tessera_scheduler::Obstacle::{Gpus, HostPort, NoResource};

use crate::harness::Waiting::{Helps, IsInVain};
use crate::harness::{Cluster, NOBODY};
use crate::objects::*;

fn allocatable(resource: &str, amount: &str) -> Value {
    json!({"status": {"allocatable": {resource: amount}}})
}

fn port_80(fields: Value) -> Value {
    let port = merged([json!({"containerPort": 80, "hostPort": 80}), fields]);
    spec(json!({"containers": [{"name": "main", "ports": [port]}]}))
}

#[test]
fn a_pod_waits_for_a_node_that_matches_its_selector_or_affinity() {
    let terms = json!([{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["east"]}]}]);
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    for part in [json!({"nodeSelector": {ZONE: "east"}}), json!({"affinity": {"nodeAffinity": required}})] {
        let mut cluster = Cluster::new(&["a", "b"], 1);
        cluster.submit("p", whole(1), &[spec(part)]);
        cluster.assert_waits("p", Gpus(Reason::NodeExcluded), IsInVain, "nodeSelector or affinity");
        cluster.label_node("b", ZONE, "east");
        assert_eq!(cluster.settle(), ["p@b"]);
    }
}

#[test]
fn a_pod_waits_for_a_taint_or_a_cordon_to_go() {
    let taint = json!({"taints": [{"key": "repair", "effect": "NoSchedule"}]});
    for (state, words) in [(taint, "has the taint repair:NoSchedule"), (json!({"unschedulable": true}), "is cordoned")]
    {
        let mut cluster = Cluster::new(&["a"], 2);
        cluster.patch::<Node>("a", spec(state));
        cluster.submit("p", whole(1), &[]);
        cluster.assert_waits("p", Gpus(Reason::NodeExcluded), IsInVain, words);
        cluster.start("tolerant", whole(1), &[spec(json!({"tolerations": [{"operator": "Exists"}]}))]);
        cluster.patch::<Node>("a", json!({"spec": null}));
        assert_eq!(cluster.settle(), ["p@a"]);
    }
}

#[test]
fn a_pod_waits_for_cpu_or_memory_until_the_other_pod_has_succeeded() {
    for (part, words) in [(cpus("5"), "3 of the 5 CPUs"), (requesting("memory", "40Gi"), "24576 of the 40960 MiB")] {
        let mut cluster = Cluster::new(&["a"], 1);
        cluster.start_without_gpu("hungry", "a", std::slice::from_ref(&part));
        cluster.submit("p", whole(1), &[part]);
        cluster.assert_waits("p", Gpus(Reason::NoCpuOrMemory), Helps, words);
        cluster.patch::<Pod>("hungry", ending());
        assert_eq!(cluster.settle(), NOBODY);
        cluster.patch::<Pod>("hungry", json!({"status": {"phase": "Succeeded"}}));
        assert_eq!(cluster.settle(), ["p@a"]);
    }
}

#[test]
fn a_pod_waits_on_a_node_that_has_all_the_pods_it_may() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.patch::<Node>("a", allocatable("pods", "1"));
    cluster.start_without_gpu("only", "a", &[]);
    cluster.submit("p", whole(1), &[]);
    cluster.assert_waits("p", Gpus(Reason::NoCpuOrMemory), Helps, "node a has the GPUs but");
    cluster.finish("only");
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_pod_that_asks_for_more_than_a_node_has_is_not_allocated_until_the_node_grows() {
    for (resource, amount, words) in [
        ("ephemeral-storage", "200Gi", "has 100Gi of the 200Gi of ephemeral-storage requested, even when empty"),
        ("hugepages-2Mi", "1Gi", "has 0 of the 1Gi of hugepages-2Mi"),
        ("example.com/dongle", "2", "has 0 of the 2 of example.com/dongle"),
    ] {
        for devices in each_kind() {
            let mut cluster = Cluster::new(&["a"], 1);
            cluster.submit("p", devices, &[requesting(resource, amount)]);
            cluster.assert_waits("p", NoResource, IsInVain, words);
            cluster.patch::<Node>("a", allocatable(resource, amount));
            assert_eq!(cluster.settle(), ["p@a"]);
        }
    }
}

#[test]
fn a_pod_waits_for_the_storage_of_one_that_is_only_allocated() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.submit("first", whole(1), &[requesting("ephemeral-storage", "60Gi")]);
    cluster.submit("second", whole(1), &[requesting("ephemeral-storage", "60Gi")]);
    cluster.assert_waits("second", NoResource, Helps, "has 40Gi free of the 60Gi of ephemeral-storage");
    cluster.finish("first");
    assert_eq!(cluster.settle(), ["second@a"]);
}

#[test]
fn a_pod_that_is_shrinking_counts_at_its_old_size_until_the_resize_is_done() {
    let running_with = |cpu: &str| {
        let status = json!({
            "name": "main", "image": "", "imageID": "", "ready": true, "restartCount": 0,
            "resources": {"requests": {"cpu": cpu}},
        });
        json!({"status": {"containerStatuses": [status]}})
    };
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start_without_gpu("shrinking", "a", &[cpus("1"), running_with("7")]);
    cluster.submit("p", whole(1), &[cpus("3")]);
    cluster.assert_waits("p", Gpus(Reason::NoCpuOrMemory), Helps, "1 of the 3 CPUs");
    cluster.patch::<Pod>("shrinking", running_with("1"));
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_pod_waits_for_its_host_port() {
    for devices in each_kind() {
        let mut cluster = Cluster::new(&["a"], 1);
        cluster.start_without_gpu("other/server", "a", &[host_port(80)]);
        cluster.submit("p", devices, &[host_port(80)]);
        cluster.assert_waits("p", HostPort, Helps, "node a has a pod on host port 80/TCP");
        cluster.finish("other/server");
        assert_eq!(cluster.settle(), ["p@a"]);
    }
}

#[test]
fn a_burst_of_pods_with_one_host_port_gets_a_node_each() {
    let mut cluster = Cluster::new(&["a", "b"], 8);
    for name in ["x", "y", "z"] {
        cluster.submit(name, small_share(), &[host_port(80)]);
    }
    assert_eq!(cluster.settle(), ["x@a", "y@b"]);
}

#[test]
fn host_ports_conflict_only_with_the_same_protocol_and_an_overlapping_address() {
    let mut cluster = Cluster::new(&["a"], 8);
    cluster.start_without_gpu("server", "a", &[port_80(json!({"hostIP": "192.0.2.1"}))]);
    cluster.submit("any-address", whole(1), &[host_port(80)]);
    cluster.submit("same-address", whole(1), &[port_80(json!({"hostIP": "192.0.2.1"}))]);
    cluster.submit("other-address", whole(1), &[port_80(json!({"hostIP": "192.0.2.2"}))]);
    cluster.submit("udp", whole(1), &[port_80(json!({"protocol": "UDP"}))]);
    cluster.submit("other-port", whole(1), &[host_port(81)]);
    assert_eq!(cluster.settle(), ["other-address@a", "udp@a", "other-port@a"]);
}
