//! A leading scheduler, and an API server whose watches are never behind.

use std::any::TypeId;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use k8s_openapi::ClusterResourceScope;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use k8s_openapi::jiff::Timestamp;
use kube::Resource;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tessera_allocator::requests::standard_classes;
use tessera_api::fixtures::h100_node;
use tessera_api::gpubudget::GpuBudget;
use tessera_api::gpunode::{GpuNode, GpuNodeStatus};
use tessera_api::names::{ANNOTATION_GANG_EVICTED, ANNOTATION_GANG_STARTED, CONTROLLER, DRIVER, GATE, LABEL_HOLDER};
use tessera_api::slices::{Layout, pool};
use tessera_scheduler::{
    Effect, Examination, Failure, Force, GpuKey, Key, Observed, Obstacle, Outcome, QueuedEvent, Scheduler, Serve,
    Settings, Turn, Ungate, WriteOutcome, Writer,
};

use crate::objects::{HOST, annotated, ending, merged};

pub const NAMESPACE: &str = "ns";
pub const OWN_NAMESPACE: &str = "own";
pub const NOBODY: [&str; 0] = [];
/// A scheduler that takes more turns than this at one instant is taken to loop.
const MAX_TURNS: usize = 20_000;

pub trait Kind: Observed + Resource<Scope: 'static> + DeserializeOwned + 'static {}
impl<K: Observed + Resource<Scope: 'static> + DeserializeOwned + 'static> Kind for K {}

/// What a pod is told about waiting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Waiting {
    Helps,
    HelpsOnlyIf,
    IsInVain,
}

pub struct Cluster {
    pub scheduler: Scheduler,
    pub now: Instant,
    /// How many turns pods have had.
    pub turns: usize,
    /// The effects that have been performed.
    pub performed: Vec<Effect>,
    /// While this is set, it is the answer to every write of an allocation.
    pub refusal: Option<&'static str>,
    version: u64,
    objects: BTreeMap<(TypeId, Key), Value>,
    events: Vec<QueuedEvent>,
}

/// A name may start with a namespace and a slash.
pub fn key<K: Kind>(name: &str) -> Key {
    let is_cluster_scoped = TypeId::of::<K::Scope>() == TypeId::of::<ClusterResourceScope>();
    let (namespace, name) = name.split_once('/').unwrap_or((if is_cluster_scoped { "" } else { NAMESPACE }, name));
    Key::new(namespace, name)
}

pub fn parse<K: DeserializeOwned>(object: Value) -> K {
    serde_json::from_value(object).expect("a valid object")
}

/// Objects.
impl Cluster {
    /// Nodes with 8 CPUs and `gpus` H100s each.
    pub fn new(nodes: &[&str], gpus: u32) -> Cluster {
        Cluster::with_settings(nodes, gpus, Settings::new(OWN_NAMESPACE))
    }

    pub fn with_settings(nodes: &[&str], gpus: u32, settings: Settings) -> Cluster {
        let mut cluster = Cluster {
            scheduler: Scheduler::new(settings),
            now: Instant::now(),
            turns: 0,
            performed: Vec::new(),
            refusal: None,
            version: 0,
            objects: BTreeMap::new(),
            events: Vec::new(),
        };
        for class in standard_classes() {
            cluster.scheduler.observe(&class, cluster.now);
        }
        for name in nodes {
            cluster.add_gpu_node(name, &h100_node(name, gpus));
        }
        cluster.scheduler.lead(cluster.now);
        cluster
    }

    pub fn add_node(&mut self, name: &str) -> Node {
        let allocatable = json!({"cpu": "8", "memory": "64Gi", "pods": "99", "ephemeral-storage": "100Gi"});
        self.put(name, json!({"metadata": {"labels": {HOST: name}}, "status": {"allocatable": allocatable}}))
    }

    pub fn add_gpu_node(&mut self, name: &str, status: &GpuNodeStatus) {
        let node = self.add_node(name);
        self.put::<GpuNode>(name, json!({"spec": {}, "status": status}));
        for slice in pool(&node, status, Layout::Plain, false, &BTreeSet::new()) {
            self.scheduler.observe(&slice, self.now);
        }
    }

    pub fn label_node(&mut self, name: &str, label: &str, value: &str) {
        self.patch::<Node>(name, json!({"metadata": {"labels": {label: value}}}));
    }

    /// Creates or replaces an object. Its UID is its name, and it is younger than all that came before.
    pub fn put<K: Kind>(&mut self, name: &str, object: Value) -> K {
        let key = key::<K>(name);
        self.version += 1;
        let created = Timestamp::from_second(self.version as i64).expect("a time in range");
        let namespace = Some(key.namespace()).filter(|namespace| !namespace.is_empty());
        let metadata = json!({
            "name": key.name(), "namespace": namespace, "uid": key.name(), "creationTimestamp": created.to_string(),
        });
        let mut object = merged([json!({"metadata": metadata}), object]);
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        self.objects.insert((TypeId::of::<K>(), key), object.clone());
        let object = parse(object);
        self.scheduler.observe(&object, self.now);
        object
    }

