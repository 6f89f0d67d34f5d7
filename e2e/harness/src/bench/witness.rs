//! Watches for a device in two places: in two allocations, and in two containers.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use tokio::task::JoinHandle;

use crate::agreement::{Device, clash};
use crate::cluster::local::Local;
use crate::cluster::{Cluster, NAMESPACE};
use crate::workloads::devices;

const LENT: &str = "lent";
const USABLE_MIB: u32 = 81_079;
const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Findings {
    /// By UID: the last devices of every claim that was ever allocated, and of those that are now.
    ever: HashMap<String, Vec<Device>>,
    now: HashMap<String, Vec<Device>>,
    names: HashMap<String, String>,
    /// Each set of claims that containers had at one moment.
    together: BTreeSet<BTreeSet<String>>,
    /// For each allocation that overlapped another, the names of the claims that were then on its GPUs, its own included.
    pub double_allocations: Vec<BTreeSet<String>>,
    pub containers_seen: usize,
}

pub struct Witness {
    findings: Arc<Mutex<Findings>>,
    tasks: [JoinHandle<()>; 2],
}

fn lock(findings: &Mutex<Findings>) -> MutexGuard<'_, Findings> {
    findings.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Findings {
    /// One watch delivers changes in the order in which they were stored, so an overlap here did exist.
    fn event(&mut self, event: Event<ResourceClaim>) {
        match event {
            Event::Init => self.now.clear(),
            Event::Apply(claim) | Event::InitApply(claim) => {
                let own: Vec<Device> =
                    devices(&serde_json::json!(claim)).iter().map(|name| Device::named(name)).collect();
                let uid = claim.uid().unwrap_or_default();
                self.now.remove(&uid);
                self.names.insert(uid.clone(), claim.name_any());
                if !own.is_empty() {
                    // A guest is allocated beside its owner, and an ordinary pod before the guest has left. Two guests clash.
                    let is_beside = |other: &&Device| {
                        own.iter()
                            .any(|device| device.gpu == other.gpu && (device.kind == LENT) == (other.kind == LENT))
                    };
                    let on_its_gpus = self.now.values().flatten().filter(is_beside);
                    let together: Vec<Device> = on_its_gpus.chain(&own).cloned().collect();
                    let is_new = self.ever.insert(uid.clone(), own.clone()).as_ref() != Some(&own);
                    self.now.insert(uid, own.clone());
                    if is_new && clash(&together, USABLE_MIB).is_some() {
                        let involved = self.now.iter().filter(|(_, held)| held.iter().any(|other| is_beside(&other)));
                        self.double_allocations.push(involved.map(|(uid, _)| self.names[uid].clone()).collect());
                    }
                }
            }
            Event::Delete(claim) => drop(self.now.remove(&claim.uid().unwrap_or_default())),
            Event::InitDone => {}
        }
    }

    /// The devices that were in two containers at once, each with the claims that were in use on its GPU.
    ///
    /// This is asked at the end. While a container runs, the watch can still show an allocation that was taken back.
    pub fn in_two_containers(&self) -> BTreeSet<String> {
        let devices_of = |uid: &String| self.ever.get(uid).into_iter().flatten();
        let describe = |claims: &BTreeSet<String>| {
            let overlap = clash(&Vec::from_iter(claims.iter().flat_map(devices_of).cloned()), USABLE_MIB)?;
            let on_that_gpu = claims.iter().filter(|uid| devices_of(uid).any(|device| overlap.contains(&device.gpu)));
            Some(format!("{overlap}, among {:?}", BTreeSet::from_iter(on_that_gpu.map(|uid| &self.names[uid]))))
        };
        self.together.iter().filter_map(describe).collect()
    }
}

/// The claims that a process has, by the marks among its mounts.
fn claims_of(local: &Local, pid: u32) -> Vec<String> {
    let mounts = std::fs::read_to_string(local.file(&format!("/proc/{pid}/mountinfo"))).unwrap_or_default();
    mounts.split(' ').filter_map(|word| word.strip_prefix("/run/tessera/claims/")).map(String::from).collect()
}

impl Witness {
    /// `program` is how the command line of each workload's only process starts.
    pub fn start(c: &Cluster, program: &'static str) -> anyhow::Result<Witness> {
        let (findings, local) = (Arc::<Mutex<Findings>>::default(), Local::find(&c.machine)?);
        let (of_claims, of_containers) = (findings.clone(), findings.clone());
        let of_pods = watcher::Config::default().fields(&format!("metadata.namespace!={NAMESPACE}"));
        let mut events = watcher::watcher(Api::<ResourceClaim>::all(c.api.client.clone()), of_pods).boxed();
        let claims = async move {
            while let Some(event) = events.next().await {
                match event {
                    Ok(event) => lock(&of_claims).event(event),
                    Err(_) => tokio::time::sleep(LOOK_EVERY).await,
                }
            }
        };
        let containers = async move {
            let mut known: HashMap<u32, Vec<String>> = HashMap::new();
            loop {
                tokio::time::sleep(LOOK_EVERY).await;
                // Only those that two scans in a row find were certainly there at one moment.
                let (first, second) = (local.pids(program), local.pids(program));
                let mut findings = lock(&of_containers);
                known.retain(|pid, _| first.contains(pid) && second.contains(pid));
                for pid in first.into_iter().filter(|pid| second.contains(pid)) {
                    known.entry(pid).or_insert_with(|| {
                        findings.containers_seen += 1;
                        claims_of(&local, pid)
                    });
                }
                findings.together.insert(known.values().flatten().cloned().collect());
            }
        };
        Ok(Witness { findings, tasks: [c.api.runtime.spawn(claims), c.api.runtime.spawn(containers)] })
    }

    pub fn doubles_so_far(&self) -> usize {
        lock(&self.findings).double_allocations.len()
    }

    pub fn finish(self) -> Findings {
        self.tasks.iter().for_each(JoinHandle::abort);
        std::mem::take(&mut lock(&self.findings))
    }
}
