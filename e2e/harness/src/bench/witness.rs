//! Watches for a device in two places: in two allocations, and in two containers.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::agreement::{Device, clash};
use crate::cluster::local::Local;
use crate::cluster::{Cluster, NAMESPACE};
use crate::workloads::devices;

const LENT: &str = "lent";
const USABLE_MIB: u32 = 81_079;
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A leader's watch has long shown an allocation of this age, whether or not its webhook was asked about it.
const KNOWN_AFTER: Duration = Duration::from_secs(5);

struct Allocation {
    claim_name: String,
    devices: Vec<Device>,
    first_seen: Instant,
}

/// Claims are known by their UID, unless a field says otherwise.
#[derive(Default)]
pub struct Findings {
    /// The last allocation of every claim that ever had one.
    ever: HashMap<String, Allocation>,
    allocated_now: BTreeSet<String>,
    /// The new allocations of a list, which are compared once all of it has come.
    to_compare: Vec<String>,
    /// Each set of claims that containers had at one moment.
    together: BTreeSet<BTreeSet<String>>,
    /// The claims of containers that neither lend nor borrow.
    ordinary: BTreeSet<String>,
    /// For each allocation that overlapped others, the names of its claim and of those among them that were new too.
    pub double_allocations: BTreeSet<BTreeSet<String>>,
    pub containers_seen: usize,
}

pub struct Witness {
    findings: Arc<Mutex<Findings>>,
    tasks: [JoinHandle<()>; 2],
}

/// Whether the devices of these allocations cannot all be allocated.
///
/// A guest is allocated beside its owner, and an ordinary pod before the guest has left. Two guests clash.
fn overlap<'a>(allocations: impl IntoIterator<Item = &'a Allocation>) -> bool {
    let devices = allocations.into_iter().flat_map(|allocation| &allocation.devices).cloned();
    let (guests, others): (Vec<Device>, Vec<Device>) = devices.partition(|device| device.kind == LENT);
    clash(&guests, USABLE_MIB).is_some() || clash(&others, USABLE_MIB).is_some()
}

impl Findings {
    /// One watch delivers changes in the order in which they were stored, so an overlap here did exist.
    fn event(&mut self, event: Event<ResourceClaim>, now: Instant) {
        match event {
            Event::Init => self.allocated_now.clear(),
            Event::InitApply(claim) => self.note(&claim, now),
            Event::InitDone => self.compare(),
            Event::Apply(claim) => {
                self.note(&claim, now);
                self.compare();
            }
            Event::Delete(claim) => {
                self.allocated_now.remove(&claim.uid().unwrap_or_default());
            }
        }
    }

    fn note(&mut self, claim: &ResourceClaim, now: Instant) {
        let uid = claim.uid().unwrap_or_default();
        let devices = Vec::from_iter(devices(&serde_json::json!(claim)).iter().map(|name| Device::named(name)));
        if devices.is_empty() {
            self.allocated_now.remove(&uid);
            return;
        }
        if self.ever.get(&uid).is_none_or(|last| last.devices != devices) {
            self.ever.insert(uid.clone(), Allocation { claim_name: claim.name_any(), devices, first_seen: now });
            self.to_compare.push(uid.clone());
        }
        self.allocated_now.insert(uid);
    }

    /// The other allocations that leave no room for that of `uid`.
    fn in_the_way_of(&self, uid: &String) -> Vec<&Allocation> {
        let new = &self.ever[uid];
        let is_on_its_gpus = |device: &Device| new.devices.iter().any(|own| own.gpu == device.gpu);
        let others = self.allocated_now.iter().filter(|other| *other != uid).map(|other| &self.ever[other]);
        let neighbours = Vec::from_iter(others.filter(|other| other.devices.iter().any(is_on_its_gpus)));
        let each_alone = Vec::from_iter(neighbours.iter().copied().filter(|other| overlap([new, other])));
        // Shares can be too much together, although any two of them fit.
        let is_one_too_many = overlap(neighbours.iter().copied().chain([new])) && !overlap(neighbours.clone());
        if each_alone.is_empty() && is_one_too_many { neighbours } else { each_alone }
    }

    fn compare(&mut self) {
        for uid in std::mem::take(&mut self.to_compare) {
            let in_the_way = self.in_the_way_of(&uid);
            if in_the_way.is_empty() {
                continue;
            }
            let new = &self.ever[&uid];
            let recent = in_the_way.into_iter().filter(|other| new.first_seen < other.first_seen + KNOWN_AFTER);
            let names = recent.chain([new]).map(|allocation| allocation.claim_name.clone()).collect();
            self.double_allocations.insert(names);
        }
    }

    /// The devices that were in two containers at once, each with the claims that were in use on its GPU. A guest may be
    /// beside an owner, and beside nobody else.
    ///
    /// This is asked at the end. While a container runs, the watch can still show an allocation that was taken back.
    pub fn in_two_containers(&self) -> BTreeSet<String> {
        let devices_of = |uid: &String| self.ever.get(uid).into_iter().flat_map(|allocation| &allocation.devices);
        let is_guest = |uid: &&String| devices_of(uid).any(|device| device.kind == LENT);
        let clash_of =
            |uids: Vec<&String>| clash(&Vec::from_iter(uids.into_iter().flat_map(devices_of).cloned()), USABLE_MIB);
        let describe = |claims: &BTreeSet<String>| {
            let without_guests = claims.iter().filter(|uid| !is_guest(uid)).collect();
            let without_owners = claims.iter().filter(|uid| is_guest(uid) || self.ordinary.contains(*uid)).collect();
            let overlap = clash_of(without_guests).or_else(|| clash_of(without_owners))?;
            let on_that_gpu = claims.iter().filter(|uid| devices_of(uid).any(|device| overlap.contains(&device.gpu)));
            let names = BTreeSet::from_iter(on_that_gpu.map(|uid| &self.ever[uid].claim_name));
            Some(format!("{overlap}, among {names:?}"))
        };
        self.together.iter().filter_map(describe).collect()
    }
}