    pub fn get<K: Kind>(&self, name: &str) -> &Value {
        self.objects.get(&(TypeId::of::<K>(), key::<K>(name))).unwrap_or_else(|| panic!("there is no {name}"))
    }

    pub fn all<K: Kind>(&self) -> Vec<K> {
        let of_kind = self.objects.iter().filter(|((kind, _), _)| *kind == TypeId::of::<K>());
        of_kind.map(|(_, object)| parse(object.clone())).collect()
    }

    /// Applies a JSON merge patch.
    pub fn patch<K: Kind>(&mut self, name: &str, patch: Value) -> K {
        self.put(name, merged([self.get::<K>(name).clone(), patch]))
    }

    pub fn delete<K: Kind>(&mut self, name: &str) {
        self.objects.remove(&(TypeId::of::<K>(), key::<K>(name)));
        self.scheduler.forget::<K>(&key::<K>(name), self.now);
    }
}

/// Pods. Each has a claim of its own name.
impl Cluster {
    /// A gated pod without its claim. `parts` are merged into it.
    pub fn create_pod(&mut self, name: &str, parts: &[Value]) {
        let spec = json!({
            "containers": [{"name": "main"}],
            "resourceClaims": [{"name": "gpu", "resourceClaimName": key::<Pod>(name).name()}],
            "schedulingGates": [{"name": GATE}],
        });
        self.put::<Pod>(name, merged([json!({"spec": spec})].into_iter().chain(parts.iter().cloned())));
    }

    pub fn create_claim(&mut self, name: &str, devices: Value) {
        self.put::<ResourceClaim>(name, json!({"spec": {"devices": devices}}));
    }

    pub fn submit(&mut self, name: &str, devices: Value, parts: &[Value]) {
        self.create_claim(name, devices);
        self.create_pod(name, parts);
    }

    /// Submits a pod that must fit, binds it, and returns its node.
    #[track_caller]
    pub fn start(&mut self, name: &str, devices: Value, parts: &[Value]) -> String {
        self.submit(name, devices, parts);
        self.settle();
        self.bind(name)
    }

    /// A running pod that has no claim.
    pub fn start_without_gpu(&mut self, name: &str, node: &str, parts: &[Value]) {
        let spec = json!({"nodeName": node, "containers": [{"name": "main"}]});
        let pod = json!({"spec": spec, "status": {"phase": "Running"}});
        self.put::<Pod>(name, merged([pod].into_iter().chain(parts.iter().cloned())));
    }

    /// Does what kube-scheduler and the kubelet do with an allocated pod, and returns its node.
    #[track_caller]
    pub fn bind(&mut self, name: &str) -> String {
        let Some(node) = self.node_of(name) else { panic!("{name} is not allocated: {}", self.last_message(name)) };
        let consumer = json!({"resource": "pods", "name": key::<Pod>(name).name(), "uid": key::<Pod>(name).name()});
        self.patch::<ResourceClaim>(name, json!({"status": {"reservedFor": [consumer]}}));
        let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
        self.patch::<Pod>(name, json!({"spec": {"nodeName": node}, "status": status}));
        // The event of its allocation waits behind all others, so it would otherwise be the last.
        self.events(name);
        node
    }

    pub fn finish(&mut self, name: &str) {
        self.delete::<Pod>(name);
        self.delete::<ResourceClaim>(name);
    }

    pub fn erase_allocation(&mut self, name: &str) {
        self.patch::<ResourceClaim>(name, json!({"status": null}));
    }

    fn results(&self, name: &str) -> &[Value] {
        let results = &self.get::<ResourceClaim>(name)["status"]["allocation"]["devices"]["results"];
        results.as_array().map_or(&[], Vec::as_slice)
    }

    pub fn node_of(&self, name: &str) -> Option<String> {
        Some(self.results(name).first()?["pool"].as_str()?.into())
    }

    pub fn devices_of(&self, name: &str) -> Vec<String> {
        self.results(name).iter().filter_map(|result| Some(result["device"].as_str()?.into())).collect()
    }

    pub fn is_gated(&self, name: &str) -> bool {
        self.get::<Pod>(name)["spec"]["schedulingGates"].is_array()
    }

