//! Evicts pods from GPUs that have a fault, so that their controllers make them again on sound ones.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus, Pod};
use rustc_hash::FxHashMap;
use tessera_api::gpunode::GpuNodeStatus;

use super::evictions::evict;
use crate::cache::pod::{PodInfo, claim_of_entry};
use crate::cluster::Cluster;
use crate::cluster::lookup::faults_under;
use crate::leader::LeaderState;
use crate::object::Key;
use crate::settings::FaultEviction;

/// A GPU that misses a call or two, as while its plugin restarts, costs no pod.
const EVICT_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Faults {
    /// By node and then by device name, since when each GPU has had a fault.
    since: BTreeMap<String, BTreeMap<String, Instant>>,
    /// By pod, the claims of its containers that have failed and do not run.
    crashed: FxHashMap<Key, Vec<Key>>,
}

fn is_down_after_failure(container: &ContainerStatus) -> bool {
    let exit_code = |state: &Option<ContainerState>| Some(state.as_ref()?.terminated.as_ref()?.exit_code);
    let is_running = container.state.as_ref().is_some_and(|state| state.running.is_some());
    !is_running && exit_code(&container.state).or(exit_code(&container.last_state)).is_some_and(|code| code != 0)
}

/// A container without a GPU says nothing about the work of the others.
fn claims_of_crashed_containers(pod: &Pod, namespace: &str) -> Vec<Key> {
    let Some(spec) = &pod.spec else { return Vec::new() };
    let Some(status) = &pod.status else { return Vec::new() };
    let statuses = status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
    let mut names = Vec::new();
    for crashed in statuses.filter(|container| is_down_after_failure(container)) {
        let mut containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let resources = containers.find(|container| container.name == crashed.name);
        let used = resources.and_then(|container| container.resources.as_ref()?.claims.as_deref()).unwrap_or_default();
        let entries = spec.resource_claims.iter().flatten();
        let entries = entries.filter(|entry| used.iter().any(|claim| claim.name == entry.name));
        names.extend(entries.filter_map(|entry| claim_of_entry(pod, entry).flatten()));
        if let Some(extended) = &status.extended_resource_claim_status
            && extended.request_mappings.iter().any(|mapping| mapping.container_name == crashed.name)
        {
            names.push(&extended.resource_claim_name);
        }
    }
    names.into_iter().map(|name| Key::new(namespace, name)).collect()
}

impl Faults {
    pub fn set_node(&mut self, node: &str, status: Option<&GpuNodeStatus>, now: Instant) {
        let before = self.since.remove(node).unwrap_or_default();
        let faulty = status.into_iter().flat_map(|status| &status.gpus).filter(|gpu| gpu.fault().is_some());
        let since = BTreeMap::from_iter(faulty.map(|gpu| (gpu.name.clone(), *before.get(&gpu.name).unwrap_or(&now))));
        if !since.is_empty() {
            self.since.insert(node.into(), since);
        }
    }

    pub fn set_pod(&mut self, key: &Key, pod: Option<&Pod>) {
        let claims = pod.map(|pod| claims_of_crashed_containers(pod, key.namespace())).unwrap_or_default();
        if claims.is_empty() {
            self.crashed.remove(key);
        } else {
            self.crashed.insert(key.clone(), claims);
        }
    }

    /// The claims of a pod under which a fault has it evicted.
    fn claims_at_stake<'a>(&'a self, pod: &'a PodInfo, policy: FaultEviction) -> &'a [Key] {
        if pod.node.is_none() || pod.deleting || !pod.has_controller {
            return &[];
        }
        match policy {
            FaultEviction::Off => &[],
            FaultEviction::Crashed => self.crashed.get(pod.key()).map_or(&[], Vec::as_slice),
            FaultEviction::All => &pod.claims,
        }
    }

    pub fn evict(&self, cluster: &Cluster, leader: &mut LeaderState, now: Instant) {
        for (node, since) in &self.since {
            let has_lasted = |gpu: &str| since.get(gpu).is_some_and(|since| now - *since >= EVICT_AFTER);
            for pod in &cluster.snapshot.pods.on(node).pods {
                let claims = self.claims_at_stake(pod, cluster.settings.fault_eviction);
                let mut faults = claims.iter().flat_map(|claim| faults_under(claim, node, cluster));
                if let Some((gpu, fault)) = faults.find(|(gpu, _)| has_lasted(gpu)) {
                    let why = format!("{gpu} on node {node} has a fault ({fault}), and its controller will replace it");
                    evict(pod.version.clone(), &why, leader, now);
                }
            }
        }
    }
}
