//! DeviceTaintRules, claims on other drivers, and claims that are allocated already.

use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceSlice};
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::{request, whole};
use tessera_api::names::DRIVER;
use tessera_scheduler::Obstacle::{Gpus, OtherDevices};
use tessera_scheduler::TaintRule;

use crate::harness::Waiting::{Helps, HelpsOnlyIf, IsInVain};
use crate::harness::{Cluster, NOBODY};
use crate::objects::*;
use crate::priorities::{preempting, urgent};

const NIC_DRIVER: &str = "nic.example.com";

fn taint_rule(selector: Value, effect: &str) -> Value {
    spec(json!({"deviceSelector": selector, "taint": {"key": "repair", "effect": effect}}))
}

pub fn with_nic_class() -> Cluster {
    add_nic_class(Cluster::new(&["a", "b"], 4))
}

fn add_nic_class(mut cluster: Cluster) -> Cluster {
    let selectors = json!([{"cel": {"expression": format!("device.driver == '{NIC_DRIVER}'")}}]);
    cluster.put::<DeviceClass>("nic", spec(json!({"selectors": selectors})));
    cluster
}

pub fn publish_nic(cluster: &mut Cluster, node: &str, gbits: u32) {
    let slice = json!({
        "driver": NIC_DRIVER,
        "nodeName": node,
        "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": "nic-0", "attributes": {"gbits": {"int": gbits}}}],
    });
    cluster.put::<ResourceSlice>(&format!("{node}-nics"), spec(slice));
}