    /// The webhook's verdict on a write that gives a device to the claim, and reserves that for its pod.
    pub fn review(&self, name: &str, (node, device): (&str, &str), writer: Writer, force: Force) -> Result<(), String> {
        let results = json!([{"request": "gpu", "driver": DRIVER, "pool": node, "device": device}]);
        let claim = parse(json!({
            "metadata": {"name": name, "namespace": NAMESPACE, "uid": name},
            "status": {
                "allocation": {"devices": {"results": results}},
                "reservedFor": [{"resource": "pods", "name": name, "uid": name}],
            },
        }));
        self.scheduler.admission().review(&claim, self.version, writer, force, self.now)
    }
}

/// Time, turns and effects.
impl Cluster {
    /// Moves the clock, gives all turns that are due, and returns the effects without performing them.
    pub fn plan(&mut self, seconds: u64) -> Vec<Effect> {
        self.now += Duration::from_secs(seconds);
        self.scheduler.reconcile(self.now);
        let last_turn = self.turns + MAX_TURNS;
        while self.scheduler.schedule_one(self.now) != Turn::Idle {
            self.turns += 1;
            assert!(self.turns < last_turn, "the scheduler does not come to rest");
        }
        self.scheduler.reconcile(self.now);
        self.scheduler.take_effects()
    }

    /// Plans and performs until nothing is left to do, and returns the allocations as `claim@node`. No time passes, so
    /// a pod that is allocated here was woken by a change and not by its timer.
    pub fn settle(&mut self) -> Vec<String> {
        let mut placed = Vec::new();
        for _ in 0..MAX_TURNS {
            let effects = self.plan(0);
            if effects.is_empty() {
                return placed;
            }
            placed.extend(self.perform(effects));
        }
        panic!("the effects do not end");
    }

    /// Forgets all that only the leader knows, as a new one would.
    pub fn fail_over(&mut self) {
        self.scheduler.stand_down();
        self.scheduler.lead(self.now);
    }

    /// Lets time pass, and settles four times a second.
    pub fn run(&mut self, seconds: u64) -> Vec<String> {
        let mut placed = self.settle();
        for _ in 0..4 * seconds {
            self.now += Duration::from_millis(250);
            placed.extend(self.settle());
        }
        placed
    }

    pub fn perform(&mut self, effects: Vec<Effect>) -> Vec<String> {
        let mut placed = Vec::new();
        for effect in effects {
            match &effect {
                Effect::Serve(serve) => placed.extend(self.serve(serve)),
                Effect::SyncHolder(gpu) => self.sync_holder(gpu),
                Effect::Deallocate(claim) => self.erase_allocation(&claim.key.to_string()),
                Effect::Unreserve(claim) => {
                    self.patch::<ResourceClaim>(&claim.key.to_string(), json!({"status": {"reservedFor": null}}));
                }
                Effect::EvictTogether(evictions) => {
                    for pod in &evictions.marks {
                        self.patch::<Pod>(&pod.key.to_string(), annotated(ANNOTATION_GANG_EVICTED, &pod.uid));
                    }
                    for victim in &evictions.victims {
                        self.patch::<Pod>(&victim.key.to_string(), ending());
                    }
                }
                Effect::WriteBudgetStatus(name, status) => {
                    self.patch::<GpuBudget>(name, json!({"status": status}));
                }
                Effect::CreateTemplate(key, _) => {
                    self.put::<ResourceClaimTemplate>(&key.to_string(), json!({"spec": {"spec": {}}}));
                }
                Effect::CreateRecord(record) => {
                    self.put::<Lease>(&format!("{OWN_NAMESPACE}/{}", record.name), json!(record.lease()));
                }
                Effect::DeleteRecord(name) => self.delete::<Lease>(&format!("{OWN_NAMESPACE}/{name}")),
                _ => {}
            }
            self.performed.push(effect);
        }
        placed
    }

    fn sync_holder(&mut self, gpu: &GpuKey) {
        let name = format!("{OWN_NAMESPACE}/{}.{}", gpu.node, gpu.gpu);
        if self.scheduler.needs_holder(gpu) {
            let metadata = json!({"labels": {LABEL_HOLDER: gpu.gpu}, "annotations": {LABEL_HOLDER: gpu.node}});
            self.put::<ResourceClaim>(&name, json!({"metadata": metadata, "status": {"allocation": {}}}));
        } else {
            self.delete::<ResourceClaim>(&name);
        }
    }

