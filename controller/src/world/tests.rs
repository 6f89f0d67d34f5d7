//! Races and deadlines that a real cluster does not produce on demand.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Resource;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tessera_allocator::requests::{share, standard_catalog, whole};
use tessera_api::config::Memory;
use tessera_api::fixtures::h100_node;
use tessera_api::gpunode::GpuNode;
use tessera_api::legacy::{Ask, Kind};
use tessera_api::names::{CONTROLLER, DRIVER, GATE};
use tessera_api::slices::{Layout, pool};

use super::*;

const GPU: &str = "gpu-0000-10-00-0";

struct Test {
    world: World,
    now: Instant,
    version: u64,
}

impl Test {
    fn new(nodes: &[&str], gpus: u32) -> Test {
        let mut test = Test { world: World::new("own".into(), Rules::default()), now: Instant::now(), version: 0 };
        test.world.catalog = standard_catalog();
        for name in nodes {
            let node: Node = test.put(name, json!({"status": {"allocatable": {"cpu": "8", "pods": "99"}}}));
            test.put::<GpuNode>(name, json!({"spec": {}, "status": h100_node(name, gpus)}));
            for slice in pool(&node, &h100_node(name, gpus), Layout::Plain, false, &BTreeSet::new()) {
                slice.apply(&mut test.world, Key::of(&slice.metadata), test.now);
            }
        }
        test
    }

    fn object<K: DeserializeOwned>(&mut self, name: &str, mut object: Value) -> K {
        self.version += 1;
        let managers = object["metadata"]["managedFields"].take();
        object["metadata"] = json!({"name": name, "namespace": "ns", "uid": name, "resourceVersion": self.version.to_string(), "managedFields": managers});
        serde_json::from_value(object).unwrap()
    }

    fn put<K: Observed + Resource + DeserializeOwned>(&mut self, name: &str, object: Value) -> K {
        let object: K = self.object(name, object);
        object.apply(&mut self.world, Key::of(object.meta()), self.now);
        object
    }

    fn pod(&mut self, name: &str, mut spec: Value, status: Value) {
        spec["containers"] = json!([{"name": "c", "resources": {"requests": {"cpu": "3"}}}]);
        spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": name}]);
        self.put::<Pod>(name, json!({"spec": spec, "status": status}));
    }

    fn submit(&mut self, name: &str, priority: i32, devices: Value) {
        self.put::<ResourceClaim>(name, json!({"spec": {"devices": devices}}));
        self.pod(name, json!({"priority": priority}), json!({}));
    }

    fn after(&mut self, seconds: u64) -> Vec<Action> {
        self.now += Duration::from_secs(seconds);
        self.world.plan(self.now);
        self.world.take_actions()
    }

    /// Plans, lets every allocation succeed, and returns who went where.
    fn serve(&mut self, seconds: u64) -> Vec<String> {
        let mut placed = Vec::new();
        for action in self.after(seconds) {
            let Action::Serve { pod, writes, .. } = action else { continue };
            for write in &writes {
                let managers = json!([{"manager": CONTROLLER, "subresource": "status"}]);
                let stored =
                    json!({"metadata": {"managedFields": managers}, "status": {"allocation": write.allocation}});
                let stored = self.object(write.claim.key.name(), stored);
                self.world.settle_write(write, Fate::Stored(&stored), self.now);
                placed.push(format!("{}@{}", pod.key.name(), claims::held(&write.allocation).unwrap().0));
            }
            self.world.served(&pod, None, true, self.now);
        }
        placed
    }

    fn finish(&mut self, name: &str) {
        Pod::remove(&mut self.world, &Key::new("ns", name), self.now);
        ResourceClaim::remove(&mut self.world, &Key::new("ns", name), self.now);
    }

    /// Someone else's write of an allocation of the first GPU of node `a`.
    fn review(&mut self, name: &str, by_controller: bool, binding: bool) -> Result<(), String> {
        let results = json!([{"request": "gpu", "driver": DRIVER, "pool": "a", "device": GPU}]);
        let based_on = self.version;
        let claim = self.object(name, json!({"status": {"allocation": {"devices": {"results": results}}}}));
        self.world.review(&claim, based_on, by_controller, binding, self.now)
    }
}

