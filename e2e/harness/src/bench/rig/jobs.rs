//! The rig for jobs of whole GPUs, which may be gangs, belong to teams and be evicted.

mod loans;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tessera_allocator::requests::whole;
use tessera_api::gpubudget::GpuBudget;
use tessera_api::names::{ANNOTATION_GANG_SIZE, CLAIM_FINALIZER, CONTROLLER, GATE, LABEL_GANG};
use tessera_scheduler::{Effect, Key, MinimumRun, Outcome, Scheduler, Serve, Settings, Ungate, WriteOutcome};

use super::{OWN_NAMESPACE, Rig, Spent, node_name, objects};
use crate::bench::mix::zone_of;

const GPUS_PER_NODE: u32 = 8;
/// The chart's default.
const MINIMUM_RUN_SECONDS: u32 = 30;
/// EKS's labels, and how many nodes of one zone share a value.
const NETWORK: [(&str, u32); 2] =
    [("topology.k8s.aws/network-node-layer-3", 16), ("topology.k8s.aws/network-node-layer-2", 256)];

struct Member {
    job: usize,
    pod: Value,
    claim: Value,
}

struct Job {
    pods: Vec<Key>,
    /// How many of them have no node yet.
    unbound: usize,
}

/// The jobs that something has happened to.
#[derive(Default)]
pub struct Changes {
    pub started: Vec<usize>,
    pub evicted: BTreeSet<usize>,
}

pub struct JobRig {
    rig: Rig,
    began: Instant,
    members: BTreeMap<Key, Member>,
    /// By number.
    jobs: BTreeMap<usize, Job>,
}

/// The GPUs of each pod of a job. As few pods as fit on nodes share them evenly.
fn sizes_of_pods(gpus: u32) -> Vec<u32> {
    let pods = gpus.div_ceil(GPUS_PER_NODE);
    (0..pods).map(|position| if position < gpus % pods { gpus / pods + 1 } else { gpus / pods }).collect()
}

impl JobRig {
    pub fn new(nodes: u32) -> Result<JobRig> {
        let began = Instant::now();
        let mut settings = Settings::new(OWN_NAMESPACE);
        settings.gang_placeholders = false;
        // A node reports only when something has changed.
        settings.heartbeat_limit = Duration::MAX;
        settings.minimum_run = Some(MinimumRun::new(MINIMUM_RUN_SECONDS, began, Timestamp::UNIX_EPOCH));
        let mut rig = Rig::new(nodes, settings)?;
        for number in 0..nodes {
            let zone = zone_of(number);
            let mut node = objects::node(&node_name(number), zone);
            for (label, size) in NETWORK {
                node["metadata"]["labels"][label] = format!("{zone}-{}", number / 3 / size).into();
            }
            rig.show::<Node>(node)?;
        }
        rig.now = began;
        Ok(JobRig { rig, began, members: BTreeMap::new(), jobs: BTreeMap::new() })
    }

    pub fn spent(&self) -> Spent {
        self.rig.spent
    }

    /// `elapsed` is since the beginning.
    pub fn set_time(&mut self, elapsed: Duration) {
        self.rig.now = self.began + elapsed;
    }

    fn time(&self) -> Result<String> {
        Ok(Timestamp::from_second((self.rig.now - self.began).as_secs().try_into()?)?.to_string())
    }

    /// A namespace with a budget that has no limit.
    pub fn add_team(&mut self, name: &str, guaranteed: u32) -> Result<()> {
        self.rig.show::<Namespace>(json!({"metadata": {"name": name, "labels": {"team": name}}}))?;
        let spec = json!({"namespaceSelector": {"matchLabels": {"team": name}}, "guaranteed": guaranteed});
        self.rig.show::<GpuBudget>(json!({"metadata": {"name": name}, "spec": spec}))
    }

    /// A job of more GPUs than a node has is a gang.
    pub fn submit(&mut self, job: usize, namespace: &str, gpus: u32) -> Result<()> {
        self.submit_with(job, namespace, gpus, |_| ())
    }

    fn submit_with(&mut self, job: usize, namespace: &str, gpus: u32, adjust: impl Fn(&mut Value)) -> Result<()> {
        let sizes = sizes_of_pods(gpus);
        let mut keys = Vec::new();
        for (position, size) in sizes.iter().enumerate() {
            let name = format!("job-{job}-{position}");
            let uid = format!("{name}-{}", self.rig.version);
            let metadata = json!({"name": name, "namespace": namespace, "uid": uid, "creationTimestamp": self.time()?});
            let claim = json!({"metadata": metadata, "spec": {"devices": whole(*size)}});
            let spec = json!({
                "containers": [{"name": "main", "resources": {"requests": {"cpu": (8 * size).to_string()}}}],
                "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
                "schedulingGates": [{"name": GATE}],
            });
            let mut pod = json!({"metadata": metadata, "spec": spec});
            if sizes.len() > 1 {
                pod["metadata"]["labels"] = json!({LABEL_GANG: format!("job-{job}")});
                pod["metadata"]["annotations"] = json!({ANNOTATION_GANG_SIZE: sizes.len().to_string()});
            }
            adjust(&mut pod);
            self.rig.show::<ResourceClaim>(claim.clone())?;
            self.rig.show::<Pod>(pod.clone())?;
            keys.push(Key::new(namespace, &name));
            self.members.insert(Key::new(namespace, &name), Member { job, pod, claim });
        }
        self.jobs.insert(job, Job { pods: keys, unbound: sizes.len() });
        Ok(())
    }