    fn serve(&mut self, serve: &Serve) -> Vec<String> {
        let refusal = if serve.writes.is_empty() { None } else { self.refusal };
        let mut placed = Vec::new();
        if refusal.is_none() {
            for gpu in &serve.holders {
                self.sync_holder(gpu);
            }
            for write in &serve.writes {
                let name = write.claim.key.to_string();
                let pod = write.reserve_for.as_ref();
                let consumers = pod.map(|pod| json!([{"resource": "pods", "name": pod.key.name(), "uid": *pod.uid}]));
                let patch = json!({
                    "metadata": {"managedFields": [{"manager": CONTROLLER, "subresource": "status"}]},
                    "status": {"allocation": write.allocation, "reservedFor": consumers},
                });
                let stored = WriteOutcome::Stored(Box::new(self.patch(&name, patch)));
                self.scheduler.complete(Outcome::Written(Box::new(write.clone()), stored), self.now);
                placed.push(format!("{}@{}", write.claim.key.name(), self.node_of(&name).unwrap_or_default()));
            }
        }
        let mut ungated = None;
        if serve.ungate == Ungate::Always || (serve.ungate == Ungate::AfterWrites && refusal.is_none()) {
            let mut parts = vec![json!({"spec": {"schedulingGates": null}})];
            let required = |pin| json!({"requiredDuringSchedulingIgnoredDuringExecution": pin});
            parts.extend(serve.pin.iter().map(|pin| json!({"spec": {"affinity": {"nodeAffinity": required(pin)}}})));
            if serve.starts_gang {
                parts.push(annotated(ANNOTATION_GANG_STARTED, &serve.pod.uid));
            }
            let name = serve.pod.key.to_string();
            self.put::<Pod>(&name, merged([self.get::<Pod>(&name).clone()].into_iter().chain(parts)));
            ungated = Some(self.version);
        }
        let failure = refusal.map(|answer| Failure::Refused(answer.into()));
        self.scheduler.complete(Outcome::Served { ticket: serve.ticket, ungated, failure }, self.now);
        placed
    }

    /// The names of the pods whose eviction has been asked for, in order and each once.
    pub fn evicted(&self) -> Vec<&str> {
        let pods = self.performed.iter().flat_map(|effect| match effect {
            Effect::Evict(pod) => std::slice::from_ref(pod),
            Effect::EvictTogether(evictions) => &evictions.victims,
            _ => &[],
        });
        BTreeSet::from_iter(pods.map(|pod| pod.key.name())).into_iter().collect()
    }

    /// The `Serve`s that have been performed for a pod.
    pub fn serves(&self, name: &str) -> Vec<&Serve> {
        let all = self.performed.iter().filter_map(|effect| match effect {
            Effect::Serve(serve) => Some(serve),
            _ => None,
        });
        all.filter(|serve| serve.pod.key == key::<Pod>(name)).collect()
    }
}

/// What pods are told.
impl Cluster {
    /// Writes the events that are due, and returns all that a pod has had.
    pub fn events(&mut self, name: &str) -> Vec<QueuedEvent> {
        self.events.extend(std::iter::from_fn(|| self.scheduler.take_event()));
        self.events.iter().filter(|event| event.pod_event.pod.name == key::<Pod>(name).name()).cloned().collect()
    }

    #[track_caller]
    pub fn last_event(&mut self, name: &str) -> QueuedEvent {
        let Some(event) = self.events(name).pop() else { panic!("{name} was told nothing") };
        event
    }

    #[track_caller]
    pub fn last_message(&mut self, name: &str) -> String {
        self.last_event(name).pod_event.message
    }

    /// Checks that the pod is not allocated, and what its last event says.
    #[track_caller]
    pub fn assert_explained(&mut self, name: &str, obstacle: Obstacle, waiting: Waiting, words: &str) {
        assert_eq!(self.node_of(name), None, "{name} is allocated");
        let pod_event = self.last_event(name).pod_event;
        let message = pod_event.message;
        let outlook = match waiting {
            Waiting::Helps => "Waiting can help",
            Waiting::HelpsOnlyIf => "Waiting helps only if",
            Waiting::IsInVain => "Waiting will not help",
        };
        assert_eq!(pod_event.obstacle, Some(obstacle.to_string()), "{message}");
        assert!(message.contains(words), "{words:?} is not in {message:?}");
        assert!(message.contains(outlook), "{outlook:?} is not in {message:?}");
    }

    /// Settles, and checks that the pod's event and an examination of it both give this explanation.
    #[track_caller]
    pub fn assert_waits(&mut self, name: &str, obstacle: Obstacle, waiting: Waiting, words: &str) {
        self.settle();
        self.assert_explained(name, obstacle, waiting, words);
        let Examination::Waits(explanation, _) = self.scheduler.examine(&key::<Pod>(name)) else {
            panic!("an examination of {name} finds no obstacle");
        };
        let message = explanation.message;
        assert_eq!(explanation.obstacle, obstacle, "{message}");
        assert_eq!(explanation.waiting_helps, waiting == Waiting::Helps, "{message}");
        assert!(message.contains(words), "{words:?} is not in {message:?}");
    }
}