#[test]
fn an_approval_holds_the_device_until_a_later_version_settles_it() {
    let mut test = Test::new(&["a"], 1);
    assert_eq!(test.review("dry-run", false, false), Ok(()));
    assert_eq!(test.review("theirs", false, true), Ok(()));
    assert_eq!(test.review("second", false, true), Err(format!("{GPU} on a is taken")));
    test.submit("ours", 0, whole(1));
    assert!(matches!(&test.after(60)[..], [Action::Fence(claim)] if claim.key.name() == "theirs"));
    test.put::<ResourceClaim>("theirs", json!({}));
    assert_eq!(test.serve(0), ["ours@a"]);
}

#[test]
fn a_deposed_leaders_write_is_refused() {
    let mut test = Test::new(&["a"], 1);
    assert!(test.review("stale", true, true).is_err());
    test.submit("planned", 0, whole(1));
    test.after(0);
    assert_eq!(test.review("planned", true, true), Ok(()));
    assert!(test.review("planned", true, false).is_err() && test.review("planned", false, true).is_err());
}

#[test]
fn a_write_with_no_answer_keeps_its_device() {
    let mut test = Test::new(&["a"], 1);
    test.submit("first", 0, whole(1));
    let Some(Action::Serve { pod, writes, .. }) = test.after(0).pop() else { panic!("nothing was served") };
    test.world.settle_write(&writes[0], Fate::Unknown(writes[0].claim.number), test.now);
    test.world.served(&pod, None, false, test.now);
    test.submit("second", 0, whole(1));
    assert!(test.serve(5).is_empty());
}

#[test]
fn pods_are_served_by_priority_then_age_and_charged_before_they_are_bound() {
    let mut test = Test::new(&["a"], 8);
    [("old", 0), ("young", 0), ("urgent", 9)]
        .into_iter()
        .for_each(|(name, priority)| test.submit(name, priority, whole(1)));
    assert_eq!(test.serve(0), ["urgent@a", "old@a"]);
    assert!(test.world.take_notice().unwrap().message.contains("2 of the 3 CPUs"));
}

#[test]
fn a_gate_comes_off_at_its_deadline_but_not_before_other_gates() {
    let mut test = Test::new(&["a"], 1);
    test.pod("queued", json!({"schedulingGates": [{"name": "kueue"}, {"name": GATE}]}), json!({}));
    assert!(test.after(100).is_empty());
    test.pod("queued", json!({"schedulingGates": [{"name": GATE}]}), json!({}));
    assert!(test.after(29).is_empty());
    assert!(matches!(&test.after(1)[..], [Action::Serve { ungate: true, writes, .. }] if writes.is_empty()));
}

#[test]
fn an_allocation_that_does_not_bind_is_taken_back_and_tried_elsewhere() {
    let mut test = Test::new(&["a", "b"], 1);
    test.submit("p", 0, whole(1));
    assert_eq!(test.serve(0), ["p@a"]);
    assert!(test.after(100).is_empty(), "not without an Unschedulable");
    let condition =
        json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no ports"});
    test.pod("p", json!({}), json!({"conditions": [condition]}));
    assert!(matches!(&test.after(1)[..], [Action::Deallocate(claims)] if claims.len() == 1));
    test.put::<ResourceClaim>("p", json!({}));
    assert_eq!(test.serve(1), ["p@b"]);
}

#[test]
fn a_pod_that_needs_preemption_is_allocated_on_its_nominated_node() {
    let mut test = Test::new(&["a"], 8);
    ["x", "y", "late"].into_iter().for_each(|name| test.submit(name, 0, whole(1)));
    assert_eq!(test.serve(0).len(), 2);
    test.pod("late", json!({}), json!({"nominatedNodeName": "a"}));
    assert_eq!(test.serve(1), ["late@a"]);
}

#[test]
fn a_large_pod_is_not_starved_by_small_ones() {
    let mut test = Test::new(&["a"], 2);
    [("one", 1), ("two", 1), ("large", 2)].into_iter().for_each(|(name, gpus)| test.submit(name, 0, whole(gpus)));
    assert_eq!(test.serve(0).len(), 2);
    assert!(test.after(30).is_empty(), "a GPU that a claim has whole gets no holder");
    test.finish("one");
    assert!(matches!(&test.after(0)[..], [Action::SyncHolder(_)]));
    test.submit("small", 0, whole(1));
    assert!(test.serve(1).is_empty() && test.review("scheduler", false, true).is_err());
    test.finish("two");
    assert_eq!(test.serve(1), ["large@a"]);
}

