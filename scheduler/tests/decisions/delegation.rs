//! Claims that are left to kube-scheduler.

use serde_json::{Value, json};
use tessera_allocator::requests::{share, whole};
use tessera_api::names::CLASS_GPU;
use tessera_scheduler::{Force, GpuKey, Writer};

use crate::devices::{publish_nic, with_nic_class};
use crate::harness::{Cluster, NOBODY};
use crate::objects::*;
use crate::reservations::records;

/// The preferred node affinity that the pod got as its gate came off.
fn steering(cluster: &Cluster, name: &str) -> Value {
    json!(cluster.serves(name)[0].steer)
}

fn towards(node: &str) -> Value {
    json!({"weight": 100, "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}})
}

#[test]
fn a_claim_with_cel_that_tessera_lacks_is_steered_to_the_node_that_packs_best() {
    let mut cluster = Cluster::new(&["a", "b", "c"], 2);
    cluster.start("running", whole(1), &[only_on("b")]);
    cluster.submit("p", delegated_claim(), &[]);
    assert_eq!(cluster.settle(), NOBODY);
    assert!(!cluster.is_gated("p"));
    assert_eq!(steering(&cluster, "p"), json!([towards("b")]));
    let pod_event = cluster.last_event("p").pod_event;
    assert_eq!((pod_event.reason, pod_event.warning), ("GpuLeftToScheduler", false));
    assert!(pod_event.message.contains("Claim p is left to kube-scheduler"), "{}", pod_event.message);
    assert_eq!(cluster.review("p", ("b", GPU_1), Writer::Other, Force::Binding), Ok(()));
}

#[test]
fn a_claim_that_mixes_drivers_is_steered_too() {
    let mut cluster = with_nic_class();
    publish_nic(&mut cluster, "a", 400);
    publish_nic(&mut cluster, "b", 400);
    cluster.start("running", whole(1), &[only_on("b")]);
    let request = |name: &str, class: &str| json!({"name": name, "exactly": {"deviceClassName": class}});
    cluster.submit("p", json!({"requests": [request("gpu", CLASS_GPU), request("nic", "nic")]}), &[]);
    assert_eq!(cluster.settle(), NOBODY);
    assert_eq!(steering(&cluster, "p"), json!([towards("b")]));
    assert!(cluster.last_message("p").contains("another driver's devices"));
}

#[test]
fn steering_follows_the_pods_own_preferences_and_keeps_them() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    cluster.start("running", whole(1), &[only_on("a")]);
    cluster.submit("p", delegated_claim(), &[preferring_node("b")]);
    cluster.settle();
    let own = &preferring_node("b")["spec"]["affinity"]["nodeAffinity"];
    let own = &own["preferredDuringSchedulingIgnoredDuringExecution"][0];
    assert_eq!(steering(&cluster, "p"), json!([own, towards("b")]));
}

#[test]
fn a_burst_of_delegated_pods_is_not_steered_to_the_same_gpu() {
    let mut cluster = Cluster::new(&["a", "b"], 1);
    cluster.submit("first", delegated_claim(), &[]);
    cluster.submit("second", delegated_claim(), &[]);
    cluster.settle();
    assert_eq!(steering(&cluster, "first"), json!([towards("a")]));
    assert_eq!(steering(&cluster, "second"), json!([towards("b")]));
    assert_eq!(cluster.review("first", ("b", GPU_0), Writer::Other, Force::Binding), Ok(()));
}

#[test]
fn a_pod_of_lower_priority_is_kept_off_a_delegated_pods_gpu_for_ten_seconds_without_a_holder() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.submit("low", whole(1), &[]);
    cluster.submit("high", delegated_claim(), &[priority(9)]);
    assert_eq!(cluster.run(9), NOBODY);
    assert!(!cluster.scheduler.needs_holder(&GpuKey::new("a", GPU_0)));
    assert_eq!(records(&cluster), []);
    assert!(cluster.review("low", ("a", GPU_0), Writer::Other, Force::Advisory).is_err());
    assert_eq!(cluster.review("high", ("a", GPU_0), Writer::Other, Force::Advisory), Ok(()));
    assert_eq!(cluster.run(2), ["low@a"]);
}

#[test]
fn a_freed_gpu_is_kept_for_a_delegated_pod_that_is_ahead() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start("running", whole(1), &[]);
    cluster.submit("low", whole(1), &[]);
    cluster.submit("high", delegated_claim(), &[priority(9)]);
    cluster.run(5);
    assert_eq!(steering(&cluster, "high"), Value::Null);
    cluster.finish("running");
    assert_eq!(cluster.settle(), NOBODY);
    assert_eq!(cluster.review("high", ("a", GPU_0), Writer::Other, Force::Binding), Ok(()));
}

#[test]
fn a_share_that_kube_scheduler_cannot_allocate_keeps_no_gpu_from_others() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.submit("p", share(json!({"memory": "10Gi"}), &["isURL('https://example.com')"]), &[]);
    cluster.submit("next", whole(1), &[]);
    assert_eq!(cluster.settle(), ["next@a"]);
    assert_eq!(steering(&cluster, "p"), Value::Null);
}

#[test]
fn after_three_refusals_a_whole_gpu_is_left_to_kube_scheduler() {
    let mut cluster = Cluster::new(&["a", "b", "c", "d"], 1);
    cluster.submit("p", whole(1), &[]);
    for _ in 0..3 {
        assert_eq!(cluster.settle().len(), 1);
        cluster.erase_allocation("p");
    }
    assert_eq!(cluster.run(60), NOBODY);
    assert_eq!(cluster.last_event("p").pod_event.reason, "GpuLeftToScheduler");
    assert_eq!(cluster.review("p", ("d", GPU_0), Writer::Other, Force::Binding), Ok(()));
}