fn nic_on(node: &str) -> Value {
    let results = json!([{"request": "gpu", "driver": NIC_DRIVER, "pool": node, "device": "nic-0"}]);
    let terms = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]);
    json!({"status": {"allocation": {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": terms}}}})
}

pub fn claiming(names: &[&str]) -> Value {
    let entries = names.iter().map(|name| json!({"name": name, "resourceClaimName": name}));
    spec(json!({"resourceClaims": Value::from_iter(entries)}))
}

/// A pod with a GPU and the claim `NAME-nic`.
fn submit_with_nic(cluster: &mut Cluster, name: &str, selectors: &[&str]) {
    let nic = format!("{name}-nic");
    cluster.create_claim(&nic, request("nic", 1, selectors));
    cluster.submit(name, whole(1), &[claiming(&[name, &nic])]);
}

#[test]
fn a_tainted_gpu_is_avoided_whole_and_in_parts() {
    for effect in ["NoSchedule", "NoExecute"] {
        for devices in each_kind() {
            let mut cluster = Cluster::new(&["a"], 2);
            cluster.put::<TaintRule>("rule", taint_rule(json!({"driver": DRIVER, "device": GPU_0}), effect));
            cluster.start("p", devices, &[]);
            assert_eq!(gpu_of(&cluster.devices_of("p")[0]), GPU_1);
        }
    }
}

#[test]
fn a_pod_waits_for_the_taint_on_its_gpus_to_go() {
    for devices in each_kind() {
        let mut cluster = Cluster::new(&["a"], 1);
        cluster.put::<TaintRule>("rule", taint_rule(json!({"pool": "a"}), "NoExecute"));
        cluster.submit("p", devices, &[]);
        let words = "a DeviceTaintRule gives it the taint repair:NoExecute";
        cluster.assert_waits("p", Gpus(Reason::Unhealthy), HelpsOnlyIf, words);
        cluster.delete::<TaintRule>("rule");
        assert_eq!(cluster.settle(), ["p@a"]);
    }
}

#[test]
fn a_claim_that_tolerates_the_taint_gets_the_gpu() {
    for mut devices in each_kind() {
        let mut cluster = Cluster::new(&["a"], 1);
        cluster.put::<TaintRule>("rule", taint_rule(json!({}), "NoSchedule"));
        devices["requests"][0]["exactly"]["tolerations"] = json!([{"key": "repair", "operator": "Exists"}]);
        cluster.start("p", devices, &[]);
    }
}

#[test]
fn a_rule_that_only_informs_or_selects_nothing_keeps_no_pod_off() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.put::<TaintRule>("informs", taint_rule(json!({}), "None"));
    cluster.put::<TaintRule>("no-selector", taint_rule(Value::Null, "NoSchedule"));
    cluster.put::<TaintRule>("other-driver", taint_rule(json!({"driver": NIC_DRIVER}), "NoSchedule"));
    cluster.start("p", whole(1), &[]);
}

#[test]
fn a_pod_waits_for_a_node_that_has_the_other_drivers_device() {
    let mut cluster = with_nic_class();
    publish_nic(&mut cluster, "a", 10);
    submit_with_nic(&mut cluster, "p", &["device.attributes['nic.example.com'].gbits >= 100"]);
    cluster.assert_waits("p", OtherDevices, IsInVain, "has too few devices that match claim p-nic");
    publish_nic(&mut cluster, "b", 100);
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn an_unmet_affinity_does_not_hide_that_no_device_matches() {
    let mut cluster = with_nic_class();
    cluster.create_claim("nic", request("nic", 1, &[]));
    cluster.submit("p", whole(1), &[claiming(&["p", "nic"]), near(term("cache", HOST))]);
    cluster.assert_waits("p", OtherDevices, IsInVain, "has too few devices that match claim nic");
}

#[test]
fn a_pod_waits_for_the_other_drivers_device_to_be_freed() {
    let mut cluster = with_nic_class();
    publish_nic(&mut cluster, "b", 100);
    cluster.create_claim("theirs", request("nic", 1, &[]));
    cluster.patch::<ResourceClaim>("theirs", nic_on("b"));
    submit_with_nic(&mut cluster, "p", &[]);
    cluster.assert_waits("p", OtherDevices, Helps, "node b has too few free devices for claim p-nic");
    cluster.erase_allocation("theirs");
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn two_pods_do_not_count_on_one_device_of_another_driver() {
    let mut cluster = with_nic_class();
    publish_nic(&mut cluster, "a", 100);
    publish_nic(&mut cluster, "b", 100);
    for name in ["x", "y", "z"] {
        submit_with_nic(&mut cluster, name, &[]);
    }
    assert_eq!(cluster.settle(), ["x@a", "y@b"]);
    cluster.finish("y");
    assert_eq!(cluster.settle(), ["z@b"]);
}

#[test]
fn a_taint_on_the_other_drivers_device_counts_too() {
    let mut cluster = with_nic_class();
    publish_nic(&mut cluster, "b", 100);
    cluster.put::<TaintRule>("rule", taint_rule(json!({"driver": NIC_DRIVER}), "NoSchedule"));
    submit_with_nic(&mut cluster, "p", &[]);
    assert_eq!(cluster.settle(), NOBODY);
    cluster.delete::<TaintRule>("rule");
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn a_claim_that_is_allocated_already_ties_the_pod_to_its_node() {
    let mut cluster = with_nic_class();
    cluster.start("running", whole(4), &[only_on("b")]);
    submit_with_nic(&mut cluster, "p", &[]);
    cluster.patch::<ResourceClaim>("p-nic", nic_on("b"));
    cluster.assert_waits("p", Gpus(Reason::Busy), Helps, "the pod must run on b");
    cluster.finish("running");
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn a_pod_waits_for_a_node_that_can_reach_the_devices_that_it_has_already() {
    let mut cluster = with_nic_class();
    submit_with_nic(&mut cluster, "p", &[]);
    let terms = json!([{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["east"]}]}]);
    let in_zone = json!({"status": {"allocation": {"nodeSelector": {"nodeSelectorTerms": terms}}}});
    cluster.patch::<ResourceClaim>("p-nic", merged([nic_on("fabric"), in_zone]));
    let words = "cannot reach the devices that claim p-nic has already";
    cluster.assert_waits("p", Gpus(Reason::NodeExcluded), IsInVain, words);
    cluster.label_node("b", ZONE, "east");
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn all_claims_of_a_pod_are_allocated_on_one_node_or_none_is() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    cluster.start("on-a", whole(1), &[only_on("a")]);
    cluster.start("on-b", whole(1), &[only_on("b")]);
    cluster.create_claim("share", small_share());
    cluster.submit("p", whole(1), &[claiming(&["p", "share"])]);
    assert_eq!(cluster.settle(), NOBODY);
    cluster.finish("on-b");
    assert_eq!(cluster.settle(), ["p@b", "share@b"]);
}

#[test]
fn the_victim_is_the_pod_that_also_has_the_nic() {
    let mut cluster = add_nic_class(preempting(&["a"], 2));
    publish_nic(&mut cluster, "a", 400);
    submit_with_nic(&mut cluster, "with-nic", &[]);
    cluster.settle();
    cluster.patch::<ResourceClaim>("with-nic-nic", nic_on("a"));
    cluster.bind("with-nic");
    cluster.start("newer", whole(1), &[]);
    cluster.create_claim("p-nic", request("nic", 1, &[]));
    cluster.submit("p", whole(1), &[claiming(&["p", "p-nic"]), urgent()]);
    cluster.settle();
    cluster.finish("with-nic");
    assert_eq!(cluster.run(5), NOBODY);
    cluster.delete::<ResourceClaim>("with-nic-nic");
    assert_eq!(cluster.settle(), ["p@a"]);
    assert_eq!(cluster.evicted(), ["with-nic"]);
}
