//! The scheduler with no cluster: every write succeeds at once, and every allocated pod is bound and runs.

pub mod jobs;
mod objects;

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::api::storage::v1::{CSIDriver, CSINode, StorageClass, VolumeAttachment};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tessera_allocator::requests::standard_classes;
use tessera_api::fixtures::h100_node;
use tessera_api::gpunode::GpuNode;
use tessera_api::slices::{Layout, pool};
use tessera_scheduler::{
    ClaimWrite, Effect, GpuKey, Holder, Key, Observed, Outcome, ReservationRecord, Scheduler, Serve, Settings, Turn,
    Ungate, WriteOutcome,
};

use self::objects::{NAMESPACE, Stage};
use super::mix::storage::{self, Storage, VolumeClaim};
use super::mix::{Replica, number_of, zone_of};
use crate::cluster::NAMESPACE as OWN_NAMESPACE;

/// The time spent inside the scheduler. Making the objects that it is shown is in neither figure.
#[derive(Clone, Copy, Default)]
pub struct Spent {
    /// In `schedule_one`.
    pub deciding: Duration,
    /// In that and in `observe`, `forget`, `reconcile` and `complete`.
    pub in_all: Duration,
}

pub struct Rig {
    scheduler: Scheduler,
    /// By node.
    zones: HashMap<String, &'static str>,
    /// By number.
    waiting: HashMap<usize, Replica>,
    version: u64,
    pub now: Instant,
    pub spent: Spent,
}

fn node_name(number: u32) -> String {
    format!("gpu-node-{number:04}.example.com")
}

impl Rig {
    /// A fleet of nodes with eight H100s and 192 CPUs, on a cluster with no feature gate.
    pub fn new(nodes: u32, settings: Settings) -> Result<Rig> {
        let mut rig = Rig {
            scheduler: Scheduler::new(settings),
            zones: HashMap::new(),
            waiting: HashMap::new(),
            version: 0,
            now: Instant::now(),
            spent: Spent::default(),
        };
        rig.show::<Namespace>(json!({"metadata": {"name": NAMESPACE}}))?;
        for class in &standard_classes() {
            rig.observe(class);
        }
        for class in storage::classes() {
            rig.show::<StorageClass>(class)?;
        }
        for driver in storage::drivers() {
            rig.show::<CSIDriver>(driver)?;
        }
        for number in 0..nodes {
            rig.add_node(number, 8)?;
        }
        rig.scheduler.lead(rig.now);
        Ok(rig)
    }

    fn add_node(&mut self, number: u32, gpus: u32) -> Result<()> {
        let name = node_name(number);
        let node: Node = self.stamp(objects::node(&name, zone_of(number)))?;
        let status = h100_node(&name, gpus);
        for slice in &pool(&node, &status, Layout::Plain, false, &BTreeSet::new()) {
            self.observe(slice);
        }
        self.observe(&node);
        self.observe(&GpuNode { status: Some(status), ..GpuNode::new(&name, Default::default()) });
        self.show::<CSINode>(storage::csi_node(&name))?;
        self.zones.insert(name, zone_of(number));
        Ok(())
    }

    fn call<T>(&mut self, call: impl FnOnce(&mut Scheduler, Instant) -> T) -> T {
        let start = Instant::now();
        let result = call(&mut self.scheduler, self.now);
        self.spent.in_all += start.elapsed();
        result
    }

    fn observe<K: Observed>(&mut self, object: &K) {
        self.call(|scheduler, now| scheduler.observe(object, now));
    }

    fn forget<K: Observed>(&mut self, namespace: &str, name: &str) {
        let key = Key::new(namespace, name);
        self.call(|scheduler, now| scheduler.forget::<K>(&key, now));
    }

    fn complete(&mut self, outcome: Outcome) {
        self.call(|scheduler, now| scheduler.complete(outcome, now));
    }

    /// Gives an object the next version.
    fn stamp<K: DeserializeOwned>(&mut self, mut object: Value) -> Result<K> {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        Ok(serde_json::from_value(object)?)
    }

    fn show<K: Observed + DeserializeOwned>(&mut self, object: Value) -> Result<()> {
        let object: K = self.stamp(object)?;
        self.observe(&object);
        Ok(())
    }

    fn bind_volume(&mut self, claim: &VolumeClaim) -> Result<()> {
        self.show::<PersistentVolume>(objects::bound_volume(claim))?;
        self.show::<PersistentVolumeClaim>(objects::bound_volume_claim(claim))
    }

    pub fn submit(&mut self, pod: Replica) -> Result<()> {
        match pod.new_volume_claim() {
            Some(claim) if claim.storage == Storage::NewDisk => {
                self.show::<PersistentVolumeClaim>(objects::volume_claim(&claim))?;
            }
            Some(claim) => self.bind_volume(&claim)?,
            None => {}
        }
        self.show::<ResourceClaim>(objects::claim(&pod))?;
        self.waiting.insert(pod.number, pod);
        self.show::<Pod>(objects::pod(&pod, Stage::Gated))
    }