#[test]
fn a_share_needs_a_holder_until_it_ends() {
    let mut test = Test::new(&["a"], 1);
    let gpu = GpuKey { node: "a".into(), gpu: GPU.into() };
    test.submit("p", 0, share(json!({"memory": "1Gi"}), &[]));
    assert!(matches!(&test.after(0)[0], Action::Serve { holders, .. } if *holders == [gpu.clone()]));
    test.world.set_holder(&gpu, Some(true));
    test.finish("p");
    assert!(matches!(&test.after(0)[..], [Action::SyncHolder(_)]) && !test.world.holder(&gpu).0);
}

#[test]
fn a_silent_node_is_avoided_and_an_unused_allocation_collected() {
    let mut test = Test::new(&["a", "b"], 1);
    test.put::<Lease>("a.plugin", json!({"spec": {"holderIdentity": "a", "renewTime": "2026-01-01T00:00:00.000000Z"}}));
    test.submit("p", 0, whole(1));
    assert_eq!(test.serve(30), ["p@b"]);
    Pod::remove(&mut test.world, &Key::new("ns", "p"), test.now);
    assert!(matches!(&test.after(10)[..], [Action::Deallocate(_)]));
}

#[test]
fn a_translated_pod_keeps_its_gate_until_its_quota_has_room() {
    let mut test = Test::new(&["a"], 8);
    let scope = json!({"matchExpressions": [{"scopeName": "PriorityClass", "operator": "NotIn", "values": ["free"]}]});
    test.put::<ResourceQuota>(
        "gpus",
        json!({"spec": {"hard": {"requests.nvidia.com/gpu": "1"}, "scopeSelector": scope}}),
    );
    for (name, class) in [("first", ""), ("second", ""), ("exempt", "free")] {
        test.put::<ResourceClaim>(name, json!({"spec": {"devices": whole(1)}}));
        let claims = json!([{"name": "gpu", "resourceClaimTemplateName": "tessera-translated.gpu.x1"}]);
        let spec = json!({"containers": [], "resourceClaims": claims, "schedulingGates": [{"name": GATE}], "priorityClassName": class});
        test.put::<Pod>(
            name,
            json!({"spec": spec, "status": {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": name}]}}),
        );
    }
    assert_eq!(test.serve(0), ["first@a", "exempt@a"]);
    assert!(
        test.world
            .take_notice()
            .unwrap()
            .message
            .contains("quota gpus: it asks for 1 of requests.nvidia.com/gpu, and 1 of 1")
    );
    assert!(!test.after(100).iter().any(|it| matches!(it, Action::Serve { pod, .. } if pod.key.name() == "second")));
    test.finish("first");
    assert_eq!(test.serve(1), ["second@a"]);
}

#[test]
fn with_no_gpu_node_a_memory_quota_lets_in_one_percentage() {
    let mut test = Test::new(&[], 0);
    test.put::<ResourceQuota>("memory", json!({"spec": {"hard": {"limits.nvidia.com/gpumem": "50000"}}}));
    let half = Ask { kind: Kind::Share(Memory::BasisPoints(5000), 0), count: 1 };
    let claims = json!([{"name": "gpu", "resourceClaimTemplateName": half.template_name()}]);
    let pods = ["first", "second"].map(|name| {
        let spec = json!({"containers": [], "resourceClaims": claims, "schedulingGates": [{"name": GATE}]});
        Key::of(&test.put::<Pod>(name, json!({"spec": spec})).metadata)
    });
    let quotas = &mut test.world.quotas;
    assert_eq!(quotas.admit(&pods[0], || 0), Ok(()));
    assert!(quotas.admit(&pods[1], || 0).unwrap_err().contains("once there is a GPU node"));
    assert!(quotas.admit(&pods[1], || 80000).unwrap_err().contains("40000 of 50000"));
    assert_eq!(quotas.admit(&pods[1], || 40000), Ok(()));
}
