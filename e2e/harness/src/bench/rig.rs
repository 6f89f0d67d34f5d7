//! The controller's world with no cluster: objects go in through its own watch feed, and every write succeeds at once.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim};
use kube::Resource;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::Event;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tessera_allocator::policy::Policy;
use tessera_allocator::requests::standard_classes;
use tessera_api::fixtures::h100_node;
use tessera_api::gpunode::GpuNode;
use tessera_api::slices::{Layout, pool};
use tessera_controller::settings::Rules;
use tessera_controller::watch::Feed;
use tessera_controller::world::{Action, Fate, Observed, World};

use super::mix::Kind;

pub struct Rig {
    world: World,
    feeds: HashMap<&'static str, Feed>,
    version: u64,
    pub now: Instant,
}

fn pod_name(number: usize) -> String {
    format!("training-run-{number:07}-x7k2p")
}

impl Rig {
    /// A fleet of nodes with eight H100s and 192 CPUs, on a cluster with no feature gate.
    pub fn new(nodes: u32, policy: Policy, rules: Rules) -> Result<Rig> {
        let mut rig = Rig {
            world: World::new("tessera-system".into(), rules).with_policy(policy),
            feeds: HashMap::new(),
            version: 0,
            now: Instant::now(),
        };
        standard_classes().into_iter().for_each(|class| rig.feed::<DeviceClass>(class, true));
        for name in (0..nodes).map(|number| format!("gpu-node-{number:04}.example.com")) {
            let labels = Value::from_iter((0..20).map(|label| (format!("example.com/label-{label}"), name.clone())));
            let allocatable = json!({"cpu": "192", "memory": "2Ti", "pods": "110"});
            let node: Node = serde_json::from_value(
                json!({"metadata": {"name": name, "labels": labels}, "status": {"allocatable": allocatable}}),
            )?;
            let status = h100_node(&name, 8);
            pool(&node, &status, Layout::Plain, false, &BTreeSet::new())
                .into_iter()
                .for_each(|slice| rig.feed(slice, true));
            rig.feed(node, true);
            rig.feed(GpuNode { status: Some(status), ..GpuNode::new(&name, Default::default()) }, true);
        }
        Ok(rig)
    }

    fn feed<K: Observed + Resource>(&mut self, object: K, exists: bool) {
        let event = if exists { Event::Apply } else { Event::Delete }(DeserializeGuard(Ok(object)));
        self.feeds.entry(std::any::type_name::<K>()).or_default().event(&mut self.world, event, self.now);
    }

    /// The next version of the pod with this number, or of its claim, which has the same name.
    fn object<K: DeserializeOwned>(&mut self, number: usize, mut object: Value) -> Result<K> {
        self.version += 1;
        let (uid, version) = (format!("00000000-0000-4000-8000-{number:012}"), self.version.to_string());
        object["metadata"] =
            json!({"namespace": "machine-learning", "name": pod_name(number), "uid": uid, "resourceVersion": version});
        Ok(serde_json::from_value(object)?)
    }

    fn pod(&mut self, number: usize, kind: Kind, node: Option<&str>) -> Result<Pod> {
        let mut pod = kind.pod("");
        (pod["spec"]["resourceClaims"], pod["spec"]["nodeName"]) =
            (json!([{"name": "gpu", "resourceClaimName": pod_name(number)}]), node.into());
        pod["status"]["phase"] = if node.is_some() { "Running" } else { "Pending" }.into();
        self.object(number, pod)
    }

    pub fn submit(&mut self, number: usize, kind: Kind) -> Result<()> {
        let claim: ResourceClaim = self.object(number, json!({"spec": {"devices": kind.devices()}}))?;
        let pod = self.pod(number, kind, None)?;
        self.feed(claim, true);
        self.feed(pod, true);
        Ok(())
    }

    pub fn finish(&mut self, number: usize) -> Result<()> {
        let (pod, claim): (Pod, ResourceClaim) = (self.object(number, json!({}))?, self.object(number, json!({}))?);
        self.feed(pod, false);
        self.feed(claim, false);
        Ok(())
    }

    /// Plans until nothing is left to do, and returns the numbers of the pods that were bound. `kinds` is by number.
    pub fn settle(&mut self, kinds: &[Kind]) -> Result<Vec<usize>> {
        let mut bound = Vec::new();
        loop {
            self.world.plan(self.now);
            let actions = self.world.take_actions();
            if actions.is_empty() {
                while self.world.take_notice().is_some() {}
                return Ok(bound);
            }
            for action in actions {
                match action {
                    Action::Serve { pod, writes, .. } => {
                        let number: usize = pod.uid[24..].parse()?;
                        let (write, reserved) = (
                            writes.first().context("nothing to write")?,
                            json!([{"resource": "pods", "name": "p", "uid": "u"}]),
                        );
                        let claim = self.object(
                            number,
                            json!({"status": {"allocation": write.allocation, "reservedFor": reserved}}),
                        )?;
                        self.world.settle_write(write, Fate::Stored(&claim), self.now);
                        self.world.served(&pod, None, true, self.now);
                        let node = json!(write.allocation)["devices"]["results"][0]["pool"].take();
                        let pod = self.pod(number, kinds[number], node.as_str())?;
                        self.feed(pod, true);
                        bound.push(number);
                    }
                    Action::SyncHolder(gpu) => self.world.set_holder(&gpu, self.world.holder(&gpu).0.then_some(true)),
                    other => anyhow::bail!("the controller wanted {other:?}"),
                }
            }
        }
    }
}