    /// Removes a pod with its claim and its disk. Shared files outlive their pods.
    pub fn finish(&mut self, pod: &Replica) {
        self.waiting.remove(&pod.number);
        self.forget::<Pod>(NAMESPACE, &pod.name());
        self.forget::<ResourceClaim>(NAMESPACE, &pod.name());
        if let Some(claim) = pod.volume_claim().filter(|claim| claim.storage != Storage::SharedFiles) {
            self.forget::<VolumeAttachment>("", &claim.volume_name());
            self.forget::<PersistentVolumeClaim>(NAMESPACE, &claim.name);
            self.forget::<PersistentVolume>("", &claim.volume_name());
        }
    }

    fn show_record(&mut self, record: &ReservationRecord) {
        let mut lease = record.lease();
        lease.metadata.namespace = Some(OWN_NAMESPACE.into());
        self.observe(&lease);
    }

    fn sync_holder(&mut self, gpu: GpuKey) {
        let holder = if self.scheduler.needs_holder(&gpu) { Holder::Allocated } else { Holder::Missing };
        self.complete(Outcome::HolderChanged(gpu, holder));
    }

    /// Stores an allocation, and returns its node.
    fn write(&mut self, pod: &Replica, write: ClaimWrite) -> Result<String> {
        let allocation = json!(write.allocation);
        let node = allocation["devices"]["results"][0]["pool"].as_str().context("an empty allocation")?.to_owned();
        let claim: ResourceClaim = self.stamp(objects::allocated_claim(pod, allocation))?;
        self.complete(Outcome::Written(Box::new(write), WriteOutcome::Stored(Box::new(claim.clone()))));
        self.observe(&claim);
        Ok(node)
    }

    /// Does what kube-scheduler, the disks' driver and the kubelet would.
    fn start(&mut self, pod: &Replica, node: &str) -> Result<()> {
        if let Some(mut claim) = pod.volume_claim().filter(|claim| claim.storage != Storage::SharedFiles) {
            if claim.storage == Storage::NewDisk {
                claim.zone = Some(self.zones.get(node).with_context(|| format!("there is no node {node}"))?);
                self.bind_volume(&claim)?;
            }
            self.show::<VolumeAttachment>(objects::attachment(&claim, node))?;
        }
        self.waiting.remove(&pod.number);
        self.show::<Pod>(objects::pod(pod, Stage::Running(node)))
    }

    /// Returns the pod if it has started.
    fn serve(&mut self, serve: Serve) -> Result<Option<Replica>> {
        let number = number_of(serve.pod.key.name())?;
        let pod = *self.waiting.get(&number).with_context(|| format!("{} does not wait", serve.pod.key))?;
        for gpu in serve.holders {
            self.sync_holder(gpu);
        }
        let mut node = None;
        for write in serve.writes {
            node = Some(self.write(&pod, write)?);
        }
        let without_gate: Pod = self.stamp(objects::pod(&pod, Stage::Ungated))?;
        let ungated = if serve.ungate == Ungate::Never { None } else { Some(self.version) };
        self.complete(Outcome::Served { ticket: serve.ticket, ungated, failure: None });
        if ungated.is_some() {
            self.observe(&without_gate);
        }
        let Some(node) = node else { return Ok(None) };
        self.start(&pod, &node)?;
        Ok(Some(pod))
    }

    fn decide(&mut self) {
        let before = self.spent.in_all;
        self.call(|scheduler, now| while scheduler.schedule_one(now) != Turn::Idle {});
        self.spent.deciding += self.spent.in_all - before;
    }

    /// Empties the scheduler's queue of events, which nothing here writes.
    fn discard_events(&mut self) {
        while self.scheduler.take_event().is_some() {}
    }

    /// Decides until nothing is left to do, and returns the pods that have started.
    pub fn settle(&mut self) -> Result<Vec<Replica>> {
        let mut started = Vec::new();
        loop {
            self.call(Scheduler::reconcile);
            self.decide();
            let effects = self.scheduler.take_effects();
            if effects.is_empty() {
                self.discard_events();
                return Ok(started);
            }
            for effect in effects {
                match effect {
                    Effect::Serve(serve) => started.extend(self.serve(serve)?),
                    Effect::SyncHolder(gpu) => self.sync_holder(gpu),
                    Effect::CreateRecord(record) => self.show_record(&record),
                    Effect::DeleteRecord(name) => self.forget::<Lease>(OWN_NAMESPACE, &name),
                    other => bail!("the scheduler wanted {other:?}"),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::mix::{self, Mix};

    #[test]
    fn every_realistic_pod_starts_where_there_is_room() -> Result<()> {
        let mut rig = Rig::new(24, Settings::new(OWN_NAMESPACE))?;
        let pods = mix::fill(Mix::Realistic, 4, 1);
        let mut started = 0;
        for pod in &pods {
            rig.submit(*pod)?;
            started += rig.settle()?.len();
        }
        assert_eq!(started, pods.len());
        Ok(())
    }
}