    /// Removes the job's pods and claims.
    pub fn remove(&mut self, job: usize) {
        let Some(job) = self.jobs.remove(&job) else { return };
        for key in job.pods {
            self.members.remove(&key);
            self.rig.forget::<Pod>(key.namespace(), key.name());
            self.rig.forget::<ResourceClaim>(key.namespace(), key.name());
        }
    }

    /// A pod is bound as soon as it has an allocation and no gate.
    fn serve(&mut self, serve: Serve, changes: &mut Changes) -> Result<()> {
        let time = self.time()?;
        let JobRig { rig, members, jobs, .. } = self;
        let member = members.get_mut(&serve.pod.key).with_context(|| format!("there is no pod {}", serve.pod.key))?;
        for gpu in serve.holders {
            rig.sync_holder(gpu);
        }
        for write in serve.writes {
            member.claim["metadata"]["finalizers"] = json!([CLAIM_FINALIZER]);
            member.claim["metadata"]["managedFields"] = json!([{"manager": CONTROLLER, "subresource": "status"}]);
            member.claim["status"] = json!({"allocation": write.allocation});
            let stored = WriteOutcome::Stored(Box::new(rig.stamp(member.claim.clone())?));
            rig.complete(Outcome::Written(Box::new(write), stored));
        }
        let mut ungated = None;
        if serve.ungate != Ungate::Never {
            member.pod["spec"]["schedulingGates"] = Value::Null;
            rig.show::<Pod>(member.pod.clone())?;
            ungated = Some(rig.version);
        }
        rig.complete(Outcome::Served { ticket: serve.ticket, ungated, failure: None });
        let node = member.claim["status"]["allocation"]["devices"]["results"][0]["pool"].clone();
        if node.is_null() || !member.pod["spec"]["schedulingGates"].is_null() {
            return Ok(());
        }
        member.claim["status"]["reservedFor"] =
            json!([{"resource": "pods", "name": serve.pod.key.name(), "uid": *serve.pod.uid}]);
        rig.show::<ResourceClaim>(member.claim.clone())?;
        member.pod["spec"]["nodeName"] = node;
        let scheduled = json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": time});
        member.pod["status"]["phase"] = "Running".into();
        member.pod["status"]["conditions"] = json!([scheduled]);
        rig.show::<Pod>(member.pod.clone())?;
        let job = jobs.get_mut(&member.job).context("a pod has no job")?;
        job.unbound -= 1;
        if job.unbound == 0 {
            changes.started.push(member.job);
        }
        Ok(())
    }

    /// The pod stays until its job is removed.
    fn evict(&mut self, pod: &Key, changes: &mut Changes) -> Result<()> {
        let time = self.time()?;
        let member = self.members.get_mut(pod).with_context(|| format!("there is no pod {pod}"))?;
        member.pod["metadata"]["deletionTimestamp"] = time.into();
        member.pod["metadata"]["deletionGracePeriodSeconds"] = 30.into();
        changes.evicted.insert(member.job);
        self.rig.show::<Pod>(member.pod.clone())
    }

    /// Decides until nothing is left to do.
    pub fn settle(&mut self) -> Result<Changes> {
        let mut changes = Changes::default();
        loop {
            self.rig.call(Scheduler::reconcile);
            self.rig.decide();
            let effects = self.rig.scheduler.take_effects();
            if effects.is_empty() {
                self.rig.discard_events();
                return Ok(changes);
            }
            for effect in effects {
                match effect {
                    Effect::Serve(serve) => self.serve(serve, &mut changes)?,
                    Effect::SyncHolder(gpu) => self.rig.sync_holder(gpu),
                    Effect::EvictTogether(evictions) => {
                        for victim in &evictions.victims {
                            self.evict(&victim.key, &mut changes)?;
                        }
                    }
                    Effect::CreateRecord(record) => self.rig.show_record(&record),
                    Effect::DeleteRecord(name) => self.rig.forget::<Lease>(OWN_NAMESPACE, &name),
                    // No decision reads a budget's status.
                    Effect::WriteBudgetStatus(..) => {}
                    other => bail!("the scheduler wanted {other:?}"),
                }
            }
        }
    }
}