/// The claims that a process has, by the marks among its mounts.
fn claims_of(local: &Local, pid: u32) -> Vec<String> {
    let mounts = std::fs::read_to_string(local.file(&format!("/proc/{pid}/mountinfo"))).unwrap_or_default();
    mounts.split(' ').filter_map(|word| word.strip_prefix("/run/tessera/claims/")).map(String::from).collect()
}

async fn watch_claims(claims: Api<ResourceClaim>, findings: Arc<Mutex<Findings>>) {
    let of_pods = watcher::Config::default().fields(&format!("metadata.namespace!={NAMESPACE}"));
    let mut events = watcher::watcher(claims, of_pods).boxed();
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => findings.lock().event(event, Instant::now()),
            Err(_) => tokio::time::sleep(LOOK_EVERY).await,
        }
    }
}

async fn watch_containers(local: Local, program: &str, loan_program: &str, findings: Arc<Mutex<Findings>>) {
    let mut claims_by_pid: HashMap<u32, Vec<String>> = HashMap::new();
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        // Only those that two scans in a row find were certainly there at one moment.
        let ordinary = local.pids(program);
        let first = [ordinary.clone(), local.pids(loan_program)].concat();
        let second = [local.pids(program), local.pids(loan_program)].concat();
        let mut findings = findings.lock();
        claims_by_pid.retain(|pid, _| first.contains(pid) && second.contains(pid));
        for pid in first {
            if !second.contains(&pid) || claims_by_pid.contains_key(&pid) {
                continue;
            }
            findings.containers_seen += 1;
            let claims = claims_of(&local, pid);
            if ordinary.contains(&pid) {
                findings.ordinary.extend(claims.clone());
            }
            claims_by_pid.insert(pid, claims);
        }
        findings.together.insert(claims_by_pid.values().flatten().cloned().collect());
    }
}

impl Witness {
    /// The programs are how the command line of an ordinary container starts, and that of an owner or a guest.
    pub fn start(cluster: &Cluster, program: &'static str, loan_program: &'static str) -> anyhow::Result<Witness> {
        let findings = Arc::<Mutex<Findings>>::default();
        let local = Local::find(&cluster.machine)?;
        let runtime = &cluster.api.runtime;
        let tasks = [
            runtime.spawn(watch_claims(Api::all(cluster.api.client.clone()), findings.clone())),
            runtime.spawn(watch_containers(local, program, loan_program, findings.clone())),
        ];
        Ok(Witness { findings, tasks })
    }

    pub fn doubles_so_far(&self) -> usize {
        self.findings.lock().double_allocations.len()
    }

    pub fn finish(self) -> Findings {
        for task in &self.tasks {
            task.abort();
        }
        std::mem::take(&mut self.findings.lock())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A claim whose name is also its UID, on the first GPU.
    fn claim(name: &str, piece: &str) -> ResourceClaim {
        let device = format!("gpu-0000-00-06-0{piece}");
        let result = json!({"request": "gpu", "driver": "gpu.nvidia.com", "pool": "node-1", "device": device});
        let status = json!({"allocation": {"devices": {"results": [result]}}});
        serde_json::from_value(json!({"metadata": {"name": name, "uid": name}, "spec": {}, "status": status})).unwrap()
    }

    fn after(events: impl IntoIterator<Item = (u64, Event<ResourceClaim>)>) -> Findings {
        let start = Instant::now();
        let mut findings = Findings::default();
        for (second, event) in events {
            findings.event(event, start + Duration::from_secs(second));
        }
        findings
    }

    fn names(names: &[&str]) -> BTreeSet<String> {
        names.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn an_overlap_names_no_bystander() {
        let slices = [("beside", "-mig-19-0"), ("first", "-mig-19-1"), ("second", "-mig-19-1"), ("later", "-mig-19-2")];
        let findings = after(slices.map(|(name, piece)| (0, Event::Apply(claim(name, piece)))));
        assert_eq!(findings.double_allocations, [names(&["first", "second"])].into());
    }

    #[test]
    fn shares_overlap_by_their_sum() {
        let shares = ["a", "b", "c"].map(|name| (0, Event::Apply(claim(name, "-mps-30000-0"))));
        assert_eq!(after(shares).double_allocations, [names(&["a", "b", "c"])].into());
    }

    #[test]
    fn a_list_shows_an_overlap_with_an_old_allocation_in_any_order() {
        let findings = after([
            (0, Event::Apply(claim("old", ""))),
            (60, Event::Init),
            (60, Event::InitApply(claim("new", ""))),
            (60, Event::InitApply(claim("old", ""))),
            (60, Event::InitDone),
        ]);
        assert_eq!(findings.double_allocations, [names(&["new"])].into());
    }

    #[test]
    fn a_guest_may_run_beside_its_owner_and_nobody_else() {
        let mut findings = after([(0, Event::Apply(claim("pod", ""))), (0, Event::Apply(claim("guest", "-lent")))]);
        findings.together.insert(names(&["pod", "guest"]));
        assert!(findings.double_allocations.is_empty() && findings.in_two_containers().is_empty());
        findings.ordinary.insert("pod".into());
        assert_eq!(findings.in_two_containers().len(), 1);
    }
}
