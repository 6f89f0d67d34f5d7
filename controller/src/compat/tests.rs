//! The facade still allocates, reviews, settles and tells. The decisions themselves are tested in the scheduler's
//! crate.

use std::collections::BTreeSet;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Resource;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::Event;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tessera_allocator::requests::{share, standard_classes, whole};
use tessera_api::fixtures::h100_node;
use tessera_api::gpunode::GpuNode;
use tessera_api::names::{CONTROLLER, DRIVER};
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
        let mut world = World::new("own".into(), Rules::default());
        let now = Instant::now();
        for class in standard_classes() {
            class.apply(&mut world, Key::of(&class.metadata), now);
        }
        let mut test = Test { world: world.with_policy(Policy::Tessera), now, version: 0 };
        for name in nodes {
            let node: Node = test.put(name, json!({"status": {"allocatable": {"cpu": "8", "pods": "99"}}}));
            test.put::<GpuNode>(name, json!({"spec": {}, "status": h100_node(name, gpus)}));
            for slice in pool(&node, &h100_node(name, gpus), Layout::Plain, false, &BTreeSet::new()) {
                slice.apply(&mut test.world, Key::of(&slice.metadata), now);
            }
        }
        test
    }

    fn object<K: DeserializeOwned>(&mut self, name: &str, mut object: Value) -> K {
        self.version += 1;
        let metadata = &mut object["metadata"];
        metadata["name"] = name.into();
        metadata["namespace"] = "ns".into();
        metadata["uid"] = name.into();
        metadata["resourceVersion"] = self.version.to_string().into();
        serde_json::from_value(object).unwrap()
    }

    fn put<K: Observed + Resource + DeserializeOwned>(&mut self, name: &str, object: Value) -> K {
        let object: K = self.object(name, object);
        object.apply(&mut self.world, Key::of(object.meta()), self.now);
        object
    }

    fn submit(&mut self, name: &str, priority: i32, devices: Value) {
        self.put::<ResourceClaim>(name, json!({"spec": {"devices": devices}}));
        let spec = json!({
            "priority": priority,
            "containers": [{"name": "c", "resources": {"requests": {"cpu": "3"}}}],
            "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
        });
        self.put::<Pod>(name, json!({"spec": spec}));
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
                let allocation = json!(write.allocation);
                let stored = json!({"metadata": {"managedFields": managers}, "status": {"allocation": allocation}});
                let stored = self.object(write.claim.key.name(), stored);
                self.world.settle_write(write, Fate::Stored(&stored), self.now);
                let node = allocation["devices"]["results"][0]["pool"].as_str().unwrap();
                placed.push(format!("{}@{node}", pod.key.name()));
            }
            self.world.served(&pod, None, true, self.now);
        }
        placed
    }

    /// A write that gives the first GPU of node `a` to the claim.
    fn review(&mut self, name: &str, by_controller: bool, binding: bool) -> Result<(), String> {
        let results = json!([{"request": "gpu", "driver": DRIVER, "pool": "a", "device": GPU}]);
        let based_on = self.version;
        let claim = self.object(name, json!({"status": {"allocation": {"devices": {"results": results}}}}));
        self.world.review(&claim, based_on, by_controller, binding, self.now)
    }
}

#[test]
fn pods_are_served_by_priority_and_the_rest_are_told_why_they_wait() {
    let mut test = Test::new(&["a"], 8);
    for (name, priority) in [("old", 0), ("young", 0), ("urgent", 9)] {
        test.submit(name, priority, whole(1));
    }
    assert_eq!(test.serve(0), ["urgent@a", "old@a"]);
    assert!(!test.world.is_busy());
    assert_eq!(test.world.waiting(test.now)[&Reason::NoCpuOrMemory].0, 1);
    let events = Vec::from_iter(std::iter::from_fn(|| test.world.take_notice()));
    let reasons = Vec::from_iter(events.iter().map(|event| (event.pod.name.as_str(), event.reason)));
    assert_eq!(reasons, [("young", "GpuPending"), ("urgent", "GpuAllocated"), ("old", "GpuAllocated")]);
}

#[test]
fn an_approval_holds_the_device_until_a_later_version_settles_it() {
    let mut test = Test::new(&["a"], 1);
    assert_eq!(test.review("dry-run", false, false), Ok(()));
    assert_eq!(test.review("theirs", false, true), Ok(()));
    assert_eq!(test.review("second", false, true), Err(format!("{GPU} on a is taken")));
    test.submit("ours", 0, whole(1));
    assert!(matches!(&test.after(20)[..], [Action::Fence(claim)] if claim.key.name() == "theirs"));
    test.put::<ResourceClaim>("theirs", json!({}));
    assert_eq!(test.serve(0), ["ours@a"]);
}

#[test]
fn only_the_planned_write_of_a_controller_passes() {
    let mut test = Test::new(&["a"], 1);
    assert!(test.review("stale", true, true).is_err());
    test.submit("planned", 0, whole(1));
    test.after(0);
    assert_eq!(test.review("planned", true, true), Ok(()));
    assert!(test.review("planned", true, false).is_err());
}

#[test]
fn a_write_with_no_answer_keeps_its_device_though_it_is_settled_again() {
    let mut test = Test::new(&["a"], 1);
    test.submit("first", 0, whole(1));
    let Some(Action::Serve { pod, writes, .. }) = test.after(0).pop() else { panic!("nothing was served") };
    test.world.settle_write(&writes[0], Fate::Unknown(writes[0].claim.number), test.now);
    test.world.settle_write(&writes[0], Fate::Failed, test.now);
    test.world.served(&pod, None, false, test.now);
    test.submit("second", 9, whole(1));
    assert_eq!(test.serve(1), [""; 0]);
    test.world.settle_gone(&writes[0].claim, test.now);
    assert_eq!(test.serve(1), ["second@a"]);
}

#[test]
fn a_share_needs_a_holder() {
    let mut test = Test::new(&["a"], 1);
    let gpu = GpuKey { node: "a".into(), gpu: GPU.into() };
    test.submit("p", 0, share(json!({"memory": "1Gi"}), &[]));
    assert!(matches!(&test.after(0)[0], Action::Serve { holders, .. } if *holders == [gpu.clone()]));
    assert_eq!(test.world.holder(&gpu), (true, None));
    test.world.set_holder(&gpu, Some(true));
    assert_eq!(test.world.holder(&gpu), (true, Some(true)));
}

#[test]
fn a_fed_lease_is_a_heartbeat_until_a_listing_lacks_it() {
    let mut test = Test::new(&["a"], 1);
    let mut feed = Feed::default();
    let lease = json!({"spec": {"holderIdentity": "a", "renewTime": "2026-01-01T00:00:00.000000Z"}});
    let lease: DeserializeGuard<Lease> = test.object("a.plugin", lease);
    assert!(!feed.event(&mut test.world, Event::Apply(lease), test.now));
    test.after(30);
    assert!(!test.world.node_reports()[0].online);
    feed.event::<Lease>(&mut test.world, Event::Init, test.now);
    assert!(feed.event::<Lease>(&mut test.world, Event::InitDone, test.now));
    test.after(0);
    assert!(test.world.node_reports()[0].online);
}
